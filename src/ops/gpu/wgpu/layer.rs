//! A linear layer or a convolution, transposed or not, as three products. Images have their channels last, and weights lie as they are.

use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::linear::Linear;
use slotgrad_kernels::unary::Unary;

use super::*;
use crate::ops::support::{CHANNELS_LAST, Flops};
use crate::ops::{Conv2d, MaxPool2d, product};
use crate::task::SlotSetup;

pub(in crate::ops) struct Layer {
    /// They give the output, the input's gradient and the weight's.
    products: [Product; 3],
    is_transposed: bool,
    /// Those of the output.
    rows: usize,
    activation: Option<(String, [u32; 4])>,
    pub flops: Flops,
}

/// The products that give a convolution's output from its input and weight, its input's gradient from its output's and the weight,
/// and its weight's gradient from its output's and the input.
fn products(Conv { batch, height, width, in_channels, out_channels, groups }: Conv) -> [Product; 3] {
    let (inputs, outputs, taps) = (in_channels / groups, out_channels / groups, height.kernel * width.kernel);
    let (pixels, filter) = (batch * height.output * width.output, inputs * taps);
    let by_filter = Side::plain(outputs * filter, (outputs, filter), (filter, 1));
    let by_output = Side::plain(outputs, (pixels, out_channels), (outputs, 1));
    let is_plain = |axis: ConvAxis| (axis.kernel, axis.stride, axis.padding, axis.input) == (1, 1, 0, axis.output);
    let [forward, input, weight] = if is_plain(height) && is_plain(width) {
        let by_input = Side::plain(inputs, (pixels, in_channels), (inputs, 1));
        [[by_input, by_filter], [by_output, by_filter.transposed()], [by_output.transposed(), by_input.transposed()]]
    } else {
        let both = |of: fn(ConvAxis) -> usize| [of(height), of(width)];
        let moving = |[rows, columns]: [usize; 2], [down, across]: [usize; 2], sign: isize| {
            [
                Digit { size: rows, step: [0, sign * down as isize, 0] },
                Digit { size: columns, step: [0, 0, sign * across as isize] },
            ]
        };
        let image = |sizes: [usize; 2], channels: usize, sign: isize, spacing| {
            let origin = both(|axis| axis.padding).map(|padding| sign * padding as isize);
            (
                Digit::new(batch, sizes[0] * sizes[1] * channels),
                Some(Image { origin, sizes, spacing, strides: [sizes[1] * channels, channels] }),
            )
        };
        let (sizes, dilations) = (both(|axis| axis.kernel), both(|axis| axis.dilation));
        let stored = |last: Digit| Digits([Digit::new(sizes[0], sizes[1]), Digit::new(sizes[1], 1), last]);

        let ((samples, source), [rows, columns]) = (
            image(both(|axis| axis.input), in_channels, -1, [1; 2]),
            moving(both(|axis| axis.output), both(|axis| axis.stride), 1),
        );
        let ([down, across], channels) = (moving(sizes, dilations, 1), Digit::new(inputs, 1));
        let windows = Side {
            batch: inputs,
            outer: Digits([samples, rows, columns]),
            terms: Digits([down, across, channels]),
            image: source,
        };
        let in_weights_order = Side { terms: Digits([channels, down, across]), ..windows };

        let ((samples, source), [rows, columns]) = (
            image(both(|axis| axis.output), out_channels, 1, both(|axis| axis.stride)),
            moving(both(|axis| axis.input), [1; 2], 1),
        );
        let [down, across] = moving(sizes, dilations, -1);
        let readers = Side {
            batch: outputs,
            outer: Digits([samples, rows, columns]),
            terms: Digits([down, across, Digit::new(outputs, 1)]),
            image: source,
        };
        [
            [windows, Side { terms: stored(Digit::new(inputs, taps)), ..by_filter }],
            [
                readers,
                Side { outer: Digits::plain(inputs, taps), terms: stored(Digit::new(outputs, filter)), ..by_filter },
            ],
            [by_output.transposed(), in_weights_order.transposed()],
        ]
    };
    [(forward, [outputs, out_channels]), (input, [inputs, in_channels]), (weight, [outputs * filter, filter])]
        .map(|(sides, result)| Product { count: groups, sides, result })
}

