//! A folder of checkpoints, from which training resumes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::atomic::{self, PARTIAL, unwritable};
use super::changes::{Allowed, Continuation, continuation, difference};
use super::container::{Container, Outgoing, Sealed};
use super::pieces::{self, PIECES, ShardedTensor};
use super::progress::Progress;
use super::stored::Stored;
use super::{Mismatch, Resumable, WeightFile, graph_note};
use crate::data::file::{about, unreadable};
use crate::distributed::OptimizerState;
use crate::engine::{AdjustableSettings, Engine, Freezing};
use crate::error::{bail, ensure};
use crate::ranks::{Block, Tag};
use crate::{Error, ErrorKind, Graph, Registry, Result};

/// The prefix of every tensor of a checkpoint that is not a weight or a state of the model.
pub(super) const TRAINING: &str = "slotgrad.";
const OPTIMIZER: &str = "slotgrad.optimizer.";
/// The tensor that holds the `Record` as JSON. It is a tensor of bytes and not a note, since a header's size is
/// limited.
const RECORD: &str = "slotgrad.run";

#[derive(Serialize, Deserialize)]
struct Record<T> {
    progress: Progress,
    state: T,
}

/// A folder of checkpoints. Each holds all that training needs to go on as if it had never stopped.
///
/// A [`Trainer`](crate::train::Trainer) saves and resumes by itself. A loop of your own passes its place in the data,
/// and whatever else it needs, as `state`. Only one program at a time can use a folder.
///
/// All ranks of a job must save and resume together. Any number of ranks can resume what they have saved. Where
/// tensors are spread over the ranks, each writes its own pieces to a file beside the checkpoint's, with a name that starts alike.
#[derive(Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    kept: usize,
    allowed: Allowed,
    lock: Option<File>,
    /// The progress of the session that has last saved or resumed here. A later save must be of the same run.
    owner: Option<Progress>,
}

