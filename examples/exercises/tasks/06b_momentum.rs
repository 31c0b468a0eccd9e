// Give `by_hand` a momentum of 0.9, so that it takes the same steps as the library.

use slotgrad::prelude::*;

/// Five steps on the loss `w²`.
fn by_hand() -> f32 {
    let (mut w, mut velocity) = (4.0, 0.0);
    for _ in 0..5 {
        let gradient = 2.0 * w;
        velocity = gradient;
        w -= 0.05 * velocity;
    }
    w
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let loss = g.weight("w", (), Init::constant(4.0)).square().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.05).momentum(0.9)).build()?;
    for _ in 0..5 {
        session.forward(&Feed::new())?.backward()?.update()?;
    }
    let (yours, right) = (by_hand(), session.weights().get("w")?[0]);
    assert!((yours - right).abs() < 1e-4, "the weight should be {right:.3}, but yours is {yours:.3}");
    Ok(())
}
