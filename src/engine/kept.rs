//! Data that kernels derive from weights that seldom change, such as their packed form, and keep from call to call. All
//! plans of a session share it.

use foldhash::HashMap;

use super::parameters::Parameters;
use crate::device::Buffer;
use crate::plan::{Kept, Plan, space};
use crate::task::frame::Memory;
use crate::{Device, Result};

#[derive(Default)]
pub(super) struct KeptMemory(HashMap<(usize, usize), Held>);

/// The buffer for one kernel's derived data.
#[derive(Default)]
struct Held {
    buffer: Buffer,
    /// The request that the buffer was allocated for, and the version that each of the request's sources had when the
    /// buffer was last invalidated.
    made_for: Option<Kept>,
    versions: Vec<Option<u64>>,
    /// Its position in the list of the plan that is about to run.
    position: Option<usize>,
}

impl KeptMemory {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Makes room for what `plan` keeps, and has its kernels fill anew whatever is out of date.
    pub fn refresh(&mut self, plan: &Plan, parameters: &Parameters, devices: &[Device]) -> Result<()> {
        self.0.values_mut().for_each(|held| held.position = None);
        for (position, kept) in plan.kept.iter().enumerate() {
            let (held, versions) =
                (self.0.entry(kept.owner).or_default(), kept.sources.iter().map(|&source| parameters[source].version));
            if held.made_for.as_ref() != Some(kept) {
                held.made_for = None;
                devices[kept.device].resize(&mut held.buffer, kept.bytes, "a packed weight")?;
                (held.made_for, held.versions) = (Some(kept.clone()), Vec::with_capacity(kept.sources.len()));
            }
            // Before a pass has been loaded, there are no versions.
            if versions.clone().all(|version| version.is_some()) && !held.versions.iter().copied().eq(versions.clone())
            {
                held.versions.clear();
                held.versions.extend(versions);
                held.buffer.edit(|bytes| bytes[..size_of::<f32>()].fill(0))?;
            }
            held.position = Some(position);
        }
        Ok(())
    }

    /// Lends the buffers of the plan that was last passed to [`refresh`](Self::refresh).
    pub fn lend<'m>(&'m mut self, memory: &mut Memory<'m>) {
        for held in self.0.values_mut() {
            held.position
                .into_iter()
                .zip([&mut held.buffer])
                .for_each(|(position, buffer)| memory.lend_mut(space::kept(position), buffer));
        }
    }
}
