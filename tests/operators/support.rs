//! Runs small graphs on every device.

use crate::test_gpu;
use slotgrad::prelude::*;
use slotgrad::session::phase::Gradient;
use slotgrad::{Element, Error, Optimization, Shape};

/// The interpreter with no optimization, and the tuned CPU with all of them. If `TEST_GPU` is set the GPU follows, with
/// and without what is optional.
pub fn backends() -> Result<Vec<(Device, &'static [Optimization])>> {
    let mut all = vec![(Device::interpreter(), &[][..]), (Device::builder().threads(2).build()?, Optimization::ALL)];
    if test_gpu::is_wanted() {
        all.extend([(test_gpu::gpu(), Optimization::ALL), (test_gpu::plain_gpu(), &[][..])]);
    }
    Ok(all)
}

/// Calls `inspect` with a gradient session on each backend.
pub fn on_each_backend(graph: &Graph, mut inspect: impl FnMut(&mut Session<Gradient>) -> Result<()>) -> Result<()> {
    backends()?.into_iter().try_for_each(|(device, optimizations)| {
        inspect(&mut Session::gradient(graph.clone()).device(device).optimizations(optimizations).build()?)
    })
}

/// The values of `model`, on which all backends must agree exactly.
pub fn evaluate<S: Shape, E: Element>(model: impl FnOnce(&GraphBuilder) -> Tensor<'_, S, E>) -> Result<Vec<E>> {
    let (g, mut results) = (GraphBuilder::new(), Vec::new());
    let y = model(&g).output();
    on_each_backend(&g.build()?, |session| {
        results.push(session.predict(&Feed::new(), y)?.to_vec());
        Ok(())
    })?;
    results.iter().for_each(|other| assert_eq!(&results[0], other, "the backends differ"));
    Ok(results.remove(0))
}

/// Calls `inspect` for each backend with the values of `model` at `x`, and with the gradient of their sum.
pub fn differentiate<D: slotgrad::Dims, S: Shape>(
    dims: D,
    x: &[f32],
    model: impl FnOnce(Tensor<'_, D::Shape>) -> Tensor<'_, S>,
    inspect: impl Fn(&[f32], &[f32]),
) -> Result<()> {
    let g = GraphBuilder::new();
    let (input, tensor) = g.input("x", dims);
    let y = model(tensor).output();
    on_each_backend(&g.build()?, |session| {
        let step = session.forward(&Feed::new().with(input, x))?;
        let values = step.get(y)?.to_vec();
        let step = step.backward_from(&Seeds::new().with(y, &vec![1.0; values.len()]))?;
        inspect(&values, &step.input_gradient(input)?);
        Ok(())
    })
}

/// The error with which `build()` refuses what `model` declares.
#[track_caller]
pub fn refusal(model: impl FnOnce(&GraphBuilder)) -> Error {
    let g = GraphBuilder::new();
    model(&g);
    g.build().expect_err("the graph should be refused")
}

/// Each value must lie within `tolerance` of the wanted one, relative to its size beyond 1. NaN equals NaN.
#[track_caller]
pub fn assert_close(got: &[f32], wanted: &[f32], tolerance: f32) {
    assert_eq!(got.len(), wanted.len(), "the lengths differ");
    for (at, (&got, &wanted)) in got.iter().zip(wanted).enumerate() {
        let is_close = (got - wanted).abs() <= tolerance * wanted.abs().max(1.0) && wanted.is_finite();
        assert!(is_close || got == wanted || (got.is_nan() && wanted.is_nan()), "element {at} is {got}, not {wanted}");
    }
}

/// Every output of a session's graph, and then every weight's gradient under uneven seeds.
pub fn outputs_and_gradients(session: &mut Session<Gradient>) -> Result<Vec<Vec<f32>>> {
    let graph = session.graph().clone();
    let outputs = graph.outputs().map(|(name, _)| graph.output::<f32>(name)).collect::<Result<Vec<_>>>()?;
    let step = session.forward(&Feed::new())?;
    let mut results = outputs.iter().map(|&output| Ok(step.get(output)?.to_vec())).collect::<Result<Vec<_>>>()?;
    let seeds =
        Vec::from_iter(results.iter().map(|values| Vec::from_iter((0..values.len()).map(|at| (at as f32).cos()))));
    let step = step.backward_from(
        &outputs.iter().zip(&seeds).fold(Seeds::new(), |seeds, (&output, seed)| seeds.with(output, seed)),
    )?;
    for (name, _) in graph.weights() {
        results.push(step.gradient(name)?);
    }
    Ok(results)
}
