// An axis that the tensor does not have

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Class.of(3),));
    x.softmax(Key).relu().output(); //~ this tensor has no axis `Key`
    g.build().map(drop)
}
