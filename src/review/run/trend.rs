//! What the losses and gradients of the first steps give away: no gradient, the wrong sign, or divergence.

use crate::engine::Figures;
use crate::error::Origin;
use crate::graph::{Node, SourceKind};
use crate::lint::Lint;
use crate::review::facts::{Comparison, Facts};
use crate::review::log::Log;
use crate::task::Linearity;
use crate::task::signature::Flag;

/// How many steps are followed, and how many in a row must show a sign for it to count.
const FOLLOWED: u32 = 200;
const IN_A_ROW: u32 = 3;

#[derive(Default)]
pub(in crate::review) struct Trend {
    loss_line: Origin,
    /// The loss is a multiple of a loss or of a log-probability, so it is below 0 only if its sign is wrong.
    must_be_positive: bool,
    steps: u32,
    first: f32,
    latest: f32,
    /// `flat` counts the first steps that had no gradient, and `high` the latest steps whose loss was far above the
    /// first.
    flat: u32,
    high: u32,
}

impl Trend {
    pub fn prepare(&mut self, facts: &Facts<'_>) {
        let last = facts.graph.producer(facts.subject.loss);
        self.loss_line = last.map(|node| node.origin.clone()).unwrap_or_default();
        // In a trace, a factor is a constant.
        let is_factor = |value| {
            facts
                .graph
                .source_of(facts.behind(value))
                .is_some_and(|own| facts.graph.type_of(own).rank() == 0 && !own.is_stored())
        };
        let operand = |node: &&Node| {
            let is_product = facts.graph.linearity(node) == Linearity::Product;
            let mut floats = node
                .reads()
                .filter(|&value| facts.tensor(value).element().is_float() && !(is_product && is_factor(value)));
            let is_linear = is_product || facts.graph.linearity(node) == Linearity::Sum;
            facts.graph.producer(floats.next().filter(|_| is_linear && floats.next().is_none())?)
        };
        let has_sign = |node: &Node| {
            let gives_logs =
                node.outputs().any(|y| facts.kind(y).is_some_and(|kind| *kind.flag == Flag::LogProbabilities));
            gives_logs || Comparison::of(node).is_some_and(|loss| !loss.slot.has(&Flag::LogProbabilities))
        };
        // An adversary raises the loss of a model that is frozen, on purpose.
        let mut weights = facts.graph.sources.iter().filter(|source| matches!(source.kind, SourceKind::Weight(_)));
        self.must_be_positive = weights.all(|weight| facts.learns[weight.value])
            && std::iter::successors(last, operand).last().is_some_and(has_sign);
    }

    pub fn add(&mut self, figures: &Figures) {
        let Some(norm) = figures.gradient_norm.filter(|_| self.steps < FOLLOWED) else { return };
        self.first = if self.steps == 0 { figures.loss } else { self.first };
        self.flat += u32::from(norm == 0.0 && self.flat == self.steps);
        let is_high = self.first > 0.0 && figures.loss > (100.0 * self.first).max(10.0);
        (self.steps, self.latest, self.high) = (self.steps + 1, figures.loss, if is_high { self.high + 1 } else { 0 });
    }

    pub fn judge(&self, log: &mut Log) {
        let Self { first, latest, .. } = *self;
        if self.must_be_positive && first < -1e-3 {
            let message = format_args!(
                "the loss is {first}, and gets lower as the model gets worse, since a session minimizes it: change its sign"
            );
            log.warn(Lint::NegatedLoss, &[&self.loss_line], message);
        }
        if self.flat >= IN_A_ROW {
            let message = format_args!(
                "every gradient of this loss has been exactly 0 since the first step, so nothing is learned: look for a \
                 difference of a tensor with itself, a factor of 0, or an activation that is flat for all inputs"
            );
            log.warn(Lint::ZeroGradient, &[&self.loss_line], message);
        }
        if self.high >= IN_A_ROW {
            let message = format_args!(
                "the loss has grown from {first:.2e} to {latest:.2e}: lower the learning rate, or scale the data"
            );
            log.warn(Lint::DivergingLoss, &[&log.optimizer_line.clone(), &self.loss_line], message);
        }
    }
}
