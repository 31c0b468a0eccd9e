//! Describes the optimizers' state as a single process would have it, and which ranks hold its pieces. A checkpoint
//! stores the state in that form, however many ranks share it.

use crate::engine::Engine;
use crate::error::ensure;
use crate::ranks::Part;
use crate::task::TensorType;
use crate::{Graph, Result};

pub(crate) struct OptimizerState {
    pub tensors: Vec<StateTensor>,
    /// The graph that would update the whole model, if there are other ranks.
    pub(super) update: Option<Graph>,
}

/// A tensor that the optimizers keep, by a name such as `fc1.weight.mean`.
pub(crate) struct StateTensor {
    pub name: String,
    pub whole: TensorType,
    /// The part of it that this rank holds, if its weight is spread over ranks.
    pub part: Option<Part>,
    /// Which of the ranks that share a batch holds it. `None` if they all do.
    pub owner: Option<usize>,
}

impl OptimizerState {
    /// Describes the state of the engine's optimizers. The engine's current updater must cover all the weights that it
    /// trains.
    pub fn of(engine: &Engine) -> Result<Self> {
        let (optimizers, parameters) = (engine.optimizers(), &engine.executor.parameters);
        if engine.settings().mesh.world.count() == 1 || optimizers.updaters.is_empty() {
            let tensors = optimizers.states.entries.iter().map(|entry| StateTensor {
                name: entry.name.clone(),
                whole: entry.tensor.clone(),
                part: None,
                owner: None,
            });
            return Ok(Self { tensors: tensors.collect(), update: None });
        }
        let own = &optimizers.updaters[0];
        let (updater, mut tensors) = (optimizers.updater(&engine.executor, &own.weights, true)?, Vec::new());
        for (source, weight) in updater.states() {
            let (name, whole) = (source.name.clone(), updater.graph.0.type_of(source).clone());
            let part = weight.and_then(|weight| parameters[weight].part.clone()).and_then(|part| {
                match part.whole.sizes() == whole.sizes() {
                    true => Some(Part { whole: whole.clone(), ..part }),
                    false => part.stage.is_some().then(|| Part { stage: part.stage, ..Part::of(&whole) }),
                }
            });
            tensors.push(StateTensor { name, whole, part, owner: weight.and_then(|weight| parameters[weight].owner) });
        }
        let by_name = foldhash::HashMap::from_iter(tensors.iter().map(|kept| (&kept.name, kept)));
        for (source, _) in own.states() {
            let (name, tensor) = (&source.name, own.graph.0.type_of(source));
            ensure!(
                by_name
                    .get(name)
                    .is_some_and(|kept| kept.part.as_ref().is_some_and(Part::is_cut) || kept.whole.is_like(tensor)),
                Graph,
                "the optimizer keeps `{name}`, which is neither split as its weight is nor the same on all ranks: \
                 choose an optimizer that works element by element for the weights that are split"
            );
        }
        Ok(Self { tensors, update: Some(updater.graph) })
    }
}
