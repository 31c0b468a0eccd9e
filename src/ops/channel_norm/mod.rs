//! Norms with statistics for each channel, or for each group of channels.

#[cfg(feature = "cuda")]
pub(super) mod cuda;

use slotgrad_kernels::norm;

use super::layer_norm::{Feature, Norm, Standardized, backward_buffers, check_eps, forward_buffers};
use super::support::*;
use crate::task::Mode;

builtin!(BatchNorm, GroupNorm);

/// Normalises each channel over all other axes: in training by the batch's statistics, which it blends into the
/// running ones, and in evaluation by the running ones.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The position of the channels' axis. The default is 1.
    pub axis: usize,
    /// What is added to the variance. The default is 1e-5.
    pub eps: f32,
    /// The share of the running statistics that a batch's replace. The default is 0.1.
    pub momentum: f32,
    /// The mode to run in, whatever the session's is.
    pub mode: Option<Mode>,
}

impl Default for BatchNorm {
    fn default() -> Self {
        Self { axis: 1, eps: 1e-5, momentum: 0.1, mode: None }
    }
}

/// Declares the signature and the kernel of a batch norm, alone or fused. The first closure gives the norm and whether
/// a ReLU comes last. The second gives what backward needs for a ReLU after a residual: `y`, and the residual's gradient.
macro_rules! batch_norm_task {
    (
        $operator:ident $name:literal $($meaning:ident)?, $visibility:vis $call:ident $kernel:ident, |$op:ident| $parts:expr,
        [$($residual:ident($($residual_flags:tt)*))?] y($($y_flags:tt)*)
        $(, backward reads $saved:ident and writes $rectified:ident)?
    ) => {
        #[operator($operator, name = $name, kernel = $kernel, rules, $($meaning)?)]
        $visibility struct $call<S: Shape, C: Axis, E: Float> {
            #[input(saved)]
            x: Tensor<S, E>,
            #[weight(saved)]
            weight: Option<Tensor<(C,)>>,
            #[weight]
            bias: Option<Tensor<(C,)>>,
            #[state]
            running_mean: Tensor<(C,)>,
            #[state]
            running_variance: Tensor<(C,)>,
            $(#[input($($residual_flags)*)] $residual: Option<Tensor<S, E>>,)?
            #[output($($y_flags)*)]
            y: Tensor<S, E>,
            #[stash]
            statistics: [f32],
            #[scratch]
            scratch: [f32],
            #[argument]
            mode: Mode,
        }

        struct $kernel(slotgrad_kernels::norm::BatchNorm);

        impl $kernel {
            /// Asks for all that each device needs, and gives the scratch back.
            fn arranged<'a>($op: &$operator, s: Setup<'a, Self>) -> Result<(slotgrad_kernels::norm::BatchNorm, [&'a mut HiddenSetup; 2])> {
                let ((op, relu), residual): ((BatchNorm, bool), _) = ($parts, None$(.or(s.$residual))?);
                let norm = op.kernel(s.x.sizes(), s.mode, residual.is_some(), relu)?;
                $crate::ops::channel_norm::channels_last(op.axis, [s.x, s.y].into_iter().chain(residual));
                s.statistics.resize(norm.stash_len());
                Ok((norm, [s.statistics, s.scratch]))
            }
        }

        impl Kernel for $kernel {
            type Op = $operator;
            type Device = Cpu;

            fn runs_on(cpu: &Cpu) -> bool {
                !cpu.is_interpreter()
            }

            fn init(op: &$operator, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
                let (norm, [_, scratch]) = Self::arranged(op, s)?;
                scratch.resize_each(norm.forward_scratch(cpu.engine()), norm.backward_scratch(cpu.engine()));
                Ok(Self(norm))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                let (mean, variance) = (t.running_mean.write(), t.running_variance.write());
                let (running, residual) = (slotgrad_kernels::norm::Running { mean, variance }, None$(.or(t.$residual.read()))?);
                self.0.forward(cpu.engine(), $crate::ops::layer_norm::forward_buffers!(t, bias), Some(running), residual);
                Ok(())
            }
        }

        impl BackwardKernel for $kernel {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                let (y, dresidual) = (None$(.or(Some(t.$saved.read())))?, None$(.or(t.$rectified.grad_target()))?);
                self.0.backward(cpu.engine(), $crate::ops::layer_norm::backward_buffers!(t, bias), y, dresidual);
                Ok(())
            }
        }

        cuda_kernel!([$operator] {
            init(op, s, cuda) -> $crate::ops::channel_norm::cuda::Channels {
                as_stored([s.x, s.y]);
                $(let mut s = s;
                s.$residual.iter_mut().for_each(|own| own.take_as_stored());)?
                $crate::ops::channel_norm::cuda::Channels::of_batch(cuda, $kernel::arranged(op, s)?.0)
            }
            forward(this, t, cuda) {
                let tensors = [t.x.floats(), Elements::default()$(.or(t.$residual.floats()))?];
                let parameters = [t.weight.read().at(), t.bias.read().at(), t.statistics.overwrite().at()];
                this.forward(cuda, tensors, parameters, t.y.out(), [t.running_mean.write().at(), t.running_variance.write().at()])
            }
            backward(this, t, cuda) {
                let tensors = [t.x.floats(), Elements::default()$(.or(t.$saved.floats()))?, t.y.grad_floats()];
                let targets = [t.x.grad_out(), t.weight.grad_out(), t.bias.grad_out(), None$(.or(Some(t.$rectified.grad_out())))?.unwrap_or_default()];
                this.backward(cuda, tensors, [t.weight.read().at(), t.statistics.read().at()], targets)
            }
        });

        wgpu_kernel!([$operator] {
            init(op, s, _) -> Channels {
                let (norm, [stash, scratch]) = $kernel::arranged(op, s)?;
                stash.resize(4 * norm.channels);
                scratch.resize_each(0, 2 * norm.channels);
                Channels(norm)
            }
            forward(this, t, wgpu) {
                let read = [t.x.values(), t.weight.values(), t.bias.values(), Bound::NONE$(.or(t.$residual.values()))?];
                this.forward(wgpu, read, [t.y.out(), t.statistics.out(), t.running_mean.out(), t.running_variance.out()])
            }
            backward(this, t, wgpu) {
                let read = [t.x.values(), t.weight.values(), t.statistics.values(), Bound::NONE$(.or(t.$saved.values()))?, t.y.seeds()];
                let targets = [t.x.grad_out(), t.weight.grad_out(), t.bias.grad_out(), Bound::NONE$(.or(t.$rectified.grad_out()))?];
                this.backward(wgpu, read, targets, t.scratch.out())
            }
        });
    };
}

