// Backward reads a slot that is not `saved`

include!("../setup.rs");

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Scale {
    factor: f32,
}

#[operator(Scale, name = "scale")]
struct ScaleCall<S: Shape> {
    #[input(saved)]
    x: Tensor<S>,
    #[output]
    y: Tensor<S>,
}

impl Kernel for Scale {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.y.write().iter_mut().zip(t.x.read()).for_each(|(y, x)| *y = self.factor * x * x);
        Ok(())
    }
}

impl BackwardKernel for Scale {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let terms = t.x.read().iter().zip(t.y.grad());
        t.x.grad_mut().into_iter().flatten().zip(terms).for_each(|(dx, (x, dy))| *dx += 2.0 * self.factor * x * dy);
        Ok(())
    }
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2),));
    Scale { factor: 2.0 }.call(&g).x(x).finish().relu().output();
    g.build().map(drop)
}
