// A norm over an axis that the tensor does not have

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Hidden.of(3)));
    x.layer_norm("norm", Hidden).relu().output();
    g.build().map(drop)
}
