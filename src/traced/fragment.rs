//! Cuts out of a trace the *fragment* that a read or a backward pass needs. The fragment's values are numbered anew, so
//! that the same computation looks the same wherever it occurs, and can use the same cached plan.

use foldhash::{HashMap, HashSet};

use crate::batching::BATCH;
use crate::error::Origin;
use crate::graph::draft::new_id;
use crate::graph::structure::Structure;
use crate::graph::{Definition, GraphData, Literal, Node, SizeRef, Source, SourceKind, Value, ValueId};
use crate::task::Role;

/// Some nodes of a trace, and the values that they touch.
pub(super) struct Fragment<'t> {
    pub trace: &'t GraphData,
    /// The fragment's nodes, in the order in which they were recorded.
    pub nodes: Vec<&'t Node>,
    /// One output, by its number in the fragment, of each node that is included only because it changes a state.
    pub effects: Vec<ValueId>,
    /// The states that start with the values that an earlier read has left in them. Each comes with the last node that
    /// had touched it by then.
    pub starts: Vec<(ValueId, usize)>,
    /// For each value of the fragment: its id in the trace, and whether it comes from outside the fragment. `numbers`
    /// maps the other way.
    values: Vec<(ValueId, bool)>,
    numbers: HashMap<ValueId, usize>,
}

/// The nodes that have touched each state, in order.
pub(super) type StateHistory = HashMap<ValueId, Vec<usize>>;

impl<'t> Fragment<'t> {
    /// Collects the nodes in `extra`, and all nodes that they and the `roots` are computed from. The search stops at
    /// each value that `is_cut`, which becomes an input of the fragment.
    ///
    /// A node that uses a state also needs the earlier nodes that have touched that state. That search stops at a node
    /// after which the state's values are kept, as `is_known` tells.
    pub fn new(
        trace: &'t GraphData,
        roots: &[ValueId],
        extra: impl IntoIterator<Item = usize>,
        is_cut: impl Fn(ValueId) -> bool,
        history: &StateHistory,
        is_known: impl Fn(ValueId, usize) -> bool,
    ) -> Self {
        let producer = |value: ValueId| match trace.values[value].definition {
            Definition::Node(node) if !is_cut(value) => Some(node),
            _ => None,
        };
        let mut pending = Vec::from_iter(roots.iter().filter_map(|&root| producer(root)));
        let (mut for_state, mut effects) = (Vec::from_iter(extra), Vec::new());
        let (mut taken, mut nodes) = (HashSet::default(), Vec::new());
        // `firsts` has, for each state, the earliest node taken so far that touches it. `starts` has the nodes after
        // which a state's kept values are to be used.
        let (mut firsts, mut starts) = (HashMap::<ValueId, usize>::default(), Vec::<(ValueId, usize)>::new());
        loop {
            // Kept values are of no use if the fragment also runs a node that touches the state at or before that
            // point. The node after which they were kept must then run too.
            if pending.is_empty() && for_state.is_empty() {
                for_state
                    .extend(starts.extract_if(.., |(state, after)| firsts[state] <= *after).map(|(_, after)| after));
            }
            // Nodes that a value leads to are taken first. Only the others count as effects, because an effect becomes
            // an output of the plan, which keeps it from being fused.
            let next = pending.pop().map(|node| (node, false)).or_else(|| Some((for_state.pop()?, true)));
            let Some((node, is_effect)) = next else { break };
            if !taken.insert(node) {
                continue;
            }
            let node = &trace.nodes[node];
            nodes.push(node);
            effects.extend(node.outputs().next().filter(|_| is_effect));
            pending.extend(node.reads().filter_map(producer));
            for (_, state) in node.bindings().filter(|(slot, _)| slot.role() == Role::State) {
                firsts.entry(state).and_modify(|first| *first = node.id.min(*first)).or_insert(node.id);
                let all = history.get(&state).map_or(&[][..], Vec::as_slice);
                match all[..all.partition_point(|&other| other < node.id)].last() {
                    Some(&before) if is_known(state, before) => starts.push((state, before)),
                    before => for_state.extend(before),
                }
            }
        }
        nodes.sort_unstable_by_key(|node| node.id);

        let (values, numbers) = (
            Vec::with_capacity(2 * nodes.len()),
            HashMap::with_capacity_and_hasher(2 * nodes.len(), Default::default()),
        );
        let mut fragment = Self { trace, nodes: Vec::new(), effects: Vec::new(), starts, values, numbers };
        for node in &nodes {
            node.operands().for_each(|value| fragment.take_in(value));
            for value in node.outputs() {
                // Readers of a value that is cut get it from outside, even where its node runs for another reason.
                if !is_cut(value) {
                    fragment.numbers.insert(value, fragment.values.len());
                }
                fragment.effects.extend(effects.contains(&value).then_some(fragment.values.len()));
                fragment.values.push((value, false));
            }
        }
        roots.iter().for_each(|&root| fragment.take_in(root));
        Self { nodes, ..fragment }
    }

    fn take_in(&mut self, value: ValueId) {
        self.numbers.entry(value).or_insert_with(|| {
            self.values.push((value, true));
            self.values.len() - 1
        });
    }

