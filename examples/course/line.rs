//! Lesson 1: finds the slope and the intercept of a line by gradient descent.

use slotgrad::prelude::*;

use crate::claim;
use crate::plot::{self, Chart};

axes!(Point);

pub fn run() -> Result<String> {
    let xs = Vec::from_iter((0..20).map(|index| index as f32 / 10.0 - 1.0));
    // The sine stands in for the errors of a measurement.
    let ys = Vec::from_iter(xs.iter().map(|x| 3.0 * x + 2.0 + 0.3 * (40.0 * x).sin()));

    let g = GraphBuilder::new();
    let (x_key, x) = g.input("x", (Point.of(20),));
    let (y_key, y) = g.input("y", (Point.of(20),));
    let slope = g.weight("slope", (), Init::zeros());
    let intercept = g.weight("intercept", (), Init::zeros());
    let prediction = slope.broadcast_like(x) * x + intercept.broadcast_like(x);
    let loss = (prediction - y).square().mean_all().output();

    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.2)).build()?;
    let feed = Feed::new().with(x_key, &xs).with(y_key, &ys);
    let (mut losses, mut lines) = (Vec::new(), Vec::new());
    for step in 1..=40 {
        let loss = session.forward(&feed)?.backward()?.update()?.loss()?;
        let (slope, intercept) = (session.weights().get("slope")?[0], session.weights().get("intercept")?[0]);
        if step == 1 || step % 10 == 0 {
            println!("step {step:2}: the loss was {loss:.3}, and the line is now y = {slope:.2} x + {intercept:.2}");
        }
        losses.push(loss);
        lines.push((slope, intercept));
    }

    claim((lines[39].0 - 3.0).abs() < 0.1 && (lines[39].1 - 2.0).abs() < 0.1, "the line comes close to y = 3x + 2");
    let mut fit = Chart::new("The line moves toward the data", "x", "y");
    fit.dots("data", plot::paired(&xs, &ys));
    for step in [1, 5, 40] {
        let (slope, intercept) = lines[step - 1];
        fit.line(&format!("after step {step}"), vec![[-1.0, intercept - slope], [1.0, intercept + slope]]);
    }
    let mut curve = Chart::new("The loss falls", "step", "loss");
    curve.line("mean squared error", plot::numbered(&losses));
    Ok(plot::picture([fit.draw(), curve.draw()]))
}
