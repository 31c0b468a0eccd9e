//! The nodes that are part of a graph's language, and not operators: gradients and loops. They have no kernels, and the
//! passes of `transform` replace them.

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use super::Node;
use crate::error::{bail, ensure};
use crate::task::attributes::Tree;
use crate::task::erased::AnyOperator;
use crate::task::inference::Inferred;
use crate::task::tensor_type::Axes;
use crate::task::{DynOperator, ElementType, Role, Signature, Slot, TensorType, View};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Construct {
    /// `(y, seed, x) -> gradient`: multiplies each `y` by its `seed`, sums everything, and gives the gradient of that
    /// sum with respect to each `x`. If there is a single `y` and it is a scalar, the seed may be left out.
    Gradient,
    /// `(like) -> gradient`: a placeholder for the gradient that will arrive at a [`Graft`](Self::Graft). The nodes
    /// that depend on the placeholder are called the *recipe*. They are copied, with the real gradient in its place,
    /// each time that the graft is differentiated.
    Incoming,
    /// `(value, x, incoming, gradient) -> y`: attaches a custom gradient to a value, for `with_gradient`. In forward,
    /// `y` equals `value`. In backward, the recipe that leads from `incoming` to `gradient` computes the gradient of
    /// `x`.
    Graft,
    /// `(sequences, firsts) -> (items, carries)`: starts one round of a scan. The `items` are the round's slices of the
    /// `sequences`. The `carries` are the state that passes from round to round, which begins as `firsts`.
    ScanBegin(Scanned),
    /// `(along, items, carries, nexts, results) -> (lasts, stacked)`: ends the round that gave the `items` and the `carries`.
    /// The rounds go `along` this axis of the first sequence.
    ScanEnd(usize),
}

/// How the sequences of a scan are cut into items.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scanned {
    /// For each sequence, the position of the axis that the scan runs along.
    pub axes: Vec<usize>,
    /// An item still has that axis, with the size 1.
    pub keeps_axis: bool,
}

/// The name of each construct, and the names of its input slots and output slots. A leading `~` marks a slot through
/// which no gradient flows.
const SLOTS: [(&str, &[&str], &[&str]); 5] = [
    ("gradient", &["y", "seed", "~x"], &["gradient"]),
    ("incoming_gradient", &["~like"], &["~gradient"]),
    ("with_gradient", &["value", "x", "~incoming", "~gradient"], &["y"]),
    ("scan_begin", &["sequences", "firsts"], &["items", "carries"]),
    ("scan_end", &["~along", "items", "carries", "nexts", "results"], &["lasts", "stacked"]),
];

static SIGNATURES: LazyLock<[Signature; 5]> =
    LazyLock::new(|| SLOTS.map(|(name, inputs, outputs)| Signature::declare(name, 1, untyped(inputs, outputs), &[])));

/// Makes slots with these names that accept any tensors. A leading `~` marks a slot through which no gradient flows.
pub(crate) fn untyped(inputs: &[&str], outputs: &[&str]) -> Vec<Slot> {
    let all = inputs.iter().map(|name| (name, Role::Input)).chain(outputs.iter().map(|name| (name, Role::Output)));
    all.map(|(name, role)| Slot::untyped(name.trim_start_matches('~'), role, !name.starts_with('~'))).collect()
}

impl Construct {
    pub fn signature_named(name: &str) -> Option<&'static Signature> {
        SIGNATURES.iter().find(|signature| signature.name() == name)
    }

    /// Loads a construct from a saved graph. The caller must have checked that `name` is the name of a construct.
    pub fn load(name: &str, attributes: serde_json::Value) -> Result<Self> {
        let invalid = |cause| Error::new(ErrorKind::Format, format!("`{name}`: its attributes are not valid: {cause}"));
        Ok(match name {
            "gradient" => Self::Gradient,
            "incoming_gradient" => Self::Incoming,
            "with_gradient" => Self::Graft,
            "scan_begin" => Self::ScanBegin(serde_json::from_value(attributes).map_err(invalid)?),
            _ => Self::ScanEnd(serde_json::from_value(attributes).map_err(invalid)?),
        })
    }
}

impl From<Construct> for DynOperator {
    fn from(construct: Construct) -> Self {
        Self(Arc::new(construct))
    }
}

impl Node {
    pub fn construct(&self) -> Option<&Construct> {
        self.operator.as_any().downcast_ref()
    }
}

