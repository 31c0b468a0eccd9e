//! Writes an operator that ONNX lacks as its definition, which is recorded here with variable axes.

use super::translation::Translation;
use super::writer::{Name, Size};
use crate::error::{bail, ensure};
use crate::graph::{Definition, GraphData, Node, SourceKind, ValueId};
use crate::task::{Mode, Role, TensorType};
use crate::transform::expand::{DEEPEST, Recorded, is_merged, record_varying};
use crate::{Error, ErrorKind, Result};

impl Translation<'_> {
    pub fn definition(&mut self, node: &Node) -> Result<Vec<Name>> {
        let (recorded, w, signature) = (self.record(node)?, self.w, node.signature());
        let mut inner = Translation::new(w, &recorded.graph, self.depth + 1)?;
        let (mut states, mut leading) = (Vec::new(), None);
        for ((slot, values), stand_ins) in signature.slots().iter().zip(&node.slots).zip(&recorded.slots) {
            for (&value, &stand_in) in values.iter().zip(stand_ins) {
                let mut sizes = self.sizes(value);
                let merged = (slot.role() != Role::State && is_merged(signature, slot))
                    .then(|| sizes.len() + 1 - slot.axes.len());
                if let Some(count) = merged {
                    leading.get_or_insert((value, count));
                    let product = w.product(&sizes[..count]);
                    sizes.splice(..count, [product]);
                }
                inner.bind(
                    stand_in,
                    match slot.role() {
                        Role::Size => w.expand(w.scalar(0f32), &sizes),
                        _ if merged.is_some_and(|count| count != 1) => w.reshape_to(self.value(value), &sizes),
                        _ => self.value(value),
                    },
                );
                sizes.into_iter().enumerate().for_each(|(axis, size)| inner.note_size(stand_in, axis, size));
                states.extend((slot.role() == Role::State).then_some((value, stand_in)));
            }
        }
        inner.run(&recorded.results)?;
        states.into_iter().for_each(|(state, stand_in)| self.bind(state, inner.value(stand_in)));
        node.outputs()
            .zip(&recorded.results)
            .map(|(output, &result)| self.unmerged(&inner, result, output, leading))
            .collect()
    }

    /// A definition's `result` with the axes of the node's output. `leading` is an operand whose first so many axes it sees as one.
    fn unmerged(
        &self,
        inner: &Translation<'_>,
        result: ValueId,
        output: ValueId,
        leading: Option<(ValueId, usize)>,
    ) -> Result<Name> {
        let (found, wanted) = (inner.type_of(result).sizes(), self.type_of(output).sizes());
        if found == wanted {
            return Ok(inner.value(result));
        }
        let tied = leading.filter(|&(operand, count)| {
            [&self.type_of(operand).sizes()[..count], found.get(1..).unwrap_or_default()].concat() == wanted
        });
        let sizes = match tied {
            Some((operand, count)) => {
                Vec::from_iter(self.sizes(operand)[..count].iter().chain(&inner.sizes(result)[1..]).copied().map(Some))
            }
            None => Vec::from_iter(
                wanted
                    .iter()
                    .enumerate()
                    .map(|(axis, &size)| (!self.varies(output, axis)).then_some(Size::Fixed(size))),
            ),
        };
        self.w
            .reshape(inner.value(result), &sizes)
            .ok_or_else(|| needs_fixed_sizes("its result has several variable axes"))
    }

    /// The node's definition, which must be the same at all sizes.
    fn record(&self, node: &Node) -> Result<Recorded> {
        let Some(definition) = node.operator.0.definition() else {
            bail!(
                Unsupported,
                "it has only kernels, and ONNX has nothing like it: declare it `defined`, and implement `Define`"
            )
        };
        ensure!(self.depth < DEEPEST, Graph, "its definition leads back to itself: write it with other operators");
        let varies = |value: ValueId, axis: usize| self.varies(value, axis);
        let record = |type_of: &dyn Fn(ValueId) -> TensorType| {
            let types = Vec::from_iter(node.bindings().map(|(_, value)| (value, type_of(value))));
            let find = |value: ValueId| &types.iter().find(|own| own.0 == value).expect("it is bound").1;
            record_varying(node, definition, (&find, &varies), Mode::Evaluation, None)
        };
        let plain = |value: ValueId| self.type_of(value).clone();
        if node.operands().all(|value| (0..self.type_of(value).rank()).all(|axis| !varies(value, axis))) {
            return record(&plain);
        }
        let recorded = record(&plain).map_err(|error| needs_fixed_sizes(&error.to_string()))?;
        // A definition can read the largest sizes as plain numbers. It then differs at other limits.
        let doubled = |value: ValueId| {
            let mut tensor = plain(value);
            tensor
                .axes
                .iter_mut()
                .enumerate()
                .filter(|(axis, _)| varies(value, *axis))
                .for_each(|(_, own)| own.size *= 2);
            tensor
        };
        let operands = Vec::from_iter(node.operands().map(|value| (value, doubled(value))));
        let find = |value: ValueId| &operands.iter().find(|own| own.0 == value).expect("it is an operand").1;
        let other = node.infer(find).and_then(|outputs| {
            let outputs = Vec::from_iter(node.outputs().zip(outputs));
            record(&|value| {
                outputs.iter().find(|own| own.0 == value).map_or_else(|| doubled(value), |own| own.1.1.clone())
            })
        });
        match other {
            Ok(other) if !are_alike(&recorded.graph.0, &other.graph.0) => {
                Err(needs_fixed_sizes("it differs from one size to another"))
            }
            _ => Ok(recorded),
        }
    }
}

fn needs_fixed_sizes(cause: &str) -> Error {
    let fix =
        "give those axes fixed sizes; in a definition of your own, `dim` and `g.count` can follow a variable size";
    Error::new(
        ErrorKind::Unsupported,
        format!("ONNX lacks it, and its definition cannot be written for variable axes ({cause}): {fix}"),
    )
}

/// Whether two graphs differ in nothing but the limits of their variables.
fn are_alike(a: &GraphData, b: &GraphData) -> bool {
    let nodes = |graph: &GraphData| {
        Vec::from_iter(
            graph
                .nodes
                .iter()
                .map(|node| (node.signature().name(), node.operator.0.attributes().ok(), node.slots.clone())),
        )
    };
    let constants = |graph: &GraphData| {
        Vec::from_iter(graph.sources.iter().filter_map(|own| {
            if let SourceKind::Constant(literal) = &own.kind { Some(literal.bytes().to_vec()) } else { None }
        }))
    };
    let sizes =
        |graph: &GraphData| {
            Vec::from_iter(graph.values.iter().filter_map(|own| {
                if let Definition::Sizes(sizes) = &own.definition { Some(sizes.clone()) } else { None }
            }))
        };
    nodes(a) == nodes(b) && constants(a) == constants(b) && sizes(a) == sizes(b)
}
