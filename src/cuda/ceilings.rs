//! Measures what a GPU can do.

use std::time::Duration;

use slotgrad_kernels::cuda::Event;

use super::launcher::{BLOCK, Grid, launch};
use super::{OnDevice, Raw, resources};
use crate::Result;

/// A measurement grows until it takes this long.
const LONG_ENOUGH: Duration = Duration::from_millis(10);
/// Several times the largest cache.
const COPIED: usize = 256 << 20;

/// The `f32` operations a second without tensor cores, and the bytes a second that are read and written.
pub(super) fn measure(cuda: &Raw) -> Result<(f64, f64)> {
    let (gpu, blocks) = (cuda.setting.gpu, 8 * cuda.processors());
    let results = resources::allocate(gpu, blocks * BLOCK * size_of::<f32>())?;
    let rounds = rate(
        cuda,
        |rounds| launch!(cuda, DEVICE.multiply_add, Grid::blocks(blocks); 0.5f32, rounds, results.address()),
    )?;
    let bytes = COPIED.min(gpu.free_memory().on_device()? / 64);
    let (mut from, to) = (resources::allocate(gpu, bytes)?, resources::allocate(gpu, bytes)?);
    from.clear().on_device()?;
    let copies = rate(cuda, |copies| (0..copies).try_for_each(|_| cuda.copy(from.address(), to.address(), bytes)))?;
    Ok((rounds * (2 * 16 * blocks * BLOCK) as f64, copies * (2 * bytes) as f64))
}

/// How many units of work the GPU does in a second.
fn rate(cuda: &Raw, work: impl Fn(u32) -> Result<()>) -> Result<f64> {
    let (gpu, mut units) = (cuda.setting.gpu, 1);
    let (start, end) = (Event::timed(gpu).on_device()?, Event::timed(gpu).on_device()?);
    // The first launch also loads the kernel.
    work(1)?;
    loop {
        gpu.stream.record(&start).on_device()?;
        work(units)?;
        let time = gpu.stream.record(&end).and_then(|()| end.wait()).and_then(|()| end.since(&start)).on_device()?;
        if time >= LONG_ENOUGH || units >= 1 << 24 {
            return Ok(f64::from(units) / time.as_secs_f64().max(1e-9));
        }
        units *= 2;
    }
}
