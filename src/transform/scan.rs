//! Gathers the nodes of a scan's cell into one loop, and differentiates that.
//!
//! The *cell* is the body of the scan, a *round* is one run of the cell, and a *carry* is a state that one round passes
//! to the next.
//!
//! The gradient of a loop is another loop that runs the other way. Each of its rounds computes the cell again, from the
//! carries that the first loop had in that round, and then the cell's gradient. So a plan has the same number of tasks
//! for every length of sequence.

use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};
use smallvec::smallvec;

use super::differentiate::{Reverse, Values};
use super::program::{Added, Program, unnamed};
use crate::graph::construct::{Construct, Scanned, floats_like, untyped};
use crate::graph::draft::new_id;
use crate::graph::{Definition, GraphData, Marks, Node, SizeRef, Source, SourceKind, Value, ValueId};
use crate::task::erased::AnyOperator;
use crate::task::inference::Inferred;
use crate::task::pattern::ElementPattern;
use crate::task::signature::Argument;
use crate::task::{Arity, DynOperator, ElementType, Role, Signature, Slot, TensorType, View};
use crate::{Error, ErrorKind, Result};

/// `(firsts, sequences, shared) -> (lasts, stacked, summed)`: runs a cell once for each position of the first axis of the
/// sequences. Each round's results are put one after the other, or else added up. The planner fills two more slots, with the
/// arena and the constants of the cell's own plan.
#[derive(Clone)]
pub(crate) struct Loop {
    /// The nodes of one round. They use the program's value ids, but the values that they compute, and the carries and
    /// items that they start from, appear in no node outside the cell.
    cell: Vec<Node>,
    /// For each slot in turn, the cell's value for each tensor: the carries, the items and the shared values; the next
    /// carries, and the results. The first results that are stacked are the carries, until the program is pruned.
    inner: [Values; 6],
    /// The type of each output, with its slot.
    outputs: Inferred,
    pub length: usize,
    pub is_reversed: bool,
}

/// A value inside a cell, and the one outside that it comes from.
type Pairs = Vec<(ValueId, ValueId)>;

impl AnyOperator for Loop {
    fn signature(&self) -> &'static Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| {
            let mut slots = untyped(&["firsts", "sequences", "shared"], &["lasts", "stacked", "summed"]);
            let bytes = ElementPattern::Exact(ElementType::U8);
            slots.push(Slot::declare("arena", Role::Scratch, Arity::One, Vec::new(), bytes, Vec::new()));
            slots.extend(untyped(&["~constants"], &[]));
            Signature::declare("scan", 1, slots, &[("random", Argument::Random), ("step", Argument::StepCount)])
        });
        &SIGNATURE
    }

    fn infer(&self, _: &[&[&TensorType]]) -> Result<Inferred> {
        Ok(self.outputs.clone())
    }
}

impl Loop {
    pub fn of(node: &Node) -> Option<&Self> {
        node.operator.as_any().downcast_ref()
    }

    /// Removes a loop's unneeded stacked and summed results. A node that is not a loop is left unchanged.
    pub(super) fn trim(node: &mut Node, is_needed: &[bool]) {
        let Some(mut trimmed) = Self::of(node).cloned() else { return };
        let mut outputs = node.outputs();
        trimmed.outputs.retain(|(slot, _)| outputs.next().is_some_and(|value| *slot == 3 || is_needed[value]));
        drop(outputs);
        for slot in [4, 5] {
            let pairs = trimmed.inner[slot].iter().copied().zip(node.slots[slot].iter().copied());
            (trimmed.inner[slot], node.slots[slot]) = pairs.filter(|(_, output)| is_needed[*output]).unzip();
        }
        node.operator = DynOperator(Arc::new(trimmed));
    }

    /// The cell as a graph, with a source for each operand and an output for each output of the loop.
    pub fn graph(&self, program: &Program<'_>) -> GraphData {
        let (mut numbers, mut values, mut sources) = (HashMap::default(), Vec::new(), Vec::new());
        let fixed = |value: ValueId| program.types[value].by_axis().into_iter().map(SizeRef::Fixed).collect();
        let mut number = |value: ValueId, definition: Definition| {
            *numbers.entry(value).or_insert_with(|| {
                values.push(Value { largest: program.types[value].clone(), definition });
                values.len() - 1
            })
        };
        for &input in self.inner[..3].iter().flatten() {
            let (value, origin) = (number(input, Definition::Source(sources.len())), Default::default());
            sources.push(Source {
                name: String::new(),
                kind: SourceKind::Input,
                sizes: fixed(input),
                value,
                origin,
                held: None,
            });
        }
        let mut nodes = self.cell.clone();
        for (id, node) in nodes.iter_mut().enumerate() {
            node.id = id;
            node.replace(Role::is_bound, |value| number(value, Definition::Sizes(fixed(value))));
            node.replace(|role| role == Role::Output, |value| number(value, Definition::Node(id)));
        }
        let outputs = self.inner[3..].iter().flatten().map(|value| (String::new(), numbers[value])).collect();
        GraphData { id: new_id(), variables: Vec::new(), sources, values, nodes, outputs, fitted: Vec::new() }
    }
}

