//! How the losses of micro-batches, and of the ranks that share a batch, make up the loss of one large batch.
//!
//! [`levels`] follows the samples through the graph, up to the sums and means over them, which are called statistics.
//! Then one of three things is true of the loss:
//!
//! 1. It is one statistic, or a linear function of statistics with the same denominator. Each micro-batch's gradient
//!    then only needs a weight, which the [`Tally`] gives it.
//! 2. It is any other function of statistics. These are added up over the micro-batches in [`Totals`], and each
//!    micro-batch runs again in a graph that is given the totals: see [`Pooling`].
//! 3. Samples meet in some other way, as in a contrastive loss. Micro-batches cannot give that, so they are refused.

mod constructs;
mod levels;
mod pooling;
mod samples;
mod tally;
mod totals;

pub(crate) use levels::Doubt;
use levels::{Level, Levels};
pub(crate) use pooling::{Pooled, Pooling};
pub(crate) use samples::{BATCH, SampleAxes};
pub(crate) use tally::{Share, Tally};
pub(crate) use totals::Totals;

use crate::device::Arenas;
use crate::graph::{GraphData, Node, ValueId};
use crate::plan::Plan;
use crate::{Error, ErrorKind, Result};

/// What the user has said about the batches of a session.
#[derive(Clone, Debug, Default)]
pub(crate) struct Batching {
    /// The names of the axes that count samples. If the list is empty, they are worked out from the graph.
    pub axes: Vec<&'static str>,
    /// The loss of a step is to be the plain mean of its micro-batches' losses.
    pub averages: bool,
    /// Other ranks take part in each backward, so one cannot be left out where a micro-batch has no weight.
    pub runs_empty: bool,
}

/// A graph's loss, and what it means for micro-batches.
pub(crate) struct Loss {
    pub value: ValueId,
    pub combination: Combination,
    /// The operators that the samples pass through, and that do not say whether they keep them apart.
    pub doubts: Vec<Doubt>,
    /// The names of the axes that count samples, as text for an error message.
    pub axes: String,
    /// The values in which samples enter the graph.
    carriers: Vec<ValueId>,
}

pub(crate) enum Combination {
    Weighted(Form),
    Pooled(Pooling),
    /// It is no loss, but an output with a row for each sample.
    Rows,
    Impossible(Error),
}

/// How a statistic of the large batch follows from those of its micro-batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// The micro-batches' statistics are added.
    Sum,
    /// The micro-batches' statistics are averaged, each weighted by its denominator.
    Mean(Denominator),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denominator {
    /// Each micro-batch counts the same.
    One,
    /// The number of elements of the first value, divided by that of the second. For a plain mean, these are its input
    /// and its output.
    Count(ValueId, ValueId),
    /// A scalar that the graph computes.
    Tensor(ValueId),
}

impl Form {
    /// The value that a pass must compute for the denominator to be known.
    pub fn divisor(self) -> Option<ValueId> {
        if let Self::Mean(Denominator::Tensor(value)) = self { Some(value) } else { None }
    }

    /// The values whose sizes a pass must know for the denominator to be known.
    pub fn counted(self) -> Option<[ValueId; 2]> {
        if let Self::Mean(Denominator::Count(all, each)) = self { Some([all, each]) } else { None }
    }

    /// What a micro-batch weighs.
    fn weight(self, results: Results<'_>) -> Result<f64> {
        let counts = &results.plan.counts;
        Ok(match self {
            Self::Sum | Self::Mean(Denominator::One) => 1.0,
            Self::Mean(Denominator::Count(all, each)) => counts[all] as f64 / counts[each].max(1) as f64,
            Self::Mean(Denominator::Tensor(value)) => results.scalar(value)?.into(),
        })
    }
}

impl Loss {
    /// Analyses the loss `value`. `is_opaque` says which sources stand for values that were computed from the batch in
    /// an unknown way.
    pub fn of(graph: &GraphData, value: ValueId, batching: &Batching, is_opaque: &dyn Fn(usize) -> bool) -> Self {
        let analyse = |divides| Levels::of(graph, value, &batching.axes, is_opaque, divides);
        let levels = analyse(!batching.runs_empty);
        let axes = levels.axis_names();
        let combination = match levels.at(value) {
            _ if batching.averages => Combination::Weighted(Form::Mean(Denominator::One)),
            Level::Shared => Combination::Weighted(Form::Mean(Denominator::One)),
            Level::Statistic { form, round: 0 } => Combination::Weighted(form),
            Level::Each { axis: 0, round: 0 } => Combination::Rows,
            Level::Each { .. } => Combination::Impossible(no_large_batch("it has no row for each sample")),
            Level::Mixed(node) => Combination::Impossible(mixes_samples(&graph.nodes[node], &axes)),
            // A micro-batch's own quotient is NaN if its divisor is 0, so the dividend and the divisor are pooled.
            _ => Combination::Pooled(analyse(false).pooling(value)),
        };
        let doubts = if batching.averages { Vec::new() } else { levels.doubts };
        Self { value, combination, doubts, axes, carriers: levels.carriers }
    }

