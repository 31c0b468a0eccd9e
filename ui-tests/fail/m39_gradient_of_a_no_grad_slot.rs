// Backward asks for the gradient of a `no_grad` slot

include!("../setup.rs");

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Scale {
    factor: f32,
}

#[operator(Scale, name = "scale")]
struct ScaleCall<S: Shape> {
    #[input]
    x: Tensor<S>,
    #[input(no_grad)]
    shift: Tensor<S>,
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
        let terms = t.x.read().iter().zip(t.shift.read());
        t.y.write().iter_mut().zip(terms).for_each(|(y, (x, shift))| *y = self.factor * x + shift);
        Ok(())
    }
}

impl BackwardKernel for Scale {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        t.x.grad_mut().into_iter().flatten().zip(t.y.grad()).for_each(|(dx, dy)| *dx += self.factor * dy);
        let dshift = t.shift.grad_mut(); //~ the slot `shift` of `scale` has no gradient: it is `no_grad`
        dshift.into_iter().flatten().zip(t.y.grad()).for_each(|(dshift, dy)| *dshift += dy);
        Ok(())
    }
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2),));
    Scale { factor: 2.0 }.call(&g).x(x).shift(x).finish().relu().output();
    g.build().map(drop)
}
