// A list for a slot that takes one tensor

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Pixel.of(8)));
    let weight = g.weight("weight", (Class.of(3), Pixel.of(8)), Init::zeros());
    Linear.call(&g).x(x).weight(weight).finish().relu().output();
    g.build().map(drop)
}
