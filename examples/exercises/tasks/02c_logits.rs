// This compiles, but `build` finds a mistake. Read its message, and correct the loss.

use slotgrad::prelude::*;

axes!(Batch, Class);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let logits = g.constant((Batch.of(1), Class.of(3)), &[10f32, 0.0, 0.0]);
    let labels = g.constant((Batch.of(1),), &[0i64]);
    let loss = logits.softmax(Class).cross_entropy(Class, labels).output();
    let loss = Session::inference(g.build()?).build()?.predict(&Feed::new(), loss)?[0];
    assert!(loss < 0.001, "a guess that is sure and right should cost almost nothing, but costs {loss:.2}");
    Ok(())
}
