//! Elements read, added to and marked by their positions along an axis.

use bytemuck::{cast_slice, cast_slice_mut};
use slotgrad_kernels::unary::Unary;
use slotgrad_kernels::{IndexError, index};

use super::support::*;
use crate::axis::Leading;

builtin!(Gather, ScatterAdd, OneHot);

along_axis! {
    /// `y[i, j, k] = x[i, indices[i, j, k], k]`, and likewise along any other axis.
    Gather
}

#[operator(Gather, name = "gather", kernel = GatherKernel, rules)]
pub struct GatherCall<S: Shape, T: Shape, E: Element, I: Integer> {
    #[input]
    x: Tensor<S, E>,
    #[input(saved)]
    indices: Tensor<T, I>,
    #[output]
    y: Tensor<T, E>,
    /// In backward, the sums of many terms.
    #[scratch]
    totals: [f32],
}

impl Rules for Gather {
    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_indices(s.x, s.indices, self.axis)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        let is_apart = if axis.position() == self.axis { axis.slot() == "indices" } else { axis.is_same_in_all() };
        if is_apart { Mixing::ApartAt(axis.position()) } else { Mixing::Mixed }
    }
}

pub(super) fn check_indices(x: &TensorType, indices: &TensorType, axis: usize) -> Result<()> {
    let along = x.axis(axis)?;
    let fits = |at: usize| at == axis || indices.axes()[at].size() <= x.axes()[at].size();
    ensure!(
        x.rank() == indices.rank() && (0..x.rank()).all(fits),
        Size,
        "the indices are {indices}, but must have the axes of {x}, and be larger only along {along}"
    );
    Ok(())
}

fn out_of_range(error: IndexError) -> Error {
    Index::Position.error(error)
}

/// The sizes of the indexed tensor and of the indices, and the axis.
struct Picking([Vec<usize>; 2], usize);

impl Picking {
    fn kernel(&self) -> index::Gather<'_> {
        index::Gather { source: &self.0[0], picked: &self.0[1], axis: self.1 }
    }
}

struct GatherKernel(Picking);

impl Kernel for GatherKernel {
    type Op = Gather;
    type Device = Cpu;

    fn init(op: &Gather, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let picking = Picking([s.x.sizes().to_vec(), s.indices.sizes().to_vec()], op.axis);
        s.totals.resize_each(0, picking.kernel().scatter_scratch(cpu.engine()));
        Ok(Self(picking))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (element, x, indices, y) = (t.y.element(), t.x.read(), t.indices.read(), t.y.overwrite());
        as_words!(element, |Word| self.0.kernel().forward::<Word>(
            cpu.engine(),
            cast_slice(x),
            indices,
            cast_slice_mut(y)
        ))
        .map_err(out_of_range)
    }
}

impl BackwardKernel for GatherKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let Some(dx) = t.x.grad_target() else { return Ok(()) };
        self.0
            .kernel()
            .scatter_add(cpu.engine(), t.indices.read(), t.y.grad(), dx, t.totals.overwrite())
            .map_err(out_of_range)
    }
}

along_axis! {
    /// `x`, with each of `values` added to the element that [`Gather`] would read with its index.
    ScatterAdd
}

#[operator(ScatterAdd, name = "scatter_add", kernel = ScatterKernel, rules)]
pub struct ScatterAddCall<S: Shape, T: Shape, E: Float, I: Integer> {
    #[input(passes_grad)]
    x: Tensor<S, E>,
    #[input(saved)]
    indices: Tensor<T, I>,
    #[input]
    values: Tensor<T, E>,
    #[output(in_place = x)]
    y: Tensor<S, E>,
    /// In forward the sums of many terms, and in backward the gradient of the values.
    #[scratch]
    scratch: [f32],
}

impl Rules for ScatterAdd {
    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_indices(s.x, s.indices, self.axis)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        let is_apart = axis.position() != self.axis && axis.is_same_in_all();
        if is_apart { Mixing::ApartAt(axis.position()) } else { Mixing::Mixed }
    }
}

struct ScatterKernel(Picking);

impl Kernel for ScatterKernel {
    type Op = ScatterAdd;
    type Device = Cpu;

