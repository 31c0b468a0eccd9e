//! A session that is built anew for each epoch, around weights that live on, so that the optimizer forgets all it knew.

use std::hash::BuildHasher;

use crate::lint::Lint;
use crate::review::facts::Facts;
use crate::review::log::Log;
use crate::review::probe::Probe;

pub(super) fn check(facts: &Facts<'_>, probe: &Probe<'_>, log: &mut Log) {
    // It is no mistake to build a session for each stage of training, so sessions with another loss or other frozen
    // weights count as different.
    let (subject, line) = (facts.subject, log.optimizer_line.clone());
    let identity = foldhash::quality::FixedState::default().hash_one((
        subject.graph.id,
        subject.loss,
        &facts.learns,
        line.location,
    ));
    let trainers = &mut probe.weights.write().trainers;
    *trainers = (identity, if trainers.0 == identity { trainers.1 + 1 } else { 1 });
    if trainers.1 >= 3 {
        let message = format_args!(
            "{} sessions in a row have been built here to train the same weights, and each starts its optimizer, its \
             schedule and its random numbers afresh: build one session, before the loop",
            trainers.1
        );
        log.warn(Lint::RestartedOptimizer, &[&line], message);
    }
}
