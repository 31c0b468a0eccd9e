// Contracting two different axes

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Hidden.of(8)));
    let weight = g.weight("weight", (Hidden.of(8), Class.of(3)), Init::zeros());
    x.matmul(weight).relu().output();
    g.build().map(drop)
}
