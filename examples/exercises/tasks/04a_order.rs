// Make it compile. The program should take one whole step.

use slotgrad::prelude::*;

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let loss = g.weight("w", (), Init::constant(4.0)).square().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.25)).build()?;
    session.forward(&Feed::new())?.update()?;
    assert_eq!(session.weights().get("w")?, [2.0]);
    Ok(())
}