impl AnyOperator for Construct {
    fn signature(&self) -> &'static Signature {
        &SIGNATURES[match self {
            Self::Gradient => 0,
            Self::Incoming => 1,
            Self::Graft => 2,
            Self::ScanBegin(_) => 3,
            Self::ScanEnd(_) => 4,
        }]
    }

    fn infer(&self, given: &[&[&TensorType]]) -> Result<Inferred> {
        let in_slot = |slot: usize| move |tensor: &&TensorType| (slot, TensorType::clone(tensor));
        match (self, given) {
            (Self::Gradient, [y @ [_, ..], seeds, x @ [_, ..], _]) => {
                match (y, seeds) {
                    ([y], []) => {
                        let fix = "reduce it with `sum_all()`, or give `gradient_from` a seed";
                        ensure!(y.rank() == 0, Size, "what is differentiated must be a scalar, but this is {y}: {fix}");
                    }
                    _ => check_pairs("the tensor", y.iter().map(|y| floats_like(y)), "its seed", seeds)?,
                }
                ensure!(x.iter().chain(*y).all(|own| own.element().is_float()), Binding, "only floats have gradients");
                Ok(x.iter().map(|x| (3, floats_like(x))).collect())
            }
            (Self::Incoming, [[like], _]) => Ok([(1, floats_like(like))].into_iter().collect()),
            (Self::Graft, [[value], [x], incoming, gradient, _]) => {
                check_pairs("the tensor", [(*value).clone()], "its gradient", incoming)?;
                check_pairs("an input", [floats_like(x)], "the gradient that it is given", gradient)?;
                ensure!(x.element().is_float(), Binding, "only floats have gradients");
                Ok([value].into_iter().map(in_slot(4)).collect())
            }
            (Self::ScanBegin(scanned), [sequences @ [_, ..], firsts, ..]) if scanned.axes.len() == sequences.len() => {
                let items = sequences.iter().zip(&scanned.axes).map(|(&sequence, &axis)| {
                    let (own, first) = (sequence.axis(axis)?, sequences[0].axis(scanned.axes[0])?);
                    ensure!(
                        own.size() == first.size(),
                        Size,
                        "one sequence has {own}, and another {first}: make them agree"
                    );
                    let mut item = sequence.clone();
                    if scanned.keeps_axis {
                        item.axes[axis].size = 1
                    } else {
                        _ = item.axes.remove(axis)
                    }
                    Ok((2, item))
                });
                items.chain(firsts.iter().map(in_slot(3)).map(Ok)).collect()
            }
            (&Self::ScanEnd(axis), [[along], [_, ..], carries, nexts, results, ..])
                if nexts.len() + results.len() > 0 =>
            {
                check_pairs("a state", carries.iter().map(|&own| own.clone()), "its next value", nexts)?;
                let stacked = results.iter().map(|&result| {
                    let mut all = result.clone();
                    all.axes.insert(0, along.axis(axis)?.clone());
                    all.check_limits().map(|()| (6, all))
                });
                carries.iter().map(in_slot(5)).map(Ok).chain(stacked).collect()
            }
            _ => bail!(Binding, "a slot has too few or too many tensors"),
        }
    }

    fn attributes(&self) -> Result<Tree> {
        let saved = match self {
            Self::ScanBegin(scanned) => Tree::of(scanned),
            Self::ScanEnd(axis) => Tree::of(axis),
            _ => Ok(Tree::Unit),
        };
        Ok(saved.expect("numbers can be saved"))
    }

    fn view(&self, _: &TensorType, _: usize) -> Option<View> {
        self.is_view().then_some(View::Reshape)
    }

    fn is_view(&self) -> bool {
        *self == Self::Graft
    }
}

/// The type of a tensor's gradient.
pub(crate) fn floats_like(tensor: &TensorType) -> TensorType {
    TensorType { element: ElementType::F32, axes: tensor.axes.clone() }
}

/// Fails unless each of the tensors that are `given` has the sizes and the elements of the one that is `wanted`.
fn check_pairs(
    first: &str,
    wanted: impl IntoIterator<Item = TensorType, IntoIter: ExactSizeIterator>,
    second: &str,
    given: &[&TensorType],
) -> Result<()> {
    let wanted = wanted.into_iter();
    ensure!(wanted.len() == given.len(), Binding, "a slot has too few or too many tensors");
    wanted.zip(given).try_for_each(|(wanted, given)| {
        let is_alike = wanted.element() == given.element() && wanted.by_axis() == given.by_axis();
        ensure!(
            is_alike,
            Size,
            "{first} has the axes {}, but {second} is {given}: make them agree",
            Axes(wanted.axes())
        );
        Ok(())
    })
}
