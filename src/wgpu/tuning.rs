//! Measures an adapter: which tile suits its products, and how fast it is.

use std::fs;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use slotgrad_kernels::copy::Element::F32;

use super::Wgpu;
use super::bound::Bound;
use super::heap::Memory;
use super::products::{Epilogue, Product, Sharing, Side, Tile};
use crate::device::accelerator::RemoteMemory;
use crate::gpu::{Driver, Pass, Start};
use crate::{Precision, Result};

/// Only the last needs an optional feature.
const TILES: [Tile; 5] = [
    Tile { rows: 4, columns: 4, sharing: Sharing::Memory },
    Tile { rows: 8, columns: 8, sharing: Sharing::Memory },
    Tile { rows: 4, columns: 4, sharing: Sharing::None },
    Tile { rows: 8, columns: 8, sharing: Sharing::None },
    Tile { rows: 16, columns: 4, sharing: Sharing::Subgroup },
];
/// A measurement is repeated until it takes this long.
const LONG_ENOUGH: Duration = Duration::from_millis(10);

impl Wgpu {
    /// The tiles that the adapter can run.
    fn tiles(&self) -> &'static [Tile] {
        &TILES[..TILES.len() - usize::from(!self.context().has_subgroups)]
    }

    /// Chooses the tile of large products, unless it has been chosen in this process or is known from an earlier one. A file that
    /// cannot be read or written only costs the measurement. The variable `SLOTGRAD_TILE` makes the choice by its number.
    pub(super) fn tune(&self) -> Result<()> {
        let (context, tiles) = (self.context(), self.tiles());
        if context.tile.get().is_some() {
            return Ok(());
        }
        let key = foldhash::quality::FixedState::default().hash_one((
            &context.signature,
            format!("{tiles:?}"),
            include_str!("shaders/product.wgsl"),
        ));
        let file = slotgrad_kernels::cache_folder().map(|folder| folder.join(format!("{key:016x}.tile")));
        let saved = std::env::var("SLOTGRAD_TILE").ok().or_else(|| fs::read_to_string(file.as_ref()?).ok());
        let best = match saved.and_then(|text| text.trim().parse().ok()).filter(|&number| number < tiles.len()) {
            Some(number) => number,
            None => {
                let mut rates = Vec::new();
                let measure = |wgpu: &Self| {
                    tiles.iter().try_for_each(|&tile| wgpu.product_rate(tile).map(|rate| rates.push(rate)))
                };
                self.driver.for_session(Precision::F32).start(
                    Start::Alone,
                    &mut Default::default(),
                    &mut Pass::default(),
                    measure,
                )?;
                tracing::debug!("the tiles {tiles:?} do {rates:?} operations a second");
                let best = (0..tiles.len()).max_by(|&a, &b| rates[a].total_cmp(&rates[b])).unwrap_or(0);
                _ = file.map(|file| file.parent().map(fs::create_dir_all).map(|_| fs::write(&file, best.to_string())));
                best
            }
        };
        _ = context.tile.set(tiles[best]);
        Ok(())
    }

    /// Three tensors of zeros, and the side of a square that each has room for.
    fn squares(&self) -> Result<([Memory; 3], usize)> {
        let side =
            (if self.context().adapter.is_software { 256 } else { 1024 }).min((self.context().chunk_bytes / 4).isqrt());
        let new =
            || Memory::own(self.context(), F32.bytes_of(side * side)).and_then(|mut own| own.clear().map(|()| own));
        Ok(([new()?, new()?, new()?], side))
    }

    fn product_rate(&self, tile: Tile) -> Result<f64> {
        let (memory, side) = self.squares()?;
        let (operand, tensors) =
            (Side::plain(0, (side, side), (side, 1)), memory.each_ref().map(|own| Bound::new(own.remote(), F32)));
        let product = Product { count: 1, sides: [operand, operand.transposed()], result: [0, side] };
        Ok(self.rate(|| self.multiply_by(tile, product, tensors, Epilogue::NONE))? * (2 * side.pow(3)) as f64)
    }

    /// The operations a second of its best product, and the bytes a second that it reads and writes.
    pub(super) fn measure_ceilings(&self) -> Result<(f64, f64)> {
        let flops =
            self.tiles().iter().try_fold(0f64, |best, &tile| self.product_rate(tile).map(|rate| best.max(rate)))?;
        let bytes = self.context().chunk_bytes.min(32 << 20);
        let memory = [Memory::own(self.context(), bytes)?, Memory::own(self.context(), bytes)?];
        let [from, to] = memory.each_ref().map(|own| Bound::new(own.remote(), F32));
        Ok((flops, self.rate(|| self.copy(from, to))? * (2 * bytes) as f64))
    }

    /// How often the GPU does some work in a second.
    fn rate(&self, work: impl Fn() -> Result<()>) -> Result<f64> {
        // The first run also compiles.
        work().and_then(|()| self.context().finish())?;
        let mut rounds = 1;
        loop {
            let started = Instant::now();
            (0..rounds).try_for_each(|_| work()).and_then(|()| self.context().finish())?;
            if started.elapsed() >= LONG_ENOUGH || rounds >= 1 << 10 {
                return Ok(f64::from(rounds) / started.elapsed().as_secs_f64());
            }
            rounds *= 2;
        }
    }
}
