//! Measures the machine that a job runs on.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use super::timeline::Collective;
use super::{CostModel, Hardware, Link, Machine, OperatorCase};
use crate::device::Buffer;
use crate::error::ensure;
use crate::inspect::median;
use crate::ops::{Linear, Relu};
use crate::ranks::{Exchange, Ranks, Tag};
use crate::{Device, Result};

/// The sum that measures a link's bandwidth has up to `LARGE` bytes. On a slow link it has only as many as take about
/// `ENOUGH`.
const LARGE: usize = 16 << 20;
const ENOUGH: Duration = Duration::from_millis(200);

/// The median time of a sum of so many `bytes`.
fn time_sum(ranks: &Ranks, buffer: &mut Buffer, bytes: usize, rounds: usize) -> Result<Duration> {
    let once = |_| {
        let started = Instant::now();
        buffer.exchange(0..bytes, ranks, Exchange::AllReduce).map(|()| started.elapsed())
    };
    (0..rounds).map(once).collect::<Result<_>>().map(median)
}

/// A buffer of zeros whose sum measures the link between `ranks`. A short trial chooses its size.
fn load_for(ranks: &Ranks, device: &Device) -> Result<Buffer> {
    const TRIAL: usize = 1 << 19;
    let zeros = |bytes| device.unlimited().upload(&vec![0; bytes], "measuring a link");
    let trial = time_sum(ranks, &mut zeros(TRIAL)?, TRIAL, 3)?;
    let fitting = (ENOUGH.div_duration_f64(trial) as usize).clamp(1, LARGE / TRIAL) * TRIAL;
    zeros(ranks.value_of(Tag::Measuring, 0, fitting)?)
}

/// Measures the link within the group `ranks`, while the other groups of the `world` measure theirs. All get the result
/// of the world's first rank.
fn link(world: &Ranks, ranks: &Ranks, device: &Device) -> Result<Link> {
    world.agree(Tag::Measuring, device.accelerator().map_or(Ok(()), |own| own.connect(ranks)))?;
    let mut load = load_for(ranks, device)?;
    let (bytes, small) = (load.len(), time_sum(ranks, &mut load, 64, 101)?.as_secs_f64());
    let (large, (messages, sent)) =
        (time_sum(ranks, &mut load, bytes, 5)?.as_secs_f64(), Collective::SUM.load(bytes, ranks.count()));
    let link = Link::new(Duration::from_secs_f64(small / messages), sent / (large - small).max(large / 2.0).max(1e-9));
    world.value_of(Tag::Measuring, 0, link)
}

/// Measures which share of a sum's time, from 0 to 1, is hidden if all threads of a CPU compute meanwhile.
fn overlap(ranks: &Ranks, device: &Device) -> Result<f64> {
    const SUMS: usize = 3;
    let (mut load, mut cells) = (load_for(ranks, device)?, vec![1u64; device.threads()]);
    let mut compute = |rounds: usize| {
        let started = Instant::now();
        let stir = |_, cell: &mut [u64]| cell[0] = (0..rounds).fold(cell[0], |own, _| black_box(own).rotate_left(1));
        device.host().parallel_chunks(&mut cells, 1, stir);
        started.elapsed()
    };
    let bytes = load.len();
    let sending = time_sum(ranks, &mut load, bytes, SUMS)? * SUMS as u32;
    let rounds = (sending.div_duration_f64(compute(1 << 18)) * f64::from(1 << 19)) as usize;
    let computing = compute(rounds);
    ranks.barrier()?;
    let started = Instant::now();
    thread::scope(|scope| {
        let sender = scope.spawn(|| time_sum(ranks, &mut load, bytes, SUMS));
        compute(rounds);
        sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    let hidden = (computing + sending).saturating_sub(started.elapsed()).div_duration_f64(sending);
    ranks.value_of(Tag::Measuring, 0, if hidden.is_finite() { hidden.min(1.0) } else { 0.0 })
}

impl CostModel {
    /// Measures the link between `ranks`, by sums of one cache line and of up to 16 MiB. All of them must call this, and all get
    /// the same link.
    pub fn link_between(&mut self, ranks: &Ranks) -> Result<Link> {
        ensure!(ranks.count() > 1, Setting, "one rank has no link to measure: start the program with `mpirun -n 2`");
        self.measured += 1;
        link(ranks, ranks, &Device::interpreter())
    }

    /// Measures the machine on which `ranks` run, each with its own `device`. All of them must call this, and all get the same
    /// machine. Its devices have the memory that the poorest rank has available now.
    pub fn machine(&mut self, ranks: &Ranks, device: &Device) -> Result<Machine> {
        let all_of = |own: usize| {
            let mut all = vec![0; ranks.count()];
            ranks.gather(
                Tag::Measuring,
                0,
                &(own as u64).to_ne_bytes(),
                bytemuck::cast_slice_mut(&mut all),
                ranks.count(),
            )?;
            Result::<_>::Ok(Vec::from_iter(all.into_iter().map(|own: u64| own as usize)))
        };
        let locals = all_of(ranks.local_rank())?;
        let crowd = locals.iter().max().map_or(1, |last| last + 1);
        // Ranks that are not numbered node by node count as if each had a node of its own.
        let is_regular =
            ranks.count().is_multiple_of(crowd) && (0..).zip(&locals).all(|(rank, &own)| own == rank % crowd);
        let devices_per_node = if is_regular { crowd } else { 1 };
        let shares_memory = device.accelerator().is_none() && !device.is_rationed();
        let memories = all_of(device.memory().available / if shares_memory { crowd } else { 1 })?;
        let hardware = ranks.agree(Tag::Measuring, self.hardware(device, memories.into_iter().min().unwrap_or(0)))?;

        let (mesh, nodes) = (ranks.mesh(devices_per_node, 1)?, ranks.count() / devices_per_node);
        let within = (devices_per_node > 1).then(|| link(ranks, &mesh.tensor, device)).transpose()?;
        let shared = (nodes > 1).then(|| link(ranks, &mesh.data, device)).transpose()?;
        let between = shared.map(|own| Link { bandwidth: own.bandwidth * devices_per_node as f64, ..own });
        let only = within.or(between).unwrap_or(Link::new(Duration::ZERO, hardware.bandwidth));
        let is_on_cores = device.accelerator().is_none() && ranks.count() > 1;
        let overlap = if is_on_cores { overlap(ranks, device)? } else { 1.0 };
        let machine = Machine::new(nodes, devices_per_node, hardware, within.unwrap_or(only), between.unwrap_or(only));
        ranks.value_of(Tag::Measuring, 0, Machine { overlap, ..machine })
    }

    fn hardware(&mut self, device: &Device, memory: usize) -> Result<Hardware> {
        let side = if device.accelerator().is_some() { 2048 } else { 256 };
        let mut forward = |case| self.operator(&case, device).map(|cost| cost.forward);
        let product = forward(OperatorCase::new(Linear).bind("x", [side, side]).bind("weight", [side, side]))?;
        let (stream, least) = (
            forward(OperatorCase::new(Relu).bind("x", [16 * side, side]))?,
            forward(OperatorCase::new(Relu).bind("x", [1]))?,
        );
        let rate = |amount: f64, time: Duration| amount.max(1.0) / time.as_secs_f64().max(1e-9);
        let (flops, bandwidth) = (rate(product.flops as f64, product.time), rate(stream.bytes as f64, stream.time));
        Ok(Hardware { launch: least.time, ..Hardware::new(device.model(), memory, flops, bandwidth) })
    }
}
