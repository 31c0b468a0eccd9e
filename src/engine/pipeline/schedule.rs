//! The order in which a stage of a pipeline works: one forward and one backward in turn.
//!
//! ```text
//! stage 0   F0 F1 F2       B0 F3 B1    B2    B3
//! stage 1      F0 F1    B0 F2 B1 F3 B2    B3
//! stage 2         F0 B0 F1 B1 F2 B2 F3 B3
//! ```
//!
//! A stage starts as many forwards as there are stages from it on, and then none before a backward has freed its memory. Sending
//! waits for the receiver. That cannot deadlock, since two neighbours list what passes between them in the same order.

/// What a stage does with a micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Receive,
    Forward,
    Send,
    ReceiveGradients,
    Backward,
    SendGradients,
}

/// How many micro-batches a stage holds at once.
pub(crate) fn in_flight(stage: usize, stages: usize, micro_batches: usize) -> usize {
    (stages - stage).min(micro_batches)
}

/// The actions of a training step, each with the number of its micro-batch.
pub(crate) fn schedule(stage: usize, stages: usize, micro_batches: usize) -> impl Iterator<Item = (Action, usize)> {
    use Action::*;
    let ahead = in_flight(stage, stages, micro_batches) - 1;
    let round = move |next: usize| {
        let (new, old) = (Some(next).filter(|&own| own < micro_batches), next.checked_sub(ahead));
        let following = Some(next + 1).filter(|&own| own < micro_batches);
        [
            (Forward, new),
            (Send, new),
            (ReceiveGradients, old),
            (Backward, old),
            (Receive, following),
            (SendGradients, old),
        ]
    };
    let rounds = (0..micro_batches + ahead).flat_map(round).filter_map(|(action, batch)| Some((action, batch?)));
    [(Receive, 0)].into_iter().chain(rounds)
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::*;

    #[test]
    fn neighbours_agree_on_their_messages_and_no_stage_holds_more_than_its_share() {
        for (stages, batches) in (1..7).flat_map(|stages| (1..10).map(move |batches| (stages, batches))) {
            let messages = |stage, kinds: [Action; 2]| {
                let all = schedule(stage, stages, batches);
                Vec::from_iter(
                    all.filter_map(|(action, batch)| Some((kinds.iter().position(|&own| own == action)?, batch))),
                )
            };
            for stage in 0..stages {
                let sent = messages(stage, [Send, ReceiveGradients]);
                assert!(stage + 1 == stages || sent == messages(stage + 1, [Receive, SendGradients]));
                let (mut held, mut most) = (0, 0);
                for (kind, _) in messages(stage, [Receive, Backward]) {
                    held = if kind == 0 { held + 1 } else { held - 1 };
                    most = most.max(held);
                }
                assert_eq!((held, most, sent.len()), (0, in_flight(stage, stages, batches), 2 * batches));
            }
        }
    }
}
