//! Simulates a step, from what each stage of its pipeline costs, to find how long it takes. All times are in seconds.

use super::{DeviceView, Link, Machine};
use crate::engine::pipeline::{Action, schedule};

/// The cost of a kind of collective. It takes `rounds` latencies for each doubling of the ranks, which includes the
/// round in which they check that they are in step. Its bytes cross a link `passes` times.
#[derive(Clone, Copy)]
pub(super) struct Collective {
    rounds: f64,
    passes: f64,
}

impl Collective {
    /// An all-reduce, which is a reduce-scatter followed by an all-gather.
    pub const SUM: Self = Self { rounds: 3.0, passes: 2.0 };
    /// A scatter followed by an all-gather, which costs as much as a sum.
    pub const BROADCAST: Self = Self::SUM;
    /// An all-gather or a reduce-scatter, which are the two halves of a sum.
    pub const GATHER: Self = Self { rounds: 2.0, passes: 1.0 };

    /// The number of messages that follow one another, and the bytes that each rank sends.
    pub fn load(self, bytes: usize, ranks: usize) -> (f64, f64) {
        let others = (ranks - 1) as f64 / ranks as f64;
        (self.rounds * (ranks as f64).log2().ceil(), self.passes * others * bytes as f64)
    }
}

/// Some ranks, and the link that their collectives get.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub ranks: usize,
    link: Link,
}

impl Group {
    pub fn seconds(self, collective: Collective, bytes: usize) -> f64 {
        let (messages, sent) = collective.load(bytes, self.ranks);
        messages * self.link.latency.as_secs_f64() + sent / self.link.bandwidth
    }

    /// The time of a sum of a few numbers.
    fn word(self) -> f64 {
        self.seconds(Collective::SUM, 3 * size_of::<f64>())
    }
}

/// The devices of one stage, and the groups that they are in.
pub(super) struct StageDevices {
    pub view: DeviceView,
    pub data: Group,
    pub tensor: Group,
    /// `next` is the pair of this stage and the following one, and `stages` is the group of all stages.
    pub next: Group,
    pub stages: Group,
    pub world: Group,
}

impl StageDevices {
    /// The stages of a grid on `machine`, as the ranks arrange themselves.
    pub fn all(machine: &Machine, [data, tensor, stages]: [usize; 3]) -> Vec<Self> {
        let (each, group) = (data * tensor, |ranks, link| Group { ranks, link });
        let view = |stage: usize| DeviceView::new(stage * each, [data, tensor], [tensor, 1]);
        let across = group(stages, machine.ring(DeviceView::new(0, [stages, each], [each, 1]), 0));
        let world = group(each * stages, machine.ring(DeviceView::new(0, [1, each * stages], [0, 1]), 1));
        let site = |stage| Self {
            view: view(stage),
            data: group(data, machine.ring(view(stage), 0)),
            tensor: group(tensor, machine.ring(view(stage), 1)),
            next: group(2, machine.link(view(stage).devices().zip(view(stage + 1).devices()))),
            stages: across,
            world,
        };
        (0..stages).map(site).collect()
    }

    /// The small collectives of every step: of the feed's checksum, the losses' weights, the tally and the update's checks.
    pub fn bookkeeping(&self) -> f64 {
        2.0 * (self.data.word() + self.stages.word()) + self.tensor.word() + self.world.word()
    }
}

/// What one rank of a stage spends.
#[derive(Clone, Default)]
pub(super) struct StageCost {
    /// The seconds of one micro-batch's `forward` and `backward`, including the collectives that they wait for.
    /// `waiting` is the time of those collectives alone.
    pub forward: f64,
    pub backward: f64,
    pub waiting: f64,
    /// The seconds to send a micro-batch's values to the next stage, and to get their gradients back.
    pub sending: f64,
    pub returning: f64,
    /// For each bucket of gradients: how far into backward it is complete, and how long its sum takes.
    pub buckets: Vec<(f64, f64)>,
    /// The other collectives of a step.
    pub closing: f64,
    pub update: f64,
    /// The bytes that count toward its device's limit.
    pub memory: usize,
}

impl StageCost {
    /// The seconds of the rank's own tasks in a step.
    pub fn compute(&self, micro_batches: usize) -> f64 {
        (self.forward + self.backward - self.waiting) * micro_batches as f64 + self.update
    }

    /// The seconds of all the rank's communication in a step, whether or not computing hides it.
    pub fn communication(&self, micro_batches: usize) -> f64 {
        (self.waiting + self.sending + self.returning) * micro_batches as f64 + self.summing() + self.closing
    }

    fn summing(&self) -> f64 {
        self.buckets.iter().map(|(_, seconds)| seconds).sum()
    }
}

/// The time of a step. `overlap` is the share, from 0 to 1, of the communication that could run beside backward and
/// really does.
pub(super) fn play(stages: &[StageCost], micro_batches: usize, overlap: f64) -> f64 {
    let slowest = |each: fn(&StageCost) -> f64| stages.iter().map(each).fold(0.0, f64::max);
    let summed = match stages {
        // Without a pipeline, the buckets leave while backward goes on.
        [only] if micro_batches == 1 => {
            let sent = only.buckets.iter().fold(0.0, |free: f64, &(ready, seconds)| free.max(ready) + seconds);
            only.forward + overlap * sent.max(only.backward) + (1.0 - overlap) * (only.backward + only.summing())
        }
        _ => passes(stages, micro_batches) + slowest(StageCost::summing),
    };
    summed + slowest(|own| own.closing + own.update)
}

/// The time at which all stages have finished the backward of their last micro-batch.
fn passes(stages: &[StageCost], micro_batches: usize) -> f64 {
    let count = stages.len();
    let mut actions =
        Vec::from_iter((0..count).map(|stage| schedule(stage, count, micro_batches).map(|own| own.0).peekable()));
    let (mut clocks, mut pending) = (vec![0f64; count], Vec::from_iter(0..count));
    while let Some(stage) = pending.pop() {
        while let Some(&action) = actions[stage].peek() {
            let (other, answer) = match action {
                Action::Send => (stage + 1, Action::Receive),
                Action::ReceiveGradients => (stage + 1, Action::SendGradients),
                Action::Receive => (stage.wrapping_sub(1), Action::Send),
                Action::SendGradients => (stage.wrapping_sub(1), Action::ReceiveGradients),
                Action::Forward | Action::Backward => (count, action),
            };
            if other < count {
                // A transfer needs both stages. The one that gets there first stops, and the other later advances both
                // clocks.
                if actions[other].next_if_eq(&answer).is_none() {
                    break;
                }
                let link = &stages[stage.min(other)];
                let seconds =
                    if matches!(action, Action::Send | Action::Receive) { link.sending } else { link.returning };
                clocks[stage] = clocks[stage].max(clocks[other]) + seconds;
                clocks[other] = clocks[stage];
                pending.push(other);
            }
            clocks[stage] += match action {
                Action::Forward => stages[stage].forward,
                Action::Backward => stages[stage].backward,
                _ => 0.0,
            };
            actions[stage].next();
        }
    }
    clocks.into_iter().fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_stages_take_as_many_turns_as_micro_batches_and_one_for_each_further_stage() {
        let stage = StageCost { forward: 1.0, backward: 2.0, ..StageCost::default() };
        for (stages, batches) in [(1, 1), (1, 5), (2, 1), (2, 8), (4, 2), (4, 16)] {
            assert_eq!(play(&vec![stage.clone(); stages], batches, 1.0), 3.0 * (batches + stages - 1) as f64);
        }
    }
}
