//! One folder: `model.onnx`, and sets of inputs and outputs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;

use rten_onnx::onnx::{ModelProto, ValueInfoProto};
use slotgrad::onnx::{Imported, Model};
use slotgrad::prelude::*;
use slotgrad::{Element, ElementType, Error, ErrorKind, bf16, f16};

use crate::tensors::{Tensor, Tolerance, Values};

pub enum Outcome {
    Passed {
        has_constants: bool,
    },
    /// The import has said so, and has given no value.
    Unsupported(String),
    Failed(String),
}

/// The inputs and the outputs of one run, by name.
struct DataSet {
    inputs: BTreeMap<String, Tensor>,
    outputs: BTreeMap<String, Tensor>,
}

fn name(value: &ValueInfoProto) -> String {
    value.name.clone().unwrap_or_default()
}

/// With `export`, it also writes the imported model to that folder.
pub fn run(folder: &Path, export: Option<&Path>) -> Outcome {
    let path = folder.join("model.onnx");
    match check(&path, export) {
        Ok(has_constants) => Outcome::Passed { has_constants },
        Err(error) => {
            let reason = error.to_string().replace(&format!("{}: ", path.display()), "");
            if error.kind() == ErrorKind::Unsupported { Outcome::Unsupported(reason) } else { Outcome::Failed(reason) }
        }
    }
}

fn wrong(message: String) -> Error {
    Error::new(ErrorKind::Kernel, message)
}

/// Says whether an input had to be given as a constant.
fn check(path: &Path, export: Option<&Path>) -> Result<bool> {
    drop(Model::open(path)?);
    let graph =
        ModelProto::parse_file(File::open(path)?).map_err(|cause| wrong(cause.to_string()))?.graph.unwrap_or_default();
    let inputs =
        Vec::from_iter(graph.input.iter().filter(|input| graph.initializer.iter().all(|own| own.name != input.name)));
    let folders =
        (0..).map(|index| path.with_file_name(format!("test_data_set_{index}"))).take_while(|own| own.exists());
    let sets = Vec::from_iter(folders.map(|folder| {
        let read = |kind: &str, values: &[&ValueInfoProto]| {
            let tensors = values
                .iter()
                .enumerate()
                .filter(|(_, value)| value.r#type.as_ref().is_some_and(|own| own.tensor_type.is_some()));
            tensors
                .filter_map(|(at, value)| Some((name(value), Tensor::read(&folder.join(format!("{kind}_{at}.pb")))?)))
                .collect()
        };
        DataSet { inputs: read("input", &inputs), outputs: read("output", &Vec::from_iter(&graph.output)) }
    }));
    if sets.is_empty() {
        return Err(wrong("it has no test_data_set_0".into()));
    }
    let tolerance = tolerance(path, graph.initializer.iter().any(|own| own.dims.len() > 1))?;

    // One import serves all sets, unless it needs the values of an input.
    let mut constants = BTreeSet::new();
    let imported = loop {
        match import(path, &inputs, &sets[..if constants.is_empty() { sets.len() } else { 1 }], &constants) {
            Err(error) => {
                let (text, before) = (error.to_string(), constants.len());
                let blamed = text.split_once("depends on the data of").map_or("", |(_, names)| names);
                constants.extend(sets[0].inputs.keys().filter(|name| blamed.contains(&format!("`{name}`"))).cloned());
                if constants.len() == before {
                    return Err(error);
                }
            }
            Ok(imported) => break imported,
        }
    };
    for (index, set) in sets.iter().enumerate() {
        let own = if index == 0 || constants.is_empty() {
            imported.clone()
        } else {
            import(path, &inputs, &sets[index..=index], &constants)?
        };
        compare(&own, set, tolerance).map_err(|error| wrong(format!("set {index}: {error}")))?;
    }
    if let Some(folder) = export {
        imported.export().save(folder.join("model.onnx")).map_err(|error| wrong(format!("its export: {error}")))?;
    }
    Ok(!constants.is_empty())
}

/// The tolerance in a case's `data.json`. Without one, a model with weights is measured by its largest output, and any other
/// case has ONNX's usual tolerance.
fn tolerance(path: &Path, has_weights: bool) -> Result<Tolerance> {
    let stated = match fs::read_to_string(path.with_file_name("data.json")) {
        Err(_) if has_weights => return Ok(Tolerance { relative: 0.0, absolute: 0.0, of_largest: 1e-4 }),
        text => text.unwrap_or("{}".into()),
    };
    let stated: serde_json::Value =
        serde_json::from_str(&stated).map_err(|cause| wrong(format!("data.json: {cause}")))?;
    let [relative, absolute] =
        [("rtol", 1e-3), ("atol", 1e-7)].map(|(key, usual)| stated[key].as_f64().unwrap_or(usual));
    Ok(Tolerance { relative, absolute, of_largest: 0.0 })
}

/// A dimension that differs between the `sets` becomes variable.
fn import(path: &Path, inputs: &[&ValueInfoProto], sets: &[DataSet], constants: &BTreeSet<String>) -> Result<Imported> {
    let (mut model, mut sizes) = (Model::open(path)?, BTreeMap::<String, BTreeSet<usize>>::new());
    let dimensions = model.dimensions();
    for input in inputs {
        let shape = input.r#type.as_ref().and_then(|own| own.tensor_type.as_ref()?.shape.as_ref());
        for (axis, dim) in shape.into_iter().flat_map(|own| own.dim.iter().enumerate()) {
            let stated = dim
                .dim_param
                .clone()
                .filter(|own| dimensions.contains(own))
                .unwrap_or(format!("{}[{axis}]", name(input)));
            sizes
                .entry(stated)
                .or_default()
                .extend(sets.iter().filter_map(|set| set.inputs.get(&name(input))?.sizes.get(axis)));
        }
    }
    for dimension in dimensions {
        let largest = sizes[&dimension].last().copied().unwrap_or(1);
        model = if sizes[&dimension].len() > 1 {
            model.limit(&dimension, largest)
        } else {
            model.size(&dimension, largest)
        };
    }
    for (name, tensor) in sets[0].inputs.iter().filter(|(name, _)| constants.contains(*name)) {
        model = match &tensor.values {
            Values::Floats(_) => model.constant(name, &tensor.sizes, &tensor.floats(|own| own as f32)),
            Values::Integers(_) if tensor.kind.name() == Some("BOOL") => {
                model.constant(name, &tensor.sizes, &tensor.integers(|own| own != 0))
            }
            Values::Integers(values) => model.constant(name, &tensor.sizes, values),
        };
    }
    model.import()
}

/// Adds an input to a feed, for as long as the test runs.
fn with<E: Element>(
    feed: Feed<'static>,
    graph: &Graph,
    name: &str,
    sizes: &[usize],
    values: Vec<E>,
) -> Result<Feed<'static>> {
    let input = graph.input::<E>(name)?;
    Ok(feed.with(input, values.leak()).sizes(input, sizes))
}