impl Layer {
    /// `others` are the output and the residual.
    pub fn new<'a>(
        wgpu: &Wgpu,
        op: Option<Conv2d>,
        function: Option<Unary>,
        [x, weight]: [&'a mut SlotSetup; 2],
        others: impl IntoIterator<Item = &'a mut SlotSetup>,
    ) -> Result<Self> {
        let product = product::Product::new(op, x.sizes(), weight.sizes());
        let conv = match product {
            product::Product::Linear(Linear { rows, inputs, outputs }) => {
                let pixel = ConvAxis { input: 1, output: 1, kernel: 1, stride: 1, padding: 0, dilation: 1 };
                Conv { batch: rows, height: pixel, width: pixel, in_channels: inputs, out_channels: outputs, groups: 1 }
            }
            product::Product::Conv(conv) => conv,
        };
        let (rows, flops) = (conv.batch * conv.height.output * conv.width.output, product.flops(x, weight));
        let own = Self {
            products: products(conv),
            is_transposed: false,
            rows,
            activation: function.map(Map::activation),
            flops,
        };
        own.prepare(wgpu, x, weight)?;
        product.lay_out([x].into_iter().chain(others));
        Ok(own)
    }

    /// `conv` is the convolution whose input's gradient it computes.
    pub fn transposed(wgpu: &Wgpu, conv: Conv, [x, weight, y]: [&mut SlotSetup; 3]) -> Result<Self> {
        let ([forward, input, by_weight], Conv { batch, height, width, .. }) = (products(conv), conv);
        let flops = Flops::of_product(
            &[batch, height.output, width.output, weight.count()],
            [x.needs_grad(), weight.needs_grad()],
        );
        let own = Self {
            products: [input, forward, by_weight],
            is_transposed: true,
            rows: batch * height.input * width.input,
            activation: None,
            flops,
        };
        own.prepare(wgpu, x, weight)?;
        [x, y].into_iter().for_each(|tensor| tensor.set_order(&CHANNELS_LAST));
        Ok(own)
    }

    fn prepare(&self, wgpu: &Wgpu, x: &SlotSetup, weight: &SlotSetup) -> Result<()> {
        let mut wanted =
            self.products.into_iter().zip([true, x.needs_grad(), weight.needs_grad()]).filter(|(_, is)| *is);
        wanted.try_for_each(|(product, _)| wgpu.prepare(product))
    }

    pub fn forward(&self, wgpu: &Wgpu, [x, weight, bias, residual]: [Bound; 4], y: Bound) -> Result<()> {
        let activation = self.activation.as_ref().map(|(source, constants)| (&**source, *constants));
        wgpu.multiply(self.products[0], [x, weight, y], Epilogue { bias, residual, activation })
    }

    pub fn backward(&self, wgpu: &Wgpu, [x, weight, dy]: [Bound; 3], [dx, dweight, dbias]: [Bound; 3]) -> Result<()> {
        wgpu.multiply(self.products[1], [dy, weight, dx], Epilogue::NONE)?;
        wgpu.multiply(
            self.products[2],
            if self.is_transposed { [x, dy, dweight] } else { [dy, x, dweight] },
            Epilogue::NONE,
        )?;
        wgpu.sum_rows(dy, self.rows, dbias)
    }
}

macro_rules! layer_backward {
    ($layer:expr, $t:ident, $wgpu:ident, $dy:expr) => {
        $layer.backward(
            $wgpu,
            [$t.x.values(), $t.weight.values(), $dy],
            [$t.x.grad_out(), $t.weight.grad_out(), $t.bias.grad_out()],
        )
    };
}

pub(in crate::ops) use layer_backward;

/// Max pooling of channels-last images. Its stash has a word for each output.
pub(in crate::ops) struct Pooling {
    window: [[usize; 2]; 6],
    channels: usize,
}

impl Pooling {
    pub fn new(MaxPool2d { size, stride, padding, dilation, .. }: MaxPool2d, x: &[usize], y: &[usize]) -> Self {
        Self { window: [[x[2], x[3]], [y[2], y[3]], size, stride, padding, dilation], channels: x[1] }
    }

    fn kernel<'a>(&self, wgpu: &'a Wgpu, name: &'static str) -> Dispatch<'a> {
        wgpu.kernel(name).list("window", &self.window).size("channels", self.channels).loops_long()
    }

    pub fn forward(&self, wgpu: &Wgpu, x: Bound, y: Bound, winners: Bound) -> Result<()> {
        self.kernel(wgpu, "max_pool")
            .read("x", x)
            .write("y", y)
            .write("winners", winners.of(Stored::I32))
            .run(y.count())
    }

    pub fn backward(&self, wgpu: &Wgpu, winners: Bound, dy: Bound, dx: Bound) -> Result<()> {
        self.kernel(wgpu, "max_pool_backward")
            .read("winners", winners.of(Stored::I32))
            .read("dy", dy)
            .write("dx", dx)
            .run(dx.count())
    }
}
