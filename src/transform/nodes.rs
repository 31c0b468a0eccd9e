//! The nodes that the passes add, which no graph holds.

use std::sync::{Arc, LazyLock};

use crate::Result;
use crate::graph::construct::{floats_like, untyped};
use crate::graph::{Node, ValueId};
use crate::task::erased::AnyOperator;
use crate::task::inference::Inferred;
use crate::task::{DynOperator, Signature, TensorType, View};

/// `(x) -> y`: any view, with the type of its result.
pub(super) struct Viewed {
    pub view: View,
    pub to: TensorType,
}

impl From<Viewed> for DynOperator {
    fn from(viewed: Viewed) -> Self {
        Self(Arc::new(viewed))
    }
}

impl AnyOperator for Viewed {
    fn signature(&self) -> &'static Signature {
        static SIGNATURE: LazyLock<Signature> =
            LazyLock::new(|| Signature::declare("view", 1, untyped(&["x"], &["y"]), &[]));
        &SIGNATURE
    }

    fn infer(&self, given: &[&[&TensorType]]) -> Result<Inferred> {
        self.view.check(given[0][0], &self.to).map(|()| [(1, self.to.clone())].into_iter().collect())
    }

    fn view(&self, _: &TensorType, _: usize) -> Option<View> {
        Some(self.view.clone())
    }

    fn is_view(&self) -> bool {
        true
    }
}

/// The two nodes that gradients are made of.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gradients {
    Backward,
    Sum,
}

impl From<Gradients> for DynOperator {
    fn from(kind: Gradients) -> Self {
        static BOTH: LazyLock<[DynOperator; 2]> =
            LazyLock::new(|| [Gradients::Backward, Gradients::Sum].map(|kind| DynOperator(Arc::new(kind))));
        BOTH[kind as usize].clone()
    }
}

impl AnyOperator for Gradients {
    fn signature(&self) -> &'static Signature {
        static BOTH: LazyLock<[Signature; 2]> = LazyLock::new(|| {
            let backward = untyped(&["~inputs", "~outputs", "given", "point"], &["terms"]);
            let sum = untyped(&["~of", "terms"], &["total"]);
            [Signature::declare("backward", 1, backward, &[]), Signature::declare("gradient_sum", 1, sum, &[])]
        });
        &BOTH[*self as usize]
    }

    fn infer(&self, given: &[&[&TensorType]]) -> Result<Inferred> {
        Ok(given[0].iter().map(|tensor| (given.len() - 1, floats_like(tensor))).collect())
    }
}

/// The backward task of the node that has computed the `outputs`. What else that task reads, such as saved slots and
/// stashes, follows from that node's signature.
///
/// The node also has a slot `point`, which holds the forward node's outputs unless that node is linear. It records that
/// the terms depend on the point at which the derivative is taken, and so on everything that those outputs depend on.
#[derive(Clone, Copy)]
pub(crate) struct Backward<'n> {
    /// The operands whose gradients are wanted, in the order of their slots, and a term of the gradient of each.
    pub inputs: &'n [ValueId],
    pub terms: &'n [ValueId],
    /// The outputs that a gradient has reached, and those gradients.
    pub outputs: &'n [ValueId],
    pub given: &'n [ValueId],
}

impl<'n> Backward<'n> {
    pub fn of(node: &'n Node) -> Option<Self> {
        match (node.operator.as_any().downcast_ref()?, &node.slots[..]) {
            (Gradients::Backward, [inputs, outputs, given, _, terms]) => Some(Self { inputs, terms, outputs, given }),
            _ => None,
        }
    }

    pub fn given_for(self, output: ValueId) -> Option<ValueId> {
        self.outputs.iter().position(|&own| own == output).map(|position| self.given[position])
    }
}

/// The gradient `of` a value, as the sum of its terms. With none it is zero.
#[derive(Clone, Copy)]
pub(crate) struct GradientSum<'n> {
    pub of: ValueId,
    pub terms: &'n [ValueId],
    pub total: ValueId,
}

impl<'n> GradientSum<'n> {
    pub fn of(node: &'n Node) -> Option<Self> {
        match (node.operator.as_any().downcast_ref()?, &node.slots[..]) {
            (Gradients::Sum, [of, terms, total]) => Some(Self { of: of[0], terms, total: total[0] }),
            _ => None,
        }
    }
}

impl Node {
    /// Whether it is a [`Backward`] or a [`GradientSum`].
    pub fn is_gradient(&self) -> bool {
        self.operator.as_any().is::<Gradients>()
    }
}
