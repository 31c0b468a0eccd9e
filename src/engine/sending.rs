//! Collectives on a device's memory, between two tasks of a step.

use std::ops::Range;

use crate::Result;
use crate::device::Buffer;
use crate::ranks::{Exchange, Ranks, Tag};

impl Buffer {
    /// Runs a collective on some of the bytes, and waits for it. Those of a GPU go over NCCL.
    pub fn exchange(&mut self, range: Range<usize>, ranks: &Ranks, exchange: Exchange) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        #[cfg(feature = "cuda")]
        if let Some(ready) = ranks.mark(std::slice::from_ref(self)) {
            use crate::task::span::SpanMut;
            let SpanMut::Remote(remote) = self.into() else { unreachable!("only a GPU's buffers are marked") };
            return ranks.deliver(&ready?, exchange, [SpanMut::Remote(remote.part(range))].into_iter());
        }
        self.edit(|bytes| match exchange {
            Exchange::AllReduce => ranks.sum_floats(Tag::Passing, 0, bytemuck::cast_slice_mut(&mut bytes[range])),
            Exchange::Broadcast(root) => ranks.broadcast(Tag::Passing, root, &mut bytes[range]),
        })?
    }
}
