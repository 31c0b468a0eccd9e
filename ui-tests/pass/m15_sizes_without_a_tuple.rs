// One axis without its tuple

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2),));
    x.relu().output();
    g.build().map(drop)
}
