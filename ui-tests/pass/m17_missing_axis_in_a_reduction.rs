// A reduction over an axis that the tensor does not have

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Class.of(3)));
    x.sum(Class).relu().output();
    g.build().map(drop)
}
