//! Puts an operator's definition, or its derivative, into a program.

use foldhash::HashMap;
use slotgrad_kernels::random::Stream;

use super::differentiate::Values;
use super::program::{Added, Program, unnamed};
use crate::builder::define::NodeBuilder;
use crate::error::{Origin, bail, ensure};
use crate::graph::{Definition, Graph, Marks, Node, Slots, SourceKind, ValueId};
use crate::task::erased::RecordFn;
use crate::task::pattern::{ElementKind, ElementPattern, TermKind};
use crate::task::{Mode, Role, Signature, Slot, TensorType, View};
use crate::{GraphBuilder, Init, Result};

/// Definitions that lie deeper inside each other than this are taken to be circular.
pub(crate) const DEEPEST: usize = 32;

/// A definition or a derivative, recorded for one node.
pub(crate) struct Recorded {
    pub graph: Graph,
    /// The graph's source that stands for each tensor of the node, and for each change.
    pub slots: Slots,
    changes: Values,
    /// The graph's value for each output of the node.
    pub results: Values,
}

/// Whether a definition sees the leading axes of `slot` as one.
pub(crate) fn is_merged(signature: &Signature, slot: &Slot) -> bool {
    slot.axes.first().filter(|term| term.kind == TermKind::Shape).is_some_and(|leading| {
        signature.slots().iter().any(|other| other.axes.len() > 1 && other.axes[0].name == leading.name)
    })
}

/// The type with which a definition sees a `tensor` in `slot`. [`Slots`](crate::Slots) has the rules.
pub(super) fn seen_type(signature: &Signature, slot: &Slot, tensor: &TensorType) -> TensorType {
    if slot.role() == Role::State {
        return unnamed(tensor.element(), tensor.by_axis());
    }
    let element = match slot.element {
        ElementPattern::Parameter(_, ElementKind::Number) => tensor.element(),
        ref pattern => pattern.seen_as(tensor.element()),
    };
    let is_merged = is_merged(signature, slot);
    let sizes = tensor.by_axis();
    let (leading, rest) = sizes.split_at(if is_merged { sizes.len() + 1 - slot.axes.len() } else { 0 });
    unnamed(element, is_merged.then(|| leading.iter().product()).into_iter().chain(rest.iter().copied()))
}

/// Records the definition or the derivative of the node's operator as a graph of its own, by calling `meaning` with a
/// placeholder (a *stand-in*) for each of the node's tensors. For a derivative, `changed` is the position of the slot
/// to differentiate by.
pub(crate) fn record<'t>(
    node: &Node,
    meaning: RecordFn,
    type_of: impl Fn(ValueId) -> &'t TensorType,
    mode: Mode,
    changed: Option<usize>,
) -> Result<Recorded> {
    record_varying(node, meaning, (&type_of, &|_, _| false), mode, changed)
}

