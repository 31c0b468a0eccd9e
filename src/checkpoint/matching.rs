//! Which tensor of a file goes into which weight of a model.

use std::collections::{BTreeMap, BTreeSet};

use super::shards::Shard;
use super::weight_file::Entry;
use super::{Mismatch, WeightFile};
use crate::data::file::about;
use crate::error::{ensure, listed};
use crate::graph::names::chooses;
use crate::task::TensorType;
use crate::{Graph, Result};

/// The ending of each tensor's name in PyTorch's `MultiheadAttention`, with the endings of the weights of
/// `multi_head_attention` that it holds.
const ATTENTION: [(&str, &[&str]); 9] = [
    ("in_proj_weight", &["query.weight", "key.weight", "value.weight"]),
    ("in_proj_bias", &["query.bias", "key.bias", "value.bias"]),
    ("q_proj_weight", &["query.weight"]),
    ("k_proj_weight", &["key.weight"]),
    ("v_proj_weight", &["value.weight"]),
    ("out_proj.weight", &["output.weight"]),
    ("out_proj.bias", &["output.bias"]),
    ("bias_k", &["key_bias"]),
    ("bias_v", &["value_bias"]),
];

type Tensors = BTreeMap<String, Entry>;
type Wanted<'g> = BTreeMap<&'g str, &'g TensorType>;

impl WeightFile {
    /// The file's tensors, by the names that `graph` would have for them.
    fn named_for(&self, graph: &Graph) -> Result<Tensors> {
        let wanted = Wanted::from_iter(graph.stored());
        let mut tensors = self.unnested(&wanted)?;
        for (name, entry) in tensors.clone().into_iter().filter(|(name, _)| !wanted.contains_key(&**name)) {
            let scoped =
                self.scope.map(|scope| format!("{scope}.{name}")).filter(|scoped| wanted.contains_key(&**scoped));
            let others =
                scoped.map(|name| vec![Entry { name, ..entry.clone() }]).or_else(|| self.unpacked(&entry, &wanted));
            if let Some(others) = others.filter(|others| others.iter().all(|other| !tensors.contains_key(&other.name)))
            {
                tensors.remove(&name);
                tensors.extend(others.into_iter().map(|other| (other.name.clone(), other)));
            }
        }
        Ok(tensors)
    }

    /// The part of a nested checkpoint that has the most `wanted` names, such as that under `model` or `state_dict.module`.
    fn unnested(&self, wanted: &Wanted<'_>) -> Result<Tensors> {
        let mut counts = BTreeMap::<&str, usize>::new();
        for entry in self.entries.iter().filter(|_| matches!(self.shards[..], [Shard::Torch(_)])) {
            let name = &entry.name;
            let starts = [0].into_iter().chain(name.match_indices('.').map(|(dot, _)| dot + 1));
            starts
                .filter(|&start| {
                    let inner = Entry { name: name[start..].to_owned(), ..entry.clone() };
                    wanted.contains_key(&*inner.name) || self.unpacked(&inner, wanted).is_some()
                })
                .for_each(|start| *counts.entry(&name[..start]).or_default() += 1);
        }
        let most = counts.values().copied().max();
        let keys = Vec::from_iter(
            counts.into_iter().filter(|(_, count)| Some(*count) == most).map(|(key, _)| key.trim_end_matches('.')),
        );
        let Some(key) = keys.first().filter(|key| !key.is_empty()) else { return self.by_name() };
        ensure!(keys.len() == 1, Name, "it has this model under each of {}: choose one with `within`", listed(&keys));
        let mut inner = self.clone().within(key);
        inner.entries.retain(|entry| !self.is_kept(&entry.name));
        inner.by_name()
    }

    /// If `entry` is a tensor of PyTorch's `MultiheadAttention`, splits it into an entry for each `wanted` weight that
    /// it holds.
    fn unpacked(&self, entry: &Entry, wanted: &Wanted<'_>) -> Option<Vec<Entry>> {
        let (layer, endings) =
            ATTENTION.iter().find_map(|(ending, others)| Some((entry.name.strip_suffix(ending)?, *others)))?;
        let mut sizes = self.describe(entry).sizes;
        *sizes.first_mut().filter(|rows| rows.is_multiple_of(endings.len()) && !entry.is_transposed)? /= endings.len();
        let part = |(part, ending): (usize, &&str)| {
            let name = format!("{layer}{ending}");
            // The learned extra key and value (`bias_k`, `bias_v`) have the same elements here as in PyTorch, in
            // another shape.
            let tensor = wanted.get(&*name)?;
            let sizes = if ending.ends_with("_bias") && sizes == [1, 1, tensor.count()] {
                tensor.sizes()
            } else {
                sizes.clone()
            };
            Some(Entry { name, part: Some((part, endings.len(), sizes)), ..entry.clone() })
        };
        endings.iter().enumerate().map(part).collect()
    }

    /// Each weight and state of `graph` for which the file has a tensor that fits, with that tensor.
    pub(super) fn matches<'g>(&self, graph: &'g Graph) -> Result<Vec<(&'g str, Entry)>> {
        let mut tensors = about(&self.path, || self.named_for(graph))?;
        let found = graph.stored().filter(|(name, _)| !self.is_kept(name)).filter_map(|(name, tensor)| {
            tensors.remove(name).filter(|entry| self.describe(entry).fits(tensor)).map(|entry| (name, entry))
        });
        Ok(found.collect())
    }

    /// How the file differs from the weights and states of `graph`.
    pub(super) fn compare(&self, graph: &Graph) -> Result<Mismatch> {
        let mut tensors = about(&self.path, || self.named_for(graph))?;
        let is_in = |patterns: &[String], name: &str| patterns.iter().any(|pattern| chooses(pattern, name));
        let wanted = BTreeSet::from_iter(graph.stored().map(|(name, _)| name));
        let used = BTreeSet::from_iter(wanted.iter().filter_map(|&name| Some(tensors.get(name)?.place.clone())));
        let is_foreign = self.shards.iter().all(|shard| shard.container().is_none_or(|file| file.checksum.is_none()));
        tensors.retain(|name, entry| {
            // A tensor with several names is extra only if the model has none of them.
            let is_tied = entry.is_alias || used.contains(&entry.place);
            // PyTorch saves counts, positions and masks that are no part of what a model has learned.
            let is_buffer = is_foreign && self.describe(entry).is_integer();
            wanted.contains(&**name)
                || !(is_tied || is_buffer || is_in(&self.optional, name) || is_in(&self.spare, name))
        });
        let needed = graph
            .stored()
            .filter(|(name, _)| !self.is_kept(name) && (tensors.contains_key(*name) || !is_in(&self.optional, name)));
        Ok(Mismatch::between(needed, tensors.iter().map(|(name, entry)| (&**name, self.describe(entry))).collect()))
    }

    pub(super) fn is_kept(&self, name: &str) -> bool {
        self.kept.iter().any(|selects| selects(name))
    }

    pub(super) fn check(&self, graph: &Graph) -> Result<()> {
        self.compare(graph)?.refuse("model", &self.path)
    }
}
