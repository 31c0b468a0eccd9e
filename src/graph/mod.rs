//! The erased graph: values, the nodes that compute them, and nothing of the types that built it.

mod analysis;
pub(crate) mod draft;
mod init;
mod json;
pub(crate) mod keys;
mod number_text;
mod registry;

use std::fmt;
use std::sync::Arc;

pub use init::Init;
pub use keys::{Input, Output};
pub use registry::Registry;

use crate::error::{Origin, listed};
use crate::task::inference::infer;
use crate::task::signature::Flag;
use crate::task::{DynOperator, Role, Signature, Slot, TensorType};
use crate::{Error, Result};

/// A checked model, with no data and no device. Clones share it.
///
/// It comes from [`GraphBuilder::build`](crate::GraphBuilder::build) or [`Graph::from_json`], and runs in a
/// [`Session`](crate::Session). `Display` lists its nodes.
#[derive(Clone)]
pub struct Graph(pub(crate) Arc<GraphData>);

pub(crate) type ValueId = usize;

/// Values and nodes are in an order in which each follows all that it uses.
pub(crate) struct GraphData {
    /// Tells this graph's keys from those of any other.
    pub id: u64,
    pub variables: Vec<Variable>,
    pub sources: Vec<Source>,
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<(String, ValueId)>,
}

/// An axis whose size each feed chooses.
pub(crate) struct Variable {
    pub name: String,
    pub max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SizeRef {
    Fixed(usize),
    Variable(usize),
    /// That of an axis of another value.
    Of(ValueId, usize),
}

pub(crate) struct Value {
    /// Its type when every variable is at its largest.
    pub largest: TensorType,
    pub definition: Definition,
}

pub(crate) enum Definition {
    Source(usize),
    /// What a size slot is bound to. It has no data.
    Sizes(Vec<SizeRef>),
    Node(usize),
}

/// A value that no node computes.
pub(crate) struct Source {
    /// With its scope. A constant has none.
    pub name: String,
    pub kind: SourceKind,
    pub sizes: Vec<SizeRef>,
    pub value: ValueId,
    pub origin: Origin,
}

pub(crate) enum SourceKind {
    Input,
    Weight(Init),
    State(Init),
    Constant(Literal),
}

/// The bytes of a constant, aligned for any element type.
#[derive(Clone)]
pub(crate) struct Literal {
    words: Arc<[u64]>,
    len: usize,
}

/// One use of an operator.
#[derive(Clone)]
pub(crate) struct Node {
    pub operator: DynOperator,
    /// The values in each slot of the signature, outputs included.
    pub slots: Vec<Vec<ValueId>>,
    pub origin: Origin,
    /// Selects the node's own random stream.
    pub label: u64,
    /// The block that the user marked for recomputation, if the node is in one.
    pub block: Option<usize>,
}

impl Graph {
    /// The name and type of each input, with variable axes at their largest.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        self.0.described(|kind| matches!(kind, SourceKind::Input))
    }

    /// The name and type of each output, with variable axes at their largest.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        self.0.outputs.iter().map(|(name, value)| (name.as_str(), &self.0.values[*value].largest))
    }

    /// The name and type of each weight.
    pub fn weights(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        self.0.described(|kind| matches!(kind, SourceKind::Weight(_)))
    }

    /// The number of elements in all weights. A shared weight counts once, and running statistics not at all.
    pub fn parameter_count(&self) -> usize {
        self.weights().map(|(_, weight)| weight.count()).sum()
    }
}

impl GraphData {
    fn described(&self, wanted: fn(&SourceKind) -> bool) -> impl Iterator<Item = (&str, &TensorType)> {
        let sources = self.sources.iter().filter(move |source| wanted(&source.kind));
        sources.map(|source| (source.name.as_str(), self.type_of(source)))
    }

    pub fn type_of(&self, source: &Source) -> &TensorType {
        &self.values[source.value].largest
    }

    pub fn source_of(&self, value: ValueId) -> Option<&Source> {
        match self.values[value].definition {
            Definition::Source(source) => Some(&self.sources[source]),
            _ => None,
        }
    }

    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        match self.values[value].definition {
            Definition::Node(node) => Some(&self.nodes[node]),
            _ => None,
        }
    }

    pub fn input_names(&self) -> String {
        listed(self.described(|kind| matches!(kind, SourceKind::Input)).map(|(name, _)| name))
    }
}

