//! Pooling over windows.

use slotgrad_kernels::pool::{self, MaxPool, Windows};

use super::support::*;
use super::window::{Images, Window, check_window, ones, too_large};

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
    /// Windows of this size that lie side by side.
    pub fn new(size: [usize; 2]) -> Self {
        Self { size, stride: size, padding: [0; 2], dilation: ones(), ceil_mode: false }
    }

    fn windows(&self) -> [pool::Window; 2] {
        let Self { size, stride, padding, dilation, ceil_mode } = *self;
        [0, 1].map(|at| pool::Window { kernel: size[at], stride: stride[at], padding: padding[at], dilation: dilation[at], ceil_mode })
    }
}

#[operator(MaxPool2d, name = "max_pool2d", kernel = MaxPoolKernel, rules)]
pub struct MaxPool2dCall<N: Axis, C: Axis, H: Axis, W: Axis, E: Float> {
    #[input]
    x: Tensor<(N, C, H, W), E>,
    #[output]
    y: Tensor<(N, C, Resized<H>, Resized<W>), E>,
    /// Which position of its window each output came from.
    #[stash]
    winners: [u8],
}

impl Rules for MaxPool2d {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_window(self.size, self.stride, self.padding, self.dilation)?;
        let mut sizes = s.x.sizes();
        for (window, axis) in self.windows().into_iter().zip(2..) {
            let pool::Window { kernel, padding, dilation, .. } = window;
            ensure!(padding <= kernel / 2, Size, "a padding of {padding} is more than half the window's size, {kernel}");
            sizes[axis] = window.output_size(sizes[axis]).ok_or_else(|| too_large(&s.x.axes()[axis], kernel, padding, dilation))?;
        }
        s.y.set(sizes);
        Ok(())
    }
}

struct MaxPoolKernel(MaxPool);

impl Kernel for MaxPoolKernel {
    type Op = MaxPool2d;
    type Device = Cpu;

    fn init(op: &MaxPool2d, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        let [batch, channels, height, width] = sizes_of(s.x.sizes());
        let pool = MaxPool { input: pool::Images { batch, height, width, channels }, windows: Windows::Sliding(op.windows()) };
        s.x.set_order(&CHANNELS_LAST);
        s.y.set_order(&CHANNELS_LAST);
        s.winners.resize(pool.stash_len());
        Ok(Self(pool))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.forward(&cpu.engine, t.x.read(), t.y.overwrite(), t.winners.overwrite());
        Ok(())
    }
}

impl BackwardKernel for MaxPoolKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        if let Some(dx) = t.x.grad_target() {
            self.0.backward(&cpu.engine, t.winners.read(), t.y.grad(), dx);
        }
        Ok(())
    }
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
        let Window { size, stride, padding, dilation, .. } = window;
        self.apply(MaxPool2d { size, stride: stride.unwrap_or(size), padding, dilation, ceil_mode: false }).typed()
    }
}
