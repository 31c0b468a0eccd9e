//! Replaces pairs of neighbouring nodes with what their operators' rules offer.

use smallvec::SmallVec;

use super::program::Program;
use super::second_order::has_second_order;
use crate::graph::analysis::flags;
use crate::graph::{Node, ValueId};
use crate::task::signature::{Argument, Flag};
use crate::task::{ElementType, Fused, Linearity, Member, Pair, Role, Slot, Value, View};

type Positions = SmallVec<[usize; 2]>;

pub(super) fn fuse(program: &mut Program<'_>) {
    // Which values a gradient of a gradient reaches is known only once it has been spelled out.
    let (has_gradients, uses) = (program.gradient_nodes().next().is_some(), program.uses());
    let needs_gradient = match has_gradients {
        true => (0..uses.len()).map(|value| program.is_float(value)).collect(),
        false => flags(uses.len(), program.between(&program.nodes, &program.differentiated(), &program.seeds)),
    };
    let (producers, constant) = (program.producers(), program.constant_nodes(&needs_gradient));
    let nodes = std::mem::take(&mut program.nodes).into_iter().map(Some).collect();
    let mut fuser = Fuser { program, has_gradients, nodes, producers, constant, uses, needs_gradient };
    for second in 0..fuser.nodes.len() {
        while let Some((absorbed, fused)) = fuser.offer(second) {
            fuser.replace(&absorbed, second, fused);
        }
    }
    program.nodes = fuser.nodes.into_iter().flatten().collect();
}

struct Fuser<'a> {
    program: &'a Program<'a>,
    /// The graph asks for gradients, so the backward of a fused operator may be differentiated.
    has_gradients: bool,
    /// `None` where a node has been absorbed by a later one.
    nodes: Vec<Option<Node>>,
    producers: Vec<Option<usize>>,
    constant: Vec<bool>,
    uses: Vec<usize>,
    needs_gradient: Vec<bool>,
}

