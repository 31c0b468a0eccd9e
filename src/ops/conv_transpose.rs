//! Transposed convolution.

use bytemuck::{cast_slice, cast_slice_mut};
use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::copy::{Element::F32, Transfer};
use slotgrad_kernels::matmul::Epilogue;

use super::Filters;
use super::support::*;
use super::window::{ImageAxes, Images, Window, check_window, ones};

builtin!(ConvTranspose2d);

/// The transpose of a [`Conv2d`](super::Conv2d) with the same attributes: it spreads each pixel over a window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ConvTranspose2d {
    /// The distance from one window to the next, along the height and along the width.
    pub stride: [usize; 2],
    /// The positions that are cut from each end of the output.
    pub padding: [usize; 2],
    /// The positions that are added to its end: fewer than the stride or the dilation.
    pub output_padding: [usize; 2],
    /// The distance between the positions that a window writes.
    pub dilation: [usize; 2],
    /// The channels and the filters are cut into this many groups, and each filter sees only its own.
    pub groups: usize,
}

impl Default for ConvTranspose2d {
    fn default() -> Self {
        Self { stride: ones(), padding: [0; 2], output_padding: [0; 2], dilation: ones(), groups: 1 }
    }
}

#[operator(ConvTranspose2d, name = "conv_transpose2d", kernel = TransposeKernel, rules, derived)]
pub struct ConvTranspose2dCall<N: Axis, C: Axis, H: Axis, W: Axis, F: Axis, E: Float> {
    #[input(saved(for = weight))]
    x: Tensor<(N, C, H, W), E>,
    #[weight(saved(for = x))]
    weight: Tensor<(C, Resized<F>, Resized<H>, Resized<W>), E>,
    #[weight]
    bias: Option<Tensor<(F,), E>>,
    #[output]
    y: Tensor<(N, F, Resized<H>, Resized<W>), E>,
    #[scratch]
    scratch: [f32],
}

impl Rules for ConvTranspose2d {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (x, weight, groups, channels) = (s.x.sizes(), s.weight.sizes(), self.groups, s.x.axis(1)?);
        check_window([weight[2], weight[3]], self.stride, self.padding, self.dilation)?;
        ensure!(
            groups > 0 && x[1].is_multiple_of(groups),
            Size,
            "{groups} groups do not divide the input's {channels}"
        );
        let output = |at: usize| {
            let (axis, stride, dilation, extra) =
                (&s.x.axes()[2 + at], self.stride[at], self.dilation[at], self.output_padding[at]);
            ensure!(
                extra < stride.max(dilation),
                Size,
                "an output padding of {extra} must be less than the stride or the dilation"
            );
            ensure!(axis.size() > 0, Size, "{axis} is empty, so there is nothing to spread");
            let reach =
                (axis.size() - 1).saturating_mul(stride).saturating_add((weight[2 + at] - 1).saturating_mul(dilation));
            let (reach, padding) = (reach.saturating_add(1 + extra), self.padding[at]);
            ensure!(
                reach > 2 * padding,
                Size,
                "a padding of {padding} leaves nothing of the {reach} positions that {axis} becomes"
            );
            Ok(reach - 2 * padding)
        };
        s.y.set([x[0], weight[1].saturating_mul(groups), output(0)?, output(1)?]);
        Ok(())
    }

    fn linearity(&self) -> Linearity {
        Linearity::Affine
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.slot() == "x" && axis.position() == 0)
    }
}

impl Derive for ConvTranspose2d {
    fn derive<'g>(&self, Change { slot, dt, y, .. }: Change<'g, Self>) -> Results<'g, Self> {
        match (slot, dt.bias) {
            ("bias", Some(change)) => change.broadcast_like(y),
            _ => self.call(y.graph()).x(dt.x).weight(dt.weight).finish(),
        }
    }
}

struct TransposeKernel {
    /// The convolution from the output to the input, whose input gradient is this operator's forward.
    conv: Conv,
    /// Sums the output's gradient into the bias's.
    pixel_sum: Transfer,
    flops: Flops,
}

impl ConvTranspose2d {
    /// The convolution from `y` to `x`, whose input gradient this operator is.
    pub(super) fn mirrored(&self, x: &[usize], weight: &[usize], y: &[usize]) -> Conv {
        let [height, width] = [0, 1].map(|at| ConvAxis {
            input: y[2 + at],
            output: x[2 + at],
            kernel: weight[2 + at],
            stride: self.stride[at],
            padding: self.padding[at],
            dilation: self.dilation[at],
        });
        Conv { batch: x[0], height, width, in_channels: y[1], out_channels: x[1], groups: self.groups }
    }
}

impl Kernel for TransposeKernel {
    type Op = ConvTranspose2d;
    type Device = Cpu;