impl Program<'_> {
    /// Replaces each scan among the nodes from `first` on with a loop. A scan inside a cell is left to the cell's own plan.
    pub(super) fn gather_scans(&mut self, first: usize) -> Result<()> {
        let is_begin = |node: &Node| matches!(node.construct(), Some(Construct::ScanBegin(_)));
        let mut next = first;
        while let Some(begin) = self.nodes[next..].iter().position(is_begin).map(|offset| next + offset) {
            let rest = self.nodes.split_off(begin);
            let is_end = |node: &Node| {
                matches!(node.construct(), Some(Construct::ScanEnd(_))) && node.slots[1..3] == rest[0].slots[2..4]
            };
            let Some(end) = rest.iter().position(is_end) else { return Err(rest[0].escaped()) };
            let inside = self.gather(&rest[0], &rest[1..end], &rest[end])?;
            let escapes = |node: &&Node| node.reads().any(|value| inside.contains(&value));
            if let Some(node) = rest[end + 1..].iter().find(escapes) {
                return Err(node.escaped());
            }
            if self.roots().any(|value| inside.contains(&value)) {
                return Err(rest[0].escaped());
            }
            self.nodes.extend_from_slice(&rest[end + 1..]);
            next = begin;
        }
        Ok(())
    }

    /// Adds the nodes `between` that are the same in each round, and then the loop. Gives the values that only the cell has.
    fn gather(&mut self, begin: &Node, between: &[Node], end: &Node) -> Result<HashSet<ValueId>> {
        let (mut inside, mut cell) = (HashSet::from_iter(begin.outputs()), Vec::new());
        for node in between {
            // Each round draws anew, and a scan inside the cell stays whole.
            if !node.draws() && node.construct().is_none() && !node.reads().any(|value| inside.contains(&value)) {
                self.nodes.push(node.clone());
                continue;
            }
            if node.has_state() || node.marks.is_collective {
                let message = "a cell can neither change a state nor wait for other ranks: carry the state from round to \
                               round, or use this layer outside the scan";
                return Err(node.blame(Error::new(ErrorKind::Graph, message)));
            }
            inside.extend(node.outputs());
            cell.push(Node { marks: Marks { block: None, ..node.marks }, ..node.clone() });
        }
        let cell = [self.paths_into(&cell)?, cell].concat();
        let Some(Construct::ScanBegin(Scanned { axes, .. })) = begin.construct() else {
            unreachable!("it begins a scan")
        };
        let mut sequences = Pairs::new();
        for ((&sequence, &item), &axis) in begin.slots[0].iter().zip(&begin.slots[2]).zip(axes) {
            let (tensor, length) = (&self.types[sequence], self.types[sequence].axes()[axis].size());
            let order = Vec::from_iter([axis].into_iter().chain((0..tensor.rank()).filter(|&own| own != axis)));
            let turned = unnamed(tensor.element(), order.iter().map(|&own| tensor.axes()[own].size()));
            let turned = self.add_value(Added::Computed, turned, sequence);
            self.add_view(begin, View::Permute(order), sequence, turned);
            let rows = unnamed(self.types[item].element(), [length].into_iter().chain(self.types[item].by_axis()));
            sequences.push((item, self.converted(begin, turned, rows)));
        }
        let computed = HashSet::from_iter(cell.iter().chain([begin]).flat_map(Node::outputs));
        let reads = cell.iter().flat_map(Node::reads).chain(end.slots[3..5].iter().flatten().copied());
        let mut shared = Vec::from_iter(reads.filter(|value| !computed.contains(value)).map(|value| (value, value)));
        shared.sort_unstable();
        shared.dedup();
        let carries = begin.slots[3].iter().copied().zip(begin.slots[1].iter().copied()).collect();
        let results = [end.slots[3].clone(), end.slots[4].clone(), Values::new()];
        let [lasts, stacked, _] = self.add_loop(end, cell, [carries, sequences, shared], results, false);
        let pairs = lasts.into_iter().chain(stacked).zip(end.outputs());
        pairs.for_each(|(own, output)| self.add_view(end, View::Reshape, own, output));
        Ok(inside)
    }

    /// Copies of the nodes so far that a gradient in `cell` flows through, such as the transposition of a weight.
    fn paths_into(&self, cell: &[Node]) -> Result<Vec<Node>> {
        let gradients = cell.iter().filter(|node| node.construct() == Some(&Construct::Gradient));
        let xs = Vec::from_iter(gradients.flat_map(|node| node.slots[2].iter().copied()));
        if xs.is_empty() {
            return Ok(Vec::new());
        }
        let on_path = self.between(&self.nodes, &xs, &Vec::from_iter(cell.iter().flat_map(Node::reads)));
        let is_passed = |node: &&Node| {
            node.outputs().any(|value| on_path.contains(&value)) && node.reads().any(|value| on_path.contains(&value))
        };
        let copies = self.nodes.iter().filter(is_passed).map(|node| {
            let message =
                "a gradient inside a scan cannot flow through this layer outside it: move the layer into the cell";
            let is_plain = super::program::is_pure(node);
            if is_plain { Ok(node.clone()) } else { Err(node.blame(Error::new(ErrorKind::Graph, message))) }
        });
        copies.collect()
    }

    /// Adds a loop with these `operands`, and these next carries and results. Gives its outputs, but for the stacked carries.
    fn add_loop(
        &mut self,
        beside: &Node,
        cell: Vec<Node>,
        operands: [Pairs; 3],
        results: [Values; 3],
        is_reversed: bool,
    ) -> [Values; 3] {
        let length = self.types[operands[1][0].1].axes()[0].size();
        let [(carries, firsts), (items, sequences), (inner, shared)] =
            operands.map(|pairs| pairs.into_iter().unzip::<_, _, Values, Values>());
        let ([nexts, stacked, summed], count) = (results, carries.len());
        let stacked = Values::from_iter(carries.iter().copied().chain(stacked));
        let (mut slots, mut outputs) = (vec![firsts, sequences, shared], Inferred::new());
        for (slot, values) in (3..).zip([&nexts, &stacked, &summed]) {
            slots.push(Values::from_iter(values.iter().map(|&value| {
                let own = &self.types[value];
                outputs.push((
                    slot,
                    unnamed(own.element(), (slot == 4).then_some(length).into_iter().chain(own.by_axis())),
                ));
                self.add_value(Added::Computed, outputs[outputs.len() - 1].1.clone(), value)
            })));
        }
        let results = [slots[3].clone(), slots[4][count..].into(), slots[5].clone()];
        let inner = [carries, items, inner, nexts, stacked, summed];
        slots.extend([smallvec![], smallvec![]]);
        let operator = DynOperator(Arc::new(Loop { cell, inner, outputs, length, is_reversed }));
        self.nodes.push(Node { operator, slots, label: 0, ..beside.clone() });
        results
    }
}

