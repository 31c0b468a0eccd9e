//! Which initializers are weights. ONNX does not say: exporters keep a model's masks and plain numbers among them too.

use std::collections::{HashMap, HashSet};

use rten_onnx::onnx::NodeProto;

use super::{Model, inner_reads, type_of};
use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Constant,
    /// The matrix of a `MatMul` is held transposed, with a row for each output, as that of any linear layer is.
    Weight {
        is_transposed: bool,
    },
    /// A running statistic of one batch norm.
    Statistic,
}

impl Role {
    pub fn is_transposed(self) -> bool {
        self == Self::Weight { is_transposed: true }
    }
}

/// A node, and the position among its inputs. A graph inside the node has none.
type Use<'m> = (&'m NodeProto, Option<usize>);

fn has_flag(node: &NodeProto, name: &str) -> bool {
    node.attribute.iter().any(|own| own.name.as_deref() == Some(name) && own.i.is_some_and(|value| value != 0))
}

/// Whether what stands there is a layer's weight or bias, however small.
fn is_parameter(&(node, slot): &Use<'_>) -> bool {
    let layers = ["Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "LSTM", "GRU", "RNN"];
    let is_layer = layers.contains(&type_of(node)) || type_of(node).ends_with("Normalization");
    matches!((type_of(node), slot), ("Gather", Some(0)) | ("LSTM" | "GRU" | "RNN", Some(3)))
        || (is_layer && matches!(slot, Some(1 | 2)))
}

/// Whether what stands there says how the operator works, or is only measured or compared.
fn is_setting(&(node, slot): &Use<'_>) -> bool {
    match (type_of(node), slot) {
        (
            "Shape" | "Size" | "Range" | "Less" | "Greater" | "LessOrEqual" | "GreaterOrEqual" | "Equal" | "Floor"
            | "Ceil",
            _,
        ) => true,
        ("Resize" | "Upsample" | "Clip" | "Pad" | "Dropout" | "Pow" | "OneHot" | "CastLike" | "STFT", Some(1..)) => {
            true
        }
        ("RotaryEmbedding", Some(1..)) | ("BatchNormalization" | "Attention", Some(3..)) => true,
        (operator, Some(1..)) => {
            ["QuantizeLinear", "DequantizeLinear", "QLinearConv", "QLinearMatMul"].contains(&operator)
        }
        _ => false,
    }
}

/// The values of which each use meets `is_end`, or only leads to other such values.
fn leading_only_to<'m>(
    nodes: &[&'m NodeProto],
    uses: &HashMap<&'m str, Vec<Use<'m>>>,
    outputs: &[String],
    is_end: impl Fn(&Use<'m>) -> bool,
) -> HashSet<&'m str> {
    let mut found = HashSet::new();
    for name in nodes.iter().rev().flat_map(|node| &node.input).map(String::as_str) {
        let leads_on = |node: &NodeProto| node.output.iter().all(|own| found.contains(&**own) || own.is_empty());
        if !outputs.iter().any(|own| own == name)
            && uses.get(name).is_some_and(|all| all.iter().all(|own| is_end(own) || leads_on(own.0)))
        {
            found.insert(name);
        }
    }
    found
}

/// The role of each initializer that the `nodes` read.
pub(super) fn of_initializers<'m>(model: &'m Model, nodes: &[&'m NodeProto]) -> Result<HashMap<&'m str, Role>> {
    let mut uses = HashMap::<_, Vec<Use<'m>>>::new();
    for &node in nodes {
        let own = node.input.iter().enumerate().map(|(slot, name)| (&**name, Some(slot)));
        own.chain(inner_reads(node).map(|name| (name, None)))
            .for_each(|(name, slot)| uses.entry(name).or_default().push((node, slot)));
    }
    let settings = leading_only_to(nodes, &uses, &model.outputs, is_setting);
    let angles = leading_only_to(nodes, &uses, &model.outputs, |own| {
        is_setting(own) || ["Sin", "Cos"].contains(&type_of(own.0))
    });
    let mut roles = HashMap::new();
    for (name, data) in &model.initializers {
        let (Some(all), Ok(data)) = (uses.get(&**name), data) else { continue };
        let is_statistic = |&(node, slot): &Use<'_>| {
            type_of(node) == "BatchNormalization" && matches!(slot, Some(3 | 4)) && !has_flag(node, "training_mode")
        };
        let is_matrix = |&(node, slot): &Use<'_>| {
            slot == Some(1) && ["MatMul", "Gemm"].contains(&type_of(node)) && !has_flag(node, "transB")
        };
        let (count, is_named) =
            (data.sizes().iter().product::<usize>(), [".weight", ".bias"].iter().any(|ending| name.ends_with(ending)));
        // A vector that only ever becomes angles holds the frequencies of positions.
        let is_frequencies = angles.contains(&**name) && data.sizes().contains(&count) && !is_named;
        let role = match &all[..] {
            _ if !data.kind.held.is_float() || count == 0 || name.is_empty() => Role::Constant,
            [only] if is_statistic(only) && data.sizes().len() == 1 && !model.outputs.contains(name) => Role::Statistic,
            _ if settings.contains(&**name) || is_frequencies => Role::Constant,
            _ if all.iter().any(is_parameter) => {
                Role::Weight { is_transposed: data.sizes().len() == 2 && all.iter().all(is_matrix) }
            }
            _ if (count == 1 && !is_named) || is_mask(data)? => Role::Constant,
            _ => Role::Weight { is_transposed: false },
        };
        roles.insert(&**name, role);
    }
    Ok(roles)
}

/// Whether a tensor that is no layer's weight holds a number by which attention is masked, or no number at all.
fn is_mask(data: &crate::onnx::tensor::Data) -> Result<bool> {
    let (element, bytes) = (data.kind.held, data.bytes()?);
    let values = Vec::from_iter(bytes.chunks(element.bytes()).map(|own| element.read_as_f32(own)));
    let lowest = values.iter().copied().fold(0.0, f32::min);
    let has_two_values = lowest <= -100.0 && values.iter().all(|&value| value == 0.0 || value == lowest);
    Ok(has_two_values || values.iter().any(|value| !(-1e30..1e30).contains(value)))
}