    fn init(op: &ConvTranspose2d, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        s.x.set_order(&CHANNELS_LAST);
        s.y.set_order(&CHANNELS_LAST);
        let (x, weight, y, engine) = (s.x.sizes(), s.weight.sizes(), s.y.sizes(), cpu.engine());
        let conv = op.mirrored(x, weight, y);
        s.scratch.resize_each(
            conv.input_gradient_scratch(engine),
            conv.forward_scratch(engine).max(conv.weight_gradient_scratch(engine)),
        );
        let flops = Flops::of_product(&[x[0], x[2], x[3], s.weight.count()], [s.x.needs_grad(), s.weight.needs_grad()]);
        Ok(Self { conv, flops, pixel_sum: Transfer::new(y, (F32, &s.y.grad_strides()), (F32, &[0, 1, 0, 0])) })
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (epilogue, y) =
            (Epilogue { bias: t.bias.read(), ..Epilogue::default() }, Target::overwrite(t.y.overwrite()));
        self.conv.input_gradient(cpu.engine(), t.x.read(), t.weight.read(), epilogue, y, t.scratch.overwrite());
        Ok(())
    }

    fn flops(&self) -> u64 {
        self.flops.forward
    }
}

impl BackwardKernel for TransposeKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (dy, scratch) = (t.y.grad(), t.scratch.overwrite());
        if let (Some(weight), Some(dx)) = (t.weight.read(), t.x.grad_target()) {
            self.conv.forward(cpu.engine(), dy, weight, Epilogue::default(), dx, scratch);
        }
        if let Some(x) = t.x.read() {
            self.conv.weight_gradient(cpu.engine(), dy, x, t.weight.grad_target(), None, scratch);
        }
        if let Some(dbias) = t.bias.grad_target() {
            self.pixel_sum.run(cpu.engine(), cast_slice(dy), cast_slice_mut(dbias.values), dbias.store);
        }
        Ok(())
    }

    fn backward_flops(&self) -> u64 {
        self.flops.backward
    }
}

cuda_kernel!([ConvTranspose2d] {
    init(op, s, cuda) -> Layer {
        let conv = op.mirrored(s.x.sizes(), s.weight.sizes(), s.y.sizes());
        Layer::transposed(cuda, conv, operands!(init s, None, Some(s.scratch)))
    }
    forward(this, t, cuda) { this.forward(cuda, operands!(t, Elements::default()), t.y.out(), t.scratch.overwrite().at()) }
    backward(this, t, cuda) { backward!(this, t, cuda, t.y.grad_floats(), t.scratch.overwrite().at()) }
    flops(this) { this.flops }
});

wgpu_kernel!([ConvTranspose2d] {
    init(op, s, wgpu) -> Layer { Layer::transposed(wgpu, op.mirrored(s.x.sizes(), s.weight.sizes(), s.y.sizes()), [s.x, s.weight, s.y])? }
    forward(this, t, wgpu) { this.forward(wgpu, [t.x.values(), t.weight.values(), t.bias.values(), Bound::NONE], t.y.out()) }
    backward(this, t, wgpu) { layer_backward!(this, t, wgpu, t.y.seeds()) }
    flops(this) { this.flops }
});

impl AnyTensor<'_> {
    /// The sizes of the weight of a transposed convolution of this tensor, with `count` filters and a window of this `size`.
    #[track_caller]
    pub(super) fn transposed_filters(self, count: AnyDim, groups: usize, size: &[usize]) -> Vec<AnyDim> {
        let x = match count.fixed().filter(|all| !all.is_multiple_of(groups)) {
            Some(all) => self
                .fail(ErrorKind::Size, format!("{groups} groups do not divide the filters, {}.of({all})", count.name)),
            None => self,
        };
        [x.dim_at(1), count.divided(groups)].into_iter().chain(size.iter().map(|&own| own.into())).collect()
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// A transposed convolution layer, with the weights `name.weight` and `name.bias`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Height, Width);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Channel.of(16), Height.of(7), Width.of(7)));
    /// let y = x.conv_transpose2d("up", Channel.of(8), Window::new((Height, Width), 4).stride(2).padding(1));
    /// assert_eq!((y.size(Channel), y.size(Height)), (8, 14));
    /// ```
    #[track_caller]
    pub fn conv_transpose2d<F: Axis, H: Axis, W: Axis>(
        self,
        name: impl AsRef<str>,
        filters: impl LayerOutputs<Filters<F>>,
        window: Window<(H, W)>,
    ) -> Tensor<'g, (S::Batch, F, H, W), E>
    where
        S: Images<H, W>,
        E: Float,
    {
        let (Filters { count, bias, groups, init }, _scope) = (filters.into(), self.graph().enter(name.as_ref()));
        let x = window.admit(self.seen_as::<ImageAxes<S, H, W>>(), &["dilation", "output_padding"]);
        let dims = x.erase().transposed_filters(count.erase(), groups, &window.plane().size);
        let (weight, bias) = x.parameters::<(S::Channel, F, H, W), _>(dims, bias.then_some(count), init);
        let conv = window.plane().conv_transpose(groups);
        conv.call(self.graph()).x(x).weight(weight).maybe_bias(bias).finish()
    }
}
