//! Builds a session together with the other ranks. Each step of the build succeeds on all ranks, or fails on all.

use std::slice;

use super::buckets::assign_owners;
use super::optimizer_state::OptimizerState;
use super::reducer::DataParallel;
use super::{Parallel, Ranks, Share, Strategy};
use crate::engine::pipeline::Pipeline;
use crate::engine::{Engine, Model, allocation};
use crate::error::ensure;
use crate::ranks::Tag::Building;
use crate::{Device, Graph, Result};

/// Joins the job. All ranks get the first rank's `seed`. A rank that was given no `devices` gets a CPU device with its
/// share of the cores.
pub(crate) fn join(seed: &mut Option<u64>, devices: &mut Vec<Device>) -> Result<Ranks> {
    let world = Ranks::world()?;
    *seed = world.value_of(Building, 0, *seed)?;
    let device = (devices.is_empty() && world.count() > 1).then(|| Device::builder().threads(world.cores()).build());
    devices.extend(world.agree(Building, device.transpose())?);
    Ok(world)
}

/// Tells a model that has not been planned yet about this rank's `share`: its parts of the weights, its stage of a
/// pipeline, and how its gradients are summed with those of other ranks.
pub(crate) fn divide(model: &mut Model, parallel: Parallel, share: Share, cached_plans: usize) {
    let Model { engine, passes, whole, .. } = model;
    let (count, parameters) = (engine.settings().mesh.data.count(), &mut engine.executor.parameters);
    parameters.iter_mut().zip(share.parts).for_each(|(parameter, part)| parameter.part = part);
    // The sources after the model's own stand for values from an earlier stage. The pipeline owns their buffers, so
    // their parameters get no elements.
    parameters[whole.0.sources.len()..].iter_mut().for_each(|own| own.tensor.axes = [0.into()].into_iter().collect());
    share.largest.into_iter().for_each(|(variable, size)| passes.largest[variable] = size);
    model.pipeline = share.stage.map(|stage| Box::new(Pipeline::new(stage, cached_plans)));
    if engine.optimizers.is_none() || count == 1 {
        return;
    }
    engine.reducer = Some(Box::new(DataParallel::new(parallel, Some(&passes.graph.0))));
    // Owners are balanced separately for the weights that are trained now and for the rest, which may be unfrozen
    // later.
    for is_trained in [true, false].into_iter().filter(|_| parallel.shards_optimizer) {
        let is_due = |&id: &usize| passes.graph.0.sources[id].is_stored() && passes.differentiated[id] == is_trained;
        let ids = (0..parameters.len()).filter(is_due).filter(|&id| !parameters[id].is_sharded()).collect();
        assign_owners(parameters, ids, &mut vec![0; count]);
    }
}

/// Compares a planned model with those of the other ranks, allocates it, and gives it the first rank's weights.
pub(crate) fn start_static(model: &mut Box<Model>, parallel: Parallel, strategy: Option<&Strategy>) -> Result<()> {
    let (engine, world) = (&model.engine, model.engine.settings().mesh.world.clone());
    if world.count() > 1 {
        let rest = format!("attributes and constants with the checksum {:08x}", checksum(&model.whole));
        let listing = Vec::from_iter(model.whole.to_string().lines().map(str::to_owned).chain([rest]));
        world.compare(Building, "models", &listing)?;
        let mut lines = Vec::from_iter(strategy.map(|own| format!("the strategy {own:?}")));
        if let Some((optimizers, objective)) = engine.optimizers.as_ref().zip(model.passes.objective()) {
            let losses = model.graph().outputs.iter().filter(|(_, value)| *value == objective.value);
            lines.extend(losses.map(|(name, _)| format!("the loss {name}")));
            let trained = optimizers.updaters[0].weights.iter().map(|&id| &engine.executor.parameters[id].name);
            lines.extend(trained.map(|name| format!("the trained weight {name}")));
            let update = world.agree(Building, OptimizerState::of(engine))?.update;
            lines.extend(update.map(|update| format!("optimizers with the checksum {:08x}", checksum(&update))));
        }
        connect(engine, parallel, lines)?;
    }
    world.agree(Building, allocation::allocate(slice::from_mut(model), "this session"))?;
    level_weights(&model.engine, model.engine.executor.parameters.iter().filter_map(|parameter| parameter.entry))
}

