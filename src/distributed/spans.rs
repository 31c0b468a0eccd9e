//! Finds where in a graph each value is made and last used. That tells which values would have to cross a cut between
//! two nodes, such as the start of a pipeline's stage.

use smallvec::SmallVec;

use crate::graph::{Definition, GraphData, Node, SizeRef, SourceKind, ValueId};

/// The positions of the nodes that make a value and use it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    /// The node that computes the value. For a weight or a state, the first node that uses it.
    pub first: usize,
    /// `last` is the last node that needs the value's data. `last_sized` also counts nodes that need only a size of it.
    pub last: usize,
    pub last_sized: usize,
}

pub(crate) struct Spans {
    /// The span of each value. `None` for one that follows from the feed alone, which every stage can compute for
    /// itself.
    pub values: Vec<Option<Span>>,
    /// For each axis of each value, its size, if that is fixed or equals one of the graph's variables.
    sizes: Vec<SmallVec<[Option<SizeRef>; 4]>>,
}

/// The values from which a node takes only sizes.
fn sized_by<'g>(graph: &'g GraphData, node: &'g Node) -> impl Iterator<Item = ValueId> + 'g {
    let lists = node.operands().filter_map(|value| match &graph.values[value].definition {
        Definition::Sizes(sizes) => Some(sizes),
        _ => None,
    });
    lists.flatten().filter_map(|size| if let SizeRef::Of(other, _) = size { Some(*other) } else { None })
}

impl Spans {
    /// Finds the spans of all values of `graph`. The graph's outputs and the values in `read` count as needed after the
    /// last node, and so do the sizes of the values in `counted`.
    pub fn of(graph: &GraphData, read: &[ValueId], counted: &[ValueId]) -> Self {
        let (mut values, end) = (vec![None::<Span>; graph.values.len()], graph.nodes.len());
        let note = |values: &mut [Option<Span>], value: ValueId, position: usize, needs_data: bool| {
            if graph.source_of(value).is_some_and(|source| source.is_stored()) {
                values[value].get_or_insert(Span { first: position.min(end.max(1) - 1), ..Span::default() });
            }
            if let Some(span) = &mut values[value] {
                (span.last, span.last_sized) = (if needs_data { position } else { span.last }, position);
            }
        };
        for node in &graph.nodes {
            node.operands().for_each(|value| note(&mut values, value, node.id, true));
            sized_by(graph, node).for_each(|value| note(&mut values, value, node.id, false));
            let mut used = node.operands().chain(sized_by(graph, node));
            if used.any(|value| values[value].is_some()) || node.construct().is_some() {
                let span = Span { first: node.id, last: node.id, last_sized: node.id };
                node.outputs().for_each(|value| values[value] = Some(span));
            }
        }
        let outputs = graph.outputs.iter().map(|(_, value)| value);
        outputs.chain(read).for_each(|&value| note(&mut values, value, end, true));
        counted.iter().for_each(|&value| note(&mut values, value, end, false));
        Self { values, sizes: symbolic_sizes(graph) }
    }

    /// The values that are made before the node at `place`, and whose data or size is needed from there on.
    pub fn crossing(&self, place: usize) -> impl Iterator<Item = (ValueId, Span)> {
        let all = self.values.iter().enumerate().filter_map(|(value, span)| Some((value, (*span)?)));
        all.filter(move |(_, span)| span.first < place && place <= span.last_sized)
    }

    /// The size of one axis of a value, if it is fixed or is one of the variables.
    pub fn size(&self, value: ValueId, axis: usize) -> Option<SizeRef> {
        self.sizes[value][axis]
    }

    /// The sizes of an input that could stand for `value` in a later stage. `None` if the value is a state, or if one
    /// of its sizes is neither fixed nor a variable.
    pub fn as_input(&self, graph: &GraphData, value: ValueId) -> Option<Vec<SizeRef>> {
        let is_state = graph.source_of(value).is_some_and(|source| matches!(source.kind, SourceKind::State(_)));
        self.sizes[value].iter().copied().collect::<Option<_>>().filter(|_| !is_state)
    }
}

/// Finds which axes are fixed and which equal a variable, by inferring all sizes again with other values of each
/// variable. An axis that changes in any other way gets `None`.
fn symbolic_sizes(graph: &GraphData) -> Vec<SmallVec<[Option<SizeRef>; 4]>> {
    let fixed =
        |tensor: &crate::task::TensorType| tensor.axes().iter().map(|own| Some(SizeRef::Fixed(own.size()))).collect();
    let mut sizes: Vec<SmallVec<_>> = graph.values.iter().map(|value| fixed(&value.largest)).collect();
    let (largest, all) = (Vec::from_iter(graph.variables.iter().map(|own| own.max)), vec![true; graph.nodes.len()]);
    for (variable, &max) in largest.iter().enumerate() {
        let probe = |size: usize| {
            let mut variables = largest.clone();
            variables[variable] = size;
            Some((size, graph.types_at(&variables, &all).ok()?))
        };
        let probes = Vec::from_iter([max - 1, max / 2, max.saturating_mul(2)].into_iter().filter_map(probe));
        for (value, sizes) in sizes.iter_mut().enumerate() {
            for (axis, size) in sizes.iter_mut().enumerate() {
                let own = graph.values[value].largest.axes()[axis].size();
                let found = || probes.iter().map(|(given, types)| (*given, types[value].axes()[axis].size()));
                if probes.is_empty() || found().any(|(_, found)| found != own) {
                    let follows = !probes.is_empty() && own == max && found().all(|(given, found)| given == found);
                    *size = (follows && *size == Some(SizeRef::Fixed(own))).then_some(SizeRef::Variable(variable));
                }
            }
        }
    }
    sizes
}
