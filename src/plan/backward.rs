//! Turns backward nodes into tasks. What each may read and write follows from the signature of its forward node.

use smallvec::SmallVec;

use super::Purpose;
use super::instance::Instance;
use super::lowering::{Lowering, Run, operand_list};
use super::schedule::{Operand, Task, Tensor, Use, Work};
use crate::graph::{Node, ValueId};
use crate::task::erased::Pass;
use crate::task::frame::Access;
use crate::task::layout::Layout;
use crate::task::signature::Flag;
use crate::task::{ElementType, Role, Slot, SlotSetup, View};
use crate::transform::nodes::{Backward, GradientSum};

impl Lowering<'_> {
    /// Adds the tasks of one backward node. With `Run::Replay`, the values that forward did not keep are computed again
    /// first. `Run::First` is for a gradient inside the model, which reads the values of the first run.
    pub fn backward(&mut self, backward: Backward<'_>, run: Run) {
        let position = self.program.settled.producers[backward.outputs[0]].expect("it is an output");
        let node = &self.program.nodes[position];
        backward.terms.iter().for_each(|&term| self.values[term] = Some(self.home(term)));
        if let Some(unit) = node.marks.unit.filter(|_| run == Run::Replay) {
            self.gather_again(unit);
        }
        self.enter(position);
        match node.operator.0.is_view() {
            true => self.view_backward(position, node, backward),
            false => self.kernel_backward(position, node, backward, run),
        }
    }

    /// Gathers the sharded weights of a unit for its backward, unless that has been done. All of them come at once, whichever
    /// this plan needs, since other ranks may have other plans.
    fn gather_again(&mut self, unit: usize) {
        for position in self.gathers.remove(&unit).into_iter().flatten() {
            self.is_replayed[position] = true;
            self.node(position, Run::Replay);
        }
    }

    /// Adds the terms that are not in the sum yet. A gradient that nothing has flowed to is zero.
    pub fn sum(&mut self, GradientSum { terms, total, .. }: GradientSum<'_>) {
        let home = self.home(total);
        for &term in terms {
            if !self.homes.is_within(term, total) {
                self.add(None, &self.tensor(term).clone(), &home);
            }
        }
        let access = self.access(&home);
        self.schedule.zero(None, &home, access);
        self.values[total] = Some(home);
    }

    fn add(&mut self, node: Option<usize>, term: &Tensor, gradient: &Tensor) {
        let access = self.access(gradient);
        self.schedule.copy(node, term, gradient, access);
    }

    /// The gradient `tensor` with this element type and layout on the current device. It is copied only if necessary.
    fn laid_out(&mut self, node: usize, tensor: &Tensor, element: ElementType, layout: Layout) -> Tensor {
        match tensor.element == element && self.schedule.fits(tensor, &layout) {
            true => Tensor { layout, ..*tensor },
            false => self.schedule.converted(Some(node), tensor, element, layout),
        }
    }

    /// The backward of a view adds each output's gradient to the same view of the input's.
    fn view_backward(&mut self, position: usize, node: &Node, backward: Backward<'_>) {
        let (input, target) = (&self.program.types[backward.inputs[0]], self.tensor(backward.terms[0]).clone());
        let parts = node.outputs().enumerate().filter_map(|(index, output)| {
            let gradient = Some(self.tensor(backward.given_for(output)?)).filter(|own| own.buffer != target.buffer)?;
            Some((node.operator.0.view(input, index)?, gradient.clone()))
        });
        let parts = Vec::from_iter(parts);
        if parts.is_empty() {
            return;
        }
        let mut access = self.access(&target);
        if !tile(&parts, &target) {
            self.schedule.zero(Some(position), &target, access);
            access = Access::Modify;
        }
        for (view, gradient) in parts.into_iter().filter(|(_, gradient)| gradient.layout.count() > 0) {
            let (from, to) = match target.viewed(&view, &gradient.layout.sizes) {
                Some(to) => (gradient, to),
                None => {
                    let dense =
                        self.laid_out(position, &gradient, gradient.element, Layout::row_major(&gradient.layout.sizes));
                    (Tensor { layout: Layout::row_major(&target.layout.sizes), ..dense }, target.clone())
                }
            };
            self.schedule.copy(Some(position), &from, &to, access);
        }
    }

    fn kernel_backward(&mut self, position: usize, node: &Node, backward: Backward<'_>, run: Run) {
        let mut wanted = backward.inputs.iter().zip(backward.terms).peekable();
        let targets = SmallVec::<[_; 8]>::from_iter(node.bindings().map(|(slot, value)| {
            let term = wanted.next_if(|(input, _)| **input == value && slot.role().is_read() && slot.has_gradient());
            (slot, term.map(|(_, &term)| term))
        }));
        let is_passed = |slot: &Slot| slot.has(&Flag::PassesGrad);
        if targets.iter().any(|(slot, term)| term.is_some() && !is_passed(slot)) {
            if run == Run::Replay {
                self.replay_for(position, node);
                self.enter(position);
            }
            let instance = self.instances[position].take().expect("the node is no view");
            // The first strip finds out whether a gradient is overwritten or added to, and the later strips do the
            // same. A weight is not cut into strips, so later strips add to its gradient.
            let mut terms = SmallVec::<[_; 8]>::from_iter(
                targets.iter().map(|&(slot, term)| (term.filter(|_| !is_passed(slot)), None)),
            );
            for strip in 0..instance.strips.count {
                self.run_kernel((position, node, &instance), strip, backward, &mut terms, run);
            }
            self.instances[position] = Some(instance);
        }
        for term in targets.into_iter().filter(|(slot, _)| is_passed(slot)).filter_map(|(_, term)| term) {
            self.add(Some(position), &self.tensor(backward.given[0]).clone(), &self.tensor(term).clone());
        }
    }

    /// Adds the backward task for one strip. For each tensor of the node, `terms` holds the gradient term that the
    /// kernel computes, if any, and the access with which earlier strips wrote that term.
    fn run_kernel(
        &mut self,
        (position, node, instance): (usize, &Node, &Instance),
        strip: usize,
        backward: Backward<'_>,
        terms: &mut [(Option<ValueId>, Option<Access>)],
        run: Run,
    ) {
        let (strips, mut terms) = (instance.strips, terms.iter_mut());
        let (mut operands, mut taken, mut deferred) = (operand_list(node), SmallVec::<[_; 8]>::new(), Vec::new());
        for (index, (slot, request)) in node.signature().slots().iter().zip(&instance.requests).enumerate() {
            if let Some((_, stash)) = instance.stashes.iter().filter(|(own, _)| *own == index).nth(strip) {
                operands.push(Operand::of(index, stash, Access::Read));
            } else if slot.role() == Role::Scratch {
                operands.push(Operand::of(
                    index,
                    &self.hidden(position, index, request.hidden.backward),
                    Access::Overwrite,
                ));
            }
            for (&value, setup) in node.slots[index].iter().zip(&request.tensors) {
                let kept = node.keeps(slot, self.needs_gradient).then(|| {
                    let tensor = strips.cut(slot, &self.operand(position, value, run), strip);
                    let tensor = self.conformed(Some(position), &tensor, setup.element, setup.layout());
                    Use { tensor, access: Access::Read }
                });
                let (term, earlier) = terms.next().expect("there is one for each tensor");
                let gradient = match *term {
                    None if slot.role() == Role::Output && slot.has_gradient() && setup.element.is_float() => {
                        let given = backward.given_for(value).map(|given| strips.cut(slot, self.tensor(given), strip));
                        Some(self.given(position, value, given, setup))
                    }
                    Some(term) => {
                        let (target, layout) = (strips.cut(slot, self.tensor(term), strip), setup.grad_layout());
                        let access =
                            earlier.filter(|_| slot.role() != Role::Weight).unwrap_or_else(|| self.access(&target));
                        let is_first = !taken.contains(&target.buffer);
                        *earlier = Some(access);
                        taken.push(target.buffer);
                        let is_first = is_first && (access == Access::Overwrite || !setup.only_overwrites_grad);
                        Some(
                            if is_first && target.element == setup.grad_element && self.schedule.fits(&target, &layout)
                            {
                                Use { access, tensor: Tensor { layout, ..target } }
                            } else {
                                // The kernel cannot write this term directly: the target has another form or device, or
                                // is already in use, as for the second `x` of `x * x`. So the term goes to a temporary
                                // tensor, which is added afterwards.
                                let tensor = self.schedule.allocate_like(&target, setup.grad_element, layout);
                                deferred.push((tensor.clone(), target, access));
                                Use { tensor, access: Access::Overwrite }
                            },
                        )
                    }
                    None => None,
                };
                operands.push(Operand {
                    slot: index as u32,
                    element: setup.element,
                    sizes: setup.sizes().into(),
                    value: kept,
                    gradient,
                });
            }
            operands.extend((index == 0).then(|| self.row_mask(position, node)).flatten());
        }
        let (device, work) = (self.schedule.device, Work::Kernel(instance.kernel, Pass::Backward));
        self.schedule.tasks.push(Task { node: Some(position), device, work, operands });
        deferred.iter().for_each(|(term, target, access)| self.schedule.copy(Some(position), term, target, *access));
    }

    /// The gradient of an output as its kernel wants it: zeros if nothing used the output.
    fn given(&mut self, position: usize, output: ValueId, given: Option<Tensor>, setup: &SlotSetup) -> Use {
        let tensor = match given {
            Some(gradient) => self.laid_out(position, &gradient, setup.grad_element, setup.grad_layout()),
            None => {
                let zeros = self.schedule.allocate(
                    setup.grad_element,
                    setup.grad_layout(),
                    Purpose::Gradient,
                    self.owner(output),
                );
                self.schedule.zero(Some(position), &zeros, Access::Overwrite);
                zeros
            }
        };
        Use { tensor, access: Access::Read }
    }

    /// Computes again whatever the backward of `node` reads and forward did not keep.
    fn replay_for(&mut self, position: usize, node: &Node) {
        let (program, recomputation) = (self.program, self.recomputation);
        let source = |value: ValueId, reader: usize| {
            program.settled.producers[value].filter(|_| recomputation.is_replayed_for(value, reader))
        };
        let kept = node.bindings().filter(|(slot, _)| node.keeps(slot, self.needs_gradient));
        let mut pending = Vec::from_iter(kept.filter_map(|(_, value)| source(value, position)));
        let mut stashes = self.instances[position].iter().flat_map(|instance| &instance.stashes);
        if recomputation.is_in_block(position) && stashes.any(|(_, stash)| stash.layout.count() > 0) {
            pending.push(position);
        }
        let mut needed = Vec::new();
        while let Some(next) = pending.pop() {
            if !std::mem::replace(&mut self.is_replayed[next], true) {
                needed.push(next);
                pending.extend(program.nodes[next].reads().filter_map(|value| source(value, next)));
            }
        }
        needed.sort_unstable();
        needed.into_iter().for_each(|next| self.node(next, Run::Replay));
    }
}

/// Whether the views together write each element of `target` once.
fn tile(parts: &[(View, Tensor)], target: &Tensor) -> bool {
    match parts {
        [(View::Slice { axis, .. }, _), ..] => {
            let end = parts.iter().try_fold(0, |end, (view, part)| {
                (*view == View::Slice { axis: *axis, start: end }).then(|| end + part.layout.sizes[*axis])
            });
            end == Some(target.layout.sizes[*axis]) && target.layout.count() > 0
        }
        [(_, only)] => only.layout.count() > 0,
        _ => false,
    }
}
