//! Norms over the features of each sample.

use std::marker::PhantomData;

use slotgrad_kernels::norm;

use super::Flatten;
use super::support::*;

crate::axes!(pub(super) Feature);

builtin!(LayerNorm, RmsNorm);

macro_rules! norms {
    ($(
        $(#[$documentation:meta])*
        $operator:ident $name:literal $call:ident $kernel:ident, eps: $eps:literal, centered: $centered:literal $(, $bias:ident)?;
    )*) => {$(
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $operator {
            #[doc = concat!("What is added under the root. The default is ", stringify!($eps), ".")]
            pub eps: f32,
        }

        impl Default for $operator {
            fn default() -> Self {
                Self { eps: $eps }
            }
        }

        #[operator($operator, name = $name, kernel = $kernel, rules, defined)]
        pub struct $call<L: Shape, A: Axis, E: Float> {
            #[input(saved)]
            x: Tensor<(L, A), E>,
            #[weight(saved)]
            weight: Option<Tensor<(A,)>>,
            $(#[weight] $bias: Option<Tensor<(A,)>>,)?
            #[output(normalised)]
            y: Tensor<(L, A), E>,
            #[stash]
            statistics: [f32],
            #[scratch]
            scratch: [f32],
        }

        impl Rules for $operator {
            fn sizes(&self, _: Sizes<Self>) -> Result<()> {
                check_eps(self.eps)
            }

            fn is_cheap(&self) -> bool {
                true
            }

    fn is_total(&self) -> bool {
        self.eps > 0.0
    }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                Mixing::apart_if(!axis.is_last())
            }
        }

        impl $operator {
            fn arranged(&self, x: &SlotSetup, statistics: &mut HiddenSetup) -> norm::LayerNorm {
                let (rows, width) = rows_and_width(x.sizes());
                let norm = norm::LayerNorm { rows, width, eps: self.eps, centered: $centered };
                statistics.resize(norm.stash_len());
                norm
            }
        }

        struct $kernel(norm::LayerNorm);

        impl Kernel for $kernel {
            type Op = $operator;
            type Device = Cpu;

            fn runs_on(cpu: &Cpu) -> bool {
                !cpu.is_interpreter()
            }

            fn init(op: &$operator, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
                let norm = op.arranged(s.x, s.statistics);
                [s.x, s.y].into_iter().for_each(|own| own.separable = own.sizes().len() - 1);
                s.scratch.resize_each(norm.forward_scratch(cpu.engine()), norm.backward_scratch(cpu.engine()));
                Ok(Self(norm))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                self.0.forward(cpu.engine(), forward_buffers!(t $(, $bias)?));
                Ok(())
            }
        }

        impl BackwardKernel for $kernel {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                self.0.backward(cpu.engine(), backward_buffers!(t $(, $bias)?));
                Ok(())
            }
        }

        cuda_kernel!([$operator] {
            init(op, s, cuda) -> cuda::RowNorm {
                as_stored([s.x, s.y]);
                cuda::RowNorm::new(cuda, op.arranged(s.x, s.statistics))
            }
            forward(this, t, cuda) {
                let parameters = [t.weight.read().at(), 0 $(+ t.$bias.read().at())?];
                this.forward(cuda, t.x.floats(), parameters, t.y.out(), t.statistics.overwrite().at())
            }
            backward(this, t, cuda) {
                let targets = [t.x.grad_out(), t.weight.grad_out(), None$(.or(t.$bias.grad_target()))?.into()];
                this.backward(cuda, [t.x.floats(), t.y.grad_floats()], [t.weight.read().at(), t.statistics.read().at()], targets)
            }
        });

        wgpu_kernel!([$operator] {
            init(op, s, _) -> norm::LayerNorm {
                let norm = op.arranged(s.x, s.statistics);
                s.statistics.resize(4 * norm.rows);
                norm
            }
            forward(this, t, wgpu) {
                row_norm(wgpu, this, [t.x.values(), t.weight.values(), Bound::NONE$(.or(t.$bias.values()))?], t.y.out(), t.statistics.out())
            }
            backward(this, t, wgpu) {
                let targets = [t.x.grad_out(), t.weight.grad_out(), Bound::NONE$(.or(t.$bias.grad_out()))?];
                row_norm_backward(wgpu, this, [t.x.values(), t.weight.values(), t.statistics.values(), t.y.seeds()], targets)
            }
        });
    )*};
}

/// What a norm's kernel takes in forward, from the slots that all norms have.
macro_rules! forward_buffers {
    ($t:ident $(, $bias:ident)?) => {
        slotgrad_kernels::norm::Forward {
            x: $t.x.read(),
            weight: $t.weight.read(),
            bias: None$(.or($t.$bias.read()))?,
            y: $t.y.overwrite(),
            stash: $t.statistics.overwrite(),
            scratch: $t.scratch.overwrite(),
        }
    };
}

