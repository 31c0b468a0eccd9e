// Make it compile. The call should multiply `x` by the weight, and add the bias.

use slotgrad::ops::Linear;
use slotgrad::prelude::*;

axes!(Batch, Feature, Class);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.constant((Batch.of(1), Feature.of(2)), &[3f32, 4.0]);
    let weight = g.weight("weight", (Class.of(1), Feature.of(2)), Init::constant(2.0));
    let bias = g.weight("bias", (Class.of(1),), Init::constant(1.0));
    let y = Linear.call(&g).x(x).bias(bias).finish().output();
    assert_eq!(*Session::inference(g.build()?).build()?.predict(&Feed::new(), y)?, [15.0]);
    Ok(())
}
