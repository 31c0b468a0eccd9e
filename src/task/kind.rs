//! The kinds of device that kernels are written for, and the form in which each gives a kernel its tensors.

use std::fmt::Debug;

use super::arguments::Arguments;
use super::span::{Span, SpanMut};
use super::{Cpu, Element, Random, StepCount, Store, Target};

/// A kind of device that kernels are written for: [`Cpu`], `cuda::Cuda` or `wgpu::Wgpu`.
pub trait DeviceKind: Sealed + Debug + Sized + 'static {
    /// The elements that a kernel reads: `&[T]` on the CPU.
    type Slice<'a, T: Element>;
    /// The elements that it writes: `&mut [T]` on the CPU.
    type SliceMut<'a, T: Element>;
    /// A gradient, and whether to add to it: [`Target`] on the CPU.
    type Target<'a>;
    /// The argument [`Random`].
    type Random;
    /// The argument [`StepCount`].
    type StepCount;

    #[doc(hidden)]
    fn slice<T: Element>(bytes: Span<'_>) -> Self::Slice<'_, T>;
    #[doc(hidden)]
    fn slice_mut<T: Element>(bytes: SpanMut<'_>) -> Self::SliceMut<'_, T>;
    #[doc(hidden)]
    fn target(bytes: SpanMut<'_>, store: Store) -> Self::Target<'_>;
    #[doc(hidden)]
    fn clear(&self, bytes: &mut SpanMut<'_>);
    #[doc(hidden)]
    fn random(&self, arguments: Arguments) -> Self::Random;
    #[doc(hidden)]
    fn step_count(&self, arguments: Arguments) -> Self::StepCount;
}

pub trait Sealed {}

const ON_HOST: &str = "a host kernel gets the host's memory";
const ALIGNED: &str = "the plan aligns each tensor for the type that its kernel sees";

impl Sealed for Cpu {}

impl DeviceKind for Cpu {
    type Slice<'a, T: Element> = &'a [T];
    type SliceMut<'a, T: Element> = &'a mut [T];
    type Target<'a> = Target<'a>;
    type Random = Random;
    type StepCount = StepCount;

    fn slice<T: Element>(bytes: Span<'_>) -> &[T] {
        T::from_bytes(bytes.host().expect(ON_HOST)).expect(ALIGNED)
    }

    fn slice_mut<T: Element>(bytes: SpanMut<'_>) -> &mut [T] {
        T::from_bytes_mut(bytes.host().expect(ON_HOST)).expect(ALIGNED)
    }

    fn target(bytes: SpanMut<'_>, store: Store) -> Target<'_> {
        Target { values: Self::slice_mut(bytes), store }
    }

    fn clear(&self, bytes: &mut SpanMut<'_>) {
        bytes.reborrow().host().expect(ON_HOST).fill(0);
    }

    fn random(&self, arguments: Arguments) -> Random {
        Random(arguments.stream.fork(arguments.label))
    }

    fn step_count(&self, arguments: Arguments) -> StepCount {
        StepCount(arguments.step)
    }
}
