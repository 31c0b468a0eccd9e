//! One run of a model, on arrays from files or on made-up ones.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use slotgrad::data::StoredArray;
use slotgrad::onnx::{Dimension, Model};
use slotgrad::prelude::*;
use slotgrad::{Element, ElementType, Error, ErrorKind, bf16, f16};

use crate::named;

/// How many values of an output are shown.
const SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    model: PathBuf,
    /// Reads an input from a NumPy file. Any other input is filled with ones
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named::<PathBuf>)]
    input: Vec<(String, PathBuf)>,
    /// The size of a dimension that no file decides [default: 1]
    #[arg(long, value_name = "DIMENSION=N", value_parser = named::<usize>)]
    size: Vec<(String, usize)>,
}

pub fn main(options: &Options) -> Result<()> {
    let (model, mut arrays) = (Model::open(&options.model)?, BTreeMap::new());
    let mut sizes = BTreeMap::from_iter(model.dimensions().into_iter().map(|name| (name, 1)));
    sizes.extend(options.size.iter().cloned());
    for (name, path) in &options.input {
        let Some((_, dimensions)) = model.inputs().find(|(own, _)| own == name) else {
            let known = Vec::from_iter(model.inputs().map(|(own, _)| own)).join("`, `");
            return Err(Error::new(ErrorKind::Name, format!("there is no input `{name}`: the inputs are `{known}`")));
        };
        let array = StoredArray::read(path)?;
        if array.sizes().len() != dimensions.len() {
            let (has, wanted) = (array.sizes(), dimensions.len());
            let message = format!("{}: it has the sizes {has:?}, but `{name}` needs {wanted} axes", path.display());
            return Err(Error::new(ErrorKind::Size, message));
        }
        for (dimension, &size) in dimensions.into_iter().zip(array.sizes()) {
            if let Dimension::Named(dimension) = dimension {
                sizes.insert(dimension, size);
            }
        }
        arrays.insert(name.as_str(), array);
    }
    let imported = sizes.iter().fold(model, |model, (name, size)| model.size(name, *size)).import()?;
    let graph = imported.graph;

    let mut feed = Feed::new();
    for (name, tensor) in graph.inputs() {
        let ones = || StoredArray::from(vec![1f32; tensor.count()]).reshape(&tensor.sizes());
        let array = arrays.remove(name).map_or_else(ones, Ok)?;
        let fill = Fill { feed, graph: &graph, name, sizes: array.sizes() };
        feed = match tensor.element() {
            ElementType::I64 => fill.with(array.to_vec::<i64>()?),
            ElementType::I32 => fill.with(array.to_vec::<i32>()?),
            ElementType::U8 => fill.with(array.to_vec::<u8>()?),
            ElementType::Bool => fill.with(array.to_vec::<bool>()?),
            ElementType::F16 => fill.with(array.to_vec()?.into_iter().map(f16::from_f32).collect()),
            ElementType::Bf16 => fill.with(array.to_vec()?.into_iter().map(bf16::from_f32).collect()),
            _ => fill.with(array.to_vec::<f32>()?),
        }?;
        println!("input `{name}`: {tensor}");
    }

    let (mut session, start) = (Session::inference(graph.clone()).load(&imported.weights).build()?, Instant::now());
    for (name, tensor) in graph.outputs() {
        let first = match tensor.element() {
            ElementType::I64 => first::<i64>,
            ElementType::I32 => first::<i32>,
            ElementType::U8 => first::<u8>,
            ElementType::Bool => first::<bool>,
            ElementType::F16 => first::<f16>,
            ElementType::Bf16 => first::<bf16>,
            _ => first::<f32>,
        };
        println!("output `{name}`: {tensor}, which starts with {}", first(&mut session, &feed, name)?);
    }
    eprintln!("that took {:.1?}, with the planning", start.elapsed());
    Ok(())
}

/// A feed, and an input that it lacks.
struct Fill<'a> {
    feed: Feed<'static>,
    graph: &'a Graph,
    name: &'a str,
    sizes: &'a [usize],
}

impl Fill<'_> {
    /// A feed borrows its values, and these are needed until the program ends.
    fn with<E: Element>(self, values: Vec<E>) -> Result<Feed<'static>> {
        let input = self.graph.input::<E>(self.name)?;
        Ok(self.feed.with(input, values.leak()).sizes(input, self.sizes))
    }
}

fn first<E: Element>(session: &mut Session<Inference>, feed: &Feed<'_>, name: &str) -> Result<String> {
    let output = session.graph().output::<E>(name)?;
    let values = session.predict(feed, output)?;
    Ok(format!("{:?}", &values[..values.len().min(SHOWN)]))
}
