//! Weights and states by name, apart from any graph.

mod snapshot;
mod table;

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub(crate) use table::{Entry, Initialisation, Provenance, Table, convert};

use crate::error::{bail, ensure, listed};
use crate::task::TensorType;
use crate::{ElementType, Graph, Result};

/// The advice that an error gives when a weight is held in a narrow type but `f32` is needed.
pub(crate) const WIDEN: &str =
    "in place of the builder's `load` or `compress`, call `load_weights` on the session, which holds all in f32";

/// Where a new session's weights come from, in place of their initializers.
pub(crate) trait Start: Send + Sync {
    /// The weights and states of `graph` that this source can provide, each with the element type in which the source
    /// has it. Fails if the source does not fit the graph.
    fn offer(&self, graph: &Graph) -> Result<Vec<(String, ElementType)>>;

    /// Writes the values of the offered weights and states into `weights`.
    fn fill(&self, weights: &Weights, graph: &Graph) -> Result<()>;
}

/// Waits for the steps that a session has queued, and gives the errors that nobody has seen.
pub(crate) type Settle = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// The weights and states of a model, by name, in PyTorch's layouts.
///
/// Clones are handles of one store. Sessions that are built on one store share each tensor that they both name, as a
/// training and an inference session do, or the two graphs of a GAN. Only a session changes them.
#[derive(Clone, Default)]
pub struct Weights {
    table: Arc<RwLock<Table>>,
    /// The states that an inference session has beyond those of the store that it shares, such as a key-value cache.
    private: Option<Box<Self>>,
    /// Called before the weights are read, if their session queues its steps on an accelerator, so that the reader
    /// learns of any step that has failed.
    settle: Option<Settle>,
}

impl Weights {
    /// An empty store, for sessions to fill and share.
    pub fn new() -> Self {
        Self::default()
    }

    /// The names, in the order of their declaration.
    pub fn names(&self) -> Vec<String> {
        let names = |store: &Self| Vec::from_iter(store.read().entries.iter().map(|entry| entry.name.clone()));
        self.stores().flat_map(names).collect()
    }

    /// The sizes of a weight or a state.
    pub fn sizes(&self, name: &str) -> Result<Vec<usize>> {
        let (store, position) = self.locate(name)?;
        Ok(store.read().entries[position].whole_type().sizes())
    }

    /// A copy of the values of a weight or a state, in row-major order. One that is split across ranks is gathered, so
    /// they must all ask for it.
    pub fn get(&self, name: &str) -> Result<Vec<f32>> {
        self.settle()?;
        let (store, position) = self.locate(name)?;
        let entry = &store.read().entries[position];
        let mut values = vec![0.0; entry.whole_type().count()];
        convert(
            (entry.tensor.element(), &entry.whole_bytes()?),
            (ElementType::F32, bytemuck::cast_slice_mut(&mut values)),
        );
        Ok(values)
    }

    /// The type of a weight that is held in fewer bits than those of `f32`.
    pub(crate) fn narrow_element(&self, name: &str) -> Option<ElementType> {
        let element = self.read().entry(name).filter(|entry| entry.is_weight)?.tensor.element();
        (element != ElementType::F32).then_some(element)
    }

    /// Like `narrow_element`, but `None` if the user has asked for new values to be rounded to that type.
    pub(crate) fn exact_narrow_element(&self, name: &str) -> Option<ElementType> {
        self.narrow_element(name).filter(|_| self.read().entry(name).is_some_and(|entry| !entry.rounds))
    }

    pub(crate) fn set(&self, name: &str, values: &[f32]) -> Result<()> {
        let (store, position) = self.locate(name)?;
        let tensor = store.read().entries[position].whole_type().clone();
        let (needed, given) = (tensor.count(), values.len());
        ensure!(needed == given, Size, "`{name}` is {tensor}, so it needs {needed} values, but was given {given}");
        if let Some(element) = self.exact_narrow_element(name) {
            bail!(Setting, "`{name}` is held as {element}, which would round its new values: {WIDEN}");
        }
        self.replace(&[name], |_, _, bytes| {
            convert((ElementType::F32, bytemuck::cast_slice(values)), (tensor.element(), bytes))
        })
    }

