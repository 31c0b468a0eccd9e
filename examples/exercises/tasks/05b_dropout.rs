// The program should use the model, not train it, so no number should be dropped. Find the call that does that.

use slotgrad::prelude::*;

axes!(Feature);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let y = g.weight("w", (Feature.of(8),), Init::constant(1.0)).dropout(0.5);
    let (loss, y) = (y.sum_all().output(), y.output());
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let values = session.forward(&Feed::new())?.get(y)?.to_vec();
    assert!(values == [1.0; 8], "all values should be 1, but they are {values:?}");
    Ok(())
}