pub(super) use batch_norm_task;

batch_norm_task!(BatchNorm "batch_norm" defined, pub BatchNormCall BatchNormKernel, |op| (*op, false), [] y(normalised));

pub(super) const NO_VARIANCE: &str = "one value for each channel has no variance: train on larger batches";

impl BatchNorm {
    /// Checks the attributes, and that the running mean has a value for each channel of `x`.
    pub(super) fn check(&self, x: &TensorType, running_mean: &TensorType) -> Result<()> {
        check_eps(self.eps)?;
        check_share("momentum", self.momentum)?;
        check_channels(x.axis(self.axis)?, Some(running_mean))
    }

    /// The kernel for an input of these sizes.
    pub(super) fn kernel(&self, sizes: &[usize], mode: Mode, residual: bool, relu: bool) -> Result<norm::BatchNorm> {
        let Self { axis, eps, momentum, .. } = *self;
        let (rows, training) =
            (slotgrad_kernels::Axis::of(sizes, axis).lines(), self.mode.unwrap_or(mode) == Mode::Training);
        ensure!(rows != 1 || !training, Size, "{NO_VARIANCE}");
        Ok(norm::BatchNorm { rows, channels: sizes[axis], eps, momentum, training, residual, relu, silu: false })
    }
}

impl Rules for BatchNorm {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        self.check(s.x, s.running_mean)
    }

    fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
        super::fused::folded_norm::rule(pair)
    }

    fn is_total(&self) -> bool {
        true
    }

    fn is_cheap(&self) -> bool {
        true
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        match axis.slot() == "x" && axis.position() != self.axis {
            true if self.mode == Some(Mode::Evaluation) => Mixing::Apart,
            true => Mixing::Normalised,
            false => Mixing::Mixed,
        }
    }

    fn doubt(&self) -> Option<String> {
        let momentum = self.momentum;
        // A momentum of 1 is the usual way to set the statistics from one large batch.
        (0.9..1.0).contains(&momentum).then(|| {
            format!(
                "the momentum {momentum} is the share of the new batch, so the running statistics forget all others: \
                 give {:.3} to keep that share of the old ones",
                1.0 - momentum
            )
        })
    }
}

