//! The traits of an operator and its kernels.

use std::any::Any;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::attributes::Tree;
use super::erased::{DynOperator, Host};
use super::frame::Frame;
use super::inference::SizesFrame;
use super::setup::SetupFrame;
use super::{Bags, DeviceKind, Fused, Linearity, Mixing, Need, Pair, Reduced, Signature, SlotAxis, TensorType, View};
use crate::error::bail;
use crate::{Error, ErrorKind, Result};

/// A type of attributes with a signature. [`#[operator]`](macro@crate::operator) implements this.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an operator",
    note = "declare its signature with `#[operator({Self}, name = \"..\")]`"
)]
pub trait Operator: Rules {
    /// The signature as a value.
    fn signature() -> &'static Signature;

    #[doc(hidden)]
    fn host() -> Host<Self>;

    /// Wraps the operator in a `DynOperator`. The macro implements this for each operator, instead of one generic
    /// function, so that the operator's code is compiled once, in its own crate.
    #[doc(hidden)]
    fn erase(self) -> DynOperator;
}

/// The structs that `#[operator]` generates, each with a field for every slot.
#[allow(missing_docs)]
pub trait Declared: Serialize + DeserializeOwned + Send + Sync + 'static {
    type Sizes<'a>: FromFrame<SizesFrame<'a>>;
    type Setup<'a>: FromFrame<SetupFrame<'a>>;
    type Forward<'a, D: DeviceKind>: FromFrame<Frame<'a, D>>;
    type Backward<'a, D: DeviceKind>: FromFrame<Frame<'a, D>>;
}

/// A generated struct, filled by taking each slot off a frame in turn.
#[allow(missing_docs)]
pub trait FromFrame<F> {
    fn from_frame(frame: F) -> Self;
}

/// What [`Rules::sizes`] takes: a [`TensorType`] for each bound slot and an [`OutputSizes`](super::OutputSizes) for
/// each output, in fields named after the slots.
pub type Sizes<'a, O> = <O as Declared>::Sizes<'a>;

/// What [`Kernel::init`] takes: a [`SlotSetup`](super::SlotSetup) for each tensor and a
/// [`HiddenSetup`](super::HiddenSetup) for each scratch and stash, in fields named after the slots.
pub type Setup<'a, K> = <<K as Kernel>::Op as Declared>::Setup<'a>;

/// What [`Kernel::forward`] takes: a [`SlotView`](super::SlotView) for each slot, and the run-time arguments.
pub type Forward<'a, K> = <<K as Kernel>::Op as Declared>::Forward<'a, <K as Kernel>::Device>;

/// What [`BackwardKernel::backward`] takes: the same fields as [`Forward`], with the inferred backward permissions.
pub type Backward<'a, K> = <<K as Kernel>::Op as Declared>::Backward<'a, <K as Kernel>::Device>;

/// What a signature cannot say. Add `rules` to `#[operator(..)]` to implement this yourself.
pub trait Rules: Declared {
    #[doc(hidden)]
    const GRAPH: Option<GraphRule> = None;

    /// Checks the attributes against the inputs' sizes, and states the sizes of outputs that the signature leaves open.
    /// The ranks, element types and tied sizes have been checked already.
    fn sizes(&self, _sizes: Sizes<'_, Self>) -> Result<()> {
        Ok(())
    }

    /// Whether the first output is a sum or a mean over the axes that it lacks. It decides how micro-batches are weighted.
    fn reduction(&self) -> Option<Reduced> {
        None
    }

    /// What the operator does along one axis of an operand. Where it does not say, a session that cuts a batch into
    /// micro-batches tries the kernel once, to see whether one sample changes the results of another.
    fn mixing(&self, _axis: SlotAxis<'_>) -> Mixing {
        Mixing::Unknown
    }