    pub fn pooling(&self) -> Option<&Pooling> {
        if let Combination::Pooled(pooling) = &self.combination { Some(pooling) } else { None }
    }

    /// The values that a forward pass must keep, for [`share`](Self::share) and for the first round of pooling.
    pub fn outputs(&self) -> Vec<ValueId> {
        match &self.combination {
            Combination::Weighted(form) => Vec::from_iter(form.divisor()),
            Combination::Pooled(pooling) => pooling.outputs(0),
            Combination::Rows | Combination::Impossible(_) => Vec::new(),
        }
    }

    /// Whether the micro-batch that `plan` is for has no samples.
    pub fn is_empty(&self, plan: &Plan) -> bool {
        !self.carriers.is_empty() && self.carriers.iter().all(|&value| plan.counts[value] == 0)
    }

    /// What the micro-batch whose forward pass gave `results` counts for.
    pub fn share(&self, results: Results<'_>) -> Result<Share> {
        Ok(self.share_of(if self.is_empty(results.plan) { 0.0 } else { self.form().weight(results)? }))
    }

    /// How the losses of micro-batches are weighted.
    pub fn form(&self) -> Form {
        if let Combination::Weighted(form) = self.combination { form } else { Form::Mean(Denominator::One) }
    }

    /// The share of a micro-batch of this weight.
    pub fn share_of(&self, weight: f64) -> Share {
        let form = self.form();
        Share { weight, adds: form == Form::Sum, is_count: !matches!(form, Form::Sum | Form::Mean(Denominator::One)) }
    }

    /// Fails unless the loss of a micro-batch with the graph of `self` can be combined with that of the step's `first`.
    pub fn check_fits(&self, first: &Self) -> Result<()> {
        let fits = match (&self.combination, &first.combination) {
            (Combination::Impossible(error), _) | (_, Combination::Impossible(error)) => return Err(error.clone()),
            (Combination::Weighted(own), Combination::Weighted(first)) => (*own == Form::Sum) == (*first == Form::Sum),
            (Combination::Pooled(own), Combination::Pooled(first)) => own.is_like(first),
            (own, first) => matches!((own, first), (Combination::Rows, Combination::Rows)),
        };
        if fits {
            Ok(())
        } else {
            Err(no_large_batch("the micro-batches' losses are made of different sums and means"))
        }
    }
}

/// What a forward pass has left in its outputs.
#[derive(Clone, Copy)]
pub(crate) struct Results<'a> {
    pub plan: &'a Plan,
    pub arenas: &'a Arenas,
}

impl Results<'_> {
    fn floats(self, value: ValueId) -> Result<impl Iterator<Item = f32>> {
        let output = self.plan.output(value).expect("the plan was asked for this value");
        let (element, bytes) = (output.element, self.arenas.read(output.region)?);
        Ok(bytes.chunks_exact(element.bytes()).map(move |each| element.read_as_f32(each)))
    }

    /// The one element of a value that the plan was asked for.
    pub fn scalar(self, value: ValueId) -> Result<f32> {
        Ok(self.floats(value)?.next().expect("a scalar has an element"))
    }
}

const AVERAGE: &str = "feed the batch whole, or call `average_losses()` on the session's builder to train on the mean of the \
                       parts' own losses";

fn no_large_batch(cause: &str) -> Error {
    Error::new(ErrorKind::Graph, format!("{cause}, so together they are not one large batch: {AVERAGE}"))
}

/// The error for a node at which samples along the `axes` meet.
pub(crate) fn mixes_samples(node: &Node, axes: &str) -> Error {
    node.blame(Error::new(
        ErrorKind::Graph,
        format!(
            "samples along {axes} meet here in another way than in a sum or a mean, so micro-batches or ranks cannot \
             give the loss of the whole batch: {AVERAGE}; if another axis counts the samples, name it with `samples`"
        ),
    ))
}
