//! Two-dimensional convolution of channels-last images.
//!
//! `x` is `[batch, height.input, width.input, in_channels]`, `y` is `[batch, height.output, width.output,
//! out_channels]`, and `weight` is `[out_channels, in_channels / groups, height.kernel, width.kernel]`, all dense.
//! A transposed convolution is the same three methods with the roles of `x` and `y` exchanged.
//!
//! The tuned engine computes large 3×3 convolutions in tiles of 4×4 pixels, by Winograd's method. There a NaN or an
//! infinity can turn a whole tile into NaN, and not only the windows that hold it.

mod reference;
mod tuned;

use crate::extent::assert_dense;
use crate::matmul::Epilogue;
use crate::{Engine, Packing, Target};

/// One spatial axis. Output `i` and tap `k` meet at input `i · stride + k · dilation − padding`, which counts as zero
/// outside the input. So any pair of sizes is valid, and a larger output means more padding at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvAxis {
    /// The size of `x`.
    pub input: usize,
    /// The size of `y`.
    pub output: usize,
    /// The number of taps.
    pub kernel: usize,
    /// At least 1.
    pub stride: usize,
    /// The zeros before the first input.
    pub padding: usize,
    /// At least 1.
    pub dilation: usize,
}

impl ConvAxis {
    /// The axis with equal padding at both ends, or `None` if no window fits, or the kernel, stride or dilation is 0.
    pub fn new(input: usize, kernel: usize, stride: usize, padding: usize, dilation: usize) -> Option<Self> {
        let span = kernel.checked_sub(1)?.checked_mul(dilation)?.checked_add(1)?;
        let output = padding.checked_mul(2)?.checked_add(input)?.checked_sub(span)?.checked_div(stride)? + 1;
        (dilation > 0).then_some(Self { input, output, kernel, stride, padding, dilation })
    }

    fn is_valid(&self) -> bool {
        let windows = self.output.saturating_sub(1).saturating_mul(self.stride);
        let reach = windows.saturating_add(self.kernel.saturating_sub(1).saturating_mul(self.dilation));
        let reach = reach.saturating_add(self.padding).saturating_add(self.input);
        self.stride > 0 && self.dilation > 0 && isize::try_from(reach).is_ok()
    }
}

/// The sizes of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv {
    /// The number of images.
    pub batch: usize,
    /// The outer spatial axis.
    pub height: ConvAxis,
    /// The inner spatial axis.
    pub width: ConvAxis,
    /// The channels of `x`, over all groups.
    pub in_channels: usize,
    /// The channels of `y`, over all groups.
    pub out_channels: usize,
    /// Divides both channel counts. Each group of outputs sees only its own group of inputs.
    pub groups: usize,
}

impl Conv {
    /// The scratch that [`Self::forward`] needs.
    pub fn forward_scratch(&self, engine: &Engine) -> usize {
        self.assert_valid();
        if engine.is_reference() { 0 } else { tuned::forward_scratch(engine, self) }
    }

    /// Computes `y`. The bias has `out_channels` elements.
    pub fn forward(
        &self,
        engine: &Engine,
        x: &[f32],
        weight: &[f32],
        epilogue: Epilogue,
        y: Target,
        scratch: &mut [f32],
    ) {
        self.assert_lengths(Some(x), Some(weight), y.values);
        assert_epilogue(epilogue, self.out_channels, y.values);
        if engine.is_reference() {
            let [x, weight] = [x, weight].map(|values| engine.precision().rounded(values));
            reference::forward(self, &x, &weight, epilogue, y);
        } else {
            tuned::forward(engine, self, x, weight, epilogue, y, scratch);
        }
    }

    /// What [`Self::pack`] makes of the weight. `None` if forward is no faster for it.
    pub fn packing(&self, engine: &Engine) -> Option<Packing> {
        self.assert_valid();
        if engine.is_reference() { None } else { tuned::packing(engine, self) }
    }

    /// Puts the weight into the form in which forward reads it. Panics unless there is such a [`packing`](Self::packing).
    pub fn pack(&self, engine: &Engine, weight: &[f32], packed: &mut [f32]) {
        assert!(
            self.packing(engine).is_some_and(|packing| packing.len == packed.len()),
            "the packed weight does not fit"
        );
        assert_dense("weight", weight, &self.weight_sizes());
        tuned::pack(engine, self, weight, packed);
    }

