// These pixels come straight from a picture file. Read the warning, and prepare them inside the graph.

use slotgrad::prelude::*;

axes!(Batch, Pixel, Hidden, Class);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (pixels_key, pixels) = g.input("pixels", (Batch.of(4), Pixel.of(64)));
    let (labels_key, labels) = g.index_input("labels", (Batch.of(4),));
    let hidden = pixels.linear("hidden", Hidden.of(16)).tanh();
    let loss = hidden.linear("out", Class.of(2)).cross_entropy(Class, labels).output();

    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.01)).build()?;
    let pixels = Vec::from_iter((0..256).map(|index| (index * 37 % 256) as f32));
    session.forward(&Feed::new().with(pixels_key, &pixels).with(labels_key, &[0, 1, 1, 0]))?.backward()?.update()?;
    Ok(())
}
