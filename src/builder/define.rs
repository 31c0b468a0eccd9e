//! What an operator means, written with other operators: its definition, or else its derivative.

use std::any::Any;

use super::{AnyTensor, GraphBuilder, State, Tensor};
use crate::graph::{self, ValueId};
use crate::task::{Mode, Operator};
use crate::{Element, Shape};

/// An operator's bound slots as tensors, in fields named after the slots, and its [`Mode`] if it takes one.
///
/// - An `Axis` parameter `In` is an axis that the operator's own code calls `Self::In`.
/// - A `Shape` parameter is [`AnyShape`](crate::axis::AnyShape). If axes follow it in any slot, as in `(L, In)`, all
///   its axes are merged into the one axis `Self::L`.
/// - A `Float` is `f32` and an `Integer` is `i64`, as a kernel sees them. A slot with any other element parameter is an
///   [`AnyTensor`].
/// - A size slot is a tensor of zeros with those sizes.
///
/// Every size is fixed, since a definition is expanded for each plan.
pub type Slots<'g, O> = <O as Typed>::Slots<'g>;

/// An operator's outputs as tensors, typed as its [`Slots`] are: one tensor, or a tuple in the signature's order.
pub type Results<'g, O> = <O as Typed>::Results<'g>;

/// The meaning of an operator that is declared `defined`, in ordinary model code.
///
/// That is all that it needs to run on every device and to have derivatives of every order. A kernel only makes it faster.
///
/// ```
/// use serde::{Deserialize, Serialize};
/// use slotgrad::{Define, Results, Slots, operator, prelude::*};
///
/// #[derive(Serialize, Deserialize)]
/// struct Mish;
///
/// #[operator(Mish, name = "acme.mish", defined)]
/// struct MishCall<S: Shape> {
///     #[input]
///     x: Tensor<S>,
///     #[output]
///     y: Tensor<S>,
/// }
///
/// impl Define for Mish {
///     fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
///         t.x * t.x.softplus(1.0).tanh()
///     }
/// }
///
/// # fn main() -> Result<()> {
/// let g = GraphBuilder::new();
/// let x = g.constant((), &[0.0]);
/// let slope = Mish.call(&g).x(x).finish().gradient(x)?.output();
/// assert!((Session::inference(g.build()?).build()?.predict(&Feed::new(), slope)?[0] - 0.6).abs() < 1e-6);
/// # Ok(())
/// # }
/// ```
pub trait Define: Typed {
    /// Computes the outputs. It may declare constants, but no input, weight or state.
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self>;
}

/// The derivative of an operator that is declared `derived`, in ordinary model code.
///
/// It gives derivatives of every order to an operator that has kernels and no definition. One that is
/// [linear](crate::task::Rules::linearity) does not need it.
pub trait Derive: Typed {
    /// How fast the outputs change while one slot does. An output without a gradient is given back as it came.
    fn derive<'g>(&self, change: Change<'g, Self>) -> Results<'g, Self>;
}

/// A change of one slot, which [`Derive::derive`] is asked about.
#[non_exhaustive]
pub struct Change<'g, O: Typed> {
    /// The name of the slot.
    pub slot: &'static str,
    /// The operands.
    pub t: Slots<'g, O>,
    /// The operands again, except that the changing slot holds its rate of change (its tangent) instead of its value.
    pub dt: Slots<'g, O>,
    /// The outputs.
    pub y: Results<'g, O>,
}

/// The types that `#[operator]` generates for an operator that is `defined` or `derived`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not declared to have a definition or a derivative",
    note = "add `defined` to `#[operator(..)]` for `Define`, or `derived` for `Derive`"
)]
#[allow(missing_docs)]
pub trait Typed: Operator {
    type Slots<'g>;
    type Results<'g>;

