//! The tensors of a case, and their comparison.

use std::fs::File;
use std::path::Path;

use rten_onnx::onnx::{DataType, TensorProto};
use rten_onnx::protobuf::{DecodeMessage, ValueReader};
use slotgrad::{bf16, f16};

/// Either kind of value holds those of a file exactly.
pub enum Values {
    Floats(Vec<f64>),
    Integers(Vec<i64>),
}

pub struct Tensor {
    pub kind: DataType,
    pub sizes: Vec<usize>,
    pub values: Values,
}

/// How far a float may lie from the expected one: a share of that, a distance, and a share of the largest of its tensor.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
    pub of_largest: f64,
}

impl Tensor {
    /// `None` if the file holds anything but plain numbers.
    pub fn read(path: &Path) -> Option<Self> {
        fn each<const N: usize, T>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<T> {
            bytes.as_chunks().0.iter().map(|&own| read(own)).collect()
        }
        let mut proto = TensorProto::decode(ValueReader::from_file(File::open(path).ok()?)).ok()?;
        let kind = proto.data_type?;
        let narrow = |bytes: usize| {
            Vec::from_iter(proto.int32_data.iter().flat_map(|own| own.to_le_bytes().into_iter().take(bytes)))
        };
        let listed = match kind {
            DataType::FLOAT => bytemuck::cast_slice(&proto.float_data).to_vec(),
            DataType::DOUBLE => bytemuck::cast_slice(&proto.double_data).to_vec(),
            DataType::INT64 => bytemuck::cast_slice(&proto.int64_data).to_vec(),
            DataType::INT32 => narrow(4),
            DataType::INT8 | DataType::UINT8 | DataType::BOOL => narrow(1),
            _ => narrow(2),
        };
        let bytes = &proto.raw_data.take().map_or(listed, |own| own.into_inner());
        let values = match kind {
            DataType::FLOAT => Values::Floats(each(bytes, |own| f32::from_le_bytes(own).into())),
            DataType::DOUBLE => Values::Floats(each(bytes, f64::from_le_bytes)),
            DataType::FLOAT16 => Values::Floats(each(bytes, |own| f16::from_le_bytes(own).into())),
            DataType::BFLOAT16 => Values::Floats(each(bytes, |own| bf16::from_le_bytes(own).into())),
            DataType::INT64 => Values::Integers(each(bytes, i64::from_le_bytes)),
            DataType::INT32 => Values::Integers(each(bytes, |own| i32::from_le_bytes(own).into())),
            DataType::UINT32 => Values::Integers(each(bytes, |own| u32::from_le_bytes(own).into())),
            DataType::INT16 => Values::Integers(each(bytes, |own| i16::from_le_bytes(own).into())),
            DataType::UINT16 => Values::Integers(each(bytes, |own| u16::from_le_bytes(own).into())),
            DataType::INT8 => Values::Integers(each(bytes, |own| i8::from_le_bytes(own).into())),
            DataType::UINT8 | DataType::BOOL => Values::Integers(each(bytes, |[own]| own.into())),
            _ => return None,
        };
        Some(Self { kind, sizes: proto.dims.iter().map(|&size| size as usize).collect(), values })
    }

    pub fn floats<T>(&self, narrow: impl Fn(f64) -> T) -> Vec<T> {
        if let Values::Floats(all) = &self.values { all.iter().map(|&own| narrow(own)).collect() } else { Vec::new() }
    }

    pub fn integers<T>(&self, narrow: impl Fn(i64) -> T) -> Vec<T> {
        if let Values::Integers(all) = &self.values { all.iter().map(|&own| narrow(own)).collect() } else { Vec::new() }
    }

    /// Says how a result differs from this tensor, if it does.
    pub fn compare(&self, sizes: &[usize], found: Values, tolerance: Tolerance) -> Result<(), String> {
        if sizes != self.sizes {
            return Err(format!("it has the sizes {sizes:?}, not {:?}", self.sizes));
        }
        let wrong = match (&found, &self.values) {
            (Values::Integers(found), Values::Integers(wanted)) if found.len() == wanted.len() => (0..wanted.len())
                .find(|&at| found[at] != wanted[at])
                .map(|at| format!("element {at} is {}, not {}", found[at], wanted[at])),
            (Values::Floats(found), Values::Floats(wanted)) if found.len() == wanted.len() => {
                // As ONNX's own runner does, this allows for the few digits of a bf16.
                let relative = if self.kind == DataType::BFLOAT16 {
                    tolerance.relative.max(1.0 / 64.0)
                } else {
                    tolerance.relative
                };
                let largest = wanted.iter().filter(|own| own.is_finite()).fold(0.0, |most, own| own.abs().max(most));
                let allowed =
                    |wanted: f64| tolerance.absolute + relative * wanted.abs() + tolerance.of_largest * largest;
                let is_right = |a: f64, b: f64| {
                    a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= allowed(b))
                };
                (0..wanted.len())
                    .find(|&at| !is_right(found[at], wanted[at]))
                    .map(|at| format!("element {at} is {:e}, not {:e}", found[at], wanted[at]))
            }
            _ => Some(format!("it does not have the values of a {}", self.kind)),
        };
        wrong.map_or(Ok(()), Err)
    }
}
