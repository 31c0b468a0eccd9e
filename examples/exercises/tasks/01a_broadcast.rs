// Make it compile. The program should add the one intercept to each of the three values.

use slotgrad::prelude::*;

axes!(Point);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.constant((Point.of(3),), &[1f32, 2.0, 3.0]);
    let intercept = g.weight("intercept", (), Init::constant(10.0));
    let y = (x + intercept).output();
    let mut session = Session::inference(g.build()?).build()?;
    assert_eq!(*session.predict(&Feed::new(), y)?, [11.0, 12.0, 13.0]);
    Ok(())
}
