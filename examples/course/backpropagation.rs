//! Lesson 3: works out a gradient by hand, and then watches the library do the same, layer by layer.

use slotgrad::prelude::*;

use crate::claim;
use crate::plot::{self, Chart};

axes!(Batch, Feature);

const X: f32 = 2.0;
const TARGET: f32 = 1.0;

/// The loss, and its derivatives with respect to `a` and `b`.
fn by_hand(a: f32, b: f32) -> (f32, [f32; 2]) {
    // Forward: from the input to the loss.
    let z = a * X;
    let h = z.tanh();
    let y = b * h;
    let loss = (y - TARGET).powi(2);

    // Backward: the same four lines, from the last to the first.
    let dy = 2.0 * (y - TARGET);
    let (db, dh) = (dy * h, dy * b);
    let dz = dh * (1.0 - h * h);
    let da = dz * X;
    (loss, [da, db])
}

fn by_nudging(a: f32, b: f32) -> [f32; 2] {
    let (loss, nudge) = (|a, b| by_hand(a, b).0, 0.001);
    let da = (loss(a + nudge, b) - loss(a - nudge, b)) / (2.0 * nudge);
    let db = (loss(a, b + nudge) - loss(a, b - nudge)) / (2.0 * nudge);
    [da, db]
}

fn by_the_library(a: f32, b: f32) -> Result<[f32; 2]> {
    let g = GraphBuilder::new();
    let (a, b) = (g.weight("a", (), Init::constant(a)), g.weight("b", (), Init::constant(b)));
    let loss = (b * (a * X).tanh() - TARGET).square().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let step = session.forward(&Feed::new())?.backward()?;
    Ok([step.gradient("a")?[0], step.gradient("b")?[0]])
}

/// The root of the mean of the squares: how large the values typically are.
pub fn size(values: &[f32]) -> f32 {
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}

/// The size of each operator's result, and of that result's gradient, from the first operator to the last.
fn layer_by_layer() -> Result<(Vec<f32>, Vec<f32>)> {
    let g = GraphBuilder::new();
    let (input, mut x) = g.input("x", (Batch.of(8), Feature.of(16)));
    for depth in 0..4 {
        x = x.scope(format!("h{depth}"), |x| x.linear("fc", Feature.of(16)).sigmoid());
    }
    let loss = x.mean_all().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let data = Vec::from_iter((0..8 * 16).map(|index| (index as f32).sin()));

    let (mut values, mut gradients) = (Vec::new(), Vec::new());
    let mut walk = session.walk(&Feed::new().with(input, &data))?;
    while let Some(layer) = walk.next_layer()? {
        let value = size(&walk.value(&layer.name)?);
        println!("forward  {:13} value    {value:.6}", layer.name);
        values.push(value);
    }
    let mut walk = walk.backward()?;
    while let Some(layer) = walk.next_layer()? {
        let gradient = size(&walk.gradient(&layer.name)?);
        println!("backward {:13} gradient {gradient:.6}", layer.name);
        gradients.insert(0, gradient);
    }
    Ok((values, gradients))
}

pub fn run() -> Result<String> {
    let (hand, nudging, library) = (by_hand(0.25, 3.0).1, by_nudging(0.25, 3.0), by_the_library(0.25, 3.0)?);
    println!("by hand:        {hand:.3?}");
    println!("by nudging:     {nudging:.3?}");
    println!("by the library: {library:.3?}\n");
    let (values, gradients) = layer_by_layer()?;

    claim((0..2).all(|i| (hand[i] - nudging[i]).abs() + (hand[i] - library[i]).abs() < 0.01), "the three ways agree");
    claim(gradients[0] < gradients[7] / 500.0, "the gradient vanishes");
    let mut chart = Chart::new("Four layers with sigmoids", "operator, from first to last", "size").logarithmic();
    chart.line("value", plot::numbered(&values[..8]));
    chart.line("gradient", plot::numbered(&gradients[..8]));
    Ok(plot::picture([chart.draw()]))
}
