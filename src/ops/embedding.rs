//! Rows of a table, looked up by number.

use slotgrad_kernels::{Floats, index};

use super::support::*;
use crate::axis::{HasLast, Leading, WithLast};
use crate::task::Bags;

builtin!(Embedding, EmbeddingBag);

/// The row of a table for each id.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Embedding;

#[operator(Embedding, name = "embedding", kernel = EmbeddingKernel, rules, defined)]
pub struct EmbeddingCall<L: Shape, V: Axis, W: Axis, I: Integer, E: Float> {
    #[input(saved)]
    ids: Tensor<L, I>,
    #[weight]
    table: Tensor<(V, W), E>,
    #[output]
    y: Tensor<(L, W), E>,
    /// In backward, the sums for frequent ids.
    #[scratch]
    totals: [f32],
}

impl Rules for Embedding {
    fn looks_up(&self) -> Option<Bags> {
        Some(Bags::Single)
    }

    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.slot() == "ids" || axis.is_last())
    }
}

impl Define for Embedding {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let ids = t.ids.below(t.table.size(Self::V), Index::Id);
        t.table.gather(Self::V, ids.broadcast((ids.dim(Self::L), t.table.dim(Self::W))))
    }
}

/// The sum or the mean of a table's rows for each bag of ids. A bag lies along the last axis.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EmbeddingBag {
    /// Whether to take the mean rather than the sum.
    pub mean: bool,
}

#[operator(EmbeddingBag, name = "embedding_bag", kernel = BagKernel, rules, defined)]
pub struct EmbeddingBagCall<L: Shape, B: Axis, V: Axis, W: Axis, I: Integer, E: Float> {
    #[input(saved)]
    ids: Tensor<(L, B), I>,
    #[weight]
    table: Tensor<(V, W), E>,
    #[output]
    y: Tensor<(L, W), E>,
    /// In backward, the sums for frequent ids.
    #[scratch]
    totals: [f32],
}

impl Rules for EmbeddingBag {
    fn looks_up(&self) -> Option<Bags> {
        Some(if self.mean { Bags::Mean } else { Bags::Sum })
    }

    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(if axis.slot() == "ids" { !axis.is_last() } else { axis.is_last() })
    }
}

impl Define for EmbeddingBag {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let sums = t.ids.embedding_with(t.table).sum(Self::B);
        let count = || t.ids.graph().count((t.ids.dim(Self::B),)).maximum(1).to_f32().broadcast_like(sums);
        if self.mean { sums / count() } else { sums }
    }
}

/// Declares each kernel, from the number of bags, their length, and whether to take their mean.
macro_rules! kernels {
    ($($kernel:ident for $operator:ident = |$op:pat_param, $ids:ident| $bags:expr;)*) => {$(
        struct $kernel(index::Embedding);

        impl Kernel for $kernel {
            type Op = $operator;
            type Device = Cpu;

            fn init($op: &$operator, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
                let ([rows, width], $ids) = (sizes_of(s.table.sizes()), s.ids);
                let ((bags, bag_len), mean) = $bags;
                let kernel = index::Embedding { rows, width, bags, bag_len, mean };
                s.totals.resize_each(0, kernel.backward_scratch(cpu.engine()));
                if bag_len == 1 && !s.table.needs_grad() {
                    s.table.accept_narrow();
                }
                Ok(Self(kernel))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                let done = match t.table.read_narrow() {
                    Floats::F32(table) => self.0.forward(cpu.engine(), t.ids.read(), table, t.y.overwrite()),
                    narrow => self.0.look_up(t.ids.read(), narrow, t.y.overwrite()),
                };
                done.map_err(|error| Index::Id.error(error))
            }
        }

        impl BackwardKernel for $kernel {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                let Some(dtable) = t.table.grad_target() else { return Ok(()) };
                let done = self.0.backward(cpu.engine(), t.ids.read(), t.y.grad(), dtable, t.totals.overwrite());
                done.map_err(|error| Index::Id.error(error))
            }
        }
    )*};
}

