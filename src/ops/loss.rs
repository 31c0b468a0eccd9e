//! What all losses share.

use slotgrad_kernels::loss;

use super::support::*;
use crate::task::Reduced;

/// How a loss combines its samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean. That of no samples is 0.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Each is kept.
    None,
}

impl Reduction {
    pub(super) fn reduced(self) -> Option<Reduced> {
        match self {
            Self::Mean => Some(Reduced::Mean),
            Self::Sum => Some(Reduced::Sum),
            Self::None => None,
        }
    }

    /// Combines the losses of the samples. Their mean divides by `count`, and is 0 if that is.
    pub(crate) fn combine<'g, S: Shape>(self, each: Tensor<'g, S>, count: Tensor<'g, ()>) -> Tensor<'g, AnyShape> {
        match self {
            Self::Mean => (each.sum_all() / count.equal(0.0).select(f32::INFINITY, count)).with_axes(AnyShape),
            Self::Sum => each.sum_all().with_axes(AnyShape),
            Self::None => each.with_axes(AnyShape),
        }
    }

    /// Its number in the GPUs' kernels.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(super) fn code(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Sum => 1,
            Self::Mean => 2,
        }
    }

    /// What a loss does along an axis of its samples.
    pub(super) fn mixing(self, axis: SlotAxis<'_>) -> Mixing {
        if self == Self::None { Mixing::ApartAt(axis.position()) } else { Mixing::Summed }
    }
}

impl From<Reduction> for loss::Reduction {
    fn from(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Mean => Self::Mean,
            Reduction::Sum => Self::Sum,
            Reduction::None => Self::None,
        }
    }
}

/// A `loss` that is NaN or infinite. It gives `operand` a gradient of NaN, but one of 0 where the caller has masked the
/// loss out. The chain rule would multiply that 0 by NaN.
pub(super) fn unsound<'g, S: Shape>(loss: Tensor<'g, S>, operand: Tensor<'g, S>) -> Tensor<'g, S> {
    loss.with_gradient(operand, |dy| dy.equal(0.0).select(0.0, f32::NAN))
}
