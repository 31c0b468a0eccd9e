//! Times the planning of a training step for deep graphs: `plan_time [OPERATORS]...`

use std::time::Instant;

use clap::Parser;
use slotgrad::prelude::*;

axes!(Batch, Feature, Hidden);

/// Times the planning of a training step, its update included.
#[derive(Parser)]
struct Options {
    /// The sizes of the graphs
    #[arg(default_values_t = [10_000, 100_000])]
    operators: Vec<usize>,
}

fn main() -> Result<()> {
    for operators in Options::parse().operators {
        let g = GraphBuilder::new();
        let (_, mut x) = g.input("x", (Batch.of(8), Feature.of(16)));
        for block in 0..operators.div_ceil(5) {
            x = x.scope(format!("block{block}"), |x| {
                let hidden = x.layer_norm("norm", Feature).linear("up", Hidden.of(8 + block % 7 * 8)).gelu();
                x + hidden.linear("down", Feature.of(16))
            });
        }
        let loss = x.mean_all().output();
        let (settings, started) = (Session::builder(g.build()?).loss(loss).optimizer(Adam::new(1e-3)), Instant::now());
        let report = settings.memory_report()?;
        let (seconds, share) = (started.elapsed().as_secs_f64(), report.arena as f64 / report.lower_bound as f64);
        println!("{operators} operators: {seconds:.2} s, and an arena of {share:.3} times its lower bound");
    }
    Ok(())
}
