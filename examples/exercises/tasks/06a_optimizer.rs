// Make it compile. Give the session Adam with the rate 0.1. Before you run it, say why the weight becomes 3.9.

use slotgrad::prelude::*;

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let loss = (g.weight("w", (), Init::constant(4.0)).square() * 1000.0).output();
    let mut session = Session::builder(g.build()?).loss(loss).build()?;
    session.forward(&Feed::new())?.backward()?.update()?;
    let w = session.weights().get("w")?[0];
    assert!((w - 3.9).abs() < 1e-4, "the weight should be 3.9, but is {w:.3}");
    Ok(())
}
