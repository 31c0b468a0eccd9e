//! Rotary position embeddings.

use super::support::*;
use super::{Concat, Split};
use crate::axis::HasLast;

crate::axes!(Pair);

builtin!(Rotate);

/// Turns each feature in the first half of the last axis with the one in the second half that has the same place. The cosines
/// and the sines of the angles have the sizes of one half.
#[derive(Serialize, Deserialize)]
pub(crate) struct Rotate;

#[operator(Rotate, name = "rotate", rules, defined)]
pub(crate) struct RotateCall<S: Shape, T: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[input(saved, no_grad)]
    cosines: Tensor<T, E>,
    #[input(saved, no_grad)]
    sines: Tensor<T, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for Rotate {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let mut whole = s.cosines.sizes();
        whole.last_mut().into_iter().for_each(|half| *half = half.saturating_mul(2));
        ensure!(
            !whole.is_empty() && whole == s.x.sizes(),
            Size,
            "the angles {} must have the sizes of half of {}",
            s.cosines,
            s.x
        );
        Ok(())
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        if axis.is_last() { Mixing::Mixed } else { Mixing::ApartAt(axis.position()) }
    }

    fn is_total(&self) -> bool {
        true
    }
}

impl Define for Rotate {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (g, sizes, [cos, sin]) = (t.x.graph(), t.cosines.sizes(), [t.cosines, t.sines]);
        let last = sizes.len() - 1;
        let parts = Split::new(last, vec![sizes[last]; 2]).call(g).x(t.x).finish();
        let [first, second] = [parts[0], parts[1]];
        Concat::new(last).call(g).parts([first * cos - second * sin, second * cos + first * sin]).finish()
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    struct Rotation {
        sizes: Vec<usize>,
        /// The strides of `x`, of `y` and of both gradients, and of the cosines and the sines.
        strides: [Vec<usize>; 4],
    }

    impl Rotation {
        fn new(mut tensors: [&mut SlotSetup; 4]) -> Self {
            let [x, y, ..] = &mut tensors;
            as_stored([x, y]);
            let last = x.sizes().len() - 1;
            let order = Vec::from_iter(x.order().into_iter().filter(|&axis| axis != last).chain([last]));
            for (at, tensor) in tensors.iter_mut().enumerate() {
                tensor.set_order(&order);
                if at != 1 && tensor.strides()[last] == 1 {
                    tensor.accept_strides();
                }
            }
            Self { sizes: tensors[2].sizes().to_vec(), strides: tensors.map(|tensor| tensor.final_strides()) }
        }

        /// `x` has the strides at the place `lying`.
        fn turn(
            &self,
            cuda: &Raw,
            (x, lying): (Elements, usize),
            [cosines, sines]: [u64; 2],
            y: Out,
            direction: f32,
        ) -> Result<()> {
            let (&half, leading) = self.sizes.split_last().expect("it has an axis");
            // Neighbouring threads write neighbouring rows.
            let mut order = Vec::from_iter((0..leading.len()).filter(|&axis| leading[axis] != 1));
            order.sort_by_key(|&axis| self.strides[1][axis]);
            let [rows, angles] = [[lying, 1], [2, 3]].map(|[from, to]| {
                Vec::from_iter(
                    order.iter().map(|&axis| [leading[axis], self.strides[from][axis], self.strides[to][axis]]),
                )
            });
            let count = if y.is_wanted() { leading.iter().product() } else { 0 };
            let distances = Vec::from_iter(rows.iter().map(|[_, from, _]| *from).chain([half]));
            launch!(
                cuda, ELEMENTWISE.rotate, cuda.grid(count * half.div_ceil(8)), packed [x, y] distances;
                x, y, axes(&rows), cosines, sines, axes(&angles), count, half, direction
            )
        }
    }

    cuda_kernel!([Rotate] {
        init(_, s, _) -> Rotation { Rotation::new([s.x, s.y, s.cosines, s.sines]) }
        forward(this, t, cuda) { this.turn(cuda, (t.x.floats(), 0), [t.cosines.read().at(), t.sines.read().at()], t.y.out(), 1.0) }
        backward(this, t, cuda) {
            this.turn(cuda, (t.y.grad_floats(), 1), [t.cosines.read().at(), t.sines.read().at()], t.x.grad_out(), -1.0)
        }
    });
}

/// Rotates the features of `x` by `positions`, whose axes stand at `places` among those of `x`.
#[track_caller]
fn rotate<'g, E: Float>(
    x: Tensor<'g, AnyShape, E>,
    positions: Tensor<'g, AnyShape>,
    places: Vec<usize>,
    base: f32,
) -> Tensor<'g, AnyShape, E> {
    let last = x.erase().rank().saturating_sub(1);
    let Some(half) = x.erase().dim_at(last).fixed().filter(|depth| depth % 2 == 0).map(|depth| depth / 2) else {
        return x.fail(
            ErrorKind::Size,
            format!("rotary positions turn pairs, so the last axis of {x:?} needs a fixed, even size"),
        );
    };
    if !(base.is_finite() && base > 0.0) {
        return x.fail(ErrorKind::Setting, format!("the base of the rotary positions is {base}, but must be positive"));
    }
    // angle = position base^(-pair / half)
    let frequencies = (x.graph().arange(Pair.of(half)).to_f32() * (-base.ln() / half.max(1) as f32)).exp();
    let (rank, mut dims) = (places.len(), positions.erase().dims());
    dims.push(half.into());
    let angles =
        positions.spread((0..rank).collect(), AnyDims(dims.clone())) * frequencies.spread(vec![rank], AnyDims(dims));

    let (places, mut halved) = ([places, vec![last]].concat(), x.erase().dims());
    halved[last] = half.into();
    let cos = angles.cos().cast::<E>().spread(places.clone(), AnyDims(halved.clone()));
    let sin = angles.sin().cast::<E>().spread(places, AnyDims(halved));
    Rotate.call(x.graph()).x(x).cosines(cos).sines(sin).finish()
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// Rotary position embeddings over the last axis, of size `d`: the features `i` and `i + d/2` are a pair, which is
    /// turned by the angle `position base^(-2i/d)`. `positions` has any of the other axes. `base` is often 10000.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Seq, Depth);
    /// # let g = GraphBuilder::new();
    /// let x = g.constant((Seq.of(2), Depth.of(2)), &[1f32, 0., 1., 0.]);
    /// let y = x.rotary(g.arange(x.dim(Seq)), 10000.0).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!((session.predict(&Feed::new(), y)?[3] - 1f32.sin()).abs() < 1e-6);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn rotary<P: Shape, I: Integer, Place>(self, positions: Tensor<'g, P, I>, base: f32) -> Self
    where
        S: HasLast<Leading: HasAll<P, Place> + Unambiguous<P>>,
        E: Float,
    {
        let places = crate::axis::positions::<S::Leading, P, Place>();
        rotate(self.seen_as(), positions.to_f32().seen_as(), places, base).seen_as()
    }
}
