// Integers in a slot for floating-point numbers

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Pixel.of(8)));
    let weight = g.weight("weight", (Class.of(3), Pixel.of(8)), Init::zeros());
    Linear.call(&g).x(x.to_i64()).weight(weight).finish().relu().output(); //~ the slot `x` of `linear` holds floating-point numbers, but was given `i64`
    g.build().map(drop)
}
