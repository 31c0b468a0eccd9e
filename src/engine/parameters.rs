//! What the engine keeps for each weight and state: its place in the store, its gradient and its working copy.
//!
//! Kernels change only the working copy of a state, so a step that fails or is dropped leaves no trace.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};

use super::pass::Pass;
use super::rows::Rows;
use crate::device::accelerator::Copies;
use crate::device::finite::NewState;
use crate::device::{Arenas, Buffer};
use crate::error::ensure;
use crate::graph::SourceKind;
use crate::plan::PlacedLookup;
use crate::ranks::Part;
use crate::task::TensorType;
use crate::weights::{Table, Weights};
use crate::{Device, Result};

/// The parameters by id. In a static model a parameter's id is its source, so inputs have one too.
#[derive(Default)]
pub(crate) struct Parameters {
    all: Vec<Parameter>,
    /// The initial values of those states of an inference session that the shared store does not have.
    pub private: Weights,
}

pub(crate) struct Parameter {
    pub name: String,
    pub tensor: TensorType,
    /// The position of its device among the session's.
    pub device: usize,
    /// Its entry in the store, or in the private one, once it has been linked.
    pub entry: Option<usize>,
    pub is_private: bool,
    /// A sort key that orders the parameters in the same way on all ranks.
    pub position: usize,
    /// Where it is split, if each rank has only a part of it.
    pub part: Option<Part>,
    /// With a sharded optimizer, the rank that updates it.
    pub owner: Option<usize>,
    /// The version of its entry when the open step first used it.
    pub version: Option<u64>,
    pub gradient: Buffer,
    /// The layout of `gradient`, if it holds only the rows that have been looked up.
    pub rows: Option<Rows>,
    /// Whether `gradient` belongs to the open step. If not, it is left over from an earlier one.
    pub is_reached: bool,
    pub state: State,
}

#[derive(Default)]
pub(crate) struct State {
    pub working: Buffer,
    /// The version of the entry from which the working copy was taken.
    copy_of: Option<u64>,
    /// Whether the open step is to commit the working copy.
    pub is_changed: bool,
    pub allows_infinity: bool,
    /// Kernels only append to it, so a call that fails leaves nothing that counts, and it needs no backup and no check.
    pub is_appended: bool,
    /// What the working copy held at the latest [`Parameters::back_up`], if it `has_backup`.
    pub backup: Buffer,
    pub has_backup: bool,
}

/// The working copies of one conversation's states, by parameter, while another conversation runs.
#[derive(Default)]
pub(crate) struct Conversation(Vec<(Buffer, Option<u64>)>);

impl Parameter {
    pub fn new(name: &str, tensor: &TensorType, device: usize, position: usize) -> Self {
        let (name, tensor) = (name.to_owned(), tensor.clone());
        let (entry, is_private, part, owner, version, gradient, rows, is_reached, state) = Default::default();
        Self {
            name,
            tensor,
            device,
            entry,
            is_private,
            position,
            part,
            owner,
            version,
            gradient,
            rows,
            is_reached,
            state,
        }
    }

    /// Whether the ranks that share a batch each have a shard of it, whose gradient backward leaves summed.
    pub fn is_sharded(&self) -> bool {
        self.part.as_ref().is_some_and(|part| part.shard.is_some())
    }

    pub fn gradient_bytes(&self) -> usize {
        self.rows.as_ref().map_or(self.tensor.count() * size_of::<f32>(), Rows::bytes)
    }

    /// Gives the gradient so many bytes.
    pub fn allocate_gradient(&mut self, devices: &[Device], bytes: usize) -> Result<()> {
        devices[self.device].resize(&mut self.gradient, bytes, format_args!("the gradient of `{}`", self.name))
    }

    /// Makes room for the working copy, and for its backup if it is to have one.
    pub fn allocate_state(&mut self, devices: &[Device], has_backup: bool) -> Result<()> {
        let has_backup = has_backup && !self.state.is_appended;
        let (State { working, backup, .. }, name) = (&mut self.state, &self.name);
        [working].into_iter().chain(has_backup.then_some(backup)).try_for_each(|copy| {
            devices[self.device].resize(copy, self.tensor.bytes(), format_args!("the working copy of `{name}`"))
        })
    }

