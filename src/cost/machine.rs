//! A description of a cluster, and what it costs to move bytes between its devices.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Link, Rates};
use crate::Result;
use crate::error::ensure;
use crate::graph::json::read_versioned;

const FORMAT: &str = "slotgrad-machine";
const VERSION: u32 = 1;
const MOST_DEVICES: usize = 1 << 20;

/// Nodes with equal devices, one rank on each. The devices are numbered node by node, as launchers number ranks.
///
/// [`CostModel::machine`](super::CostModel::machine) measures the one that a job runs on. Any other can be described here or in a
/// file, to search for a strategy on a laptop.
///
/// ```
/// use std::time::Duration;
/// use slotgrad::cost::{Hardware, Link, Machine};
///
/// let (nvlink, infiniband) = (Link::new(Duration::from_micros(5), 450e9), Link::new(Duration::from_micros(10), 50e9));
/// let cluster = Machine::new(8, 8, Hardware::h100(), nvlink, infiniband);
/// assert_eq!(Machine::from_json(&cluster.to_json())?.devices(), 64);
/// # slotgrad::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Machine {
    /// How many nodes it has.
    pub nodes: usize,
    /// How many devices each has.
    pub devices_per_node: usize,
    /// What each device is.
    pub device: Hardware,
    /// The link from a device to the others of its node. Each device has its own.
    pub within: Link,
    /// The link from a node to the other nodes. Its devices share it.
    pub between: Link,
    /// How much of the sending of gradients can go on beside backward, from 0 to 1. It is low where both need the same cores.
    pub overlap: f64,
}

/// The memory and the speed of one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Hardware {
    /// What it is. If that is the session's own device, tasks are measured there, and the rates below only guide the search.
    pub name: String,
    /// The bytes that a session may take.
    pub memory: usize,
    /// Its operations a second, in a large product.
    pub flops: f64,
    /// The bytes a second that it reads and writes.
    pub bandwidth: f64,
    /// The time of the smallest task.
    pub launch: Duration,
}

impl Hardware {
    /// A device with so much `memory` and these rates, whose smallest task takes 5 microseconds.
    pub fn new(name: impl Into<String>, memory: usize, flops: f64, bandwidth: f64) -> Self {
        Self { name: name.into(), memory, flops, bandwidth, launch: Duration::from_micros(5) }
    }

    /// An H100 with 80 GB in `bf16`, at its [published rates](Rates::H100). No real step reaches those.
    pub fn h100() -> Self {
        Self::new(
            Rates::H100.name,
            80_000_000_000u64.try_into().unwrap_or(usize::MAX),
            Rates::H100.narrow,
            Rates::H100.bandwidth,
        )
    }

    /// The seconds of a task, which is bound by its arithmetic or by its memory.
    pub(super) fn seconds(&self, flops: u64, bytes: usize) -> f64 {
        self.launch.as_secs_f64() + (flops as f64 / self.flops).max(bytes as f64 / self.bandwidth)
    }
}

/// Where an operator runs: a grid of a machine's devices, with a stride along each axis.
///
/// Its first axis goes over the groups that share a batch, and its second over the ranks that split a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceView {
    /// The number of its first device.
    pub first: usize,
    /// How many devices lie along each axis.
    pub sizes: [usize; 2],
    /// How far apart their numbers are.
    pub strides: [usize; 2],
}

impl DeviceView {
    /// The devices `first + i × strides[0] + j × strides[1]`, for each `i` and `j` below `sizes`.
    pub fn new(first: usize, sizes: [usize; 2], strides: [usize; 2]) -> Self {
        Self { first, sizes, strides }
    }

    /// The numbers of its devices, row by row.
    pub fn devices(self) -> impl Iterator<Item = usize> {
        (0..self.sizes[0]).flat_map(move |row| (0..self.sizes[1]).map(move |column| self.at([row, column])))
    }

    fn at(self, place: [usize; 2]) -> usize {
        let offset = |axis: usize| place[axis].saturating_mul(self.strides[axis]);
        self.first.saturating_add(offset(0)).saturating_add(offset(1))
    }
}

