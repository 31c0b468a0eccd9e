//! Operators and kernels behind trait objects, which is all that graphs, plans and devices see of them.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::attributes::Tree;
use super::frame::Frame;
use super::inference::{Inferred, infer};
use super::operator::{Declared, FromFrame, GraphRule};
use super::setup::SetupFrame;
use super::{
    Backward, BackwardKernel, Bags, Cpu, Fused, Kernel, Linearity, Mixing, Need, Operator, Pair, Reduced, Signature,
    SlotAxis, TensorType, View, ViewRule,
};
use crate::error::{bail, ensure};
use crate::{Error, ErrorKind, Result};

/// An operator with its attributes, whose type is known only at run time.
#[derive(Clone)]
pub struct DynOperator(pub(crate) Arc<dyn AnyOperator>);

impl DynOperator {
    /// The operator's signature.
    pub fn signature(&self) -> &'static Signature {
        self.0.signature()
    }

    /// The attributes, if the operator is an `O`.
    pub(crate) fn downcast<O: Operator>(&self) -> Option<&O> {
        self.as_any().downcast_ref()
    }

    pub(crate) fn as_any(&self) -> &dyn Any {
        &*self.0
    }

    /// Whether it is nothing but its definition, on the host too.
    pub(crate) fn is_only_defined(&self) -> bool {
        self.0.definition().is_some() && self.0.host_kernel().is_none()
    }
}

impl<O: Operator> From<O> for DynOperator {
    fn from(operator: O) -> Self {
        operator.erase()
    }
}

impl fmt::Debug for DynOperator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.signature().name())
    }
}

#[allow(missing_docs)]
pub fn erase<O: Operator>(operator: O) -> DynOperator {
    DynOperator(Arc::new(operator))
}

/// The object-safe form of an operator. Most methods forward to `Rules`, where they are documented. The defaults suit
/// the internal nodes, such as gradients and loops, that only the graph passes understand.
pub(crate) trait AnyOperator: Any + Send + Sync {
    fn signature(&self) -> &'static Signature;

    /// Checks the tensors that are `given` for each slot, and gives the types of the outputs.
    fn infer(&self, given: &[&[&TensorType]]) -> Result<Inferred>;

    fn attributes(&self) -> Result<Tree> {
        bail!(Format, "it exists only in a plan")
    }

    fn reduction(&self) -> Option<Reduced> {
        None
    }

    fn mixing(&self, _axis: SlotAxis<'_>) -> Mixing {
        Mixing::Unknown
    }

    fn shared_out(&self) -> Option<&'static str> {
        None
    }

    fn linearity(&self) -> Linearity {
        Linearity::Unknown
    }

    fn is_total(&self) -> bool {
        false
    }

    fn need(&self, _slot: &str) -> Need {
        Need::default()
    }

    fn looks_up(&self) -> Option<Bags> {
        None
    }

    fn skips_rows(&self) -> bool {
        false
    }

    fn only_appends(&self) -> bool {
        false
    }

    /// Whether the operator is differentiable but its host kernel has no backward, so that training must use its
    /// definition.
    fn only_predicts(&self) -> bool {
        false
    }

    fn fuse(&self, _pair: &Pair<'_>) -> Option<Fused> {
        None
    }

    fn is_cheap(&self) -> bool {
        false
    }

    fn doubt(&self) -> Option<String> {
        None
    }

    /// Whether it is a user's operator whose kernel may be run on trial.
    fn is_tried_at_first_use(&self) -> bool {
        false
    }

    fn has_surrogate_gradient(&self) -> bool {
        false
    }

    fn graph_rule(&self) -> Option<GraphRule> {
        None
    }

    /// `None` unless the operator is a view.
    fn view(&self, _input: &TensorType, _output: usize) -> Option<View> {
        None
    }

    fn is_view(&self) -> bool {
        false
    }

    fn host_kernel(&self) -> Option<Instantiate> {
        None
    }

    fn has_kernel_on(&self, _cpu: &Cpu) -> bool {
        false
    }

    fn definition(&self) -> Option<RecordFn> {
        None
    }

    fn derivative(&self) -> Option<RecordFn> {
        None
    }
}

/// One of an operator's two tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    Forward,
    Backward,
}

