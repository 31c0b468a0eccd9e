//! Which axis of each input counts samples.

use crate::graph::{GraphData, Source, SourceKind};
use crate::task::{Extent, TensorType};

/// The axis that counts samples wherever it stands, unless the user names others.
pub(crate) const BATCH: &str = "Batch";

/// The names of a graph's axes that count samples, and of those that are known not to.
pub(crate) struct SampleAxes<'g> {
    pub names: Vec<&'g str>,
    /// The names of the sources' other axes.
    others: Vec<&'g str>,
    /// The user has named none, so an input whose first axis has no name has its samples there.
    is_guessed: bool,
}

impl<'g> SampleAxes<'g> {
    /// The axes that the user has `named`. If there are none: `Batch`, and the first axis of each input without it,
    /// unless that is a later axis of another input or an axis of a weight, as that of a mask or of class weights is.
    pub fn of(graph: &'g GraphData, named: &[&'static str]) -> Self {
        let inputs = || graph.sources.iter().filter(|source| matches!(source.kind, SourceKind::Input));
        let axes = |source: &Source| graph.type_of(source).axes().iter().map(|axis| axis.name().unwrap_or(""));
        let guess = |source: &Source| axes(source).position(|name| name == BATCH).unwrap_or(0);
        let mut names = named.to_vec();
        if named.is_empty() {
            let later = inputs().flat_map(|input| axes(input).enumerate().filter(move |(at, _)| *at != guess(input)));
            let stored = graph.sources.iter().filter(|source| source.is_stored()).flat_map(axes);
            let features = distinct(later.map(|(_, name)| name).chain(stored));
            let firsts = inputs().filter_map(|input| axes(input).nth(guess(input)));
            names = distinct(firsts.filter(|name| *name == BATCH || !features.contains(name)));
        }
        let others = distinct(graph.sources.iter().flat_map(axes).filter(|name| !names.contains(name)));
        Self { names, others, is_guessed: named.is_empty() }
    }

    pub fn has(&self, axis: &Extent) -> bool {
        axis.name().is_some_and(|name| self.names.contains(&name))
    }

    /// The position of the samples in an input or a constant.
    pub fn find(&self, source: &Source, tensor: &TensorType) -> Option<usize> {
        let is_unnamed = tensor.axes().first().is_some_and(|first| first.name().is_none());
        let first = (self.is_guessed && is_unnamed && matches!(source.kind, SourceKind::Input)).then_some(0);
        tensor.axes().iter().position(|axis| self.has(axis)).or(first).filter(|_| !source.is_stored())
    }

    /// Notes that the samples have come to lie along `axis`, as they do after `rename` or `flatten`.
    pub fn add(&mut self, axis: &'g Extent) {
        let new = axis.name().filter(|name| !self.names.contains(name) && !self.others.contains(name));
        self.names.extend(new);
    }
}

/// Where the samples lie within an axis that others may have been merged into: there are `count`, `step` positions apart.
#[derive(Clone, Copy)]
pub(super) struct Span {
    count: usize,
    step: usize,
}

impl Span {
    pub fn whole(axis: &Extent) -> Self {
        Self { count: axis.size(), step: 1 }
    }

    /// The axis that holds all the samples after a reshape, and their span in it. `None` if no single axis does, or if
    /// there is only one sample, whose axis cannot be told from the sizes.
    pub fn reshaped(self, from: &TensorType, axis: usize, to: &TensorType) -> Option<(usize, Self)> {
        let stride = |tensor: &TensorType, axis: usize| tensor.by_axis()[axis + 1..].iter().product::<usize>();
        let step = self.step * stride(from, axis);
        let holds = |&own: &usize| {
            let (stride, size) = (stride(to, own), to.axes()[own].size());
            step.is_multiple_of(stride) && (stride * size).is_multiple_of(step * self.count)
        };
        let found = (0..to.rank()).find(holds).filter(|_| self.count > 1 && from.count() > 0)?;
        Some((found, Self { step: step / stride(to, found), ..self }))
    }
}

fn distinct<'g>(names: impl Iterator<Item = &'g str>) -> Vec<&'g str> {
    names.filter(|name| !name.is_empty()).fold(Vec::new(), |mut seen, name| {
        seen.extend((!seen.contains(&name)).then_some(name));
        seen
    })
}