    fn slots(all: Handles<'_>) -> Self::Slots<'_>;
    fn results(all: Handles<'_>) -> Self::Results<'_>;
    fn list<'g>(results: Self::Results<'g>) -> Vec<Vec<AnyTensor<'g>>>;
}

/// A builder with a stand-in for each tensor of one node, in which a definition or a derivative is recorded.
pub(crate) struct NodeBuilder {
    pub builder: GraphBuilder,
    pub slots: graph::Slots,
    pub mode: Mode,
    /// For a derivative: the name of the slot that changes, and all slots with the change in that one.
    pub change: Option<(&'static str, graph::Slots)>,
    /// What has been recorded for each output slot. `None` follows from a mistake.
    pub results: Vec<Vec<Option<ValueId>>>,
}

/// The stand-ins of a node, by the position of their slots.
#[derive(Clone, Copy)]
pub struct Handles<'g>(&'g NodeBuilder, &'g graph::Slots);

#[allow(missing_docs)]
impl<'g> Handles<'g> {
    pub fn get<H: Handle<'g>>(self, slot: usize) -> H {
        H::of(&Vec::from_iter(
            self.1[slot].iter().map(|&value| AnyTensor { graph: &self.0.builder, value: Some(value) }),
        ))
    }

    pub fn mode(self) -> Mode {
        self.0.mode
    }
}

/// The tensors of one slot.
#[allow(missing_docs)]
pub trait Handle<'g>: Sized {
    fn of(tensors: &[AnyTensor<'g>]) -> Self;
    fn list(self) -> Vec<AnyTensor<'g>>;
}

impl<'g> Handle<'g> for AnyTensor<'g> {
    fn of(tensors: &[Self]) -> Self {
        tensors[0]
    }

    fn list(self) -> Vec<Self> {
        vec![self]
    }
}

impl<'g, S: Shape, E: Element> Handle<'g> for Tensor<'g, S, E> {
    fn of(tensors: &[AnyTensor<'g>]) -> Self {
        Self::assume(tensors[0])
    }

    fn list(self) -> Vec<AnyTensor<'g>> {
        vec![self.into()]
    }
}

impl<'g, S: Shape, E: Element> Handle<'g> for State<'g, S, E> {
    fn of(tensors: &[AnyTensor<'g>]) -> Self {
        Self(Tensor::of(tensors))
    }

    fn list(self) -> Vec<AnyTensor<'g>> {
        vec![self.into()]
    }
}

impl<'g, H: Handle<'g>> Handle<'g> for Option<H> {
    fn of(tensors: &[AnyTensor<'g>]) -> Self {
        (!tensors.is_empty()).then(|| H::of(tensors))
    }

    fn list(self) -> Vec<AnyTensor<'g>> {
        self.map(H::list).unwrap_or_default()
    }
}

impl<'g, H: Handle<'g>> Handle<'g> for Vec<H> {
    fn of(tensors: &[AnyTensor<'g>]) -> Self {
        tensors.chunks(1).map(H::of).collect()
    }

    fn list(self) -> Vec<AnyTensor<'g>> {
        self.into_iter().flat_map(H::list).collect()
    }
}

/// Runs `body` on the stand-ins of a [`NodeBuilder`], and stores the tensors that it returns as the site's results.
fn record(site: &mut dyn Any, body: &dyn for<'g> Fn(Handles<'g>) -> Vec<Vec<AnyTensor<'g>>>) {
    let site: &mut NodeBuilder = site.downcast_mut().expect("a meaning is called with a site");
    let own = |tensor: AnyTensor<'_>| tensor.value.filter(|_| std::ptr::eq(tensor.graph, &site.builder));
    let results = body(Handles(site, &site.slots)).into_iter().map(|slot| slot.into_iter().map(own).collect());
    site.results = results.collect();
}

const OWN_OPERATOR: &str = "a meaning is called with its own operator";

#[allow(missing_docs)]
pub fn define<O: Define>(operator: &dyn Any, site: &mut dyn Any) {
    record(site, &|all| O::list(operator.downcast_ref::<O>().expect(OWN_OPERATOR).define(O::slots(all))));
}

#[allow(missing_docs)]
pub fn derive<O: Derive>(operator: &dyn Any, site: &mut dyn Any) {
    record(site, &|all| {
        let (slot, changed) = all.0.change.as_ref().expect("the site of a derivative has a change");
        let change = Change { slot, t: O::slots(all), dt: O::slots(Handles(all.0, changed)), y: O::results(all) };
        O::list(operator.downcast_ref::<O>().expect(OWN_OPERATOR).derive(change))
    });
}
