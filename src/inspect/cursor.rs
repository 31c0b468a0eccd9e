//! Takes a training step one layer at a time, and reads its values and gradients in between.

use std::fmt;
use std::ops::Range;

use slotgrad_kernels::copy::Transfer;

use super::needs;
use crate::engine::feed::Feed;
use crate::engine::{LazyFigures, Model, PassKind};
use crate::error::{bail, ensure, listed};
use crate::graph::{Definition, SourceKind, ValueId};
use crate::plan::{PlacedTensor, Plan, names, space};
use crate::task::Store;
use crate::task::frame::Region;
use crate::task::layout::Layout;
use crate::{Array, ElementType, Result};

/// A part of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// A kernel is prepared for its sizes.
    Init,
    /// Values are computed.
    Forward,
    /// The last of the values, the loss, is computed.
    Loss,
    /// Gradients are computed.
    Backward,
    /// Weights are changed.
    Update,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What one call of `next_layer` has run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// Its scope and operator, such as `fc1/linear`, with `#2` after a name that has occurred before.
    pub name: String,
    /// The part of the step that has run for this layer.
    pub stage: Stage,
}

/// How far a step has come.
pub(crate) struct Cursor<'s, 'f> {
    model: &'s mut Model,
    feed: Feed<'f>,
    /// The name of each node of the graph.
    names: Vec<String>,
    /// The first task that has not run: `task` in the plan of forward and backward, and `update_task` in that of the
    /// update.
    pub task: usize,
    pub update_task: usize,
    /// Whether each task has run: `done` for forward and backward, and `updated` for the update. A layer that is chosen
    /// by its name may run before its turn.
    done: Vec<bool>,
    updated: Vec<bool>,
    seed: f32,
    /// The update has passed its checks, and is not skipped.
    is_applied: bool,
    /// A task has failed, and the ones after it must not run on what it left.
    has_failed: bool,
}

impl<'s, 'f> Cursor<'s, 'f> {
    /// Starts a step, and runs nothing yet.
    pub fn new(model: &'s mut Model, feed: &Feed<'f>) -> Result<Self> {
        let (is_alone, fix) = (
            model.engine.settings().mesh.world.count() == 1 && model.pipeline.is_none(),
            "walk a session that is not `parallel`",
        );
        ensure!(is_alone, Setting, "several ranks cannot take a step one layer at a time: {fix}");
        model.open(feed, PassKind::LayerByLayer)?;
        let (names, task) = (names::distinct(&model.graph().nodes), model.plan().forward.start);
        let done = vec![false; model.plan().tasks.len()];
        Ok(Self {
            done,
            updated: Vec::new(),
            model,
            feed: feed.clone(),
            names,
            task,
            update_task: 0,
            seed: 0.0,
            is_applied: false,
            has_failed: false,
        })
    }

    /// Runs the next layer of forward or of backward.
    pub fn next_layer(&mut self, is_backward: bool) -> Result<Option<Layer>> {
        let (end, plan) = (self.end(is_backward), self.model.plan());
        // An operator that runs as its definition is several nodes of the plan, which all have its id.
        let pending = (self.task..end).filter(|&task| !self.done[task]);
        let next = first_run(pending.map(|task| (task, plan.tasks[task].node.map(|node| plan.nodes[node].id))), end);
        drop(plan);
        let Some((node, end)) = next else { return self.run_to(end).map(|()| None) };
        self.run_to(end).map(|()| Some(self.layer(node, is_backward)))
    }

    fn layer(&self, node: usize, is_backward: bool) -> Layer {
        let (outputs, loss) = (|| self.model.graph().nodes[node].outputs(), self.model.passes.objective());
        let stage = match (is_backward, loss.is_some_and(|loss| outputs().any(|value| value == loss.value))) {
            (true, _) => Stage::Backward,
            (false, true) => Stage::Loss,
            (false, false) => Stage::Forward,
        };
        Layer { name: self.names[node].clone(), stage }
    }

    /// The node of the layer with this name, or of the only one in the scope of this name.
    fn named(&self, name: &str) -> Result<usize> {
        let nodes = self.model.graph().nodes.iter();
        let mut in_scope = nodes.filter(|node| *node.origin.scope == *name && !node.operator.0.is_view());
        let only = in_scope.next().filter(|_| in_scope.next().is_none()).map(|node| node.id);
        match self.names.iter().position(|own| own == name).or(only) {
            Some(node) => Ok(node),
            None => bail!(Name, "no layer is named `{name}`: the layers are {}", listed(&self.names)),
        }
    }

