//! An ONNX file that has been read, the choices about its import, and what that gives.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use rten_onnx::onnx::{GraphProto, ValueInfoProto};

use super::tensor::{Data, Kind, Tensors};
use super::{Export, file, import};
use crate::checkpoint::WeightFile;
use crate::data::file::about;
use crate::error::{bail, ensure, listed};
use crate::{Axis, Dim, Element, ErrorKind, Graph, Result};

/// The versions of ONNX's operators that are read. What differs in those before 11 is refused where it occurs.
const OPSETS: std::ops::RangeInclusive<i64> = 1..=29;

/// A note of this name, followed by that of a dimension, has the limit that the dimension was exported with.
pub(super) const LIMIT_NOTE: &str = "slotgrad.limit.";

/// An ONNX model that has been read, and the choices about how to [`import`](Self::import) it.
#[must_use = "call `import` for the graph and its weights"]
pub struct Model {
    pub(super) path: PathBuf,
    /// Without its initializers.
    pub(super) graph: GraphProto,
    pub(super) opset: i64,
    /// One whose type is not supported is an error only if it is needed.
    pub(super) initializers: BTreeMap<String, Result<Data>>,
    /// The values that the user has given to inputs.
    pub(super) constants: BTreeMap<String, Data>,
    pub(super) choices: BTreeMap<String, Choice>,
    pub(super) default_limit: Option<usize>,
    pub(super) outputs: Vec<String>,
    /// The limits that the file itself notes.
    pub(super) noted: BTreeMap<String, usize>,
}

/// What a named dimension becomes.
#[derive(Clone)]
pub(super) struct Choice {
    pub axis: String,
    pub size: usize,
    pub is_variable: bool,
}

/// The size of an input's axis, as its file states it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// The one size that the axis can have.
    Fixed(usize),
    /// One of the model's [`dimensions`](Model::dimensions), whose size the file leaves open.
    Named(String),
}

/// An imported model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// The graph, whose inputs and outputs have the names that they have in the file.
    pub graph: Graph,
    /// Its weights, for a session builder's [`load`](crate::session::SessionBuilder::load).
    pub weights: WeightFile,
}

impl Imported {
    /// Starts to write the model as ONNX again, which needs no session.
    pub fn export(&self) -> Export {
        Export::of_file(&self.graph, &self.weights)
    }
}

