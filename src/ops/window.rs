//! The window that a convolution or a pooling slides over its input.

use std::marker::PhantomData;

use super::conv_transpose::ConvTranspose2d;
use super::pool::AvgPool2d;
use super::support::*;
use super::{Conv2d, MaxPool2d};
use crate::axis::{NoAxis, Undecided};

/// A window over the axes `A`, such as `Window::new((Height, Width), 3).padding(1)`.
///
/// Naming the axes is what lets the compiler catch an image whose channels are in the wrong place.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Window<A> {
    /// Each setting has a number for each of three axes. A window over fewer has its own last.
    size: [usize; 3],
    stride: Option<[usize; 3]>,
    padding: [usize; 3],
    dilation: [usize; 3],
    ceil_mode: bool,
    count_padding: bool,
    output_padding: [usize; 3],
    axes: PhantomData<A>,
}

/// A window's settings along a height and a width, which is what the operators take.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub size: [usize; 2],
    pub stride: Option<[usize; 2]>,
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub ceil_mode: bool,
    pub count_padding: bool,
    pub output_padding: [usize; 2],
}

impl Plane {
    pub fn conv(self, groups: usize) -> Conv2d {
        Conv2d { stride: self.stride.unwrap_or(ones()), padding: self.padding, dilation: self.dilation, groups }
    }

    pub fn conv_transpose(self, groups: usize) -> ConvTranspose2d {
        let Self { stride, padding, output_padding, dilation, .. } = self;
        ConvTranspose2d { stride: stride.unwrap_or(ones()), padding, output_padding, dilation, groups }
    }

    pub fn max_pool(self) -> MaxPool2d {
        let Self { size, stride, padding, dilation, ceil_mode, .. } = self;
        MaxPool2d { size, stride: stride.unwrap_or(size), padding, dilation, ceil_mode }
    }

    pub fn avg_pool(self) -> AvgPool2d {
        let Self { size, stride, padding, ceil_mode, count_padding, .. } = self;
        AvgPool2d { size, stride: stride.unwrap_or(size), padding, ceil_mode, count_padding }
    }
}

/// A setting for each of the axes `A` of a [`Window`]: one number for all, or an array with one for each.
#[diagnostic::on_unimplemented(
    message = "a window over `{A}` takes one number, or an array with a number for each axis",
    label = "this is a `{Self}`"
)]
pub trait PerAxis<A>: Sealed {}

pub trait Sealed {
    fn triple(self) -> [usize; 3];
}

impl<A> PerAxis<A> for usize {}
impl<H: Axis, W: Axis> PerAxis<(H, W)> for [usize; 2] {}
impl<D: Axis, H: Axis, W: Axis> PerAxis<(D, H, W)> for [usize; 3] {}

impl Sealed for usize {
    fn triple(self) -> [usize; 3] {
        [self; 3]
    }
}

impl<const N: usize> Sealed for [usize; N] {
    fn triple(self) -> [usize; 3] {
        std::array::from_fn(|axis| self[(axis + N).saturating_sub(3)])
    }
}

impl<A: Shape> Window<A> {
    /// A window of `size` positions along each of `axes`.
    pub fn new(_axes: A, size: impl PerAxis<A>) -> Self {
        Self {
            size: size.triple(),
            stride: None,
            padding: [0; 3],
            dilation: [1; 3],
            ceil_mode: false,
            count_padding: true,
            output_padding: [0; 3],
            axes: PhantomData,
        }
    }

    /// The distance from one window to the next. The default is 1 for a convolution, and the size for a pooling.
    pub fn stride(self, stride: impl PerAxis<A>) -> Self {
        Self { stride: Some(stride.triple()), ..self }
    }

    /// How far the input is extended at each end. The default is 0.
    pub fn padding(self, padding: impl PerAxis<A>) -> Self {
        Self { padding: padding.triple(), ..self }
    }

    /// The distance between the positions that a window reads. The default is 1.
    pub fn dilation(self, dilation: impl PerAxis<A>) -> Self {
        Self { dilation: dilation.triple(), ..self }
    }

    /// For a pooling: whether a last window may stick out of the padding. The default is no.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// For an average pooling: whether the padding's zeros count toward the divisor. The default is yes.
    pub fn count_padding(self, count_padding: bool) -> Self {
        Self { count_padding, ..self }
    }

    /// For a transposed convolution: how many positions the output gains at its end. The default is 0.
    pub fn output_padding(self, output_padding: impl PerAxis<A>) -> Self {
        Self { output_padding: output_padding.triple(), ..self }
    }

    /// The settings along the last two axes.
    pub(super) fn plane(&self) -> Plane {
        self.settings(|all, _| [all[1], all[2]])
    }

    /// The settings for an image of one row, which runs along the window's last axis, or else along the first of three.
    pub(super) fn row(&self, is_last: bool) -> Plane {
        self.settings(|all, neutral| [neutral, all[if is_last { 2 } else { 0 }]])
    }

