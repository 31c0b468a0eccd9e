// The third key is padding. It should get no attention at all, and the other two should share all of it.

use slotgrad::prelude::*;

axes!(Key);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let scores = g.constant((Key.of(3),), &[-1f32, -1.0, 5.0]);
    let (mask, is_real) = g.mask_input("is_real", (Key.of(3),));
    let shares = is_real.select(scores, 0.0).softmax(Key).output();
    let mut session = Session::inference(g.build()?).build()?;
    let shares = session.predict(&Feed::new().with(mask, &[true, true, false]), shares)?.to_vec();
    assert!(shares[2] == 0.0 && (shares[0] - 0.5).abs() < 1e-5, "the shares are {shares:.2?}");
    Ok(())
}