/// What it takes in backward.
macro_rules! backward_buffers {
    ($t:ident $(, $bias:ident)?) => {
        slotgrad_kernels::norm::Backward {
            x: $t.x.read(),
            weight: $t.weight.read(),
            stash: $t.statistics.read(),
            dy: $t.y.grad(),
            dx: $t.x.grad_target(),
            dweight: $t.weight.grad_target(),
            dbias: None$(.or($t.$bias.grad_target()))?,
            scratch: $t.scratch.overwrite(),
        }
    };
}

pub(super) use {backward_buffers, forward_buffers};

norms! {
    /// `weight (x - mean) / sqrt(variance + eps) + bias` over the last axis.
    LayerNorm "layer_norm" LayerNormCall LayerNormKernel, eps: 1e-5, centered: true, bias;
    /// `weight x / sqrt(mean(x²) + eps)` over the last axis.
    RmsNorm "rms_norm" RmsNormCall RmsNormKernel, eps: 1e-6, centered: false;
}

impl Define for LayerNorm {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let y = Standardized::new(t.x.with_axes(AnyShape), &[1], self.eps).values.with_axes((Self::L, Self::A));
        let y = t.weight.map_or(y, |weight| y * weight.broadcast_like(y));
        t.bias.map_or(y, |bias| y + bias.broadcast_like(y))
    }
}

impl Define for RmsNorm {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let y = t.x * (t.x.square().mean(Self::A) + self.eps).rsqrt().broadcast_like(t.x);
        t.weight.map_or(y, |weight| y * weight.broadcast_like(y))
    }
}

/// A tensor with the mean 0 and the variance 1 over some axes, and the mean and the variance that it had.
pub(super) struct Standardized<'g> {
    pub values: Tensor<'g, AnyShape>,
    pub mean: Tensor<'g, AnyShape>,
    pub variance: Tensor<'g, AnyShape>,
}

impl<'g> Standardized<'g> {
    pub fn new(x: Tensor<'g, AnyShape>, axes: &[usize], eps: f32) -> Self {
        // Far from 0 the mean is rounded coarsely. The mean of what is left after it has the digits that were lost.
        let rough = x.detach().mean_over(axes);
        let shifted = x - rough.along(axes, x);
        let rest = shifted.mean_over(axes);
        let centered = shifted - rest.along(axes, x);
        let variance = centered.square().mean_over(axes);
        Self { values: centered * (variance + eps).rsqrt().along(axes, x), mean: rough + rest, variance }
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    pub struct RowNorm(norm::LayerNorm);

    impl RowNorm {
        pub fn new(cuda: &Raw, norm: norm::LayerNorm) -> Self {
            let own = Self(norm);
            cuda.reserve(Temporary::Kernel, own.partial_sums(cuda).1);
            own
        }

        /// The grid for the gradients of the weight and the bias, and the bytes that it writes.
        fn partial_sums(&self, cuda: &Raw) -> (Grid, usize) {
            let grid = cuda.columns(1, self.0.rows, self.0.width.div_ceil(8));
            (grid, 2 * grid.count(1) * self.0.width * size_of::<f32>())
        }

        pub fn forward(&self, cuda: &Raw, x: Elements, [weight, bias]: [u64; 2], y: Out, stash: u64) -> Result<()> {
            let norm::LayerNorm { rows, width, eps, centered } = self.0;
            launch!(cuda, LAYER_NORM.layer_norm, Grid::lines(rows, width), packed [x, y] [width]; centered, eps, x, weight, bias, y, stash, rows, width)
        }

        pub fn backward(
            &self,
            cuda: &Raw,
            [x, dy]: [Elements; 2],
            [weight, stash]: [u64; 2],
            [dx, dweight, dbias]: [Out; 3],
        ) -> Result<()> {
            let norm::LayerNorm { rows, width, centered, .. } = self.0;
            if dx.is_wanted() {
                launch!(cuda, LAYER_NORM.layer_norm_backward, Grid::lines(rows, width), packed [x, dy, dx] [width]; centered, x, weight, stash, dy, dx, rows, width)?;
            }
            if !dweight.is_wanted() && !dbias.is_wanted() {
                return Ok(());
            }
            let (grid, bytes) = self.partial_sums(cuda);
            let sums = cuda.temporary(Temporary::Kernel, bytes)?;
            launch!(cuda, LAYER_NORM.layer_norm_columns, grid, packed [x, dy] [width]; x, stash, dy, sums, rows, width)?;
            let (sums, sizes) = (Elements::of(sums), [grid.count(1), width, 2 * width]);
            cuda.sum_rows(sums, 0, sizes, 1.0, dweight)
                .and_then(|()| cuda.sum_rows(sums.skip(width), 0, sizes, 1.0, dbias))
        }
    }
}

pub(super) fn check_eps(eps: f32) -> Result<()> {
    ensure!((0.0..f32::INFINITY).contains(&eps), Setting, "eps is {eps}, but must be finite and at least 0");
    Ok(())
}

/// The options of a layer, RMS or group norm over `A`. A bare axis gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Norm<A> {
    pub(super) eps: Option<f32>,
    weight: bool,
    bias: bool,
    axes: PhantomData<A>,
}

