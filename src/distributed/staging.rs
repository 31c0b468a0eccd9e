//! Cuts one stage of a pipeline out of a graph.
//!
//! The stage's graph keeps every value at the position that it has in the uncut graph. A value that comes from an
//! earlier stage becomes an input, and a weight or a state of another stage becomes a source with no elements.

use std::sync::Arc;

use super::spans::Spans;
use crate::batching::{Batching, Combination};
use crate::engine::Objective;
use crate::engine::pipeline::{Joining, Stage};
use crate::error::{Origin, bail, ensure};
use crate::graph::rewrite::Rewrite;
use crate::graph::{Definition, SizeRef, Source, SourceKind, Value, ValueId};
use crate::task::TensorType;
use crate::{Device, ElementType, Graph, Result};

/// Works out how each output of `graph` can be put together from the outputs of micro-batches. Fails unless the `loss`
/// can be, with each micro-batch run just once.
pub(crate) fn joinings(
    graph: &Graph,
    loss: Option<&Arc<Objective>>,
    batching: &Batching,
    device: &Device,
) -> Result<Vec<Joining>> {
    let has_sample_rows = |value: ValueId, spans: &Spans| matches!(spans.size(value, 0), Some(SizeRef::Variable(_)));
    let (spans, exact) = (Spans::of(&graph.0, &[], &[]), Batching { averages: false, ..batching.clone() });
    let joining = |&(_, value): &(String, ValueId)| {
        if let Some(loss) = loss.filter(|loss| loss.value == value) {
            ensure!(
                loss.loss().pooling().is_none(),
                Graph,
                "a pipeline starts each micro-batch's backward before it has seen the others, so its loss must be one sum or \
                 mean: call `average_losses()` on the session's builder to train on the mean of the micro-batches' own losses"
            );
            return loss.check_splittable(device).map(|()| Joining::Weighted(loss.clone()));
        }
        let objective = Objective::new(graph.clone(), value, exact.clone(), Vec::new());
        let is_number = matches!(graph.0.values[value].largest.element(), ElementType::F32 | ElementType::I64);
        Ok(match objective.loss().combination {
            _ if objective.check_splittable(device).is_err() => Joining::Impossible,
            Combination::Rows if has_sample_rows(value, &spans) => Joining::Rows,
            Combination::Weighted(_) if is_number => Joining::Weighted(Arc::new(objective)),
            _ => Joining::Impossible,
        })
    };
    graph.0.outputs.iter().map(joining).collect()
}

/// One rank's stage.
pub(super) struct Staged {
    pub graph: Graph,
    pub stage: Stage,
    /// For each source of the uncut graph, the stage that holds it, if it is a weight or a state.
    pub homes: Vec<Option<usize>>,
}

/// Cuts this rank's stage out of `stage.uncut`, and fills in `stage.incoming` and `stage.outgoing`, which must be
/// empty. `stage_of` gives the stage of each block, by the number in its nodes' `unit` mark.
pub(super) fn cut(mut stage: Stage, stage_of: &[usize]) -> Result<Staged> {
    let (uncut, stages) = (stage.uncut.clone(), stage.stages.clone());
    let (graph, own) = (&*uncut.0, stages.rank());
    let forms = stage.joinings.iter().filter_map(|joining| match joining {
        Joining::Weighted(objective) => Some(objective.loss().form()),
        _ => None,
    });
    let divisors = Vec::from_iter(forms.clone().filter_map(|form| form.divisor()));
    let spans = Spans::of(graph, &divisors, &Vec::from_iter(forms.filter_map(|form| form.counted()).flatten()));
    // The nodes that gather the graph's outputs come last and have no unit. They belong to the last stage.
    let stage_at = |node: usize| graph.nodes[node].marks.unit.map_or(stages.count() - 1, |unit| stage_of[unit]);
    let [start, end] = [own, own + 1].map(|stage| graph.nodes.partition_point(|node| stage_at(node.id) < stage));

    let mut rewrite = Rewrite::like(graph);
    for node in &graph.nodes {
        let is_free = node.outputs().next().is_some_and(|value| spans.values[value].is_none());
        match node.id < end && (node.id >= start || is_free) {
            true => rewrite.keep(node, |value| value),
            false => {
                node.outputs().for_each(|value| rewrite.graph.values[value].definition = Definition::Sizes(Vec::new()))
            }
        }
    }
    let home = |source: &Source| spans.values[source.value].map_or(0, |span| stage_at(span.first));
    let homes = Vec::from_iter(graph.sources.iter().map(|source| source.is_stored().then(|| home(source))));
    let new = &mut rewrite.graph;
    for (index, source) in
        new.sources.iter_mut().enumerate().filter(|(at, _)| homes[*at].is_some_and(|home| home != own))
    {
        let largest = TensorType { element: graph.type_of(source).element(), axes: [0.into()].into_iter().collect() };
        new.values[source.value].definition = Definition::Sizes(Vec::new());
        (source.value, source.sizes) = (new.values.len(), vec![SizeRef::Fixed(0)]);
        new.values.push(Value { largest, definition: Definition::Source(index) });
    }
    for (value, span) in spans.crossing(start) {
        let Some(sizes) = spans.as_input(graph, value) else {
            let tensor = &graph.values[value].largest;
            bail!(
                Graph,
                "{tensor} would pass between two stages, but its sizes are computed: start the stage elsewhere"
            )
        };
        let origin = graph.producer(value).map_or(Origin::default(), |node| node.origin.clone());
        stage.incoming.extend((span.last >= start).then_some((value, new.sources.len())));
        new.values[value].definition = Definition::Source(new.sources.len());
        let name = format!("(value {value} of an earlier stage)");
        new.sources.push(Source { name, kind: SourceKind::Input, sizes, value, origin, held: None });
    }
    let outgoing = spans.crossing(end).filter(|(_, span)| span.last >= end && own + 1 < stages.count());
    stage.outgoing.extend(outgoing.map(|(value, _)| value));
    Ok(Staged { graph: Graph(Arc::new(rewrite.graph)), stage, homes })
}
