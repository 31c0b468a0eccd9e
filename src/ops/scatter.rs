//! Values put in at their indices, in place of what is there or merged with it.

use super::fold::{Merge, widened};
use super::gather::{ScatterAdd, check_indices};
use super::support::*;

builtin!(Scatter);

/// `x`, with each of `values` merged into the element that a gather would read with its index, in the order of the values.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scatter {
    pub axis: usize,
    pub merge: Merge,
}

#[operator(Scatter, name = "scatter", rules, defined)]
pub(crate) struct ScatterCall<S: Shape, T: Shape, E: Number, I: Integer> {
    #[input]
    x: Tensor<S, E>,
    #[input]
    indices: Tensor<T, I>,
    #[input]
    values: Tensor<T, E>,
    #[output]
    y: Tensor<S, E>,
}

/// Positions up to this are exact as `f32`.
const EXACT: usize = 1 << 24;

impl Rules for Scatter {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_indices(s.x, s.indices, self.axis)?;
        let count = &s.indices.axes()[self.axis];
        ensure!(count.size() <= EXACT, Size, "there are {count} values along the axis, and the limit is 2^24");
        Ok(())
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Rules::mixing(&ScatterAdd::new(self.axis), axis)
    }
}

/// The values are sorted by their indices, so that those of one element stand together and can be merged. The element then
/// reads the last of its run.
impl Define for Scatter {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (Self { axis, merge }, x, sizes) = (*self, t.x, t.indices.sizes());
        if t.indices.element_count() == 0 {
            return x;
        }
        let (count, room) = (sizes[axis], x.sizes()[axis]);
        let indices = t.indices.below(room, Index::Position);
        let keys = if room <= EXACT { indices.to_f32().erase() } else { indices.erase() };
        let order = keys.order(axis, count.into(), true);
        let sorted = indices.erase().gathered(axis, order).integers();
        let runs = t.values.gathered(axis, order);
        let runs = if merge == Merge::Last { runs } else { merge.running(runs, axis, Some(sorted)) };

        let next =
            sorted.erase().sliced(axis, 1, count - 1).joined(axis, [sorted.erase().sliced(axis, 0, 1).number(-1)]);
        let ends = sorted.equal(next.integers()).select(0i64, sorted.erase().positions(axis) + 1);
        let add = |x: Floats<'g>, indices, values: Floats<'g>| {
            ScatterAdd::new(axis).call(x.graph()).x(x).indices(indices).values(values).finish()
        };
        let end = add(x.number(0).floats(), sorted, ends.to_f32()).erase().integers();
        // The indices may be shorter than `x` along the other axes.
        let missing = x
            .sizes()
            .into_iter()
            .zip(sizes)
            .enumerate()
            .map(|(own, (all, has))| [0, if own == axis { 0 } else { all - has }]);
        let runs = runs.apply(super::Pad::new(missing.collect(), super::Padding::Constant(0.0))).first();
        let y = end.greater(0i64).choose(merge.apply(x, runs.gathered(axis, (end - 1).maximum(0))), x);
        if !matches!(merge, Merge::Max | Merge::Min) || x.element().is_integer() {
            return y;
        }

        // As in `max`, equal values share the gradient evenly.
        let (y, own, values) = (y.floats(), x.floats(), t.values.floats());
        let (stays, wins) = (own.equal(y), values.equal(y.erase().gathered(axis, indices).floats()));
        let winners = add(stays.to_f32(), indices, wins.to_f32()).maximum(1.0);
        y.with_slope_of(add(stays.select(own, 0.0), indices, wins.select(values, 0.0)) / winners)
            .erase()
            .converted(x.element())
    }
}

/// What [`scatter_reduce`](Tensor::scatter_reduce) makes of an element and the values that are sent to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// Their sum.
    Sum,
    /// Their mean, which for integers is rounded down.
    Mean,
    /// Their product.
    Product,
    /// The largest. Equal ones share the gradient evenly.
    Max,
    /// The smallest. Equal ones share the gradient evenly.
    Min,
}

impl<'g> AnyTensor<'g> {
    pub(crate) fn scattered(self, axis: usize, indices: Integers<'g>, values: Self, merge: Merge) -> Self {
        let element = self.element();
        let [x, values] =
            [self, values].map(|own| if element == ElementType::Bool { own.integers().erase() } else { widened(own) });
        let call = match merge {
            Merge::Sum if element.is_float() => x.apply(ScatterAdd::new(axis)),
            _ => x.apply(Scatter { axis, merge }),
        };
        call.bind("indices", indices).bind("values", values).first().converted(element)
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// Puts each of `values` in the place of the element at its index along `axis`. Of several with one index, the last wins.
    #[doc = listing!(Bin Item; "let (bins, values) = (g.constant((Item.of(2),), &[2, 0]), g.constant((Item.of(2),), &[7, 8]));"
        "let y = g.constant((Bin.of(3),), &[1, 2, 3]).scatter(Bin, bins, values);" => "[8., 2., 7.]")]
    #[track_caller]
    pub fn scatter<A: Axis, B: Axis, T, U: SameAxes<T>, I: Integer, F: SameElement<E>, Place>(
        self,
        _axis: A,
        indices: Tensor<'g, T, I>,
        values: Tensor<'g, U, F>,
    ) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        T: Has<B, Place> + SameAxes<S::With<B>>,
    {
        self.composed(|x| {
            x.scattered(position::<S, A, Place>(), indices.erase().integers(), values.erase(), Merge::Last)
        })
    }

    /// Combines each element with the `values` whose index along `axis` is its position. The element itself counts as one of
    /// them, as with PyTorch's `include_self`.
    #[doc = listing!(Bin Item; "let (bins, values) = (g.constant((Item.of(3),), &[1, 0, 1]), g.constant((Item.of(3),), &[7, 1, 9]));"
        "let y = g.constant((Bin.of(2),), &[4, 4]).scatter_reduce(Bin, bins, values, slotgrad::ops::Combine::Max);" => "[4., 9.]")]
    #[track_caller]
    pub fn scatter_reduce<A: Axis, B: Axis, T, U: SameAxes<T>, I: Integer, F: SameElement<E>, Place>(
        self,
        _axis: A,
        indices: Tensor<'g, T, I>,
        values: Tensor<'g, U, F>,
        combine: Combine,
    ) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        T: Has<B, Place> + SameAxes<S::With<B>>,
        E: Number,
    {
        self.composed(|x| {
            let (axis, indices, values) = (position::<S, A, Place>(), indices.erase().integers(), values.erase());
            let merge = match combine {
                Combine::Sum => Merge::Sum,
                Combine::Product => Merge::Product,
                Combine::Max => Merge::Max,
                Combine::Min => Merge::Min,
                Combine::Mean => {
                    let wide = if E::TYPE.is_float() { ElementType::F32 } else { ElementType::I64 };
                    let [x, values] = [x, values].map(|own| own.converted(wide));
                    let sums = x.scattered(axis, indices, values, Merge::Sum);
                    let counts = x.number(1).scattered(axis, indices, values.number(1), Merge::Sum);
                    return if wide.is_float() {
                        sums.with(super::arithmetic::Div, counts)
                    } else {
                        sums.floored_quotient(counts)
                    };
                }
            };
            x.scattered(axis, indices, values, merge)
        })
    }
}