kernels! {
    EmbeddingKernel for Embedding = |_, ids| ((ids.count(), 1), false);
    BagKernel for EmbeddingBag = |op, ids| (rows_and_width(ids.sizes()), op.mean);
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    struct Bags {
        /// The bags, the ids of each, and the table's rows and columns.
        sizes: [usize; 4],
        factor: f32,
        gradient: SegmentSums,
    }

    impl Bags {
        fn new(
            (bags, bag_len): (usize, usize),
            is_mean: bool,
            [table, y]: [&mut SlotSetup; 2],
            scratch: &mut HiddenSetup,
        ) -> Result<Self> {
            let [rows, width] = sizes_of(table.sizes());
            let gradient = SegmentSums::new(bags * bag_len, bag_len, [rows, width])?;
            as_stored([table, y]);
            table.grad_element = ElementType::F32;
            scratch.resize_each(0, gradient.scratch());
            let factor = if is_mean { 1.0 / bag_len.max(1) as f32 } else { 1.0 };
            Ok(Self { sizes: [bags, bag_len, rows, width], factor, gradient })
        }

        fn forward(&self, cuda: &Raw, ids: Slice<'_, i64>, table: Elements, y: Out) -> Result<()> {
            let [bags, _, rows, width] = self.sizes;
            Index::Id.watch(cuda, ids, rows, None)?;
            let all: [u64; 5] = joined([ids.at()].into_iter().chain(words(self.sizes)));
            launch!(cuda, INDEX.embedding, cuda.grid(bags * width.div_ceil(8)); all, self.factor, table, y)
        }

        fn backward(&self, cuda: &Raw, ids: Slice<'_, i64>, dy: Elements, [dtable, scratch]: [u64; 2]) -> Result<()> {
            self.gradient.add(cuda, ids.at(), dy, self.factor, dtable, scratch)
        }
    }

    cuda_kernel!([Embedding] {
        init(_, s, _) -> Bags { Bags::new((s.ids.count(), 1), false, [s.table, s.y], s.totals)? }
        forward(this, t, cuda) { this.forward(cuda, t.ids.read(), t.table.floats(), t.y.out()) }
        backward(this, t, cuda) {
            this.backward(cuda, t.ids.read(), t.y.grad_floats(), [t.table.grad_mut().at(), t.totals.overwrite().at()])
        }
    });

    cuda_kernel!([EmbeddingBag] {
        init(op, s, _) -> Bags { Bags::new(rows_and_width(s.ids.sizes()), op.mean, [s.table, s.y], s.totals)? }
        forward(this, t, cuda) { this.forward(cuda, t.ids.read(), t.table.floats(), t.y.out()) }
        backward(this, t, cuda) {
            this.backward(cuda, t.ids.read(), t.y.grad_floats(), [t.table.grad_mut().at(), t.totals.overwrite().at()])
        }
    });
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use super::*;
    use crate::ops::gpu::wgpu::*;

    struct Bags {
        rows: usize,
        factor: f32,
        gradient: SegmentSums,
    }

    impl Bags {
        fn new((bags, bag_len): (usize, usize), is_mean: bool, table: &SlotSetup, scratch: &mut HiddenSetup) -> Self {
            let [rows, width] = sizes_of(table.sizes());
            let gradient = SegmentSums { count: bags * bag_len, bag_len, width };
            scratch.resize_each(0, gradient.scratch());
            Self { rows, factor: if is_mean { 1.0 / bag_len.max(1) as f32 } else { 1.0 }, gradient }
        }

        fn kernel<'a>(&self, wgpu: &'a Wgpu, name: &'static str, ids: Bound) -> Dispatch<'a> {
            wgpu.kernel(name).read("ids", ids).size("bound", self.rows)
        }

        fn forward(&self, wgpu: &Wgpu, ids: Bound, table: Bound, y: Bound) -> Result<()> {
            Index::Id.guard(wgpu, ids, self.rows, None)?;
            let own = self
                .kernel(wgpu, "embedding", ids)
                .sizes(["width", "bag_len"], [self.gradient.width, self.gradient.bag_len]);
            own.float("factor", self.factor).read("table", table).write("y", y).reduce(
                "embedding",
                Total::Sums,
                [y.count(), self.gradient.bag_len],
                false,
            )
        }

        fn backward(&self, wgpu: &Wgpu, [ids, dy, dtable, scratch]: [Bound; 4]) -> Result<()> {
            self.gradient.add(wgpu, self.kernel(wgpu, "row_of_id", ids), (dy, self.factor), dtable, scratch)
        }
    }

    wgpu_kernel!([Embedding] {
        init(_, s, _) -> Bags { Bags::new((s.ids.count(), 1), false, s.table, s.totals) }
        forward(this, t, wgpu) { this.forward(wgpu, t.ids.values(), t.table.values(), t.y.out()) }
        backward(this, t, wgpu) { this.backward(wgpu, [t.ids.values(), t.y.seeds(), t.table.grad_out(), t.totals.out()]) }
    });

    wgpu_kernel!([EmbeddingBag] {
        init(op, s, _) -> Bags { Bags::new(rows_and_width(s.ids.sizes()), op.mean, s.table, s.totals) }
        forward(this, t, wgpu) { this.forward(wgpu, t.ids.values(), t.table.values(), t.y.out()) }
        backward(this, t, wgpu) { this.backward(wgpu, [t.ids.values(), t.y.seeds(), t.table.grad_out(), t.totals.out()]) }
    });
}

