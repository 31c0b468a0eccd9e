//! The two parts of a batch that the checks follow: its main input, and the class of each sample.

use crate::batching::BATCH;
use crate::engine::feed::Feed;
use crate::error::Origin;
use crate::graph::{GraphData, SizeRef, Source, ValueId};
use crate::review::facts::{Comparison, behind, same};
use crate::review::probe::{data, elements};
use crate::task::ElementType;

/// Which sources of a graph hold the main input and the classes.
#[derive(Clone, Copy)]
pub(crate) struct Roles {
    features: Option<ValueId>,
    labels: Option<ValueId>,
}

pub(crate) struct Batch<'a> {
    pub(super) features: Option<Rows<'a>>,
    pub(super) labels: Option<Rows<'a>>,
}

/// The data of a source, with one row for each sample.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub origin: &'a Origin,
    pub element: ElementType,
    bytes: &'a [u8],
    /// The elements in a row.
    pub width: usize,
}

impl Roles {
    pub fn of(graph: &GraphData, is_data: &dyn Fn(&Source) -> bool) -> Self {
        let losses = || graph.nodes.iter().filter_map(Comparison::of);
        let targets = Vec::from_iter(losses().map(|loss| behind(graph, loss.target, |_, _| true)));
        let is_sampled = |source: &&Source| is_data(source) && row_width(graph, source).is_some();
        let inputs = graph.sources.iter().filter(is_sampled).filter(|source| !targets.contains(&source.value));
        let classes =
            losses().filter(Comparison::classifies).filter_map(|loss| graph.source_of(same(graph, loss.target)));
        Self {
            features: inputs.rev().max_by_key(|source| row_width(graph, source)).map(|source| source.value),
            labels: classes
                .filter(is_sampled)
                .find(|source| row_width(graph, source) == Some(1))
                .map(|source| source.value),
        }
    }

    pub fn batch<'a>(self, graph: &'a GraphData, feed: &Feed<'a>) -> Batch<'a> {
        let rows = |value: Option<ValueId>| {
            let source = graph.source_of(value?)?;
            let (element, width) = (graph.type_of(source).element(), row_width(graph, source)?);
            Some(Rows { origin: &source.origin, element, bytes: data(graph, source, feed)?, width })
        };
        Batch { features: rows(self.features), labels: rows(self.labels) }
    }
}

/// The elements of one sample, if the samples lie along the first axis and all have the same size.
fn row_width(graph: &GraphData, source: &Source) -> Option<usize> {
    let later = graph.type_of(source).axes().get(1..)?;
    let is_fixed = source.sizes[1..].iter().all(|size| matches!(size, SizeRef::Fixed(_)));
    let is_first = later.iter().all(|axis| axis.name() != Some(BATCH));
    Some(later.iter().map(|axis| axis.size()).product()).filter(|&width| is_fixed && is_first && width > 0)
}

impl<'a> Rows<'a> {
    pub fn each(self) -> std::slice::ChunksExact<'a, u8> {
        self.bytes.chunks_exact(self.width * self.element.bytes())
    }

    pub fn values(self) -> impl Iterator<Item = f32> + Clone {
        elements(self.element, self.bytes)
    }
}