// Only the library's sessions can be resumed, so the bound is its own.
#[allow(private_bounds)]
impl Checkpoints {
    /// The checkpoints in `folder`, which is made when it is first used.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), kept: 3, allowed: Allowed::default(), lock: None, owner: None }
    }

    /// How many of the latest to keep, beside the best: at least 1. The default is 3.
    #[must_use]
    pub fn keep(mut self, count: usize) -> Self {
        self.kept = count.max(1);
        self
    }

    /// Lets a session with another schedule resume, as when a finished run is made longer.
    #[must_use]
    pub fn allow_new_schedule(mut self) -> Self {
        self.allowed.schedule = true;
        self
    }

    /// Lets a run resume with other settings of its layers or its optimizer, another loss, schedule or precision, or in a
    /// [`Trainer`](crate::train::Trainer) other data. They then take effect. The weights must be the same.
    #[must_use]
    pub fn allow_changes(mut self) -> Self {
        self.allowed.all = true;
        self
    }

    pub(crate) fn allows_changes(&self) -> bool {
        self.allowed.all
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The files of the checkpoints, from the earliest to the latest. Each is a [`WeightFile`] too.
    pub fn list(&self) -> Result<Vec<PathBuf>> {
        Ok(self.by_step(self.names()?).into_values().collect())
    }

    /// Where [`save_best`](Self::save_best) writes.
    pub fn best(&self) -> PathBuf {
        self.folder.join("best.safetensors")
    }

    /// Saves the session and `state` under the session's step, and then removes the oldest checkpoints. If this fails
    /// or the program is killed, the earlier ones are whole. A folder with the checkpoints of another run is refused.
    pub fn save(&mut self, session: &impl Resumable, state: &impl Serialize) -> Result<PathBuf> {
        let (world, progress) = (&session.mesh().world, session.progress()?);
        let (step, mut all) = (progress.step, self.claim(session, &progress)?);
        if let Some((_, later)) = all.last_key_value().filter(|(latest, _)| **latest > step) {
            let later = later.display();
            bail!(Setting, "{later}: it is later than this session's step {step}: resume it, or choose another folder");
        }
        let path = self.folder.join(format!("step-{step:09}.safetensors"));
        all.insert(step, path.clone());
        let mut old = all.values().rev().skip(self.kept).filter(|_| world.is_chief());
        let tidied = write(&path, session, Record { progress, state }).and_then(|pieces| {
            old.try_for_each(|old| remove(old))?;
            world.is_chief().then(|| self.remove_stray_pieces(&path, &pieces)).transpose()
        });
        world.agree(Tag::Checkpoint, tidied).map(|_| path)
    }

    /// Saves a checkpoint that stays until the next call of this.
    pub fn save_best(&mut self, session: &impl Resumable, state: &impl Serialize) -> Result<()> {
        let progress = session.progress()?;
        self.claim(session, &progress)?;
        let (world, path) = (&session.mesh().world, self.best());
        let tidied = write(&path, session, Record { progress, state })
            .and_then(|pieces| world.is_chief().then(|| self.remove_stray_pieces(&path, &pieces)).transpose());
        world.agree(Tag::Checkpoint, tidied).map(drop)
    }

    /// Removes the ranks' files that are part of no checkpoint, now that the one at `path` has been saved with these `pieces`.
    fn remove_stray_pieces(&self, path: &Path, pieces: &[String]) -> Result<()> {
        let is_stray = |name: &&String| {
            let main = pieces::main_file(name).map(|main| self.folder.join(main));
            main.is_some_and(|main| if main == path { !pieces.contains(name) } else { !main.exists() })
        };
        let is_own = |name: &&String| name.starts_with("step-") || name.starts_with("best.");
        self.names()?.iter().filter(is_own).filter(is_stray).try_for_each(|name| remove(&self.folder.join(name)))
    }

    /// Puts the session where the latest checkpoint was saved, and gives its state; or `None` if there is none.
    ///
    /// One that is damaged, or is of another model, loss, optimizer, seed or schedule, is an error and changes nothing.
    /// The learning rates and the frozen weights become those that the run had come to, unless the program now gives others
    /// than the run started with: then those take effect.
    pub fn resume<T: DeserializeOwned>(&mut self, session: &mut impl Resumable) -> Result<Option<T>> {
        self.resume_checked(session, |_, _| Ok(()))
    }

    /// [`resume`](Self::resume), unless `check` refuses the state, or the changes that would take effect.
    pub(crate) fn resume_checked<T: DeserializeOwned>(
        &mut self,
        session: &mut impl Resumable,
        check: impl FnOnce(&mut T, Vec<String>) -> Result<()>,
    ) -> Result<Option<T>> {
        let all = self.open(session)?.into_values().collect();
        let state = session.mesh().world.clone().agree(Tag::Checkpoint, self.resume_latest(all, session, check))?;
        if state.is_some() {
            self.owner = Some(session.progress()?);
        }
        Ok(state)
    }

    fn resume_latest<T: DeserializeOwned>(
        &self,
        mut all: Vec<PathBuf>,
        session: &mut impl Resumable,
        check: impl FnOnce(&mut T, Vec<String>) -> Result<()>,
    ) -> Result<Option<T>> {
        let now = session.progress()?;
        let given = now.run.as_ref().map(|run| run.freezing.clone()).unwrap_or_default();
        let Some(path) = all.pop() else {
            return set_start(session, AdjustableSettings { rates: now.rates, freezing: given }).map(|()| None);
        };
        // A damaged checkpoint is an error. Falling back to an earlier one without being asked would hide a failing
        // disk.
        let advise = |error: Error| {
            let then =
                all.last().map_or("start afresh".to_owned(), |earlier| format!("resume from {}", earlier.display()));
            Error::new(error.kind(), format!("{error}; remove it to {then}"))
        };
        let file = WeightFile::checkpoint(&path).map_err(advise)?;
        let container = file.container();
        let Record { progress: then, mut state } = about(&path, || record(container)).map_err(advise)?;
        // A traced run may have declared more weights on its way than it started with.
        let later = then.run.as_ref().and_then(|run| run.later_weights.as_deref());
        let later = about(&path, || later.map(|text| Graph::from_json(text, &Registry::builtin())).transpose())?;
        let mut mismatch = file.compare(&session.model()?.1)?;
        let is_later = |name: &mut String| later.iter().flat_map(Graph::stored).any(|(own, _)| own == name);
        let undeclared = Freezing::of(&Vec::from_iter(mismatch.extra.extract_if(.., is_later)));
        mismatch.refuse("model", &path)?;

        // A weight that is frozen in only one of the two runs has optimizer state in only the other. That is no
        // mismatch.
        let saved = then.run.as_ref().map_or(given.clone(), |run| run.freezing.clone());
        let names = container.names();
        let states = names.iter().filter_map(|name| name.strip_prefix(OPTIMIZER).zip(container.describe(name)));
        let states = BTreeMap::from_iter(states);
        let check_states = |engine: &Engine, is_absent: &dyn Fn(&str) -> bool| {
            let whole = OptimizerState::of(engine)?;
            let own = whole.tensors.iter().map(|own| (&*own.name, &own.whole)).filter(|(name, _)| !saved.has(name));
            let found = states.clone().into_iter().filter(|(name, _)| !is_absent(name));
            Mismatch::between(own, found.collect()).refuse("optimizer", &path)
        };
        let schedule = session.inspect(|engine| {
            check_states(engine, &|name| given.has(name) || undeclared.has(name))?;
            Ok(engine.optimizers().schedule.clone())
        })?;
        let Continuation { progress, settings, start, .. } = about(&path, || {
            let mut continuation = continuation(then, now, &schedule, self.allowed)?;
            check(&mut state, std::mem::take(&mut continuation.changes)).map(|()| continuation)
        })?;
        later.iter().try_for_each(|later| session.declare(later))?;
        let (weights, graph) = session.model()?;
        // All is read before anything is restored, since the file may change meanwhile.
        let loaded = file.check(&graph).and_then(|()| file.read(&graph, &weights))?;
        about(&path, || loaded.check(&weights))?;
        let read = |name: &str| states.contains_key(name).then(|| container.read(&format!("{OPTIMIZER}{name}")));
        session.set_freezing(settings.freezing.clone())?;
        let restored = session.modify(|engine| {
            check_states(engine, &|name| settings.freezing.has(name))?;
            about(&path, || progress.restore(engine, read))
        });
        restored.or_else(|error| session.set_freezing(given).and(Err(error)))?;
        set_start(session, start)?;
        loaded.commit(&weights).map(|()| Some(state))
    }

    /// Calls [`open`](Self::open), and fails if the folder has the checkpoints of another run than the one at
    /// `progress`.
    fn claim(&mut self, session: &impl Resumable, progress: &Progress) -> Result<BTreeMap<u64, PathBuf>> {
        let (all, world) = (self.open(session)?, &session.mesh().world);
        let latest = all.values().next_back().cloned().or_else(|| Some(self.best()).filter(|best| best.exists()));
        let other = match (&self.owner, &latest) {
            (_, None) => None,
            (Some(owner), _) => difference(owner, progress),
            (None, Some(latest)) => world.is_chief().then(|| other_run(latest, session, progress)).flatten(),
        };
        let refusal = other.zip(latest).map(|(other, latest)| {
            let fix = "choose another folder for each model and run";
            Error::new(ErrorKind::Setting, format!("{}: it is of another run, as {other}: {fix}", latest.display()))
        });
        world.agree(Tag::Checkpoint, refusal.map_or(Ok(()), Err))?;
        self.owner = Some(progress.clone());
        Ok(all)
    }

    /// Locks the folder, and returns its checkpoints by step. The first rank does that, and sends its list to the
    /// others.
    fn open(&mut self, session: &impl Resumable) -> Result<BTreeMap<u64, PathBuf>> {
        let world = &session.mesh().world;
        let names = if world.is_chief() { self.take().and_then(|()| self.names()) } else { Ok(Vec::new()) };
        let names = world.value_of(Tag::Checkpoint, 0, world.agree(Tag::Checkpoint, names)?)?;
        Ok(self.by_step(names))
    }

    fn by_step(&self, names: Vec<String>) -> BTreeMap<u64, PathBuf> {
        let step = |name: &str| name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok();
        names.into_iter().filter_map(|name| Some((step(&name)?, self.folder.join(name)))).collect()
    }

    fn names(&self) -> Result<Vec<String>> {
        if !self.folder.exists() {
            return Ok(Vec::new());
        }
        let names = fs::read_dir(&self.folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect());
        about(&self.folder, || names.map_err(unreadable))
    }

    /// Makes and locks the folder, and removes what a killed program was writing.
    fn take(&mut self) -> Result<()> {
        if self.lock.is_none() {
            self.lock = Some(about(&self.folder, || {
                ensure!(!self.folder.is_file(), Io, "this is a file: name a folder for the checkpoints");
                let lock = fs::create_dir_all(&self.folder).and_then(|()| File::create(self.folder.join(".lock")));
                let lock = lock.map_err(unwritable)?;
                ensure!(atomic::lock(&lock), Io, "another run is using these checkpoints: choose another folder");
                Ok(lock)
            })?);
            let is_own = |name: &str| name.starts_with(".step-") || name.starts_with(".best.");
            for name in self.names()?.iter().filter(|name| is_own(name) && name.ends_with(PARTIAL)) {
                fs::remove_file(self.folder.join(name)).ok();
            }
        }
        Ok(())
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        // Closing the file would not release the lock while a child process that another thread is starting has a copy
        // of the handle.
        self.lock.take().map(|lock| lock.unlock());
    }
}

