//! ONNX's element types, and the tensors that a model's file holds or points to.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rten_onnx::onnx::{DataLocation, DataType, TensorProto};
use safetensors::Dtype;

use crate::checkpoint::listed::Listed;
use crate::data::file::{Bytes, about, unreadable};
use crate::error::{bail, ensure};
use crate::task::tensor_type::{MAX_ELEMENTS, MAX_RANK};
use crate::{ElementType, Error, ErrorKind, Result};

/// One of ONNX's element types that can be imported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Kind {
    pub code: DataType,
    /// As a file has it.
    stored: Dtype,
    /// The narrowest of our types that has its values. For a `double`, that is as near as we come.
    pub held: ElementType,
}

impl Kind {
    pub const FLOAT: Self = Self::new(DataType::FLOAT, Dtype::F32, ElementType::F32);
    pub const INT64: Self = Self::new(DataType::INT64, Dtype::I64, ElementType::I64);
    pub const INT32: Self = Self::new(DataType::INT32, Dtype::I32, ElementType::I32);
    pub const UINT8: Self = Self::new(DataType::UINT8, Dtype::U8, ElementType::U8);
    pub const BOOL: Self = Self::new(DataType::BOOL, Dtype::BOOL, ElementType::Bool);
    const ALL: [Self; 12] = [
        Self::FLOAT,
        Self::INT64,
        Self::INT32,
        Self::UINT8,
        Self::BOOL,
        Self::new(DataType::FLOAT16, Dtype::F16, ElementType::F16),
        Self::new(DataType::BFLOAT16, Dtype::BF16, ElementType::Bf16),
        Self::new(DataType::DOUBLE, Dtype::F64, ElementType::F32),
        Self::new(DataType::INT8, Dtype::I8, ElementType::I32),
        Self::new(DataType::INT16, Dtype::I16, ElementType::I32),
        Self::new(DataType::UINT16, Dtype::U16, ElementType::I32),
        Self::new(DataType::UINT32, Dtype::U32, ElementType::I64),
    ];

    const fn new(code: DataType, stored: Dtype, held: ElementType) -> Self {
        Self { code, stored, held }
    }

    pub fn of(code: DataType) -> Result<Self> {
        match Self::ALL.into_iter().find(|kind| kind.code == code) {
            Some(kind) => Ok(kind),
            None => bail!(Unsupported, "slotgrad has no elements of the type {code}"),
        }
    }

    /// That of an input or an output, whose user would not notice the digits that a `double` loses.
    pub fn of_interface(code: DataType) -> Result<Self> {
        ensure!(
            code != DataType::DOUBLE,
            Unsupported,
            "it holds doubles, and slotgrad computes in f32: export the model in floats"
        );
        Self::of(code)
    }

    /// The kind that is the same as one of our types.
    pub fn same_as(element: ElementType) -> Self {
        Self::ALL.into_iter().find(|kind| kind.held == element).unwrap_or(Self::FLOAT)
    }

    /// The type in which operators compute with it: `f32`, `i64` or `bool`.
    pub fn computed(self) -> ElementType {
        match self.held {
            ElementType::Bool => ElementType::Bool,
            element if element.is_float() => ElementType::F32,
            _ => ElementType::I64,
        }
    }

    pub fn bits(self) -> usize {
        self.stored.bitsize()
    }

    pub fn is_signed(self) -> bool {
        ![Dtype::U8, Dtype::U16, Dtype::U32].contains(&self.stored)
    }

    /// The smallest and the largest value of an integer type.
    pub fn range(self) -> [i64; 2] {
        let largest = i64::MAX >> (64 - self.bits() - usize::from(!self.is_signed()));
        [if self.is_signed() { -largest - 1 } else { 0 }, largest]
    }
}

/// A tensor whose values may still be on disk.
#[derive(Clone)]
pub(super) struct Data {
    pub kind: Kind,
    pub listed: Listed,
}

impl Data {
    pub fn in_memory(kind: Kind, sizes: Vec<usize>, bytes: Vec<u8>) -> Self {
        let range = 0..bytes.len() as u64;
        Self { kind, listed: Listed { dtype: kind.stored, sizes, file: Arc::new(Bytes::InMemory(bytes)), range } }
    }

    pub fn sizes(&self) -> &[usize] {
        &self.listed.sizes
    }

    /// The values as the type that they are [held](Kind::held) in.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        fn each<const N: usize, T: bytemuck::Pod>(bytes: &[u8], widen: impl Fn([u8; N]) -> T) -> Vec<u8> {
            bytemuck::cast_slice(&Vec::from_iter(bytes.as_chunks().0.iter().map(|&own| widen(own)))).to_vec()
        }
        let bytes = self.listed.read()?;
        Ok(match self.kind.stored {
            Dtype::F64 => {
                let mut values = bytes.as_chunks().0.iter().map(|&own| f64::from_le_bytes(own));
                let large = values.find(|&value| value.is_finite() && (value as f32).is_infinite());
                ensure!(
                    large.is_none(),
                    Unsupported,
                    "it holds {:e}, which is too large for f32",
                    large.unwrap_or_default()
                );
                each(&bytes, |own| f64::from_le_bytes(own) as f32)
            }
            Dtype::I8 => each(&bytes, |own| i32::from(i8::from_le_bytes(own))),
            Dtype::I16 => each(&bytes, |own| i32::from(i16::from_le_bytes(own))),
            Dtype::U16 => each(&bytes, |own| i32::from(u16::from_le_bytes(own))),
            Dtype::U32 => each(&bytes, |own| i64::from(u32::from_le_bytes(own))),
            Dtype::BOOL => each(&bytes, |[own]| u8::from(own != 0)),
            _ => bytes,
        })
    }
}

