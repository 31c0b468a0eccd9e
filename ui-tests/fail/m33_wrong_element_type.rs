// A slot bound with the wrong element type

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Pixel.of(8)));
    let weight = g.weight("weight", (Class.of(3), Pixel.of(8)), Init::zeros());
    Linear.call(&g).x(x).weight(weight.to_i64()).finish().relu().output(); //~ the slot `weight` of `linear` holds `f32`, but was given `i64`
    g.build().map(drop)
}
