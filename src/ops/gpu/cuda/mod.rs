//! What the operators' CUDA kernels have in common. They launch what is in `kernels/cuda`.

mod layer;
mod map;
mod sorting;

pub(in crate::ops) use layer::{Layer, Operands, backward, operands};
pub(in crate::ops) use map::Map;
pub(crate) use slotgrad_kernels::copy::Element::F32;
pub(crate) use slotgrad_kernels::copy::Transfer;
pub(in crate::ops) use sorting::{SegmentSums, Sorting};

pub(crate) use super::{Lines, host};
pub(crate) use crate::cuda::raw::*;
pub(crate) use crate::cuda::{Cuda as Device, Grid, Slice};
pub(crate) use crate::ops::support::cuda_kernel;
pub(crate) use crate::task::HiddenSetup;
use crate::task::{ElementType, SlotSetup};

/// The device as a built-in kernel sees it. So each must keep within the sizes in `init`'s `Setup`, and pass over indices that are
/// out of range.
pub(crate) fn seen(cuda: &Device) -> &Raw {
    // SAFETY: the kernels derive all sizes from the `Setup` by which the planner has sized their slots.
    unsafe { cuda.raw() }
}

/// Takes tensors and their gradients in the types that they are stored in. The kernel then gets them with `floats`, `out`,
/// `grad_floats` and `grad_out`.
pub(crate) fn as_stored<const N: usize>(tensors: [&mut SlotSetup; N]) {
    tensors.into_iter().for_each(SlotSetup::take_as_stored);
}

/// The type of a slot that has elements of this kind.
pub(crate) fn slot_type(element: slotgrad_kernels::copy::Element) -> ElementType {
    let narrow = [ElementType::Bf16, ElementType::F16];
    narrow.into_iter().find(|&own| element == own.into()).unwrap_or(ElementType::F32)
}

impl Lines {
    pub fn grid(self) -> Grid {
        Grid::lines(self.count, self.width)
    }

    /// Finds the largest or the smallest element of each line. An address of 0 leaves the values or the positions out.
    pub fn launch_extremes(
        self,
        cuda: &Raw,
        largest: bool,
        x: u64,
        [values, positions]: [u64; 2],
    ) -> crate::Result<()> {
        launch!(cuda, LINES.extreme, self.grid(); largest, x, values, positions, self.count, self.width)
    }
}