/// The type of each value, and whether the size of one of its axes is variable.
type Types<'a, 't> = (&'a dyn Fn(ValueId) -> &'t TensorType, &'a dyn Fn(ValueId, usize) -> bool);

/// [`record`] with stand-ins that have variable axes. Those with the same limit are taken to have the same size.
pub(crate) fn record_varying(
    node: &Node,
    meaning: RecordFn,
    (type_of, varies): Types<'_, '_>,
    mode: Mode,
    changed: Option<usize>,
) -> Result<Recorded> {
    let (builder, signature) = (GraphBuilder::new(), node.signature());
    let stand_ins = |position: usize| {
        let (slot, values) = (&signature.slots()[position], &node.slots[position]);
        let each = values.iter().filter(|_| slot.role() != Role::Output || changed.is_some()).filter_map(|&value| {
            let (name, seen) = (builder.counts().0.to_string(), seen_type(signature, slot, type_of(value)));
            let stand_in = match slot.role() {
                Role::State => builder.any_state(&name, seen.element(), &seen.by_axis(), Init::zeros()),
                _ => {
                    // The first axis may stand for several, or for none.
                    let more = type_of(value).rank() + 1 - seen.rank();
                    let axes = seen.axes().iter().enumerate().map(|(axis, own)| {
                        let varies =
                            (if axis == 0 { 0 } else { axis + more - 1 }..axis + more).any(|own| varies(value, own));
                        (String::new(), own.size(), (varies && own.size() > 0).then(|| own.size().to_string()))
                    });
                    builder.stated_input(&name, seen.element(), axes)
                }
            };
            stand_in.value_id()
        });
        Values::from_iter(each)
    };
    let slots = Vec::from_iter((0..node.slots.len()).map(stand_ins));
    let (changes, declared) = (changed.map(stand_ins).unwrap_or_default(), builder.counts().0);
    let change = changed.map(|slot| {
        let mut all = slots.clone();
        all[slot].clone_from(&changes);
        (signature.slots()[slot].name(), all)
    });
    let mut site = NodeBuilder { builder, slots, mode, change, results: Vec::new() };
    let what = if changed.is_some() { "its derivative" } else { "its definition" };
    let recorded = crate::Error::catching(|| {
        meaning(node.operator.as_any(), &mut site);
        let graph = site.builder.build()?;
        if let Some(source) =
            graph.0.sources[declared..].iter().find(|own| !matches!(own.kind, SourceKind::Constant(_)))
        {
            bail!(Graph, "it declares the {} `{}`: give the operator a slot for that", source.kind.word(), source.name);
        }
        let (outputs, mut results) = (signature.slots().iter().zip(&node.slots), Values::new());
        for ((slot, values), given) in outputs.filter(|(slot, _)| slot.role() == Role::Output).zip(site.results) {
            let (name, given) = (slot.name(), Values::from_iter(given.into_iter().flatten()));
            ensure!(
                given.len() == values.len(),
                Size,
                "it gives {} tensors for `{name}`, not {}",
                given.len(),
                values.len()
            );
            for (&value, result) in values.iter().zip(given) {
                let (wanted, found) = (seen_type(signature, slot, type_of(value)), &graph.0.values[result].largest);
                // An output may have axes that the definition sees only as one.
                let is_merged = signature.slots().iter().any(|own| is_merged(signature, own)) && found.rank() == 1;
                let fits =
                    if is_merged { wanted.count() == found.count() } else { wanted.by_axis() == found.by_axis() };
                let is_alike = wanted.element() == found.element() && fits;
                ensure!(is_alike, Size, "it gives {found} for `{name}`, where the signature has {wanted}");
                results.push(result);
            }
        }
        Ok(Recorded { graph, slots: site.slots, changes, results })
    });
    recorded.map_err(|error| node.blame(error.within(what)))
}

impl Program<'_> {
    /// Replaces each operator that its device has no kernel for with its definition.
    pub(super) fn expand_all(&mut self) -> Result<()> {
        // A second derivative runs a definition again, and that must neither change a state twice nor see it changed.
        let differentiated = Vec::from_iter(self.gradient_nodes().flat_map(|node| node.slots[0].iter().copied()));
        let reached = if differentiated.is_empty() { Vec::new() } else { self.goal.graph.reaching(&differentiated) };
        self.only_predicts = self.seeds.is_empty() && differentiated.is_empty() && self.goal.mode == Mode::Evaluation;
        for node in std::mem::take(&mut self.nodes) {
            let only_reads = node.statistics().next().is_some() && self.goal.mode_of(&node) == Mode::Evaluation;
            let is_reached = || node.outputs().any(|value| reached.get(value) == Some(&true));
            match node.operator.0.definition().filter(|_| node.has_state() && !only_reads && is_reached()) {
                Some(definition) => self.add_definition(&node, definition, 0)?,
                None => self.add_expanded(node, 0)?,
            }
        }
        Ok(())
    }

    /// Adds `node`, or its definition if its device has no kernel for it. It lies inside `depth` definitions.
    pub(super) fn add_expanded(&mut self, node: Node, depth: usize) -> Result<()> {
        let has_kernel = || {
            self.processors[self.goal.device_of(&node)].has_kernel(&node.operator)
                && (self.only_predicts || !node.operator.0.only_predicts())
        };
        match node.operator.0.definition().filter(|_| !has_kernel()) {
            Some(definition) => self.add_definition(&node, definition, depth),
            None => {
                self.nodes.push(node);
                Ok(())
            }
        }
    }

    /// Adds the definition of a node that has run already, ready to be differentiated. It changes no state.
    pub(super) fn expand_again(&mut self, node: &Node) -> Result<()> {
        let (first, definition) = (self.nodes.len(), node.operator.0.definition().expect("it has a definition"));
        self.add_definition(node, definition, 0)?;
        self.nodes.extract_if(first.., |node| node.is_effect()).for_each(drop);
        self.gather_scans(first).and_then(|()| self.spell_out_gradients(first))
    }

    fn add_definition(&mut self, node: &Node, definition: RecordFn, depth: usize) -> Result<()> {
        if depth >= DEEPEST {
            let message = "its definition leads back to itself: write it with other operators, or give it a kernel";
            return Err(node.blame(crate::Error::new(crate::ErrorKind::Graph, message)));
        }
        let recorded = record(node, definition, |value| &self.types[value], self.goal.mode_of(node), None)?;
        self.splice(node, &recorded, &[], &Values::from_iter(node.outputs()), depth + 1)
    }

    /// Adds the nodes of the forward derivative `rule`, and returns the tangents (rates of change) of the outputs of
    /// `node`. `changed` is a copy of `node` whose slot at `position` holds tangents instead of values.
    pub(super) fn add_derivative(
        &mut self,
        node: &Node,
        rule: RecordFn,
        position: usize,
        changed: &Node,
    ) -> Result<Values> {
        let recorded = record(node, rule, |value| &self.types[value], self.goal.mode_of(node), Some(position))?;
        let (first, slot) = (self.nodes.len(), &node.signature().slots()[position]);
        let changes = Values::from_iter(changed.slots[position].iter().map(|&value| self.seen(node, slot, value)));
        let results = Values::from_iter(node.outputs().map(|output| self.add_like(output)));
        self.splice(node, &recorded, &changes, &results, 1)?;
        self.gather_scans(first).and_then(|()| self.spell_out_gradients(first)).map(|()| results)
    }

    /// A new value with the elements of `value`.
    pub(super) fn alias(&mut self, beside: &Node, value: ValueId) -> ValueId {
        let alias = self.add_like(value);
        self.add_view(beside, View::Reshape, value, alias);
        alias
    }

    /// `value` as a definition sees it in `slot` of `node`.
    fn seen(&mut self, node: &Node, slot: &Slot, value: ValueId) -> ValueId {
        let seen = seen_type(node.signature(), slot, &self.types[value]);
        match slot.role() {
            Role::State => value,
            Role::Size => self.filled(node, seen, 0.0, value),
            _ if slot.has_gradient() || !self.is_float(value) => self.converted(node, value, seen),
            _ => {
                let stopped = self.alias(&without_gradient(node), value);
                self.converted(node, stopped, seen)
            }
        }
    }

    /// Adds what has been `recorded` for `node`, so that it computes `results`.
    fn splice(
        &mut self,
        node: &Node,
        recorded: &Recorded,
        changes: &[ValueId],
        results: &[ValueId],
        depth: usize,
    ) -> Result<()> {
        let graph = &*recorded.graph.0;
        let namesake = node.outputs().chain(node.operands()).next().expect("an operator has an output or a state");
        let mut own = HashMap::from_iter(recorded.changes.iter().copied().zip(changes.iter().copied()));
        for ((slot, values), stand_ins) in node.signature().slots().iter().zip(&node.slots).zip(&recorded.slots) {
            stand_ins
                .iter()
                .zip(values)
                .for_each(|(&stand_in, &value)| _ = own.insert(stand_in, self.seen(node, slot, value)));
        }
        let slots = node.bindings().filter(|(slot, _)| slot.role() == Role::Output).map(|(slot, _)| slot);
        let mut viewed = Vec::new();
        for ((slot, &result), &inner) in slots.zip(results).zip(&recorded.results) {
            // A result is its last node's own output where it can be, so that it fuses with what follows.
            let found = &graph.values[inner].largest;
            let is_same = unnamed(found.element(), found.by_axis()) == self.types[result];
            let keeps_gradient = slot.has_gradient() || !self.is_float(result);
            if is_same && keeps_gradient && graph.producer(inner).is_some() && !own.contains_key(&inner) {
                own.insert(inner, result);
            } else {
                viewed.push((inner, result, keeps_gradient));
            }
        }
        let mut value_of = |program: &mut Self, inner: ValueId| {
            *own.entry(inner).or_insert_with(|| {
                let (value, source) = (&graph.values[inner], graph.source_of(inner).map(|source| &source.kind));
                let added = match (&value.definition, source) {
                    (_, Some(SourceKind::Constant(literal))) => Added::Constant(literal.clone()),
                    (Definition::Sizes(_), _) => Added::Sizes,
                    _ => Added::Computed,
                };
                program.add_value(added, unnamed(value.largest.element(), value.largest.by_axis()), namesake)
            })
        };
        // The first random node of the definition uses the replaced node's random stream, just as its kernel would.
        let mut labels = std::iter::successors(Some(node.label), |&label| Some(Stream::new(label).label()));
        let origin = Origin { defining: node.origin.defining.or(Some(node.signature().name())), ..node.origin.clone() };
        for inner in &graph.nodes {
            let marks = Marks {
                block: node.marks.block,
                stops_gradient: node.marks.stops_gradient || inner.marks.stops_gradient,
                unit: node.marks.unit,
                ..inner.marks
            };
            let label = inner.draws().then(|| labels.next()).flatten().unwrap_or(0);
            let mut new = Node { id: node.id, origin: origin.clone(), label, marks, ..inner.clone() };
            new.replace(|_| true, |value| value_of(self, value));
            self.add_expanded(new, depth)?;
        }
        for (inner, result, keeps_gradient) in viewed {
            let value = value_of(self, inner);
            self.add_view(
                &if keeps_gradient { node.clone() } else { without_gradient(node) },
                View::Reshape,
                value,
                result,
            );
        }
        Ok(())
    }
}

fn without_gradient(node: &Node) -> Node {
    Node { marks: Marks { stops_gradient: true, ..node.marks }, ..node.clone() }
}
