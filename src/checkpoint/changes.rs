//! Compares the run that wrote a checkpoint with the one that is to resume it. Each setting that differs either takes
//! effect, or is refused by name.

use super::progress::{Progress, RunSettings};
use crate::Result;
use crate::engine::AdjustableSettings;
use crate::error::{bail, ensure};
use crate::optim::Schedule;

/// The differences that the user has allowed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Allowed {
    pub schedule: bool,
    pub all: bool,
}

/// The progress and the settings with which a resumed run goes on.
pub(super) struct Continuation {
    pub progress: Progress,
    pub settings: AdjustableSettings,
    /// The settings with which the run counts as started.
    pub start: AdjustableSettings,
    /// The changed settings that take effect from here on, in words.
    pub changes: Vec<String>,
}

/// The first difference between two runs, in words. Settings that may change during a run, such as its rates, are not
/// compared.
pub(super) fn difference(then: &Progress, now: &Progress) -> Option<String> {
    if then.seed != now.seed {
        return Some(format!("it has the seed {}, but this run has {}", then.seed, now.seed));
    }
    let (then, now) = (then.run.as_ref()?, now.run.as_ref()?);
    let quote = |line: Option<&String>| line.map_or("nothing".to_owned(), |line| format!("`{line}`"));
    let words = |(then, now)| format!("it has {} where this run has {}", quote(then), quote(now));
    let lines = 0..then.description.len().max(now.description.len());
    let in_order =
        lines.map(|line| (then.description.get(line), now.description.get(line))).find(|(then, now)| then != now);
    // A trace's layers have no order, so they are not compared line by line. The first that only one run has is
    // reported.
    let (then, now) = then.layers.as_deref().zip(now.layers.as_deref()).unwrap_or_default();
    let only = [(then, now), (now, then)].map(|(own, other)| own.iter().find(|line| !other.contains(line)));
    in_order.or(Some((only[0], only[1])).filter(|only| *only != (None, None))).map(words)
}

/// Works out how a session goes on from a checkpoint. `then` is the checkpoint's progress, and `now` and `schedule` are
/// the session's. Fails for a difference that is not `allowed`.
pub(super) fn continuation(
    then: Progress,
    now: Progress,
    schedule: &Schedule,
    allowed: Allowed,
) -> Result<Continuation> {
    let mut changes = Vec::new();
    if let Some(difference) = difference(&then, &now) {
        ensure!(then.seed == now.seed, Setting, "{difference}: choose another folder");
        ensure!(allowed.all, Setting, "{difference}: give the same, choose another folder, or `allow_changes`");
        changes.push(format!("a new setting ({difference})"));
    }
    // Schedules are closures, so they are compared by their factors at some steps. The tolerance is there because
    // another machine's cosine may round the other way.
    let differs = |&(step, then): &(u64, f32)| {
        let now = schedule.factor(step);
        !((now - then).abs() <= 1e-6 * then.abs() || now.to_bits() == then.to_bits())
    };
    let earlier = then.run.iter().flat_map(|run| run.earlier_factors.iter().copied());
    if let Some((step, factor)) = [(then.step, then.schedule_factor)].into_iter().chain(earlier).find(differs) {
        let now = schedule.factor(step);
        if !allowed.schedule && !allowed.all {
            bail!(
                Setting,
                "its schedule has the factor {factor} at step {step}, but this run's has {now}: train for as long as \
                 before, choose another folder, or `allow_new_schedule`"
            );
        }
        changes.push("a new schedule".to_owned());
    }

    let given = AdjustableSettings { rates: now.rates, freezing: now.run.map(|run| run.freezing).unwrap_or_default() };
    let (saved, own) = (then.rates.len(), given.rates.len());
    ensure!(saved == own, Setting, "{saved} optimizer groups were saved, but this session has {own}");
    let (mut settings, mut start) = match &then.run {
        Some(RunSettings { freezing, start, .. }) if start.rates.len() == own => {
            (AdjustableSettings { rates: then.rates.clone(), freezing: freezing.clone() }, start.clone())
        }
        _ => (AdjustableSettings { rates: then.rates.clone(), freezing: given.freezing.clone() }, given.clone()),
    };
    // A setting that the program gives counts as changed only if it differs both from what the run started with and
    // from what the run had come to.
    for (group, &rate) in given.rates.iter().enumerate() {
        if rate != start.rates[group] && rate != settings.rates[group] {
            changes.push(format!("the learning rate {rate} in place of {}", settings.rates[group]));
            (settings.rates[group], start.rates[group]) = (rate, rate);
        }
    }
    if given.freezing != start.freezing && given.freezing != settings.freezing {
        changes.push("another set of frozen weights".to_owned());
        (settings.freezing, start.freezing) = (given.freezing.clone(), given.freezing);
    }
    Ok(Continuation { progress: Progress { rates: settings.rates.clone(), ..then }, settings, start, changes })
}
