// A slot bound twice

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Pixel.of(8)));
    let weight = g.weight("weight", (Class.of(3), Pixel.of(8)), Init::zeros());
    Linear.call(&g).x(x).weight(weight).x(x).finish().relu().output(); //~ the slot `x` of `linear` is bound twice
    g.build().map(drop)
}
