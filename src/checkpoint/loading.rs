//! Putting a file's tensors into a session's weights.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::stored::{Description, Stored};
use super::weight_file::Entry;
use super::{Mismatch, WeightFile};
use crate::data::file::about;
use crate::error::bail;
use crate::graph::names::chooses;
use crate::lora::ADAPTERS;
use crate::session::SessionBuilder;
use crate::session::phase::{Inference, Kind};
use crate::task::TensorType;
use crate::traced::TracedSession;
use crate::weights::{Start, WIDEN};
use crate::{ElementType, Graph, Registry, Result, Session, Weights};

/// The tensors of a file that fit a model, read into memory.
#[derive(Default)]
pub(super) struct Loaded<'a> {
    whole: BTreeMap<&'a str, (Description, Vec<u8>)>,
    /// Of a tensor that is spread over ranks, only this rank's part is kept. It has been converted and checked.
    parts: Vec<(&'a str, Vec<u8>)>,
}

impl Loaded<'_> {
    /// Fails if [`commit`](Self::commit) would refuse a value.
    pub fn check(&self, weights: &Weights) -> Result<()> {
        self.check_widths(weights)?;
        weights
            .check(&Vec::from_iter(self.whole.keys().copied()), |name, tensor, target| self.fill(name, tensor, target))
    }

    pub fn commit(self, weights: &Weights) -> Result<()> {
        self.check_widths(weights)?;
        let own = self.rounded(weights);
        weights.replace(&Vec::from_iter(own.whole.keys().copied()), |name, tensor, target| {
            own.fill(name, tensor, target)
        })?;
        own.parts.iter().try_for_each(|(name, bytes)| weights.replace_part(name, bytes))
    }

    fn check_widths(&self, weights: &Weights) -> Result<()> {
        for (name, (description, _)) in &self.whole {
            if let Some(held) = weights.exact_narrow_element(name).filter(|&held| description.element() != Some(held)) {
                bail!(Setting, "`{name}` is held as {held}, which would round the file's {description}: {WIDEN}");
            }
        }
        Ok(())
    }

    /// Quantizes the tensors that are to be held in blocks, once and for all. That is too slow to be done both when the
    /// values are checked and when they are written.
    fn rounded(mut self, weights: &Weights) -> Self {
        for (name, (description, bytes)) in &mut self.whole {
            if let Some(element) = weights
                .narrow_element(name)
                .filter(|own| own.is_blocks() && weights.exact_narrow_element(name).is_none())
            {
                let mut blocks = vec![0; element.bytes_of(description.sizes.iter().product())];
                Stored { description: description.clone(), bytes }.convert(element, &mut blocks);
                (*description, *bytes) = (Description::new(element.into(), description.sizes.clone()), blocks);
            }
        }
        self
    }

    fn fill(&self, name: &str, tensor: &TensorType, target: &mut [u8]) {
        let (description, bytes) = &self.whole[name];
        Stored { description: description.clone(), bytes }.convert(tensor.element(), target);
    }
}

impl WeightFile {
    pub(crate) fn load_matching(&self, weights: &Weights, graph: &Graph) -> Result<Mismatch> {
        let mismatch = self.compare(graph)?;
        let wanted = graph.stored().filter(|(name, _)| !self.is_kept(name)).count();
        if mismatch.missing.len() + mismatch.misshapen.len() == wanted {
            mismatch.refuse("model", &self.path)?;
        }
        self.load(weights, graph).map(|()| mismatch)
    }

    /// Loads each tensor that fits. All are read before the first is replaced, so a read that fails changes nothing.
    fn load(&self, weights: &Weights, graph: &Graph) -> Result<()> {
        let loaded = self.read(graph, weights)?;
        about(&self.path, || loaded.commit(weights))
    }

