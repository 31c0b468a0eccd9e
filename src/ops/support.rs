//! What the operators' files have in common.

pub(super) use serde::{Deserialize, Serialize};

pub(super) use super::domain::{Domain, Index};
pub(super) use super::positional::{Flags, Floats, Integers};
pub(super) use super::rows::Rows;
pub(super) use crate::axis::{AnyShape, Has, HasAll, LayerOutputs, SameAxes, Unambiguous, position, positions};
pub(super) use crate::builder::dims::{AnyDim, AnyDims, DimsOf};
pub(super) use crate::error::ensure;
pub(super) use crate::graph::registry::builtin;
pub(super) use crate::task::{
    Backward, BackwardKernel, Cpu, Extent, Forward, Fused, HiddenSetup, Kernel, Linearity, Mixing, Need, Pair, Rules,
    Setup, Sizes, SlotAxis, SlotSetup, Target, TensorType, View, ViewRule,
};
pub(super) use crate::{
    AnyTensor, Axis, Change, Define, Derive, Dim, Element, ElementType, Error, ErrorKind, Float, Init, Integer, Number,
    Result, Results, SameElement, Shape, Slots, Tensor, operator,
};

/// Binds some operators to their CUDA kernel, as `gpu_kernel!` describes.
macro_rules! cuda_kernel {
    ($($all:tt)*) => {
        #[cfg(feature = "cuda")]
        $crate::ops::gpu::gpu_kernel!(cuda, $($all)*);
    };
}

/// The same for their WGSL kernel.
macro_rules! wgpu_kernel {
    ($($all:tt)*) => {
        #[cfg(feature = "wgpu")]
        $crate::ops::gpu::gpu_kernel!(wgpu, $($all)*);
    };
}

pub(crate) use {cuda_kernel, wgpu_kernel};

/// The order of an image's axes in memory that the spatial kernels take: batch, height, width, channels.
pub(super) const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// The sizes of a tensor whose rank the signature has checked.
pub(super) fn sizes_of<const N: usize>(sizes: &[usize]) -> [usize; N] {
    std::array::from_fn(|axis| sizes[axis])
}

/// The last size, and the product of the others: a tensor seen as rows.
pub(super) fn rows_and_width(sizes: &[usize]) -> (usize, usize) {
    let (width, leading) = sizes.split_last().unwrap_or((&1, &[]));
    (leading.iter().product(), *width)
}

/// Has an elementwise kernel take all its tensors in the order in which the first dense one already lies.
pub(super) fn share_order<'a>(tensors: impl IntoIterator<Item = &'a mut SlotSetup>) {
    let mut tensors = Vec::from_iter(tensors);
    tensors.iter_mut().for_each(|tensor| tensor.separable = tensor.sizes().len());
    let is_repeated = |tensor: &SlotSetup| {
        tensor.sizes().iter().zip(tensor.strides()).any(|(&size, &stride)| size > 1 && stride == 0)
    };
    if let Some(order) = tensors.iter().find(|tensor| !is_repeated(tensor)).map(|tensor| tensor.order()) {
        tensors.iter_mut().for_each(|tensor| tensor.set_order(&order));
    }
}

/// The nominal arithmetic of a kernel's two passes, at two for each multiply-add.
#[derive(Clone, Copy)]
pub(crate) struct Flops {
    pub forward: u64,
    pub backward: u64,
}

impl Flops {
    /// Those of a product with these sizes. The gradient of each operand is one more such product.
    pub fn of_product(sizes: &[usize], needs_grad: [bool; 2]) -> Self {
        let forward = sizes.iter().fold(2u64, |flops, &size| flops.saturating_mul(size as u64));
        Self { forward, backward: forward.saturating_mul(needs_grad.into_iter().map(u64::from).sum()) }
    }
}

