//! The verifier. A [`Graph`] can only be made through a [`Draft`], which checks each addition, so built and loaded
//! graphs meet the same rules.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::{HashMap, HashSet};
use slotgrad_kernels::random::Stream;

use super::construct::Construct;
use super::{Definition, Graph, GraphData, Marks, Node, SizeRef, Slots, Source, SourceKind, Value, ValueId, Variable};
use crate::Result;
use crate::error::{Origin, bail, ensure};
use crate::task::inference::Inferred;
use crate::task::layout::are_distinct;
use crate::task::signature::Flag;
use crate::task::{DynOperator, ElementType, Extent, Role, TensorType};

/// Each *probe* maps a variable's limit to another size to try. Size inference runs at the limits and again at each
/// probe. Comparing the results shows, without symbolic algebra, which axes vary and which nodes work at one size only.
const PROBES: [fn(usize) -> usize; 3] = [|max| max - 1, |max| max / 2, |max| max.saturating_mul(2)];

/// A value's type at each probe: `None` where the graph up to it is not valid.
type Probed = [Option<TensorType>; PROBES.len()];

/// The name and the size of an axis.
pub(crate) type NamedSize = (Cow<'static, str>, SizeRef);

/// A graph under construction.
pub(crate) struct Draft {
    pub graph: GraphData,
    /// `None` for a value whose sizes depend on no variable.
    probed: Vec<Option<Box<Probed>>>,
    source_names: HashMap<String, usize>,
    output_names: HashSet<String>,
    /// How many random nodes each scope has so far.
    draws: HashMap<Arc<str>, u64>,
}

/// A number that no other graph has.
pub(crate) fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Fails unless the graph meets what its operators ask of it as a whole.
pub(crate) fn check_rules(graph: &GraphData) -> Result<()> {
    let rules = graph.nodes.iter().filter_map(|node| node.operator.0.graph_rule());
    let distinct = BTreeMap::from_iter(rules.map(|rule| (rule.name, rule.check)));
    distinct.values().try_for_each(|check| check(graph))
}

impl Draft {
    pub fn new() -> Self {
        let (variables, sources, values, nodes, outputs) = Default::default();
        let graph = GraphData { id: new_id(), variables, sources, values, nodes, outputs, fitted: Vec::new() };
        Self {
            graph,
            probed: Vec::new(),
            source_names: HashMap::default(),
            output_names: HashSet::default(),
            draws: HashMap::default(),
        }
    }

    pub fn finish(mut self) -> Graph {
        self.graph.sources.shrink_to_fit();
        self.graph.values.shrink_to_fit();
        self.graph.nodes.shrink_to_fit();
        Graph(Arc::new(self.graph))
    }

    /// Counts the random nodes of each scope from 0 again.
    pub fn restart_draws(&mut self) {
        self.draws.clear();
    }

    pub fn source_named(&self, name: &str) -> Option<&Source> {
        self.source_names.get(name).map(|&source| &self.graph.sources[source])
    }

    pub fn variable(&mut self, name: &str, max: usize) -> Result<SizeRef> {
        ensure!(max > 0, Size, "`{name}.up_to(0)` leaves no size to choose: give the largest that will be fed");
        let variables = &mut self.graph.variables;
        let index = variables.iter().position(|variable| variable.name == name).unwrap_or_else(|| {
            variables.push(Variable { name: name.to_owned(), max });
            variables.len() - 1
        });
        let first = variables[index].max;
        ensure!(
            first == max,
            Size,
            "{name} is up to {max} here but up to {first} elsewhere: use one limit, or two axes"
        );
        Ok(SizeRef::Variable(index))
    }

    /// Whether the size of this axis depends on a variable.
    pub fn varies(&self, value: ValueId, axis: usize) -> bool {
        self.probed[value].as_ref().is_some_and(|probed| {
            let largest = self.graph.values[value].largest.axes[axis].size;
            probed.iter().all(Option::is_none) || probed.iter().flatten().any(|other| other.axes[axis].size != largest)
        })
    }

    fn type_at(&self, value: ValueId, probe: usize) -> Option<&TensorType> {
        match &self.probed[value] {
            Some(probed) => probed[probe].as_ref(),
            None => Some(&self.graph.values[value].largest),
        }
    }

    /// A size at a probe, or at its largest.
    fn size_at(&self, size: SizeRef, probe: Option<usize>) -> Option<usize> {
        Some(match (size, probe) {
            (SizeRef::Fixed(size), _) => size,
            (SizeRef::Variable(variable), None) => self.graph.variables[variable].max,
            (SizeRef::Variable(variable), Some(probe)) => PROBES[probe](self.graph.variables[variable].max),
            (SizeRef::Of(value, axis), None) => self.graph.values[value].largest.axes[axis].size,
            (SizeRef::Of(value, axis), Some(probe)) => self.type_at(value, probe)?.axes[axis].size,
        })
    }

    fn declared_type(&self, element: ElementType, axes: &[NamedSize], probe: Option<usize>) -> Option<TensorType> {
        let axes =
            axes.iter().map(|(name, size)| Some(Extent { name: name.clone(), size: self.size_at(*size, probe)? }));
        Some(TensorType { element, axes: axes.collect::<Option<_>>()? })
    }

    /// The type that `axes` declare, with variables at their largest.
    pub fn largest_type(&self, element: ElementType, axes: &[NamedSize]) -> TensorType {
        self.declared_type(element, axes, None).expect("every size has a largest")
    }

    fn declare(&mut self, element: ElementType, axes: &[NamedSize], definition: Definition) -> Result<ValueId> {
        let largest = self.largest_type(element, axes);
        largest.check_limits()?;
        let varies = axes.iter().any(|(_, size)| !matches!(size, SizeRef::Fixed(_)));
        let at = |probe| self.declared_type(element, axes, Some(probe)).filter(|other| other.check_limits().is_ok());
        Ok(self.push(largest, definition, varies.then(|| Box::new(std::array::from_fn(at)))))
    }

    fn push(&mut self, largest: TensorType, definition: Definition, probed: Option<Box<Probed>>) -> ValueId {
        self.graph.values.push(Value { largest, definition });
        self.probed.push(probed);
        self.probed.len() - 1
    }

    /// Adds a value that holds only sizes, to be bound to a size slot.
    pub fn add_sizes(&mut self, axes: &[NamedSize]) -> Result<ValueId> {
        self.declare(ElementType::F32, axes, Definition::Sizes(axes.iter().map(|(_, size)| *size).collect()))
    }

    pub fn add_source(
        &mut self,
        name: String,
        kind: SourceKind,
        element: ElementType,
        mut axes: Vec<NamedSize>,
        origin: Origin,
    ) -> Result<ValueId> {
        let word = kind.word();
        let is_constant = matches!(kind, SourceKind::Constant(_));
        ensure!(is_constant || !name.is_empty(), Name, "this {word} has an empty name: give it one");
        if let Some(first) = self.source_named(&name) {
            let place = first.origin.location.map_or(String::new(), |location| format!(" at {location}"));
            let fix = "choose another name or scope, or wrap the second use in `g.shared(..)` to share it";
            bail!(Name, "the name `{name}` is already taken by the {}{place}: {fix}", first.kind.word());
        }
        for (axis, size) in axes.iter_mut().filter(|(_, size)| !matches!(size, SizeRef::Fixed(_))) {
            ensure!(matches!(kind, SourceKind::Input), Size, "a {word} has fixed sizes, but {axis} is variable here");
            *size = self.as_variable(axis, *size)?;
        }
        let tensor = self.largest_type(element, &axes);
        tensor.check_limits()?;
        match &kind {
            SourceKind::Input => {}
            SourceKind::Weight(init) | SourceKind::State(init) => {
                let is_weight = matches!(kind, SourceKind::Weight(_));
                ensure!(
                    !is_weight || element == ElementType::F32,
                    Binding,
                    "`{name}` holds {element}: weights are f32"
                );
                init.check().map_err(|error| error.within(format_args!("`{name}`")))?;
            }
            SourceKind::Constant(literal) => {
                let (given, needed) = (literal.bytes().len() / element.bytes(), tensor.count());
                ensure!(given == needed, Size, "the constant {tensor} needs {needed} values, but was given {given}");
            }
        }
        let value = self.declare(element, &axes, Definition::Source(self.graph.sources.len()))?;
        if !is_constant {
            self.source_names.insert(name.clone(), self.graph.sources.len());
        }
        let sizes = axes.into_iter().map(|(_, size)| size).collect();
        self.graph.sources.push(Source { name, kind, sizes, value, origin, held: None });
        Ok(value)
    }

    /// Turns the size of an input's axis into a plain variable, or fails if it equals none. The lengths of the fed data
    /// can determine a variable, but not a size that is computed from one.
    fn as_variable(&self, axis: &str, size: SizeRef) -> Result<SizeRef> {
        let SizeRef::Of(value, position) = size else { return Ok(size) };
        let name = &self.graph.values[value].largest.axes[position].name;
        let named = self.graph.variables.iter().position(|variable| variable.name == *name).map(SizeRef::Variable);
        let same = |variable: &SizeRef| {
            let agrees =
                |probe| self.size_at(size, probe).is_none_or(|own| Some(own) == self.size_at(*variable, probe));
            (0..PROBES.len()).map(Some).chain([None]).all(agrees)
        };
        match named.filter(same) {
            Some(variable) => Ok(variable),
            None => bail!(Size, "an input cannot take {axis} from a computed size: declare it with `up_to`"),
        }
    }

    /// Adds a node. `slots` has the values of each slot of the signature; the outputs are filled in here.
    pub fn add_node(&mut self, operator: DynOperator, slots: Slots, origin: Origin, marks: Marks) -> Result<&Node> {
        let mut node = Node { operator, slots, id: self.graph.nodes.len(), origin, label: 0, marks };
        self.check_operands(&node)?;
        let largest = node.infer(|value| &self.graph.values[value].largest)?;
        let varies = node.operands().any(|value| self.probed[value].is_some());
        let mut probed = if varies { Some(self.probe(&node, &largest)?) } else { None };
        for (slot, tensor) in largest {
            let own = probed.as_mut().map(|probed| Box::new(probed.each_mut().map(Iterator::next)));
            node.slots[slot].push(self.push(tensor, Definition::Node(self.graph.nodes.len()), own));
        }
        if node.draws() {
            let ordinal = self.draws.entry(node.origin.scope.clone()).or_default();
            node.label = Stream::new(*ordinal).named(&node.origin.scope).label();
            *ordinal += 1;
        }
        self.graph.nodes.push(node);
        Ok(&self.graph.nodes[self.graph.nodes.len() - 1])
    }

    /// The node's output types at each probe: none where it is not valid.
    fn probe(&self, node: &Node, largest: &Inferred) -> Result<[std::vec::IntoIter<TensorType>; PROBES.len()]> {
        let kinds = |types: &Inferred| Vec::from_iter(types.iter().map(|(_, tensor)| tensor.rank()));
        let results: [_; PROBES.len()] = std::array::from_fn(|probe| {
            let valid = node.operands().all(|value| self.type_at(value, probe).is_some());
            valid.then(|| node.infer(|value| self.type_at(value, probe).expect("checked just above")))
        });
        if let Some(failures) = results.iter().map(|result| result.as_ref()?.as_ref().err()).collect::<Option<Vec<_>>>()
        {
            return Err(failures[0].clone().within("this fits only while each variable axis is at its largest"));
        }
        Ok(results.map(|result| {
            let types = result.and_then(Result::ok).filter(|types| kinds(types) == kinds(largest));
            types.into_iter().flatten().map(|(_, tensor)| tensor).collect::<Vec<_>>().into_iter()
        }))
    }

    /// Checks what kind of value stands in each slot.
    fn check_operands(&self, node: &Node) -> Result<()> {
        let mut states = Vec::new();
        for (slot, value) in node.bindings() {
            let (name, role) = (slot.name(), slot.role());
            let is_sizes = matches!(self.graph.values[value].definition, Definition::Sizes(_));
            ensure!(role.is_bound(), Binding, "the {role} `{name}` is not for the caller to bind");
            ensure!(role != Role::Size || is_sizes, Binding, "the slot `{name}` takes sizes, not a tensor");
            ensure!(role == Role::Size || !is_sizes, Binding, "the slot `{name}` takes a tensor, not sizes");
            match (role == Role::State, self.is_state(value)) {
                (true, true) => states.push(value),
                (true, false) => bail!(Binding, "the slot `{name}` is written, so it takes a state from `g.state(..)`"),
                (false, true) => bail!(Binding, "a state can stand only in a state slot, which `{name}` is not"),
                (false, false) => {}
            }
            if slot.has(&Flag::Logits) {
                self.graph.check_logits(name, value)?;
            }
        }
        if node.construct() == Some(&Construct::Graft) {
            let incoming = node.slots[2].iter().filter_map(|&value| self.graph.producer(value)?.construct());
            let fix = "bind the result of an `incoming_gradient`";
            ensure!(incoming.eq([&Construct::Incoming]), Binding, "the slot `incoming` takes no other tensor: {fix}");
        }
        ensure!(are_distinct(&states), Binding, "one state stands in two slots: give each its own");
        Ok(())
    }

    fn is_state(&self, value: ValueId) -> bool {
        self.graph.source_of(value).is_some_and(|source| matches!(source.kind, SourceKind::State(_)))
    }

    /// Names the axes of a node's new output. `names` has one for each.
    pub fn name_axes(&mut self, value: ValueId, names: &[Cow<'static, str>]) {
        let probed = self.probed[value].iter_mut().flat_map(|probed| probed.iter_mut().flatten());
        for tensor in probed.chain([&mut self.graph.values[value].largest]) {
            tensor.axes.iter_mut().zip(names).for_each(|(axis, name)| axis.name = name.clone());
        }
    }

    /// Marks `value` as an output, and returns its position among them.
    pub fn add_output(&mut self, name: String, value: ValueId) -> Result<usize> {
        ensure!(!self.is_state(value), Binding, "a state cannot be an output: read it from the session by its name");
        ensure!(self.output_names.insert(name.clone()), Name, "two outputs are named `{name}`: rename one");
        self.graph.outputs.push((name, value));
        Ok(self.graph.outputs.len() - 1)
    }
}
