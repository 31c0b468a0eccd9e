//! What can be passed to a launch.

use slotgrad_kernels::copy::Element as Stored;
use slotgrad_kernels::cuda::Value;

use super::{Elements, Random, Slice, SliceMut, StepCount, Target};
use crate::task::Store;

/// What a kernel makes a step fail with. [`Cuda::fault`](super::Cuda::fault) gives it.
#[derive(Clone, Copy, Debug)]
pub struct Fault(pub(super) [u64; 2]);

/// What [`Cuda::launch`](super::Cuda::launch) can pass to a kernel.
///
/// | In Rust | In the kernel |
/// |---|---|
/// | [`Slice`], [`SliceMut`] | A pointer, which is null if there are no elements |
/// | [`Target`], [`Random`], [`Fault`] | The prelude's struct of that name |
/// | [`StepCount`] | `const unsigned long long*` |
/// | `Option` of a slice or a target | The same, and null for `None` |
/// | `usize`, `u64`, `i64` | `long long` or `unsigned long long` |
/// | `u32`, `i32`, `bool` | `int` or `unsigned` |
/// | `f32` | `float` |
/// | `[u64; N]` | A struct of `N` fields of 8 bytes |
pub trait Argument: Sealed {}

pub trait Sealed {
    fn value(&self) -> Value<'_>;
}

/// Whatever names a place in the GPU's memory, or none.
pub trait Pointer {
    /// The address, or 0 for none.
    fn at(&self) -> u64;

    /// The type in which floats are stored there.
    fn stored(&self) -> Stored {
        Stored::F32
    }
}

/// Elements to write, as a plain address. As an argument it is a `Floats`, or a `Target` if it holds `f32`. The default is one that
/// nobody needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Out {
    /// Its elements.
    pub values: Elements,
    /// Whether to add to them.
    pub adds: bool,
}

impl Out {
    /// The target that replaces `values`.
    pub fn overwrite(values: impl Pointer) -> Self {
        Self { values: Elements::of(values), adds: false }
    }

    /// Whether there is anything to write to.
    pub fn is_wanted(self) -> bool {
        self.values.is_there()
    }

    /// The same from `count` elements on.
    pub fn skip(self, count: usize) -> Self {
        Self { values: self.values.skip(count), ..self }
    }

    /// The fields of the kernels' `Floats`.
    pub fn words(self) -> [u64; 2] {
        let [address, element] = self.values.words();
        [address, element | u64::from(self.adds)]
    }
}

impl Pointer for Out {
    fn at(&self) -> u64 {
        self.values.address
    }

    fn stored(&self) -> Stored {
        self.values.element
    }
}

impl From<Option<Target<'_>>> for Out {
    fn from(target: Option<Target<'_>>) -> Self {
        target.as_ref().map_or_else(Self::default, Target::out)
    }
}

impl Target<'_> {
    pub(super) fn out(&self) -> Out {
        Out { values: Elements::of(self.values.at()), adds: self.store == Store::Add }
    }
}

impl Pointer for u64 {
    fn at(&self) -> u64 {
        *self
    }
}

impl<T> Pointer for Slice<'_, T> {
    fn at(&self) -> u64 {
        self.bytes.address
    }
}

impl<T> Pointer for SliceMut<'_, T> {
    fn at(&self) -> u64 {
        self.0.at()
    }
}

impl<P: Pointer> Pointer for Option<P> {
    fn at(&self) -> u64 {
        self.as_ref().map_or(0, P::at)
    }
}

macro_rules! arguments {
    ($([$($generics:tt)*] $type:ty, |$this:ident| $value:expr;)*) => {$(
        impl<$($generics)*> Argument for $type {}

        impl<$($generics)*> Sealed for $type {
            fn value(&self) -> Value<'_> {
                let $this = self;
                $value
            }
        }
    )*};
}

arguments! {
    [T] Slice<'_, T>, |this| Value::Long(this.at());
    [T] SliceMut<'_, T>, |this| Value::Long(this.at());
    [T] Option<Slice<'_, T>>, |this| Value::Long(this.at());
    [T] Option<SliceMut<'_, T>>, |this| Value::Long(this.at());
    [] Target<'_>, |this| Value::Pair(this.out().words());
    [] Option<Target<'_>>, |this| Value::Pair(this.as_ref().map_or_else(Out::default, Target::out).words());
    [] Out, |this| Value::Pair(this.words());
    [] Elements, |this| Value::Pair(this.words());
    [] Fault, |this| Value::Pair(this.0);
    [] Random, |this| Value::Pair(this.0);
    [] StepCount, |this| Value::Long(this.0);
    [] usize, |this| Value::Long(*this as u64);
    [] u64, |this| Value::Long(*this);
    [] i64, |this| Value::Long(*this as u64);
    [] u32, |this| Value::Int(*this);
    [] i32, |this| Value::Int(*this as u32);
    [] bool, |this| Value::Int((*this).into());
    [] f32, |this| Value::Float(*this);
    [const N: usize] [u64; N], |this| Value::Words(this);
}
