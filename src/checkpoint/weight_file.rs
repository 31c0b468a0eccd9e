//! Reading weights, from this library, from PyTorch or from llama.cpp.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::container::Container;
use super::shards::{Index, Shard};
use super::stored::{Description, Stored};
use super::{GRAPH, Selector, WEIGHT_FILES};
use crate::data::file::about;
use crate::error::{bail, ensure, listed};
use crate::graph::names::chooses;
use crate::{ElementType, Graph, Registry, Result};

/// The tensors of a file or of its shards, and how they correspond to a model's. Clones share the open files.
///
/// The values of a large file stay on disk until they are asked for. If it has been rewritten by then, that is an error.
///
/// A tied weight that a file stores once has all of its names here, and a model needs to have only one of them.
#[derive(Clone)]
pub struct WeightFile {
    pub(super) path: PathBuf,
    pub(super) shards: Arc<[Shard]>,
    pub(super) entries: Vec<Entry>,
    pub(super) kept: Vec<Selector>,
    /// Patterns of tensors whose absence is no mismatch. An `optional` one may be missing from the file or from the
    /// model, and a `spare` one only from the model.
    pub(super) optional: Vec<String>,
    pub(super) spare: Vec<String>,
    /// A scope in which the model may have the file's tensors.
    pub(super) scope: Option<&'static str>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub name: String,
    /// Its shard, and its name there.
    pub place: (usize, String),
    pub is_transposed: bool,
    /// It is another name of a tensor that has an entry of its own.
    pub is_alias: bool,
    /// If the entry is one of several equal parts of the stored tensor: its number, the count of parts, and its sizes.
    pub part: Option<(usize, usize, Vec<usize>)>,
    /// The number of heads, if the rows must be reordered: the file interleaves the two halves of each head, and the
    /// model wants one half after the other.
    pub interleaved: Option<usize>,
}

impl Entry {
    fn new(name: String, shard: usize, stored: String) -> Self {
        Self {
            is_alias: name != stored,
            name,
            place: (shard, stored),
            is_transposed: false,
            part: None,
            interleaved: None,
        }
    }
}

/// The entries for notes of the form `"other name": "stored name"`.
fn aliases<'a>(entries: &[Entry], notes: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<Entry> {
    let stored = BTreeMap::from_iter(entries.iter().map(|entry| (&*entry.name, &entry.place)));
    let alias = |(name, original): (&str, &str)| {
        let (shard, stored) = (*stored.get(original)?).clone();
        Some(Entry::new(name.to_owned(), shard, stored))
    };
    let notes = BTreeMap::from_iter(notes.filter(|(name, _)| *name != "format" && !stored.contains_key(name)));
    notes.into_iter().filter_map(alias).collect()
}

