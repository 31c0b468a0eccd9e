//! Decides where each gradient is written.
//!
//! A gradient's *home* is the tensor that it is written to. The terms of a sum go straight into the sum's home: the
//! first task overwrites it, and later ones add to it. The gradient of a permuted or reshaped tensor is a view of the
//! gradient of its input. Any other gradient is laid out like its value.

use foldhash::HashMap;

use super::lowering::Lowering;
use super::schedule::Tensor;
use super::{Optimization, Purpose};
use crate::graph::ValueId;
use crate::task::frame::Access;
use crate::task::layout::Layout;
use crate::task::{ElementType, View};
use crate::transform::Program;
use crate::transform::nodes::{Backward, GradientSum};

/// The buffer that each gradient is written to.
#[derive(Default)]
pub(super) struct Homes {
    /// For each value that is a gradient or a term of one: the value that it is the gradient of, and the sum that it is
    /// written into, which may be itself.
    of: Vec<Option<(ValueId, ValueId)>>,
    /// Maps each gradient that needs no buffer of its own to the term that it is a view of, and to that view.
    views: HashMap<ValueId, (ValueId, View)>,
    tensors: HashMap<ValueId, Tensor>,
    /// By buffer: whether a task has written it yet.
    is_written: Vec<bool>,
}

impl Homes {
    pub fn of(program: &Program<'_>) -> Self {
        let (mut homes, uses) = (Self { of: vec![None; program.types.len()], ..Self::default() }, program.uses());
        for node in &program.nodes {
            if let Some(GradientSum { of, terms, total }) = GradientSum::of(node) {
                let is_own = |term: &&ValueId| uses[**term] == 1 && homes.of[**term] == Some((of, **term));
                let producer = |term: &&ValueId| program.settled.producers[**term].map(|node| &program.nodes[node]);
                let direct = Vec::from_iter(
                    terms.iter().filter(is_own).filter(|term| producer(term).and_then(Backward::of).is_some()),
                );
                direct.into_iter().chain([&total]).for_each(|&own| homes.of[own] = Some((of, total)));
            } else if let Some(backward) = Backward::of(node) {
                backward
                    .inputs
                    .iter()
                    .zip(backward.terms)
                    .for_each(|(&input, &term)| homes.of[term] = Some((input, term)));
                let forward = &program.nodes[program.settled.producers[backward.outputs[0]].expect("it is an output")];
                let input = &program.types[backward.inputs[0]];
                for (index, output) in
                    forward.outputs().enumerate().filter(|_| program.goal.allows(Optimization::Layout))
                {
                    let given = backward
                        .given_for(output)
                        .filter(|&given| uses[given] == 1 && homes.of[given] == Some((output, given)));
                    let view = forward
                        .operator
                        .0
                        .view(input, index)
                        .filter(|_| input.count() == program.types[output].count());
                    homes.views.extend(given.zip(view).map(|(given, view)| (given, (backward.terms[0], view))));
                }
            }
        }
        homes
    }

    pub fn set(&mut self, gradient: ValueId, tensor: Tensor) {
        self.tensors.insert(gradient, tensor);
    }

    /// Whether the task that computes `term` has added it to `total` itself.
    pub fn is_within(&self, term: ValueId, total: ValueId) -> bool {
        self.of[term].is_some_and(|(_, sum)| sum == total)
    }
}

impl Lowering<'_> {
    /// The tensor that a gradient or a term is written to.
    pub fn home(&mut self, gradient: ValueId) -> Tensor {
        // A chain of views can be as long as the graph, so it is followed without recursion.
        let (mut chain, mut next) = (Vec::new(), Some(gradient));
        while let Some((of, total)) = next.and_then(|next| self.homes.of[next]) {
            chain.push((of, total));
            next = self
                .homes
                .views
                .get(&total)
                .filter(|_| !self.homes.tensors.contains_key(&total))
                .map(|(term, _)| *term);
        }
        let home = chain.into_iter().rev().fold(None, |outer: Option<Tensor>, (of, total)| {
            let viewed = || outer?.viewed(&self.homes.views[&total].1, &self.program.types[total].by_axis());
            let tensor =
                self.homes.tensors.get(&total).cloned().or_else(viewed).unwrap_or_else(|| self.laid_out_like(of));
            self.homes.set(total, tensor.clone());
            Some(tensor)
        });
        home.expect("only a gradient has a home")
    }

    fn laid_out_like(&mut self, value: ValueId) -> Tensor {
        let (tensor, owner) = (self.tensor(value), self.owner(value));
        let (layout, device) =
            (Layout::dense(&tensor.layout.sizes, &tensor.layout.order()), self.schedule.device_of(tensor));
        let present = std::mem::replace(&mut self.schedule.device, device);
        let element = if self.narrow[value] { ElementType::Bf16 } else { ElementType::F32 };
        let gradient = self.schedule.allocate(element, layout, Purpose::Gradient, owner);
        self.schedule.device = present;
        gradient
    }

    /// How the next task writes `gradient`.
    pub fn access(&mut self, gradient: &Tensor) -> Access {
        self.homes.is_written.resize(self.schedule.buffers.len(), false);
        let is_written = std::mem::replace(&mut self.homes.is_written[gradient.buffer], true);
        let buffer = &self.schedule.buffers[gradient.buffer];
        let access = match buffer.external {
            _ if is_written => return Access::Modify,
            Some(_) => Access::OverwriteOrAdd,
            None => Access::Overwrite,
        };
        if !self.program.goal.is_inspected {
            return access;
        }
        // The layers of an inspected plan may run in another order, so none is the first to write a gradient.
        let layout = Layout::row_major(&[buffer.bytes / gradient.element.bytes()]);
        self.schedule.zero(None, &Tensor { offset: 0, layout, ..*gradient }, access);
        Access::Modify
    }
}