    /// The slot of a weight whose first axis is that of the layer's outputs. Ranks that each have a
    /// [replica](crate::Tensor::replicate) of the input then share those outputs out, rather than each compute them all.
    fn shared_out(&self) -> Option<&'static str> {
        None
    }

    /// In which operands the operator is linear.
    fn linearity(&self) -> Linearity {
        Linearity::Unknown
    }

    /// Whether any finite operands give finite results and slopes, which follow a small change of an operand only a little. An
    /// activation does, and a logarithm or a division does not. The planner may then give the operator zeros at positions
    /// that are masked out later, and in [`Precision::Bf16`](crate::Precision::Bf16) store its tensors as `bf16`.
    fn is_total(&self) -> bool {
        matches!(self.linearity(), Linearity::Sum | Linearity::Product | Linearity::Affine)
    }

    #[doc(hidden)]
    fn need(&self, _slot: &str) -> Need {
        Need::default()
    }

    /// `Some` if the operator looks up its first operand, the ids, in its second, a table. The value says how the rows
    /// that it finds are combined.
    #[doc(hidden)]
    fn looks_up(&self) -> Option<Bags> {
        None
    }

    /// Whether its kernel can skip the rows whose results are not needed. The kernel gets the mask of needed rows
    /// together with its first operand.
    #[doc(hidden)]
    fn skips_rows(&self) -> bool {
        false
    }

    /// Whether its kernel only appends to its states, never overwriting what earlier calls wrote, and writes only
    /// finite values.
    #[doc(hidden)]
    fn only_appends(&self) -> bool {
        false
    }

    /// Offers one operator in place of two, where a tensor goes from the first to the second and nowhere else. It is
    /// asked of both, so `self` may be either. The planner declines an offer that would lose a value or change a type,
    /// or for which the device has no kernel.
    fn fuse(&self, _pair: &Pair<'_>) -> Option<Fused> {
        None
    }

    /// Whether forward costs about as little as reading its input, as an activation or a norm does. The planner may
    /// then compute the output again in backward rather than keep it.
    fn is_cheap(&self) -> bool {
        false
    }

    /// Says what is odd about the attributes and how to fix it, if they are allowed but almost surely a slip. A training
    /// session gives the text as a [warning](crate::lint).
    fn doubt(&self) -> Option<String> {
        None
    }

    /// Whether backward is meant to differ from the slope of forward, as that of a straight-through estimator does. A
    /// debug build then does not compare the two at the kernel's first use.
    fn has_surrogate_gradient(&self) -> bool {
        false
    }

    /// Whether the kernel acts on something outside its slots, such as a log or a counter. A debug build then does not
    /// run it on trial at its first use.
    fn has_side_effects(&self) -> bool {
        false
    }

    /// Makes today's attributes from those that an older `version` of the operator saved.
    fn upgrade(old: OldAttributes) -> Result<Self> {
        bail!(Format, "its attributes of version {} cannot be upgraded: implement `Rules::upgrade`", old.version)
    }
}

/// What a whole graph must meet if it has a certain operator. Operators can share a rule, which runs once.
pub struct GraphRule {
    pub(crate) name: &'static str,
    /// It is given the graph's data, whose type this module does not know.
    pub(crate) check: fn(&dyn Any) -> Result<()>,
}

/// The attributes that an older version of an operator saved.
#[derive(Debug)]
pub struct OldAttributes {
    pub(crate) version: u32,
    pub(crate) value: Tree,
}

impl OldAttributes {
    /// The version that saved them.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Reads them as the type that they had then.
    pub fn parse<T: DeserializeOwned>(self) -> Result<T> {
        let invalid = |cause| Error::new(ErrorKind::Format, format!("its attributes are not valid: {cause}"));
        T::deserialize(self.value).map_err(invalid)
    }
}

/// The rule of an operator declared with `view`, which needs no kernel.
pub trait ViewRule: Declared {
    /// How the output at position `output` looks at `input`.
    fn view(&self, input: &TensorType, output: usize) -> View;
}

/// The code that runs an operator on one kind of device, and whatever it keeps between calls.
///
/// A plan makes one value of this type for each use of the operator, at fixed sizes.
pub trait Kernel: Sized + Send + 'static {
    /// The operator.
    type Op: Declared;
    /// The kind of device: [`Cpu`](super::Cpu), or `cuda::Cuda`.
    type Device: DeviceKind;

    /// Prepares for tensors of the sizes in `setup`. Here a kernel asks for layouts, and sizes its scratch and stash.
    fn init(op: &Self::Op, setup: Setup<'_, Self>, device: &Self::Device) -> Result<Self>;

    /// Computes the outputs.
    fn forward(&mut self, slots: Forward<'_, Self>, device: &Self::Device) -> Result<()>;

    /// Whether this kernel can run on `device`. On a host where it cannot, the operator's definition runs instead.
    /// Otherwise, building a session there is an error.
    fn runs_on(_device: &Self::Device) -> bool {
        true
    }

    /// The arithmetic of one `forward`, at two for each multiply-add, from which a profile works out its rate. It is 0
    /// for a kernel whose time goes into moving memory.
    fn flops(&self) -> u64 {
        0
    }
}

/// The backward of a differentiable operator's [`Kernel`].
pub trait BackwardKernel: Kernel {
    /// Adds to the gradients of inputs and weights, given those of the outputs.
    fn backward(&mut self, slots: Backward<'_, Self>, device: &Self::Device) -> Result<()>;

    /// [`flops`](Kernel::flops) for one `backward`, with the gradients that are needed.
    fn backward_flops(&self) -> u64 {
        0
    }
}
