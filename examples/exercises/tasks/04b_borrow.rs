// Make it compile. The program should set the weight to 8, and take one step from there.

use slotgrad::prelude::*;

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let loss = g.weight("w", (), Init::constant(4.0)).square().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.25)).build()?;
    let step = session.forward(&Feed::new())?;
    session.set_weight("w", &[8.0])?;
    step.backward()?.update()?;
    assert_eq!(session.weights().get("w")?, [4.0]);
    Ok(())
}
