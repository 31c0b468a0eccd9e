//! The largest and the smallest elements along axes. A NaN is the extreme of its line, but has no position in a ranking.

use paste::paste;
use slotgrad_kernels::index::Gather;
use slotgrad_kernels::reduce::{self, Extreme};

use super::fold::Merge;
use super::support::*;

builtin!(Max, Min, ArgMax, ArgMin, TopK);

/// The axes that a search over `axes` leaves.
pub(super) fn searched<'a>(x: &'a TensorType, axes: &[usize]) -> Result<Vec<&'a Extent>> {
    let left = without(x, axes)?;
    for axis in axes.iter().map(|&axis| &x.axes()[axis]) {
        ensure!(axis.size() > 0, Size, "{axis} is empty, so it has no largest or smallest element");
    }
    Ok(left)
}

/// Asks for `x` with `axes` next to each other, where the first of them is, and folds it around them.
fn fold(x: &mut SlotSetup, axes: &[usize]) -> slotgrad_kernels::Axis {
    let (inside, outside): (Vec<_>, Vec<_>) = (0..x.sizes().len()).partition(|axis| axes.contains(axis));
    let (before, after) = outside.split_at(inside.first().copied().unwrap_or(0));
    x.set_order(&[before, &inside, after].concat());
    let [outer, len, inner] = [before, &inside, after].map(|axes| axes.iter().map(|&axis| x.sizes()[axis]).product());
    slotgrad_kernels::Axis { outer, len, inner }
}

