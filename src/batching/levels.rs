//! Works out, for each value that the loss depends on, how it follows from the samples of the batch.

use smallvec::SmallVec;

use super::pooling::{Pooling, Statistic};
use super::samples::{SampleAxes, Span};
use super::{Denominator, Form};
use crate::graph::axes::{label, labelled, viewed_axis};
use crate::graph::construct::Construct;
use crate::graph::{Definition, GraphData, Node, SizeRef, SourceKind, ValueId};
use crate::task::{Extent, Linearity, Mixing, Reduced, Role, Slot, TensorType, View};

/// How a value depends on the samples.
///
/// A *statistic* is a sum or a mean over the samples. Statistics can be nested, as when a variance needs the mean.
/// `round` is the number of nested statistics whose totals over the large batch must be known before a micro-batch can
/// compute the value correctly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    /// The value does not depend on the samples, like a weight.
    Shared,
    /// It has a part for each sample, along `axis`.
    Each { axis: usize, round: usize },
    /// It is a sum or a mean over the samples, or a linear function of such.
    Statistic { form: Form, round: usize },
    /// It is any other function of statistics.
    Summary { round: usize },
    /// It is part of a gradient that the graph spells out.
    Backward,
    /// Samples meet in another way, at this node.
    Mixed(usize),
}

impl Level {
    fn round(self) -> usize {
        match self {
            Self::Each { round, .. } | Self::Statistic { round, .. } | Self::Summary { round } => round,
            _ => 0,
        }
    }
}

/// A node that is taken to keep the samples apart, though its operator does not say so.
#[derive(Clone)]
pub(crate) struct Doubt {
    pub node: usize,
    /// For each value in its slots, the axis along which the samples lie.
    pub axes: Vec<Option<usize>>,
}

/// Where the samples along one axis of an operand are in one output.
#[derive(Clone, Copy, PartialEq)]
enum SampleFlow {
    At(usize),
    Summed,
}

pub(super) struct Levels<'g> {
    graph: &'g GraphData,
    axes: SampleAxes<'g>,
    /// The level of each value of the graph.
    pub(super) levels: Vec<Level>,
    /// How the samples lie within their axis, where that is known.
    spans: Vec<Option<Span>>,
    is_learned: Vec<bool>,
    is_opaque: Vec<bool>,
    /// Whether one sum divided by another, as in a masked mean, counts as a mean.
    divides: bool,
    /// By node: whether it needs the large batch's totals of the statistics that it reads.
    needs_totals: Vec<bool>,
    pub doubts: Vec<Doubt>,
    pub carriers: Vec<ValueId>,
}

impl<'g> Levels<'g> {
    pub fn of(
        graph: &'g GraphData,
        loss: ValueId,
        named: &[&'static str],
        is_opaque: &dyn Fn(usize) -> bool,
        divides: bool,
    ) -> Self {
        let is_weight = |source: usize| matches!(graph.sources[source].kind, SourceKind::Weight(_));
        let mut all = Self {
            graph,
            axes: SampleAxes::of(graph, named),
            levels: vec![Level::Shared; graph.values.len()],
            spans: vec![None; graph.values.len()],
            is_learned: graph.depending(is_weight),
            is_opaque: vec![false; graph.values.len()],
            divides,
            needs_totals: vec![false; graph.nodes.len()],
            doubts: Vec::new(),
            carriers: Vec::new(),
        };
        let is_needed = graph.ancestors([loss], true);
        for (index, source) in graph.sources.iter().enumerate().filter(|(_, source)| is_needed[source.value]) {
            match all.axes.find(source, graph.type_of(source)) {
                Some(axis) => all.enter(source.value, axis),
                None => all.is_opaque[source.value] = is_opaque(index),
            }
        }
        for node in graph.nodes.iter().filter(|node| node.outputs().any(|value| is_needed[value])) {
            all.follow(node);
        }
        all
    }

    pub fn at(&self, value: ValueId) -> Level {
        self.levels[value]
    }

    /// The names of the axes that count samples, as text for an error message.
    pub fn axis_names(&self) -> String {
        let mut names = Vec::from_iter(self.carriers.iter().filter_map(|&value| match self.levels[value] {
            Level::Each { axis, .. } => self.tensor(value).axes()[axis].name(),
            _ => None,
        }));
        names.sort_unstable();
        names.dedup();
        if names.is_empty() { "the first axis".to_owned() } else { names.join(" and ") }
    }

    /// The statistics whose totals are needed for the `loss`.
    pub fn pooling(self, loss: ValueId) -> Pooling {
        let readers = self.graph.nodes.iter().filter(|node| self.needs_totals[node.id]);
        let mut values = Vec::from_iter(readers.flat_map(Node::reads).chain([loss]));
        values.sort_unstable();
        values.dedup();
        let statistics = values.into_iter().filter_map(|value| match self.levels[value] {
            Level::Statistic { form, round } => {
                Some(Statistic { value, form, round, is_learned: self.is_learned[value] })
            }
            _ => None,
        });
        Pooling { statistics: statistics.collect(), needs_totals: self.needs_totals }
    }

    fn tensor(&self, value: ValueId) -> &'g TensorType {
        &self.graph.values[value].largest
    }