    /// Marks the parameter as having a gradient in the open step, and allocates that gradient. Pass `cleared` if the
    /// gradient will be added to, so that it starts from zero.
    pub fn reach(&mut self, devices: &[Device], cleared: bool) -> Result<()> {
        if !self.is_reached {
            self.allocate_gradient(devices, self.gradient_bytes())?;
            (cleared || self.rows.is_some()).then(|| self.gradient.clear()).transpose()?;
            self.rows.iter_mut().for_each(Rows::clear);
            self.is_reached = true;
        }
        Ok(())
    }

    /// Adds to a gradient that goes by rows what a backward pass has left in the `arenas`.
    pub fn add_lookup(&mut self, lookup: &PlacedLookup, arenas: &Arenas, devices: &[Device]) -> Result<()> {
        let (rows, device) = (self.rows.as_mut().expect("the plan was made for this"), &devices[self.device]);
        let (ids, gradient) =
            (bytemuck::cast_slice(arenas.read(lookup.ids)?), bytemuck::cast_slice(arenas.read(lookup.gradient)?));
        if let Some(capacity) = rows.place(ids) {
            let mut larger = device
                .allocate(rows.bytes() / rows.capacity * capacity, format_args!("the gradient of `{}`", self.name))?;
            let old = self.gradient.bytes()?;
            larger.clear().and_then(|()| larger.edit(|new| rows.move_to(capacity, old, new)))?;
            self.gradient = larger;
        }
        let engine = &device.host().engine;
        self.gradient.edit(|buffer| engine.enter(|| rows.add(engine, lookup, (ids, gradient), buffer)))
    }

    /// The bytes of its whole gradient, or of this rank's part.
    pub fn dense_gradient(&self) -> Result<Cow<'_, [u8]>> {
        let own = self.gradient.bytes()?;
        Ok(self.rows.as_ref().map_or(own.into(), |rows| rows.spread(own, self.tensor.count()).into()))
    }
}

impl State {
    fn is_at_risk(&self) -> bool {
        self.is_changed && !self.is_appended
    }

    /// The same working copy in memory of its own, on `device`.
    pub fn duplicate(&self, device: &Device) -> Result<Self> {
        let [working, backup] = [&self.working, &self.backup].map(|own| device.duplicate(own, "a copy of a state"));
        Ok(Self { working: working?, backup: backup?, ..*self })
    }
}

impl Parameters {
    pub fn push(&mut self, parameter: Parameter) {
        self.all.push(parameter);
    }

    /// The same weights and states, with no gradients and no working copies yet.
    pub fn without_buffers(&self) -> Self {
        let bare = |own: &Parameter| Parameter {
            entry: own.entry,
            rows: own.rows.clone(),
            ..Parameter::new(&own.name, &own.tensor, own.device, own.position)
        };
        Self { all: self.iter().map(bare).collect(), private: Weights::new() }
    }

    /// Forgets the gradients, and has the next pass start from the states that the store has.
    pub fn reset(&mut self) {
        for own in &mut self.all {
            (own.version, own.is_reached, own.state.copy_of, own.state.is_changed) = (None, false, None, false);
        }
    }

    /// Exchanges the working copies for those of a conversation. One that has none yet starts from the store's states.
    pub fn exchange(&mut self, conversation: &mut Conversation) {
        conversation.0.resize_with(self.all.len(), Default::default);
        for (own, (working, copy_of)) in self.all.iter_mut().zip(&mut conversation.0) {
            std::mem::swap(&mut own.state.working, working);
            std::mem::swap(&mut own.state.copy_of, copy_of);
        }
    }

    /// Notes the versions of what `pass` uses. Each state gets a working copy, unless it has one of its present version.
    pub fn load(&mut self, pass: &Pass, weights: &Table, devices: &[Device]) -> Result<()> {
        let (goal, private, mut copies) = (pass.goal(), self.private.read(), Copies::default());
        for (own, index) in pick(&mut self.all, &pass.bindings.parameters) {
            let Some(entry) = own.entry else { continue };
            let entry = if own.is_private { &private.entries[entry] } else { &weights.entries[entry] };
            own.version = Some(entry.version);
            let source = &goal.graph.0.sources[index];
            if matches!(source.kind, SourceKind::State(_)) {
                own.allocate_state(devices, false)?;
                own.state.is_changed |= !goal.frozen[index];
                own.state.allows_infinity = !goal.graph.0.must_stay_finite(source.value);
                if own.state.copy_of != own.version {
                    copies.push(&entry.buffer, &mut own.state.working)?;
                    own.state.copy_of = own.version;
                }
            }
        }
        copies.finish(&devices[0])
    }