macro_rules! extremes {
    ($($operator:ident $name:literal $position:literal $word:literal $largest:literal $meaning:ident => $value:literal at $at:literal;)*) => { paste! { $(
        over_axes! {
            #[doc = concat!("The ", $word, " element over some axes. Equal ones share the gradient evenly.")]
            $operator
        }

        #[operator($operator, name = $name, kernel = [<$operator Kernel>], rules, $meaning)]
        pub struct [<$operator Call>]<S: Shape, T: Shape, E: Float> {
            #[input(saved)]
            x: Tensor<S, E>,
            #[output(saved)]
            y: Tensor<T, E>,
        }

        impl Rules for $operator {
            fn sizes(&self, s: Sizes<Self>) -> Result<()> {
                s.y.set(searched(s.x, &self.axes)?);
                Ok(())
            }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                Mixing::without(&self.axes, axis, Mixing::Mixed)
            }
        }

        struct [<$operator Kernel>](Extreme);

        impl Kernel for [<$operator Kernel>] {
            type Op = $operator;
            type Device = Cpu;

            fn init(op: &$operator, s: Setup<Self>, _: &Cpu) -> Result<Self> {
                Ok(Self(Extreme { axis: fold(s.x, &op.axes), largest: $largest }))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                self.0.forward(cpu.engine(), t.x.read(), t.y.overwrite());
                Ok(())
            }
        }

        impl BackwardKernel for [<$operator Kernel>] {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                if let (x, Some(dx)) = (t.x.read(), t.x.grad_target()) {
                    self.0.backward(cpu.engine(), x, t.y.read(), t.y.grad(), dx);
                }
                Ok(())
            }
        }

        cuda_kernel!([$operator] {
            init(op, s, _) -> Lines { Lines::new(&op.axes, [s.x]) }
            forward(this, t, cuda) { this.launch_extremes(cuda, $largest, t.x.read().at(), [t.y.overwrite().at(), 0]) }
            backward(this, t, cuda) {
                let (x, Some(dx)) = (t.x.read(), t.x.grad_target()) else { return Ok(()) };
                launch!(cuda, LINES.extreme_backward, this.grid(); x, t.y.read(), t.y.grad(), dx, this.count, this.width)
            }
        });

        wgpu_kernel!([$operator] {
            init(op, s, _) -> Lines { Lines::new(&op.axes, [s.x]) }
            forward(this, t, wgpu) { this.find_extremes(wgpu, $largest, t.x.values(), [t.y.out(), Bound::NONE]) }
            backward(this, t, wgpu) {
                let own = wgpu.kernel("extreme_backward").read("x", t.x.values()).read("y", t.y.values()).read("dy", t.y.seeds());
                this.run(own, ("dx", t.x.grad_out()))
            }
        });

        along_axis! {
            #[doc = concat!("The position of the ", $word, " element along an axis. The first of equal ones wins.")]
            [<Arg $operator>]
        }

        #[operator([<Arg $operator>], name = $position, kernel = [<Arg $operator Kernel>], rules, defined)]
        pub struct [<Arg $operator Call>]<S: Shape, T: Shape, E: Float> {
            #[input]
            x: Tensor<S, E>,
            #[output]
            y: Tensor<T, i64>,
        }

        impl Rules for [<Arg $operator>] {
            fn sizes(&self, s: Sizes<Self>) -> Result<()> {
                s.y.set(searched(s.x, &[self.axis])?);
                Ok(())
            }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                Mixing::without(&[self.axis], axis, Mixing::Mixed)
            }
        }

        impl Define for [<Arg $operator>] {
            fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
                let (ranking, mut sizes) = (TopK { axis: self.axis, smallest: !$largest }, t.x.sizes());
                sizes.remove(self.axis);
                let (_, first): Ranked<AnyShape, f32> = ranking.call(t.x.graph()).x(t.x).k((TopK::K.of(1),)).finish();
                first.reshaped(sizes)
            }
        }

        struct [<Arg $operator Kernel>](Extreme);

        impl Kernel for [<Arg $operator Kernel>] {
            type Op = [<Arg $operator>];
            type Device = Cpu;

            fn init(op: &Self::Op, s: Setup<Self>, _: &Cpu) -> Result<Self> {
                Ok(Self(Extreme { axis: fold(s.x, &[op.axis]), largest: $largest }))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                Domain::Ranked.check(cpu, t.x.read())?;
                self.0.positions(cpu.engine(), t.x.read(), t.y.overwrite());
                Ok(())
            }
        }

        cuda_kernel!([[<Arg $operator>]] {
            init(op, s, _) -> Lines { Lines::new(&[op.axis], [s.x]) }
            forward(this, t, cuda) {
                Domain::Ranked.watch_lines(cuda, t.x.read(), this.width, this.inner)?;
                this.launch_extremes(cuda, $largest, t.x.read().at(), [0, t.y.overwrite().at()])
            }
        });

        wgpu_kernel!([[<Arg $operator>]] {
            init(op, s, _) -> Lines { Lines::new(&[op.axis], [s.x]) }
            forward(this, t, wgpu) {
                Domain::Ranked.guard_lines(wgpu, t.x.values(), this.width, this.inner)?;
                this.find_extremes(wgpu, $largest, t.x.values(), [Bound::NONE, t.y.out()])
            }
        });

        impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
            #[doc = concat!("The ", $word, " element over `axes`: one axis, or a tuple of them. NaN beats any number.")]
            ///
            /// ```
            /// # use slotgrad::prelude::*;
            /// axes!(Class);
            /// # let g = GraphBuilder::new();
            #[doc = concat!("let y = g.constant((Class.of(3),), &[1f32, 7., 2.]).", $name, "(Class).output();")]
            /// # let mut session = Session::inference(g.build()?).build()?;
            #[doc = concat!("assert_eq!(*session.predict(&Feed::new(), y)?, [", $value, "]);")]
            /// # Result::<()>::Ok(())
            /// ```
            #[track_caller]
            pub fn [<$operator:lower>]<A, Place>(self, _axes: A) -> Tensor<'g, S::Rest, E>
            where
                S: HasAll<A, Place> + Unambiguous<A>,
                E: Number,
            {
                self.erase().reduction(positions::<S, A, Place>(), Merge::$operator).typed()
            }

            #[doc = concat!("The position of the first ", $word, " element along `axis`. A NaN is an error of the step.")]
            ///
            /// ```
            /// # use slotgrad::prelude::*;
            /// axes!(Class);
            /// # let g = GraphBuilder::new();
            #[doc = concat!("let y = g.constant((Class.of(3),), &[1f32, 7., 2.]).", $position, "(Class).output();")]
            /// # let mut session = Session::inference(g.build()?).build()?;
            #[doc = concat!("assert_eq!(*session.predict(&Feed::new(), y)?, [", $at, "]);")]
            /// # Result::<()>::Ok(())
            /// ```
            #[track_caller]
            pub fn [<arg $operator:lower>]<A: Axis, Place>(self, _axis: A) -> Tensor<'g, S::Without, i64>
            where
                S: Has<A, Place> + Unambiguous<A>,
                E: Number,
            {
                let (_caller, axis) = (self.graph().for_caller(), position::<S, A, Place>());
                self.erase().ranked_for(axis, Merge::$operator).apply([<Arg $operator>]::new(axis)).typed()
            }
        }
    )* }};
}

