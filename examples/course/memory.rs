//! Lesson 16: where the memory of a step goes, and how to need less.

use slotgrad::prelude::*;

use crate::claim;

axes!(Batch, Feature);

const MIB: usize = 1 << 20;

pub fn run() -> Result<String> {
    let g = GraphBuilder::new();
    let (_, mut x) = g.input("x", (Batch.up_to(4096), Feature.of(256)));
    for depth in 0..16 {
        x = x
            .scope(if depth < 12 { "body" } else { "head" }, |x| x.linear(format!("h{depth}"), Feature.of(256)).tanh());
    }
    let loss = x.mean_all().output();
    let graph = g.build()?;

    // The interpreter has no buffers of its own, so the figures are the same on every machine.
    let device = Device::interpreter();
    let training = Session::builder(graph.clone()).loss(loss).optimizer(Adam::new(1e-3)).device(device.clone());
    let plain = training.clone().memory_report()?;
    let parts = [("weights", plain.weights), ("gradients", plain.gradients), ("optimizer", plain.optimizer_state)];
    for (name, bytes) in parts.into_iter().chain([("activations", plain.activations)]) {
        println!("{name:11} {:2} MiB", bytes / MIB);
    }

    let budget = training.clone().memory_budget(44 * MIB).memory_report()?;
    let frozen = training.freeze("body").memory_report()?;
    let inference = Session::inference(graph).device(device).memory_report()?;
    for (name, report) in
        [("training", &plain), ("a budget", &budget), ("a frozen body", &frozen), ("inference", &inference)]
    {
        println!("the arena for {name:13} {:2} MiB", report.arena / MIB);
    }
    claim(budget.transient <= 44 * MIB, "the plan keeps to its budget");
    Ok(plain.to_svg())
}
