//! The store behind [`Weights`](super::Weights): its entries, and how a graph's weights and states come to be in it.

use std::borrow::Cow;
use std::collections::HashMap;

use slotgrad_kernels::Engine;
use slotgrad_kernels::copy::Transfer;
use slotgrad_kernels::random::Stream;

use crate::device::accelerator::Copies;
use crate::device::{Buffer, finite};
use crate::error::{bail, ensure, listed};
use crate::graph::{GraphData, Source, SourceKind};
use crate::optim::TAME;
use crate::ranks::Part;
use crate::task::span::Span;
use crate::task::{Store, TensorType};
use crate::{Device, ElementType, Error, ErrorKind, Init, Result};

#[derive(Default)]
pub(crate) struct Table {
    pub entries: Vec<Entry>,
    positions: HashMap<String, usize>,
    /// What identifies the graph and the settings of the latest session that began to train these weights, and how many such
    /// sessions there have been in a row.
    pub trainers: (u64, usize),
    /// By name, the memory that the caller has lent for weights that are about to be made, and whether it already holds
    /// their values.
    pub lent: HashMap<String, (Buffer, bool)>,
}

pub(crate) struct Entry {
    pub name: String,
    pub tensor: TensorType,
    pub is_weight: bool,
    pub buffer: Buffer,
    /// Counts the changes.
    pub version: u64,
    /// Where the tensor is split, if this is only one rank's part of it.
    pub part: Option<Part>,
    pub provenance: Provenance,
    /// It may hold values beyond [`TAME`], from which an update could overflow.
    pub is_extreme: bool,
    /// It is narrow because the user has asked for that, so new values may be rounded.
    pub rounds: bool,
}

/// Who decided the values of an entry, from the weakest claim to the strongest. A session with a stronger provenance
/// than a weight's own initialises that weight again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Provenance {
    /// Nobody: they are random only so that they exist, and nothing may be predicted from them.
    Nobody,
    /// The seed of a session that does not train.
    Provisional,
    /// The seed of a session that trains, or the user.
    Settled,
}

/// How a session gets the weights that a store does not have yet.
#[derive(Clone, Copy)]
pub(crate) struct Initialisation {
    pub seed: u64,
    pub provenance: Provenance,
    /// Whether it may add weights to a store that has some.
    pub adds: bool,
}

impl Entry {
    /// The tensor's type in the model, of which this may be a part.
    pub fn whole_type(&self) -> &TensorType {
        self.part.as_ref().map_or(&self.tensor, |part| &part.whole)
    }

