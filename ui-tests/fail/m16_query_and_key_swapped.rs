// Two axes of equal size swapped

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, scores) = g.input("scores", (Query.of(8), Key.of(8)));
    let (_, bias) = g.input("bias", (Key.of(8), Query.of(8)));
    (scores + bias).relu().output(); //~ this tensor needs the axes `(Query, Key)`, but has `(Key, Query)`
    g.build().map(drop)
}