/// Compares the settings of a traced session with those of the other ranks, and gives it the first rank's weights. Its
/// model is not known yet, so that is not compared.
pub(crate) fn start_traced(engine: &mut Engine, parallel: Parallel) -> Result<()> {
    let cause = "its ranks may record different graphs, so no operator can wait for the others";
    ensure!(
        parallel.tensor_ranks == 1
            && parallel.stages == 1
            && parallel.micro_batches == 1
            && !parallel.talks_in_passes(),
        Setting,
        "a traced session cannot have `Parallel::tensor`, a pipeline, `shard_weights` or `sync_batch_norm`, since {cause}: use `Parallel::data()`"
    );
    ensure!(
        engine.optimizers.is_some(),
        Setting,
        "only a traced session that trains can be `parallel`: add an optimizer"
    );
    if engine.settings().mesh.world.count() == 1 {
        return Ok(());
    }
    let (optimizers, names) = (engine.optimizers(), engine.weights.names());
    let updates = optimizers.groups.iter().filter_map(|group| group.sample_update());
    let mut lines = Vec::from_iter(updates.map(|own| format!("an optimizer with the checksum {:08x}", checksum(&own))));
    lines.push(format!("{:?}", optimizers.start.freezing));
    lines.extend(names.iter().map(|name| format!("the shared weight {name}")));
    engine.reducer = Some(Box::new(DataParallel::new(parallel, None)));
    connect(engine, parallel, lines)?;
    level_weights(engine, 0..names.len())
}

fn checksum(graph: &Graph) -> u32 {
    crc32fast::hash(graph.to_json().unwrap_or_default().as_bytes())
}

/// Checks that all ranks have the same `lines`, and the same settings where a difference would make their weights drift
/// apart. Then it connects the accelerators of the ranks that exchange tensors.
fn connect(engine: &Engine, parallel: Parallel, mut lines: Vec<String>) -> Result<()> {
    let (device, mesh) = (engine.device(), &engine.settings().mesh);
    let kind = if device.accelerator().is_some() { "a GPU" } else { "a CPU" };
    let precision = format!("{kind} in {:?}", device.host().engine.precision());
    lines.splice(..0, [format!("{parallel:?}"), format!("{:?}", engine.settings().batching), precision]);
    if let Some(optimizers) = &engine.optimizers {
        lines.extend(optimizers.rates.iter().map(|rate| format!("the learning rate {rate}")));
        // Rounded, since another machine's cosine may round the other way.
        let factor = |step| format!("the schedule {:.4} at step {step}", optimizers.schedule.factor(step));
        lines.extend([0, 10, 1000].map(factor));
    }
    mesh.world.compare(Building, "settings", &lines)?;
    let Some(accelerator) = device.accelerator() else { return Ok(()) };
    // Each stage connects with both of its neighbours. All ranks connect the pairs that start at an even stage first,
    // and the others second, so no two wait for each other.
    let pairs = [1, 0].map(|side| (&mesh.neighbours[(side + mesh.stages.rank()) % 2], mesh.stages.count() > 1));
    let groups = [
        (&mesh.tensor, true),
        (&mesh.gradients, engine.reducer.is_some()),
        (&mesh.data, parallel.talks_in_passes()),
        (&mesh.world, engine.optimizers.is_some() && (mesh.model.count() > 1 || parallel.shards_weights)),
    ];
    // All ranks hear of a failure to connect one group, so that none is left waiting in the next group.
    let mut needed = groups.into_iter().chain(pairs).filter(|(_, is_needed)| *is_needed);
    needed.try_for_each(|(ranks, _)| mesh.world.agree(Building, accelerator.connect(ranks)))
}

/// Overwrites these `entries` of the store with the values of the first rank that holds the same part. The ranks'
/// values can differ if a store was filled before the session was built.
fn level_weights(engine: &Engine, entries: impl Iterator<Item = usize>) -> Result<()> {
    let (mesh, mut weights) = (&engine.settings().mesh, engine.weights.write());
    let mut level = |entry: usize| {
        let entry = &mut weights.entries[entry];
        let groups = match &entry.part {
            None => [Some(&mesh.world), None],
            Some(part) => [part.split.is_none().then_some(&mesh.tensor), part.shard.is_none().then_some(&mesh.data)],
        };
        let mut bytes = entry.buffer.bytes()?.to_vec();
        groups.into_iter().flatten().try_for_each(|ranks| ranks.broadcast(Building, 0, &mut bytes))?;
        entry.write(&bytes)
    };
    entries.filter(|_| mesh.world.count() > 1).try_for_each(&mut level).map_err(|error| mesh.world.abandon(error))
}
