//! Times the tasks of real steps. The steps run on copies, so they leave the session unchanged.

use std::time::Duration;

use super::Profile;
use crate::device::Watch;
use crate::engine::feed::{Feed, Seeds};
use crate::engine::{Backward, Engine, Model};
use crate::error::ensure;
use crate::graph::keys::Key;
use crate::optim::Schedule;
use crate::plan::Plan;
use crate::weights::Provenance;
use crate::{Error, Result};

/// How often [`Session::profile`](crate::Session::profile) runs the step.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Iterations {
    warm_up: usize,
    measured: usize,
}

impl Iterations {
    /// This many measured steps, after two that warm the caches.
    pub fn new(measured: usize) -> Self {
        Self { warm_up: 2, measured }
    }

    /// The steps that run before any is measured.
    pub fn warm_up(self, warm_up: usize) -> Self {
        Self { warm_up, ..self }
    }
}

/// Times steps on copies of the weights and of the optimizers' state.
pub(crate) fn profile(model: &mut Model, feed: &Feed<'_>, iterations: Iterations) -> Result<Profile> {
    ensure!(iterations.measured > 0, Setting, "`Iterations::new(0)` measures nothing: give at least 1");
    ensure!(model.pipeline.is_none(), Setting, "a pipeline cannot be profiled: ask `CostModel::price` for its layers");
    model.allocate()?;
    model.engine.recover()?;
    let (engine, beside) = (&model.engine, model.engine.device().unlimited());
    let mut weights = engine.weights.snapshot(&beside)?;
    // The copies count as settled, so that weights which were never loaded or trained can be timed too.
    weights.write().entries.iter_mut().for_each(|entry| entry.provenance = Provenance::Settled);
    let states = engine.executor.parameters.iter().map(|parameter| parameter.state.duplicate(&beside));
    let (mut states, mut counts, mut watch) = (states.collect::<Result<Vec<_>>>()?, engine.counts, Watch::Time);
    // At the rate 0 the update does the same work, but no number of steps can make the weights diverge.
    let mut optimizing = match &engine.optimizers {
        Some(own) => Some((own.states.duplicate(&beside)?, Schedule::from_fn(|_| 0.0), own.loss_scale)),
        None => None,
    };
    let mut observer = None;
    let mut exchange = |engine: &mut Engine| {
        use std::mem::swap;
        swap(&mut engine.weights, &mut weights);
        swap(&mut engine.observer, &mut observer);
        swap(&mut engine.counts, &mut counts);
        swap(&mut engine.executor.settings.watch, &mut watch);
        engine.executor.parameters.iter_mut().zip(&mut states).for_each(|(own, state)| swap(&mut own.state, state));
        if let Some((own, (states, schedule, loss_scale))) = engine.optimizers.as_mut().zip(optimizing.as_mut()) {
            swap(&mut own.states, states);
            swap(&mut own.schedule, schedule);
            swap(&mut own.loss_scale, loss_scale);
        }
    };
    exchange(&mut model.engine);
    let profile = Error::catching(|| measure(model, feed, iterations));
    exchange(&mut model.engine);
    profile
}

fn measure(model: &mut Model, feed: &Feed<'_>, iterations: Iterations) -> Result<Profile> {
    (0..iterations.warm_up).try_for_each(|_| step(model, feed))?;
    let (mut times, mut inits) = (Vec::new(), Vec::new());
    for _ in 0..iterations.measured {
        step(model, feed)?;
        times.push(each_plan(model, |plan| plan.times.clone()).concat());
    }
    // Planning is far slower than a small step, and does not vary enough to be worth as many rounds.
    for _ in 0..iterations.measured.min(3) {
        let fresh = model.passes.current().executable.plan_first()?;
        inits.push(Vec::from_iter(fresh.plan().init_times.iter().map(|time| time.unwrap_or_default())));
    }
    let at = |rounds: &[Vec<Duration>], index: usize| {
        median(rounds.iter().filter_map(|round| round.get(index).copied()).collect())
    };
    let mut tasks = 0..;
    each_plan(model, |plan| plan.times.iter_mut().zip(&mut tasks).for_each(|(time, task)| *time = at(&times, task)));
    model.plan().init_times.iter_mut().enumerate().for_each(|(node, time)| *time = time.map(|_| at(&inits, node)));
    model.engine.device().accelerator().iter().try_for_each(|own| own.list_launches(&mut model.plan()))?;
    Ok(Profile::of(model))
}

/// The median of `times`, or zero if there are none.
pub(crate) fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times.get(times.len() / 2).copied().unwrap_or_default()
}

fn step(model: &mut Model, feed: &Feed<'_>) -> Result<()> {
    match model.passes.backward {
        Backward::None => {
            let outputs = model.passes.possible_outputs(feed)?;
            model.evaluate(feed, outputs, None)
        }
        Backward::FromLoss(_) if model.passes.transient_gradients => {
            model.forward(feed)?;
            model.engine.backward_and_update(model.passes.current(), feed).map(drop)
        }
        Backward::FromLoss(_) => {
            model.forward(feed).and_then(|()| model.backward(feed))?;
            model.reduce().and_then(|()| model.engine.update()).map(drop)
        }
        Backward::FromOutputs(_) => {
            model.forward(feed)?;
            let (graph, mut seeds) = (model.graph(), Seeds::new());
            let ones = |&index: &usize| (index, vec![1f32; model.plan().counts[graph.outputs[index].1]]);
            let ones = Vec::from_iter(model.passes.seeded_outputs().iter().map(ones));
            for (index, ones) in &ones {
                seeds.0.push((Key { graph: graph.id, index: *index }, bytemuck::cast_slice(ones)));
            }
            model.backward_from(feed, &seeds)
        }
    }
}

/// Calls `visit` with the current plan, and then with those of the update.
pub(crate) fn each_plan<T>(model: &mut Model, mut visit: impl FnMut(&mut Plan) -> T) -> Vec<T> {
    let mut results = vec![visit(&mut model.plan())];
    let updaters = model.engine.optimizers.iter_mut().flat_map(|optimizers| &mut optimizers.updaters);
    results.extend(updaters.map(|updater| visit(&mut updater.plan)));
    results
}