impl Define for BatchNorm {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (sizes, mean, variance) =
            (t.x.sizes(), t.running_mean.read().with_axes(AnyShape), t.running_variance.read().with_axes(AnyShape));
        let others = Vec::from_iter((0..sizes.len()).filter(|&axis| axis != self.axis));
        let rows = others.iter().map(|&axis| sizes[axis]).product::<usize>() as f32;
        if self.mode.unwrap_or(t.mode) == Mode::Evaluation || rows == 0.0 {
            let y = (t.x - mean.along(&others, t.x)) * (variance + self.eps).rsqrt().along(&others, t.x);
            return scaled_and_shifted(y, self.axis, t.weight, t.bias);
        }
        if rows == 1.0 {
            return t.x.fail(ErrorKind::Size, NO_VARIANCE.into());
        }
        let batch = Standardized::new(t.x, &others, self.eps);
        let blend = |old: Tensor<'g, AnyShape>, new: Tensor<'g, AnyShape>| {
            (old * (1.0 - self.momentum) + new * self.momentum).with_axes((Self::C,))
        };
        t.running_mean.assign(blend(mean, batch.mean));
        t.running_variance.assign(blend(variance, batch.variance * (rows / (rows - 1.0))));
        scaled_and_shifted(batch.values, self.axis, t.weight, t.bias)
    }
}

/// `weight y + bias`, with a weight and a bias for each position along `axis`.
fn scaled_and_shifted<'g>(
    y: Tensor<'g, AnyShape>,
    axis: usize,
    weight: Option<Tensor<'g, impl Shape>>,
    bias: Option<Tensor<'g, impl Shape>>,
) -> Tensor<'g, AnyShape> {
    let y = weight.map_or(y, |weight| y * weight.spread(vec![axis], y.sizes()));
    bias.map_or(y, |bias| y + bias.spread(vec![axis], y.sizes()))
}

fn check_channels(channels: &Extent, values: Option<&TensorType>) -> Result<()> {
    let count = values.map_or(channels.size(), TensorType::count);
    ensure!(count == channels.size(), Size, "the input has {channels}, but the norm has values for {count} channels");
    Ok(())
}

/// Asks for each of `tensors` with the axis at `position` innermost.
pub(super) fn channels_last<'a>(position: usize, tensors: impl IntoIterator<Item = &'a mut SlotSetup>) {
    for tensor in tensors {
        tensor.set_order(&Vec::from_iter((0..tensor.sizes().len()).filter(|&axis| axis != position).chain([position])));
    }
}

/// Normalises each group of neighbouring channels of each sample. The samples lie along the first axis.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GroupNorm {
    /// The position of the channels' axis. The default is 1.
    pub axis: usize,
    /// How many groups the channels form. The default is 1.
    pub groups: usize,
    /// What is added to the variance. The default is 1e-5.
    pub eps: f32,
}

impl Default for GroupNorm {
    fn default() -> Self {
        Self { axis: 1, groups: 1, eps: 1e-5 }
    }
}