impl fmt::Display for DeviceView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, sizes: [rows, columns], strides: [down, across] } = self;
        f.pad(&format!("{first} + {rows}x{down} + {columns}x{across}"))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Saved<M> {
    format: String,
    version: u32,
    machine: M,
}

impl Machine {
    /// A machine whose communication does not hold up its devices.
    pub fn new(nodes: usize, devices_per_node: usize, device: Hardware, within: Link, between: Link) -> Self {
        Self { nodes, devices_per_node, device, within, between, overlap: 1.0 }
    }

    /// How many devices it has.
    pub fn devices(&self) -> usize {
        self.nodes.saturating_mul(self.devices_per_node)
    }

    /// The description as text, to be saved.
    pub fn to_json(&self) -> String {
        let saved = Saved { format: FORMAT.to_owned(), version: VERSION, machine: self };
        serde_json::to_string_pretty(&saved).expect("numbers and text can be JSON")
    }

    /// The machine that [`to_json`](Self::to_json) gave, or that was written in the same form.
    pub fn from_json(text: &str) -> Result<Self> {
        let Saved::<Self> { machine, .. } = read_versioned(text, (FORMAT, VERSION), "machine")?;
        machine.check().map(|()| machine)
    }

    /// The time in which each device of `from` sends so many `bytes` to the one at the same place of `to`, all at once.
    pub fn transfer(&self, bytes: usize, from: DeviceView, to: DeviceView) -> Result<Duration> {
        self.check()?;
        let is_inside = |view: DeviceView| {
            view.sizes[0].saturating_mul(view.sizes[1]) <= self.devices()
                && view.devices().all(|own| own < self.devices())
        };
        ensure!(
            from.sizes == to.sizes && is_inside(from) && is_inside(to),
            Setting,
            "the views {from} and {to} must have the same sizes, and lie among the machine's {} devices",
            self.devices()
        );
        Ok(if from == to { Duration::ZERO } else { self.link(from.devices().zip(to.devices())).time(bytes) })
    }

    pub(super) fn check(&self) -> Result<()> {
        let devices = self.devices();
        ensure!((1..=MOST_DEVICES).contains(&devices), Setting, "a machine has 1 to 2^20 devices, and not {devices}");
        let rates = [
            ("the device's flops", self.device.flops),
            ("the device's bandwidth", self.device.bandwidth),
            ("the link's bandwidth within a node", self.within.bandwidth),
            ("the link's bandwidth between nodes", self.between.bandwidth),
        ];
        for (what, rate) in rates {
            ensure!(rate > 0.0, Setting, "{what} is {rate}, but must be positive");
        }
        ensure!(
            (0.0..=1.0).contains(&self.overlap),
            Setting,
            "the overlap is {}, but must be from 0 to 1",
            self.overlap
        );
        Ok(())
    }

    /// The link that the slowest of these `messages` gets if all are sent at once. Each is a pair of a sending and a
    /// receiving device, and those that leave the same node share its bandwidth.
    pub(super) fn link(&self, messages: impl Iterator<Item = (usize, usize)>) -> Link {
        let (mut leaving, node) =
            (foldhash::HashMap::<usize, usize>::default(), |device| device / self.devices_per_node);
        messages
            .filter(|&(from, to)| node(from) != node(to))
            .for_each(|(from, _)| *leaving.entry(node(from)).or_default() += 1);
        match leaving.into_values().max() {
            Some(sharing) => Link { bandwidth: self.between.bandwidth / sharing as f64, ..self.between },
            None => self.within,
        }
    }

    /// The link of a collective along one axis of a view. Each group is a ring, and all of them send at once.
    pub(super) fn ring(&self, view: DeviceView, axis: usize) -> Link {
        let places = (0..view.sizes[0]).flat_map(|row| (0..view.sizes[1]).map(move |column| [row, column]));
        self.link(places.map(|place| {
            let mut next = place;
            next[axis] = (next[axis] + 1) % view.sizes[axis];
            (view.at(place), view.at(next))
        }))
    }
}