    /// The fragment's number for one of the trace's values, if the fragment reads or computes it.
    pub fn number(&self, value: ValueId) -> Option<usize> {
        self.numbers.get(&value).copied()
    }

    /// The trace's value that has this number in the fragment.
    pub fn value(&self, number: usize) -> ValueId {
        self.values[number].0
    }

    /// The trace's values that come from outside, in the order of the graph's sources.
    pub fn sources(&self) -> impl Iterator<Item = ValueId> {
        let is_sizes = |value: ValueId| matches!(self.trace.values[value].definition, Definition::Sizes(_));
        self.values.iter().filter(move |(value, is_outside)| *is_outside && !is_sizes(*value)).map(|(value, _)| *value)
    }

    /// The key of this fragment in the cache of plans: everything that [`graph`](Self::graph) depends on, except names
    /// and origins. `None` if an operator cannot be described in a key.
    pub fn structure(&self, is_input: impl Fn(ValueId) -> bool, sample_axes: &[&str]) -> Option<Structure> {
        let mut structure = Structure::with_capacity(14 * self.values.len());
        // Axis names are left out, except for what decides how a loss combines micro-batches: which axes share a name,
        // and which are named `Batch` or as another axis of samples.
        let mut names = Vec::from_iter(["", BATCH].into_iter().chain(sample_axes.iter().copied()));
        structure.number(self.values.len());
        for &(value, is_outside) in &self.values {
            let Value { largest, definition } = &self.trace.values[value];
            let kind = match (definition, self.trace.source_of(value).map(|source| &source.kind)) {
                _ if !is_outside => 0,
                (Definition::Sizes(_), _) => 1,
                (_, Some(SourceKind::Weight(_))) => 2,
                (_, Some(SourceKind::State(_))) => 3,
                _ => 4 + usize::from(is_input(value)),
            };
            let mut number = |name| {
                names.iter().position(|own| *own == name).unwrap_or_else(|| {
                    names.push(name);
                    names.len() - 1
                })
            };
            let is_infinite = kind == 3 && !self.trace.must_stay_finite(value);
            structure.number(kind + 8 * usize::from(is_infinite));
            structure.tensor(largest);
            largest.axes().iter().for_each(|axis| structure.number(number(&*axis.name)));
        }
        structure.number(self.nodes.len());
        for node in &self.nodes {
            if !structure.operator(&node.operator) {
                return None;
            }
            structure.word(node.label);
            structure
                .number(2 * node.marks.block.map_or(0, |block| block + 1) + usize::from(node.marks.stops_gradient));
            for (slot, values) in node.signature().slots().iter().zip(&node.slots) {
                match slot.role() {
                    Role::Output => structure.number(values.len()),
                    _ => structure.list(values.iter().map(|value| self.numbers[value])),
                }
            }
        }
        Some(structure)
    }

    /// The fragment as a graph. It holds no data: constants are empty, and cut values are inputs.
    pub fn graph(&self, is_input: impl Fn(ValueId) -> bool) -> GraphData {
        let (mut sources, mut values) = (Vec::new(), Vec::with_capacity(self.values.len()));
        let mut producers =
            self.nodes.iter().enumerate().flat_map(|(position, node)| node.outputs().map(move |_| position));
        let mut outputs = Vec::new();
        for (number, &(value, is_outside)) in self.values.iter().enumerate() {
            let largest = self.trace.values[value].largest.clone();
            let sizes = || largest.axes().iter().map(|axis| SizeRef::Fixed(axis.size())).collect();
            let definition = match self.trace.values[value].definition {
                _ if !is_outside => {
                    outputs.push(number);
                    Definition::Node(producers.next().expect("each output has its node"))
                }
                Definition::Sizes(_) => Definition::Sizes(sizes()),
                _ => {
                    let kind = match self.trace.source_of(value) {
                        Some(source) if source.is_stored() => source.kind.clone(),
                        _ if is_input(value) => SourceKind::Input,
                        _ => SourceKind::Constant(Literal::default()),
                    };
                    sources.push(Source {
                        name: String::new(),
                        kind,
                        sizes: sizes(),
                        value: number,
                        origin: Origin::default(),
                        held: None,
                    });
                    Definition::Source(sources.len() - 1)
                }
            };
            values.push(Value { largest, definition });
        }
        let mut outputs = outputs.into_iter();
        let renumbered = |(id, node): (usize, &&Node)| {
            let mut node = Node { id, ..Node::clone(node) };
            for (slot, values) in node.signature().slots().iter().zip(&mut node.slots) {
                for value in values {
                    *value = if slot.role() == Role::Output {
                        outputs.next().expect("each was counted")
                    } else {
                        self.numbers[value]
                    };
                }
            }
            node
        };
        let nodes = self.nodes.iter().enumerate().map(renumbered).collect();
        GraphData {
            id: new_id(),
            variables: Vec::new(),
            sources,
            values,
            nodes,
            outputs: Vec::new(),
            fitted: Vec::new(),
        }
    }
}
