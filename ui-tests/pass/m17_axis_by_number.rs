// An axis given by its number

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Class.of(3)));
    x.softmax(Class).relu().output();
    g.build().map(drop)
}
