//! What it takes to write an operator: signatures, kernels, and the views that a kernel has of its slots.
//!
//! Start at [`#[operator]`](macro@crate::operator).

pub(crate) mod arguments;
pub(crate) mod attributes;
mod cpu;
pub(crate) mod element;
pub(crate) mod erased;
mod facts;
pub(crate) mod frame;
pub(crate) mod fusion;
pub(crate) mod inference;
pub(crate) mod kind;
pub(crate) mod layout;
pub(crate) mod operator;
pub(crate) mod pattern;
pub(crate) mod setup;
pub(crate) mod signature;
pub(crate) mod span;
pub(crate) mod tensor_type;
pub(crate) mod views;

pub use arguments::{Mode, Random, StepCount};
pub use cpu::{Cpu, Matrix};
pub(crate) use element::{Element, ElementType};
pub use erased::DynOperator;
pub(crate) use facts::{Bags, Mask, Need};
pub use facts::{Linearity, Mixing, Reduced, SlotAxis};
pub use fusion::{Fused, Member, Pair, Value};
pub use inference::OutputSizes;
pub use kind::DeviceKind;
pub use layout::View;
pub use operator::{Backward, BackwardKernel, Forward, Kernel, OldAttributes, Operator, Rules, Setup, Sizes, ViewRule};
pub use setup::{HiddenSetup, SlotSetup};
pub use signature::{Arity, Permission, Role, Signature, Slot, TaskSignature};
pub use slotgrad_kernels::{BlockType, Floats, Store, Target};
pub use tensor_type::{Extent, TensorType};
pub use views::{OptionalView, SlotView, VariadicView};