pub(crate) trait AnyKernel: Any + Send {
    /// The frame's device is of the kind that the kernel was made for.
    fn run(&mut self, pass: Pass, frame: Frame<'_, dyn Any>) -> Result<()>;
    fn flops(&self, pass: Pass) -> u64;
}

/// What the planner asks of a device: its kernels.
pub(crate) trait Processor {
    fn has_kernel(&self, operator: &DynOperator) -> bool;
    fn kernel(&self, operator: &DynOperator, frame: SetupFrame<'_>) -> Result<Box<dyn AnyKernel>>;

    fn narrow_storage(&self) -> NarrowStorage;

    /// Whether computing a cheap value again takes so little of a step's time that it is done even where memory is ample.
    fn recomputes_freely(&self) -> bool;
}

/// Whether a device stores activations as `bf16`, and how its kernels get at them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NarrowStorage {
    None,
    /// Most are widened for their kernels, in strips of so many elements, which the caches hold.
    InStrips(usize),
    /// The kernels read and write them as they are.
    #[cfg(feature = "cuda")]
    Direct,
}

impl NarrowStorage {
    pub fn strip(self) -> Option<usize> {
        if let Self::InStrips(elements) = self { Some(elements) } else { None }
    }
}

impl Processor for Cpu {
    fn narrow_storage(&self) -> NarrowStorage {
        let narrows = self.engine.precision() == slotgrad_kernels::Precision::Bf16 && !self.is_interpreter();
        if narrows { NarrowStorage::InStrips(self.threads() << 16) } else { NarrowStorage::None }
    }

    fn recomputes_freely(&self) -> bool {
        true
    }

    fn has_kernel(&self, operator: &DynOperator) -> bool {
        operator.0.has_kernel_on(self) && !(self.prefers_definitions && operator.0.definition().is_some())
    }