impl Reverse<'_, '_> {
    /// Goes back through the loop of `node`, with the gradients that are `given` for its outputs.
    pub fn visit_loop(&mut self, node: &Node, scan: &Loop, given: &HashMap<ValueId, ValueId>) {
        let pairs =
            |slot: usize| Pairs::from_iter(scan.inner[slot].iter().copied().zip(node.slots[slot].iter().copied()));
        let carries = Pairs::from_iter(pairs(0).into_iter().filter(|(carry, _)| self.program.is_float(*carry)));
        let [items, shared] =
            [1, 2].map(|slot| Pairs::from_iter(pairs(slot).into_iter().filter(|(_, outer)| self.needs(*outer))));
        let program = &mut *self.program;
        // The gradient of a last carry is carried, that of a stacked result is a sequence, and that of a sum is shared.
        let history = scan.inner[0].iter().copied().zip(node.slots[4].iter().copied());
        let mut operands = [Pairs::new(), history.chain(pairs(1)).collect(), pairs(2)];
        let (mut ys, mut seeds) = (Values::new(), Values::new());
        for (slot, operands) in (3..).zip(&mut operands) {
            for (result, output) in pairs(slot) {
                let zeros = || (slot == 3 && program.is_float(output)).then(|| floats_like(&program.types[output]));
                let outer = match (given.get(&output), zeros()) {
                    (Some(&gradient), _) => gradient,
                    (None, Some(tensor)) => program.filled(node, tensor, 0.0, output),
                    (None, None) => continue,
                };
                let seed = program.add_value(Added::Computed, floats_like(&program.types[result]), result);
                operands.push((seed, outer));
                ys.push(result);
                seeds.push(seed);
            }
        }
        let wanted = [carries, items, shared];
        let mut gradient =
            |&(x, _): &(ValueId, ValueId)| program.add_value(Added::Computed, floats_like(&program.types[x]), x);
        let results = wanted.each_ref().map(|pairs| Values::from_iter(pairs.iter().map(&mut gradient)));
        let xs = wanted.iter().flatten().map(|(x, _)| *x).collect();
        let slots = vec![ys, seeds, xs, results.iter().flatten().copied().collect()];
        let cell = [&scan.cell[..], &[Node { operator: Construct::Gradient.into(), slots, ..node.clone() }]].concat();
        let terms = program.add_loop(node, cell, operands, results, !scan.is_reversed);
        wanted.iter().flatten().zip(terms.iter().flatten()).for_each(|(&(_, outer), &term)| self.add_term(outer, term));
    }
}
