// The network should learn whether two bits differ. Read the warning, and repair the model.

use slotgrad::prelude::*;

axes!(Batch, Bit, Hidden, Class);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (bits_key, bits) = g.input("bits", (Batch.of(4), Bit.of(2)));
    let (labels_key, labels) = g.index_input("labels", (Batch.of(4),));
    let logits = bits.linear("hidden", Hidden.of(16)).linear("out", Class.of(2));
    let loss = logits.cross_entropy(Class, labels).output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.05)).build()?;
    let feed = Feed::new().with(bits_key, &[0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0]).with(labels_key, &[0, 1, 1, 0]);
    for _ in 0..100 {
        session.forward(&feed)?.backward()?.update()?;
    }
    let loss = session.predict(&feed, loss)?[0];
    assert!(loss < 0.1, "the loss should come close to 0, but is {loss:.2}");
    Ok(())
}