    /// Gives each parameter that `pass` differentiates its gradient, which the pass overwrites unless it `accumulates`.
    pub fn reach(&mut self, pass: &Pass, devices: &[Device], accumulates: bool) -> Result<()> {
        let bound = pick(&mut self.all, &pass.bindings.parameters);
        let mut differentiated = bound.filter(|(_, source)| pass.goal().differentiated[*source]);
        differentiated.try_for_each(|(own, _)| own.reach(devices, accumulates))
    }

    pub fn has_gradients(&self) -> bool {
        self.iter().any(|own| own.is_reached)
    }

    /// Fills `ids` with those of the parameters that pass the test, in the order that all ranks have in common.
    pub fn list(&self, ids: &mut Vec<usize>, test: impl Fn(&Parameter) -> bool) {
        ids.clear();
        ids.extend((0..self.len()).filter(|&id| test(&self[id])));
        ids.sort_unstable_by_key(|&id| self[id].position);
    }

    /// Fails if a weight or a state has changed since the open step first used it.
    pub fn check_unchanged(&self, weights: &Table) -> Result<()> {
        let mut used = self.iter().filter_map(|own| own.entry.zip(own.version));
        let is_unchanged = used.all(|(entry, version)| weights.entries[entry].version == version);
        let cause = "another session changed the shared weights in the middle of this step";
        ensure!(is_unchanged, Graph, "{cause}: finish one session's step before the other's");
        Ok(())
    }

    /// Fails if `pass` would predict from a weight whose values nobody has decided.
    pub fn check_decided(&self, pass: &Pass, weights: &Table) -> Result<()> {
        let is_read = |(_, source): &&(usize, usize)| pass.goal().predicts_from.binary_search(source).is_ok();
        let mut entries = pass.bindings.parameters.iter().filter(is_read).filter_map(|&(id, _)| self[id].entry);
        entries.try_for_each(|entry| weights.entries[entry].check_decided())
    }

    /// Keeps a copy of each state that the open step has changed.
    pub fn back_up(&mut self, devices: &[Device]) -> Result<()> {
        let mut copies = Copies::default();
        for own in self.iter_mut().filter(|own| own.state.is_at_risk()) {
            own.allocate_state(devices, true)?;
            copies.push(&own.state.working, &mut own.state.backup)?;
            own.state.has_backup = true;
        }
        copies.finish(&devices[0])
    }

    /// Restores the changed states from the copies that `back_up` made.
    pub fn restore(&mut self, device: &Device) -> Result<()> {
        let mut copies = Copies::default();
        let mut states = self.iter_mut().map(|own| &mut own.state).filter(|state| state.is_at_risk());
        states.try_for_each(|state| copies.push(&state.backup, &mut state.working))?;
        copies.finish(device)
    }

    /// Fails if a changed state holds a NaN, or an infinity that it does not allow. If the check `is_deferred`, an
    /// accelerator may record a fault instead.
    pub fn check_states(&self, device: &Device, is_deferred: bool) -> Result<()> {
        let states =
            self.iter().filter(|own| own.state.is_at_risk()).map(|Parameter { name, tensor, state, .. }| NewState {
                name,
                element: tensor.element(),
                allows_infinity: state.allows_infinity,
                buffer: &state.working,
            });
        device.check_states(states, is_deferred)
    }

    /// Writes the changed states to the store.
    pub fn commit_states(&self, weights: &mut Table, device: &Device) -> Result<()> {
        let mut copies = Copies::default();
        let mut changed = self.iter().filter(|own| own.state.is_changed).filter_map(|own| Some((own.entry?, own)));
        changed.try_for_each(|(entry, own)| weights.entries[entry].commit(&own.state.working, &mut copies))?;
        copies.finish(device)
    }
}

impl Deref for Parameters {
    type Target = [Parameter];

    fn deref(&self) -> &[Parameter] {
        &self.all
    }
}

impl DerefMut for Parameters {
    fn deref_mut(&mut self) -> &mut [Parameter] {
        &mut self.all
    }
}

/// For each `(position, number)` in `targets`, yields `items[position]` and `number`. The positions must increase.
pub(super) fn pick<'a, T>(items: &'a mut [T], targets: &[(usize, usize)]) -> impl Iterator<Item = (&'a mut T, usize)> {
    let (mut items, mut passed) = (items.iter_mut(), 0);
    targets.iter().filter_map(move |&(position, number)| {
        let skipped = position - std::mem::replace(&mut passed, position + 1);
        Some((items.nth(skipped)?, number))
    })
}
