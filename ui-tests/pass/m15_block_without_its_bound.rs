// A generic block without the bound on its last axis

include!("../setup.rs");

fn block<S: EndsWith<Hidden>>(x: Tensor<S>) {
    x.linear("fc", Hidden.of(8)).relu().output();
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(8), Hidden.of(8)));
    block(x);
    g.build().map(drop)
}
