//! A session that starts from saved weights: which of them stay narrow, which learn, and the adapters beside them.

use std::collections::HashMap;
use std::sync::Arc;

use slotgrad_kernels::BlockType;

use super::options::Options;
use super::phase::Kind;
use super::{Session, SessionBuilder};
use crate::engine::Model;
use crate::error::{Origin, ensure};
use crate::graph::{GraphData, Held, Source, SourceKind};
use crate::lora::{ADAPTERS, Adaptation, has_adapters};
use crate::{ElementType, Graph, Lora, Result};

/// A narrower form for weights that do not learn. See [`SessionBuilder::compress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// 16 bits, with the range of `f32` and two or three digits.
    Bf16,
    /// 16 bits, with three or four digits, up to 65504.
    F16,
    /// Blocks of 32 integers of 8 bits with one scale, which is 8.5 bits for each weight. GGUF calls it `Q8_0`.
    EightBits,
    /// Blocks of 32 integers of 4 bits with one scale, which is 4.5 bits for each weight. GGUF calls it `Q4_0`.
    FourBits,
}

impl Compression {
    /// The type that it gives a weight of these sizes, if it gives one.
    fn element(self, sizes: &[usize]) -> Option<ElementType> {
        let blocks = |kind: BlockType| {
            matches!(sizes, [_, row] if row.is_multiple_of(kind.count())).then_some(ElementType::Blocks(kind))
        };
        match self {
            Self::Bf16 => (sizes.len() > 1).then_some(ElementType::Bf16),
            Self::F16 => (sizes.len() > 1).then_some(ElementType::F16),
            Self::EightBits => blocks(BlockType::Q8_0),
            Self::FourBits => blocks(BlockType::Q4_0),
        }
    }
}

impl<K: Kind, L, O> SessionBuilder<K, L, O> {
    /// Rounds the weights that do not learn, and holds them so: all of an inference session, and the frozen ones of any other.
    /// Products read them as they are, which saves memory, and time where few rows are multiplied.
    ///
    /// Weights with one axis stay as they are, as do those that are narrower in their file, and those that a shared store has
    /// already. Blocks are for matrices whose rows have a multiple of 32 weights, on a CPU.
    pub fn compress(self, compression: Compression) -> Self {
        self.with(|options| options.compression = Some(compression))
    }

    /// Freezes all weights but those that `pattern` chooses. Several calls add up. A weight that
    /// [`freeze`](Self::freeze) chooses stays frozen even if `pattern` chooses it too.
    #[track_caller]
    pub fn train_only(self, pattern: impl Into<String>) -> Self {
        let origin = Origin::caller();
        self.with(|options| options.trained.push((pattern.into(), origin)))
    }

    /// Gives the model the adapters of `lora`, and has only those learn. The graph's keys stay valid.
    #[track_caller]
    pub fn lora(self, lora: &Lora) -> Self {
        let origin = Origin::caller();
        self.with(|options| match options.adaptation.clone().and_then(|_| lora.apply(&options.graph)) {
            Ok((graph, adaptation)) => {
                let patterns = lora.trained.iter().map(String::as_str).chain([ADAPTERS]);
                options.trained.extend(patterns.map(|pattern| (pattern.to_owned(), origin.clone())));
                (options.graph, options.adaptation) = (graph, Ok(Some(Arc::new(adaptation))));
            }
            Err(error) => options.adaptation = Err(error.at(&origin)),
        })
    }
}

impl Options {
    /// All sources of initial weights. Saved adapters come last, since their file may also replace a layer of the
    /// model.
    fn all_starts(&self) -> impl Iterator<Item = &Arc<dyn crate::weights::Start>> {
        self.starts.iter().chain(self.adaptation.iter().flatten().filter_map(|own| own.lora.saved.as_ref()))
    }

    pub(super) fn has_start(&self) -> bool {
        self.all_starts().next().is_some()
    }

    /// A copy of the graph that says which weights are held in a narrow type. A weight that the shared store already
    /// has keeps its type there. Any other that does not learn gets the narrower of its file's type and the user's
    /// compression.
    pub(super) fn held_graph(&self) -> Result<Graph> {
        let mut offered = HashMap::new();
        for start in self.all_starts() {
            offered.extend(start.offer(&self.graph)?);
        }
        let (freezing, trains) = (self.freezing(), !self.groups.is_empty());
        let is_on_host = self.settings.devices.iter().all(|device| device.accelerator().is_none());
        ensure!(
            self.compression.is_none() || self.parallel.is_none(),
            Setting,
            "ranks exchange their weights as f32, so a session that is `parallel` cannot `compress` them: leave one of the two out"
        );
        let held = |source: &Source| {
            let (SourceKind::Weight(init), name) = (&source.kind, &source.name) else { return Ok(None) };
            if let Some(shared) = self.weights.as_ref().filter(|shared| shared.read().find(name).is_some()) {
                return Ok(shared.narrow_element(name).map(|element| Held {
                    element,
                    rounds: false,
                    is_loaded: false,
                }));
            }
            let (is_frozen, element) = (freezing.has(name), offered.get(name).copied());
            ensure!(
                self.starts.is_empty() || element.is_some() || !(trains && is_frozen && init.is_random()),
                Setting,
                "`{name}` is frozen and is not loaded, so it would stay random: let it learn, as `Lora::also_train` does"
            );
            if (self.has_backward && !is_frozen) || self.parallel.is_some() {
                return Ok(None);
            }
            let (tensor, is_loaded) = (self.graph.0.type_of(source), element.is_some());
            let is_kept = |own: &ElementType| {
                matches!(own, ElementType::Bf16 | ElementType::F16) || (own.is_blocks() && is_on_host)
            };
            let kept = element.filter(is_kept).map(|element| Held { element, rounds: false, is_loaded });
            let asked = self.compression.and_then(|own| own.element(&tensor.sizes())).map(|element| Held {
                element,
                rounds: true,
                is_loaded,
            });
            Ok(kept.into_iter().chain(asked).min_by_key(|own| own.element.bytes_of(tensor.count())))
        };
        let held = self.graph.0.sources.iter().map(held).collect::<Result<Vec<_>>>()?;
        ensure!(
            is_on_host || held.iter().flatten().all(|own| !own.element.is_blocks()),
            Device,
            "only a CPU reads weights in blocks: for this device, `load` them from their file, or `compress` them to bf16 or f16"
        );
        if self.graph.0.sources.iter().map(|source| source.held).eq(held.iter().copied()) {
            return Ok(self.graph.clone());
        }
        let mut graph = GraphData::clone(&self.graph.0);
        graph.sources.iter_mut().zip(held).for_each(|(source, held)| source.held = held);
        Ok(Graph(Arc::new(graph)))
    }

    /// Loads the weights of a model that has been allocated.
    pub fn fill(&self, model: &Model) -> Result<()> {
        self.all_starts().try_for_each(|start| start.fill(&model.engine.weights, &model.whole))
    }
}

impl<K: Kind> Session<K> {
    /// The record of how the session's LoRA adapters were added, if it has any.
    pub(crate) fn adaptation(&self) -> Result<Option<&Arc<Adaptation>>> {
        let (adaptation, fix) = (self.built.adaptation.as_ref(), "build the model again, with the builder's `lora`");
        ensure!(
            adaptation.is_some() || !has_adapters(self.graph()),
            Setting,
            "the adapters' scale is not known: {fix}"
        );
        Ok(adaptation)
    }
}
