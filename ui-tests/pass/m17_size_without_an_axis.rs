// A size without its axis

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Pixel.of(3)));
    x.linear("fc", Class.of(10)).relu().output();
    g.build().map(drop)
}
