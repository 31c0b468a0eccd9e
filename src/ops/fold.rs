//! Reductions by combining pairs: products, and the sums and extremes of integers. Integers wrap around.

use super::arithmetic::{Add, Mul};
use super::compare::{Greater, Less, NotEqual};
use super::support::*;

builtin!(Fold, RunningFold);

/// How two values become one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Merge {
    Sum,
    Product,
    /// NaN beats any number, here and in the next.
    Max,
    Min,
    /// The later one wins.
    Last,
}

impl Merge {
    pub fn apply<'g>(self, earlier: AnyTensor<'g>, later: AnyTensor<'g>) -> AnyTensor<'g> {
        let unless =
            |is_beaten: AnyTensor<'g>| (is_beaten.flags() | later.with(NotEqual, later).flags()).choose(later, earlier);
        match self {
            Self::Sum => earlier.with(Add, later),
            Self::Product => earlier.with(Mul, later),
            Self::Max => unless(later.with(Greater, earlier)),
            Self::Min => unless(later.with(Less, earlier)),
            Self::Last => later,
        }
    }

    /// Merges each element with all before it along `axis` that have the same key, in as many rounds as the size has bits.
    /// Equal keys must stand together.
    pub(super) fn running<'g>(self, mut x: AnyTensor<'g>, axis: usize, keys: Option<Integers<'g>>) -> AnyTensor<'g> {
        let size = x.sizes()[axis];
        for distance in std::iter::successors(Some(1), |distance| Some(2 * distance)).take_while(|&own| own < size) {
            let pairs = |x: AnyTensor<'g>| [0, distance].map(|start| x.sliced(axis, start, size - distance));
            let [earlier, later] = pairs(x);
            let is_same = keys.map(|keys| pairs(keys.erase())).map(|[a, b]| a.integers().equal(b.integers()));
            let merged = self.apply(earlier, later);
            x = x.sliced(axis, 0, distance).joined(axis, [is_same.map_or(merged, |own| own.choose(merged, later))]);
        }
        x
    }
}

/// Merges all elements over some axes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fold {
    pub axes: Vec<usize>,
    pub merge: Merge,
}

#[operator(Fold, name = "fold", rules, defined)]
pub(crate) struct FoldCall<S: Shape, T: Shape, E: Number> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<T, E>,
}

impl Rules for Fold {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let has_start = matches!(self.merge, Merge::Sum | Merge::Product);
        s.y.set(if has_start { without(s.x, &self.axes)? } else { super::extreme::searched(s.x, &self.axes)? });
        Ok(())
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::without(&self.axes, axis, if self.merge == Merge::Sum { Mixing::Summed } else { Mixing::Mixed })
    }

    fn reduction(&self) -> Option<crate::task::Reduced> {
        (self.merge == Merge::Sum).then_some(crate::task::Reduced::Sum)
    }
}

impl Define for Fold {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let kept = Vec::from_iter((0..t.x.rank()).filter(|axis| !self.axes.contains(axis)));
        let mut x = t.x.permuted([&self.axes[..], &kept].concat()).merged(0..self.axes.len());
        let mut size = x.sizes()[0];
        if size == 0 {
            return x
                .floats()
                .sum_over(&[0])
                .erase()
                .converted(x.element())
                .number((self.merge == Merge::Product).into());
        }
        while size > 1 {
            // The element in the middle of an odd number waits for the next round.
            let (pairs, left) = (size / 2, size.div_ceil(2));
            let merged = self.merge.apply(x.sliced(0, 0, pairs), x.sliced(0, left, pairs));
            (x, size) = (if left > pairs { x.sliced(0, pairs, 1).joined(0, [merged]) } else { merged }, left);
        }
        x.at(0, 0)
    }
}

/// Merges each element with those before it along an axis.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RunningFold {
    pub axis: usize,
    pub merge: Merge,
}

#[operator(RunningFold, name = "running_fold", rules, defined)]
pub(crate) struct RunningFoldCall<S: Shape, E: Number> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for RunningFold {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.x.axis(self.axis).map(drop)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.position() != self.axis)
    }
}

