//! Derives the graph that one rank runs from the graph of the whole model, in up to four passes. The first places the
//! parallel operators (`splitting.rs`), and the second narrows the tensors to this rank's parts (`local.rs`). The third
//! shards the weights (`sharding.rs`), and the last keeps only this rank's stage of a pipeline (`staging.rs`).
//!
//! ```text
//! model -> annotate -> split (local.rs) -> shard -> cut out a stage
//! ```

use std::sync::Arc;

use foldhash::HashSet;

use super::choices::Choices;
use super::local::Local;
use super::outline::{Outline, without_parallel_operators};
use super::strategy::check_micro_batches;
use super::{Parallel, Strategy, sharding, splitting, staging};
use crate::engine::pipeline::Stage;
use crate::engine::{Objective, Settings};
use crate::error::ensure;
use crate::graph::{GraphData, Node, SourceKind};
use crate::ops::exchange::Parts;
use crate::ops::spread;
use crate::ranks::{Part, Partition};
use crate::{Graph, Result};

/// One rank's share of a model: the graph that it runs, and which parts of the weights it holds.
pub(crate) struct Share {
    /// The rank's own graph. Its sources and outputs are at the same positions as the model's, so the keys that the
    /// user has for the model work for it too.
    pub graph: Graph,
    pub objective: Option<Arc<Objective>>,
    /// For each source, the part of it that this rank holds. `None` unless it is a weight or a state that is spread
    /// over ranks.
    pub parts: Vec<Option<Part>>,
    pub stage: Option<Stage>,
    /// If the session follows a strategy: the variable that counts samples, and the most samples that this rank is
    /// given. The graph's own limit is then that of the whole batch.
    pub largest: Option<(usize, usize)>,
}

impl Share {
    /// Derives this rank's share of `model`. `loss` is the position of the loss among the outputs, and `objective`
    /// analyses that loss in a graph that has been derived from the model.
    pub fn of(
        model: &Graph,
        settings: &Settings,
        (parallel, strategy): (Parallel, Option<&Strategy>),
        loss: Option<usize>,
        objective: impl Fn(&Graph) -> Result<Option<Arc<Objective>>>,
    ) -> Result<Self> {
        let mesh = &settings.mesh;
        check_micro_batches(parallel.micro_batches)?;
        ensure!(
            parallel.tensor_ranks == 1 || strategy.is_some() || model.0.nodes.iter().any(spread::is_parallel),
            Graph,
            "the model has no parallel operator, so all ranks of `Parallel::tensor` would do the same work: split some \
             layers with `replicate()` and `reduction()`, or use `Parallel::data()`"
        );
        let is_plain =
            mesh.world.count() == 1 || !(parallel.shards_weights || parallel.stages > 1 || parallel.micro_batches > 1);
        if strategy.is_none() && is_plain {
            let Local { graph, splits } = Local::of(model, mesh, parallel, loss)?;
            let part = |split: Partition| Part { split: Some(split.clone()), ..Part::of(&split.whole) };
            let parts = splits.into_iter().map(|split| split.map(part)).collect();
            return Ok(Self { objective: objective(&graph)?, graph, parts, stage: None, largest: None });
        }

        let bare = if strategy.is_some() { without_parallel_operators(model) } else { model.clone() };
        let outline = Outline::of(bare, &settings.batching);
        let choices = match strategy {
            Some(strategy) => Choices::of_strategy(&outline, strategy)?,
            None => Choices::of_parallel(&outline, parallel, mesh.data.count(), mesh.stages.count())?,
        };
        let Local { graph, splits } = Local::of(&splitting::annotate(&outline, &choices)?, mesh, parallel, loss)?;
        let (uncut, shards) = sharding::shard(&graph.0, &choices.blocks, &mesh.data)?;
        let objective = objective(&uncut)?;
        let (mut graph, mut stage, mut homes) = (uncut.clone(), None, Vec::new());
        // A session that only predicts does not cut its feed if it has states, such as a key-value cache, because those
        // belong to the batch as a whole.
        let has_state = uncut.0.sources.iter().any(|source| matches!(source.kind, SourceKind::State(_)));
        let micro_batches = if objective.is_none() && has_state { 1 } else { choices.micro_batches };
        if micro_batches > 1 || mesh.stages.count() > 1 {
            ensure!(
                micro_batches == 1 || outline.rows().is_some(),
                Graph,
                "the feed cannot be cut into micro-batches: give each input that has samples one axis of them, as its first, \
                 and declare it with `up_to`"
            );
            ensure!(
                settings.budget.is_none(),
                Setting,
                "a stage holds several micro-batches, so it has no one `memory_budget`: use a strategy's `recompute`"
            );
            let joinings = staging::joinings(&uncut, objective.as_ref(), &settings.batching, &settings.devices[0])?;
            let (incoming, outgoing, stages, samples) = (Vec::new(), Vec::new(), mesh.stages.clone(), outline.rows());
            let whole = Stage { uncut, incoming, outgoing, stages, micro_batches, samples, joinings };
            let staged = staging::cut(whole, &choices.stages())?;
            (graph, stage, homes) = (staged.graph, Some(staged.stage), staged.homes);
        }
        let part = |(index, shard)| {
            let home = homes.get(index).copied().flatten().filter(|_| mesh.stages.count() > 1);
            let (split, stage) = (splits.get(index).cloned().flatten(), home.map(|home| (home, mesh.stages.clone())));
            let part = Part { stage, split, shard, ..Part::of(model.0.type_of(&model.0.sources[index])) };
            (part.is_cut() || part.stage.is_some()).then_some(part)
        };
        let parts = shards.into_iter().enumerate().map(part).collect();
        let samples = outline.samples.filter(|_| strategy.is_some());
        let largest = samples.map(|own| (own, model.0.variables[own].max.div_ceil(mesh.data.count())));
        Ok(Self { graph: with_only_gathering_units(&graph.0), objective, parts, stage, largest })
    }
}

/// Removes the `unit` mark from the nodes of each block that gathers no sharded weight. The planner does not fuse
/// across the ends of a unit, and only blocks that gather need that restriction.
fn with_only_gathering_units(graph: &GraphData) -> Graph {
    let mut graph = graph.clone();
    let is_gathering = |node: &&Node| node.operator.downcast::<Parts>().is_some_and(|own| own.sums_gradient);
    let units = HashSet::from_iter(graph.nodes.iter().filter(is_gathering).filter_map(|node| node.marks.unit));
    graph.nodes.iter_mut().for_each(|node| node.marks.unit = node.marks.unit.filter(|unit| units.contains(unit)));
    Graph(Arc::new(graph))
}
