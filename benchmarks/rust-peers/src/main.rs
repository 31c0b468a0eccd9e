//! `rust-peers burn|candle WORKLOAD f32 THREADS` prints the JSON line of `benchmarks/timing.py`. Burn also takes `--device wgpu`.
//! `rust-peers gemm THREADS ROWS,INPUTS,OUTPUTS...` prints the GFLOP/s of a linear layer's three products, as JSON.

mod burn_steps;
mod candle_steps;
mod products;

use std::time::{Duration, Instant};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Trains on the batch of this number, and returns the loss.
type Step = Box<dyn FnMut(usize) -> Result<f32>>;

const BATCHES: usize = 8;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let seconds = std::env::var("BENCH_SECONDS").map_or(Ok(3.0), |seconds| seconds.parse())?;
    let duration = Duration::try_from_secs_f64(seconds)?;
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["burn", workload, "f32", threads, ref flags @ ..] => {
            set_threads(threads)?;
            report("burn", workload, burn_steps::step(workload, flags)?, duration)
        }
        ["candle", workload, "f32", threads] => {
            set_threads(threads)?;
            report("candle", workload, candle_steps::step(workload)?, duration)
        }
        ["gemm", threads, ref sizes @ ..] => products::report(set_threads(threads)?, sizes, duration),
        _ => Err("usage: rust-peers burn|candle WORKLOAD f32 THREADS, or gemm THREADS ROWS,INPUTS,OUTPUTS...".into()),
    }
}

fn set_threads(threads: &str) -> Result<usize> {
    // SAFETY: no other thread has started yet.
    unsafe { std::env::set_var("RAYON_NUM_THREADS", threads) };
    Ok(threads.parse()?)
}

fn report(peer: &str, workload: &str, mut step: Step, duration: Duration) -> Result<()> {
    let first_loss = step(0)?;
    let (mut times, mut last_loss, start) = (Vec::new(), first_loss, Instant::now());
    while times.len() < 3 || start.elapsed() < duration {
        let before = Instant::now();
        last_loss = step((1 + times.len()) % BATCHES)?;
        times.push(before.elapsed());
    }
    times.sort_unstable();
    let (steps, median) = (times.len(), 1e3 * times[times.len() / 2].as_secs_f64());
    print!(r#"{{"peer": "{peer}", "workload": "{workload}", "ms_per_step": {median:.4}, "steps": {steps}, "#);
    println!(r#""first_loss": {first_loss:.4}, "last_loss": {last_loss:.4}}}"#);
    Ok(())
}