impl Define for RunningFold {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        self.merge.running(t.x, self.axis, None)
    }
}

/// An element type in which long sums and products have room: a floating-point type, or `i64`.
#[diagnostic::on_unimplemented(
    message = "a sum or a product needs floating-point numbers or `i64`, but the tensor holds `{Self}`",
    label = "wrong element type",
    note = "convert it with `to_f32()` or `to_i64()`; masks have `any` and `all`"
)]
pub trait Summable: Number {}

#[diagnostic::do_not_recommend]
impl<E: Float> Summable for E {}

#[diagnostic::do_not_recommend]
impl Summable for i64 {}

impl<'g> AnyTensor<'g> {
    /// Merges the elements over `axes`, with a tuned kernel where there is one.
    #[track_caller]
    pub(crate) fn folded(self, axes: Vec<usize>, merge: Merge) -> Self {
        self.reduction(axes, merge).first()
    }

    /// Merges each element with those before it along `axis`, with a tuned kernel where there is one.
    #[track_caller]
    pub(crate) fn accumulated(self, axis: usize, merge: Merge) -> Self {
        match merge {
            Merge::Sum if self.element().is_float() => self.apply(super::cumulative_sum::CumulativeSum::new(axis)),
            _ => self.apply(RunningFold { axis, merge }),
        }
        .first()
    }

    /// The call that [`folded`](Self::folded) finishes.
    #[track_caller]
    pub(super) fn reduction(self, axes: Vec<usize>, merge: Merge) -> crate::Call<'g> {
        match (merge, self.element().is_float()) {
            (Merge::Sum, true) => self.apply(super::Sum::new(axes)),
            (Merge::Max, true) => self.apply(super::Max::new(axes)),
            (Merge::Min, true) => self.apply(super::extreme::Min::new(axes)),
            _ => self.apply(Fold { axes, merge }),
        }
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The product over `axes`: one axis, or a tuple of them. That of no elements is 1.
    #[doc = listing!(Seq; "let y = g.constant((Seq.of(3),), &[2f32, 3., 4.]).prod(Seq);" => "[24.]")]
    #[track_caller]
    pub fn prod<A, Place>(self, _axes: A) -> Tensor<'g, S::Rest, E>
    where
        S: HasAll<A, Place> + Unambiguous<A>,
        E: Summable,
    {
        self.composed(|x| widened(x).folded(positions::<S, A, Place>(), Merge::Product))
    }

    /// The product of each element and those before it along `axis`.
    #[doc = listing!(Seq; "let y = g.constant((Seq.of(3),), &[2f32, 3., 4.]).cumulative_prod(Seq);" => "[2., 6., 24.]")]
    #[track_caller]
    pub fn cumulative_prod<A: Axis, Place>(self, _axis: A) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Summable,
    {
        self.composed(|x| widened(x).accumulated(position::<S, A, Place>(), Merge::Product))
    }

    /// Whether this mask is true anywhere over `axes`: one axis, or a tuple of them.
    #[doc = listing!(Seq; "let y = g.constant((Seq.of(2),), &[false, true]).any(Seq);" => "[1.]")]
    #[track_caller]
    pub fn any<A, Place>(self, axes: A) -> Tensor<'g, S::Rest, bool>
    where
        S: HasAll<A, Place> + Unambiguous<A>,
        E: SameElement<bool>,
    {
        self.to_f32().sum(axes).greater(0.0)
    }

    /// Whether this mask is true everywhere over `axes`: one axis, or a tuple of them.
    #[doc = listing!(Seq; "let y = g.constant((Seq.of(2),), &[false, true]).all(Seq);" => "[0.]")]
    #[track_caller]
    pub fn all<A, Place>(self, axes: A) -> Tensor<'g, S::Rest, bool>
    where
        S: HasAll<A, Place> + Unambiguous<A>,
        E: SameElement<bool>,
    {
        !(!self.same::<S, bool>()).any(axes)
    }
}

/// Narrow floats as `f32`, so that they are rounded once and not after each step.
pub(super) fn widened(x: AnyTensor<'_>) -> AnyTensor<'_> {
    if x.element().is_float() { x.floats().erase() } else { x }
}