impl Node {
    pub fn signature(&self) -> &'static Signature {
        self.operator.signature()
    }

    /// Each value in a slot, with that slot.
    pub fn bindings(&self) -> impl Iterator<Item = (&'static Slot, ValueId)> {
        let slots = self.signature().slots().iter().zip(&self.slots);
        slots.flat_map(|(slot, values)| values.iter().map(move |&value| (slot, value)))
    }

    /// The values that the caller bound.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.bindings().filter(|(slot, _)| slot.role().is_bound()).map(|(_, value)| value)
    }

    /// The inputs and weights.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.bindings().filter(|(slot, _)| slot.role().is_read()).map(|(_, value)| value)
    }

    pub fn outputs(&self) -> impl Iterator<Item = ValueId> {
        self.bindings().filter(|(slot, _)| slot.role() == Role::Output).map(|(_, value)| value)
    }

    /// The values in those slots of a `wanted` role through which a gradient can flow.
    pub fn differentiable(&self, wanted: fn(Role) -> bool) -> impl Iterator<Item = ValueId> {
        self.bindings().filter(move |(slot, _)| wanted(slot.role()) && slot.has_gradient()).map(|(_, value)| value)
    }

    /// Whether backward reads the value in `slot`, given which values need gradients.
    pub fn keeps(&self, slot: &Slot, needs_gradient: &[bool]) -> bool {
        slot.flags.iter().any(|flag| match flag {
            Flag::SavedFor(other) => self.bindings().any(|(slot, value)| slot.name() == other && needs_gradient[value]),
            flag => *flag == Flag::Saved,
        })
    }

    pub fn has_state(&self) -> bool {
        self.bindings().any(|(slot, _)| slot.role() == Role::State)
    }

    /// Checks the operands against the signature, and gives the types of the outputs, slot by slot.
    pub fn infer<'t>(&self, type_of: impl Fn(ValueId) -> &'t TensorType) -> Result<Vec<Vec<TensorType>>> {
        let given = self.signature().slots().iter().zip(&self.slots).map(|(slot, values)| match slot.role() {
            Role::Output => Vec::new(),
            _ => values.iter().map(|&value| type_of(value)).collect(),
        });
        infer(&*self.operator.0, &given.collect::<Vec<_>>())
    }

    /// Whether `inferred` differs from the outputs in nothing but sizes and names.
    pub fn has_outputs_like<'t>(
        &self,
        inferred: &[Vec<TensorType>],
        type_of: impl Fn(ValueId) -> &'t TensorType,
    ) -> bool {
        let kind = |tensor: &TensorType| (tensor.element(), tensor.rank());
        self.outputs().map(|value| kind(type_of(value))).eq(inferred.iter().flatten().map(kind))
    }

    /// Adds the operator's name and the user's line to `error`.
    pub fn blame(&self, error: Error) -> Error {
        error.within(self.signature().name()).at(&self.origin)
    }
}

impl Source {
    /// The variable of each axis that has one.
    pub fn variables(&self) -> impl Iterator<Item = usize> {
        self.sizes.iter().filter_map(|size| match size {
            SizeRef::Variable(variable) => Some(*variable),
            _ => None,
        })
    }
}

impl Literal {
    pub fn new(bytes: &[u8]) -> Self {
        let mut words = vec![0u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self { words: words.into(), len: bytes.len() }
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl SourceKind {
    pub fn word(&self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Weight(_) => "weight",
            Self::State(_) => "state",
            Self::Constant(_) => "constant",
        }
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let graph = &self.0;
        let name = |value: ValueId| match (graph.source_of(value), &graph.values[value].definition) {
            (Some(source), _) if !source.name.is_empty() => source.name.clone(),
            (_, Definition::Sizes(_)) => crate::task::tensor_type::Axes(graph.values[value].largest.axes()).to_string(),
            _ => format!("%{value}"),
        };
        for source in &graph.sources {
            writeln!(f, "{} {}: {}", source.kind.word(), name(source.value), graph.type_of(source))?;
        }
        for node in &graph.nodes {
            let outputs = node.outputs().map(|value| format!("%{value}: {}", graph.values[value].largest));
            let operands = node.bindings().filter(|(slot, _)| slot.role().is_bound());
            let operands = operands.map(|(slot, value)| format!("{}: {}", slot.name(), name(value)));
            let (outputs, operands) = (Vec::from_iter(outputs).join(", "), Vec::from_iter(operands).join(", "));
            writeln!(f, "{outputs} = {}({operands})", node.signature().name())?;
        }
        graph.outputs.iter().try_for_each(|(output, value)| writeln!(f, "output {output} = {}", name(*value)))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
