//! Convolution.

use slotgrad_kernels::conv::ConvAxis;

use super::product::{Product, product_backward, product_forward};
use super::support::*;
use super::window::{ImageAxes, Images, Window, check_window, ones, too_large};

builtin!(Conv2d);

/// Two-dimensional convolution, as PyTorch defines it: a cross-correlation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Conv2d {
    /// The distance from one window to the next, along the height and along the width.
    pub stride: [usize; 2],
    /// The zeros at each end.
    pub padding: [usize; 2],
    /// The distance between the positions that a window reads.
    pub dilation: [usize; 2],
    /// The channels and the filters are cut into this many groups, and each filter sees only its own.
    pub groups: usize,
}

impl Default for Conv2d {
    fn default() -> Self {
        Self { stride: ones(), padding: [0; 2], dilation: ones(), groups: 1 }
    }
}

#[operator(Conv2d, name = "conv2d", kernel = ConvKernel, rules, derived)]
pub struct Conv2dCall<N: Axis, C: Axis, H: Axis, W: Axis, F: Axis, E: Float> {
    #[input(saved(for = weight))]
    x: Tensor<(N, C, H, W), E>,
    #[weight(saved(for = x))]
    weight: Tensor<(F, Resized<C>, Resized<H>, Resized<W>), E>,
    #[weight]
    bias: Option<Tensor<(F,), E>>,
    #[output]
    y: Tensor<(N, F, Resized<H>, Resized<W>), E>,
    #[scratch]
    scratch: [f32],
}

impl Conv2d {
    /// The geometry along the height (0) or the width (1).
    pub(super) fn axis(&self, axis: usize, x: &[usize], weight: &[usize]) -> Option<ConvAxis> {
        ConvAxis::new(x[2 + axis], weight[2 + axis], self.stride[axis], self.padding[axis], self.dilation[axis])
    }
}

impl Rules for Conv2d {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (x, weight, groups) = (s.x.sizes(), s.weight.sizes(), self.groups);
        let (channels, filters) = (s.x.axis(1)?, s.weight.axis(0)?);
        check_window([weight[2], weight[3]], self.stride, self.padding, self.dilation)?;
        let divides = groups > 0 && x[1].is_multiple_of(groups) && weight[0].is_multiple_of(groups);
        ensure!(divides, Size, "{groups} groups must divide both the input's {channels} and the output's {filters}");
        ensure!(
            weight[1] == x[1] / groups,
            Size,
            "each filter has {} channels, but a group of {channels} has {}",
            weight[1],
            x[1] / groups
        );
        let output = |axis: usize| match self.axis(axis, &x, &weight) {
            Some(geometry) => Ok(geometry.output),
            None => Err(too_large(&s.x.axes()[2 + axis], weight[2 + axis], self.padding[axis], self.dilation[axis])),
        };
        s.y.set([x[0], weight[0], output(0)?, output(1)?]);
        Ok(())
    }

    fn shared_out(&self) -> Option<&'static str> {
        (self.groups == 1).then_some("weight")
    }

    fn linearity(&self) -> Linearity {
        Linearity::Affine
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        match (axis.slot(), axis.position()) {
            ("x", 0) => Mixing::Apart,
            (_, 0) => Mixing::apart_if(self.groups == 1),
            (_, 1) if self.groups == 1 => Mixing::Summed,
            _ => Mixing::Mixed,
        }
    }
}

impl Derive for Conv2d {
    fn derive<'g>(&self, Change { slot, dt, y, .. }: Change<'g, Self>) -> Results<'g, Self> {
        match (slot, dt.bias) {
            ("bias", Some(change)) => change.broadcast_like(y),
            _ => self.call(y.graph()).x(dt.x).weight(dt.weight).finish(),
        }
    }
}

struct ConvKernel(Product, Flops);

impl Kernel for ConvKernel {
    type Op = Conv2d;
    type Device = Cpu;

