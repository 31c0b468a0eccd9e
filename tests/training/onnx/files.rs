//! Small ONNX files, written node by node.

use std::path::PathBuf;

use rten_onnx::onnx::*;
use rten_onnx::protobuf::{EncodeMessage, ValueWriter};

use crate::common::Scratch;

pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/onnx/fixtures").join(name).join("model.onnx")
}

/// A size that is no number is the name of a dimension.
pub fn input(name: &str, kind: DataType, sizes: &[&str]) -> ValueInfoProto {
    let dim = |size: &&str| Dimension {
        dim_value: size.parse().ok(),
        dim_param: size.parse::<i64>().is_err().then(|| size.to_string()),
    };
    let tensor = TypeProtoTensor {
        elem_type: Some(kind),
        shape: Some(TensorShapeProto { dim: sizes.iter().map(dim).collect() }),
    };
    ValueInfoProto { name: Some(name.into()), r#type: Some(TypeProto { tensor_type: Some(tensor), sequence: None }) }
}

pub fn tensor<T: bytemuck::Pod>(name: &str, kind: DataType, dims: &[i64], values: &[T]) -> TensorProto {
    let raw_data = Some(bytemuck::cast_slice(values).to_vec().into());
    TensorProto { name: Some(name.into()), data_type: Some(kind), dims: dims.into(), raw_data, ..Default::default() }
}

/// Each line is `output,output = domain.Operator input input`. The last output is the model's.
pub fn model(inputs: Vec<ValueInfoProto>, initializer: Vec<TensorProto>, lines: &[&str]) -> Vec<u8> {
    let node = Vec::from_iter(lines.iter().map(|line| {
        let words = Vec::from_iter(line.split(' ').map(String::from));
        let (domain, operator) = words[2].rsplit_once('.').unwrap_or(("", &words[2]));
        let (domain, op_type) = (Some(domain.into()), Some(operator.into()));
        NodeProto {
            domain,
            op_type,
            input: words[3..].into(),
            output: words[0].split(',').map(String::from).collect(),
            ..Default::default()
        }
    }));
    let output =
        Vec::from_iter(node.last().map(|own| ValueInfoProto { name: Some(own.output[0].clone()), r#type: None }));
    encoded(GraphProto { node, initializer, input: inputs, output, ..Default::default() })
}

pub fn encoded(graph: GraphProto) -> Vec<u8> {
    let opset_import = vec![OperatorSetIdProto { domain: None, version: Some(18) }];
    let mut bytes = Vec::new();
    ModelProto { graph: Some(graph), opset_import, ..Default::default() }.encode(ValueWriter::new(&mut bytes)).unwrap();
    bytes
}

/// `y = x + w` for two floats, with `w` in external data.
pub fn with_external_data(scratch: &Scratch, entries: &[(&str, &str)]) -> PathBuf {
    let entry =
        |&(key, value): &(&str, &str)| StringStringEntryProto { key: Some(key.into()), value: Some(value.into()) };
    let weight = TensorProto {
        raw_data: None,
        data_location: Some(DataLocation::EXTERNAL),
        external_data: entries.iter().map(entry).collect(),
        ..tensor::<f32>("w", DataType::FLOAT, &[2], &[])
    };
    scratch.write("model/model.onnx", model(vec![input("x", DataType::FLOAT, &["2"])], vec![weight], &["y = Add x w"]))
}
