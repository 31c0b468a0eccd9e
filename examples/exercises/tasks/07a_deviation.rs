// Work out the deviation of the first weights with which ten layers keep the size of the signal.

use slotgrad::prelude::*;

axes!(Batch, Hidden);

fn main() -> Result<()> {
    let deviation = 0.2;
    let g = GraphBuilder::new();
    let mut x = g.random((Batch.of(16), Hidden.of(200)), Init::normal(0.0, 1.0));
    for depth in 0..10 {
        let layer = Dense::new(Hidden.of(200)).bias(false).init(Init::normal(0.0, deviation));
        x = x.relu().linear(format!("h{depth}"), layer);
    }
    let size = x.square().mean_all().sqrt().output();
    let size = Session::inference(g.build()?).seed(0).build()?.predict(&Feed::new(), size)?[0];
    assert!(0.5 < size && size < 2.0, "the size should stay near 1, but is {size:.2}");
    Ok(())
}
