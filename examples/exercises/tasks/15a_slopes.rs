// Make it compile. The program should give the slope of `y = x²` at each of three points.

use slotgrad::prelude::*;

axes!(Point);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.constant((Point.of(3),), &[1f32, 2.0, 3.0]);
    let slopes = x.square().gradient(x)?.output();
    assert_eq!(*Session::inference(g.build()?).build()?.predict(&Feed::new(), slopes)?, [2.0, 4.0, 6.0]);
    Ok(())
}