    fn enter(&mut self, value: ValueId, axis: usize) {
        self.levels[value] = Level::Each { axis, round: 0 };
        self.spans[value] = Some(Span::whole(&self.tensor(value).axes()[axis]));
        self.carriers.push(value);
    }

    fn follow(&mut self, node: &Node) {
        node.operands().for_each(|value| self.follow_sizes(node, value));
        if self.follow_construct(node) {
            return;
        }
        // Decide which operands count. A custom gradient is trusted to be the gradient of its value, so its recipe is
        // ignored. The size operand of a view counts only for a broadcast, which repeats data along those sizes.
        let view = node.reads().next().and_then(|input| node.operator.0.view(self.tensor(input), 0));
        let counts = |slot: &Slot| match (node.construct(), &view) {
            (Some(Construct::Graft), _) => slot.has_gradient(),
            (_, Some(view)) => slot.role() != Role::Size || matches!(view, View::Broadcast(_)),
            _ => true,
        };
        let operands = node.bindings().filter(|(slot, _)| slot.role().is_bound() && counts(slot));
        let operands = SmallVec::<[_; 8]>::from_iter(operands.map(|(slot, value)| (slot, value, self.levels[value])));
        let any = |test: fn(Level) -> bool| operands.iter().map(|(.., level)| *level).find(|&level| test(level));
        // The total of a statistic is known one round after the micro-batches have computed their own parts of it.
        let after = |level: Level| level.round() + usize::from(matches!(level, Level::Statistic { .. }));
        let round = operands.iter().map(|(.., level)| after(*level)).max().unwrap_or(0);
        let is_whole = |level| matches!(level, Level::Statistic { .. } | Level::Summary { .. });

        let level = if node.construct() == Some(&Construct::Incoming) {
            Level::Backward
        } else if let Some(settled) =
            any(|level| level == Level::Backward).or(any(|level| matches!(level, Level::Mixed(_))))
        {
            self.needs_totals[node.id] = true;
            settled
        } else if operands.iter().any(|&(_, value, _)| self.is_opaque[value]) {
            Level::Mixed(node.id)
        } else if any(|level| matches!(level, Level::Each { .. })).is_some() {
            // The gradient of a statistic that flows back into the samples is itself a sum over the large batch.
            let flows_back = |&(slot, value, level): &(&Slot, ValueId, Level)| {
                is_whole(level) && (node.construct().is_some() || (self.is_learned[value] && node.has_gradient(slot)))
            };
            if !operands.iter().any(flows_back) {
                self.needs_totals[node.id] = true;
                return self.follow_samples(node, &operands, round);
            }
            Level::Mixed(node.id)
        } else if any(is_whole).is_some() {
            self.linear(node).unwrap_or_else(|| {
                self.needs_totals[node.id] = true;
                Level::Summary { round }
            })
        } else {
            Level::Shared
        };
        node.outputs().for_each(|value| self.levels[value] = level);
    }

    /// Sets the level of a value that holds only sizes. One of its axes counts samples if it has the name of a sample
    /// axis, or takes its size from one.
    fn follow_sizes(&mut self, node: &Node, value: ValueId) {
        let Definition::Sizes(sizes) = &self.graph.values[value].definition else { return };
        let counts_samples = |(size, axis): (&SizeRef, &Extent)| match *size {
            SizeRef::Of(other, at) if matches!(self.levels[other], Level::Each { axis, .. } if axis == at) => true,
            _ => self.axes.has(axis),
        };
        let each = sizes.iter().zip(self.tensor(value).axes()).map(counts_samples);
        match Vec::from_iter(each.enumerate().filter(|(_, counts)| *counts))[..] {
            [] => {}
            [(axis, _)] => self.enter(value, axis),
            _ => self.levels[value] = Level::Mixed(node.id),
        }
    }

