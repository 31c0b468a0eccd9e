//! Times a training step of one workload, as `benchmarks/torch_step.py` does, and prints one line of JSON.

mod counting;
#[path = "../common/device.rs"]
mod device;
mod workloads;

use std::time::{Duration, Instant, UNIX_EPOCH};

use clap::{Parser, ValueEnum};
use slotgrad::cost::{Forecast, Rates};
use slotgrad::distributed::Ranks;
use slotgrad::prelude::*;
use slotgrad::session::Iterations;
use slotgrad::{Error, ErrorKind};
use workloads::{Name, Sample, Workload};

/// Gives the loss.
type Step<'a> = Box<dyn FnMut(&Sample) -> Result<f32> + 'a>;

const MIB: f64 = (1 << 20) as f64;

/// Times a training step: forward, loss, backward and update. `BENCH_SECONDS` sets for how long; the default is 3.
/// Under `mpirun`, each rank takes a batch of the workload's size, and the first prints.
#[derive(Parser)]
struct Options {
    workload: Name,
    dtype: Precision,
    threads: usize,
    /// Where the step runs. Each step's batch starts in the host's memory, and its loss is read. On a GPU, that is done
    /// after the next step has been started
    #[arg(long, value_enum, default_value = "cpu")]
    device: device::Kind,
    /// Limits the transient memory of a step
    #[arg(long, value_name = "MIB")]
    memory_budget: Option<f64>,
    /// Writes the model anew in every step. The memory figures stay those of the static plan
    #[arg(long, conflicts_with = "memory_budget")]
    traced: bool,
    /// Also prints the memory report and a profile
    #[arg(long)]
    report: bool,
    /// Times nothing, and prints what a step starts on a GPU, with the time that an H100's published rates allow
    #[arg(long, conflicts_with_all = ["traced", "report"])]
    forecast: bool,
    /// Keeps the idle session alive at the end
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    linger: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
    F16,
}