    /// Runs the forward or the backward of one layer, if all that it needs has run.
    pub fn run_layer(&mut self, name: &str, is_backward: bool) -> Result<Layer> {
        let (node, plan) = (self.named(name)?, self.model.plan());
        let (layer, owner) =
            (self.layer(node, is_backward), |task: usize| plan.tasks[task].node.map(|own| plan.nodes[own].id));
        let tasks = if is_backward { plan.backward.clone() } else { plan.forward.clone() };
        let wanted = Vec::from_iter(tasks.filter(|&task| owner(task) == Some(node)));
        let (name, pass) = (&layer.name, if is_backward { Stage::Backward } else { Stage::Forward });
        ensure!(
            !wanted.iter().any(|&task| self.done[task]),
            Graph,
            "the {pass} of `{name}` has run already in this step"
        );
        let tasks = match needs::with_prerequisites(&plan, &wanted, &self.done) {
            Ok(tasks) => tasks,
            Err(task) => {
                let other = &self.names[owner(task).expect("it is a layer's")];
                bail!(Graph, "the {pass} of `{name}` needs that of `{other}`, which has not run: run that layer first")
            }
        };
        drop(plan);
        runs(tasks).into_iter().try_for_each(|tasks| self.run(tasks)).map(|()| layer)
    }

    /// Runs the remaining layers of forward or of backward at once. That is faster than one by one: each run of tasks
    /// first binds all weights, so a whole step taken layer by layer costs time in the square of the number of layers.
    pub fn finish_pass(&mut self, is_backward: bool) -> Result<()> {
        self.run_to(self.end(is_backward))
    }

    pub fn start_backward(&mut self) -> Result<()> {
        self.finish_pass(false)?;
        let Model { engine, passes, .. } = &mut *self.model;
        // Without samples there is no update, but the layers can still be looked at.
        self.seed = engine.count(passes.current())?.unwrap_or(1.0);
        engine.step.tally.check_loss()
    }

    /// Runs what is left of backward, and the checks of the update.
    pub fn start_update(&mut self) -> Result<()> {
        self.finish_pass(true)?;
        let engine = &mut self.model.engine;
        let (weights, updater) = (engine.weights.store(), &engine.optimizers().updaters[0]);
        let (checks, all, has_samples) = (updater.first_change, updater.plan.tasks.len(), engine.prepare_update()?);
        engine.executor.parameters.check_unchanged(&weights.read())?;
        self.is_applied = has_samples && engine.run_update(&mut weights.write(), 0..checks)?;
        self.update_task = if self.is_applied { checks } else { all };
        self.updated = (0..all).map(|task| task < self.update_task).collect();
        Ok(())
    }

    /// For each task of the update, the node whose weight it changes.
    fn update_owners(&self) -> Vec<Option<usize>> {
        let (graph, updater) = (self.model.graph(), &self.model.engine.optimizers().updaters[0]);
        let users = names::first_users(graph, &graph.nodes);
        let owner = |task| updater.owner(task).filter(|_| task >= updater.first_change).and_then(|id| users[id]);
        (0..self.updated.len()).map(owner).collect()
    }

    pub fn update_next_layer(&mut self) -> Result<Option<Layer>> {
        let (owners, end) = (self.update_owners(), self.updated.len());
        let pending = (self.update_task..end).filter(|&task| !self.updated[task]);
        let Some((layer, end)) = first_run(pending.map(|task| (task, owners[task])), end) else { return Ok(None) };
        self.update(self.update_task..end)?;
        Ok(Some(Layer { name: self.names[layer].clone(), stage: Stage::Update }))
    }

    /// Updates the weights of one layer.
    pub fn update_layer(&mut self, name: &str) -> Result<Layer> {
        let (node, owners) = (self.named(name)?, self.update_owners());
        let (name, tasks) =
            (self.names[node].clone(), Vec::from_iter((0..owners.len()).filter(|&task| owners[task] == Some(node))));
        ensure!(!tasks.is_empty(), Name, "`{name}` has no weight that learns, or another layer has used it first");
        ensure!(!self.is_applied || !self.updated[tasks[0]], Graph, "`{name}` has been updated already in this step");
        runs(tasks).into_iter().try_for_each(|tasks| self.update(tasks)).map(|()| Layer { name, stage: Stage::Update })
    }

    /// Updates the remaining layers, and ends the step.
    pub fn finish_update(&mut self) -> Result<LazyFigures> {
        if !self.model.engine.step.tally.has_samples() {
            return Ok(self.model.engine.pass_over());
        }
        self.update(self.update_task..self.updated.len())?;
        self.model.engine.complete(&mut self.model.engine.weights.store().write(), self.is_applied)
    }

    fn end(&self, is_backward: bool) -> usize {
        let plan = self.model.plan();
        if is_backward { plan.backward.end } else { plan.forward.end }
    }

