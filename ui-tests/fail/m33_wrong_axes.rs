// A slot bound with the wrong axes

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Pixel.of(8)));
    let weight = g.weight("weight", (Pixel.of(8), Class.of(3)), Init::zeros());
    Linear.call(&g).weight(weight).x(x).finish().relu().output(); //~ the slot `weight` of `linear` needs
    g.build().map(drop)
}
