//! The rule of each ONNX operator that can be imported. Each file has a family of them.

mod attention;
mod control;
mod convolution;
mod elementwise;
mod indexing;
mod norms;
mod padding;
mod pooling;
mod products;
mod quantized;
mod recurrent;
mod reductions;
mod resize;
mod shapes;
mod signals;
mod sources;

use super::node::Node;
use super::scope::Item;
use super::value::Value;
use crate::Result;

/// Gives the outputs of a node.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    One(for<'g> fn(&Node<'_, 'g>) -> Result<Value<'g>>),
    Many(for<'g> fn(&Node<'_, 'g>) -> Result<Vec<Value<'g>>>),
    Items(for<'g> fn(&Node<'_, 'g>) -> Result<Vec<Item<'g>>>),
}

type Rules = &'static [(&'static str, Rule)];

const FAMILIES: [Rules; 16] = [
    attention::RULES,
    control::RULES,
    convolution::RULES,
    elementwise::RULES,
    indexing::RULES,
    norms::RULES,
    padding::RULES,
    pooling::RULES,
    products::RULES,
    quantized::RULES,
    recurrent::RULES,
    reductions::RULES,
    resize::RULES,
    shapes::RULES,
    signals::RULES,
    sources::RULES,
];

pub(super) fn rule(operator: &str) -> Option<Rule> {
    FAMILIES.into_iter().flatten().find(|(name, _)| *name == operator).map(|(_, rule)| *rule)
}

/// What the files here have in common.
mod support {
    pub(super) use super::Rule::{Items, Many, One};
    pub(super) use super::Rules;
    pub(super) use crate::error::{bail, ensure};
    pub(super) use crate::onnx::import::context::Context;
    pub(super) use crate::onnx::import::node::{Node, bounded, position, positions};
    pub(super) use crate::onnx::import::patterns::Producer;
    pub(super) use crate::onnx::import::value::{Shape, Value, fixed_shape, product};
    pub(super) use crate::onnx::tensor::Kind;
    pub(super) use crate::ops::fold::Merge;
    pub(super) use crate::ops::formula::Formula;
    pub(super) use crate::{AnyTensor, Result};
}