    pub(super) fn whole_bytes(&self) -> Result<Cow<'_, [u8]>> {
        let own = self.buffer.bytes()?;
        self.part.as_ref().map_or(Ok(own.into()), |part| part.gather(own).map(Cow::Owned))
    }

    /// Fails if `bytes` are not fit to be the whole tensor: nothing may be NaN.
    pub fn check(&self, bytes: &[u8]) -> Result<()> {
        let Some((position, value)) =
            finite::first_bad(&Engine::reference(), self.tensor.element(), bytes, !self.rounds)
        else {
            return Ok(());
        };
        ensure!(
            !self.rounds,
            NonFinite,
            "`{}` has a value near position {position} that is not finite as {}: check the values, or do not `compress` them",
            self.name,
            self.tensor.element()
        );
        let (name, fix) = (&self.name, "take the values from a run that has not diverged");
        bail!(NonFinite, "`{name}` cannot be given {value}, which is at position {position} of its new values: {fix}")
    }

    /// Lets `fill` overwrite the whole tensor.
    pub(super) fn fill(&mut self, provenance: Provenance, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let element = self.tensor.element();
        let measured = |bytes: &mut [u8]| {
            fill(bytes);
            is_extreme(element, bytes)
        };
        self.is_extreme = match &self.part {
            None => self.buffer.edit(measured)?,
            Some(part) if !part.is_here() => false,
            Some(part) => {
                let mut words = vec![0u64; part.whole.bytes().div_ceil(size_of::<u64>())];
                let whole = &mut bytemuck::cast_slice_mut(&mut words)[..part.whole.bytes()];
                let is_extreme = measured(whole);
                self.buffer.write(&part.cut(whole)).map(|()| is_extreme)?
            }
        };
        (self.version, self.provenance) = (self.version + 1, provenance);
        Ok(())
    }

    /// Replaces the bytes of this rank's own part.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        (self.version, self.is_extreme) = (self.version + 1, is_extreme(self.tensor.element(), bytes));
        self.buffer.write(bytes)
    }

    /// Gives the tensor its first values.
    fn draw(&mut self, init: &Init, engine: &Engine, drawing: Initialisation) -> Result<()> {
        let (stream, whole) = (Stream::new(drawing.seed).named("weights").named(&self.name), self.whole_type().clone());
        ensure!(
            self.rounds || !whole.element().is_blocks(),
            Setting,
            "`{}` is held as {}, so it cannot be drawn anew: {}",
            self.name,
            whole.element(),
            super::WIDEN
        );
        let draw = |values: &mut [f32]| init.fill(engine, stream, &whole.sizes(), values);
        let provenance =
            drawing.provenance.max(if init.is_random() { Provenance::Nobody } else { Provenance::Provisional });
        self.fill(provenance, |bytes| match whole.element() {
            ElementType::F32 => draw(bytemuck::cast_slice_mut(bytes)),
            element => {
                let mut floats = vec![0.0; whole.count()];
                draw(&mut floats);
                convert((ElementType::F32, bytemuck::cast_slice(&floats)), (element, bytes));
            }
        })
    }

    /// Marks the entry as one rank's part of a tensor. For a new entry, pass its `init`: it then starts as its part of
    /// what a single rank would draw. For an existing entry, pass `None`: this checks that it is split in the same way.
    pub fn split(&mut self, part: &Part, init: Option<&Init>, engine: &Engine, drawing: Initialisation) -> Result<()> {
        let Some(init) = init else {
            let (is_same, fix) = (self.part.as_ref().is_some_and(|own| own.is_like(part)), "load them from a file");
            ensure!(is_same, Size, "`{}` is split in another way in the shared weights: {fix}", self.name);
            return Ok(());
        };
        self.part = Some(part.clone());
        self.draw(init, engine, drawing)
    }

    /// Gives a state the values of its working copy. On the host, only a change counts as a new version.
    pub fn commit(&mut self, copy: &Buffer, copies: &mut Copies) -> Result<()> {
        if Span::from(copy).host().is_none_or(|bytes| Span::from(&self.buffer).host() != Some(bytes)) {
            copies.push(copy, &mut self.buffer)?;
            self.version += 1;
        }
        Ok(())
    }

    /// Fails if nobody has decided the values of this weight.
    pub fn check_decided(&self) -> Result<()> {
        ensure!(
            !self.is_weight || self.provenance > Provenance::Nobody,
            Graph,
            "nobody has trained, loaded or set `{}`, so it is random: call `load_weights`, share a trained session's \
             with `.weights(..)`, or give the builder a `.seed(..)` if random weights are what you want",
            self.name
        );
        Ok(())
    }

    /// Fails unless a session on `device` can take this entry for its `source`.
    fn check_fits(&self, source: &Source, tensor: &TensorType, device: &Device) -> Result<()> {
        let (name, has) = (&self.name, &self.tensor);
        if !has.is_like(tensor) {
            let fix = match self.part {
                Some(_) => "that is one rank's part, so make this session `parallel` in the same way",
                None if has.sizes() == tensor.sizes() && self.is_weight => super::WIDEN,
                None => "rename one",
            };
            let message = format!("`{name}` is {tensor} here, but the weights have it as {has}: {fix}");
            return Err(Error::new(ErrorKind::Size, message).at(&source.origin));
        }
        ensure!(
            self.buffer.is_on(device),
            Device,
            "`{name}` lies in memory that the device `{}` cannot reach: share `weights.snapshot(&device)`",
            device.name()
        );
        Ok(())
    }
}

fn is_extreme(element: ElementType, bytes: &[u8]) -> bool {
    element == ElementType::F32 && finite::norm(&Engine::reference(), bytes).is_none_or(|norm| norm > f64::from(TAME))
}

