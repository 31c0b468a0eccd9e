//! Reading the message that a model's file holds.
//!
//! The parser allocates whatever a length asks for, and follows nested messages to any depth. So the framing is checked first.

use std::path::Path;

use rten_onnx::onnx::ModelProto;
use rten_onnx::protobuf::varint::read_varint;

use crate::data::file::Bytes;
use crate::error::{bail, ensure};
use crate::{Error, ErrorKind, Result};

/// Protocol Buffers allow no larger message. A larger model keeps its weights as external data.
pub(super) const MOST_BYTES: u64 = i32::MAX as u64;

/// An empty message takes two bytes in a file, and hundreds in memory.
const MOST_MESSAGES: usize = 1 << 22;

/// A graph inside another adds three levels.
const DEEPEST: usize = 48;

#[derive(Clone, Copy)]
enum Message {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    Value,
    Type,
    TensorType,
    Sequence,
    Shape,
    /// One that holds no other.
    Flat,
}

impl Message {
    /// The message in the field with this number, if the parser reads one there.
    fn field(self, number: u64) -> Option<Self> {
        use Message::*;
        Some(match (self, number) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Graph, 1) => Node,
            (Graph | Attribute, 5) => Tensor,
            (Graph, 11..=13) => Value,
            (Node, 5) => Attribute,
            (Value, 2) | (Sequence, 1) => Type,
            (Type, 1) => TensorType,
            (Type, 4) => Sequence,
            (TensorType, 2) => Shape,
            (Model, 8 | 14) | (Tensor, 13) | (Shape, 1) => Flat,
            _ => return None,
        })
    }

    fn check(self, mut bytes: &[u8], depth: usize, count: &mut usize) -> Result<()> {
        *count += 1;
        ensure!(*count <= MOST_MESSAGES, Format, "it has more than {MOST_MESSAGES} parts, which is the limit");
        ensure!(
            depth <= DEEPEST,
            Format,
            "its parts lie more than {DEEPEST} deep inside each other, which is the limit"
        );
        while !bytes.is_empty() {
            let tag = read_varint(&mut bytes).map_err(|_| damaged("a field is cut off"))?;
            let length = match tag & 7 {
                0 => read_varint(&mut bytes).map(|_| 0),
                1 => Ok(8),
                2 => read_varint(&mut bytes),
                5 => Ok(4),
                _ => return Err(damaged("a field is of no known kind")),
            };
            let parts = length.ok().and_then(|length| bytes.split_at_checked(length.try_into().ok()?));
            let Some((field, rest)) = parts else { return Err(damaged("a field reaches past the end")) };
            if let Some(inner) = self.field(tag >> 3).filter(|_| tag & 7 == 2) {
                inner.check(field, depth + 1, count)?;
            }
            bytes = rest;
        }
        Ok(())
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Format,
        format!("this is no ONNX model, or it is damaged ({cause}): download or export it again"),
    )
}

/// The model in a file. An error does not name the file.
pub(super) fn read(path: &Path) -> Result<ModelProto> {
    let file = Bytes::open(path)?;
    let fix = "export it with its weights as external data";
    ensure!(
        file.len() <= MOST_BYTES,
        Format,
        "it has {} bytes, but an ONNX file has less than 2 GiB: {fix}",
        file.len()
    );
    let bytes = file.into_vec()?;
    if bytes.starts_with(b"version https://git-lfs") {
        bail!(Format, "this is only Git LFS's pointer to the model: fetch the model with `git lfs pull`");
    }
    Message::Model.check(&bytes, 0, &mut 0)?;
    let model = ModelProto::parse_buf(&bytes).map_err(damaged)?;
    // A file that is cut off between two fields lacks the last ones.
    if model.graph.is_none() || model.opset_import.is_empty() {
        return Err(damaged("it has no graph, or no version of its operators"));
    }
    Ok(model)
}
