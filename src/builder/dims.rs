//! Axes with sizes.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use crate::Result;
use crate::axis::{AnyShape, Axis, Shape};
use crate::error::ensure;
use crate::graph::draft::{Draft, NamedSize};
use crate::graph::{SizeRef, ValueId};

/// The axis `A` with a size: `Embed.of(256)`, `Batch.up_to(64)` or `x.dim(Embed)`.
#[derive(Clone, Copy)]
pub struct Dim<A>(pub(crate) Size, PhantomData<A>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Size {
    Fixed(usize),
    UpTo {
        variable: &'static str,
        max: usize,
    },
    /// The same size as a variable axis of a tensor.
    Of {
        graph: u64,
        value: ValueId,
        axis: usize,
    },
    /// Taken from a tensor whose error has been recorded.
    Poisoned,
}

impl<A: Axis> Dim<A> {
    /// `axis` with a fixed size. In code that is not generic over the axis, write `Embed.of(256)`.
    pub const fn of(_axis: A, size: usize) -> Self {
        Self::new(Size::Fixed(size))
    }

    /// `axis` with a size that each feed chooses. All inputs with this axis get the same size in one feed.
    pub const fn up_to(_axis: A, max: usize) -> Self {
        Self::new(Size::UpTo { variable: A::NAME, max })
    }

    /// Another axis of the same size, be it fixed or variable.
    pub const fn rename<B: Axis>(self, _axis: B) -> Dim<B> {
        Dim::new(self.0)
    }

    pub(crate) const fn new(size: Size) -> Self {
        Self(size, PhantomData)
    }

    pub(crate) fn erase(self) -> AnyDim {
        AnyDim { name: Cow::Borrowed(A::NAME), size: self.0 }
    }
}

impl<A: Axis> fmt::Debug for Dim<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Size::Fixed(size) => write!(f, "{}.of({size})", A::NAME),
            Size::UpTo { max, .. } => write!(f, "{}.up_to({max})", A::NAME),
            Size::Of { .. } | Size::Poisoned => write!(f, "{}(variable)", A::NAME),
        }
    }
}

/// A [`Dim`] whose axis is named at run time, and not by a type.
#[derive(Clone, Debug)]
pub struct AnyDim {
    pub(crate) name: Cow<'static, str>,
    pub(crate) size: Size,
}

impl AnyDim {
    /// The size, if it is fixed.
    pub(crate) fn fixed(&self) -> Option<usize> {
        match self.size {
            Size::Fixed(size) => Some(size),
            _ => None,
        }
    }

    /// The same size, for an axis without a name.
    pub(crate) fn unnamed(self) -> Self {
        Self { name: Cow::Borrowed(""), ..self }
    }
}

impl From<usize> for AnyDim {
    fn from(size: usize) -> Self {
        Self { name: Cow::Borrowed(""), size: Size::Fixed(size) }
    }
}

/// The draft's form of `dims`, or `None` if one is poisoned.
pub(super) fn resolve(draft: &mut Draft, dims: Vec<AnyDim>) -> Result<Option<Vec<NamedSize>>> {
    let one = |AnyDim { name, size }| {
        let size = match size {
            Size::Fixed(size) => SizeRef::Fixed(size),
            Size::UpTo { variable, max } => draft.variable(variable, max)?,
            Size::Of { graph, value, axis } => {
                ensure!(graph == draft.graph.id, Graph, "the size of {name} was taken from a tensor of another graph");
                SizeRef::Of(value, axis)
            }
            Size::Poisoned => return Ok(None),
        };
        Ok(Some((name, size)))
    };
    dims.into_iter().map(one).collect()
}

/// The axes and sizes of a whole tensor: a tuple of [`Dim`]s. Plain sizes, in an array, a slice or a `Vec`, give axes
/// without names.
#[diagnostic::on_unimplemented(
    message = "a tensor's sizes are a tuple of axes, each with its size",
    label = "this is a `{Self}`",
    note = "write them as `(Batch.up_to(64), Pixel.of(784))`, and a single one with a comma: `(Batch.up_to(64),)`"
)]
pub trait Dims: Sealed {
    /// The axes.
    type Shape: Shape;
}

pub trait Sealed {
    fn list(self) -> Vec<AnyDim>;
}

macro_rules! tuples {
    ($([$($axis:ident $index:tt)*])*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($axis: Axis),*> Dims for ($(Dim<$axis>,)*) {
            type Shape = ($($axis,)*);
        }

        impl<$($axis: Axis),*> Sealed for ($(Dim<$axis>,)*) {
            fn list(self) -> Vec<AnyDim> {
                vec![$(self.$index.erase()),*]
            }
        }
    )*};
}

tuples!([] [A 0] [A 0 B 1] [A 0 B 1 C 2] [A 0 B 1 C 2 D 3] [A 0 B 1 C 2 D 3 E 4] [A 0 B 1 C 2 D 3 E 4 F 5]);

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Dims for $list {
            type Shape = AnyShape;
        }

        impl<$($generics)*> Sealed for $list {
            fn list(self) -> Vec<AnyDim> {
                self.iter().cloned().map(AnyDim::from).collect()
            }
        }
    )*};
}

lists! {
    [const N: usize] [usize; N];
    [] &[usize];
    [] Vec<usize>;
    [] AnyDims;
}

/// Sizes that a layer has put together from others.
pub(crate) struct AnyDims(pub Vec<AnyDim>);

impl AnyDims {
    fn iter(&self) -> impl Iterator<Item = &AnyDim> {
        self.0.iter()
    }
}

/// Sizes that a layer has put together and knows to have the axes `S`, so that they can go to a type-checked call.
pub(crate) struct DimsOf<S>(Vec<AnyDim>, PhantomData<S>);

impl<S> DimsOf<S> {
    pub fn new(dims: Vec<AnyDim>) -> Self {
        Self(dims, PhantomData)
    }
}

#[diagnostic::do_not_recommend]
impl<S: Shape> Dims for DimsOf<S> {
    type Shape = S;
}

impl<S> Sealed for DimsOf<S> {
    fn list(self) -> Vec<AnyDim> {
        self.0
    }
}