impl<A> Norm<A> {
    /// A norm over one axis or, for a layer or RMS norm, a tuple of them. The weight starts at 1 and the bias at 0.
    pub fn new(_axes: A) -> Self {
        Self { eps: None, weight: true, bias: true, axes: PhantomData }
    }

    /// What is added to the variance. The default is 1e-5, and 1e-6 for an RMS norm.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps: Some(eps), ..self }
    }

    /// Whether the layer has a weight.
    pub fn weight(self, weight: bool) -> Self {
        Self { weight, ..self }
    }

    /// Whether the layer has a bias. An RMS norm never has one.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Declares the weight and the bias of a norm of `x` over the axes at `positions`, each as one axis.
    #[track_caller]
    pub(super) fn parameters<'g>(&self, x: AnyTensor<'g>, positions: &[usize]) -> [Affine<'g>; 2] {
        let mut declared = [None; 2];
        for (parameter, (name, is_wanted, start)) in
            declared.iter_mut().zip([("weight", self.weight, 1.0), ("bias", self.bias, 0.0)])
        {
            if is_wanted {
                let dims = AnyDims(positions.iter().map(|&axis| x.dim_at(axis)).collect());
                *parameter = Some(x.graph().weight(name, dims, Init::constant(start)).merged_from(0).seen_as());
            }
        }
        declared
    }

    /// Moves the axes at `positions` to the end of `x` as one, normalises, and moves them back.
    #[track_caller]
    fn around<'g, S: Shape, E: Element>(
        self,
        x: Tensor<'g, S, E>,
        positions: Vec<usize>,
        normalise: impl FnOnce(Tensor<'g, Rows<Feature>, E>, [Affine<'g>; 2]) -> Tensor<'g, Rows<Feature>, E>,
    ) -> Tensor<'g, S, E> {
        let (parameters, rank) = (self.parameters(x.erase(), &positions), x.erase().rank());
        let leading = Vec::from_iter((0..rank).filter(|axis| !positions.contains(axis)));
        let order = [&leading[..], &positions].concat();
        let moved = x.permuted(order.clone());
        let y = normalise(moved.merged_from(leading.len()).seen_as(), parameters);
        let y = if positions.len() == 1 { y.seen_as() } else { y.reshaped(moved.dims()) };
        y.permuted((0..rank).filter_map(|axis| order.iter().position(|&moved| moved == axis)).collect()).seen_as()
    }
}

/// The weight or the bias of a norm, if it has one.
type Affine<'g> = Option<Tensor<'g, (Feature,)>>;

impl<A: Axis> From<A> for Norm<A> {
    fn from(axis: A) -> Self {
        Self::new(axis)
    }
}

impl<E: Element> Tensor<'_, AnyShape, E> {
    /// Merges the axes from `first` on into one.
    #[track_caller]
    fn merged_from(self, first: usize) -> Self {
        let rank = self.erase().rank();
        if rank == first + 1 {
            self
        } else {
            Flatten::new(first, rank.saturating_sub(1)).call(self.graph()).x(self).finish()
        }
    }
}

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// A layer norm with the weights `name.weight` and `name.bias`. `over` is an axis, or a [`Norm`].
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Embed);
    /// # let g = GraphBuilder::new();
    /// let y = g.constant((Embed.of(2),), &[10f32, 14.]).layer_norm("norm", Embed).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!((session.predict(&Feed::new(), y)?[1] - 1.0).abs() < 1e-4);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn layer_norm<A, Place>(self, name: impl AsRef<str>, over: impl Into<Norm<A>>) -> Self
    where
        S: HasAll<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let (norm, _scope) = (over.into(), self.graph().enter(name.as_ref()));
        let operator = norm.eps.map_or_else(LayerNorm::default, |eps| LayerNorm { eps });
        norm.around(self, positions::<S, A, Place>(), |x, [weight, bias]| {
            operator.call(x.graph()).x(x).maybe_weight(weight).maybe_bias(bias).finish()
        })
    }

    /// An RMS norm with the weight `name.weight`. `over` is an axis, or a [`Norm`].
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Embed);
    /// # let g = GraphBuilder::new();
    /// let y = g.constant((Embed.of(2),), &[1f32, 7.]).rms_norm("norm", Norm::new(Embed).eps(0.0)).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!((session.predict(&Feed::new(), y)?[1] - 1.4).abs() < 1e-6);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn rms_norm<A, Place>(self, name: impl AsRef<str>, over: impl Into<Norm<A>>) -> Self
    where
        S: HasAll<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let (norm, _scope) = (over.into().bias(false), self.graph().enter(name.as_ref()));
        let operator = norm.eps.map_or_else(RmsNorm::default, |eps| RmsNorm { eps });
        norm.around(self, positions::<S, A, Place>(), |x, [weight, _]| {
            operator.call(x.graph()).x(x).maybe_weight(weight).finish()
        })
    }
}
