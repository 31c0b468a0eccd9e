//! Tells each rank of the weights and states that the other ranks' traces have declared.

use super::Parallel;
use super::buckets::assign_owners;
use crate::engine::Engine;
use crate::graph::GraphData;
use crate::ranks::Tag::Declaring;
use crate::{Graph, Registry, Result};

/// Gives all ranks the same parameters, in one order, with the values of the first rank that has declared each.
///
/// The ranks already have their first `shared` parameters in common. `new` is a graph that declares this rank's other
/// parameters, if it has any. `declare` is called with each rank's such graph: it creates the parameters that do not
/// exist here yet, and returns the id of the parameter for each of the graph's sources.
pub(crate) fn share_declarations(
    engine: &mut Engine,
    parallel: Parallel,
    (shared, new): (usize, Option<Graph>),
    mut declare: impl FnMut(&mut Engine, &GraphData) -> Result<Vec<usize>>,
) -> Result<()> {
    let ranks = engine.settings().mesh.data.clone();
    let mut has_new = Vec::from_iter((0..ranks.count()).map(|rank| f64::from(rank == ranks.rank() && new.is_some())));
    ranks.sum_wide(Declaring, shared, &mut has_new)?;
    let (text, mut placed) = (new.map(|new| new.to_json()).transpose()?, Vec::new());
    for root in (0..ranks.count()).filter(|&root| has_new[root] > 0.0) {
        let text = ranks.value_of(Declaring, root, text.clone())?.unwrap_or_default();
        let ids = Graph::from_json(&text, &Registry::builtin()).and_then(|graph| declare(engine, &graph.0));
        let (mut ids, known) = (ranks.agree(Declaring, ids)?, foldhash::HashSet::from_iter(placed.iter().copied()));
        ids.retain(|id| !known.contains(id));
        for id in ids {
            let (parameter, mut weights) = (&mut engine.executor.parameters[id], engine.weights.write());
            parameter.position = shared + placed.len();
            placed.push(id);
            // The weight's version is not raised, so that the step which has declared the weight can go on.
            let buffer = &mut weights.entries[parameter.entry.expect("a trace's parameters are linked")].buffer;
            buffer.edit(|bytes| ranks.broadcast(Declaring, root, bytes))??;
        }
    }
    if parallel.shards_optimizer && !placed.is_empty() {
        let (parameters, mut loads) = (&mut engine.executor.parameters, vec![0; ranks.count()]);
        parameters.iter().for_each(|own| own.owner.into_iter().for_each(|owner| loads[owner] += own.tensor.count()));
        assign_owners(parameters, placed, &mut loads);
    }
    Ok(())
}