    fn init(op: &Conv2d, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let product = Product::new(Some(*op), s.x.sizes(), s.weight.sizes());
        let (forward, backward) = product.scratch(cpu.engine(), s.x.needs_grad());
        s.scratch.resize_each(forward, backward);
        let flops = product.flops(s.x, s.weight);
        product.accept_forms(cpu.engine(), [s.x, s.weight, s.y]);
        product.lay_out([s.x, s.y]);
        Ok(Self(product, flops))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        product_forward!(self.0, t, cpu, None, t.scratch.overwrite())
    }

    fn flops(&self) -> u64 {
        self.1.forward
    }
}

impl BackwardKernel for ConvKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        product_backward!(self.0, t, cpu, t.scratch.overwrite())
    }

    fn backward_flops(&self) -> u64 {
        self.1.backward
    }
}

cuda_kernel!([Conv2d] {
    init(op, s, cuda) -> Layer { Layer::new(cuda, Some(*op), None, operands!(init s, None, Some(s.scratch))) }
    forward(this, t, cuda) { this.forward(cuda, operands!(t, Elements::default()), t.y.out(), t.scratch.overwrite().at()) }
    backward(this, t, cuda) { backward!(this, t, cuda, t.y.grad_floats(), t.scratch.overwrite().at()) }
    flops(this) { this.flops }
});

wgpu_kernel!([Conv2d] {
    init(op, s, wgpu) -> Layer { Layer::new(wgpu, Some(*op), None, [s.x, s.weight], [s.y])? }
    forward(this, t, wgpu) { this.forward(wgpu, [t.x.values(), t.weight.values(), t.bias.values(), Bound::NONE], t.y.out()) }
    backward(this, t, wgpu) { layer_backward!(this, t, wgpu, t.y.seeds()) }
    flops(this) { this.flops }
});

/// The options of a convolution layer whose filters lie along `A`. A [`Dim`] gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Filters<A: Axis> {
    pub(super) count: Dim<A>,
    pub(super) bias: bool,
    pub(super) groups: usize,
    pub(super) init: Option<Init>,
}

impl<A: Axis> Filters<A> {
    /// Filters with a bias. As in PyTorch, both it and the weight start uniform within `1 / sqrt(fan_in)`.
    pub fn new(count: Dim<A>) -> Self {
        Self { count, bias: true, groups: 1, init: None }
    }

    /// Whether the layer has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Cuts the channels and the filters into groups. One group for each channel is a depthwise convolution.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// How the weight starts. The bias then starts at zero.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }
}

impl<A: Axis> From<Dim<A>> for Filters<A> {
    fn from(count: Dim<A>) -> Self {
        Self::new(count)
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// A convolution layer, with the weights `name.weight` and `name.bias`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Height, Width);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Channel.of(3), Height.of(32), Width.of(32)));
    /// let y = x.conv2d("conv", Channel.of(16), Window::new((Height, Width), 3).stride(2).padding(1));
    /// assert_eq!((y.size(Channel), y.size(Height)), (16, 16));
    /// ```
    #[track_caller]
    pub fn conv2d<F: Axis, H: Axis, W: Axis>(
        self,
        name: impl AsRef<str>,
        filters: impl LayerOutputs<Filters<F>>,
        window: Window<(H, W)>,
    ) -> Tensor<'g, (S::Batch, F, H, W), E>
    where
        S: Images<H, W>,
        E: Float,
    {
        let Filters { count, bias, groups, init } = filters.into();
        let _scope = self.graph().enter(name.as_ref());
        let channels = self.erase().dim_at(1).divided(groups);
        let [height, width] = window.plane().size;
        let dims = vec![count.erase(), channels, height.into(), width.into()];
        let (weight, bias) = self.parameters::<(F, S::Channel, H, W), _>(dims, bias.then_some(count), init);
        let conv = window.plane().conv(groups);
        let x = window.admit(self.seen_as::<ImageAxes<S, H, W>>(), &["dilation"]);
        conv.call(self.graph()).x(x).weight(weight).maybe_bias(bias).finish()
    }
}