fn main() -> Result<()> {
    let (options, started, duration) = (Options::parse(), Instant::now(), duration()?);
    let (workload, world) = (Workload::new(options.workload)?, Ranks::world()?);
    if options.traced && world.count() > 1 {
        return Err(Error::new(ErrorKind::Setting, "traced steps run on one rank: leave out `--traced`, or `mpirun`"));
    }
    let precision = match options.dtype {
        Precision::F32 => slotgrad::Precision::F32,
        Precision::Bf16 => slotgrad::Precision::Bf16,
        Precision::F16 => slotgrad::Precision::F16,
    };
    let settings = |device: &Device| {
        let settings = workload.settings().device(device.clone()).precision(precision).parallel(Parallel::data());
        match options.memory_budget {
            Some(mib) => settings.memory_budget((mib * MIB) as usize),
            None => settings,
        }
    };
    if options.forecast {
        print!("{}", Forecast::of(&settings(&options.device.device(Some(options.threads))?), Rates::H100)?);
        return Ok(());
    }
    let batches = workload.batches(8)?;
    let before = counting::bytes();
    let device = options.device.device(Some(options.threads))?;
    let (workload, predicts) = (&workload, options.workload == Name::Predict);
    let inference = || workload.inference_settings().device(device.clone()).precision(precision);
    let mut train: Step<'_> = if predicts {
        let mut session = inference().build()?;
        Box::new(move |sample| workload.predict(&mut session, sample))
    } else if options.traced {
        let mut session = workload.traced_settings().device(device.clone()).precision(precision).build()?;
        Box::new(move |sample| workload.traced_step(&mut session, sample)?.loss())
    } else {
        let (mut session, mut earlier) = (settings(&device).build()?, None);
        let reads_late = !matches!(options.device, device::Kind::Cpu);
        Box::new(move |sample| {
            let report = session.forward(&workload.feed(sample))?.backward()?.update()?;
            if reads_late { earlier.replace(report.clone()).unwrap_or(report) } else { report }.loss()
        })
    };
    let mut step = |index: usize| train(&batches[(index + world.rank()) % batches.len()]);

    let first_loss = step(0)?;
    let (first_step, first_step_at) = (started.elapsed(), UNIX_EPOCH.elapsed().unwrap_or_default());
    (1..4).try_for_each(|index| step(index).map(drop))?;
    let counted_bytes = counting::bytes() - before;
    let (mut times, mut allocations, mut last_loss, timed) = (Vec::new(), 0, first_loss, Instant::now());
    // All ranks take as many steps as the last to run out of time.
    let is_timed = || {
        let mut votes = [f64::from(timed.elapsed() < duration)];
        world.sum(&mut votes).map(|()| votes[0] > 0.0)
    };
    while times.len() < 5 || is_timed()? {
        let (calls, start) = (counting::calls(), Instant::now());
        last_loss = step(4 + times.len())?;
        let time = start.elapsed();
        allocations += counting::calls() - calls;
        times.push(time);
    }
    times.sort_unstable();
    if world.rank() > 0 {
        return Ok(());
    }

    let (peak_rss_mib, planning) = (peak_rss_mib(), Instant::now());
    let report = if predicts { inference().memory_report() } else { settings(&device).memory_report() }?;
    let plan_time = planning.elapsed();
    if options.report {
        print!("{report}");
        drop(train);
        let (feed, steps) = (workload.feed(&batches[0]), Iterations::new(3));
        let profile = match predicts {
            true => inference().build()?.profile(&feed, steps),
            false => settings(&device).build()?.profile(&feed, steps),
        };
        print!("{}", profile?);
    }
    let is_listed = !predicts && !matches!(options.device, device::Kind::Cpu);
    let launches = is_listed.then(|| Forecast::of(&settings(&device), Rates::H100)).transpose()?.map(|own| own.total());
    let rounded = |value: f64| (value * 1e4).round() / 1e4;
    let name = |value: Option<clap::builder::PossibleValue>| value.map(|value| value.get_name().to_owned());
    let line = serde_json::json!({
        "peer": "slotgrad",
        "version": env!("CARGO_PKG_VERSION"),
        "workload": name(options.workload.to_possible_value()),
        "dtype": name(options.dtype.to_possible_value()),
        "device": name(options.device.to_possible_value()),
        "threads": options.threads,
        "ranks": world.count(),
        "traced": options.traced,
        "ms_per_step": rounded(1e3 * times[times.len() / 2].as_secs_f64()),
        "fastest_ms": rounded(1e3 * times[0].as_secs_f64()),
        "steps": times.len(),
        "first_step_s": rounded(first_step.as_secs_f64()),
        "first_step_at": first_step_at.as_secs_f64(),
        "peak_rss_mib": peak_rss_mib,
        "first_loss": rounded(first_loss.into()),
        "last_loss": rounded(last_loss.into()),
        "parameters": workload.parameter_count(),
        "transient_mib": rounded(report.transient as f64 / MIB),
        "arena_mib": rounded(report.arena as f64 / MIB),
        "lower_bound_mib": rounded(report.lower_bound as f64 / MIB),
        "total_mib": rounded(report.total as f64 / MIB),
        "counted_mib": rounded(counted_bytes as f64 / MIB),
        "launches": launches.map(|own| own.count),
        "moved_mib": launches.map(|own| rounded(own.bytes as f64 / MIB)),
        "plan_ms": rounded(1e3 * plan_time.as_secs_f64()),
        "allocations_per_step": allocations.div_ceil(times.len()),
    });
    println!("{line}");
    std::thread::sleep(Duration::from_secs(options.linger));
    Ok(())
}

fn duration() -> Result<Duration> {
    let text = std::env::var("BENCH_SECONDS").unwrap_or_else(|_| "3".to_owned());
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| {
        Error::new(ErrorKind::Setting, format!("BENCH_SECONDS is `{text}`, but must be a number of seconds"))
    })
}

/// `None` where there is no `/proc`.
fn peak_rss_mib() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: usize =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kib / 1024)
}