/// Notes the settings with which the run counts as started.
fn set_start(session: &mut impl Resumable, start: AdjustableSettings) -> Result<()> {
    session.modify(|engine| {
        engine.optimizers_mut().start = start;
        Ok(())
    })
}

/// How the run that wrote the checkpoint at `path` differs from that of `session`. `None` if it does not, or if the
/// checkpoint is too damaged to tell.
fn other_run(path: &Path, session: &impl Resumable, now: &Progress) -> Option<String> {
    let file = WeightFile::checkpoint(path).ok()?;
    let Record::<IgnoredAny> { progress: then, .. } = record(file.container()).ok()?;
    // A traced session may have declared more weights since.
    let mismatch = file.compare(&session.model().ok()?.1).ok()?;
    let other = mismatch.extra.iter().chain(&mismatch.misshapen).next();
    other.map(|name| format!("its weight `{name}` is not this model's")).or_else(|| difference(&then, now))
}

fn remove(path: &Path) -> Result<()> {
    about(path, || fs::remove_file(path).map_err(unwritable))
}

/// Writes a checkpoint to `path`. Returns the names of the files in which the ranks have put their own pieces, if any.
fn write(path: &Path, session: &impl Resumable, record: Record<impl Serialize>) -> Result<Vec<String>> {
    let ((weights, graph), mesh) = (session.model()?, session.mesh());
    session.inspect(|engine| {
        weights.settle()?;
        let (record, mut notes) = (Graph::encode_value(&record)?, BTreeMap::from_iter(graph_note(&graph)?));
        let (table, optimizer) = (weights.read(), OptimizerState::of(engine)?);
        let stored = graph.stored().filter_map(|(name, _)| table.entry(name));
        let stored = stored.map(|own| (own.name.clone(), own.whole_type(), own.part.as_ref(), None, Some(own)));
        let states = optimizer.tensors.iter().map(|own| {
            let entry = engine.optimizers().states.entry(&own.name);
            (format!("{OPTIMIZER}{}", own.name), &own.whole, own.part.as_ref(), own.owner, entry)
        });
        let (mut tensors, mut spread) = (Vec::new(), Vec::new());
        for (name, whole, part, owner, entry) in stored.chain(states) {
            let is_writer = part.map_or(mesh.model.rank() == 0, |part| part.is_first_in_group(mesh))
                && (part.is_some_and(|part| part.shard.is_some()) || mesh.data.rank() == owner.unwrap_or(0));
            let bytes = entry.filter(|_| is_writer).map(|entry| entry.buffer.bytes()).transpose()?;
            if part.is_some() || owner.is_some() {
                let block = part.map_or(Some(Block::all(&whole.sizes())), |part| part.block());
                spread.push(ShardedTensor { name, whole, own: block.zip(bytes) });
            } else if let Some(bytes) = bytes {
                tensors.push(Outgoing::as_it_is(name, Stored::of(whole, bytes)));
            }
        }
        let listing = (!spread.is_empty()).then(|| pieces::write(path, &spread, &mesh.world)).transpose()?;
        notes.extend(listing.as_ref().map(|listing| (PIECES, serde_json::json!(listing).to_string().into())));
        tensors.push(Outgoing::as_it_is(RECORD.to_owned(), Stored::of_bytes(record.as_bytes())));
        if mesh.world.is_chief() {
            Sealed::new(tensors, &notes)?.save(path)?;
        }
        Ok(listing.map_or(Vec::new(), |listing| listing.files))
    })
}

fn record<T: DeserializeOwned>(container: &Container) -> Result<Record<T>> {
    ensure!(container.checksum.is_some(), Format, "it has no checksum, so it is damaged or no checkpoint");
    ensure!(container.describe(RECORD).is_some(), Format, "it holds weights, but is no checkpoint");
    Graph::decode_value(&String::from_utf8_lossy(&container.read(RECORD)?))
        .map_err(|error| error.within("the state of its run"))
}
