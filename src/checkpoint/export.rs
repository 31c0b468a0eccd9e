//! Writing a session's weights.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use serde::Serialize;
use serde_json::json;

use super::atomic::{self, unwritable};
use super::container::{Outgoing, Sealed};
use super::shards::Index;
use super::stored::Stored;
use super::{INDEX, SINGLE, Selector, graph_note};
use crate::error::ensure;
use crate::graph::names::{check_pattern, chooses};
use crate::lora::{ADAPTERS, Adaptation};
use crate::session::phase::Kind;
use crate::task::TensorType;
use crate::traced::TracedSession;
use crate::{ElementType, Graph, Result, Session, Weights};

type Rename = Box<dyn Fn(&str) -> String + Send + Sync>;

impl<K: Kind> Session<K> {
    /// Saves the weights, the states and the graph as one safetensors file, which PyTorch loads, and from which
    /// [`Session::load`] predicts. A file that is there is replaced only when the new one is whole.
    ///
    /// Of several ranks, only the first writes, and nobody waits for it. Ranks that split the model must all call this.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.export().save(path)
    }

    /// [`save`](Self::save) with options.
    pub fn export(&self) -> Export {
        let adaptation = self.adaptation().map(Option::<&_>::cloned);
        Export { writes: self.ranks().is_chief(), adaptation, ..Export::new(self.weights(), self.graph().clone()) }
    }
}

impl<O> TracedSession<O> {
    /// Saves the weights and states that its traces have declared as one safetensors file, which PyTorch loads. There is
    /// no graph in it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.export()?.save(path)
    }

    /// [`save`](Self::save) with options.
    pub fn export(&self) -> Result<Export> {
        Ok(Export::new(self.weights(), self.declared()?))
    }
}

/// How to save a session's weights and states. They are read when they are saved.
#[must_use = "call `save` to write the file"]
pub struct Export {
    weights: Weights,
    graph: Graph,
    element: Option<ElementType>,
    renames: Vec<Rename>,
    transposed: Vec<Selector>,
    notes: Result<BTreeMap<String, String>>,
    /// If there are any, only the tensors that these patterns choose are saved.
    chosen: Vec<String>,
    adaptation: Result<Option<Arc<Adaptation>>>,
    merges: bool,
    /// Tensors that the model lacks, with the values that they have in a file.
    others: Vec<(String, TensorType, Vec<u8>)>,
    /// Whether this rank writes the file. The other ranks only hand in their parts of the weights.
    writes: bool,
}

impl Export {
    fn new(weights: &Weights, graph: Graph) -> Self {
        let (renames, transposed) = Default::default();
        Self {
            weights: weights.clone(),
            graph,
            element: None,
            renames,
            transposed,
            notes: Ok(BTreeMap::new()),
            chosen: Vec::new(),
            adaptation: Ok(None),
            merges: false,
            others: Vec::new(),
            writes: true,
        }
    }

    /// Rounds the floats to `bf16` or `f16`, which halves the file. A value too large for `f16` is an error.
    pub fn element(self, element: ElementType) -> Self {
        Self { element: Some(element), ..self }
    }

    /// Gives each tensor the name in the file that `name` makes of its own. The file then holds no graph.
    pub fn rename(mut self, name: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.renames.push(Box::new(name));
        self
    }

    /// Transposes the matrices whose names in the model `selector` chooses. The file then holds no graph.
    pub fn transpose(mut self, selector: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.transposed.push(Arc::new(selector));
        self
    }

    /// Saves only what a [pattern](crate::session::SessionBuilder::freeze) chooses. Several calls add up. The file then holds
    /// no graph.
    pub fn only(mut self, pattern: impl Into<String>) -> Self {
        self.chosen.push(pattern.into());
        self
    }

    /// Adds each [adapter](crate::Lora) to the weight of its layer, and saves a model without adapters. Those weights are
    /// saved as `f32`, since a narrow type would lose most of a small change.
    pub fn merged(self) -> Self {
        Self { merges: true, ..self }
    }

    /// Saves one more tensor.
    pub(crate) fn with_tensor(mut self, name: String, element: ElementType, sizes: &[usize], bytes: &[u8]) -> Self {
        let axes = sizes.iter().map(|&size| size.into()).collect();
        self.others.push((name, TensorType { element, axes }, bytes.to_vec()));
        self
    }

    /// Keeps `value` in the file, as JSON: the names of the classes, say, or an [`Encoder`](crate::data::Encoder).
    pub fn note(self, key: &str, value: &impl Serialize) -> Self {
        let notes = self.notes.and_then(|mut notes| {
            ensure!(key != "format" && !key.starts_with("slotgrad."), Name, "the note `{key}` is reserved: rename it");
            notes.insert(key.to_owned(), Graph::encode_value(value)?);
            Ok(notes)
        });
        Self { notes, ..self }
    }

