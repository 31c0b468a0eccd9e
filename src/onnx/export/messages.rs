//! The messages of a model's file, and the writing of it.
//!
//! ONNX's checker wants a name for each graph, which the parser's own message has no field for. The types here add that.

use std::io::Write;
use std::path::Path;

use rten_onnx::onnx::{
    AttributeProto, AttributeType, DataLocation, GraphProto, ModelProto, NodeProto, OperatorSetIdProto,
    StringStringEntryProto,
};
use rten_onnx::protobuf::{EncodeMessage, MessageWriter, ProtobufError, ValueWriter, WriteValue};

use crate::checkpoint::atomic::{self, unwritable};
use crate::onnx::file::MOST_BYTES;
use crate::{Error, ErrorKind, Result};

/// The first version with layer norms, bit operations and all scatter reductions, which every current runtime reads.
const OPSET: i64 = 18;
const IR_VERSION: i64 = 8;

/// A smaller tensor may be a shape, which runtimes look for in the model itself.
const LEAST_EXTERNAL: usize = 1024;

/// Tensors in external data start at a multiple of this, so that a runtime can map them.
const ALIGNMENT: usize = 4096;

pub(super) struct Node {
    pub proto: NodeProto,
    /// That of a `Scan`.
    pub body: Option<Graph>,
}

#[derive(Default)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    /// All but the nodes.
    pub rest: GraphProto,
}

pub(super) struct Model {
    pub graph: Graph,
    pub notes: Vec<(String, String)>,
}

struct Body<'a>(&'a Graph);

type Written = std::result::Result<(), ProtobufError>;

impl EncodeMessage for Body<'_> {
    fn encode_fields<W: WriteValue>(&self, fields: &mut MessageWriter<W>) -> Written {
        AttributeProto { name: Some("body".into()), r#type: Some(AttributeType::GRAPH), ..Default::default() }
            .encode_fields(fields)?;
        fields.write_message(6, self.0)
    }
}

impl EncodeMessage for Node {
    fn encode_fields<W: WriteValue>(&self, fields: &mut MessageWriter<W>) -> Written {
        self.proto.encode_fields(fields)?;
        self.body.iter().try_for_each(|body| fields.write_message(5, &Body(body)))
    }
}

impl EncodeMessage for Graph {
    fn encode_fields<W: WriteValue>(&self, fields: &mut MessageWriter<W>) -> Written {
        fields.write_repeated_message(1, &self.nodes)?;
        fields.write_string(2, "main")?;
        self.rest.encode_fields(fields)
    }
}

impl EncodeMessage for Model {
    fn encode_fields<W: WriteValue>(&self, fields: &mut MessageWriter<W>) -> Written {
        let header = ModelProto {
            ir_version: Some(IR_VERSION),
            graph: None,
            opset_import: vec![OperatorSetIdProto { domain: Some(String::new()), version: Some(OPSET) }],
            metadata_props: self.notes.iter().map(|(key, value)| entry(key, value)).collect(),
            producer_name: Some(env!("CARGO_PKG_NAME").into()),
            producer_version: Some(env!("CARGO_PKG_VERSION").into()),
        };
        header.encode_fields(fields)?;
        fields.write_message(7, &self.graph)
    }
}

fn entry(key: &str, value: impl ToString) -> StringStringEntryProto {
    StringStringEntryProto { key: Some(key.to_owned()), value: Some(value.to_string()) }
}

fn failed(cause: ProtobufError) -> Error {
    Error::new(ErrorKind::Io, format!("the file cannot be written: {cause}"))
}

impl Model {
    pub fn save(mut self, path: &Path, has_external_data: bool) -> Result<()> {
        if has_external_data || self.encoded_len().map_err(failed)? > MOST_BYTES {
            self.move_out(path)?;
        }
        atomic::write(path, |file| self.encode(ValueWriter::new(file)).map_err(failed))
    }

    /// Writes the large tensors to a file beside `path`. With their checksum in its name, it replaces none that a model still needs.
    fn move_out(&mut self, path: &Path) -> Result<()> {
        let is_large = |tensor: &&mut rten_onnx::onnx::TensorProto| {
            tensor.raw_data.as_ref().is_some_and(|own| own.borrow().len() >= LEAST_EXTERNAL)
        };
        let large = self.graph.rest.initializer.iter_mut().filter(is_large);
        let large =
            Vec::from_iter(large.map(|tensor| (tensor.raw_data.take().unwrap_or_default().into_inner(), tensor)));
        let mut checksum = crc32fast::Hasher::new();
        large.iter().for_each(|(bytes, _)| checksum.update(bytes));
        let name =
            format!("{}.{:08x}.data", path.file_name().unwrap_or_default().to_string_lossy(), checksum.finalize());
        atomic::write(&path.with_file_name(&name), |file: &mut dyn Write| {
            let mut offset = 0;
            for (bytes, tensor) in large {
                let room = bytes.len().next_multiple_of(ALIGNMENT);
                file.write_all(&bytes)
                    .and_then(|()| file.write_all(&[0; ALIGNMENT][..room - bytes.len()]))
                    .map_err(unwritable)?;
                tensor.data_location = Some(DataLocation::EXTERNAL);
                tensor.external_data =
                    vec![entry("location", &name), entry("offset", offset), entry("length", bytes.len())];
                offset += room;
            }
            Ok(())
        })
    }
}