#[operator(GroupNorm, name = "group_norm", kernel = GroupNormKernel, rules, defined)]
pub struct GroupNormCall<S: Shape, C: Axis, D: Axis, E: Float> {
    #[input(saved)]
    x: Tensor<S, E>,
    #[weight(saved)]
    weight: Option<Tensor<(C,)>>,
    #[weight]
    bias: Option<Tensor<(D,)>>,
    #[output(normalised)]
    y: Tensor<S, E>,
    #[stash]
    statistics: [f32],
    #[scratch]
    scratch: [f32],
}

impl GroupNorm {
    /// The kernel for an input of these sizes.
    pub(super) fn kernel(&self, sizes: &[usize]) -> norm::GroupNorm {
        let (Self { axis, groups, eps }, samples) = (*self, sizes[0]);
        let sample = slotgrad_kernels::Axis::of(&sizes[1..], axis - 1);
        norm::GroupNorm { samples, positions: sample.lines(), channels: sample.len, groups, eps }
    }
}

impl Rules for GroupNorm {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (channels, groups) = (s.x.axis(self.axis)?, self.groups);
        ensure!(self.axis > 0, Size, "the samples lie along the first axis, so {channels} must come after it");
        ensure!(groups > 0 && channels.size().is_multiple_of(groups), Size, "{groups} groups do not divide {channels}");
        check_channels(channels, s.weight)?;
        check_channels(channels, s.bias)?;
        check_eps(self.eps)
    }

    fn is_total(&self) -> bool {
        true
    }

    fn is_cheap(&self) -> bool {
        true
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.slot() == "x" && axis.position() == 0)
    }
}

impl Define for GroupNorm {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let sizes = t.x.sizes();
        let [before, from] = [&sizes[1..self.axis], &sizes[self.axis..]].map(|axes| axes.iter().product());
        let grouped = t.x.reshaped([sizes[0], before, self.groups, from / self.groups]);
        let y = Standardized::new(grouped, &[1, 3], self.eps).values.reshaped(sizes);
        scaled_and_shifted(y, self.axis, t.weight, t.bias)
    }
}

struct GroupNormKernel(norm::GroupNorm);

impl Kernel for GroupNormKernel {
    type Op = GroupNorm;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(op: &GroupNorm, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let norm = op.kernel(s.x.sizes());
        channels_last(op.axis, [s.x, s.y]);
        s.statistics.resize(norm.stash_len());
        s.scratch.resize_each(norm.forward_scratch(cpu.engine()), norm.backward_scratch(cpu.engine()));
        Ok(Self(norm))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.forward(cpu.engine(), forward_buffers!(t, bias));
        Ok(())
    }
}

impl BackwardKernel for GroupNormKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.backward(cpu.engine(), backward_buffers!(t, bias));
        Ok(())
    }
}

cuda_kernel!([GroupNorm] {
    init(op, s, cuda) -> cuda::Channels {
        let norm = op.kernel(s.x.sizes());
        as_stored([s.x, s.y]);
        channels_last(op.axis, [s.x, s.y]);
        s.statistics.resize(norm.stash_len());
        cuda::Channels::of_groups(cuda, norm)
    }
    forward(this, t, cuda) {
        let parameters = [t.weight.read().at(), t.bias.read().at(), t.statistics.overwrite().at()];
        this.forward(cuda, [t.x.floats(), Elements::default()], parameters, t.y.out(), [0, 0])
    }
    backward(this, t, cuda) {
        let targets = [t.x.grad_out(), t.weight.grad_out(), t.bias.grad_out(), Out::default()];
        this.backward(cuda, [t.x.floats(), Elements::default(), t.y.grad_floats()], [t.weight.read().at(), t.statistics.read().at()], targets)
    }
});

/// The options of a batch norm whose channels lie along `A`. The bare axis gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RunningNorm<A: Axis> {
    norm: Norm<A>,
    operator: BatchNorm,
}

impl<A: Axis> RunningNorm<A> {
    /// A batch norm with a weight that starts at 1, and a bias that starts at 0.
    pub fn new(axis: A) -> Self {
        Self { norm: Norm::new(axis), operator: BatchNorm::default() }
    }