fn compare(Imported { graph, weights, .. }: &Imported, set: &DataSet, tolerance: Tolerance) -> Result<()> {
    let mut feed = Feed::new();
    for (name, input) in graph.inputs() {
        let tensor = set.inputs.get(name).ok_or_else(|| wrong(format!("there is no data for the input `{name}`")))?;
        feed = match (input.element(), &tensor.sizes) {
            (ElementType::F32, sizes) => with(feed, graph, name, sizes, tensor.floats(|own| own as f32)),
            (ElementType::F16, sizes) => with(feed, graph, name, sizes, tensor.floats(f16::from_f64)),
            (ElementType::Bf16, sizes) => with(feed, graph, name, sizes, tensor.floats(bf16::from_f64)),
            (ElementType::I64, sizes) => with(feed, graph, name, sizes, tensor.integers(|own| own)),
            (ElementType::I32, sizes) => with(feed, graph, name, sizes, tensor.integers(|own| own as i32)),
            (ElementType::U8, sizes) => with(feed, graph, name, sizes, tensor.integers(|own| own as u8)),
            (_, sizes) => with(feed, graph, name, sizes, tensor.integers(|own| own != 0)),
        }?;
    }
    let mut session = Session::inference(graph.clone()).load(weights).build()?;
    for (name, output) in graph.outputs() {
        let mut read = Reading { session: &mut session, feed: &feed, name };
        let (sizes, values) = match output.element() {
            ElementType::F32 => read.floats::<f32>(),
            ElementType::F16 => read.floats::<f16>(),
            ElementType::Bf16 => read.floats::<bf16>(),
            ElementType::I64 => read.integers::<i64>(),
            ElementType::I32 => read.integers::<i32>(),
            ElementType::U8 => read.integers::<u8>(),
            _ => read.integers::<bool>(),
        }?;
        let wanted = set.outputs.get(name).ok_or_else(|| wrong(format!("there is no data for the output `{name}`")))?;
        wanted.compare(&sizes, values, tolerance).map_err(|fault| wrong(format!("the output `{name}`: {fault}")))?;
    }
    Ok(())
}

struct Reading<'a> {
    session: &'a mut Session<Inference>,
    feed: &'a Feed<'static>,
    name: &'a str,
}

impl Reading<'_> {
    fn widened<E: Element + Into<T>, T>(&mut self) -> Result<(Vec<usize>, Vec<T>)> {
        let output = self.session.graph().output::<E>(self.name)?;
        self.session
            .predict(self.feed, output)
            .map(|own| (own.sizes().to_vec(), own.iter().map(|&value| value.into()).collect()))
    }

    fn floats<E: Element + Into<f64>>(&mut self) -> Result<(Vec<usize>, Values)> {
        self.widened::<E, f64>().map(|(sizes, values)| (sizes, Values::Floats(values)))
    }

    fn integers<E: Element + Into<i64>>(&mut self) -> Result<(Vec<usize>, Values)> {
        self.widened::<E, i64>().map(|(sizes, values)| (sizes, Values::Integers(values)))
    }
}