impl<'g, S: Shape, I: Element> Tensor<'g, S, I> {
    /// Looks these ids up in the new table `name.weight`, which starts from the standard normal distribution.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Seq, Vocab, Embed);
    /// # let g = GraphBuilder::new();
    /// let (_, ids) = g.index_input("ids", (Batch.up_to(8), Seq.of(5)));
    /// let x: Tensor<(Batch, Seq, Embed)> = ids.embedding("tokens", Vocab.of(100), Embed.of(16));
    /// assert_eq!(x.size(Embed), 16);
    /// ```
    #[track_caller]
    pub fn embedding<V: Axis, W: Axis>(
        self,
        name: impl AsRef<str>,
        rows: Dim<V>,
        width: Dim<W>,
    ) -> Tensor<'g, S::Then<W>>
    where
        S: Leading,
        I: Integer,
    {
        let _scope = self.graph().enter(name.as_ref());
        self.embedding_with(self.graph().weight("weight", (rows, width), Init::normal(0.0, 1.0)))
    }

    /// Looks these ids up in `table`, which may start in another way, or be tied to another layer.
    #[track_caller]
    pub fn embedding_with<V: Axis, W: Axis, E: Float>(self, table: Tensor<'g, (V, W), E>) -> Tensor<'g, S::Then<W>, E>
    where
        S: Leading,
        I: Integer,
    {
        Embedding.call(self.graph()).ids(self).table(table).finish()
    }

    /// For each bag of ids along the last axis, the sum of their rows in `table`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Bag, Item, Embed);
    /// # let g = GraphBuilder::new();
    /// let table = g.constant((Item.of(3), Embed.of(1)), &[1f32, 10., 100.]);
    /// let y = g.constant((Bag.of(3),), &[0, 2, 2]).embedding_bag_sum(table).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [201.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn embedding_bag_sum<V: Axis, W: Axis, E: Float>(
        self,
        table: Tensor<'g, (V, W), E>,
    ) -> Tensor<'g, WithLast<S, W>, E>
    where
        S: HasLast,
        I: Integer,
    {
        EmbeddingBag { mean: false }.call(self.graph()).ids(self).table(table).finish()
    }

    /// As [`embedding_bag_sum`](Self::embedding_bag_sum), with the mean of the rows. An empty bag gives zeros.
    #[track_caller]
    pub fn embedding_bag_mean<V: Axis, W: Axis, E: Float>(
        self,
        table: Tensor<'g, (V, W), E>,
    ) -> Tensor<'g, WithLast<S, W>, E>
    where
        S: HasLast,
        I: Integer,
    {
        EmbeddingBag { mean: true }.call(self.graph()).ids(self).table(table).finish()
    }
}
