// A block that is given another last axis

include!("../setup.rs");

fn block<S: EndsWith<Hidden>>(x: Tensor<S>) -> Tensor<S> {
    x + x.linear("fc", x.dim(Hidden))
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(8), Hidden.of(8)));
    block(x).relu().output();
    g.build().map(drop)
}