/// Declares view operators that keep their input's elements in row-major order.
macro_rules! same_order {
    ($($operator:ident)*) => {$(
        impl ViewRule for $operator {
            fn view(&self, _: &TensorType, _: usize) -> View {
                View::Reshape
            }
        }
    )*};
}

pub(super) use same_order;

/// The sizes of `tensor`, with `size` along the axis at `position`.
pub(super) fn resized(tensor: &TensorType, position: usize, size: usize) -> Vec<usize> {
    let mut sizes = tensor.sizes();
    sizes[position] = size;
    sizes
}

impl AnyDim {
    /// The share of one of `groups`, if the size is fixed.
    pub(super) fn divided(self, groups: usize) -> Self {
        Self { size: self.fixed().map_or(self.size, |all| AnyDim::from(all / groups.max(1)).size), ..self }
    }
}

impl<'g, T, F> Tensor<'g, T, F> {
    /// This tensor under other spellings of its own types. A method takes a second tensor with bounds like these, rather
    /// than with its own `S` and `E`, because the bounds give the better compile errors.
    pub(super) fn same<S: Shape, E: Element>(self) -> Tensor<'g, S, E>
    where
        T: SameAxes<S>,
        F: SameElement<E>,
    {
        Tensor::assume(self.into())
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// This tensor with the axes `T`, which a bound of the caller has shown it to have, though not in words that a checked
    /// call can use. It adds no node, and `build()` still checks the call.
    pub(super) fn seen_as<T: Shape>(self) -> Tensor<'g, T, E> {
        Tensor::assume(self.erase())
    }

    /// The sizes of its axes, be they fixed or variable.
    pub(super) fn dims(self) -> DimsOf<S> {
        DimsOf::new(self.erase().dims())
    }

    /// Records a mistake, and gives a placeholder.
    #[track_caller]
    pub(super) fn fail(self, kind: ErrorKind, message: String) -> Self {
        Self::assume(self.erase().fail(kind, message))
    }

    /// Declares the `weight` and the `bias` of a layer on this tensor, in its element type. Without `init`, both start
    /// as in PyTorch, from the product of the weight's sizes after the first; with it, the bias starts at zero.
    #[track_caller]
    pub(super) fn parameters<W: Shape, A: Axis>(
        self,
        weight: Vec<AnyDim>,
        bias: Option<Dim<A>>,
        init: Option<Init>,
    ) -> WeightAndBias<'g, W, A, E> {
        let default =
            Init::layer_default(weight.iter().skip(1).filter_map(AnyDim::fixed).fold(1, usize::saturating_mul));
        let weight = self.graph().weight("weight", DimsOf::new(weight), init.unwrap_or(default)).cast();
        let Some(bias) = bias else { return (weight, None) };
        (weight, Some(self.graph().weight("bias", (bias,), init.map_or(default, |_| Init::zeros())).cast()))
    }
}

type WeightAndBias<'g, W, A, E> = (Tensor<'g, W, E>, Option<Tensor<'g, (A,), E>>);

/// Checks that `axes` are different axes of `tensor`.
pub(super) fn check_axes(tensor: &TensorType, axes: &[usize]) -> Result<()> {
    axes.iter().try_for_each(|&axis| tensor.axis(axis).map(drop))?;
    ensure!(crate::task::layout::are_distinct(axes), Size, "the axes {axes:?} must all differ");
    Ok(())
}

/// The axes of `tensor` that a reduction over `axes` leaves.
pub(super) fn without<'a>(tensor: &'a TensorType, axes: &[usize]) -> Result<Vec<&'a Extent>> {
    check_axes(tensor, axes)?;
    Ok((0..tensor.rank()).filter(|axis| !axes.contains(axis)).map(|axis| &tensor.axes()[axis]).collect())
}

/// Checks a probability, or another share of a whole.
pub(super) fn check_share(name: &str, share: f32) -> Result<()> {
    ensure!((0.0..=1.0).contains(&share), Setting, "the {name} is {share}, but must lie between 0 and 1");
    Ok(())
}