    /// Gives each output of a node with samples in some of its `operands` its level.
    fn follow_samples(&mut self, node: &Node, operands: &[(&'static Slot, ValueId, Level)], round: usize) {
        let with_samples =
            SmallVec::<[_; 4]>::from_iter(operands.iter().filter_map(|&(slot, value, level)| match level {
                Level::Each { axis, .. } => Some((slot, value, axis)),
                _ => None,
            }));
        for (index, (slot, output)) in node.bindings().filter(|(slot, _)| slot.role() == Role::Output).enumerate() {
            let mut courses = with_samples.iter().map(|&operand| self.course(node, operand, (index, slot, output)));
            let first = courses.next().flatten();
            // Only the value of a graft has the output's axes.
            let agreed = first.filter(|_| node.construct().is_some() || courses.all(|other| other == first));
            self.levels[output] = match agreed {
                Some(SampleFlow::At(axis)) => {
                    self.axes.add(&self.tensor(output).axes()[axis]);
                    self.spans[output] = self.span_in(node, with_samples[0], (index, output, axis));
                    Level::Each { axis, round }
                }
                Some(SampleFlow::Summed) => self.summed(node, with_samples[0].1, output, round),
                None => Level::Mixed(node.id),
            };
        }
        let is_unknown = |&(slot, value, axis): &(&'static Slot, ValueId, usize)| {
            self.graph.mixing(node, slot, self.tensor(value), axis) == Mixing::Unknown
        };
        let axis = |value: ValueId| if let Level::Each { axis, .. } = self.levels[value] { Some(axis) } else { None };
        if !node.operator.0.is_view()
            && with_samples.iter().any(is_unknown)
            && node.outputs().any(|own| axis(own).is_some())
        {
            self.doubts.push(Doubt { node: node.id, axes: node.bindings().map(|(_, value)| axis(value)).collect() });
        }
    }

    /// How the samples of an operand lie within the axis of an output that they have come to.
    fn span_in(
        &self,
        node: &Node,
        (slot, value, from_axis): (&'static Slot, ValueId, usize),
        (index, output, axis): (usize, ValueId, usize),
    ) -> Option<Span> {
        let (span, from, to) = (self.spans[value]?, self.tensor(value), self.tensor(output));
        match node.operator.0.view(from, index) {
            Some(View::Reshape) if slot.role() != Role::Size => {
                span.reshaped(from, from_axis, to).filter(|&(found, _)| found == axis).map(|(_, span)| span)
            }
            _ => (from.axes()[from_axis].size() == to.axes()[axis].size()).then_some(span),
        }
    }

    /// Where the samples along `axis` of an operand end up in one output. `None` if the node mixes them.
    fn course(
        &self,
        node: &Node,
        (slot, value, axis): (&'static Slot, ValueId, usize),
        (index, output_slot, output): (usize, &'static Slot, ValueId),
    ) -> Option<SampleFlow> {
        let (from, to) = (self.tensor(value), self.tensor(output));
        let named = || to.axes().iter().position(|own| own.name().is_some() && own.name == from.axes()[axis].name);
        match node.operator.0.view(from, index) {
            Some(_) if slot.role() == Role::Size => return Some(SampleFlow::At(axis)),
            // One sample that is made a scalar is its own sum.
            Some(_) if to.rank() == 0 => return Some(SampleFlow::Summed),
            Some(View::Reshape) if from.by_axis() != to.by_axis() => {
                let named = named().or(to.axes().iter().position(|own| self.axes.has(own)));
                let divided = self.spans[value].and_then(|span| span.reshaped(from, axis, to)).map(|(axis, _)| axis);
                return named.or(divided).or(viewed_axis(&View::Reshape, from, to, axis)).map(SampleFlow::At);
            }
            Some(view) => return viewed_axis(&view, from, to, axis).map(SampleFlow::At),
            None => {}
        }
        let tied = || labelled(output_slot, to.rank(), label(slot, from.rank(), axis));
        match self.graph.mixing(node, slot, from, axis) {
            Mixing::Apart | Mixing::Normalised | Mixing::Joined => tied().map(SampleFlow::At),
            Mixing::ApartAt(position) => (position < to.rank()).then_some(SampleFlow::At(position)),
            Mixing::Summed => Some(SampleFlow::Summed),
            Mixing::Unknown => {
                tied().or_else(named).map(SampleFlow::At).or(node.operator.0.reduction().map(|_| SampleFlow::Summed))
            }
            Mixing::Mixed => None,
        }
    }

    /// The level of an `output` that sums over the samples of `input`.
    fn summed(&self, node: &Node, input: ValueId, output: ValueId, round: usize) -> Level {
        let in_slot = |name: &str| node.bindings().find(|(slot, _)| slot.name() == name).map(|(_, value)| value);
        let divisor = match node.operator.0.reduction() {
            Some(Reduced::MeanBy(slot)) => in_slot(slot),
            Some(Reduced::WeightedMean { weights, total }) => in_slot(weights).and(in_slot(total)),
            _ => None,
        };
        let is_first = node.outputs().next() == Some(output);
        let form = match (node.operator.0.reduction(), divisor) {
            // One sample that is made a scalar could as well be its own mean, which is what a loss is meant to be.
            _ if node.operator.0.is_view() => Form::Mean(Denominator::One),
            // A term that is added to the sum, such as a bias, would count once for each micro-batch.
            (None, _) if node.reads().count() > 2 => return Level::Mixed(node.id),
            (None | Some(Reduced::Sum), _) => Form::Sum,
            (_, Some(divisor)) if divisor == output => Form::Sum,
            _ if !is_first => return Level::Mixed(node.id),
            (_, Some(divisor)) => Form::Mean(Denominator::Tensor(divisor)),
            (_, None) => Form::Mean(Denominator::Count(input, output)),
        };
        Level::Statistic { form, round }
    }

    /// The level of a node that reads statistics and no samples, if its result is a statistic too.
    fn linear(&self, node: &Node) -> Option<Level> {
        let reads = SmallVec::<[_; 4]>::from_iter(node.reads().map(|value| (value, self.levels[value])));
        let form = |level: Level| if let Level::Statistic { form, .. } = level { Some(form) } else { None };
        let mut statistics = reads.iter().map(|(_, level)| *level).filter(|level| *level != Level::Shared);
        let (count, round) = (statistics.clone().count(), reads.iter().map(|(_, level)| level.round()).max()?);
        let first = form(statistics.next()?)?;
        let form = match (self.graph.linearity(node), &reads[..]) {
            // Adding a shared term is fine for a mean, whose weights add up to 1. In a sum it would be counted once for
            // each micro-batch.
            (Linearity::Sum, _) => {
                let agree = statistics.all(|level| form(level).is_some_and(|other| self.are_alike(first, other)));
                Some(first).filter(|_| agree && (first != Form::Sum || count == reads.len()))?
            }
            (Linearity::Product, _) if count == 1 => first,
            (Linearity::Quotient, [_, (_, Level::Shared)]) => first,
            (
                Linearity::Quotient,
                &[(_, Level::Statistic { .. }), (divisor, Level::Statistic { form: Form::Sum, .. })],
            ) if self.divides
                && first == Form::Sum
                && self.tensor(divisor).rank() == 0
                && !self.is_learned[divisor] =>
            {
                Form::Mean(Denominator::Tensor(divisor))
            }
            _ => return None,
        };
        Some(Level::Statistic { form, round })
    }

    /// Whether two statistics weigh all micro-batches in the same proportions.
    fn are_alike(&self, first: Form, second: Form) -> bool {
        match (first, second) {
            (Form::Mean(Denominator::Count(a, b)), Form::Mean(Denominator::Count(c, d))) => {
                self.varying_axes(a, b) == self.varying_axes(c, d)
            }
            _ => first == second,
        }
    }

    /// The axes of `all` that `each` lacks, but for those that have the same size in every micro-batch.
    fn varying_axes(&self, all: ValueId, each: ValueId) -> Vec<(&'g str, usize)> {
        let (graph, mut kept) = (self.graph, self.tensor(each).axes().to_vec());
        // In a trace, which has no variables, only the sizes of weights are known to last.
        let lasting = || graph.sources.iter().filter(|source| source.is_stored() || !graph.variables.is_empty());
        let is_fixed = |axis: &Extent| {
            axis.name().is_some_and(|name| graph.variables.iter().all(|variable| variable.name != name))
                && !self.axes.has(axis)
                && lasting().any(|source| graph.type_of(source).axes().contains(axis))
        };
        let mut is_gone = |axis: &Extent| kept.iter().position(|own| own == axis).map(|at| kept.remove(at)).is_none();
        let gone = self.tensor(all).axes().iter().filter(|axis| is_gone(axis) && !is_fixed(axis));
        let mut axes = Vec::from_iter(gone.map(|axis| (&*axis.name, axis.size())));
        axes.sort_unstable();
        axes
    }
}