    fn init(op: &ScatterAdd, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let picking = Picking([s.x.sizes().to_vec(), s.indices.sizes().to_vec()], op.axis);
        s.scratch.resize_each(picking.kernel().scatter_scratch(cpu.engine()), s.values.count());
        Ok(Self(picking))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let y = t.y.overwrite();
        if let Some(x) = t.x.read() {
            y.copy_from_slice(x);
        }
        self.0
            .kernel()
            .scatter_add(cpu.engine(), t.indices.read(), t.values.read(), Target::add(y), t.scratch.overwrite())
            .map_err(out_of_range)
    }
}

impl BackwardKernel for ScatterKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (Some(dvalues), picked) = (t.values.grad_target(), t.scratch.overwrite()) else { return Ok(()) };
        self.0.kernel().forward(cpu.engine(), t.y.grad(), t.indices.read(), picked).map_err(out_of_range)?;
        // The backward of `x + 0` stores a gradient as it is.
        Unary::Add(0.0).backward(cpu.engine(), &[], Some(picked), dvalues);
        Ok(())
    }
}

/// For each index, a row of zeros with a 1 at that position.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OneHot;

#[operator(OneHot, name = "one_hot", kernel = OneHotKernel, rules, defined)]
pub struct OneHotCall<L: Shape, C: Axis, I: Integer> {
    #[input]
    indices: Tensor<L, I>,
    #[size]
    classes: Dims<(C,)>,
    #[output]
    y: Tensor<(L, C)>,
}

impl Rules for OneHot {
    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.slot() == "indices")
    }
}

impl Define for OneHot {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (labels, classes) = (t.indices.below(t.classes.size(Self::C), Index::Label), t.classes.dim(Self::C));
        let both = (labels.dim(Self::L), classes);
        labels.broadcast(both).equal(labels.graph().arange(classes).broadcast(both)).to_f32()
    }
}

/// The number of classes.
struct OneHotKernel(usize);

impl Kernel for OneHotKernel {
    type Op = OneHot;
    type Device = Cpu;

    fn init(_: &OneHot, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self(s.classes.count()))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let done = index::one_hot(cpu.engine(), t.indices.read(), self.0, [0.0, 1.0], t.y.overwrite());
        done.map_err(|error| Index::Label.error(error))
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    /// The kernels' `Picking`, but for the address of the indices, and how a scatter adds if its lines are long.
    struct Picking([u64; 23], Option<SegmentSums>);

    /// A line of up to so many terms is quicker to add in one thread than to sort, and its sums in `f32` need no correction.
    const FEW_TERMS: usize = 64;

    impl Picking {
        fn new(x: &SlotSetup, indices: &SlotSetup, axis: usize) -> Result<Self> {
            let (strides, picked) = (x.final_strides(), slotgrad_kernels::Axis::of(indices.sizes(), axis));
            let head =
                words([0, indices.count(), picked.len, picked.inner, x.sizes()[axis], strides[axis], strides.len()]);
            let axes = (0..strides.len())
                .rev()
                .flat_map(|at| words([indices.sizes()[at], if at == axis { 0 } else { strides[at] }]));
            let sums = (picked.len > FEW_TERMS).then(|| SegmentSums::new(indices.count(), 1, [x.count(), 1]));
            Ok(Self(joined(head.into_iter().chain(axes)), sums.transpose()?))
        }

        /// The elements of scratch that a scatter takes.
        fn scratch(&self) -> usize {
            self.1.map_or(0, SegmentSums::scratch)
        }

        fn with(&self, indices: Slice<'_, i64>) -> [u64; 23] {
            let mut all = self.0;
            all[0] = indices.at();
            all
        }

        fn check(&self, cuda: &Raw, indices: Slice<'_, i64>) -> Result<()> {
            Index::Position.watch(cuda, indices, self.0[4] as usize, None)
        }

        fn gather(&self, cuda: &Raw, indices: Slice<'_, i64>, x: u64, y: Out, bytes: usize) -> Result<()> {
            let grid = cuda.grid(if y.is_wanted() { indices.count() } else { 0 });
            launch!(cuda, INDEX.gather, grid; self.with(indices), x, y.at(), bytes, y.adds)
        }

