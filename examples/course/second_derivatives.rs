//! Lesson 15: differentiates a gradient, and so teaches a network the motion of a spring from its equation alone.

use slotgrad::prelude::*;

use crate::claim;
use crate::plot::{self, Chart};

axes!(Batch, Value, Hidden);

fn derivatives_of_a_cube() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.constant((), &[2f32]);
    let y = x * x * x;
    let first = y.gradient(x)?;
    let second = first.gradient(x)?;
    let (first, second) = (first.output(), second.output());
    let mut session = Session::inference(g.build()?).build()?;
    let results = session.evaluate(&Feed::new(), (first, second))?;
    let (first, second) = (results.scalar(first)?, results.scalar(second)?);
    println!("at x = 2, the derivatives of x³ are {first:.1} and {second:.1}");
    claim((first, second) == (12.0, 12.0), "both derivatives are 12");
    Ok(())
}

/// The position at each time. Whatever the weights are, it starts at 1 with the speed 0.
fn position(t: Tensor<(Batch, Value)>) -> Tensor<(Batch, Value)> {
    let free = (t - 3.0).linear("hidden", Hidden.of(16)).tanh().linear("out", Value.of(1));
    1.0 + t.tanh().square() * free
}

pub fn run() -> Result<String> {
    derivatives_of_a_cube()?;

    let g = GraphBuilder::new();
    let (times_key, t) = g.input("times", (Batch.up_to(61), Value.of(1)));
    let u = position(t);
    let speed = u.sum_all().gradient(t)?;
    let acceleration = speed.sum_all().gradient(t)?;
    let loss = (acceleration + u).square().mean_all().output();
    let u = u.output();

    let settings = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.05));
    let mut session = settings.schedule(Schedule::cosine(1000, 0.0)).build()?;
    let times = Vec::from_iter((0..=60).map(|index| index as f32 / 10.0));
    let feed = Feed::new().with(times_key, &times);
    let before = session.predict(&feed, u)?.to_vec();
    for step in 1..=1000 {
        let loss = session.forward(&feed)?.backward()?.update()?.loss()?;
        if step == 1 || step % 250 == 0 {
            println!("step {step:4}: loss {loss:.5}");
        }
    }

    let after = session.predict(&feed, u)?;
    let error = times.iter().zip(after.iter()).map(|(t, u)| (u - t.cos()).abs()).fold(0.0, f32::max);
    println!("the largest difference from cos t is {error:.3}");
    claim(error < 0.05, "the network finds the cosine");
    let mut chart = Chart::new("A spring, learned from its equation", "time", "position");
    chart.dots("cos t", times.iter().step_by(3).map(|&t| [t, t.cos()]).collect());
    chart.line("after training", plot::paired(&times, &after));
    chart.line("before training", plot::paired(&times, &before));
    Ok(plot::picture([chart.draw()]))
}
