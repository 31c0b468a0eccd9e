//! Checks that the latest checkpoint belongs to a trainer's run, and resumes the run from it.

use super::Trainer;
use super::state::{Data, State};
use super::trainable::SessionKind;
use crate::Result;
use crate::checkpoint::Resumable;
use crate::error::{bail, ensure};

/// The state of the latest checkpoint, if there is one and it is of this run, and what the user should be told of it.
pub(super) fn resume<K: SessionKind>(
    trainer: &mut Trainer<'_, K>,
    session: &mut impl Resumable,
    data: Data,
    total: u64,
) -> Result<(Option<State>, Vec<String>)> {
    let Trainer { checkpoints: Some(checkpoints), goal, own, patience, .. } = trainer else {
        return Ok((None, Vec::new()));
    };
    // A traced session that could not resume is told so now, and not after its first crash.
    session.model().map_err(|error| error.within("checkpoints need to know the model"))?;
    let (folder, allowed) = (checkpoints.folder().to_owned(), checkpoints.allows_changes());
    let (mut notes, mut restore_own) = (Vec::new(), None);
    let state = checkpoints.resume_checked(session, |state: &mut State, mut changes| {
        changes.extend(state.take_data(data, allowed)?);
        let step = state.step;
        ensure!(step <= total, Setting, "it is at step {step}, past this run's {total}: choose another folder");
        if let Some((then, now)) = state.goal.as_ref().zip(goal.as_ref()).filter(|(then, now)| then != now) {
            let (then, now) = (then.describe(), now.describe());
            let fix = "give the same, choose another folder, or `allow_changes`";
            ensure!(allowed, Setting, "its best weights are those with {then}, but this run wants {now}: {fix}");
            changes.push(format!("{now} as the best"));
            (state.best, state.stale) = (None, 0);
        }
        let is_over = step == total || patience.is_some_and(|patience| state.stale >= patience);
        if let Some(change) = changes.first().filter(|_| is_over) {
            bail!(
                Setting,
                "its run has ended, so {change} would have no effect: train for longer, or choose another folder"
            );
        }
        notes.extend(changes.iter().map(|change| format!("going on with {change}")));
        match (&own, &state.own) {
            (Some(own), Some(text)) => restore_own = Some(own.read(text)?),
            (Some(_), None) => {
                ensure!(allowed, Setting, "it has no `state` of yours: choose another folder, or `allow_changes`")
            }
            (None, _) => {}
        }
        match state.journal.read(&folder)? {
            Some(history) => state.history.0.extend(history.0),
            None => {
                state.journal = Default::default();
                notes.push("the folder has no history of the earlier steps".to_owned());
            }
        }
        Ok(())
    })?;
    restore_own.into_iter().for_each(|restore| restore());
    Ok((state, notes))
}