        fn scatter_add(&self, cuda: &Raw, indices: Slice<'_, i64>, [values, sums, scratch]: [u64; 3]) -> Result<()> {
            let count = if sums == 0 { 0 } else { indices.count() };
            let Some(segments) = self.1 else {
                return launch!(cuda, INDEX.scatter_lines, cuda.grid(count / self.0[2].max(1) as usize); self.with(indices), values, sums);
            };
            let places = segments.room_for_ids(scratch);
            launch!(cuda, INDEX.scatter_places, cuda.grid(count); self.with(indices), places)?;
            segments.add(cuda, places, Elements::of(values), 1.0, sums, scratch)
        }
    }

    cuda_kernel!([Gather] {
        init(op, s, _) -> Picking {
            let own = Picking::new(s.x, s.indices, op.axis)?;
            s.totals.resize_each(0, own.scratch());
            own
        }
        forward(this, t, cuda) {
            this.check(cuda, t.indices.read())?;
            this.gather(cuda, t.indices.read(), t.x.read().at(), Out::overwrite(t.y.overwrite()), t.x.element().bytes())
        }
        backward(this, t, cuda) {
            this.scatter_add(cuda, t.indices.read(), [t.y.grad().at(), t.x.grad_mut().at(), t.totals.overwrite().at()])
        }
    });

    cuda_kernel!([ScatterAdd] {
        init(op, s, _) -> Picking {
            let own = Picking::new(s.x, s.indices, op.axis)?;
            s.scratch.resize_each(own.scratch(), 0);
            own
        }
        forward(this, t, cuda) {
            let y = t.y.overwrite().at();
            this.check(cuda, t.indices.read())?;
            t.x.read().iter().try_for_each(|&x| cuda.copy(x, y, x.count() * size_of::<f32>()))?;
            this.scatter_add(cuda, t.indices.read(), [t.values.read().at(), y, t.scratch.overwrite().at()])
        }
        backward(this, t, cuda) {
            this.gather(cuda, t.indices.read(), t.y.grad().at(), t.values.grad_target().into(), size_of::<f32>())
        }
    });

    cuda_kernel!([OneHot] {
        init(_, s, _) -> usize { s.classes.count() }
        forward(&classes, t, cuda) {
            let indices = t.indices.read();
            Index::Label.watch(cuda, indices, classes, None)?;
            launch!(cuda, INDEX.one_hot, cuda.grid(indices.count() * classes); indices, t.y.overwrite(), indices.count(), classes)
        }
    });
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use super::*;
    use crate::ops::gpu::wgpu::*;

    /// A line of up to so many terms is quicker to add in one thread than to sort.
    const FEW_TERMS: usize = 64;

    struct Picking {
        axes: Vec<[usize; 2]>,
        /// The size and the stride of the picked axis in the source, and its size and stride among the indices.
        sizes: [usize; 4],
        /// How a scatter adds, if its lines are long.
        segments: Option<SegmentSums>,
    }

    impl Picking {
        fn new(x: &SlotSetup, indices: &SlotSetup, axis: usize) -> Self {
            let (strides, picked) = (x.final_strides(), slotgrad_kernels::Axis::of(indices.sizes(), axis));
            let axes =
                (0..strides.len()).rev().map(|at| [indices.sizes()[at], if at == axis { 0 } else { strides[at] }]);
            let segments =
                (picked.len > FEW_TERMS).then(|| SegmentSums { count: indices.count(), bag_len: 1, width: 1 });
            Self { axes: axes.collect(), sizes: [x.sizes()[axis], strides[axis], picked.len, picked.inner], segments }
        }

        fn scratch(&self) -> usize {
            self.segments.map_or(0, SegmentSums::scratch)
        }

        fn kernel<'a>(&self, wgpu: &'a Wgpu, name: &'static str, indices: Bound) -> Dispatch<'a> {
            let own = wgpu.kernel(name).list("axes", &self.axes).constant("RANK", self.axes.len());
            own.sizes(["bound", "stride", "len", "inner"], self.sizes).read("indices", indices)
        }

        fn gather(&self, wgpu: &Wgpu, [indices, x, y]: [Bound; 3]) -> Result<()> {
            self.kernel(wgpu, "gather", indices).read("x", x.of(y.element)).write("y", y).run(y.count())
        }