    pub(super) fn read<'g>(&self, graph: &'g Graph, weights: &Weights) -> Result<Loaded<'g>> {
        self.read_all(self.matches(graph)?, weights)
    }

    fn read_all<'g>(
        &self,
        tensors: impl IntoIterator<Item = (&'g str, Entry)>,
        weights: &Weights,
    ) -> Result<Loaded<'g>> {
        let mut loaded = Loaded::default();
        for (name, entry) in tensors {
            let (description, bytes) = (self.describe(&entry), self.bytes(&entry)?);
            about(&self.path, || description.check_range(name, &bytes))?;
            let stored = Stored { description, bytes: &bytes };
            match about(&self.path, || weights.part_of(name, |element, whole| stored.convert(element, whole)))? {
                Some(part) => loaded.parts.push((name, part)),
                None => _ = loaded.whole.insert(name, (stored.description, bytes)),
            }
        }
        Ok(loaded)
    }
}

impl Start for WeightFile {
    fn offer(&self, graph: &Graph) -> Result<Vec<(String, ElementType)>> {
        self.check(graph)?;
        let element = |(name, entry): (&str, Entry)| Some((name.to_owned(), self.describe(&entry).element()?));
        Ok(self.matches(graph)?.into_iter().filter_map(element).collect())
    }

    /// Loads one tensor at a time, so that no second copy of the model is needed.
    fn fill(&self, weights: &Weights, graph: &Graph) -> Result<()> {
        self.matches(graph)?.into_iter().try_for_each(|tensor| {
            let loaded = self.read_all([tensor], weights)?;
            about(&self.path, || loaded.commit(weights))
        })
    }
}

impl<K: Kind, L, O> SessionBuilder<K, L, O> {
    /// Starts from the weights of `file`, which must fit as for [`load_weights`](Session::load_weights). Adapters that it
    /// lacks start fresh.
    ///
    /// A weight that does not learn stays `bf16`, `f16` or in blocks if it is so in the file. That saves memory and changes
    /// no result, but it cannot be unfrozen or set later.
    pub fn load(self, file: &WeightFile) -> Self {
        let has_adapters = file.tensors().any(|(name, _)| chooses(ADAPTERS, name));
        let file = if has_adapters { file.clone() } else { file.clone().optional(ADAPTERS) };
        self.with(|options| options.starts.push(Arc::new(file)))
    }
}

impl<K: Kind> Session<K> {
    /// Loads all weights and states, converting between the types of floats. If any is missing, extra or misshapen,
    /// the error lists them all and nothing changes. The optimizer's state stays as it is.
    pub fn load_weights(&mut self, file: &WeightFile) -> Result<()> {
        file.check(self.graph()).and_then(|()| file.load(self.weights(), self.graph()))
    }

    /// Loads the weights and states that match, and says which do not. That none does is an error.
    pub fn load_matching_weights(&mut self, file: &WeightFile) -> Result<Mismatch> {
        file.load_matching(self.weights(), self.graph())
    }
}

impl<O> TracedSession<O> {
    /// [`Session::load_weights`] for the weights and states that its traces have declared. Before the first step, record
    /// the whole model once and call [`declare_weights`](crate::traced::Trace::declare_weights).
    pub fn load_weights(&mut self, file: &WeightFile) -> Result<()> {
        let graph = self.declared()?;
        file.check(&graph).and_then(|()| file.load(self.weights(), &graph))
    }

    /// See [`Session::load_matching_weights`].
    pub fn load_matching_weights(&mut self, file: &WeightFile) -> Result<Mismatch> {
        file.load_matching(self.weights(), &self.declared()?)
    }
}

impl Session<Inference> {
    /// A session that predicts with what [`save`](Self::save) or a checkpoint holds, without the model's code. Its
    /// keys come from [`graph`](Self::graph). For another device, see [`WeightFile::graph`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, &Registry::builtin())
    }

    /// [`load`](Self::load) for a model with operators of your own, which the `registry` has.
    pub fn load_with(path: impl AsRef<Path>, registry: &Registry) -> Result<Self> {
        let file = WeightFile::open(path)?;
        let graph = file.graph(registry)?;
        Session::inference(graph).load(&file).build()
    }
}