impl Model {
    /// Reads a file. Weights in external data stay on disk until a session loads them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        about(path, || {
            let model = file::read(path)?;
            let mut standard = model.opset_import.iter().filter(|own| import::is_standard(own.domain.as_deref()));
            let opset = standard.next().map_or(*OPSETS.end(), |own| own.version.unwrap_or(0));
            let newest = OPSETS.end();
            ensure!(
                OPSETS.contains(&opset),
                Unsupported,
                "it has opset {opset}: export it with one from 11 to {newest}"
            );
            let (mut graph, mut tensors, mut initializers) =
                (model.graph.unwrap_or_default(), Tensors::of(path), BTreeMap::new());
            for tensor in std::mem::take(&mut graph.initializer) {
                let name = tensor.name.clone().unwrap_or_default();
                match tensors.read(tensor).map_err(|error| error.within(format_args!("the initializer `{name}`"))) {
                    Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
                    data => {
                        ensure!(!initializers.contains_key(&name), Format, "it has two initializers named `{name}`");
                        initializers.insert(name, data);
                    }
                }
            }
            // Old files list their weights among the inputs.
            graph.input.retain(|input| !initializers.contains_key(name_of(input)));
            let notes = model.metadata_props.into_iter();
            let noted = notes
                .filter_map(|note| Some((note.key?.strip_prefix(LIMIT_NOTE)?.to_owned(), note.value?.parse().ok()?)));
            let (noted, outputs) =
                (noted.collect(), graph.output.iter().map(|output| name_of(output).to_owned()).collect());
            let (path, (constants, choices)) = (path.to_owned(), Default::default());
            Ok(Self { path, graph, opset, initializers, constants, choices, default_limit: None, outputs, noted })
        })
    }

    /// The name and the sizes of each input that is a tensor with a stated number of axes.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, Vec<Dimension>)> {
        self.fed().filter_map(|input| Some((name_of(input), stated_sizes(input).ok()?)))
    }

    /// The names of the inputs' dimensions that have no fixed size, each of which needs a [`limit`](Self::limit) or a
    /// [`size`](Self::size). One that the file leaves without a name is called after its input and position, as `x[0]`.
    pub fn dimensions(&self) -> Vec<String> {
        let mut names = Vec::new();
        for size in self.inputs().flat_map(|(_, sizes)| sizes) {
            if let Dimension::Named(name) = size
                && !names.contains(&name)
            {
                names.push(name);
            }
        }
        names
    }

    /// The name of each value that the model computes, in order, and the type of the operator that does. Any of them can be
    /// one of the [`outputs`](Self::outputs).
    pub fn values(&self) -> impl Iterator<Item = (&str, &str)> {
        let results = self
            .graph
            .node
            .iter()
            .flat_map(|node| node.output.iter().map(move |name| (&**name, import::type_of(node))));
        results.filter(|(name, _)| !name.is_empty())
    }

    /// Makes a variable axis of a dimension, with its own name, whose size each feed chooses up to `limit`.
    pub fn limit(self, dimension: &str, limit: usize) -> Self {
        self.choose(dimension, Choice { axis: dimension.to_owned(), size: limit, is_variable: true })
    }

    /// The [`limit`](Self::limit) of each dimension that is given nothing else.
    pub fn default_limit(self, limit: usize) -> Self {
        Self { default_limit: Some(limit), ..self }
    }

    /// Gives a dimension one fixed size.
    pub fn size(self, dimension: &str, size: usize) -> Self {
        self.choose(dimension, Choice { axis: dimension.to_owned(), size, is_variable: false })
    }

    /// Makes one of your own axes of a dimension, as in `axis("batch_size", Batch.up_to(32))`. Several dimensions can
    /// become the same axis.
    pub fn axis<A: Axis>(self, dimension: &str, dim: Dim<A>) -> Self {
        let (size, is_variable) = dim.stated();
        self.choose(dimension, Choice { axis: A::NAME.to_owned(), size, is_variable })
    }

    fn choose(mut self, dimension: &str, choice: Choice) -> Self {
        self.choices.insert(dimension.to_owned(), choice);
        self
    }

    /// Puts a constant with these sizes and values in the place of an input. Every size is known before a step, so an input
    /// whose values decide a size must be given in this way.
    pub fn constant<E: Element>(mut self, input: &str, sizes: &[usize], values: &[E]) -> Self {
        self.constants.insert(
            input.to_owned(),
            Data::in_memory(Kind::same_as(E::TYPE), sizes.to_vec(), E::to_bytes(values).to_vec()),
        );
        self
    }

    /// Makes these [`values`](Self::values) the outputs, in place of the file's. What they do not need is left out.
    pub fn outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The name of the features that the model's head reads: the input of the last linear layer or convolution before the first
    /// output. To cut the head off, make it the one of the [`outputs`](Self::outputs).
    pub fn features(&self) -> Result<String> {
        about(&self.path, || {
            let needed = import::needed_nodes(&self.graph, &self.outputs[..self.outputs.len().min(1)]);
            let varying = import::values_from(&self.graph, self.fed().map(name_of));
            let is_layer = |operator| ["Gemm", "MatMul", "Conv", "ConvTranspose"].contains(&operator);
            let head = needed.iter().rev().find_map(|node| match &node.input[..] {
                [x, weight, ..]
                    if is_layer(import::type_of(node)) && varying.contains(&**x) && !varying.contains(&**weight) =>
                {
                    Some(x)
                }
                _ => None,
            });
            match head {
                Some(features) => Ok(features.clone()),
                None => {
                    bail!(Graph, "it has no linear layer and no convolution: choose one of its `values` as the output")
                }
            }
        })
    }

    /// The graph and its weights. One error lists all operators that slotgrad lacks.
    pub fn import(&self) -> Result<Imported> {
        about(&self.path, || self.check_names().and_then(|()| import::import(self)))
    }

    /// The inputs that have not been made constants.
    pub(super) fn fed(&self) -> impl Iterator<Item = &ValueInfoProto> {
        self.graph.input.iter().filter(|input| !self.constants.contains_key(name_of(input)))
    }

    fn check_names(&self) -> Result<()> {
        let inputs = || self.graph.input.iter().map(name_of);
        if let Some(name) = self.constants.keys().find(|name| inputs().all(|own| own != *name)) {
            bail!(Name, "there is no input `{name}` to make a constant of: the inputs are {}", listed(inputs()));
        }
        let sizes = self.graph.input.iter().filter_map(|input| stated_sizes(input).ok()).flatten();
        let all =
            Vec::from_iter(sizes.filter_map(|size| if let Dimension::Named(name) = size { Some(name) } else { None }));
        if let Some(name) = self.choices.keys().find(|name| !all.contains(name)) {
            bail!(Name, "there is no dimension `{name}` to give a size: there are {}", listed(self.dimensions()));
        }
        let is_value = |name: &str| {
            self.values().any(|(own, _)| own == name)
                || inputs().any(|own| own == name)
                || self.initializers.contains_key(name)
        };
        if let Some(name) = self.outputs.iter().find(|name| !is_value(name)) {
            let alike = self.values().map(|(own, _)| own).filter(|own| own.contains(&**name)).take(8);
            bail!(
                Name,
                "there is no value `{name}` to make an output of: `values` lists all, and like it are {}",
                listed(alike)
            );
        }
        ensure!(!self.outputs.is_empty(), Graph, "it has no outputs: choose some of its `values` with `outputs`");
        Ok(())
    }
}

pub(super) fn name_of(value: &ValueInfoProto) -> &str {
    value.name.as_deref().unwrap_or_default()
}

pub(super) fn stated_sizes(input: &ValueInfoProto) -> Result<Vec<Dimension>> {
    let Some(tensor) = input.r#type.as_ref().and_then(|own| own.tensor_type.as_ref()) else {
        bail!(Unsupported, "it is no tensor, and a graph's inputs are tensors")
    };
    let Some(shape) = &tensor.shape else {
        bail!(Unsupported, "its number of axes is not stated: export the model with the shapes of its inputs")
    };
    let sizes =
        shape.dim.iter().enumerate().map(|(axis, dim)| match (dim.dim_value.map(usize::try_from), &dim.dim_param) {
            (Some(Ok(size)), _) => Dimension::Fixed(size),
            (_, Some(name)) if !["", "?"].contains(&&**name) => Dimension::Named(name.clone()),
            _ => Dimension::Named(format!("{}[{axis}]", name_of(input))),
        });
    Ok(sizes.collect())
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs = Vec::from_iter(self.fed().map(name_of));
        let mut own = f.debug_struct("Model");
        own.field("inputs", &inputs)
            .field("dimensions", &self.dimensions())
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}
