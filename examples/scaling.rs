//! Predicts a training step on many ranks, before any of them is paid for.

#[allow(dead_code)]
#[path = "bench/workloads.rs"]
mod workloads;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, Parser, Subcommand};
use slotgrad::cost::{CostModel, Hardware, Link, Machine};
use slotgrad::distributed::Ranks;
use slotgrad::models::axes::{Batch, Seq, Vocab};
use slotgrad::models::{self, Llama};
use slotgrad::prelude::*;
use slotgrad::{Error, ErrorKind, Precision};
use workloads::{Name, Workload};

/// Prints a table of predictions, with the workload's batch on each rank. Under `mpirun` it measures the link.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Options {
    #[arg(required = true)]
    workload: Option<Name>,
    /// The numbers of ranks
    #[arg(long, value_name = "N", num_args = 1.., default_values_t = [1, 2, 8, 32, 128, 512, 1024])]
    ranks: Vec<usize>,
    /// The threads of each rank
    #[arg(long, value_name = "N", default_value_t = 1)]
    threads: usize,
    /// The latency of a link to assume, in microseconds
    #[arg(long, value_name = "N", requires = "gigabits")]
    microseconds: Option<u64>,
    /// Its gigabits a second
    #[arg(long, value_name = "N", requires = "microseconds")]
    gigabits: Option<f64>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Searches for a strategy that trains a decoder of 7 billion weights on a cluster, and allocates no weight
    Search(Search),
}

#[derive(Args)]
struct Search {
    /// The cluster, as JSON [default: 8 nodes of 8 H100s, with 450 GB/s within a node and 50 GB/s between nodes]
    #[arg(long, value_name = "FILE")]
    machine: Option<PathBuf>,
    /// The decoder's layers
    #[arg(long, value_name = "N", default_value_t = 32)]
    layers: usize,
    /// The texts of 4,096 tokens in a step
    #[arg(long, value_name = "N", default_value_t = 256)]
    batch: usize,
    /// Saves the strategy as JSON
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Draws the strategy as SVG
    #[arg(long, value_name = "FILE")]
    draw: Option<PathBuf>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    match (&options.command, options.workload) {
        (Some(Command::Search(options)), _) => search(options),
        (None, workload) => table(workload.expect("it is required"), &options),
    }
}

fn table(workload: Name, options: &Options) -> Result<()> {
    let (world, mut costs) = (Ranks::world()?, CostModel::new());
    let link = match options.microseconds.zip(options.gigabits) {
        Some((latency, gigabits)) => Link::new(Duration::from_micros(latency), gigabits * 1e9 / 8.0),
        None => costs.link_between(&world)?,
    };
    if world.rank() > 0 {
        return Ok(());
    }
    let device = Device::builder().threads(options.threads).build()?;
    let settings = Workload::new(workload)?.settings().device(device);
    let alone = costs.predict(&settings, 1, link)?.step.as_secs_f64();
    println!("Predicted for a link of {:.1?} and {:.1} Gbit/s:\n", link.latency, link.bandwidth * 8.0 / 1e9);
    println!("| Ranks | Step, ms | Efficiency | MiB | Sharded: step, ms | Efficiency | MiB |\n|{}", "---|".repeat(7));
    for &ranks in &options.ranks {
        print!("| {ranks} |");
        for parallel in [Parallel::data(), Parallel::data().shard_optimizer()] {
            let prediction = costs.predict(&settings.clone().parallel(parallel), ranks, link)?;
            let (step, mib) = (prediction.step.as_secs_f64(), prediction.memory as f64 / f64::from(1 << 20));
            print!(" {:.1} | {:.2} | {mib:.0} |", 1e3 * step, alone / step);
        }
        println!();
    }
    Ok(())
}

fn search(options: &Search) -> Result<()> {
    let failed = |path: &Path, cause: std::io::Error| Error::new(ErrorKind::Io, format!("{}: {cause}", path.display()));
    let link = |microseconds, bandwidth| Link::new(Duration::from_micros(microseconds), bandwidth);
    let machine = match &options.machine {
        Some(path) => Machine::from_json(&std::fs::read_to_string(path).map_err(|cause| failed(path, cause))?)?,
        None => Machine::new(8, 8, Hardware::h100(), link(5, 450e9), link(10, 50e9)),
    };

    // The sizes of Llama 2 7B.
    let (g, mut config) = (GraphBuilder::new(), Llama::smol());
    (config.vocabulary, config.layers, config.width, config.hidden) = (32_000, options.layers, 4096, 11_008);
    (config.heads, config.key_value_heads, config.depth, config.is_tied) = (32, 32, 128, false);
    let [tokens, labels] =
        ["tokens", "labels"].map(|name| g.index_input(name, (Batch.up_to(options.batch), Seq.of(4096))).1);
    let (loss, graph) = (models::llama(tokens, &config).cross_entropy(Vocab, labels).output(), g.build()?);
    let device = Device::cpu()?;
    let settings = Session::builder(graph.clone()).loss(loss).optimizer(AdamW::new(3e-4)).precision(Precision::Bf16);
    let (settings, mut costs, started) = (settings.device(device.clone()), CostModel::new(), Instant::now());

    let found = costs.search(&settings, &machine)?;
    let (billions, devices) = (graph.parameter_count() as f64 / 1e9, machine.devices());
    println!("{billions:.2} billion weights on {devices} x {}", machine.device.name.escape_debug());
    println!(
        "The search took {:.1?}, and allocated {} bytes of tensors:\n\n{found}\n",
        started.elapsed(),
        device.peak_memory()
    );
    println!("These are predictions from the machine's rates, and not measurements.\n");
    println!("| Strategy | Step, ms | GB on a device | Fits |\n|---|---|---|---|");
    let data = slotgrad::distributed::Strategy::new().data(devices);
    for (name, strategy) in [("data parallel", data.clone()), ("sharded", data.shard("*")), ("found", found.clone())] {
        let price = costs.price(&settings.clone().strategy(strategy), &machine)?;
        let (ms, bytes) =
            (1e3 * price.prediction.step.as_secs_f64(), price.device_memory.into_iter().max().unwrap_or(0));
        println!(
            "| {name} | {ms:.0} | {:.1} | {} |",
            bytes as f64 / 1e9,
            if bytes <= machine.device.memory { "yes" } else { "no" }
        );
    }
    for (path, text) in [(&options.save, found.to_json()), (&options.draw, found.to_svg(&graph)?)] {
        path.iter().try_for_each(|path| std::fs::write(path, &text).map_err(|cause| failed(path, cause)))?;
    }
    Ok(())
}
