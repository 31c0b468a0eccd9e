// A permutation that leaves an axis out

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Query.of(3), Key.of(3)));
    x.permute((Batch, Key, Query)).relu().output();
    g.build().map(drop)
}
