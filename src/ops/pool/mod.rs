//! Pooling over windows, and resizing.

#[cfg(feature = "cuda")]
pub(super) mod cuda;
mod definitions;
pub(crate) mod other_ranks;

use slotgrad_kernels::pool::{self, AveragePool, Interpolation, MaxPool, Resize, Windows};

use super::support::*;
use super::window::{ImageAxes, Images, Window, check_window, ones, too_large};

builtin!(MaxPool2d, AvgPool2d, AdaptiveMaxPool2d, AdaptiveAvgPool2d, ResizeNearest, ResizeBilinear);

/// The largest value in each window. The first of equal ones gets the gradient, and NaN beats any number.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MaxPool2d {
    /// The size of a window, along the height and along the width.
    pub size: [usize; 2],
    /// The distance from one window to the next.
    pub stride: [usize; 2],
    /// How far the first window starts before the input: half the size at most.
    #[serde(default)]
    pub padding: [usize; 2],
    /// The distance between the positions that a window reads.
    #[serde(default = "ones")]
    pub dilation: [usize; 2],
    /// Whether a last window may stick out of the padding.
    #[serde(default)]
    pub ceil_mode: bool,
}

impl MaxPool2d {
    pub(super) fn windows(&self) -> [pool::Window; 2] {
        let Self { size, stride, padding, dilation, ceil_mode } = *self;
        [0, 1].map(|at| pool::Window {
            kernel: size[at],
            stride: stride[at],
            padding: padding[at],
            dilation: dilation[at],
            ceil_mode,
        })
    }

    /// The sizes of the result.
    fn pooled(&self, x: &TensorType) -> Result<Vec<usize>> {
        check_window(self.size, self.stride, self.padding, self.dilation)?;
        check_image(x)?;
        let mut sizes = x.sizes();
        for (window, axis) in self.windows().into_iter().zip(2..) {
            let pool::Window { kernel, padding, dilation, .. } = window;
            ensure!(
                padding <= kernel / 2,
                Size,
                "a padding of {padding} is more than half the window's size, {kernel}"
            );
            sizes[axis] =
                window.output_size(sizes[axis]).ok_or_else(|| too_large(&x.axes()[axis], kernel, padding, dilation))?;
        }
        Ok(sizes)
    }
}

/// The mean of each window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AvgPool2d {
    /// The size of a window, along the height and along the width.
    pub size: [usize; 2],
    /// The distance from one window to the next.
    pub stride: [usize; 2],
    /// How far the first window starts before the input: half the size at most.
    #[serde(default)]
    pub padding: [usize; 2],
    /// Whether a last window may stick out of the padding.
    #[serde(default)]
    pub ceil_mode: bool,
    /// Whether the padding's zeros count toward the divisor.
    pub count_padding: bool,
}

impl AvgPool2d {
    /// The max pooling with the same windows.
    pub(crate) fn geometry(&self) -> MaxPool2d {
        let Self { size, stride, padding, ceil_mode, .. } = *self;
        MaxPool2d { size, stride, padding, dilation: ones(), ceil_mode }
    }
}

/// The largest value in each of a given number of windows, which together cover the image.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AdaptiveMaxPool2d;

/// The mean of each of a given number of windows, which together cover the image.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AdaptiveAvgPool2d;

/// Images at another size, whose position `i` copies position `floor(i input / output)`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ResizeNearest;

/// Images at another size, whose pixels are weighted means of the four around them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ResizeBilinear {
    /// Whether the centres of the corner pixels coincide, rather than their outer edges.
    pub align_corners: bool,
}

fn check_image(x: &TensorType) -> Result<()> {
    ensure!(!x.sizes()[2..].contains(&0), Size, "the images of {x} have no pixels to read");
    Ok(())
}

