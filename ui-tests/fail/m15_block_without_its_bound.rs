// A generic block without the bound on its last axis

include!("../setup.rs");

fn block<S: slotgrad::Shape>(x: Tensor<S>) {
    x.linear("fc", Hidden.of(8)).relu().output(); //~ this operation needs a tensor with at least one named axis
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(8), Hidden.of(8)));
    block(x);
    g.build().map(drop)
}
