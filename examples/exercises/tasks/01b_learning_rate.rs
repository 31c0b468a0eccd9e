// Choose a learning rate with which five steps bring the weight to 3. Can you find one that needs only a single step?

use slotgrad::prelude::*;

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let loss = (g.weight("w", (), Init::zeros()) - 3.0).square().output();
    let optimizer = Sgd::new(1.1);
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(optimizer).build()?;
    for _ in 0..5 {
        session.forward(&Feed::new())?.backward()?.update()?;
    }
    let w = session.weights().get("w")?[0];
    assert!((w - 3.0).abs() < 0.01, "the weight should be 3, but is {w:.2}");
    Ok(())
}
