//! Rows of a table, looked up by number.

use slotgrad_kernels::{Floats, index};

use super::support::*;
use crate::Integer;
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
        if self.mean { sums / t.ids.size(Self::B).max(1) as f32 } else { sums }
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
    use crate::ops::gpu::*;

    #[derive(Clone, Copy)]
    struct Bags {
        /// The bags, the ids of each, and the table's rows and columns.
        sizes: [usize; 4],
        factor: f32,
    }

    impl Bags {
        fn new((bags, bag_len): (usize, usize), table: &SlotSetup, is_mean: bool, scratch: &mut HiddenSetup) -> Self {
            let [rows, width] = sizes_of(table.sizes());
            let factor = if is_mean { 1.0 / bag_len.max(1) as f32 } else { 1.0 };
            let own = Self { sizes: [bags, bag_len, rows, width], factor };
            scratch.resize_each(0, own.scratch_bytes().iter().sum::<usize>() / size_of::<f32>());
            own
        }

        /// The bytes of the `places` and of the `lost` that the backward kernel takes.
        fn scratch_bytes(self) -> [usize; 2] {
            let [bags, bag_len, rows, width] = self.sizes;
            let places = if bags * bag_len < rows { rows } else { 0 };
            [places * size_of::<i64>(), rows.min(bags * bag_len) * width * size_of::<f32>()]
        }

        fn packed(self, ids: Slice<'_, i64>) -> [u64; 5] {
            joined([ids.at()].into_iter().chain(words(self.sizes)))
        }

        fn forward(self, cuda: &Raw, ids: Slice<'_, i64>, table: u64, y: u64) -> Result<()> {
            let [bags, _, rows, width] = self.sizes;
            Index::Id.watch(cuda, ids, rows, None)?;
            launch!(cuda, INDEX.embedding, cuda.grid(bags * width.div_ceil(4)); self.packed(ids), self.factor, table, y)
        }

        fn backward(self, cuda: &Raw, ids: Slice<'_, i64>, [dy, dtable, scratch]: [u64; 3]) -> Result<()> {
            if dtable == 0 {
                return Ok(());
            }
            let ([.., rows, width], warps) = (self.sizes, (16 * cuda.processors()).next_power_of_two());
            let (owners, [place_bytes, lost_bytes]) = (rows.next_power_of_two().min(warps), self.scratch_bytes());
            let grid = |across| Grid::new([owners.div_ceil(8), across, 1], [32, 8, 1]);
            let (places, lost) = (if place_bytes > 0 { scratch } else { 0 }, scratch + place_bytes as u64);
            cuda.fill_zeros(lost, lost_bytes)?;
            launch!(cuda, INDEX.embedding_places, grid(place_bytes.min(1)); self.packed(ids), places, owners)?;
            let grid = grid((warps / owners).min(width.div_ceil(32)));
            launch!(cuda, INDEX.embedding_backward, grid; self.packed(ids), self.factor, dy, dtable, places, lost, owners)
        }
    }

    cuda_kernel!([Embedding] {
        init(_, s, _) -> Bags { Bags::new((s.ids.count(), 1), s.table, false, s.totals) }
        forward(this, t, cuda) { this.forward(cuda, t.ids.read(), t.table.read().at(), t.y.overwrite().at()) }
        backward(this, t, cuda) {
            this.backward(cuda, t.ids.read(), [t.y.grad().at(), t.table.grad_mut().at(), t.totals.overwrite().at()])
        }
    });

    cuda_kernel!([EmbeddingBag] {
        init(op, s, _) -> Bags { Bags::new(rows_and_width(s.ids.sizes()), s.table, op.mean, s.totals) }
        forward(this, t, cuda) { this.forward(cuda, t.ids.read(), t.table.read().at(), t.y.overwrite().at()) }
        backward(this, t, cuda) {
            this.backward(cuda, t.ids.read(), [t.y.grad().at(), t.table.grad_mut().at(), t.totals.overwrite().at()])
        }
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
