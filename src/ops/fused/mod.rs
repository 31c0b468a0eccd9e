//! Operators that only the planner makes, each beside the rule that offers it.
//!
//! They never appear in a graph, so they are neither public nor registered. Each is made for the sizes of one plan.
//!
//! They have no definition, so a graph that asks for gradients stays unfused. That is faster, since a second derivative would
//! compute a definition's forward pass again. What they mean is the operators that they replace.

pub(super) mod chain;
pub(super) mod folded_norm;
mod gate;
pub(super) mod head;
mod norm;
mod norm_activation;
mod product;
pub(super) mod softmax;

use slotgrad_kernels::unary::Unary;

use super::unary::Function;
use crate::task::{Fused, Member, Operator, Pair, Store, Target, Value};

/// The rule of the elementwise operators: to become the end of a product or a norm, or else part of a chain.
pub(super) fn elementwise(pair: &Pair<'_>) -> Option<Fused> {
    [product::rule, norm::rule, norm_activation::rule, folded_norm::rule, gate::rule, chain::rule]
        .into_iter()
        .find_map(|rule| rule(pair))
}

/// The function of one tensor that `member` applies, if the kernels know it.
fn function_of(member: Member<'_>) -> Option<Unary> {
    use super::*;
    fn of<O: Operator + Function>(member: Member<'_>) -> Option<Unary> {
        member.operator().map(O::function)
    }
    macro_rules! first_of {
        ($($operator:ty),*) => { [$(of::<$operator>),*].into_iter().find_map(|of| of(member)) };
    }
    first_of!(
        Relu, Sigmoid, Tanh, Gelu, GeluTanh, Silu, Elu, LeakyRelu, Softplus, Clamp, Exp, Log, Sqrt, Rsqrt, Sin, Cos,
        Abs, Neg, AddScalar, SubScalar, MulScalar, DivScalar, PowScalar
    )
}

/// What the second operator of `pair` adds to the first's result, if it is an addition.
fn addend(pair: &Pair<'_>) -> Option<Value> {
    pair.second().operator::<super::Add>()?;
    ["a", "b"].into_iter().filter_map(|slot| pair.second().value(slot)).find(|&value| value != pair.link())
}

/// Whether a fused operator with this function is total. One with a sigmoid does not say so, since no flag then tells that its
/// result is a probability, which must not be rounded.
fn is_total(function: Unary) -> bool {
    function.is_total() && function != Unary::Sigmoid
}

fn is_relu(pair: &Pair<'_>) -> bool {
    pair.second().operator::<super::Relu>().is_some()
}

/// The whole of `target`, to which each later turn adds.
fn next_turn<'a>(target: &'a mut Option<Target<'_>>) -> Option<Target<'a>> {
    target
        .as_mut()
        .map(|target| Target { values: target.values, store: std::mem::replace(&mut target.store, Store::Add) })
}

/// Serialises what is never read back, but tells one fused operator from another in a cost model.
fn described<S: serde::Serializer>(value: &impl std::fmt::Debug, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{value:?}"))
}

/// What serde would put in place of a function, which is never deserialised.
fn relu() -> Unary {
    Unary::Relu
}

/// An offer with the first operator's tensors in the `slots` of the same names, and the second's result as `y`.
fn offer(operator: impl Into<crate::task::DynOperator>, pair: &Pair<'_>, slots: &[&'static str]) -> Fused {
    let fused = Fused::new(operator).bind("y", pair.second().values("y"));
    slots.iter().fold(fused, |fused, slot| fused.bind(slot, pair.first().values(slot)))
}
