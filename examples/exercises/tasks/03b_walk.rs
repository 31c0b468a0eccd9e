// Make it compile. The program should walk forward to the loss, then back again, and read the weight's gradient.

use slotgrad::prelude::*;

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let loss = (g.weight("w", (), Init::constant(3.0)) * 2.0).square().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let mut walk = session.walk(&Feed::new())?;
    while walk.next_layer()?.is_some() {}
    assert_eq!(*walk.gradient("w")?, [24.0]);
    Ok(())
}