extremes! {
    Max "max" "argmax" "largest" true derived => "7." at 1;
    Min "min" "argmin" "smallest" false defined => "1." at 0;
}

impl AnyTensor<'_> {
    /// Floats that have their `extreme` along `axis` where this tensor does. Large integers would not stay apart as floats.
    pub(crate) fn ranked_for(self, axis: usize, extreme: Merge) -> Self {
        if self.element().is_float() {
            return self;
        }
        let others = (0..self.rank()).filter(|&other| other != axis).collect();
        let winners = self.folded(vec![axis], extreme).spread(others, AnyDims(self.dims()));
        let wins = self.with(super::compare::Equal, winners).floats();
        if extreme == Merge::Max { wins } else { -wins }.erase()
    }
}

impl Derive for Max {
    fn derive<'g>(&self, Change { t, dt, y, .. }: Change<'g, Self>) -> Results<'g, Self> {
        let is_largest = t.x.equal(y.along(&self.axes, t.x));
        is_largest.select(dt.x, 0.0).sum_over(&self.axes) / is_largest.to_f32().sum_over(&self.axes)
    }
}

impl Define for Min {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        -(-t.x).max_over(&self.axes)
    }
}

/// The `k` largest or smallest elements along an axis, in order, and their positions. Of equal ones the earlier comes
/// first. A NaN is an error of the step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TopK {
    /// The position of the axis.
    pub axis: usize,
    /// Whether the smallest elements are wanted instead.
    #[serde(default)]
    pub smallest: bool,
}

impl TopK {
    /// The largest elements along the axis at this position.
    pub fn new(axis: usize) -> Self {
        Self { axis, smallest: false }
    }
}

#[operator(TopK, name = "top_k", kernel = TopKKernel, rules, derived)]
pub struct TopKCall<S: Shape, T: Shape, K: Axis, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[size]
    k: Dims<(K,)>,
    #[output]
    values: Tensor<T, E>,
    #[output(saved)]
    positions: Tensor<T, i64>,
}

impl Rules for TopK {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (all, k, mut axes) = (s.x.axis(self.axis)?, s.k.axis(0)?, s.x.axes().to_vec());
        ensure!(k.size() <= all.size(), Size, "{k} elements cannot be taken from {all}");
        axes[self.axis] = k.clone();
        s.values.set(&axes);
        s.positions.set(axes);
        Ok(())
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        let is_apart = axis.slot() == "x" && axis.position() != self.axis;
        if is_apart { Mixing::ApartAt(axis.position()) } else { Mixing::Mixed }
    }
}

impl Derive for TopK {
    fn derive<'g>(&self, Change { dt, y: (_, positions), .. }: Change<'g, Self>) -> Results<'g, Self> {
        (super::Gather::new(self.axis).call(dt.x.graph()).x(dt.x).indices(positions).finish(), positions)
    }
}

struct TopKKernel {
    ranking: reduce::TopK,
    /// The sizes of the input and of the outputs, folded around the axis.
    sizes: [[usize; 3]; 2],
}

impl Kernel for TopKKernel {
    type Op = TopK;
    type Device = Cpu;

    fn init(op: &TopK, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        let (axis, k) = (fold(s.x, &[op.axis]), s.k.count());
        Ok(Self {
            ranking: reduce::TopK { axis, k, largest: !op.smallest },
            sizes: [axis.len, k].map(|len| [axis.outer, len, axis.inner]),
        })
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        Domain::Ranked.check(cpu, t.x.read())?;
        self.ranking.forward(cpu.engine(), t.x.read(), t.values.overwrite(), t.positions.overwrite());
        Ok(())
    }
}

