//! From one of our graphs to an ONNX file.
//!
//! `translation` goes through a graph's nodes. `views`, `operators` and `layers` know what ONNX has for some of them, and any other
//! is written as its definition. Nothing computes with sizes here: one that varies is read from a tensor when the model runs.

mod definitions;
mod layers;
mod messages;
mod operators;
mod spatial;
mod translation;
mod views;
mod writer;

use std::collections::HashMap;
use std::path::Path;

use self::translation::Translation;
use self::writer::{Name, Writer};
use crate::checkpoint::WeightFile;
use crate::data::file::about;
use crate::error::{bail, ensure, listed};
use crate::graph::{GraphData, SourceKind};
use crate::session::phase::Kind;
use crate::task::TensorType;
use crate::weights::convert;
use crate::{ElementType, Graph, Result, Session, Weights};

/// How to write a model as ONNX. Its weights are read when it is saved.
#[must_use = "call `save` to write the file"]
#[derive(Debug)]
pub struct Export {
    graph: Graph,
    weights: Origin,
    outputs: Option<Vec<String>>,
    has_external_data: bool,
    /// Other ranks only hand in their parts of the weights.
    writes: bool,
}

#[derive(Debug)]
enum Origin {
    Store(Weights),
    File(WeightFile),
}

impl<K: Kind> Session<K> {
    /// Starts to write what this session predicts as an ONNX model, with its variable axes and its present weights.
    ///
    /// Of several ranks, only the first writes. Ranks that split the model must all save it.
    pub fn onnx(&self) -> Export {
        Export { writes: self.ranks().is_chief(), ..Export::new(self.graph(), Origin::Store(self.weights().clone())) }
    }
}

impl Export {
    fn new(graph: &Graph, weights: Origin) -> Self {
        Self { graph: graph.clone(), weights, outputs: None, has_external_data: false, writes: true }
    }

    pub(super) fn of_file(graph: &Graph, file: &WeightFile) -> Self {
        Self::new(graph, Origin::File(file.clone()))
    }

    /// Writes only the outputs with these names, and the inputs that they need. Use it to leave a loss and its labels out.
    pub fn outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Puts the weights in a second file, beside the model's. A model that would reach ONNX's limit of 2 GiB always does.
    pub fn external_data(self) -> Self {
        Self { has_external_data: true, ..self }
    }

    /// Writes the file. One that is there is replaced only when the new one is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, stored) = (path.as_ref(), self.stored()?);
        if !self.writes {
            return Ok(());
        }
        let model = self.translate(stored)?;
        about(path, || model.save(path, self.has_external_data))
    }

    /// The bytes of each weight and state, in the type that the graph has for it.
    fn stored(&self) -> Result<HashMap<String, Vec<u8>>> {
        let converted = |(from, bytes): (ElementType, &[u8]), to: &TensorType| {
            let mut words = vec![0u64; to.bytes().div_ceil(size_of::<u64>())];
            let target = &mut bytemuck::cast_slice_mut(&mut words)[..to.bytes()];
            convert((from, bytes), (to.element(), target));
            target.to_vec()
        };
        match &self.weights {
            Origin::Store(weights) => weights.inspect(&self.graph, |all| {
                let types = HashMap::<_, _>::from_iter(self.graph.stored());
                Ok(all
                    .iter()
                    .map(|&(name, held, bytes)| (name.to_owned(), converted((held.element(), bytes), types[name])))
                    .collect())
            }),
            Origin::File(file) => {
                let read =
                    |(name, _): (&str, _)| Ok((name.to_owned(), bytemuck::cast_slice(&file.get(name)?).to_vec()));
                self.graph.stored().map(read).collect()
            }
        }
    }

    fn translate(&self, mut stored: HashMap<String, Vec<u8>>) -> Result<messages::Model> {
        let graph: &GraphData = &self.graph.0;
        let all = || graph.outputs.iter().map(|(name, _)| name);
        let chosen = self.outputs.clone().unwrap_or(all().cloned().collect());
        ensure!(!chosen.is_empty(), Graph, "an ONNX model needs an output: mark a tensor with `output_named`");
        let output = |name: &String| match graph.outputs.iter().find(|(own, _)| own == name) {
            Some((_, value)) => Ok(*value),
            None => bail!(Name, "there is no output `{name}` to export: the outputs are {}", listed(all())),
        };
        let roots = chosen.iter().map(output).collect::<Result<Vec<_>>>()?;
        let writer = Writer::new(graph.sources.iter().map(|source| &source.name).chain(all()));
        let mut translation = Translation::new(&writer, &self.graph, 0)?;
        let mut firsts = Vec::<(usize, Name)>::new();
        for source in graph.sources.iter().filter(|source| !matches!(source.kind, SourceKind::Constant(_))) {
            let (name, tensor) = (&source.name, graph.type_of(source));
            let given = match stored.remove(name) {
                Some(bytes) => writer.initializer(name, tensor.element(), &tensor.sizes(), bytes),
                None => writer.input(name, translation.describe(source.value)),
            };
            translation.bind(source.value, writer.widened(given, tensor.element()));
            firsts.extend(
                matches!(source.kind, SourceKind::State(_)).then(|| (source.value, translation.value(source.value))),
            );
        }
        translation.run(&roots)?;
        let mut outputs = Vec::from_iter(chosen.into_iter().zip(roots));
        // ONNX has no states. One that changes is an input, whose initializer is its default, and its next value is an output.
        for (state, _) in firsts.into_iter().filter(|&(state, first)| translation.value(state) != first) {
            let name = &graph.source_of(state).expect("a state is a source").name;
            writer.input(name, translation.describe(state));
            outputs.push((format!("{name}.next"), state));
        }
        for (name, value) in outputs {
            writer.output(&name, translation.value(value), translation.describe(value))?;
        }
        Ok(writer.finish(&graph.variables))
    }
}
