// A size without its axis

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Pixel.of(3)));
    x.linear("fc", 10).relu().output(); //~ a layer's outputs are an axis with its size
    g.build().map(drop)
}
