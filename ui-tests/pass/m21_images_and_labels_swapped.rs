// Images and labels swapped

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, images) = g.input("images", (Batch.of(4), Pixel.of(8)));
    let (_, labels) = g.index_input("labels", (Batch.of(4),));
    let logits = images.linear("fc", Class.of(3));
    logits.cross_entropy(Class, labels).output();
    g.build().map(drop)
}