        fn scatter_add(&self, wgpu: &Wgpu, [indices, values, sums, scratch]: [Bound; 4]) -> Result<()> {
            match self.segments {
                Some(segments) => {
                    segments.add(wgpu, self.kernel(wgpu, "picked_place", indices), (values, 1.0), sums, scratch)
                }
                None => {
                    let own = self
                        .kernel(wgpu, "scatter_lines", indices)
                        .read("values", values)
                        .write("sums", wgpu.zeroed(sums)?);
                    own.run(if sums.is_there() { indices.count() / self.sizes[2].max(1) } else { 0 })
                }
            }
        }
    }

    wgpu_kernel!([Gather] {
        init(op, s, _) -> Picking {
            let own = Picking::new(s.x, s.indices, op.axis);
            s.totals.resize_each(0, own.scratch());
            own
        }
        forward(this, t, wgpu) {
            Index::Position.guard(wgpu, t.indices.values(), this.sizes[0], None)?;
            this.gather(wgpu, [t.indices.values(), t.x.values(), t.y.out()])
        }
        backward(this, t, wgpu) { this.scatter_add(wgpu, [t.indices.values(), t.y.seeds(), t.x.grad_out(), t.totals.out()]) }
    });

    wgpu_kernel!([ScatterAdd] {
        init(op, s, _) -> Picking {
            let own = Picking::new(s.x, s.indices, op.axis);
            s.scratch.resize_each(own.scratch(), 0);
            own
        }
        forward(this, t, wgpu) {
            let y = t.y.out();
            Index::Position.guard(wgpu, t.indices.values(), this.sizes[0], None)?;
            wgpu.copy(t.x.values(), y)?;
            this.scatter_add(wgpu, [t.indices.values(), t.values.values(), Bound { adds: true, ..y }, t.scratch.out()])
        }
        backward(this, t, wgpu) { this.gather(wgpu, [t.indices.values(), t.y.seeds(), t.values.grad_out()]) }
    });
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The elements at `indices` along `axis`. The indices have this tensor's axes, with any axis in that place.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Row, Column, Pick);
    /// # let g = GraphBuilder::new();
    /// let x = g.constant((Row.of(2), Column.of(2)), &[10, 11, 20, 21]);
    /// let y = x.gather(Column, g.constant((Row.of(2), Pick.of(1)), &[1, 0])).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [11, 20]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn gather<A: Axis, B: Axis, T, I: Integer, Place>(self, _axis: A, indices: Tensor<'g, T, I>) -> Tensor<'g, T, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
        T: Has<B, Place> + SameAxes<S::With<B>>,
    {
        Gather::new(position::<S, A, Place>()).call(self.graph()).x(self).indices(indices).finish()
    }

    /// Adds each of `values` to the element at its index along `axis`: the reverse of [`gather`](Self::gather).
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Bin, Item);
    /// # let g = GraphBuilder::new();
    /// let (bins, values) = (g.constant((Item.of(3),), &[1, 0, 1]), g.constant((Item.of(3),), &[1f32, 2., 4.]));
    /// let y = g.constant((Bin.of(2),), &[0f32, 0.]).scatter_add(Bin, bins, values).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [2., 5.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn scatter_add<A: Axis, B: Axis, T, U: SameAxes<T>, I: Integer, F: SameElement<E>, Place>(
        self,
        _axis: A,
        indices: Tensor<'g, T, I>,
        values: Tensor<'g, U, F>,
    ) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        T: Has<B, Place> + SameAxes<S::With<B>>,
        E: Float,
    {
        let call = ScatterAdd::new(position::<S, A, Place>()).call(self.graph());
        call.x(self).indices(indices).values(values.same::<T, E>()).finish()
    }

    /// For each of these labels, a row along `classes` of zeros with a 1 at that position.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Class);
    /// # let g = GraphBuilder::new();
    /// let y = g.constant((), &[1]).one_hot(Class.of(3)).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [0., 1., 0.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn one_hot<C: Axis>(self, classes: Dim<C>) -> Tensor<'g, S::Then<C>>
    where
        S: Leading,
        E: Integer,
    {
        OneHot.call(self.graph()).indices(self).classes((classes,)).finish()
    }
}