    /// [`Self::forward`] with a weight that has been packed in the same form.
    pub fn forward_packed(
        &self,
        engine: &Engine,
        x: &[f32],
        packed: &[f32],
        epilogue: Epilogue,
        y: Target,
        scratch: &mut [f32],
    ) {
        assert!(
            self.packing(engine).is_some_and(|packing| packing.len == packed.len()),
            "the packed weight does not fit"
        );
        self.assert_lengths(Some(x), None, y.values);
        assert_epilogue(epilogue, self.out_channels, y.values);
        tuned::forward_packed(engine, self, [x, packed], epilogue, y, scratch);
    }

    /// The scratch that [`Self::input_gradient`] needs.
    pub fn input_gradient_scratch(&self, engine: &Engine) -> usize {
        self.assert_valid();
        if engine.is_reference() { 0 } else { tuned::input_gradient_scratch(engine, self) }
    }

    /// Computes `dx` from the gradient before any ReLU. The epilogue serves transposed convolution, whose forward
    /// pass this is: its bias has `in_channels` elements.
    pub fn input_gradient(
        &self,
        engine: &Engine,
        dy: &[f32],
        weight: &[f32],
        epilogue: Epilogue,
        dx: Target,
        scratch: &mut [f32],
    ) {
        self.assert_lengths(Some(dx.values), Some(weight), dy);
        assert_epilogue(epilogue, self.in_channels, dx.values);
        if engine.is_reference() {
            let [dy, weight] = [dy, weight].map(|values| engine.precision().rounded(values));
            reference::input_gradient(self, &dy, &weight, epilogue, dx);
        } else {
            tuned::input_gradient(engine, self, dy, weight, epilogue, dx, scratch);
        }
    }

    /// The scratch that [`Self::weight_gradient`] needs.
    pub fn weight_gradient_scratch(&self, engine: &Engine) -> usize {
        self.assert_valid();
        if engine.is_reference() { 0 } else { tuned::weight_gradient_scratch(engine, self) }
    }

    /// Computes the gradients of the weight and the bias. Only `dweight` reads `x`.
    pub fn weight_gradient(
        &self,
        engine: &Engine,
        x: &[f32],
        dy: &[f32],
        dweight: Option<Target>,
        dbias: Option<Target>,
        scratch: &mut [f32],
    ) {
        self.assert_lengths(dweight.is_some().then_some(x), dweight.as_ref().map(|dweight| &*dweight.values), dy);
        if let Some(dweight) = dweight {
            if engine.is_reference() {
                let [x, dy] = [x, dy].map(|values| engine.precision().rounded(values));
                reference::weight_gradient(self, &x, &dy, dweight);
            } else {
                tuned::weight_gradient(engine, self, x, dy, dweight, scratch);
            }
        }
        if let Some(dbias) = dbias {
            assert_dense("dbias", dbias.values, &[self.out_channels]);
            crate::reduce::sum_rows(engine, dy, dbias);
        }
    }

    fn assert_valid(&self) {
        let Self { height, width, in_channels, out_channels, groups, .. } = *self;
        let divides = groups > 0 && in_channels % groups == 0 && out_channels % groups == 0;
        assert!(divides && height.is_valid() && width.is_valid(), "{self:?} is impossible");
    }

    fn weight_sizes(&self) -> [usize; 4] {
        [self.out_channels, self.in_channels / self.groups, self.height.kernel, self.width.kernel]
    }

    fn assert_lengths(&self, x: Option<&[f32]>, weight: Option<&[f32]>, y: &[f32]) {
        self.assert_valid();
        let Self { batch, height, width, in_channels, out_channels, .. } = *self;
        if let Some(x) = x {
            assert_dense("x", x, &[batch, height.input, width.input, in_channels]);
        }
        if let Some(weight) = weight {
            assert_dense("weight", weight, &self.weight_sizes());
        }
        assert_dense("y", y, &[batch, height.output, width.output, out_channels]);
    }
}

fn assert_epilogue(epilogue: Epilogue, channels: usize, result: &[f32]) {
    assert!(epilogue.bias.is_none_or(|bias| bias.len() == channels), "the bias needs {channels} elements");
    assert!(epilogue.residual.is_none_or(|residual| residual.len() == result.len()), "the residual does not fit");
}