/// Reads the tensors of one model, and opens each file of external data once.
pub(super) struct Tensors {
    model: PathBuf,
    files: HashMap<String, Arc<Bytes>>,
}

impl Tensors {
    pub fn of(model: &Path) -> Self {
        Self { model: model.to_owned(), files: HashMap::new() }
    }

    pub fn read(&mut self, mut tensor: TensorProto) -> Result<Data> {
        ensure!(cfg!(target_endian = "little"), Unsupported, "ONNX files are read only on little-endian machines");
        let kind = Kind::of(tensor.data_type.unwrap_or(DataType(0)))?;
        let sizes = Vec::from_iter(tensor.dims.iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)));
        ensure!(sizes.len() <= MAX_RANK, Unsupported, "it has {} axes, and the limit is {MAX_RANK}", sizes.len());
        let room = sizes.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        ensure!(room <= MAX_ELEMENTS, Format, "it cannot have the sizes {:?}: the file is damaged", tensor.dims);
        let needed = (sizes.iter().product::<usize>() * kind.bits() / 8) as u64;
        let data = match tensor.raw_data.take() {
            _ if tensor.data_location == Some(DataLocation::EXTERNAL) => {
                let (file, range) = self.external(&tensor, needed)?;
                Data { kind, listed: Listed { dtype: kind.stored, sizes, file, range } }
            }
            Some(bytes) => Data::in_memory(kind, sizes, bytes.into_inner()),
            None if kind.stored == Dtype::U32 && needed > 0 => {
                bail!(Unsupported, "a list of values of the type UINT32 is not read: save the tensor as raw data")
            }
            None => Data::in_memory(kind, sizes, typed_values(&tensor, kind)),
        };
        let has = data.listed.range.end - data.listed.range.start;
        ensure!(
            has == needed,
            Format,
            "its sizes {:?} need {needed} bytes, but it has {has}: the file is damaged",
            tensor.dims
        );
        Ok(data)
    }

    fn external(&mut self, tensor: &TensorProto, needed: u64) -> Result<(Arc<Bytes>, std::ops::Range<u64>)> {
        let entry = |key| tensor.external_data.iter().find(|own| own.key.as_deref() == Some(key))?.value.as_deref();
        let number = |key, default| entry(key).map_or(Some(default), |text| text.parse::<u64>().ok());
        let location = entry("location").unwrap_or_default();
        about(Path::new(location), || {
            let file = match self.files.get(location) {
                Some(file) => Arc::clone(file),
                None => Arc::new(Bytes::open(&self.locate(location)?)?),
            };
            self.files.insert(location.to_owned(), Arc::clone(&file));
            let range =
                number("offset", 0).and_then(|start| Some(start..start.checked_add(number("length", needed)?)?));
            match range.filter(|range| range.end <= file.len()) {
                Some(range) => Ok((file, range)),
                None => bail!(
                    Format,
                    "the tensor does not lie within this file of external data: download both files again"
                ),
            }
        })
    }

    /// The file at `location`, which must lie in the model's folder. If the model is a link, as in Hugging Face's cache, the
    /// file may also be a link to one that lies right beside the model's target.
    fn locate(&self, location: &str) -> Result<PathBuf> {
        let fix = "external data is read only from the model's own folder";
        let is_below =
            Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_below && !location.is_empty(), Format, "this is no file in the model's folder: {fix}");
        let folder = self.model.parent().filter(|own| !own.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let [file, folder, model] = [&folder.join(location), folder, &self.model].map(Path::canonicalize);
        let absent = |cause| {
            Error::new(
                ErrorKind::Io,
                format!("the model's weights are in this file ({cause}): put it beside the model"),
            )
        };
        let (file, folder, model) = (file.map_err(absent)?, folder.map_err(unreadable)?, model.map_err(unreadable)?);
        ensure!(
            file.starts_with(folder) || file.parent() == model.parent(),
            Format,
            "it is a link that leads elsewhere: {fix}"
        );
        ensure!(file.is_file(), Format, "this is no plain file, so it holds no external data");
        Ok(file)
    }
}

/// The bytes of a tensor that lists its values. Each narrow one stands in an `i32`.
fn typed_values(tensor: &TensorProto, kind: Kind) -> Vec<u8> {
    match kind.stored {
        Dtype::F32 => bytemuck::cast_slice(&tensor.float_data).to_vec(),
        Dtype::F64 => bytemuck::cast_slice(&tensor.double_data).to_vec(),
        Dtype::I64 => bytemuck::cast_slice(&tensor.int64_data).to_vec(),
        _ => tensor.int32_data.iter().flat_map(|value| value.to_le_bytes().into_iter().take(kind.bits() / 8)).collect(),
    }
}
