// The backward pass in `by_hand` has a mistake. Find it, so that the result agrees with the library's.

use slotgrad::prelude::*;

/// The derivative of `w × tanh(2w)`.
fn by_hand(w: f32) -> f32 {
    let z = 2.0 * w;
    let h = z.tanh();
    // The last line of forward would be `loss = w * h`.
    let dh = w;
    let dz = dh * (1.0 - h * h);
    dz * 2.0
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let w = g.weight("w", (), Init::constant(0.5));
    let loss = (w * (w * 2.0).tanh()).output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let (yours, right) = (by_hand(0.5), session.forward(&Feed::new())?.backward()?.gradient("w")?[0]);
    assert!((yours - right).abs() < 1e-4, "the gradient is {right:.3}, but yours is {yours:.3}");
    Ok(())
}