/// Declares the signature of an operator whose own windows settle its output's size, or that is given the size.
macro_rules! signature {
    (sliding $operator:ident $name:literal $call:ident $kernel:ident |$op:ident| $geometry:expr, $($stash:tt)*) => {
        #[operator($operator, name = $name, kernel = $kernel, rules, defined)]
        pub struct $call<N: Axis, C: Axis, H: Axis, W: Axis, E: Float> {
            #[input]
            x: Tensor<(N, C, H, W), E>,
            #[output]
            y: Tensor<(N, C, Resized<H>, Resized<W>), E>,
            $($stash)*
        }

        impl Rules for $operator {
            fn sizes(&self, s: Sizes<Self>) -> Result<()> {
                let $op = self;
                s.y.set($geometry.pooled(s.x)?);
                Ok(())
            }

    fn is_total(&self) -> bool {
        true
    }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                Mixing::apart_if(axis.slot() == "x" && axis.position() < 2)
            }
        }
    };
    (sized $operator:ident $name:literal $call:ident $kernel:ident $($stash:tt)*) => {
        #[operator($operator, name = $name, kernel = $kernel, rules, defined)]
        pub struct $call<N: Axis, C: Axis, H: Axis, W: Axis, P: Axis, Q: Axis, E: Float> {
            #[input]
            x: Tensor<(N, C, H, W), E>,
            #[size]
            to: Dims<(P, Q)>,
            #[output]
            y: Tensor<(N, C, P, Q), E>,
            $($stash)*
        }

        impl Rules for $operator {
            fn sizes(&self, s: Sizes<Self>) -> Result<()> {
                check_image(s.x)
            }

    fn is_total(&self) -> bool {
        true
    }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                Mixing::apart_if(axis.slot() == "x" && axis.position() < 2)
            }
        }
    };
}

