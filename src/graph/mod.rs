//! The erased graph: a model as plain data, without the Rust types that checked its axes while it was built.
//!
//! A *value* is a tensor of the model, and a *node* is one use of an operator, which computes values from others. A
//! *source* is a tensor that no node computes: an input, a weight, a state or a constant. A *variable* is an axis whose
//! size each feed chooses, up to a limit.

pub(crate) mod analysis;
pub(crate) mod axes;
pub(crate) mod construct;
pub(crate) mod draft;
pub(crate) mod init;
pub(crate) mod json;
pub(crate) mod keys;
pub(crate) mod names;
mod number_text;
pub(crate) mod registry;
pub(crate) mod rewrite;
pub(crate) mod rows;
pub(crate) mod structure;

use std::fmt;
use std::sync::Arc;

pub use init::Init;
pub use keys::{Input, Output};
pub use registry::Registry;
use smallvec::SmallVec;

use crate::error::{Origin, listed};
use crate::task::inference::Inferred;
use crate::task::signature::{Argument, Flag};
use crate::task::{DynOperator, Role, Signature, Slot, TensorType};
use crate::{ElementType, Error, Result};

/// A checked model, with no data and no device. Clones share it.
///
/// It comes from [`GraphBuilder::build`](crate::GraphBuilder::build) or [`Graph::from_json`], and runs in a
/// [`Session`](crate::Session). `Display` lists its nodes.
#[derive(Clone)]
pub struct Graph(pub(crate) Arc<GraphData>);

pub(crate) type ValueId = usize;

/// The contents of a `Graph`. Each node comes after the nodes that compute its operands.
#[derive(Clone)]
pub(crate) struct GraphData {
    /// Tells this graph's keys from those of any other.
    pub id: u64,
    pub variables: Vec<Variable>,
    pub sources: Vec<Source>,
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<(String, ValueId)>,
    /// For each constant that holds statistics of a data set, such as its mean: where the constant was declared, and
    /// the hashes of the rows that it was computed from. This list is not saved with the graph.
    pub fitted: Vec<(Origin, rows::RowSet)>,
}

/// An axis whose size each feed chooses.
#[derive(Clone)]
pub(crate) struct Variable {
    pub name: String,
    pub max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SizeRef {
    Fixed(usize),
    Variable(usize),
    /// The same size as an axis of another value, given as that value and the position of the axis.
    Of(ValueId, usize),
}

#[derive(Clone)]
pub(crate) struct Value {
    /// Its type when every variable is at its largest.
    pub largest: TensorType,
    pub definition: Definition,
}

#[derive(Clone)]
pub(crate) enum Definition {
    Source(usize),
    /// A list of sizes, for a slot that takes sizes instead of a tensor. Such a value has no data.
    Sizes(Vec<SizeRef>),
    Node(usize),
}

/// A value that no node computes.
#[derive(Clone)]
pub(crate) struct Source {
    /// The full name, including the enclosing scopes, as in `encoder.weight`. A constant's name is empty.
    pub name: String,
    pub kind: SourceKind,
    pub sizes: Vec<SizeRef>,
    pub value: ValueId,
    pub origin: Origin,
    /// The narrower type in which a session holds this weight. Whatever reads it gets `f32`. It is not saved.
    pub held: Option<Held>,
}

/// The narrower element type in which a weight is stored.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Held {
    pub element: ElementType,
    /// Whether the user asked for this element type. If so, values of a wider type may be rounded to it.
    pub rounds: bool,
    /// A file is about to give the weight its values.
    pub is_loaded: bool,
}

#[derive(Clone)]
pub(crate) enum SourceKind {
    Input,
    Weight(Init),
    State(Init),
    Constant(Literal),
}

/// The bytes of a constant, aligned for any element type.
#[derive(Clone, Default)]
pub(crate) struct Literal {
    words: Arc<Vec<u64>>,
    len: usize,
}

/// One use of an operator.
#[derive(Clone)]
pub(crate) struct Node {
    pub operator: DynOperator,
    /// The values in each slot of the signature, outputs included.
    pub slots: Slots,
    /// The node's position in the graph. A fused node takes its `id` and its `origin` from the same one of the two
    /// nodes that it replaces.
    pub id: usize,
    pub origin: Origin,
    /// Selects the node's own random stream.
    pub label: u64,
    pub marks: Marks,
}

pub(crate) type Slots = Vec<SmallVec<[ValueId; 2]>>;

