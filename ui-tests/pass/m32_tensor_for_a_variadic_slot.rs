// One tensor for a variadic slot

include!("../setup.rs");

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Total;

#[operator(Total, name = "total", no_grad)]
struct TotalCall<S: Shape> {
    #[input]
    terms: Vec<Tensor<S>>,
    #[output]
    y: Tensor<S>,
}

impl Kernel for Total {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.terms.for_each(|term| t.y.write().iter_mut().zip(term.read()).for_each(|(y, term)| *y += term));
        Ok(())
    }
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2),));
    Total.call(&g).terms([x]).finish().relu().output();
    g.build().map(drop)
}