impl BackwardKernel for TopKKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        if let Some(dx) = t.x.grad_target() {
            let gather = Gather { source: &self.sizes[0], picked: &self.sizes[1], axis: 1 };
            gather
                .scatter_add_in_f32(cpu.engine(), t.positions.read(), t.values.grad(), dx)
                .expect("forward found the positions");
        }
        Ok(())
    }
}

cuda_kernel!([TopK] {
    init(op, s, cuda) -> (Lines, usize, bool, Sorting) {
        let (lines, k) = (Lines::new(&[op.axis], [s.x, s.values, s.positions]), s.k.count());
        let sorting = Sorting::new(lines.count, lines.width, k, 1 << u32::BITS)?;
        cuda.reserve(Temporary::Kernel, sorting.bytes());
        (lines, k, !op.smallest, sorting)
    }
    forward(&(lines, _, largest, sorting), t, cuda) {
        Domain::Ranked.watch_lines(cuda, t.x.read(), lines.width, lines.inner)?;
        let results = [t.values.overwrite().at(), t.positions.overwrite().at()];
        sorting.rank(cuda, largest, t.x.read().at(), results, cuda.temporary(Temporary::Kernel, sorting.bytes())?)
    }
    backward(&(Lines { count, width, .. }, k, ..), t, cuda) {
        let Some(dx) = t.x.grad_mut() else { return Ok(()) };
        launch!(cuda, LINES.rank_backward, cuda.grid(count * k); t.positions.read(), t.values.grad(), dx, count, width, k)
    }
});

wgpu_kernel!([TopK] {
    init(op, s, wgpu) -> (Lines, Sorting, [usize; 2]) {
        let lines = Lines::new(&[op.axis], [s.x, s.values, s.positions]);
        let sorting = Sorting { lines: lines.count, width: lines.width };
        wgpu.reserve(Temporary::Kernel, Stored::I64.bytes_of(sorting.keys()));
        (lines, sorting, [s.k.count(), (!op.smallest).into()])
    }
    forward(&(lines, sorting, [kept, is_descending]), t, wgpu) {
        let (x, values) = (t.x.values(), t.values.out());
        Domain::Ranked.guard_lines(wgpu, x, lines.width, lines.inner)?;
        let first = wgpu.kernel("sort_runs").define("KEY", "rank_key").read("x", x).size("is_descending", is_descending);
        let keys = sorting.sort(first, wgpu, wgpu.temporary(Temporary::Kernel, Stored::I64, sorting.keys())?)?;
        let own = wgpu.kernel("take_sorted").sizes(["width", "kept"], [lines.width, kept]).read("keys", keys).read("x", x);
        own.write("values", values).write("positions", t.positions.out()).run(values.count())
    }
    backward(&(lines, _, [kept, _]), t, wgpu) {
        let own = wgpu.kernel("rank_backward").sizes(["width", "kept"], [lines.width, kept]).read("positions", t.positions.values());
        own.read("dy", t.values.seeds()).write("dx", wgpu.zeroed(t.x.grad_out())?).run(lines.count * kept)
    }
});

/// Ranked elements, and the positions that they had.
pub(super) type Ranked<'g, S, E> = (Tensor<'g, S, E>, Tensor<'g, S, i64>);

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The `k` largest elements along `axis`, from the largest down, and their positions.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Class, Guess);
    /// # let g = GraphBuilder::new();
    /// let (_, positions) = g.constant((Class.of(3),), &[1f32, 7., 2.]).top_k(Class, Guess.of(2));
    /// # let positions = positions.output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), positions)?, [1, 2]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn top_k<A: Axis, K: Axis, Place>(self, _axis: A, k: Dim<K>) -> Ranked<'g, S::With<K>, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        TopK::new(position::<S, A, Place>()).call(self.graph()).x(self).k((k,)).finish()
    }

    /// The `k` smallest elements along `axis`, from the smallest up, and their positions.
    #[track_caller]
    pub fn bottom_k<A: Axis, K: Axis, Place>(self, _axis: A, k: Dim<K>) -> Ranked<'g, S::With<K>, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        TopK { axis: position::<S, A, Place>(), smallest: true }.call(self.graph()).x(self).k((k,)).finish()
    }
}
