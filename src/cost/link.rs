//! What it costs to move bytes from one device to another.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use slotgrad_kernels::copy::{Element, Transfer};

use super::CostModel;
use crate::inspect::median;
use crate::task::Store;
use crate::task::span::{Span, SpanMut};
use crate::{Device, Result};

/// The way from one device's memory to another's, or from one rank to another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Link {
    /// The time of the smallest transfer.
    pub latency: Duration,
    /// The bytes a second of a large one.
    pub bandwidth: f64,
}

impl Link {
    /// A link with this latency, and so many bytes a second, as a machine's data sheet gives them.
    pub fn new(latency: Duration, bandwidth: f64) -> Self {
        Self { latency, bandwidth }
    }

    /// The estimated time to transfer `bytes`.
    pub fn time(&self, bytes: usize) -> Duration {
        self.latency.saturating_add(Duration::try_from_secs_f64(bytes as f64 / self.bandwidth).unwrap_or(Duration::MAX))
    }
}

impl CostModel {
    /// Measures the link, by transfers of one cache line and of 32 MiB.
    pub fn link(&mut self, from: &Device, to: &Device) -> Result<Link> {
        const LARGE: usize = 32 << 20;
        let links = &mut self.devices.entry(to.model()).or_default().links;
        if let Some(known) = links.get(&from.model()) {
            return Ok(*known);
        }
        let (from_beside, to_beside) = (from.unlimited(), to.unlimited());
        let time = |bytes: usize, rounds: usize| -> Result<Duration> {
            let source = from_beside.upload(&vec![1; bytes], "measuring a link")?;
            let mut target = to_beside.allocate(bytes, "measuring a link")?;
            let transfer = Transfer::new(&[bytes / size_of::<f32>()], (Element::F32, &[1]), (Element::F32, &[1]));
            let mut once = || {
                let started = Instant::now();
                match (Span::from(&source).host(), SpanMut::from(&mut target).host()) {
                    (Some(source), Some(target)) => transfer.run(&to.host().engine, source, target, Store::Overwrite),
                    // Reading a byte waits for the copy.
                    _ => target.copy_from(&source).and_then(|()| target.read(0..1).map(drop))?,
                }
                Ok(started.elapsed())
            };
            (0..rounds).map(|_| once()).collect::<Result<_>>().map(median)
        };
        let link = Link { latency: time(64, 101)?, bandwidth: LARGE as f64 / time(LARGE, 5)?.as_secs_f64().max(1e-9) };
        links.insert(from.model(), link);
        self.measured += 1;
        Ok(link)
    }
}