impl WeightFile {
    /// Opens a safetensors file, one of `torch.save`, an index of shards, a folder in which `transformers` has saved any
    /// of those, or a GGUF file.
    ///
    /// PyTorch's `.pt`, `.pth` and `.bin` are read as data, and nothing in them is run. The tensors of nested dictionaries
    /// have their keys joined by dots, as in `model.fc.weight`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            let Some(file) = WEIGHT_FILES.map(|name| path.join(name)).into_iter().find(|file| file.exists()) else {
                bail!(Io, "{}: it has none of {}: name the file of weights", path.display(), listed(WEIGHT_FILES))
            };
            path = file;
        }
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            return Shard::open(&path).map(|shard| Self::of(path, shard));
        }
        let Index { weight_map: places, metadata } = Index::read(&path)?;
        let files = Vec::from_iter(BTreeSet::from_iter(places.values()));
        let shards = files.iter().map(|file| Shard::open(&path.with_file_name(file))).collect::<Result<Vec<_>>>()?;
        let stored = Vec::from_iter(shards.iter().map(|shard| BTreeMap::from_iter(shard.names())));
        let entry = |(name, file): (&String, &String)| {
            let shard = files.partition_point(|&other| other < file);
            let Some(first) = stored[shard].get(name) else {
                bail!(Format, "{}: it lists `{name}` in {file}, which lacks it: download both again", path.display())
            };
            Ok(Entry::new(name.clone(), shard, first.clone()))
        };
        let mut entries = places.iter().map(entry).collect::<Result<Vec<_>>>()?;
        let in_index =
            metadata.as_object().into_iter().flatten().filter_map(|(key, text)| Some((&**key, text.as_str()?)));
        let notes = shards.iter().filter_map(Shard::container).flat_map(Container::foreign_notes);
        entries.extend(aliases(&entries, notes.chain(in_index)));
        Ok(Self::with(path, shards, entries))
    }

    /// [`open`](Self::open) for the contents of one file, as where there is no file system.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let path = PathBuf::from("the given bytes");
        Shard::of(&path, crate::data::file::Bytes::InMemory(bytes.into())).map(|shard| Self::of(path, shard))
    }

    /// The weights and states in `file`, without the rest of a checkpoint.
    pub(super) fn of(path: PathBuf, file: Shard) -> Self {
        let names = file.names().into_iter().filter(|(name, _)| !name.starts_with(super::folder::TRAINING));
        let mut entries = Vec::from_iter(names.map(|(name, first)| Entry::new(name, 0, first)));
        entries.extend(aliases(&entries, file.container().into_iter().flat_map(Container::foreign_notes)));
        Self::with(path, vec![file], entries)
    }

    /// One of this library's checkpoints.
    pub(super) fn checkpoint(path: &Path) -> Result<Self> {
        Container::open(path).map(|file| Self::of(path.to_owned(), Shard::Safetensors(file)))
    }

    fn with(path: PathBuf, shards: Vec<Shard>, entries: Vec<Entry>) -> Self {
        let (kept, optional, spare) = Default::default();
        Self { path, shards: shards.into(), entries, kept, optional, spare, scope: None }
    }

    /// The single safetensors file of a [`checkpoint`](Self::checkpoint).
    pub(super) fn container(&self) -> &Container {
        self.shards[0].container().expect("a checkpoint is a safetensors file")
    }

    /// Gives each tensor the name that `name` makes of its present one. The calls that follow see the new names.
    #[must_use]
    pub fn rename(mut self, name: impl Fn(&str) -> String) -> Self {
        self.entries.iter_mut().for_each(|entry| entry.name = name(&entry.name));
        self
    }

    /// Only the tensors under this `key` of a nested checkpoint, without the key in their names. Loading finds the key by
    /// itself unless several fit, as a model and its average do.
    #[must_use]
    pub fn within(mut self, key: &str) -> Self {
        let prefix = format!("{key}.");
        self.entries.retain(|entry| entry.name.starts_with(&prefix));
        self.rename(|name| name[prefix.len()..].to_owned())
    }

    /// Transposes the matrices that `selector` chooses by name.
    #[must_use]
    pub fn transpose(mut self, selector: impl Fn(&str) -> bool) -> Self {
        self.entries.iter_mut().for_each(|entry| entry.is_transposed ^= selector(&entry.name));
        self
    }

    /// Leaves out the names that `selector` chooses, on both sides: the file's tensors are not loaded, and the model's
    /// keep their values. All others must still match. Use it for a new head, or for a file's extra buffers.
    #[must_use]
    pub fn except(mut self, selector: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.entries.retain(|entry| !selector(&entry.name));
        self.kept.push(Arc::new(selector));
        self
    }

    /// [`except`](Self::except) for the names that a [pattern](crate::session::SessionBuilder::freeze) chooses.
    #[must_use]
    pub fn without(self, pattern: impl Into<String>) -> Self {
        let pattern = pattern.into();
        self.except(move |name| chooses(&pattern, name))
    }

    /// What `pattern` chooses is loaded if both sides have it, and is no fault if only one does.
    pub(crate) fn optional(mut self, pattern: &str) -> Self {
        self.optional.push(pattern.to_owned());
        self
    }

    /// What `pattern` chooses is no fault if the model lacks it.
    pub(crate) fn spare(mut self, pattern: &str) -> Self {
        self.spare.push(pattern.to_owned());
        self
    }

    /// A model may have the file's tensors inside this `scope`.
    pub(crate) fn maybe_in(self, scope: &'static str) -> Self {
        Self { scope: Some(scope), ..self }
    }

    /// The name and the sizes of each tensor.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, Vec<usize>)> {
        self.entries.iter().map(|entry| (&*entry.name, self.describe(entry).sizes))
    }

    /// Whether two tensors that the file has hold the same values.
    pub(crate) fn are_equal(&self, first: &str, second: &str) -> Result<bool> {
        let places =
            [first, second].map(|name| self.entries.iter().find(|entry| entry.name == name).map(|entry| &entry.place));
        Ok(places[0] == places[1] || self.get(first)? == self.get(second)?)
    }

    /// A copy of the values of a tensor of floats, in row-major order.
    pub fn get(&self, name: &str) -> Result<Vec<f32>> {
        let entry = about(&self.path, || {
            let Some(entry) = self.by_name()?.remove(name) else {
                bail!(Name, "there is no tensor `{name}`: there are {}", listed(self.tensors().map(|(name, _)| name)))
            };
            let description = self.describe(&entry);
            let is_float = description.element().is_some_and(ElementType::is_float);
            ensure!(
                is_float,
                Format,
                "`{name}` is {description}, but only f64, f32, bf16, f16 and the common types of block are read"
            );
            Ok(entry)
        })?;
        let stored = Stored { description: self.describe(&entry), bytes: &self.bytes(&entry)? };
        let mut values = vec![0.0; stored.description.sizes.iter().product()];
        stored.convert(ElementType::F32, bytemuck::cast_slice_mut(&mut values));
        Ok(values)
    }

    /// What was saved as the [note](super::Export::note) `key`.
    pub fn note<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        about(&self.path, || {
            let Some(text) = self.text(key) else { bail!(Name, "it has no note `{key}`: another program saved it") };
            Graph::decode_value(text).map_err(|error| error.within(format_args!("the note `{key}`")))
        })
    }

    /// The graph that was saved with the weights. `registry` must have its operators.
    pub fn graph(&self, registry: &Registry) -> Result<Graph> {
        about(&self.path, || match self.text(GRAPH) {
            Some(text) => Graph::from_json(text, registry),
            None => bail!(Format, "it holds weights but no graph: build the model, and call `load_weights`"),
        })
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.shards.iter().find_map(|shard| shard.container()?.note(key))
    }

    pub(super) fn describe(&self, entry: &Entry) -> Description {
        let mut description = self.shards[entry.place.0].describe(&entry.place.1).expect("opening found each entry");
        entry.part.iter().for_each(|(.., sizes)| description.sizes.clone_from(sizes));
        if entry.is_transposed { description.transposed() } else { description }
    }

    pub(super) fn bytes(&self, entry: &Entry) -> Result<Vec<u8>> {
        let mut whole = self.shards[entry.place.0].read(&entry.place.1)?;
        if let Some(heads) = entry.interleaved {
            let rows = self.describe(&Entry { is_transposed: false, ..entry.clone() }).sizes[0];
            let (row, depth) = (whole.len() / rows, rows / heads);
            let halves = whole
                .chunks_exact(row * depth)
                .flat_map(|head| [0, 1].map(|half| head.chunks_exact(row).skip(half).step_by(2)));
            whole = Vec::from_iter(halves.flatten()).concat();
        }
        let Some((part, parts, _)) = entry.part else { return Ok(whole) };
        Ok(whole[whole.len() / parts * part..][..whole.len() / parts].to_vec())
    }

    pub(super) fn by_name(&self) -> Result<BTreeMap<String, Entry>> {
        let mut tensors = BTreeMap::<_, Entry>::new();
        for entry in &self.entries {
            let (name, original) = (&entry.name, &entry.place.1);
            let is_alone = tensors.entry(name.clone()).or_insert(entry.clone()).place == entry.place;
            ensure!(is_alone, Name, "`{original}` is renamed to `{name}`, as another tensor is: rename them apart");
        }
        Ok(tensors)
    }
}

impl fmt::Debug for WeightFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.tensors()).finish()
    }
}
