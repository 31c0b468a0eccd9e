//! Turns a program's nodes into tasks: makes each node's kernel, and gives it its tensors in the form that it asks for.
//!
//! A tensor stays in the layout in which it was made, and a view shares its input's buffer. Wherever a kernel needs
//! another layout, element type or device, a copy is put before it, so a run of kernels that agree needs none.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::homes::Homes;
use super::instance::Instance;
use super::recompute::Recomputation;
use super::schedule::{Operand, Schedule, Task, Tensor, Work};
use super::{Optimization, Owner, Purpose, narrow, space};
use crate::Result;
use crate::graph::{Node, ValueId};
use crate::task::erased::Pass;
use crate::task::frame::Access;
use crate::task::layout::Layout;
use crate::task::{ElementType, Role, View};
use crate::transform::nodes::{Backward, GradientSum};
use crate::transform::{Added, Program};

pub(super) struct Lowering<'a> {
    pub program: &'a Program<'a>,
    pub recomputation: &'a Recomputation,
    pub needs_gradient: &'a [bool],
    /// For each value, whether it and its gradient are stored as `bf16`, although their type is `f32`.
    pub narrow: Vec<bool>,
    pub schedule: Schedule,
    /// Where each value is after forward, and after its node has been replayed in backward.
    pub values: Vec<Option<Tensor>>,
    replayed_values: HashMap<ValueId, Tensor>,
    /// By node: whether it has been replayed.
    pub is_replayed: Vec<bool>,
    /// By unit: the nodes that have gathered its weights in forward, and not yet in backward.
    pub gathers: HashMap<usize, Vec<usize>>,
    pub homes: Homes,
    /// For each node, its kernel and what that asked for. A view has none.
    pub instances: Vec<Option<Instance>>,
    /// The copies made so far, by their source, type, layout and device.
    conversions: HashMap<(Tensor, ElementType, Layout, usize), Tensor>,
    /// The first buffer that belongs to a step. Earlier ones hold what the caller gives, constants and folded results.
    first_step_buffer: usize,
}

type Outputs = SmallVec<[Tensor; 1]>;

/// Whether a node runs for the first time, or again in backward.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Run {
    First,
    Replay,
}

pub(super) fn lower(program: &Program<'_>, recomputation: &Recomputation) -> Result<Schedule> {
    let (goal, count, constant) = (program.goal, program.types.len(), &program.settled.constant);
    let mut lowering = Lowering {
        program,
        recomputation,
        needs_gradient: &program.settled.needs_gradient,
        narrow: narrow::choose(program),
        schedule: Schedule { init_times: vec![None; program.nodes.len()], ..Schedule::default() },
        values: vec![None; count],
        replayed_values: HashMap::default(),
        is_replayed: vec![false; program.nodes.len()],
        gathers: HashMap::default(),
        homes: Homes::of(program),
        instances: program.nodes.iter().map(|_| None).collect(),
        conversions: HashMap::default(),
        first_step_buffer: 0,
    };
    lowering.place_given();
    (0..program.nodes.len()).filter(|&node| constant[node]).try_for_each(|node| lowering.first_run(node))?;
    (lowering.schedule.forward, lowering.first_step_buffer) =
        (lowering.schedule.tasks.len(), lowering.schedule.buffers.len());
    (0..program.backward).filter(|&node| !constant[node]).try_for_each(|node| lowering.first_run(node))?;
    for (position, &value) in program.outputs.iter().enumerate() {
        let lent =
            goal.lent.iter().position(|&own| own == value).filter(|_| !program.outputs[..position].contains(&value));
        let space = lent.map(|lent| space::arena(program.processors.len() + lent));
        lowering.output(
            value,
            program.types[value].element(),
            goal.external_outputs.then(|| space::given(position)).or(space),
        );
    }
    lowering.schedule.backward = lowering.schedule.tasks.len();
    (program.backward..program.nodes.len())
        .filter(|&node| !constant[node])
        .try_for_each(|node| lowering.first_run(node))?;
    for lookup in &program.lookups {
        lowering.output(lookup.ids, ElementType::I64, None);
        lowering.output(lookup.gradient, ElementType::F32, None);
    }
    Ok(lowering.finish())
}