    fn guarded(&mut self, run: impl FnOnce(&mut Model, &Feed<'f>) -> Result<()>) -> Result<()> {
        ensure!(!self.has_failed, Graph, "a layer of this step has failed, so it cannot go on: start another");
        run(self.model, &self.feed).inspect_err(|_| self.has_failed = true)
    }

    /// Runs the tasks before `end` that have not run.
    fn run_to(&mut self, end: usize) -> Result<()> {
        // Even a run of nothing reports an earlier failure.
        self.guarded(|_, _| Ok(()))?;
        runs((self.task..end).filter(|&task| !self.done[task])).into_iter().try_for_each(|tasks| self.run(tasks))
    }

    fn run(&mut self, tasks: Range<usize>) -> Result<()> {
        let seed = self.seed;
        self.guarded(|model, feed| {
            model.engine.run(model.passes.current(), tasks.clone(), feed, &[bytemuck::bytes_of(&seed)])
        })?;
        self.done[tasks].fill(true);
        self.task += self.done[self.task..].iter().take_while(|done| **done).count();
        Ok(())
    }

    /// Runs those of some tasks of the update that have not run.
    fn update(&mut self, tasks: Range<usize>) -> Result<()> {
        let weights = self.model.engine.weights.store();
        for tasks in runs(tasks.filter(|&task| !self.updated[task])) {
            self.updated[tasks.clone()].fill(true);
            self.guarded(|model, _| model.engine.run_update(&mut weights.write(), tasks).map(drop))?;
        }
        self.update_task += self.updated[self.update_task..].iter().take_while(|done| **done).count();
        self.guarded(|_, _| Ok(()))
    }

    /// The value of this name, or its gradient.
    pub fn read(&self, name: &str, is_gradient: bool) -> Result<Array> {
        self.read_value(names::find_value(self.model.graph(), &self.names, name)?, name, is_gradient)
    }

    /// A value of the graph, or its gradient. `name` is for the errors.
    pub fn read_value(&self, value: ValueId, name: &str, is_gradient: bool) -> Result<Array> {
        let (graph, plan) = (self.model.graph(), &*self.model.plan());
        let is_fed = match graph.values[value].definition {
            Definition::Source(source) => self.model.passes.current().goal().available[source],
            _ => true,
        };
        let Some(PlacedTensor { region, element, layout, whole_at }) =
            plan.tensors[value][usize::from(is_gradient)].as_ref().filter(|_| is_fed)
        else {
            ensure!(is_gradient, Feed, "`{name}` is not computed in this step: feed the inputs that it needs");
            bail!(Graph, "`{name}` has no gradient: it holds no floats, or the loss does not depend on it")
        };
        let what = if is_gradient { "the gradient of " } else { "" };
        let is_state = graph.source_of(value).is_some() && !is_gradient;
        let is_pending = |task: usize| !self.done[task] && needs::writes(&plan.tasks[task], *region);
        ensure!(
            is_state || !(self.task..*whole_at).any(is_pending),
            Graph,
            "{what}`{name}` is not complete yet: run more layers first"
        );
        let (mut values, dense) = (vec![0f32; layout.count()], Layout::row_major(&layout.sizes));
        let transfer = Transfer::new(
            &layout.sizes,
            ((*element).into(), &layout.strides),
            (ElementType::F32.into(), &dense.strides),
        );
        self.with_bytes(plan, *region, |bytes| {
            let engine = &self.model.engine.device().host().engine;
            transfer.run(engine, bytes, bytemuck::cast_slice_mut(&mut values), Store::Overwrite);
        })?;
        if is_gradient {
            values.iter_mut().for_each(|value| *value /= self.seed);
        }
        let axes = graph.values[value].largest.axes().iter().zip(&layout.sizes);
        Array::new(&Vec::from_iter(axes.map(|(axis, &size)| axis.resized(size))), bytemuck::cast_slice(&values))
    }

    /// Calls `read` with the bytes of a region of the plan, wherever they lie.
    fn with_bytes(&self, plan: &Plan, region: Region, read: impl FnOnce(&[u8])) -> Result<()> {
        let (engine, index) = (&self.model.engine, space::index(region.space));
        if region.len == 0 || region.space == space::arena(index) {
            return engine.executor.arenas.read(region).map(read);
        }
        let (parameter, weights) = (&engine.executor.parameters[index], engine.weights.read());
        let fed = || self.feed.entries.iter().find(|(key, _)| key.index == index).and_then(|(_, fed)| fed.host());
        let whole = match (&self.model.graph().sources[index].kind, parameter.entry) {
            _ if region.space == space::CONSTANTS => plan.constants.bytes(),
            _ if region.space == space::gradient(index) => parameter.gradient.bytes()?,
            (SourceKind::Constant(literal), _) => literal.bytes(),
            (SourceKind::State(_), _) => parameter.state.working.bytes()?,
            (_, Some(entry)) => weights.entries[entry].buffer.bytes()?,
            _ => fed().unwrap_or(&[]),
        };
        read(&whole[region.start..][..region.len]);
        Ok(())
    }
}

/// The first layer among `tasks`, each of which comes with its layer, and where that layer's tasks end: at the first
/// task of another layer, or else at `end`.
fn first_run(mut tasks: impl Iterator<Item = (usize, Option<usize>)>, end: usize) -> Option<(usize, usize)> {
    let first = tasks.find_map(|(_, layer)| layer)?;
    Some((first, tasks.find(|(_, layer)| layer.is_some_and(|layer| layer != first)).map_or(end, |(task, _)| task)))
}

/// Groups ascending task numbers into ranges of consecutive ones.
fn runs(tasks: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let tasks = Vec::from_iter(tasks);
    tasks.chunk_by(|one, next| one + 1 == *next).map(|run| run[0]..run[0] + run.len()).collect()
}
