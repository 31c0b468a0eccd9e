// Newton's method divides the slope by the second derivative, where gradient descent multiplies it by a rate. Use it to
// reach the lowest point of this parabola in one step.

use slotgrad::prelude::*;

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.constant((), &[10f32]);
    let slope = ((x - 3.0).square() * 25.0).gradient(x)?;
    let next = (x - slope * 0.01).output();
    let next = Session::inference(g.build()?).build()?.predict(&Feed::new(), next)?[0];
    assert!((next - 3.0).abs() < 1e-4, "the step should end at 3, but ends at {next:.2}");
    Ok(())
}