impl Table {
    /// Finds or makes the entry of each weight and state of `graph` for which `home` names a device, and returns their
    /// positions by source. If that fails, the table has no new entry.
    pub fn link<'d>(
        &mut self,
        graph: &GraphData,
        home: impl Fn(usize) -> Option<&'d Device>,
        drawing: Initialisation,
    ) -> Result<Vec<Option<usize>>> {
        let (mut links, mut new, mut undecided) = (vec![None; graph.sources.len()], Vec::new(), Vec::new());
        for (index, (source, link)) in graph.sources.iter().zip(&mut links).enumerate() {
            let (SourceKind::Weight(init) | SourceKind::State(init), Some(device)) = (&source.kind, home(index)) else {
                continue;
            };
            let (name, tensor, engine) = (&source.name, &graph.held_type(source), &device.host().engine);
            let is_weight = matches!(source.kind, SourceKind::Weight(_));
            *link = Some(match self.find(name) {
                Some(position) => {
                    self.entries[position].check_fits(source, tensor, device)?;
                    let is_undecided = is_weight && self.entries[position].provenance < drawing.provenance;
                    undecided.extend(is_undecided.then_some((position, init, engine)));
                    position
                }
                None if is_weight && !drawing.adds && !self.entries.is_empty() => {
                    let known = listed(self.entries.iter().map(|entry| &entry.name));
                    let message =
                        format!("the shared weights lack `{name}`, so it would stay random: they have {known}");
                    return Err(Error::new(ErrorKind::Name, message).at(&source.origin));
                }
                None => {
                    init.check_values().map_err(|error| error.within(format_args!("`{name}`")).at(&source.origin))?;
                    let allocate = || device.allocate(tensor.bytes(), format_args!("`{name}`")).map(|own| (own, false));
                    let (buffer, has_values) = self.lent.remove(name).map_or_else(allocate, Ok)?;
                    let (name, tensor, provenance) = (name.clone(), tensor.clone(), Provenance::Nobody);
                    let mut entry = Entry {
                        name,
                        tensor,
                        is_weight,
                        buffer,
                        version: 0,
                        part: None,
                        provenance,
                        is_extreme: false,
                        rounds: source.held.is_some_and(|held| held.rounds),
                    };
                    match source.held.is_some_and(|held| held.is_loaded) {
                        _ if has_values => {
                            entry.check(entry.buffer.bytes()?)?;
                            entry.fill(Provenance::Settled, |_| {})?;
                        }
                        true => entry.buffer.clear()?,
                        false => entry.draw(init, engine, drawing)?,
                    }
                    new.push(entry);
                    self.entries.len() + new.len() - 1
                }
            });
        }
        undecided
            .into_iter()
            .try_for_each(|(position, init, engine)| self.entries[position].draw(init, engine, drawing))?;
        new.into_iter().for_each(|entry| self.push(entry));
        Ok(links)
    }

    /// Gives the weights and states of `graph` that have these `names` their first values again.
    pub fn redraw(
        &mut self,
        graph: &GraphData,
        names: &[String],
        device: &Device,
        drawing: Initialisation,
    ) -> Result<()> {
        for source in graph.sources.iter().filter(|source| names.contains(&source.name)) {
            if let (SourceKind::Weight(init) | SourceKind::State(init), Some(entry)) =
                (&source.kind, self.find(&source.name))
            {
                self.entries[entry].draw(init, &device.host().engine, drawing)?;
            }
        }
        Ok(())
    }

    /// Adds an entry whose name is new.
    pub fn push(&mut self, entry: Entry) {
        self.positions.insert(entry.name.clone(), self.entries.len());
        self.entries.push(entry);
    }

    /// Frees the entries that fail the test, which sees each one's position too. Those after them move up.
    pub fn retain(&mut self, test: impl Fn(usize, &Entry) -> bool) {
        self.positions.clear();
        for (position, entry) in std::mem::take(&mut self.entries).into_iter().enumerate() {
            if test(position, &entry) {
                self.push(entry);
            }
        }
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied()
    }

    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.find(name).map(|position| &self.entries[position])
    }
}

/// Converts the elements of a dense tensor.
pub(crate) fn convert(from: (ElementType, &[u8]), to: (ElementType, &mut [u8])) {
    /// How many elements are converted at a time. It is a multiple of the block size of every quantized type.
    const PIECE: usize = 1 << 12;
    let count = match from.0 {
        ElementType::Blocks(kind) => from.1.len() / kind.bytes() * kind.count(),
        element => from.1.len() / element.bytes(),
    };
    if from.0 == to.0 || !(from.0.is_blocks() || to.0.is_blocks()) {
        let transfer = Transfer::new(&[count], (from.0.into(), &[1]), (to.0.into(), &[1]));
        return transfer.run(&Engine::reference(), from.1, to.1, Store::Overwrite);
    }
    let mut floats = [0.0; PIECE];
    for (first, target) in (0..count).step_by(PIECE).zip(to.1.chunks_mut(to.0.bytes_of(PIECE))) {
        let floats = &mut floats[..PIECE.min(count - first)];
        from.0.floats(from.1).widen(first, floats);
        match to.0 {
            ElementType::Blocks(kind) => kind.quantize(floats, target),
            element => convert((ElementType::F32, bytemuck::cast_slice(floats)), (element, target)),
        }
    }
}
