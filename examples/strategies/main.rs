//! Races the strategy that `Parallel::auto()` finds against strategies that were written by hand, on two ranks.

mod models;

use std::time::Instant;

use clap::Parser;
use models::{Model, Name};
use slotgrad::cost::CostModel;
use slotgrad::distributed::Ranks;
use slotgrad::prelude::*;

/// Prints the predicted and the measured time of a step for each. Start it with `mpirun -n 2`, or by itself for two threads.
#[derive(Parser)]
struct Options {
    model: Name,
    /// The strategies take turns so often, and each counts with its best turn
    #[arg(long, value_name = "N", default_value_t = 3)]
    rounds: usize,
    /// The steps of a turn, of which the median counts
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    steps: u16,
}

fn main() -> Result<()> {
    let (options, world) = (Options::parse(), Ranks::world()?);
    if world.count() == 1 {
        Ranks::on_threads(2, |ranks| race(&options, &ranks)).map(drop)
    } else {
        race(&options, &world)
    }
}

fn race(options: &Options, world: &Ranks) -> Result<()> {
    let (model, device) = (Model::new(options.model)?, Device::builder().threads(world.cores()).build()?);
    let (settings, started) = (model.settings.clone().device(device.clone()), Instant::now());
    let mut sessions = vec![("auto", settings.clone().parallel(Parallel::auto()).build()?)];
    let searching = started.elapsed();
    for (name, strategy) in models::by_hand(options.model) {
        sessions.push((name, settings.clone().strategy(strategy).build()?));
    }

    // A machine's speed drifts, so predicting and measuring alternate.
    let (machine, mut best) = (CostModel::new().machine(world, &device)?, vec![[f64::INFINITY; 2]; sessions.len()]);
    for _ in 0..options.rounds {
        let mut costs = CostModel::new();
        for ((_, session), [predicted, measured]) in sessions.iter_mut().zip(&mut best) {
            let strategy = session.strategy().expect("each has one").clone();
            *predicted = predicted
                .min(costs.price(&settings.clone().strategy(strategy), &machine)?.prediction.step.as_secs_f64());
            let data = model.data(session.ranks().rank(), session.ranks().count());
            let (feed, mut times) = (model.feed(&data)?, Vec::new());
            // The first step warms the caches.
            for _ in 0..=options.steps {
                let started = world.barrier().map(|()| Instant::now())?;
                session.forward(&feed)?.backward()?.update()?.loss()?;
                times.push(world.barrier().map(|()| started.elapsed())?);
            }
            times[1..].sort_unstable();
            *measured = measured.min(times[1 + usize::from(options.steps) / 2].as_secs_f64());
        }
    }
    if world.rank() == 0 {
        let link = if machine.nodes > 1 { machine.between } else { machine.within };
        println!(
            "The link has {:.1?} and {:.2} Gbit/s, with an overlap of {:.2}.",
            link.latency,
            link.bandwidth * 8e-9,
            machine.overlap
        );
        println!("In {searching:.1?}, the search found:\n{}\n", sessions[0].1.strategy().expect("it has one"));
        println!("| Strategy | Predicted, ms | Measured, ms | Error |\n|---|---|---|---|");
        for ((name, _), [predicted, measured]) in sessions.iter().zip(best) {
            println!(
                "| {name} | {:.1} | {:.1} | {:+.0}% |",
                1e3 * predicted,
                1e3 * measured,
                100.0 * (predicted / measured - 1.0)
            );
        }
    }
    Ok(())
}
