//! What an operator tells the passes over a graph about its meaning: what it does along each axis, and whether it is linear.

/// One axis of one operand, which [`Rules::mixing`](super::Rules::mixing) is asked about.
#[derive(Clone, Copy, Debug)]
pub struct SlotAxis<'a> {
    pub(crate) slot: &'a str,
    pub(crate) position: usize,
    pub(crate) rank: usize,
    pub(crate) is_same_in_all: bool,
}

impl SlotAxis<'_> {
    /// The name of the operand's slot.
    pub fn slot(&self) -> &str {
        self.slot
    }

    /// The position of the axis in the operand, counted from 0.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The number of the operand's axes.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Whether it is the operand's last axis.
    pub fn is_last(&self) -> bool {
        self.position + 1 == self.rank
    }

    /// Whether every tensor of the operator has an axis of this size at this position.
    pub fn is_same_in_all(&self) -> bool {
        self.is_same_in_all
    }
}

/// What an operator does with the positions along one axis of an operand.
///
/// It decides whether a batch can be cut into micro-batches, and whether a layer can be split across ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mixing {
    /// The operator does not say.
    Unknown,
    /// Each position gives its own position of the outputs, and no other. The signature ties the axis to theirs.
    Apart,
    /// Like `Apart`, for a signature that does not tie the axis to the outputs: the axis is at this position of the
    /// outputs.
    ApartAt(usize),
    /// The result is the sum over the axis, or the mean that [`Rules::reduction`](super::Rules::reduction) describes.
    Summed,
    /// The operands are put one after the other along the axis.
    Joined,
    /// Positions meet only in statistics that are meant to be those of the batch at hand, as in a batch norm.
    Normalised,
    /// The result at one position depends on other positions, or on which position it is.
    Mixed,
}

impl Mixing {
    /// [`Apart`](Self::Apart) if the condition holds, and else [`Mixed`](Self::Mixed).
    pub fn apart_if(condition: bool) -> Self {
        if condition { Self::Apart } else { Self::Mixed }
    }

    /// For an operator that takes the axes at `removed` away: `along` for those, and where each other axis ends up.
    pub fn without(removed: &[usize], axis: SlotAxis<'_>, along: Self) -> Self {
        let before = removed.iter().filter(|&&other| other < axis.position).count();
        if removed.contains(&axis.position) { along } else { Self::ApartAt(axis.position - before) }
    }
}

/// In which operands an operator is linear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Linearity {
    /// In none, or the operator does not say.
    Unknown,
    /// In all together, as a sum or a difference is.
    Sum,
    /// In each while the others stay the same, as a product is.
    Product,
    /// In the first, which it divides by the second.
    Quotient,
    /// In the first while its weights stay the same, apart from a bias, as a linear layer or a convolution is. The weight
    /// comes before the bias, and has the layer's units along its first axis.
    Affine,
}

/// How an output combines samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduced {
    /// It adds them.
    Sum,
    /// It divides their sum by a number in proportion to the elements of the first input that go into each result.
    Mean,
    /// It divides their sum by the scalar in the output slot of this name.
    MeanBy(&'static str),
    /// It is a plain [`Mean`](Self::Mean), unless the optional slot `weights` is bound: then it is a mean by `total`.
    WeightedMean {
        /// The name of the slot with the samples' or the classes' weights.
        weights: &'static str,
        /// The name of the output slot with the denominator.
        total: &'static str,
    },
}

/// Where an operator reads an operand, beyond what its [`Mixing`] says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Need {
    /// An axis along which each position is read only for the same position of the outputs.
    pub(crate) apart: Option<usize>,
    pub(crate) mask: Option<Mask>,
}

/// A mask operand, which says at which positions another operand (the masked one) has any effect.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mask {
    pub slot: &'static str,
    /// The masked operand has no effect where the mask has this value.
    pub unless: i64,
    /// For each axis of the masked operand, the matching axis of the mask. `None` if the two have the same leading
    /// axes.
    pub axes: Option<&'static [Option<usize>]>,
}

impl Need {
    /// The operand is needed only where the mask in `slot`, which has the same leading axes, differs from `unless`.
    pub(crate) fn masked(slot: &'static str, unless: i64) -> Self {
        Self { apart: None, mask: Some(Mask { slot, unless, axes: None }) }
    }
}

/// How a lookup combines the rows of its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bags {
    /// Each id gives its own row.
    Single,
    /// Those along the last axis of the ids are summed.
    Sum,
    Mean,
}
