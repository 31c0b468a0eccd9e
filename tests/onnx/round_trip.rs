//! Exports a session, imports the file, and compares the two. Other test programs include this file.

use std::path::{Path, PathBuf};
use std::{env, fs};

use rten_onnx::onnx::{DataType, TensorProto};
use rten_onnx::protobuf::{EncodeMessage, ValueWriter};
use slotgrad::onnx::{Dimension, Model};
use slotgrad::prelude::*;
use slotgrad::{Element, ElementType};

/// An input or an output, as ONNX's tests store it.
fn write(path: PathBuf, kind: DataType, sizes: &[usize], bytes: &[u8]) {
    let dims = sizes.iter().map(|&size| size as i64).collect();
    let tensor =
        TensorProto { dims, data_type: Some(kind), raw_data: Some(bytes.to_vec().into()), ..Default::default() };
    let mut encoded = Vec::new();
    tensor.encode(ValueWriter::new(&mut encoded)).unwrap();
    fs::write(path, encoded).unwrap();
}

struct Data {
    floats: Vec<f32>,
    /// 0 and 1, which any table has rows for.
    indices: Vec<i64>,
    flags: Vec<bool>,
}

impl Data {
    fn new(count: usize) -> Self {
        let floats = Vec::from_iter((0..count).map(|at| (1.0 + at as f32 * 2.4).sin()));
        let indices = floats.iter().map(|&own| i64::from(own < 0.0)).collect();
        Self { floats, indices, flags: (0..count).map(|at| at % 5 != 3).collect() }
    }

    fn feed(&self, graph: &Graph, inputs: &[(String, Vec<usize>)], folder: &Path) -> Result<Feed<'_>> {
        let mut feed = Feed::new();
        for (position, (name, sizes)) in inputs.iter().enumerate() {
            let (count, path) = (sizes.iter().product(), folder.join(format!("input_{position}.pb")));
            feed = match graph.inputs().find(|(own, _)| own == name).map(|(_, own)| own.element()) {
                Some(ElementType::I64) => {
                    write(path, DataType::INT64, sizes, bytemuck::cast_slice(&self.indices[..count]));
                    with(feed, graph.input(name)?, sizes, &self.indices[..count])
                }
                Some(ElementType::Bool) => {
                    write(path, DataType::BOOL, sizes, bytemuck::cast_slice(&self.flags[..count]));
                    with(feed, graph.input(name)?, sizes, &self.flags[..count])
                }
                _ => {
                    write(path, DataType::FLOAT, sizes, bytemuck::cast_slice(&self.floats[..count]));
                    with(feed, graph.input(name)?, sizes, &self.floats[..count])
                }
            };
        }
        Ok(feed)
    }
}

fn with<'f, E: Element>(feed: Feed<'f>, input: Input<E>, sizes: &[usize], values: &'f [E]) -> Feed<'f> {
    feed.with(input, values).sizes(input, sizes)
}

/// Asserts that the export of a graph, whose outputs hold `f32`, gives what the graph does: with each variable axis at its
/// limit, and one below. Says at how many of those two the graph itself runs.
///
/// The files stay in the folder `name` of `ONNX_EXPORTS`, if that is set, for another runtime to check.
pub fn assert_round_trip(name: &str, graph: &Graph) -> Result<usize> {
    let kept = env::var_os("ONNX_EXPORTS").map(PathBuf::from);
    let scratch = || Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("exports-{}", std::process::id()));
    let folder = kept.clone().unwrap_or_else(scratch).join(name);
    let session = || Session::inference(graph.clone()).seed(0).build();
    session()?.onnx().save(folder.join("model.onnx"))?;
    let model = Model::open(folder.join("model.onnx"))?;
    let (imported, mut compared) = (model.import()?, 0);
    let data = Data::new(graph.inputs().map(|(_, own)| own.count()).max().unwrap_or(0));
    for less in 0..=usize::from(!model.dimensions().is_empty()) {
        let inputs = Vec::from_iter(model.inputs().map(|(name, dimensions)| {
            let largest = graph.inputs().find(|(own, _)| *own == name).expect("the graph has the input").1.sizes();
            let size = |(own, size)| if matches!(own, &Dimension::Named(_)) { size - less } else { size };
            (name.to_owned(), dimensions.iter().zip(largest).map(size).collect())
        }));
        let set = folder.join(format!("test_data_set_{less}"));
        fs::create_dir_all(&set)?;
        let outputs = |mut session: Session<Inference>| {
            let (own, mut all) = (session.graph().clone(), Vec::new());
            for (name, _) in graph.outputs() {
                let values = session.predict(&data.feed(&own, &inputs, &set)?, own.output::<f32>(name)?)?;
                all.push((values.sizes().to_vec(), values.to_vec()));
            }
            Result::<_>::Ok(all)
        };
        let Ok(wanted) = outputs(session()?) else {
            fs::remove_dir_all(&set)?;
            break;
        };
        let found = outputs(Session::inference(imported.graph.clone()).load(&imported.weights).build()?)?;
        for (position, ((sizes, wanted), found)) in wanted.iter().zip(found).enumerate() {
            write(set.join(format!("output_{position}.pb")), DataType::FLOAT, sizes, bytemuck::cast_slice(wanted));
            let largest = wanted.iter().filter(|own| own.is_finite()).fold(0.0, |most, own| own.abs().max(most));
            let is_close =
                |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= 1e-5 * largest || (a.is_nan() && b.is_nan());
            assert!(found.0 == *sizes && found.1.iter().zip(wanted).all(is_close), "{name}: {found:?}, not {wanted:?}");
        }
        compared += 1;
    }
    if kept.is_none() {
        fs::remove_dir_all(folder)?;
    }
    Ok(compared)
}