    /// `pick` takes the numbers of a setting, and the one that has no effect.
    fn settings(&self, pick: impl Fn([usize; 3], usize) -> [usize; 2]) -> Plane {
        Plane {
            size: pick(self.size, 1),
            stride: self.stride.map(|stride| pick(stride, 1)),
            padding: pick(self.padding, 0),
            dilation: pick(self.dilation, 1),
            ceil_mode: self.ceil_mode,
            count_padding: self.count_padding,
            output_padding: pick(self.output_padding, 0),
        }
    }

    /// `x`, unless the window has an optional setting that is not among those `known` to the layer.
    #[track_caller]
    pub(super) fn admit<'g, S: Shape, E: Element>(&self, x: Tensor<'g, S, E>, known: &[&str]) -> Tensor<'g, S, E> {
        let settings = [
            ("dilation", self.dilation != [1; 3]),
            ("ceil_mode", self.ceil_mode),
            ("count_padding", !self.count_padding),
            ("output_padding", self.output_padding != [0; 3]),
        ];
        match settings.into_iter().find(|(name, is_set)| *is_set && !known.contains(name)) {
            Some((name, _)) => x.fail(ErrorKind::Setting, format!("this layer's window has no `{name}`: leave it out")),
            None => x,
        }
    }
}

/// The shape of a batch of images whose last axes are `H` and `W`.
#[diagnostic::on_unimplemented(
    message = "a window over `({H}, {W})` needs a tensor with the four axes (batch, channels, {H}, {W})",
    label = "its axes are `{Self}`",
    note = "`reshape` a flat image, and `permute` one whose channels come last, which costs nothing"
)]
pub trait Images<H, W>: Shape {
    /// The first axis.
    type Batch: Axis;
    /// The second.
    type Channel: Axis;
}

#[diagnostic::do_not_recommend]
impl<N: Axis, C: Axis, H: Axis, W: Axis> Images<H, W> for (N, C, H, W) {
    type Batch = N;
    type Channel = C;
}

/// The axes of the images `S`, spelled out.
pub(super) type ImageAxes<S, H, W> = (<S as Images<H, W>>::Batch, <S as Images<H, W>>::Channel, H, W);

/// The shape of a batch of signals whose last axis is `L`.
#[diagnostic::on_unimplemented(
    message = "a window over `{L}` needs a tensor with the three axes (batch, channels, {L})",
    label = "its axes are `{Self}`",
    note = "`permute` a sequence whose channels come last, which costs nothing"
)]
pub trait Signals<L>: Shape {
    /// The first axis.
    type Batch: Axis;
    /// The second.
    type Channel: Axis;
}

#[diagnostic::do_not_recommend]
impl<N: Axis, C: Axis, L: Axis> Signals<L> for (N, C, L) {
    type Batch = N;
    type Channel = C;
}

/// The shape of a batch of volumes, such as videos, whose last axes are `D`, `H` and `W`.
#[diagnostic::on_unimplemented(
    message = "a window over `({D}, {H}, {W})` needs a tensor with the five axes (batch, channels, {D}, {H}, {W})",
    label = "its axes are `{Self}`",
    note = "`permute` a volume whose channels come last, which costs nothing"
)]
pub trait Volumes<D, H, W>: Shape {
    /// The first axis.
    type Batch: Axis;
    /// The second.
    type Channel: Axis;
}

#[diagnostic::do_not_recommend]
impl<N: Axis, C: Axis, D: Axis, H: Axis, W: Axis> Volumes<D, H, W> for (N, C, D, H, W) {
    type Batch = N;
    type Channel = C;
}

macro_rules! undecided {
    ($($axis:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<S: Shape> Images<$axis, $axis> for S {
            type Batch = NoAxis;
            type Channel = NoAxis;
        }

        #[diagnostic::do_not_recommend]
        impl<S: Shape> Volumes<$axis, $axis, $axis> for S {
            type Batch = NoAxis;
            type Channel = NoAxis;
        }

        #[diagnostic::do_not_recommend]
        impl<S: Shape> Signals<$axis> for S {
            type Batch = NoAxis;
            type Channel = NoAxis;
        }
    )*};
}

undecided!(Undecided<0>, Undecided<1>);

/// The most that a window's size, stride, padding or dilation can be, so that their products cannot overflow.
const LIMIT: usize = 1 << 20;

/// Checks a window's settings, each of which has a number for the height and one for the width.
pub(super) fn check_window(
    size: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
) -> Result<()> {
    for (name, values, least) in
        [("size", size, 1), ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)]
    {
        let is_valid = values.iter().all(|value| (least..=LIMIT).contains(value));
        ensure!(is_valid, Size, "the window's {name} is {values:?}, but must lie between {least} and {LIMIT}");
    }
    Ok(())
}

/// The error for a window that does not fit along `axis`.
pub(super) fn too_large(axis: &crate::task::Extent, size: usize, padding: usize, dilation: usize) -> Error {
    let span = (size - 1) * dilation + 1;
    let message = format!(
        "the window spans {span}, which is larger than {axis} with a padding of {padding}: shrink it, or pad more"
    );
    Error::new(ErrorKind::Size, message)
}

/// The default of a stride or a dilation in a saved graph.
pub(super) fn ones() -> [usize; 2] {
    [1; 2]
}
