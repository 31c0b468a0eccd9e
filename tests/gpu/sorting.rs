//! What goes by sorting gives the CPU's results on lines that take several runs, with many ties.

use slotgrad::prelude::*;

use crate::common::*;
use crate::device::gpu;

fn on_both(g: GraphBuilder, loss: Output, weights: &[&str]) -> Result<[Vec<f32>; 2]> {
    let settings = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.0)).seed(2);
    let gradients = |device| {
        let mut session = settings.clone().device(device).build()?;
        let step = session.forward(&Feed::new())?.backward()?;
        weights.iter().map(|name| step.gradient(name)).collect::<Result<Vec<_>>>().map(|all| all.concat())
    };
    Ok([gradients(gpu())?, gradients(Device::interpreter())?])
}

#[test]
fn top_k_takes_the_same_elements_in_the_same_order() -> Result<()> {
    for (lines, width, kept) in [(3, 5000, 700), (70, 33, 33), (2, 2049, 1)] {
        let g = GraphBuilder::new();
        let ties = Vec::from_iter(noise(4, lines * width).iter().map(|value| (value * 40.0).round()));
        let dims = (Batch.of(lines), Feature.of(width));
        let (values, _) = (g.weight("x", dims, Init::zeros()) + g.constant(dims, &ties)).top_k(Feature, Class.of(kept));
        let loss = (values * g.constant((Batch.of(lines), Class.of(kept)), &noise(5, lines * kept))).sum_all().output();
        let [found, expected] = on_both(g, loss, &["x"])?;
        assert_eq!(found, expected);
    }
    Ok(())
}

#[test]
fn rows_are_summed_by_their_ids() -> Result<()> {
    let (g, mut random) = (GraphBuilder::new(), Random::new(6));
    // Half of the ids are one of three, so their segments span many pieces.
    let ids = Vec::from_iter((0..5001).map(|at| random.below([3, 900][at % 2]) as i64));
    let ids = g.constant((Batch.of(5001),), &ids);
    let rows = ids.embedding("table", Class.of(1000), Feature.of(11));
    let places = ids.broadcast_like(rows);
    let sums =
        g.weight("start", (Class.of(1000), Feature.of(11)), Init::normal(0.0, 1.0)).scatter_add(Class, places, rows);
    let loss = (sums.tanh().gather(Class, places) * g.constant((Batch.of(5001), Feature.of(11)), &noise(7, 5001 * 11)))
        .sum_all()
        .output();
    let [found, expected] = on_both(g, loss, &["table.weight", "start"])?;
    assert_close(&found, &expected, 1e-4, "the gradients");
    Ok(())
}
