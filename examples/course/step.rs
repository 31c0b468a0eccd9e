//! Lesson 4: the three phases of a step, and which samples a step should look at.

use slotgrad::data::{Dataset, Loader};
use slotgrad::prelude::*;

use crate::claim;
use crate::plot::{self, Chart};

axes!(Batch);

fn phases() -> Result<()> {
    let g = GraphBuilder::new();
    let loss = g.weight("w", (), Init::constant(4.0)).square().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.25)).build()?;
    let feed = Feed::new();

    let step = session.forward(&feed)?;
    println!("after forward:  the loss is {:.1}", step.loss()?);
    let step = step.backward()?;
    println!("after backward: the gradient is {:.1}", step.gradient("w")?[0]);
    step.update()?;
    println!("after update:   w is {:.1}", session.weights().get("w")?[0]);

    drop(session.forward(&feed)?.backward()?);
    println!("after a drop:   w is {:.1}", session.weights().get("w")?[0]);
    let gradient = session.forward(&feed)?.backward()?.gradient("w")?[0];
    println!("the next step:  the gradient is {gradient:.1}\n");
    claim(gradient == 4.0, "a dropped step leaves nothing behind");
    Ok(())
}

/// Fits a line to 64 points for four epochs. Returns the slope and the intercept at the start and after each step.
fn descend(batch_size: usize) -> Result<Vec<[f32; 2]>> {
    let xs = Vec::from_iter((0..64).map(|index| index as f32 / 32.0 - 1.0));
    let ys = Vec::from_iter(xs.iter().map(|x| 3.0 * x + 2.0 + (90.0 * x).sin()));

    let g = GraphBuilder::new();
    let (x_key, x) = g.input("x", (Batch.up_to(64),));
    let (y_key, y) = g.input("y", (Batch.up_to(64),));
    let (slope, intercept) = (g.weight("slope", (), Init::zeros()), g.weight("intercept", (), Init::zeros()));
    let loss = (slope.broadcast_like(x) * x + intercept.broadcast_like(x)).mse_loss(y).output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;

    let loader = Loader::new(xs.zip(ys)?, batch_size).shuffle(0);
    let mut path = vec![[0.0, 0.0]];
    for epoch in 0..4 {
        for batch in loader.epoch(epoch) {
            let (xs, ys) = batch?;
            session.forward(&Feed::new().with(x_key, &xs).with(y_key, &ys))?.backward()?.update()?;
            path.push([session.weights().get("slope")?[0], session.weights().get("intercept")?[0]]);
        }
    }
    Ok(path)
}

pub fn run() -> Result<String> {
    phases()?;
    let mut chart = Chart::new("Four epochs of descent", "slope", "intercept");
    for batch_size in [64, 4] {
        let path = descend(batch_size)?;
        let (steps, [slope, intercept]) = (path.len() - 1, path[path.len() - 1]);
        println!("batches of {batch_size:2}: {steps:2} steps lead to y = {slope:.2} x + {intercept:.2}");
        claim(((slope - 3.0).abs() < 0.3) == (batch_size == 4), "only the small batches arrive");
        chart.line(&format!("batches of {batch_size}"), path);
    }
    chart.dots("the true line", vec![[3.0, 2.0]]);
    Ok(plot::picture([chart.draw()]))
}