// The stash tells which position of its window each output came from.
signature!(sliding MaxPool2d "max_pool2d" MaxPool2dCall MaxKernel |op| op, #[stash] winners: [u8]);
signature!(sliding AvgPool2d "avg_pool2d" AvgPool2dCall AverageKernel |op| op.geometry(),);
signature!(sized AdaptiveMaxPool2d "adaptive_max_pool2d" AdaptiveMaxPool2dCall AdaptiveMaxKernel #[stash] winners: [u8]);
signature!(sized AdaptiveAvgPool2d "adaptive_avg_pool2d" AdaptiveAvgPool2dCall AdaptiveAverageKernel);
signature!(sized ResizeNearest "resize_nearest" ResizeNearestCall NearestKernel);
signature!(sized ResizeBilinear "resize_bilinear" ResizeBilinearCall BilinearKernel);

wgpu_kernel!([MaxPool2d] {
    init(&op, s, _) -> Pooling {
        s.x.set_order(&CHANNELS_LAST);
        s.y.set_order(&CHANNELS_LAST);
        s.winners.resize(Stored::I32.bytes_of(s.y.count()));
        Pooling::new(op, s.x.sizes(), s.y.sizes())
    }
    forward(this, t, wgpu) { this.forward(wgpu, t.x.values(), t.y.out(), t.winners.out()) }
    backward(this, t, wgpu) { this.backward(wgpu, t.winners.values(), t.y.seeds(), t.x.grad_out()) }
});

/// Declares each kernel, from the sizes of the `input` and the height and width of the `output`.
macro_rules! kernels {
    ($($kernel:ident($inner:ident $(, $stash:ident)?) for $operator:ident = |$op:pat_param, $input:ident, $output:pat_param| $make:expr;)*) => {$(
        struct $kernel($inner);

        impl Kernel for $kernel {
            type Op = $operator;
            type Device = Cpu;

            fn init($op: &$operator, s: Setup<Self>, _: &Cpu) -> Result<Self> {
                let [batch, channels, height, width] = sizes_of(s.x.sizes());
                let ($input, $output) = (pool::Images { batch, height, width, channels }, sizes_of::<2>(&s.y.sizes()[2..]));
                let kernel = $make;
                s.x.set_order(&CHANNELS_LAST);
                s.y.set_order(&CHANNELS_LAST);
                $(s.$stash.resize(kernel.stash_len());)?
                Ok(Self(kernel))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                self.0.forward(cpu.engine(), t.x.read(), t.y.overwrite() $(, t.$stash.overwrite())?);
                Ok(())
            }
        }

        impl BackwardKernel for $kernel {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                if let Some(dx) = t.x.grad_target() {
                    self.0.backward(cpu.engine(), $(t.$stash.read(),)? t.y.grad(), dx);
                }
                Ok(())
            }
        }
    )*};
}

kernels! {
    MaxKernel(MaxPool, winners) for MaxPool2d = |op, input, _| MaxPool { input, windows: Windows::Sliding(op.windows()) };
    AverageKernel(AveragePool) for AvgPool2d = |op, input, _| {
        AveragePool { input, windows: Windows::Sliding(op.geometry().windows()), count_include_pad: op.count_padding }
    };
    AdaptiveMaxKernel(MaxPool, winners) for AdaptiveMaxPool2d = |_, input, output| {
        MaxPool { input, windows: Windows::Adaptive(output) }
    };
    AdaptiveAverageKernel(AveragePool) for AdaptiveAvgPool2d = |_, input, output| {
        AveragePool { input, windows: Windows::Adaptive(output), count_include_pad: false }
    };
    NearestKernel(Resize) for ResizeNearest = |_, input, output| {
        Resize { input, output, interpolation: Interpolation::Nearest }
    };
    BilinearKernel(Resize) for ResizeBilinear = |op, input, output| {
        Resize { input, output, interpolation: Interpolation::Bilinear { align_corners: op.align_corners } }
    };
}

/// Declares the methods that take the output's size. The example applies each to the row `[1, 3]`.
macro_rules! sized_methods {
    ($($(#[$documentation:meta])* $method:ident = $operator:expr, $width:literal => $expected:literal;)*) => {$(
        $(#[$documentation])*
        ///
        /// ```
        /// # use slotgrad::prelude::*;
        /// axes!(Batch, Channel, Height, Width);
        /// # let g = GraphBuilder::new();
        /// let x = g.constant((Batch.of(1), Channel.of(1), Height.of(1), Width.of(2)), &[1f32, 3.]);
        #[doc = concat!("let y = x.", stringify!($method), "((Height.of(1), Width.of(", $width, "))).output();")]
        /// # let mut session = Session::inference(g.build()?).build()?;
        #[doc = concat!("assert_eq!(*session.predict(&Feed::new(), y)?, ", $expected, ");")]
        /// # Result::<()>::Ok(())
        /// ```
        #[track_caller]
        pub fn $method<H: Axis, W: Axis>(self, to: (Dim<H>, Dim<W>)) -> Self
        where
            S: Images<H, W>,
            E: Float,
        {
            $operator.call(self.graph()).x(self.seen_as::<ImageAxes<S, H, W>>()).to(to).finish().seen_as()
        }
    )*};
}

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// The largest value in each window.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Height, Width);
    /// # let g = GraphBuilder::new();
    /// let x = g.constant((Batch.of(1), Channel.of(1), Height.of(2), Width.of(4)), &[1., 2., 3., 4., 8., 7., 6., 5.]);
    /// let y = x.max_pool2d(Window::new((Height, Width), 2)).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [8f32, 6.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn max_pool2d<H: Axis, W: Axis>(self, window: Window<(H, W)>) -> Self
    where
        S: Images<H, W>,
        E: Float,
    {
        let pool = window.plane().max_pool();
        let x = window.admit(self.seen_as::<ImageAxes<S, H, W>>(), &["dilation", "ceil_mode"]);
        pool.call(self.graph()).x(x).finish().seen_as()
    }

    /// The mean of each window.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Height, Width);
    /// # let g = GraphBuilder::new();
    /// let x = g.constant((Batch.of(1), Channel.of(1), Height.of(2), Width.of(2)), &[1f32, 2., 3., 6.]);
    /// let y = x.avg_pool2d(Window::new((Height, Width), 2)).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [3.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn avg_pool2d<H: Axis, W: Axis>(self, window: Window<(H, W)>) -> Self
    where
        S: Images<H, W>,
        E: Float,
    {
        let pool = window.plane().avg_pool();
        let x = window.admit(self.seen_as::<ImageAxes<S, H, W>>(), &["ceil_mode", "count_padding"]);
        pool.call(self.graph()).x(x).finish().seen_as()
    }

    sized_methods! {
        /// The largest value in each of as many windows as `to` says.
        adaptive_max_pool2d = AdaptiveMaxPool2d, 1 => "[3.]";
        /// The mean of each of as many windows as `to` says.
        adaptive_avg_pool2d = AdaptiveAvgPool2d, 1 => "[2.]";
        /// These images at the size `to`, by repeating or dropping pixels.
        resize_nearest = ResizeNearest, 4 => "[1., 1., 3., 3.]";
        /// These images at the size `to`, by interpolation. The outer edges of both coincide.
        resize_bilinear = ResizeBilinear { align_corners: false }, 4 => "[1., 1.5, 2.5, 3.]";
        /// These images at the size `to`, by interpolation. The centres of the corner pixels coincide.
        resize_bilinear_aligned = ResizeBilinear { align_corners: true }, 3 => "[1., 2., 3.]";
    }
}
