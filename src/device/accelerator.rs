//! What a device with memory of its own does for sessions. It runs its work in order, behind the host.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Device, Precision, RunContext};
use crate::Result;
use crate::plan::Plan;
use crate::ranks::Ranks;
use crate::task::ElementType;
use crate::task::erased::Processor;
use crate::task::frame::Memory;
use crate::task::span::Remote;

/// One session's handle of an accelerator.
///
/// A kernel that meets a bad index or a non-finite number records a *fault*. While one is recorded, the session's
/// updates and copies do nothing.
pub(crate) trait Accelerator: Processor + fmt::Debug + Send + Sync {
    /// A new handle for one session. It starts with no fault, and its products round their operands to `precision`.
    fn for_session(&self, precision: Precision) -> Arc<dyn Accelerator>;

    /// A number that all accelerators with the same memory share.
    fn identity(&self) -> usize;

    /// The make and model, and the instructions that kernels use.
    fn processor(&self) -> (String, String);

    /// The measured operations and bytes a second.
    fn ceilings(&self) -> Result<(f64, f64)>;

    /// The memory that it holds for its kernels.
    fn workspace_bytes(&self) -> usize;

    /// Joins it to the accelerators of the other `ranks`, which must all call this.
    fn connect(&self, ranks: &Ranks) -> Result<()>;

    /// `None` if there is no room.
    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn RemoteMemory>>>;

    /// Starts some tasks. Unless `context` is deferred, it also waits for them, and returns and clears any fault.
    fn run(&self, plan: &mut Plan, tasks: Range<usize>, memory: &mut Memory<'_>, context: RunContext) -> Result<()>;

    /// Fills in the plan's `launches`, without running anything.
    fn list_launches(&self, plan: &mut Plan) -> Result<()>;

    /// Starts a copy from the first to the second of each pair.
    fn copy(&self, pairs: &[[Remote; 2]]) -> Result<()>;

    /// Records a fault unless the loss is finite, or is a mean whose `denominator` is 0.
    fn check_loss(&self, loss: Scalar, denominator: Option<Scalar>) -> Result<()>;

    /// If `denominator` is 0, makes updates and copies do nothing until the next [`fetch`](Self::fetch).
    fn skip_if_empty(&self, denominator: Scalar) -> Result<()>;

    /// Records a fault unless these tensors of `f32` are finite. Unless the check `is_deferred`, it also waits, and
    /// returns and clears the fault.
    fn check_states(&self, states: &[Remote], is_deferred: bool) -> Result<()>;

    /// Starts copying the figures of a step to the host. `step` is the number of earlier steps.
    fn fetch(&self, figures: [Scalar; 3], step: u64) -> Result<Fetched>;

    /// Waits for all that has been started, and gives the fault.
    fn wait(&self) -> Result<()>;

    /// Waits, and says how many of the `started` steps no fault has discarded. It gives a fault that nobody has seen.
    fn completed(&self, started: u64) -> Result<u64>;

    /// Clears a fault that the host has learned of, and returns it as an error unless it has been reported already. If
    /// the fault discarded any steps, `step` is set back to the first of them.
    fn recover(&self, step: &mut u64) -> Result<()>;
}

/// Gives the figures of a step, or the fault that discarded it. Until the host has them it waits if its argument is
/// `true`, and else gives `None`.
pub(crate) type Fetched = Box<dyn Fn(bool) -> Result<Option<[f32; 3]>> + Send + Sync>;

/// One element in an accelerator's memory.
pub(crate) type Scalar = (Remote, ElementType);

/// An allocation in an accelerator's memory. Each call takes effect after all that was started before it.
pub(crate) trait RemoteMemory: Send + Sync {
    fn remote(&self) -> Remote;
    /// The [`Accelerator::identity`] of its owner.
    fn owner(&self) -> usize;
    fn download(&self, start: usize, to: &mut [u8]) -> Result<()>;
    fn upload(&mut self, from: &[u8]) -> Result<()>;
    /// `from` has the same owner and length.
    fn copy_from(&mut self, from: Remote) -> Result<()>;
    fn clear(&mut self) -> Result<()>;
}

/// Copies between the buffers of a session, which an accelerator makes in one launch.
#[must_use = "call `finish`"]
#[derive(Default)]
pub(crate) struct Copies(Vec<[Remote; 2]>);

impl Copies {
    pub fn push(&mut self, from: &super::Buffer, to: &mut super::Buffer) -> Result<()> {
        use crate::task::span::{Span, SpanMut};
        match (from.into(), (&mut *to).into()) {
            (Span::Remote(from), SpanMut::Remote(to)) => self.0.push([from, to]),
            _ => to.copy_from(from)?,
        }
        Ok(())
    }

    /// Call this before any of the buffers is used or dropped.
    pub fn finish(self, device: &Device) -> Result<()> {
        device.accelerator().filter(|_| !self.0.is_empty()).map_or(Ok(()), |accelerator| accelerator.copy(&self.0))
    }
}
