//! What all kinds of GPU share: how a plan's tasks are staged, started and replayed, and how faults and figures come
//! back.
//!
//! To *stage* tasks is to upload what they read of the host's memory. A *fault* is an error that a kernel records on
//! the GPU, such as an index that is out of range, and that the host learns of later. A step's *figures* are the few
//! numbers of its report, such as the loss.
//!
//! A kind of GPU implements [`Driver`] for its memory and its queue, and [`Gpu`] for what its kernels see.

mod backend;
mod execute;
pub(crate) mod faults;
mod slots;

use std::cell::RefMut;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use backend::Backend;
use faults::{Describe, FaultSource, Inbox};
use foldhash::HashMap;
pub use slots::{Random, Slice, SliceMut, StepCount, Target};
pub(crate) use slots::{STREAM_BYTES, device_kind};

use crate::device::accelerator::{RemoteMemory, Scalar};
use crate::device::execute::Executes;
use crate::graph::Node;
use crate::plan::{Launch, Task};
use crate::ranks::Ranks;
use crate::task::erased::NarrowStorage;
use crate::task::span::Remote;
use crate::{Error, Precision, Result};

/// A GPU's memory and queue, as one session has them. All that it starts runs in order.
pub(crate) trait Driver: Debug + Send + Sync + 'static {
    type Gpu: Gpu;
    /// A recording of some launches, from which they can be replayed.
    type Recorded: Default + Send + 'static;
    /// The public module of this kind of device.
    const MODULE: &str;

    fn for_session(&self, precision: Precision) -> Self;

    /// The device for a kernel's `init`, which cannot launch.
    fn planning(&self) -> Self::Gpu;

    fn narrow_storage(&self) -> NarrowStorage;

    // The next five methods mean the same as those of `Accelerator`.
    fn identity(&self) -> usize;
    fn processor(&self) -> (String, String);
    fn workspace_bytes(&self) -> usize;
    fn connect(&self, ranks: &Ranks) -> Result<()>;
    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn RemoteMemory>>>;

    /// Memory for the device's own use, which no account counts.
    fn own_memory(&self, bytes: usize) -> Result<Box<dyn RemoteMemory>> {
        self.allocate(bytes)?.ok_or_else(|| no_room(&self.processor().0, bytes))
    }

    /// Copies each piece to its offset in a live allocation, without waiting. The bytes between them become arbitrary.
    fn send(&self, to: &mut dyn RemoteMemory, pieces: &[(usize, &[u8])]) -> Result<()>;

    /// Copies a part of a live allocation to the host, and waits for it.
    fn download(&self, from: Remote, to: &mut [u8]) -> Result<()>;

    fn inbox(&self, bytes: usize) -> Result<Box<dyn Inbox>>;

    /// Calls `work`, which has the sole right to launch meanwhile. If `recorded` already holds the same launches, the
    /// driver may replay them instead.
    fn start(
        &self,
        how: Start,
        recorded: &mut Self::Recorded,
        pass: &mut Pass,
        work: impl FnOnce(&Self::Gpu) -> Result<()>,
    ) -> Result<()>;
}

/// What is being started.
#[derive(PartialEq)]
pub(crate) enum Start {
    /// A few launches outside any plan.
    Alone,
    /// Tasks between which the host looks at the GPU.
    Watched,
    /// Tasks that make the same launches whenever these addresses are the same.
    Repeated(Vec<u64>),
    /// Tasks on made-up addresses, whose launches are only noted.
    Listed,
}

/// A GPU while it launches.
pub(crate) trait Gpu: Executes {
    /// A point in the queue.
    type Mark;

    /// The state of the tasks that are being started. Asking for it in a kernel's `init` is an error.
    fn pass(&self) -> Result<RefMut<'_, Pass>>;

    fn zero(&self, bytes: Remote) -> Result<()>;

    /// Launches what several tasks have added to one launch.
    fn flush(&self) -> Result<()>;

    fn mark(&self) -> Result<Self::Mark>;

    /// The time between two marks, for which it waits.
    fn elapsed(earlier: &Self::Mark, later: &Self::Mark) -> Result<Duration>;

    /// The launches that have been noted since the last call. They belong to `task`, whose arithmetic is `flops`.
    fn take_launches(&self, task: &Task, flops: u64) -> Result<Vec<Launch>>;

    /// The measured operations and bytes a second.
    fn ceilings(&self) -> Result<(f64, f64)>;

    /// Copies from the first of each pair of whole allocations to the second, unless there is a fault.
    fn copy_unless_faulty(&self, pairs: &[[Remote; 2]]) -> Result<()>;

    /// Raises the fault of `site` with the loss's bits, unless that is finite or is a mean whose `denominator` is 0.
    fn check_loss(&self, loss: Scalar, denominator: Option<Scalar>, site: u64) -> Result<()>;

    /// Raises the fault [`faults::NO_SAMPLES`] if `denominator` is 0.
    fn skip_if_empty(&self, denominator: Scalar) -> Result<()>;

    /// Raises the fault of `site` unless these tensors of `f32` are finite.
    fn check_finite(&self, tensors: &[Remote], site: u64) -> Result<()>;

    /// Clears a fault of `NO_SAMPLES`, and then writes to `to` a copy of the fault record, and the three `figures` as
    /// `f32`.
    fn gather_figures(&self, figures: [Scalar; 3], to: Remote) -> Result<()>;
}

/// The state of some tasks that are being started.
#[derive(Default)]
pub(crate) struct Pass {
    /// Two addresses on the GPU: `values` has the random stream followed by the count of steps, and `record` is the
    /// session's fault record.
    pub values: u64,
    pub record: u64,
    /// The present task, and its node.
    task: (usize, Option<Node>),
    /// The sites at which tasks can raise a fault. A task may check several things, so the key is the task together
    /// with the address of the function that describes the fault.
    sites: HashMap<(usize, usize), Arc<FaultSource>>,
    /// An error from a call that had no way to return it. It is reported once the task has been started.
    pub failure: Option<Error>,
}

impl Pass {
    /// The number with which the present task raises a fault. `describe` makes the step's error of its three details.
    pub fn site(&mut self, describe: Describe) -> u64 {
        let (task, node) = &self.task;
        self.sites.entry((*task, describe as usize)).or_insert_with(|| FaultSource::new(node.clone(), describe)).id
    }
}

pub(crate) fn no_room(gpu: &str, bytes: usize) -> Error {
    Error::out_of_memory(
        bytes,
        0,
        format!("{gpu} has no room for a buffer of {bytes} bytes: use a smaller batch or model"),
    )
}

/// The error of a launch in `init`.
pub(crate) fn launch_in_init() -> Error {
    Error::new(crate::ErrorKind::Kernel, "`init` cannot launch: do that in `forward` or `backward`")
}

/// Where a space is taken to start while launches are only listed. The addresses below all of them are free for temporaries.
pub(crate) fn made_up_address(space: usize) -> u64 {
    (16 + space as u64) << 40
}