/// Declares a struct of attributes that can be saved, with a constructor `new` that takes each of them.
macro_rules! attributes {
    ($(#[$meta:meta])* pub struct $operator:ident { $($(#[$about:meta])* pub $field:ident: $type:ty,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $operator { $($(#[$about])* pub $field: $type,)+ }

        impl $operator {
            /// The operator with these attributes.
            pub fn new($($field: $type),+) -> Self {
                Self { $($field),+ }
            }
        }
    };
}

/// Declares the attributes of an operator that works along one axis.
macro_rules! along_axis {
    ($(#[$documentation:meta])* $operator:ident) => {
        attributes! {
            $(#[$documentation])*
            #[derive(Copy)]
            pub struct $operator {
                /// The position of the axis.
                pub axis: usize,
            }
        }
    };
}

/// Declares the attributes of an operator that works over several axes.
macro_rules! over_axes {
    ($(#[$documentation:meta])* $operator:ident) => {
        attributes! {
            $(#[$documentation])*
            pub struct $operator {
                /// The positions of the axes.
                pub axes: Vec<usize>,
            }
        }
    };
}

/// The example in the documentation of an elementwise method: the argument, the call and the result.
macro_rules! example {
    ($x:literal, $call:expr, $y:literal) => {
        concat!(
            "\n```\n# use slotgrad::prelude::*;\n# let g = GraphBuilder::new();\n",
            concat!("let y = g.constant((), &[", stringify!($x), "f32]).", stringify!($call), ".output();\n"),
            "# let mut session = Session::inference(g.build()?).build()?;\n",
            concat!("assert!((session.predict(&Feed::new(), y)?[0] - ", stringify!($y), ").abs() < 1e-4);\n"),
            "# Result::<()>::Ok(())\n```"
        )
    };
}

/// An elementwise method for each variant of an operator that is an enum, with the argument and the result of its example.
macro_rules! variant_methods {
    ($operator:ident: $($(#[$documentation:meta])* $method:ident $variant:ident, $x:literal => $y:literal;)*) => {$(
        $(#[$documentation])*
        #[doc = example!($x, $method(), $y)]
        #[track_caller]
        pub fn $method(self) -> Self
        where
            E: Float,
        {
            $operator::$variant.call(self.graph()).x(self).finish()
        }
    )*};
}

/// The example in the documentation of a method: its axes, lines that end with `let y`, and the values of `y`.
macro_rules! listing {
    ($($axis:ident)*; $($line:literal)+ => $values:literal) => {
        concat!(
            "\n```\n# use slotgrad::prelude::*;\n",
            $("# axes!(", stringify!($axis), ");\n",)*
            "# let g = GraphBuilder::new();\n",
            $($line, "\n",)+
            "# let y = y.to_f32().output();\n# let y = Session::inference(g.build()?).build()?.predict(&Feed::new(), y)?.to_vec();\n",
            "# let is_near = |y: &[f32], near: &[f32]| y.len() == near.len() && y.iter().zip(near).all(|(y, near)| (y - near).abs() < 1e-3);\n",
            concat!("assert!(is_near(&y, &", $values, "));\n"),
            "# Result::<()>::Ok(())\n```"
        )
    };
}

/// Evaluates `body` with `word` as the unsigned integer of an element's size, for kernels that only move elements.
macro_rules! as_words {
    ($element:expr, |$word:ident| $body:expr) => {
        as_words!(@sizes $element, $word, $body, 1 u8, 2 u16, 4 u32, _ u64)
    };
    (@sizes $element:expr, $word:ident, $body:expr, $($bytes:tt $type:ty),*) => {
        match $element.bytes() {
            $($bytes => {
                type $word = $type;
                $body
            })*
        }
    };
}

pub(super) use {along_axis, as_words, attributes, example, listing, over_axes, variant_methods};