    /// Fails if `fill` would give one of these weights and states a value that no model may have.
    pub(crate) fn check(&self, names: &[&str], fill: impl Fn(&str, &TensorType, &mut [u8])) -> Result<()> {
        let (tables, mut words) = (Vec::from_iter(self.stores().map(Self::read)), Vec::<u64>::new());
        tables.iter().flat_map(|table| names.iter().filter_map(|name| table.entry(name))).try_for_each(|entry| {
            let len = entry.whole_type().bytes();
            words.resize(len.div_ceil(size_of::<u64>()), 0);
            let trial = &mut bytemuck::cast_slice_mut(&mut words)[..len];
            fill(&entry.name, entry.whole_type(), trial);
            entry.check(trial)
        })
    }

    /// Has `fill` overwrite each of these weights and states, unless the [`check`](Self::check) fails.
    pub(crate) fn replace(&self, names: &[&str], fill: impl Fn(&str, &TensorType, &mut [u8])) -> Result<()> {
        self.settle()?;
        self.check(names, &fill)?;
        let mut tables = Vec::from_iter(self.stores().map(Self::write));
        for table in &mut tables {
            for (name, position) in Vec::from_iter(names.iter().filter_map(|name| Some((name, table.find(name)?)))) {
                let (tensor, entry) = (table.entries[position].whole_type().clone(), &mut table.entries[position]);
                entry.fill(Provenance::Settled, |bytes| fill(name, &tensor, bytes))?;
            }
        }
        Ok(())
    }

    /// Calls `fill` on a whole tensor, checks the result, and returns this rank's part of it. `None` if the tensor is
    /// not split across ranks.
    pub(crate) fn part_of(&self, name: &str, fill: impl FnOnce(ElementType, &mut [u8])) -> Result<Option<Vec<u8>>> {
        let table = self.read();
        let Some((entry, part)) = table.entry(name).and_then(|own| Some((own, own.part.as_ref()?))) else {
            return Ok(None);
        };
        let mut words = vec![0u64; part.whole.bytes().div_ceil(size_of::<u64>())];
        let whole = &mut bytemuck::cast_slice_mut(&mut words)[..part.whole.bytes()];
        fill(part.whole.element(), whole);
        entry.check(whole).map(|()| Some(part.cut(whole)))
    }

    /// Stores what [`part_of`](Self::part_of) gave.
    pub(crate) fn replace_part(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let (store, position) = self.locate(name)?;
        let entry = &mut store.write().entries[position];
        entry.write(bytes).map(|()| entry.provenance = Provenance::Settled)
    }

    /// Shows the name, type and bytes of each weight and state of `graph`, all as they are at one moment.
    pub(crate) fn inspect<R>(
        &self,
        graph: &Graph,
        look: impl FnOnce(&[(&str, &TensorType, &[u8])]) -> Result<R>,
    ) -> Result<R> {
        self.settle()?;
        let tables = Vec::from_iter(self.stores().map(Self::read));
        let entries = graph.stored().filter_map(|(name, _)| tables.iter().find_map(|table| table.entry(name)));
        let whole = entries.map(|entry| Ok((entry, entry.whole_bytes()?))).collect::<Result<Vec<_>>>()?;
        look(&Vec::from_iter(whole.iter().map(|(entry, bytes)| (&*entry.name, entry.whole_type(), &**bytes))))
    }

    pub(crate) fn settle(&self) -> Result<()> {
        self.settle.as_ref().map_or(Ok(()), |settle| settle())
    }

    pub(crate) fn set_settle(&mut self, settle: Settle) {
        self.settle = Some(settle);
    }

    pub(crate) fn set_private(&mut self, private: Self) {
        self.private = Some(Box::new(private));
    }

    /// A handle of the shared table alone, without the private states or the `settle` hook. It costs no allocation.
    pub(crate) fn store(&self) -> Self {
        Self { table: Arc::clone(&self.table), private: None, settle: None }
    }

    /// A number that only handles of this store have.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.table).addr()
    }

    fn stores(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.private.as_deref())
    }

    fn locate(&self, name: &str) -> Result<(&Self, usize)> {
        match self.stores().find_map(|store| Some((store, store.read().find(name)?))) {
            Some(found) => Ok(found),
            None => bail!(Name, "there is no weight `{name}`: there are {}", listed(self.names())),
        }
    }

    // A poisoned lock is ignored: a kernel that panicked may have left wrong numbers, but no broken invariants.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.read().entries.iter().map(|entry| (&entry.name, entry.tensor.sizes()))).finish()
    }
}
