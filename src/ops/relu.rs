//! ReLU, which keeps a bit for each element and so neither its input nor its output.

use slotgrad_kernels::relu;
use slotgrad_kernels::unary::Unary;

use super::support::*;
use super::unary::Function;

builtin!(Relu);

/// `max(x, 0)`. NaN stays NaN.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Relu;

#[operator(Relu, name = "relu", kernel = ReluKernel, rules, defined)]
pub struct ReluCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output(in_place = x, grad_in_place = x, non_negative)]
    y: Tensor<S, E>,
    #[stash]
    mask: [f32],
}

impl Rules for Relu {
    fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
        super::fused::elementwise(pair)
    }

    fn is_total(&self) -> bool {
        true
    }

    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

impl Define for Relu {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x.less_or_equal(0.0).select(0.0, t.x)
    }
}

impl Function for Relu {
    fn function(&self) -> Unary {
        Unary::Relu
    }
}

struct ReluKernel;

impl Kernel for ReluKernel {
    type Op = Relu;
    type Device = Cpu;

    fn init(_: &Relu, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        s.mask.resize(if s.x.needs_grad() { relu::mask_len(s.x.count()) } else { 0 });
        share_order([s.x, s.y]);
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        match t.mask.overwrite() {
            [] => Unary::Relu.forward(cpu.engine(), t.x.read(), t.y.overwrite()),
            mask => relu::forward(cpu.engine(), t.x.read(), t.y.overwrite(), mask),
        }
        Ok(())
    }
}

impl BackwardKernel for ReluKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        if let Some(dx) = t.x.grad_target() {
            relu::backward(cpu.engine(), t.mask.read(), t.y.grad(), dx);
        }
        Ok(())
    }
}

cuda_kernel!([Relu] {
    init(_, s, _) -> usize {
        let count = s.x.count();
        s.mask.resize(if s.x.needs_grad() { count.div_ceil(32) } else { 0 });
        as_stored([s.x, s.y]);
        share_order([s.x, s.y]);
        count
    }
    forward(&count, t, cuda) {
        let y = t.y.out();
        let x = t.x.floats().or(y);
        launch!(cuda, ELEMENTWISE.relu, cuda.packs(count), packed [x, y] [count]; x, y, t.mask.overwrite(), count)
    }
    backward(&count, t, cuda) {
        let dx = t.x.grad_out();
        let (dy, grid) = (t.y.grad_floats().or(dx), cuda.packs(if dx.is_wanted() { count } else { 0 }));
        launch!(cuda, ELEMENTWISE.relu_backward, grid, packed [dy, dx] [count]; t.mask.read(), dy, dx, count)
    }
});

wgpu_kernel!([Relu] {
    init(_, s, _) -> usize {
        let words = s.x.count().div_ceil(2048) * 64;
        s.mask.resize(if s.x.needs_grad() { words } else { 0 });
        share_order([s.x, s.y]);
        words
    }
    forward(&words, t, wgpu) {
        let y = t.y.out();
        wgpu.kernel("relu").read("x", t.x.values().or(y)).write("y", y).write("mask", t.mask.out().of(Stored::I32)).run(words)
    }
    backward(_, t, wgpu) {
        let (own, dx) = (wgpu.kernel("relu_backward").read("mask", t.mask.values().of(Stored::I32)), t.x.grad_out());
        own.read("dy", t.y.seeds().or(dx)).write("dx", dx).run(dx.count())
    }
});

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// `max(x, 0)`. NaN stays NaN.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let y = g.constant([2], &[-2f32, 3.0]).relu().output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [0.0, 3.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn relu(self) -> Self
    where
        E: Float,
    {
        Relu.call(self.graph()).x(self).finish()
    }
}
