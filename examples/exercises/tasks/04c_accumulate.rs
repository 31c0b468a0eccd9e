// The two feeds should count as one batch of four samples, whose mean is 4. Make both reach the update.

use slotgrad::prelude::*;

axes!(Batch);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (key, y) = g.input("y", (Batch.up_to(3),));
    let loss = g.weight("w", (), Init::zeros()).broadcast_like(y).mse_loss(y).output();
    // With this rate, one step moves the weight to the mean of the samples.
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.5)).build()?;
    let (first, second) = (Feed::new().with(key, &[1.0, 2.0, 3.0]), Feed::new().with(key, &[10.0]));
    drop(session.forward(&first)?.backward()?);
    session.forward(&second)?.backward()?.update()?;
    let w = session.weights().get("w")?[0];
    assert!((w - 4.0).abs() < 1e-4, "the weight should be 4, but is {w:.2}");
    Ok(())
}