    /// Writes one file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.with_tensors(|tensors, notes| Sealed::new(tensors, notes)?.save(path.as_ref())).map(drop)
    }

    /// Writes files of at most `bytes` of values each, or of one larger tensor, and Hugging Face's index of them.
    /// The shards that were in `folder` are replaced all at once.
    pub fn save_shards(&self, folder: impl AsRef<Path>, bytes: usize) -> Result<()> {
        let (folder, index) = (folder.as_ref(), folder.as_ref().join(INDEX));
        let single = folder.join(SINGLE);
        ensure!(!single.exists(), Io, "{}: readers would take this file and not the shards: move it", single.display());
        let old = Index::read(&index).map(|old| old.weight_map).unwrap_or_default();
        let mut places = BTreeMap::new();
        let total = self.with_tensors(|tensors, notes| {
            let (mut shards, mut filled, total) =
                (vec![Vec::new()], 0, tensors.iter().map(Outgoing::bytes).sum::<usize>());
            for tensor in tensors {
                if filled > 0 && filled + tensor.bytes() > bytes {
                    shards.push(Vec::new());
                    filled = 0;
                }
                filled += tensor.bytes();
                shards.last_mut().expect("there is a first shard").push(tensor);
            }
            let (count, no_notes) = (shards.len(), BTreeMap::new());
            for (shard, number) in shards.into_iter().zip(1..) {
                let names = Vec::from_iter(shard.iter().map(|tensor| tensor.name.clone()));
                let shard = Sealed::new(shard, if number == 1 { notes } else { &no_notes })?;
                // With its checksum in its name, a new shard replaces no other that the old index still lists.
                let file = format!("model-{number:05}-of-{count:05}-{:08x}.safetensors", shard.checksum);
                shard.save(&folder.join(&file))?;
                places.extend(names.into_iter().map(|name| (name, file.clone())));
            }
            Ok(total)
        })?;
        let Some(total) = total else { return Ok(()) };
        let text = json!({ "metadata": { "total_size": total }, "weight_map": places });
        atomic::write(&index, |file| writeln!(file, "{text:#}").map_err(unwritable))?;
        for stale in
            old.values().filter(|&file| file.ends_with(".safetensors") && !places.values().any(|new| new == file))
        {
            fs::remove_file(folder.join(stale)).ok();
        }
        Ok(())
    }

    /// `None` on a rank that does not write.
    fn with_tensors<T>(
        &self,
        save: impl FnOnce(Vec<Outgoing>, &BTreeMap<&str, Cow<str>>) -> Result<T>,
    ) -> Result<Option<T>> {
        if let Some(element) = self.element {
            ensure!(element.is_float(), Setting, "weights cannot be saved as {element}: choose f32, bf16 or f16");
        }
        let notes = self.notes.as_ref().map_err(Clone::clone)?;
        let mut notes = BTreeMap::from_iter(notes.iter().map(|(key, text)| (&**key, Cow::from(text))));
        let adaptation = if self.merges { self.adaptation.clone()? } else { None };
        if self.renames.is_empty() && self.transposed.is_empty() && self.chosen.is_empty() {
            notes.extend(graph_note(adaptation.as_ref().map_or(&self.graph, |own| &own.base))?);
        }
        let stored = || self.graph.stored().map(|(name, _)| name);
        self.chosen.iter().try_for_each(|pattern| check_pattern(pattern, "weight", stored()))?;
        let is_chosen = |name: &str| {
            (self.chosen.is_empty() || self.chosen.iter().any(|pattern| chooses(pattern, name)))
                && !(self.merges && chooses(ADAPTERS, name))
        };
        let merged = adaptation.map(|own| own.merged(&self.weights)).transpose()?.unwrap_or_default();
        let computed = merged
            .iter()
            .map(|(name, tensor, values)| (&**name, tensor, bytemuck::cast_slice(values)))
            .chain(self.others.iter().map(|(name, tensor, bytes)| (&**name, tensor, &**bytes)));
        let computed = Vec::from_iter(computed);
        self.weights.inspect(&self.graph, |all| {
            let (mut tensors, mut names) = (Vec::new(), HashSet::from(["__metadata__".to_owned()]));
            let as_they_are = all.iter().filter(|(name, ..)| merged.iter().all(|(other, ..)| other != name));
            for &(own, tensor, bytes) in as_they_are.chain(&computed).filter(|(name, ..)| is_chosen(name)) {
                let name = self.renames.iter().fold(own.to_owned(), |name, rename| rename(&name));
                ensure!(names.insert(name.clone()), Name, "`{own}` would be saved as `{name}`, which is taken");
                let stored = Stored::of(tensor, bytes);
                let stored =
                    if self.transposed.iter().any(|selects| selects(own)) { stored.transposed() } else { stored };
                // Quantized weights are saved as floats, because no other reader of these files knows their blocks.
                let plain = if tensor.element().is_blocks() { ElementType::F32 } else { tensor.element() };
                let element = self.element.filter(|_| plain.is_float()).unwrap_or(plain);
                tensors.push(Outgoing { name, stored, element });
            }
            self.writes.then(|| save(tensors, &notes)).transpose()
        })
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export").field("element", &self.element).finish_non_exhaustive()
    }
}
