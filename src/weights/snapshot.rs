//! Copies of weights, for serving them while training goes on.

use super::{Entry, Table, Weights};
use crate::error::{bail, ensure, listed};
use crate::{Device, Result};

impl Weights {
    /// A copy on `device` of all weights and states, as they were between two updates. Training may go on in another
    /// thread meanwhile; its next update waits for the copy.
    pub fn snapshot(&self, device: &Device) -> Result<Self> {
        self.settle()?;
        let copy = Self::new();
        *copy.write() = self.read().duplicate(device)?;
        Ok(copy)
    }

    /// Replaces each weight and state with the one of its name in `source`, as those were between two updates. A run
    /// on these weights sees all the old values or all the new. Nothing changes if one is missing or has other sizes.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.settle().and(source.settle())?;
        // Two stores are always locked in the same order.
        let (mut own, source) = match self.identity().cmp(&source.identity()) {
            std::cmp::Ordering::Equal => return Ok(()),
            std::cmp::Ordering::Less => (self.write(), source.read()),
            std::cmp::Ordering::Greater => {
                let source = source.read();
                (self.write(), source)
            }
        };
        ensure!(!own.entries.is_empty(), Name, "there are no weights to copy into: make a first copy with `snapshot`");
        let counterpart = |Entry { name, tensor, .. }: &Entry| {
            let Some(other) = source.entry(name) else {
                let known = listed(source.entries.iter().map(|entry| &entry.name));
                bail!(Name, "the weights to copy from lack `{name}`: they have {known}")
            };
            let fits = tensor.is_like(&other.tensor);
            ensure!(fits, Size, "`{name}` is {tensor} here, but {} in the weights to copy from", other.tensor);
            Ok(other)
        };
        let counterparts = own.entries.iter().map(counterpart).collect::<Result<Vec<_>>>()?;
        for (entry, other) in own.entries.iter_mut().zip(counterparts) {
            entry.buffer.copy_from(&other.buffer)?;
            (entry.version, entry.provenance, entry.is_extreme) =
                (entry.version + 1, other.provenance, other.is_extreme);
        }
        Ok(())
    }
}

impl Table {
    /// A copy of the table on `device`, with the same entries at the same positions.
    pub(crate) fn duplicate(&self, device: &Device) -> Result<Self> {
        device.check_room(self.entries.iter().map(|entry| entry.buffer.len()).sum(), "a copy of the weights")?;
        let mut copy = Self::default();
        for entry @ Entry { name, tensor, buffer, part, .. } in &self.entries {
            let buffer = device.duplicate(buffer, format_args!("a copy of `{name}`"))?;
            copy.push(Entry { name: name.clone(), tensor: tensor.clone(), buffer, part: part.clone(), ..*entry });
        }
        Ok(copy)
    }
}
