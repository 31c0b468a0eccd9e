// One axis without its tuple

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", Batch.of(2)); //~ a tensor's sizes are a tuple of axes
    x.relu().output();
    g.build().map(drop)
}
