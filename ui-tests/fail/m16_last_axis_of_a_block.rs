// A block that is given another last axis

include!("../setup.rs");

fn block<S: EndsWith<Hidden>>(x: Tensor<S>) -> Tensor<S> {
    x + x.linear("fc", x.dim(Hidden))
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Hidden.of(8), Batch.of(8)));
    block(x).relu().output(); //~ the last axis of this tensor must be `Hidden`
    g.build().map(drop)
}
