//! Asks cuDNN for plans, and runs them.

use slotgrad_kernels::cuda::dnn::{ALIGNMENT, Dnn, Given, Plan};

use super::resources::{ScratchLayout, Temporary};
use super::tally::Started;
use super::{OnDevice, Raw};
use crate::Result;
use crate::error::lock;

/// What some engines want of their workspace's address.
const WORKSPACE_ALIGNMENT: usize = 256;

/// The bytes of scratch that hold a plan's workspace, wherever they start.
pub(crate) fn workspace_bytes(plan: &Plan) -> usize {
    plan.workspace + WORKSPACE_ALIGNMENT
}

impl Raw {
    /// In `init`: what `ask` gets from cuDNN, unless the device does without it or it refuses. `what` names that for the log.
    pub(crate) fn ask_cudnn<T>(
        &self,
        what: &str,
        ask: impl FnOnce(&mut Dnn) -> slotgrad_kernels::cuda::Result<T>,
    ) -> Option<T> {
        let mut resources = self.setting.cudnn.then(|| lock(self.setting.resources))?;
        ask(resources.dnn().ok()?).inspect_err(|cause| tracing::debug!("cuDNN refuses {what}: {cause}")).ok()
    }

    /// Starts a plan on `addresses`, with [`workspace_bytes`] at `scratch`.
    ///
    /// A view or a row of a loop's sequence may start anywhere. Such a tensor goes through an aligned copy.
    pub(crate) fn run_cudnn(&self, what: Started, plan: &Plan, addresses: &[u64], scratch: u64) -> Result<()> {
        let (mut room, mut aligned) = (ScratchLayout::default(), addresses.to_vec());
        let misplaced = plan.tensors().iter().filter(|own| !addresses[own.place].is_multiple_of(ALIGNMENT as u64));
        let copies: Vec<(&Given, u64)> = misplaced.map(|own| (own, room.take(own.bytes))).collect();
        let start = if copies.is_empty() { 0 } else { self.temporary(Temporary::Staged, room.bytes())? };
        copies.iter().for_each(|(own, offset)| aligned[own.place] = start + offset);
        for (own, _) in copies.iter().filter(|(own, _)| !own.is_written) {
            self.copy(addresses[own.place], aligned[own.place], own.bytes)?;
        }
        let workspace = scratch.next_multiple_of(WORKSPACE_ALIGNMENT as u64);
        let touched = plan.tensors().iter().map(|own| aligned[own.place]).chain([workspace]);
        self.start(what, touched, |stream| {
            // SAFETY: callers make the plan from the sizes of their slots, and size their scratch by it.
            unsafe { self.run()?.resources.dnn()?.run(stream, plan, &aligned, workspace) }.on_device()
        })?;
        let mut results = copies.iter().filter(|(own, _)| own.is_written);
        results.try_for_each(|(own, _)| self.copy(aligned[own.place], addresses[own.place], own.bytes))
    }
}
