// A required slot left unbound

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Pixel.of(8)));
    let weight = g.weight("weight", (Class.of(3), Pixel.of(8)), Init::zeros());
    Linear.call(&g).x(x).finish().relu().output(); //~ `linear` needs its slot `weight`
    g.build().map(drop)
}
