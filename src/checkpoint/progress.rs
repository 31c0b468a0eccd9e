//! What a checkpoint holds of a session, beyond its weights.

use serde::{Deserialize, Serialize};

use super::description;
use crate::Result;
use crate::distributed::OptimizerState;
use crate::engine::{AdjustableSettings, Counts, Engine, Freezing, LossScale, check_rate};
use crate::error::ensure;
use crate::weights::Entry;

/// The numbers from which a session's next steps follow. Its random streams are functions of `seed`, `step`,
/// `evaluations` and `discards`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub seed: u64,
    pub step: u64,
    pub evaluations: u64,
    #[serde(default)]
    pub discards: u64,
    /// The learning rate of each optimizer group, before the schedule is applied.
    pub rates: Vec<f32>,
    /// The schedule's factor at `step`.
    pub schedule_factor: f32,
    pub loss_scale: Option<LossScale>,
    /// `None` in the earliest form of checkpoint, which lacks these settings.
    pub run: Option<RunSettings>,
}

/// What tells one run from another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunSettings {
    /// The model, the optimizers and the session's settings, in words.
    pub description: Vec<String>,
    /// The schedule's factor at some earlier steps.
    pub earlier_factors: Vec<(u64, f32)>,
    pub freezing: Freezing,
    pub start: AdjustableSettings,
    /// Only for a traced session, which has no single graph to describe. `layers` describes the trace that declared its
    /// weights, if one did. `later_weights` is a graph in JSON that declares the weights and states which were first
    /// made by later steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layers: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub later_weights: Option<String>,
}

impl RunSettings {
    /// `model` describes the session's graph, if it has one.
    pub(super) fn new(engine: &Engine, model: Vec<String>, freezing: Freezing) -> Result<Self> {
        let (description, start) =
            ([description::settings(engine)?, model].concat(), engine.optimizers().start.clone());
        Ok(Self { description, earlier_factors: Vec::new(), freezing, start, layers: None, later_weights: None })
    }
}

impl Progress {
    /// Where `engine` stands, once the steps that are under way have run.
    pub(super) fn of(engine: &Engine, run: RunSettings) -> Result<Self> {
        let (Counts { steps, evaluations, discards, is_unfinished, setbacks }, optimizers) =
            (engine.counts, engine.optimizers());
        // A step that the device has discarded must not be counted.
        let step = engine.device().accelerator().map_or(Ok(steps), |accelerator| accelerator.completed(steps))?;
        let earlier = [0, 1, 2, 3].map(|quarters| step / 4 * quarters).map(|at| (at, optimizers.schedule.factor(at)));
        Ok(Self {
            seed: engine.settings().drawing.seed,
            step,
            evaluations,
            discards: if step < steps { setbacks + 1 } else { discards + u64::from(is_unfinished) },
            rates: optimizers.rates.clone(),
            schedule_factor: optimizers.schedule.factor(step),
            loss_scale: optimizers.loss_scale,
            run: Some(RunSettings { earlier_factors: earlier.into(), ..run }),
        })
    }

    /// Restores this progress in `engine`, which must have the same seed. `state` returns the saved bytes of an
    /// optimizer's state by its name, and a state for which it has none stays as it is. If a check fails, nothing has
    /// changed.
    pub(super) fn restore(&self, engine: &mut Engine, state: impl Fn(&str) -> Option<Result<Vec<u8>>>) -> Result<()> {
        let &Self { step: steps, evaluations, discards, .. } = self;
        self.rates.iter().try_for_each(|&rate| check_rate(rate))?;
        ensure!(self.loss_scale.is_none_or(LossScale::is_valid), Format, "the loss scale is out of its range");
        ensure!(steps.max(evaluations).max(discards) < 1 << 62, Format, "the count of steps is out of its range");
        engine.recover()?;
        let (whole, optimizers, mut states) = (OptimizerState::of(engine)?, engine.optimizers_mut(), Vec::new());
        for own in &whole.tensors {
            let Some(position) = optimizers.states.find(&own.name) else { continue };
            let Some(saved) = state(&own.name).transpose()? else { continue };
            let entry @ Entry { name, tensor, buffer, .. } = &optimizers.states.entries[position];
            let part = own.part.as_ref().filter(|part| part.whole.bytes() == saved.len());
            let saved = part.map(|part| part.cut(&saved)).unwrap_or(saved);
            ensure!(
                saved.len() == buffer.len(),
                Size,
                "`{name}` is {tensor} here, but {} bytes were saved",
                saved.len()
            );
            entry.check(&saved)?;
            states.push((position, saved));
        }
        optimizers.rates.clone_from(&self.rates);
        optimizers.loss_scale = optimizers.loss_scale.map(|own| self.loss_scale.unwrap_or(own));
        states.into_iter().try_for_each(|(position, saved)| optimizers.states.entries[position].write(&saved))?;
        engine.counts = Counts { steps, evaluations, discards, is_unfinished: false, setbacks: discards };
        Ok(())
    }
}