impl Fuser<'_> {
    /// Tries to fuse the node at `position` with the producer of one of its operands. Returns the positions of the
    /// earlier nodes that are absorbed, and the fused node.
    fn offer(&self, position: usize) -> Option<(Positions, Node)> {
        let second = self.nodes[position].as_ref()?;
        // The latest producer comes first: moving it keeps its inputs alive for the shortest time.
        // A narrow float must be rounded, which a kernel that never stores it would not do.
        let is_narrow =
            |link: ValueId| matches!(self.program.types[link].element(), ElementType::Bf16 | ElementType::F16);
        let mut links = SmallVec::<[_; 8]>::from_iter(second.reads().filter(|&link| !is_narrow(link)));
        links.sort_by_key(|&link| std::cmp::Reverse(self.producers[link]));
        links.into_iter().find_map(|link| {
            let mut absorbed = self.reshapes_before(second, link);
            let made = absorbed.last().map_or(Some(link), |&view| self.nodes[view].as_ref()?.reads().next())?;
            let producer =
                self.producers[made].filter(|&producer| self.constant[producer] == self.constant[position])?;
            absorbed.push(producer);
            let first = self.nodes[producer].as_ref()?;
            let mut modes = [first, second].into_iter().filter(|node| node.signature().takes(Argument::Mode));
            let goal = self.program.goal;
            let mode = modes.next().map_or(goal.mode, |node| goal.mode_of(node));
            if modes.any(|node| goal.mode_of(node) != mode) {
                return None;
            }
            let pair = Pair {
                first: member(first),
                second: member(second),
                link: Value(link),
                mode,
                types: &self.program.types,
                needs_grad: &self.needs_gradient,
            };
            let mut offers = [first, second].into_iter().filter_map(|node| node.operator.0.fuse(&pair));
            // This looks at every operand, so a node with very many must not pay for it on each link.
            offers
                .find_map(|offer| self.accept(offer, first, second, link))
                .filter(|_| self.can_move(first, second, made != link))
                .map(|fused| (absorbed, fused))
        })
    }

    /// A loss takes its logits as rows, whatever their leading axes are. So if `link` is the logits of `second`, and only a
    /// reshaping of a layer's rows, this gives the views that lead back to that layer.
    fn reshapes_before(&self, second: &Node, link: ValueId) -> Positions {
        let (types, mut views, mut value) = (&self.program.types, Positions::new(), link);
        if !second.bindings().any(|(slot, own)| own == link && slot.has(&Flag::Logits)) {
            return views;
        }
        while let Some((position, Some(node))) =
            self.producers[value].filter(|_| self.uses[value] == 1).map(|own| (own, &self.nodes[own]))
        {
            if node.operator.0.linearity() == Linearity::Affine {
                return views;
            }
            let Some(input) = node.reads().next().filter(|_| node.construct().is_none() && node.outputs().count() == 1)
            else {
                break;
            };
            let (from, to) = (&types[input], &types[value]);
            let is_reshape = match node.operator.0.view(from, 0) {
                Some(View::Reshape) => true,
                Some(View::Permute(order)) => order.is_sorted(),
                _ => false,
            };
            let keeps_rows = from.element() == to.element() && from.by_axis().last() == to.by_axis().last();
            if !is_reshape || !keeps_rows || self.needs_gradient[input] != self.needs_gradient[value] {
                break;
            }
            views.push(position);
            value = input;
        }
        Positions::new()
    }

    /// Whether `first` can run as late as `second`, and nothing else needs its outputs.
    fn can_move(&self, first: &Node, second: &Node, is_viewed: bool) -> bool {
        let private = |value: ValueId| {
            self.uses[value] == second.reads().filter(|&read| read == value).count() + usize::from(is_viewed)
        };
        let mut states = first.bindings().filter(|(slot, _)| slot.role() == Role::State);
        let setting = |node: &Node| (node.marks, self.program.goal.device_of(node));
        setting(first) == setting(second)
            && first.outputs().all(private)
            && states.all(|(_, state)| self.uses[state] == 1)
    }

    /// Makes a node of the operator that a fusion rule has offered, if it can safely replace `first` and `second`.
    fn accept(&self, offer: Fused, first: &Node, second: &Node, link: ValueId) -> Option<Node> {
        let has_kernel = self.program.processors[self.program.goal.device_of(second)].has_kernel(&offer.operator);
        if !has_kernel || (self.has_gradients && !has_second_order(&offer.operator)) {
            return None;
        }
        let signature = offer.operator.signature();
        let mut slots = vec![SmallVec::new(); signature.slots().len()];
        for (slot, values) in offer.slots {
            slots[signature.position(slot)?].extend(values);
        }
        let random =
            Vec::from_iter([first, second].into_iter().filter(|node| node.signature().takes(Argument::Random)));
        let label = random.first().map_or(0, |node| node.label);
        let Node { id, origin, marks, .. } = if first.origin.scope.is_empty() { second } else { first };
        let node = Node { operator: offer.operator, slots, id: *id, origin: origin.clone(), label, marks: *marks };

        let is_between = |value: ValueId| value == link || first.outputs().any(|output| output == value);
        let is_given = |(slot, value): (&Slot, ValueId)| {
            let kind = |role: Role| if role.is_read() { Role::Input } else { role };
            let mut given = first.bindings().chain(second.bindings());
            given.any(|(its, other)| other == value && kind(its.role()) == kind(slot.role())) && !is_between(value)
        };
        let keeps_outputs =
            second.outputs().all(|value| self.uses[value] == 0 || node.outputs().any(|kept| kept == value));
        let flows = |node: &Node, value| node.differentiable(|_| true).any(|other| other == value);
        let keeps_gradients = [first, second].into_iter().all(|old| {
            let mut needed = old.differentiable(|_| true).filter(|&value| self.needs_gradient[value]);
            needed.all(|value| flows(&node, value) || is_between(value))
        });
        if random.len() > 1 || !node.bindings().all(is_given) || !keeps_outputs || !keeps_gradients {
            return None;
        }
        let types = &self.program.types;
        let inferred = node.infer(|value| &types[value]).ok()?;
        node.has_outputs(&inferred, types).then_some(node)
    }

    fn replace(&mut self, absorbed: &[usize], second: usize, fused: Node) {
        for old in absorbed.iter().chain([&second]).filter_map(|&position| self.nodes[position].take()) {
            old.operands().for_each(|value| self.uses[value] -= 1);
        }
        fused.operands().for_each(|value| self.uses[value] += 1);
        self.nodes[second] = Some(fused);
    }
}

fn member(node: &Node) -> Member<'_> {
    Member { operator: &node.operator, slots: &node.slots }
}
