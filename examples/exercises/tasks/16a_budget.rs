// A step of this model must fit into 48 MiB of transient memory. Keep the model and the batch as they are, and let all
// weights learn.

use slotgrad::prelude::*;

axes!(Batch, Feature);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, mut x) = g.input("x", (Batch.up_to(4096), Feature.of(256)));
    for depth in 0..16 {
        x = x.linear(format!("h{depth}"), Feature.of(256)).tanh();
    }
    let loss = x.mean_all().output();
    let settings = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(1e-3)).device(Device::interpreter());
    let report = settings.memory_report()?;
    assert!(report.gradients >= 4 << 20, "all weights should learn");
    assert!(report.transient <= 48 << 20, "a step needs {} MiB", report.transient >> 20);
    Ok(())
}