impl Lowering<'_> {
    /// Gives their places to the values that no node computes, and to the gradients that go to the caller's buffers.
    fn place_given(&mut self) {
        let (program, goal) = (self.program, self.program.goal);
        for (index, source) in goal.graph.sources.iter().enumerate() {
            let (value, element) =
                (source.value, source.held.map_or(program.types[source.value].element(), |held| held.element));
            self.schedule.device = goal.placement.source(index);
            self.values[value] = Some(self.external(value, element, Purpose::Value, space::source(index)));
            if goal.wants_gradient(index) && !goal.transient_gradients && !goal.is_by_rows(index) {
                let tensor = self.external(value, ElementType::F32, Purpose::Gradient, space::gradient(index));
                self.homes.set(program.gradients[value].expect("the gradient is wanted"), tensor);
            }
        }
        self.schedule.device = 0;
        for value in goal.graph.values.len()..program.types.len() {
            let (element, sizes) = (program.types[value].element(), || program.types[value].by_axis());
            self.values[value] = match program.added(value) {
                Some(&Added::Seed(position)) => {
                    Some(self.external(value, element, Purpose::Gradient, space::given(position)))
                }
                Some(Added::Constant(literal)) => Some(self.schedule.constant(
                    element,
                    Layout::row_major(&sizes()),
                    literal.bytes(),
                    self.owner(value),
                )),
                _ => None,
            };
        }
    }

    fn finish(mut self) -> Schedule {
        let (goal, gradients) = (self.program.goal, &self.program.gradients);
        let gradient = |value: ValueId| self.values[(*gradients.get(value)?)?].clone();
        for (index, source) in goal.graph.sources.iter().enumerate().filter(|_| goal.transient_gradients) {
            let both = self.values[source.value].clone().zip(gradient(source.value));
            self.schedule.transient_gradients.extend(both.map(|(value, gradient)| (index, value, gradient)));
        }
        if goal.is_inspected {
            let each = (0..goal.graph.values.len()).map(|value| [self.values[value].clone(), gradient(value)]);
            self.schedule.inspected = each.collect();
        }
        self.schedule
    }

    /// What a buffer for `value` is named after.
    pub fn owner(&self, value: ValueId) -> Owner {
        Owner::Value(self.program.namesake(value))
    }

    fn purpose(&self, value: ValueId) -> Purpose {
        let is_bool = self.program.types[value].element() == ElementType::Bool;
        if is_bool && self.program.row_masks.values().any(|&mask| mask == value) {
            Purpose::RowMask
        } else {
            Purpose::Value
        }
    }

    /// A row-major tensor with the sizes of `value`, which fills a space outside the arena.
    fn external(&mut self, value: ValueId, element: ElementType, purpose: Purpose, space: usize) -> Tensor {
        let layout = Layout::row_major(&self.program.types[value].by_axis());
        let tensor = self.schedule.allocate(element, layout, purpose, self.owner(value));
        self.schedule.buffers[tensor.buffer].external = Some(space);
        tensor
    }

    /// Where the first run of its node put `value`.
    pub fn tensor(&self, value: ValueId) -> &Tensor {
        self.values[value].as_ref().expect("a value is computed before it is used")
    }

    /// The tensor that the node at `position` reads for `value` in this run.
    pub fn operand(&self, position: usize, value: ValueId, run: Run) -> Tensor {
        let is_replayed = run == Run::Replay && self.recomputation.is_replayed_for(value, position);
        is_replayed.then(|| self.replayed_values.get(&value)).flatten().unwrap_or_else(|| self.tensor(value)).clone()
    }

    /// Makes the node's device the one on which new buffers are made.
    pub fn enter(&mut self, position: usize) {
        self.schedule.device = self.program.goal.device_of(&self.program.nodes[position]);
    }

    fn first_run(&mut self, position: usize) -> Result<()> {
        let node = &self.program.nodes[position];
        if let Some(backward) = Backward::of(node) {
            self.backward(backward, if position < self.program.backward { Run::First } else { Run::Replay });
            return Ok(());
        }
        if let Some(sum) = GradientSum::of(node) {
            self.sum(sum);
            return Ok(());
        }
        self.enter(position);
        if !node.operator.0.is_view() {
            self.instantiate(position).map_err(|error| node.blame(error))?;
        }
        if let Some(unit) = node.marks.unit.filter(|_| node.marks.gathers_again) {
            self.gathers.entry(unit).or_default().push(position);
        }
        self.node(position, Run::First);
        Ok(())
    }

    pub fn node(&mut self, position: usize, run: Run) {
        let node = &self.program.nodes[position];
        self.enter(position);
        let outputs = match self.instances[position].take() {
            None => self.view(position, node, run),
            Some(mut instance) => {
                let outputs = self.kernel(position, node, &mut instance, run);
                // The instance is needed again only if backward replays or differentiates this node.
                let returns =
                    self.recomputation.may_replay(position) || node.outputs().any(|own| self.needs_gradient[own]);
                self.instances[position] = returns.then_some(instance);
                outputs
            }
        };
        for (value, mut tensor) in node.outputs().zip(outputs) {
            let (element, sizes) = (self.stored(node, value, &tensor), &tensor.layout.sizes);
            if !self.program.goal.allows(Optimization::Layout) {
                let row_major = Layout::row_major(sizes);
                if node.operator.0.is_view() || element != tensor.element || !tensor.layout.coincides(&row_major) {
                    tensor = self.materialised(position, value, &tensor, element, row_major);
                }
            } else if element != tensor.element {
                tensor =
                    self.materialised(position, value, &tensor, element, Layout::dense(sizes, &tensor.layout.order()));
            }
            match run {
                Run::First => self.values[value] = Some(tensor),
                Run::Replay => _ = self.replayed_values.insert(value, tensor),
            }
        }
    }

    /// The element type in which to store the output `value` of `node`, which was produced as `tensor`.
    fn stored(&self, node: &Node, value: ValueId, tensor: &Tensor) -> ElementType {
        let types = &self.program.types;
        // A view of a narrow weight is widened only by a kernel that cannot read it.
        let is_same = |input: ValueId| node.operator.0.is_view() && types[input].element() == types[value].element();
        let is_lazy = self.program.goal.allows(Optimization::Layout) && !self.program.goal.is_inspected;
        match self.narrow[value] {
            true => ElementType::Bf16,
            false if is_lazy && node.reads().next().is_some_and(is_same) => tensor.element,
            false => types[value].element(),
        }
    }

    /// Copies `tensor` into a buffer of `value`'s own.
    fn materialised(
        &mut self,
        position: usize,
        value: ValueId,
        tensor: &Tensor,
        element: ElementType,
        layout: Layout,
    ) -> Tensor {
        let own = self.schedule.allocate(element, layout, Purpose::Value, self.owner(value));
        self.schedule.copy(Some(position), tensor, &own, Access::Overwrite);
        own
    }

    fn view(&mut self, position: usize, node: &Node, run: Run) -> Outputs {
        let types = &self.program.types;
        let value = node.reads().next().expect("a view has an input");
        let mut input = self.operand(position, value, run);
        let keeps_rows = |(index, output): (usize, ValueId)| {
            node.operator.0.view(&types[value], index) == Some(View::Reshape)
                && types[output].by_axis() == types[value].by_axis()
        };
        if input.element.is_blocks() && !node.outputs().enumerate().all(keeps_rows) {
            input = self.schedule.converted(Some(position), &input, ElementType::F32, input.layout.clone());
        }
        let output = |(index, output): (usize, ValueId)| {
            let (view, sizes) =
                (node.operator.0.view(&types[value], index).expect("it is a view"), types[output].by_axis());
            input.viewed(&view, &sizes).unwrap_or_else(|| {
                let dense =
                    self.conformed(Some(position), &input, input.element, Layout::row_major(&input.layout.sizes));
                dense.viewed(&view, &sizes).expect("a row-major tensor can be given any shape")
            })
        };
        node.outputs().enumerate().map(output).collect()
    }

    fn kernel(&mut self, position: usize, node: &Node, instance: &mut Instance, run: Run) -> Outputs {
        let mut outputs = Outputs::new();
        instance.stashes.clear();
        (0..instance.strips.count).for_each(|strip| self.strip((position, node, strip), instance, run, &mut outputs));
        outputs
    }

    /// Adds the task of one strip. The first allocates the `outputs`.
    fn strip(
        &mut self,
        (position, node, strip): (usize, &Node, usize),
        instance: &mut Instance,
        run: Run,
        outputs: &mut Outputs,
    ) {
        let (mut operands, mut write_backs, strips, mut output) = (operand_list(node), Vec::new(), instance.strips, 0);
        for (index, (slot, request)) in node.signature().slots().iter().zip(&instance.requests).enumerate() {
            if slot.role().is_hidden() {
                let tensor = self.hidden(position, index, request.hidden.forward);
                operands.push(Operand::of(index, &tensor, Access::Overwrite));
                instance.stashes.extend((slot.role() == Role::Stash).then_some((index, tensor)));
            }
            for (&value, setup) in node.slots[index].iter().zip(&request.tensors).filter(|_| slot.role() != Role::Size)
            {
                operands.push(match slot.role() {
                    Role::Output => {
                        if strip == 0 {
                            let element =
                                if self.narrow[value] && strips.count > 1 { ElementType::Bf16 } else { setup.element };
                            let layout = Layout::dense(&self.program.types[value].by_axis(), &setup.order);
                            outputs.push(self.schedule.allocate(
                                element,
                                layout,
                                self.purpose(value),
                                self.owner(value),
                            ));
                        }
                        let mut tensor = strips.cut(slot, &outputs[output], strip);
                        output += 1;
                        if tensor.element != setup.element || !tensor.layout.coincides(&setup.layout()) {
                            let seen = self.schedule.allocate_like(&tensor, setup.element, setup.layout());
                            write_backs.push((seen.clone(), std::mem::replace(&mut tensor, seen)));
                        }
                        Operand::of(index, &Tensor { layout: setup.layout(), ..tensor }, Access::Overwrite)
                    }
                    Role::State => {
                        let state = self.state(position, value, &mut instance.snapshots, run);
                        let mut seen = state.clone();
                        if state.element != setup.element || !self.schedule.fits(&state, &setup.layout()) {
                            seen = self.schedule.converted(Some(position), &state, setup.element, setup.layout());
                            write_backs.push((seen.clone(), state));
                        }
                        Operand::of(index, &seen, Access::Modify)
                    }
                    _ => {
                        let tensor = strips.cut(slot, &self.operand(position, value, run), strip);
                        Operand::of(
                            index,
                            &self.conformed(Some(position), &tensor, setup.element, setup.layout()),
                            Access::Read,
                        )
                    }
                });
                operands.extend(self.kept(node, index, value, setup));
            }
            operands.extend((index == 0).then(|| self.row_mask(position, node)).flatten());
        }
        operands.extend(instance.constants.iter().map(|own| Operand::of(node.slots.len() - 1, own, Access::Read)));
        self.schedule.tasks.push(Task {
            node: Some(position),
            device: self.schedule.device,
            work: Work::Kernel(instance.kernel, Pass::Forward),
            operands,
        });
        write_backs.iter().for_each(|(seen, state)| self.schedule.copy(Some(position), seen, state, Access::Overwrite));
    }

    /// A replay must see the state that the first run saw, and must not change it again, so it runs on a snapshot.
    fn state(&mut self, position: usize, value: ValueId, snapshots: &mut Vec<(ValueId, Tensor)>, run: Run) -> Tensor {
        if let Some((_, snapshot)) = snapshots.iter().find(|(own, _)| run == Run::Replay && *own == value) {
            return snapshot.clone();
        }
        let mut state = self.tensor(value).clone();
        if self.program.goal.is_rehearsal && self.schedule.buffers[state.buffer].external.is_some() {
            state = self.schedule.converted(Some(position), &state, state.element, state.layout.clone());
            self.values[value] = Some(state.clone());
        }
        if self.recomputation.may_replay(position) {
            snapshots
                .push((value, self.schedule.converted(Some(position), &state, state.element, state.layout.clone())));
        }
        state
    }

    /// A new scratch or stash for the slot at `index` of a node.
    pub fn hidden(&mut self, node: usize, index: usize, count: usize) -> Tensor {
        let slot = &self.program.nodes[node].signature().slots()[index];
        let purpose = if slot.role() == Role::Stash { Purpose::Stash } else { Purpose::Scratch };
        let element = slot.element.exact().expect("the macro gives hidden slots an exact type");
        self.schedule.allocate(element, Layout::row_major(&[count]), purpose, Owner::Slot { node, slot: index })
    }

    /// `tensor` in the given form: itself if it has that form, or else a copy.
    pub fn conformed(&mut self, node: Option<usize>, tensor: &Tensor, element: ElementType, layout: Layout) -> Tensor {
        let is_narrowed = tensor.element == ElementType::F32 && matches!(element, ElementType::Bf16 | ElementType::F16);
        if tensor.element != element && !is_narrowed {
            // This copy is not cached: keeping a widened copy until backward would undo the saving of a narrow type.
            return self.schedule.converted(node, tensor, element, layout);
        }
        if !is_narrowed && self.schedule.fits(tensor, &layout) {
            return Tensor { layout, ..*tensor };
        }
        // Two more kinds of copy are not cached: the expansion of a broadcast tensor, and a copy inside a recomputed
        // block, which must keep nothing for backward.
        let is_kept =
            tensor.layout.span() >= layout.count() && node.is_none_or(|node| !self.recomputation.is_in_block(node));
        let key = (tensor.clone(), element, layout, self.schedule.device);
        if let Some(known) = self.conversions.get(&key) {
            return known.clone();
        }
        let copy = self.schedule.converted(node, tensor, element, key.2.clone());
        if is_kept {
            self.conversions.insert(key, copy.clone());
        }
        copy
    }

    /// Makes `value` readable after forward: row-major, in the arena or in the caller's `space`.
    fn output(&mut self, value: ValueId, element: ElementType, space: Option<usize>) {
        let tensor = self.tensor(value).clone();
        let layout = Layout::row_major(&tensor.layout.sizes);
        self.schedule.device = self.schedule.device_of(&tensor);
        let is_ready = tensor.buffer >= self.first_step_buffer
            && self.schedule.buffers[tensor.buffer].external.is_none()
            && tensor.element == element
            && tensor.layout.coincides(&layout)
            && self.schedule.is_whole(&tensor);
        let output = if is_ready { tensor } else { self.schedule.converted(None, &tensor, element, layout) };
        self.schedule.buffers[output.buffer].external = space;
        self.schedule.outputs.push(output);
    }
}

/// An empty list with exactly the capacity for the operands of a task of `node`. A plan holds very many of these lists,
/// so spare capacity would add up.
pub(super) fn operand_list(node: &Node) -> Vec<Operand> {
    let slots = node.signature().slots().iter().zip(&node.slots);
    Vec::with_capacity(slots.map(|(slot, values)| values.len() + usize::from(slot.role().is_hidden())).sum())
}