    fn kernel(&self, operator: &DynOperator, frame: SetupFrame<'_>) -> Result<Box<dyn AnyKernel>> {
        let Some(instantiate) = operator.0.host_kernel() else { bail!(Kernel, "it has no kernel") };
        instantiate(&*operator.0, frame, self)
    }
}

/// Makes a kernel from an operator and a device of the types that it was written for.
pub(crate) type Instantiate = fn(&dyn Any, SetupFrame<'_>, &dyn Any) -> Result<Box<dyn AnyKernel>>;

/// Calls an operator's definition or derivative. It is given the operator and a builder's call site, whose type this
/// module does not know.
pub type RecordFn = fn(&dyn Any, &mut dyn Any);

/// The ways in which an operator can be computed on the host: as a view, by a kernel, or by its definition. It also
/// holds the operator's derivative, if there is one.
pub struct Host<O> {
    view: Option<fn(&O, &TensorType, usize) -> View>,
    kernel: Option<Instantiate>,
    is_forward_only: bool,
    runs_on: fn(&Cpu) -> bool,
    definition: Option<RecordFn>,
    derivative: Option<RecordFn>,
}

#[allow(missing_docs)]
impl<O: Declared> Host<O> {
    pub fn without_kernel() -> Self {
        Self {
            view: None,
            kernel: None,
            is_forward_only: false,
            runs_on: |_| false,
            definition: None,
            derivative: None,
        }
    }

    pub fn view() -> Self
    where
        O: ViewRule,
    {
        Self { view: Some(O::view), ..Self::without_kernel() }
    }

    /// Whether a device other than the host needs a kernel to run the operator.
    pub(crate) fn needs_kernel(&self) -> bool {
        self.view.is_none() && self.definition.is_none()
    }

    pub fn forward_only<K: Kernel<Op = O, Device = Cpu>>() -> Self {
        Self { kernel: Some(forward_only::<K>()), is_forward_only: true, runs_on: K::runs_on, ..Self::without_kernel() }
    }

    pub fn differentiable<K: BackwardKernel<Op = O, Device = Cpu>>() -> Self {
        Self { kernel: Some(differentiable::<K>()), runs_on: K::runs_on, ..Self::without_kernel() }
    }

    pub fn defined(self, definition: RecordFn) -> Self {
        Self { definition: Some(definition), ..self }
    }

    pub fn derived(self, derivative: RecordFn) -> Self {
        Self { derivative: Some(derivative), ..self }
    }
}

pub(crate) fn forward_only<K: Kernel>() -> Instantiate {
    |operator, frame, device| {
        Instance::<K>::boxed(operator, frame, device, (|_, _, _| bail!(Kernel, "the operator has no backward"), |_| 0))
    }
}

pub(crate) fn differentiable<K: BackwardKernel>() -> Instantiate {
    |operator, frame, device| Instance::<K>::boxed(operator, frame, device, (K::backward, K::backward_flops))
}

/// How to run a kernel's backward, and how to count its arithmetic.
type BackwardPass<K> = (fn(&mut K, Backward<'_, K>, &<K as Kernel>::Device) -> Result<()>, fn(&K) -> u64);

struct Instance<K: Kernel> {
    kernel: K,
    backward: BackwardPass<K>,
}

fn known<T: Any>(value: &dyn Any) -> &T {
    value.downcast_ref().expect("a kernel is found by the types of its operator and its device")
}

impl<K: Kernel> Instance<K> {
    fn boxed(
        operator: &dyn Any,
        frame: SetupFrame<'_>,
        device: &dyn Any,
        backward: BackwardPass<K>,
    ) -> Result<Box<dyn AnyKernel>> {
        let device = known::<K::Device>(device);
        ensure!(
            K::runs_on(device),
            Device,
            "it has no kernel for the device `{device:?}`: choose another device, or write one"
        );
        Ok(Box::new(Self { kernel: K::init(known(operator), FromFrame::from_frame(frame), device)?, backward }))
    }
}

impl<K: Kernel> AnyKernel for Instance<K> {
    fn run(&mut self, pass: Pass, frame: Frame<'_, dyn Any>) -> Result<()> {
        let device = known::<K::Device>(frame.device);
        match pass {
            Pass::Forward => self.kernel.forward(FromFrame::from_frame(frame.on(device)), device),
            Pass::Backward => self.backward.0(&mut self.kernel, FromFrame::from_frame(frame.on(device)), device),
        }
    }

    fn flops(&self, pass: Pass) -> u64 {
        match pass {
            Pass::Forward => self.kernel.flops(),
            Pass::Backward => self.backward.1(&self.kernel),
        }
    }
}

impl<O: Operator> AnyOperator for O {
    fn signature(&self) -> &'static Signature {
        O::signature()
    }

    fn infer(&self, given: &[&[&TensorType]]) -> Result<Inferred> {
        infer(self, given, &|frame| super::Rules::sizes(self, FromFrame::from_frame(frame)))
    }

    fn reduction(&self) -> Option<Reduced> {
        super::Rules::reduction(self)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        super::Rules::mixing(self, axis)
    }

    fn shared_out(&self) -> Option<&'static str> {
        super::Rules::shared_out(self)
    }

    fn linearity(&self) -> Linearity {
        super::Rules::linearity(self)
    }

    fn is_total(&self) -> bool {
        super::Rules::is_total(self)
    }

    fn need(&self, slot: &str) -> Need {
        super::Rules::need(self, slot)
    }

    fn looks_up(&self) -> Option<Bags> {
        super::Rules::looks_up(self)
    }

    fn skips_rows(&self) -> bool {
        super::Rules::skips_rows(self)
    }

    fn only_appends(&self) -> bool {
        super::Rules::only_appends(self)
    }

    fn only_predicts(&self) -> bool {
        O::host().is_forward_only && O::signature().is_differentiable()
    }

    fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
        super::Rules::fuse(self, pair)
    }

    fn is_cheap(&self) -> bool {
        super::Rules::is_cheap(self)
    }

    fn doubt(&self) -> Option<String> {
        super::Rules::doubt(self)
    }

    fn is_tried_at_first_use(&self) -> bool {
        let is_builtin = std::any::type_name::<O>().starts_with(concat!(env!("CARGO_CRATE_NAME"), "::"));
        !is_builtin && O::host().kernel.is_some() && !super::Rules::has_side_effects(self)
    }

    fn has_surrogate_gradient(&self) -> bool {
        super::Rules::has_surrogate_gradient(self)
    }

    fn graph_rule(&self) -> Option<GraphRule> {
        O::GRAPH
    }

    fn view(&self, input: &TensorType, output: usize) -> Option<View> {
        O::host().view.map(|view| view(self, input, output))
    }

    fn is_view(&self) -> bool {
        O::host().view.is_some()
    }

    fn host_kernel(&self) -> Option<Instantiate> {
        O::host().kernel
    }

    fn has_kernel_on(&self, cpu: &Cpu) -> bool {
        (O::host().runs_on)(cpu)
    }

    fn definition(&self) -> Option<RecordFn> {
        O::host().definition
    }

    fn derivative(&self) -> Option<RecordFn> {
        O::host().derivative
    }

    fn attributes(&self) -> Result<Tree> {
        let unsaved = |cause| Error::new(ErrorKind::Format, format!("its attributes cannot be saved: {cause}"));
        Tree::of(self).map_err(unsaved)
    }
}
