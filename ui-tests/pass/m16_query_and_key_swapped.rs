// Two axes of equal size swapped

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, scores) = g.input("scores", (Query.of(8), Key.of(8)));
    let (_, bias) = g.input("bias", (Query.of(8), Key.of(8)));
    (scores + bias).relu().output();
    g.build().map(drop)
}