    /// What is added to the variance. The default is 1e-5.
    pub fn eps(self, eps: f32) -> Self {
        Self { operator: BatchNorm { eps, ..self.operator }, ..self }
    }

    /// The share of the running statistics that a batch's replace. The default is 0.1.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { operator: BatchNorm { momentum, ..self.operator }, ..self }
    }

    /// Runs the layer in this mode, whatever the session's is. [`Mode::Evaluation`] freezes its statistics.
    pub fn mode(self, mode: Mode) -> Self {
        Self { operator: BatchNorm { mode: Some(mode), ..self.operator }, ..self }
    }

    /// Whether the layer has a weight.
    pub fn weight(self, weight: bool) -> Self {
        Self { norm: self.norm.weight(weight), ..self }
    }

    /// Whether the layer has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { norm: self.norm.bias(bias), ..self }
    }
}

impl<A: Axis> From<A> for RunningNorm<A> {
    fn from(axis: A) -> Self {
        Self::new(axis)
    }
}

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// A batch norm with the weights `name.weight` and `name.bias`, and the states `name.running_mean` and
    /// `name.running_var`. `channels` is an axis, or a [`RunningNorm`].
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Height, Width);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Channel.of(3), Height.of(4), Width.of(4)));
    /// x.batch_norm("norm", Channel).relu().output();
    /// assert_eq!(g.build()?.parameter_count(), 2 * 3);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn batch_norm<A: Axis, Place>(self, name: impl AsRef<str>, channels: impl Into<RunningNorm<A>>) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let (RunningNorm { norm, operator }, axis, graph) = (channels.into(), position::<S, A, Place>(), self.graph());
        let _scope = graph.enter(name.as_ref());
        let [weight, bias] = norm.parameters(self.erase(), &[axis]);
        let dims = || DimsOf::<(Feature,)>::new(vec![self.erase().dim_at(axis)]);
        let (mean, variance) = (
            graph.state("running_mean", dims(), Init::zeros()),
            graph.state("running_var", dims(), Init::constant(1.0)),
        );
        let call = BatchNorm { axis, ..operator }.call(graph).x(self).maybe_weight(weight).maybe_bias(bias);
        call.running_mean(mean).running_variance(variance).finish()
    }

    /// A group norm with the weights `name.weight` and `name.bias`. `channels` is an axis, or a [`Norm`]. The samples
    /// lie along the first axis.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel);
    /// # let g = GraphBuilder::new();
    /// let x = g.constant((Batch.of(1), Channel.of(4)), &[1f32, 3., 10., 30.]);
    /// let y = x.group_norm("norm", Channel, 2).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!(session.predict(&Feed::new(), y)?.iter().all(|y| (y.abs() - 1.0).abs() < 1e-4));
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn group_norm<A: Axis, Place>(self, name: impl AsRef<str>, channels: impl Into<Norm<A>>, groups: usize) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let (norm, axis, _scope) = (channels.into(), position::<S, A, Place>(), self.graph().enter(name.as_ref()));
        let [weight, bias] = norm.parameters(self.erase(), &[axis]);
        let operator = GroupNorm { axis, groups, eps: norm.eps.unwrap_or(GroupNorm::default().eps) };
        operator.call(self.graph()).x(self).maybe_weight(weight).maybe_bias(bias).finish()
    }

    /// Normalises each channel of each sample by itself: a [`group_norm`](Self::group_norm) with a group for each channel.
    /// It has a weight and a bias unless a [`Norm`] says otherwise, where PyTorch's layer has none.
    #[doc = listing!(Batch Channel Time; "let x = g.constant((Batch.of(1), Channel.of(2), Time.of(2)), &[1f32, 3., 30., 10.]);"
        "let y = x.instance_norm(\"norm\", Channel);" => "[-1., 1., 1., -1.]")]
    #[track_caller]
    pub fn instance_norm<A: Axis, Place>(self, name: impl AsRef<str>, channels: impl Into<Norm<A>>) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        self.group_norm(name, channels, self.sizes().get(position::<S, A, Place>()).copied().unwrap_or(1))
    }
}