/// What the scopes around a node say about it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Marks {
    /// The block that the user marked for recomputation, if the node is in one.
    pub block: Option<usize>,
    /// No gradient flows through the node.
    pub stops_gradient: bool,
    /// The node communicates with other ranks. Their plans may differ from this rank's, so the node must run exactly
    /// once in each pass, whatever this rank's plan would prefer.
    pub is_collective: bool,
    /// The unit that the node belongs to. A unit is a run of nodes whose sharded weights are gathered together. Neither
    /// fusion nor recomputation crosses the ends of a unit, so ranks with different plans still reach their collectives
    /// in the same order.
    pub unit: Option<usize>,
    /// The node gathers a sharded weight that backward needs. It runs again when backward reaches its unit.
    pub gathers_again: bool,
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

    /// The type of a source as it lies in memory.
    pub fn held_type(&self, source: &Source) -> TensorType {
        let tensor = self.type_of(source);
        TensorType { element: source.held.map_or(tensor.element(), |held| held.element), axes: tensor.axes.clone() }
    }

    pub fn source_of(&self, value: ValueId) -> Option<&Source> {
        match self.values[value].definition {
            Definition::Source(source) => Some(&self.sources[source]),
            _ => None,
        }
    }

    /// Whether `value` is a state of floats that starts finite.
    pub fn must_stay_finite(&self, value: ValueId) -> bool {
        let starts_finite = |source: &Source| matches!(source.kind, SourceKind::State(init) if !init.is_infinite());
        self.source_of(value).is_some_and(starts_finite) && self.values[value].largest.element().is_float()
    }

    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        match self.values[value].definition {
            Definition::Node(node) => Some(&self.nodes[node]),
            _ => None,
        }
    }

    /// About as many bytes as the host needs to hold the graph, its constants aside.
    pub fn bookkeeping_bytes(&self) -> usize {
        size_of_val(&self.values[..])
            + self.nodes.iter().map(|node| size_of::<Node>() + size_of_val(&node.slots[..])).sum::<usize>()
            + self
                .sources
                .iter()
                .map(|own| size_of::<Source>() + own.name.len() + size_of_val(&own.sizes[..]))
                .sum::<usize>()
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

    /// The values that were passed to the operator: its inputs, weights, states and sizes.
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

    /// Whether it has no output, and so runs only for what else it does, such as assigning a state.
    pub fn is_effect(&self) -> bool {
        self.outputs().next().is_none()
    }

    /// Puts `new(value)` in the place of each value in the slots of a `wanted` role.
    pub fn replace(&mut self, wanted: fn(Role) -> bool, mut new: impl FnMut(ValueId) -> ValueId) {
        let slots = self.signature().slots().iter().zip(&mut self.slots).filter(|(slot, _)| wanted(slot.role()));
        slots.flat_map(|(_, values)| values).for_each(|value| *value = new(*value));
    }

    /// The values in those slots of a `wanted` role through which a gradient can flow.
    pub fn differentiable(&self, wanted: fn(Role) -> bool) -> impl Iterator<Item = ValueId> {
        self.bindings().filter(move |(slot, _)| wanted(slot.role()) && self.has_gradient(slot)).map(|(_, value)| value)
    }

    pub fn has_gradient(&self, slot: &Slot) -> bool {
        !self.marks.stops_gradient && slot.has_gradient()
    }

    /// Whether backward reads the value in `slot`, given which values need gradients.
    pub fn keeps(&self, slot: &Slot, needs_gradient: &[bool]) -> bool {
        slot.flags.iter().any(|flag| match flag {
            Flag::SavedFor(other) => self.bindings().any(|(slot, value)| slot.name() == other && needs_gradient[value]),
            flag => *flag == Flag::Saved,
        })
    }

    /// Whether it may draw random numbers. A definition can, though its signature does not say so.
    pub fn draws(&self) -> bool {
        self.signature().takes(Argument::Random) || self.operator.is_only_defined()
    }

    pub fn has_state(&self) -> bool {
        self.bindings().any(|(slot, _)| slot.role() == Role::State)
    }

    /// The states that it keeps in one mode and uses in the other, as a batch norm does its running statistics.
    pub fn statistics(&self) -> impl Iterator<Item = ValueId> {
        let states = self.signature().takes(Argument::Mode).then(|| self.bindings()).into_iter().flatten();
        states.filter(|(slot, _)| slot.role() == Role::State).map(|(_, value)| value)
    }

    /// Checks the operands against the signature, and gives the types of the outputs.
    pub fn infer<'t>(&self, type_of: impl Fn(ValueId) -> &'t TensorType) -> Result<Inferred> {
        let types: SmallVec<[_; 8]> = self.operands().map(type_of).collect();
        let mut rest = &types[..];
        let given = self.signature().slots().iter().zip(&self.slots).map(|(slot, values)| {
            let own;
            (own, rest) = rest.split_at(if slot.role().is_bound() { values.len() } else { 0 });
            own
        });
        self.operator.0.infer(&given.collect::<SmallVec<[_; 8]>>())
    }

    /// Whether `inferred` differs from the outputs in nothing but sizes and names.
    pub fn has_outputs_like<'t>(&self, inferred: &Inferred, type_of: impl Fn(ValueId) -> &'t TensorType) -> bool {
        let kind = |tensor: &TensorType| (tensor.element(), tensor.rank());
        self.outputs().map(|value| kind(type_of(value))).eq(inferred.iter().map(|(_, tensor)| kind(tensor)))
    }

    /// Whether `inferred` differs from the outputs in nothing but names.
    pub fn has_outputs(&self, inferred: &Inferred, types: &[TensorType]) -> bool {
        let same = |(value, (_, new)): (ValueId, &(usize, TensorType))| types[value].by_axis() == new.by_axis();
        self.has_outputs_like(inferred, |value| &types[value]) && self.outputs().zip(inferred).all(same)
    }

    /// The name of the operator that the user called, of whose definition or derivative this node may be a part.
    pub fn called(&self) -> &'static str {
        self.origin.defining.unwrap_or(self.signature().name())
    }

    /// Adds the name of the operator that the user called, and the user's line, to `error`.
    pub fn blame(&self, error: Error) -> Error {
        if error.has_culprit() { error } else { error.within(self.called()).at(&self.origin) }
    }
}

impl Source {
    /// Whether it is a weight or a state, which last from step to step.
    pub fn is_stored(&self) -> bool {
        matches!(self.kind, SourceKind::Weight(_) | SourceKind::State(_))
    }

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
        Self { words: Arc::new(bytemuck::pod_collect_to_vec(bytes)), len: bytes.len() }
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words[..])[..self.len]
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
