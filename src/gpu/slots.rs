//! What a kernel's slots and arguments are on a GPU.

use std::marker::PhantomData;

use crate::task::Store;
use crate::task::span::{Remote, Span, SpanMut};

/// Elements in a GPU's memory that a kernel may read.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a, T> {
    pub(crate) bytes: Remote,
    borrow: PhantomData<&'a [T]>,
}

/// Elements in a GPU's memory that a kernel may write.
#[derive(Debug)]
pub struct SliceMut<'a, T>(pub(crate) Slice<'a, T>, PhantomData<&'a mut [T]>);

/// A gradient in a GPU's memory, and whether to add to it.
#[derive(Debug)]
pub struct Target<'a> {
    /// The elements.
    pub values: SliceMut<'a, f32>,
    /// Whether to replace them or add to them.
    pub store: Store,
}

/// [`task::Random`](crate::task::Random) on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Random(pub(crate) [u64; 2]);

/// [`task::StepCount`](crate::task::StepCount) on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct StepCount(pub(crate) u64);

/// The size of a pass's random stream in the GPU's memory. The count of steps lies right after it.
pub(crate) const STREAM_BYTES: usize = 16;

impl<'a> From<SliceMut<'a, f32>> for Target<'a> {
    /// The target that replaces the elements.
    fn from(values: SliceMut<'a, f32>) -> Self {
        Self { values, store: Store::Overwrite }
    }
}

impl Random {
    /// The address of the pass's stream, and the label of this use of it.
    pub fn words(self) -> [u64; 2] {
        self.0
    }
}

impl<'a, T> Slice<'a, T> {
    pub(crate) fn new(bytes: Span<'a>) -> Self {
        let bytes = match bytes {
            Span::Remote(remote) => remote,
            _ if bytes.len() == 0 => Remote::default(),
            _ => unreachable!("the host's memory is staged before a task runs"),
        };
        Self { bytes, borrow: PhantomData }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.bytes.len / size_of::<T>()
    }
}

impl<'a, T> SliceMut<'a, T> {
    pub(crate) fn new(bytes: SpanMut<'a>) -> Self {
        let bytes = match bytes {
            SpanMut::Host(bytes) => Span::Host(bytes),
            SpanMut::Remote(remote) => Span::Remote(remote),
        };
        Self(Slice::new(bytes), PhantomData)
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// The same elements, to be read.
    pub fn as_slice(&self) -> Slice<'_, T> {
        Slice { bytes: self.0.bytes, borrow: PhantomData }
    }
}

/// Implements `DeviceKind` for a [`Gpu`](super::Gpu).
macro_rules! device_kind {
    ($kind:ty) => {
        const _: () = {
            use $crate::gpu::{Gpu, Random, STREAM_BYTES, Slice, SliceMut, StepCount, Target};
            use $crate::task::arguments::Arguments;
            use $crate::task::span::{Span, SpanMut};

            impl $crate::task::kind::Sealed for $kind {}

            impl $crate::task::DeviceKind for $kind {
                type Slice<'a, T: $crate::Element> = Slice<'a, T>;
                type SliceMut<'a, T: $crate::Element> = SliceMut<'a, T>;
                type Target<'a> = Target<'a>;
                type Random = Random;
                type StepCount = StepCount;

                fn slice<T: $crate::Element>(bytes: Span<'_>) -> Slice<'_, T> {
                    Slice::new(bytes)
                }

                fn slice_mut<T: $crate::Element>(bytes: SpanMut<'_>) -> SliceMut<'_, T> {
                    SliceMut::new(bytes)
                }

                fn target(bytes: SpanMut<'_>, store: $crate::task::Store) -> Target<'_> {
                    Target { values: SliceMut::new(bytes), store }
                }

                fn clear(&self, bytes: &mut SpanMut<'_>) {
                    let cleared = self.zero(SliceMut::<u8>::new(bytes.reborrow()).0.bytes);
                    if let (Err(error), Ok(mut pass)) = (cleared, self.pass()) {
                        pass.failure.get_or_insert(error);
                    }
                }

                fn random(&self, arguments: Arguments) -> Random {
                    Random([self.pass().map_or(0, |pass| pass.values), arguments.label])
                }

                fn step_count(&self, _: Arguments) -> StepCount {
                    StepCount(self.pass().map_or(0, |pass| pass.values) + STREAM_BYTES as u64)
                }
            }
        };
    };
}

pub(crate) use device_kind;
