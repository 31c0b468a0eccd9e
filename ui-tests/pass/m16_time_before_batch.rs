// A recurrence over sequences whose batch axis comes second

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(4), Key.of(4), Pixel.of(8)));
    x.gru("gru", Key, Hidden.of(3)).0.relu().output();
    g.build().map(drop)
}
