//! Pooling and resizing on a GPU.

use super::*;
use crate::ops::gpu::cuda::*;

/// The kernels' `Rule`.
#[derive(Clone, Copy)]
enum Rule {
    Sliding,
    SlidingWithPadding,
    Adaptive,
    Nearest,
    Bilinear,
    BilinearAligned,
}

/// The kernels' `Sampling`, and the elements of its input and its output.
pub struct Sampling([u64; 16], [usize; 2]);

impl Sampling {
    fn new(rule: Rule, window: MaxPool2d, x: &[usize], y: &[usize]) -> Self {
        let MaxPool2d { size, stride, padding, dilation, .. } = window;
        let axis =
            |at: usize| words([rule as usize, x[2 + at], y[2 + at], size[at], stride[at], padding[at], dilation[at]]);
        Self(
            joined(axis(0).into_iter().chain(axis(1)).chain(words([x[0], x[1]]))),
            [x, y].map(|sizes| sizes.iter().product()),
        )
    }

    fn of_slots((rule, window): (Rule, Option<MaxPool2d>), x: &mut SlotSetup, y: &mut SlotSetup) -> Self {
        as_stored([x, y]);
        x.set_order(&CHANNELS_LAST);
        y.set_order(&CHANNELS_LAST);
        Self::new(
            rule,
            window.unwrap_or(MaxPool2d {
                size: [1; 2],
                stride: [1; 2],
                padding: [0; 2],
                dilation: [1; 2],
                ceil_mode: false,
            }),
            x.sizes(),
            y.sizes(),
        )
    }

    pub fn of_max(window: MaxPool2d, x: &[usize], y: &[usize]) -> Self {
        Self::new(Rule::Sliding, window, x, y)
    }

    pub fn inputs(&self) -> usize {
        self.1[0]
    }

    /// The bytes that tell which pixel each output came from.
    pub fn stash_len(&self) -> Result<usize> {
        let pixels = self.0[1] * self.0[8];
        ensure!(pixels < u32::MAX.into(), Size, "an image has {pixels} pixels, but a GPU pools fewer than 2^32");
        Ok(self.1[1] * size_of::<u32>())
    }

    fn channels(&self) -> usize {
        self.0[15] as usize
    }

    /// For a thread that takes eight channels of one pixel, of so many elements.
    fn grid(&self, cuda: &Raw, elements: usize) -> Grid {
        cuda.grid(elements / self.channels().max(1) * self.channels().div_ceil(8))
    }

    pub fn forward(&self, cuda: &Raw, x: Elements, y: Out, winners: u64) -> Result<()> {
        launch!(cuda, POOL.pool, self.grid(cuda, self.1[1]), packed [x, y] [self.channels()]; self.0, x, y, winners)
    }

    pub fn backward(&self, cuda: &Raw, winners: u64, dy: Elements, dx: Out) -> Result<()> {
        let grid = self.grid(cuda, if dx.is_wanted() { self.1[0] } else { 0 });
        launch!(cuda, POOL.pool_backward, grid, packed [dy, dx] [self.channels()]; self.0, winners, dy, dx)
    }
}

trait Samples {
    fn rule(&self) -> (Rule, Option<MaxPool2d>);
}

macro_rules! rules {
    ($($operator:ident |$op:pat_param| $rule:expr, $window:expr;)*) => {$(
        impl Samples for $operator {
            fn rule(&self) -> (Rule, Option<MaxPool2d>) {
                let $op = self;
                ($rule, $window)
            }
        }
    )*};
}

rules! {
    MaxPool2d |op| Rule::Sliding, Some(*op);
    AvgPool2d |op| if op.count_padding { Rule::SlidingWithPadding } else { Rule::Sliding }, Some(op.geometry());
    AdaptiveMaxPool2d |_| Rule::Adaptive, None;
    AdaptiveAvgPool2d |_| Rule::Adaptive, None;
    ResizeNearest |_| Rule::Nearest, None;
    ResizeBilinear |op| if op.align_corners { Rule::BilinearAligned } else { Rule::Bilinear }, None;
}

cuda_kernel!([MaxPool2d, AdaptiveMaxPool2d] {
    init(op, s, _) -> Sampling {
        let own = Sampling::of_slots(op.rule(), s.x, s.y);
        s.winners.resize(own.stash_len()?);
        own
    }
    forward(this, t, cuda) { this.forward(cuda, t.x.floats(), t.y.out(), t.winners.overwrite().at()) }
    backward(this, t, cuda) { this.backward(cuda, t.winners.read().at(), t.y.grad_floats(), t.x.grad_out()) }
});

cuda_kernel!([AvgPool2d, AdaptiveAvgPool2d, ResizeNearest, ResizeBilinear] {
    init(op, s, _) -> Sampling { Sampling::of_slots(op.rule(), s.x, s.y) }
    forward(this, t, cuda) { this.forward(cuda, t.x.floats(), t.y.out(), 0) }
    backward(this, t, cuda) { this.backward(cuda, 0, t.y.grad_floats(), t.x.grad_out()) }
});
