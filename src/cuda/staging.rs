//! Uploads through pinned memory, for which the host does not wait.

use slotgrad_kernels::cuda::{Event, Gpu, Memory, Pinned};

use super::{OnDevice, resources};
use crate::Result;
use crate::task::span::Remote;

/// Up to this size a copy takes no longer than the events that would let it overlap.
const SMALL: usize = 16 << 10;
/// A step has up to three small uploads, and the host may be some steps ahead.
const SMALL_SLOTS: usize = 16;

/// One session's buffers, each kind used in turn.
pub(super) struct Uploads {
    gpu: &'static Gpu,
    small: [Option<Pinned>; SMALL_SLOTS],
    large: [Option<DoubleBuffer>; 2],
}

/// The way of a batch that is copied while the step before it still reads its own.
struct DoubleBuffer {
    pinned: Pinned,
    memory: Memory,
    /// Where the main stream is done with `memory`.
    vacant: Event,
}

impl Uploads {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, small: Default::default(), large: Default::default() }
    }

    /// Has `fill` write all the bytes of the live allocation `to`, which the main stream's later work then sees.
    pub fn send(&mut self, to: Remote, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let (gpu, len) = (self.gpu, to.len);
        if len <= SMALL {
            self.small.rotate_left(1);
            let pinned = match &mut self.small[0] {
                Some(pinned) => pinned,
                none => none.insert(Pinned::new(gpu, SMALL).on_device()?),
            };
            fill(&mut pinned.bytes().on_device()?[..len]);
            // SAFETY: `to` is allocated, and reaching the bytes has waited for the copy before.
            return unsafe { pinned.upload(gpu.stream, to.address, len) }.on_device();
        }
        self.large.rotate_left(1);
        self.large[0].take_if(|landing| landing.memory.bytes() < len);
        let DoubleBuffer { pinned, memory, vacant } = match &mut self.large[0] {
            Some(landing) => landing,
            none => {
                let (memory, vacant) = (resources::allocate(gpu, len)?, Event::new(gpu).on_device()?);
                gpu.stream.record(&vacant).on_device()?;
                none.insert(DoubleBuffer { pinned: Pinned::new(gpu, len).on_device()?, memory, vacant })
            }
        };
        fill(&mut pinned.bytes().on_device()?[..len]);
        gpu.uploads.after(vacant).on_device()?;
        // SAFETY: as above. The events keep the two streams from using `memory` at once, and so order its release too.
        unsafe {
            pinned.upload(gpu.uploads, memory.address(), len).on_device()?;
            gpu.stream.after(pinned.copied()).on_device()?;
            gpu.stream.copy(memory.address(), to.address, len).on_device()?;
        }
        gpu.stream.record(vacant).on_device()
    }
}
