#![doc = include_str!("../README.md")]
// What only the trainer calls is unused without it.
#![cfg_attr(target_family = "wasm", allow(dead_code))]

// The macros name the library by its absolute path, here as elsewhere.
extern crate self as slotgrad;

mod array;
pub mod axis;
mod batching;
mod builder;
pub mod check;
pub mod checkpoint;
pub mod cost;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod data;
pub mod device;
pub mod diagnose;
mod discovery;
pub mod distributed;
mod draw;
mod engine;
mod error;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod graph;
#[cfg(feature = "hub")]
pub mod hub;
mod inspect;
pub mod lint;
mod lora;
pub mod manager;
pub mod metrics;
pub mod models;
#[cfg(feature = "onnx")]
pub mod onnx;
pub mod ops;
pub mod optim;
mod plan;
mod ranks;
mod review;
pub mod session;
pub mod task;
pub mod traced;
#[cfg(not(target_family = "wasm"))]
pub mod train;
mod transform;
mod weights;
#[cfg(feature = "wgpu")]
pub mod wgpu;

pub use array::Array;
#[doc(inline)]
pub use axis::{Axis, Shape};
pub use builder::{
    AnyTensor, Call, CallResults, Change, Define, Derive, Dim, Dims, GraphBuilder, GraphCall, GraphResults, Results,
    Slots, State, Tensor,
};
#[doc(inline)]
pub use device::{Device, Precision};
pub use draw::Diagram;
pub use error::{Error, ErrorKind, Result, Shortage};
pub use graph::{Graph, Init, Input, Output, Registry};
#[doc(no_inline)]
pub use half::{bf16, f16};
pub use lora::Lora;
#[doc(inline)]
pub use session::{Compression, Feed, Seeds, Session};
#[doc = include_str!("../docs/custom-operators.md")]
pub use slotgrad_macros::operator;
pub use task::element::{Element, ElementType, Float, Integer, Number, SameElement};
pub use transform::Optimization;
pub use weights::Weights;

/// Has `cargo test` run the code in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/operators.md")]
    struct Operators;
    #[doc = include_str!("../docs/strategies.md")]
    struct Strategies;
    #[doc = include_str!("../docs/devices.md")]
    struct Devices;
    #[doc = include_str!("../docs/tracing.md")]
    struct Tracing;
    #[doc = include_str!("../docs/derivatives.md")]
    struct Derivatives;
    #[doc = include_str!("../docs/memory.md")]
    struct Memory;
    #[doc = include_str!("../docs/formats.md")]
    struct Formats;
    #[doc = include_str!("../docs/data.md")]
    struct Data;
    #[doc = include_str!("../docs/checkpoints.md")]
    struct Checkpoints;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[doc = include_str!("../docs/distributed.md")]
    struct Distributed;
    #[doc = include_str!("../docs/pictures.md")]
    struct Pictures;
    #[doc = include_str!("../docs/diagnosis.md")]
    struct Diagnosis;
    #[doc = include_str!("../docs/from-pytorch.md")]
    struct FromPyTorch;
    // These download models, so `.ci/pretrained` runs them.
    #[cfg(feature = "hub")]
    #[doc = concat!(include_str!("../docs/pretrained.md"), include_str!("../docs/generation.md"))]
    struct Pretrained;
}

/// What a program that builds and trains a model needs: `use slotgrad::prelude::*;`.
pub mod prelude {
    #[doc(no_inline)]
    pub use crate::{
        Compression, Device, Dim, Feed, Graph, GraphBuilder, Init, Input, Lora, Output, Result, Seeds, Session, Tensor,
        Weights, axes,
        axis::EndsWith,
        distributed::Parallel,
        lint::Lint,
        ops::{Attend, Cache, Classes, Dense, Filters, MultiHead, Norm, Recurrence, RunningNorm, Window},
        optim::{Adagrad, Adam, AdamW, LazyAdam, RmsProp, Schedule, Sgd},
        session::phase::{Inference, Training},
    };
    #[doc(hidden)]
    pub use crate::{
        session::unchecked::{UncheckedStep as _, UncheckedWalk as _},
        traced::trace::UncheckedTrace as _,
    };
}

/// What the code that `#[operator]` generates refers to. None of it is a stable interface.
#[doc(hidden)]
pub mod __private {
    pub use crate::axis::sealed::{AxisOrShape, Unmet};
    pub use crate::builder::call::{
        Bound, Call, SizeOperand, StateList, StateOperand, TensorList, TensorOperand, Unbound,
    };
    pub use crate::builder::define::{Handle, Handles, Typed, define, derive};
    pub use crate::task::erased::{Host, RecordFn, erase};
    pub use crate::task::frame::Frame;
    pub use crate::task::inference::SizesFrame;
    pub use crate::task::operator::{Declared, FromFrame};
    pub use crate::task::pattern::{ElementKind, ElementPattern, Term, TermKind};
    pub use crate::task::setup::SetupFrame;
    pub use crate::task::signature::{Argument, Flag};
    pub use crate::task::views::{
        GradientAddable, GradientReadable, GradientWritable, Permitted, Readable, Refused, Use, Writable,
    };

    pub mod elements {
        pub use core::primitive::{bool, f32, i32, i64, u8};

        pub use half::{bf16, f16};
    }
}
