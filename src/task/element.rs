//! The types of a tensor's elements.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use slotgrad_kernels::{BlockType, Floats, copy};

/// A type that a tensor can hold: `f32`, [`bf16`], [`f16`](struct@f16), `i64`, `i32`, `u8` or `bool`.
#[diagnostic::on_unimplemented(
    message = "a tensor cannot hold `{Self}`",
    note = "the element types are `f32`, `bf16`, `f16`, `i64`, `i32`, `u8` and `bool`"
)]
pub trait Element: Plain + Copy + PartialEq + fmt::Debug + Send + Sync + 'static {
    /// The type as a value.
    const TYPE: ElementType;
}

/// An element type with arithmetic: any but `bool`.
#[diagnostic::on_unimplemented(
    message = "this operation needs numbers, but the tensor holds `{Self}`: convert it with `to_f32()` or `to_i64()`",
    label = "wrong element type",
    note = "masks are combined with `&`, `|` and `!`, and applied with `mask.select(x, 0.0)`"
)]
pub trait Number: Element + AnyBytes {}

/// A floating-point element type. Only these have gradients.
#[diagnostic::on_unimplemented(
    message = "this operation needs floating-point numbers, but the tensor holds `{Self}`: convert it with `to_f32()`, \
               or look ids up with `embedding`",
    label = "wrong element type",
    note = "element types are never converted silently; a mask is applied with `mask.select(x, 0.0)`"
)]
pub trait Float: Number {}

/// An integer element type, as labels and other indices have.
#[diagnostic::on_unimplemented(
    message = "indices are integers, but the tensor holds `{Self}`",
    label = "wrong element type",
    note = "declare the input with `g.index_input(..)`, or convert it with `to_i64()`"
)]
pub trait Integer: Number {}

/// The element type `Expected` itself. It is a trait so that a tensor of another type gets a message of its own.
#[diagnostic::on_unimplemented(
    message = "this tensor needs to hold `{Expected}`, but holds `{Self}`",
    label = "the element types do not match",
    note = "elements are never converted silently: use `to_f32()`, `to_bf16()` or the like"
)]
pub trait SameElement<Expected>: Element {}

#[diagnostic::do_not_recommend]
impl<E: Element> SameElement<E> for E {}

/// Seals [`Element`], and moves between elements and their bytes.
pub trait Plain: Sized {
    fn to_bytes(values: &[Self]) -> &[u8];
    /// `None` if the bytes are not valid elements, as a `bool` of 2 is not.
    fn from_bytes(bytes: &[u8]) -> Option<&[Self]>;
    fn from_bytes_mut(bytes: &mut [u8]) -> Option<&mut [Self]>;
}

/// An element type of which any bytes are a valid value.
pub trait AnyBytes: Sized {
    fn to_bytes_mut(values: &mut [Self]) -> &mut [u8];
}

impl<T: bytemuck::Pod> AnyBytes for T {
    fn to_bytes_mut(values: &mut [Self]) -> &mut [u8] {
        bytemuck::cast_slice_mut(values)
    }
}

/// Only `bool` needs its bytes checked. An unoptimised build would visit every element of the other types too.
macro_rules! cast {
    (bool, $function:ident($bytes:ident)) => {
        bytemuck::checked::$function($bytes).ok()
    };
    ($rust:ident, $function:ident($bytes:ident)) => {
        bytemuck::$function($bytes).ok()
    };
}

macro_rules! elements {
    ($($rust:ident => $variant:ident: $($kind:ident)*;)*) => {
        /// An element type as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($rust), "`")] $variant,)*
            /// Weights in blocks of small integers. No tensor of a graph has this type: a session only holds frozen weights so.
            #[serde(skip)]
            #[non_exhaustive]
            Blocks(BlockType),
        }

        impl From<ElementType> for copy::Element {
            fn from(element: ElementType) -> Self {
                match element { $(ElementType::$variant => Self::$variant,)* ElementType::Blocks(kind) => Self::Blocks(kind) }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => stringify!($rust),)* Self::Blocks(kind) => return kind.fmt(f) })
            }
        }

        $(
            impl Plain for $rust {
                fn to_bytes(values: &[Self]) -> &[u8] {
                    bytemuck::cast_slice(values)
                }

                fn from_bytes(bytes: &[u8]) -> Option<&[Self]> {
                    cast!($rust, try_cast_slice(bytes))
                }

                fn from_bytes_mut(bytes: &mut [u8]) -> Option<&mut [Self]> {
                    cast!($rust, try_cast_slice_mut(bytes))
                }
            }

            #[diagnostic::do_not_recommend]
            impl Element for $rust {
                const TYPE: ElementType = ElementType::$variant;
            }

            $(#[diagnostic::do_not_recommend] impl $kind for $rust {})*
        )*
    };
}

elements! {
    f32 => F32: Number Float;
    bf16 => Bf16: Number Float;
    f16 => F16: Number Float;
    i64 => I64: Number Integer;
    i32 => I32: Number Integer;
    u8 => U8: Number Integer;
    bool => Bool: ;
}

impl ElementType {
    /// The size of one element, which for blocks is rounded to a byte.
    pub fn bytes(self) -> usize {
        copy::Element::from(self).bytes()
    }

    /// The size of so many elements.
    pub(crate) fn bytes_of(self, count: usize) -> usize {
        copy::Element::from(self).bytes_of(count)
    }

    /// Aligned bytes as the floats of this type that they hold.
    pub(crate) fn floats(self, bytes: &[u8]) -> Floats<'_> {
        match self {
            Self::Bf16 => Floats::Bf16(bytemuck::cast_slice(bytes)),
            Self::F16 => Floats::F16(bytemuck::cast_slice(bytes)),
            Self::Blocks(kind) => Floats::Blocks(kind, bytes),
            _ => Floats::F32(bytemuck::cast_slice(bytes)),
        }
    }

    /// A number that no other type has.
    pub(crate) fn number(self) -> usize {
        copy::Element::from(self).number()
    }

    pub(crate) fn is_blocks(self) -> bool {
        matches!(self, Self::Blocks(_))
    }

    /// The one element of this type that `bytes` hold.
    pub(crate) fn read_as_f32(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => bytemuck::pod_read_unaligned(bytes),
            Self::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
            Self::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
            Self::I64 => bytemuck::pod_read_unaligned::<i64>(bytes) as f32,
            Self::I32 => bytemuck::pod_read_unaligned::<i32>(bytes) as f32,
            Self::U8 | Self::Bool => bytes[0].into(),
            Self::Blocks(_) => unreachable!("blocks have no single elements"),
        }
    }

    /// Whether this is a [`Float`] type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16 | Self::Blocks(_))
    }

    /// Whether this is an [`Integer`] type.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I64 | Self::I32 | Self::U8)
    }
}
