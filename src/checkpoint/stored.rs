//! A tensor as a file holds it, and its conversion to the type and the layout of a weight.

use safetensors::Dtype;
use serde::Deserialize;
use slotgrad_kernels::copy::Transfer;
use slotgrad_kernels::{BlockType, Engine};

use crate::error::bail;
use crate::task::{Store, TensorType};
use crate::weights::convert;
use crate::{ElementType, Result};

const TYPES: [(ElementType, Dtype); 7] = [
    (ElementType::F32, Dtype::F32),
    (ElementType::Bf16, Dtype::BF16),
    (ElementType::F16, Dtype::F16),
    (ElementType::I64, Dtype::I64),
    (ElementType::I32, Dtype::I32),
    (ElementType::U8, Dtype::U8),
    (ElementType::Bool, Dtype::BOOL),
];

impl From<ElementType> for StoredType {
    fn from(element: ElementType) -> Self {
        match element {
            ElementType::Blocks(kind) => Self::Blocks(kind),
            _ => Self::Known(TYPES.iter().find(|(own, _)| *own == element).expect("every other type is listed").1),
        }
    }
}

/// The type of a tensor's values in a file.
#[derive(Clone, Deserialize, PartialEq)]
#[serde(untagged)]
pub(super) enum StoredType {
    Known(Dtype),
    /// A type that this library does not know, by its name. The format keeps gaining types, and a tensor of such a type
    /// leaves the others of its file usable.
    Newer(String),
    #[serde(skip)]
    Blocks(BlockType),
}

/// What is known of a tensor without reading its values.
#[derive(Clone)]
pub(super) struct Description {
    dtype: StoredType,
    /// The sizes after any transposing.
    pub sizes: Vec<usize>,
    is_transposed: bool,
}

impl Description {
    pub fn new(dtype: StoredType, sizes: Vec<usize>) -> Self {
        Self { dtype, sizes, is_transposed: false }
    }

    /// Swaps the axes of a matrix. Any other tensor stays as it is, so a selector may match a whole layer and leave its
    /// bias alone.
    pub fn transposed(mut self) -> Self {
        if self.sizes.len() == 2 {
            self.sizes.reverse();
            self.is_transposed = !self.is_transposed;
        }
        self
    }

    pub fn has(&self, dtype: Dtype) -> bool {
        self.dtype == StoredType::Known(dtype)
    }

    /// Whether it holds integers or booleans, which no layer learns.
    pub fn is_integer(&self) -> bool {
        [Dtype::I64, Dtype::I32, Dtype::I16, Dtype::I8, Dtype::U8, Dtype::BOOL].into_iter().any(|dtype| self.has(dtype))
    }

    /// Fails if the `bytes` of the tensor `name` hold an `f64` that would become infinite as an `f32`.
    pub fn check_range(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let wide = if self.has(Dtype::F64) { bytes.as_chunks().0 } else { &[] };
        let mut values = wide.iter().map(|&bytes| f64::from_le_bytes(bytes));
        match values.find(|&value| value.is_finite() && (value as f32).is_infinite()) {
            Some(value) => bail!(NonFinite, "`{name}` holds {value:e}, which is too large for f32: take another file"),
            None => Ok(()),
        }
    }

    /// Its type, if a session can hold that. `f64` is read as `f32`, as are blocks that must be transposed.
    pub fn element(&self) -> Option<ElementType> {
        if let StoredType::Blocks(kind) = self.dtype {
            return Some(if self.is_transposed { ElementType::F32 } else { ElementType::Blocks(kind) });
        }
        let same = TYPES.iter().find(|(_, dtype)| self.has(*dtype)).map(|(element, _)| *element);
        same.or(self.has(Dtype::F64).then_some(ElementType::F32))
    }

    /// Whether its bytes are those of a row-major tensor of `element` already.
    pub fn is_plain(&self, element: ElementType) -> bool {
        self.dtype == element.into() && !self.is_transposed
    }

    /// Whether it can be loaded into `tensor`.
    pub fn fits(&self, tensor: &TensorType) -> bool {
        let converts = |own: ElementType| {
            let wanted = tensor.element();
            own == wanted || (own.is_float() && wanted.is_float()) || (own.is_integer() && wanted == ElementType::I64)
        };
        self.element().is_some_and(converts) && self.sizes == tensor.sizes()
    }
}

impl std::fmt::Display for Description {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = match &self.dtype {
            StoredType::Known(dtype) => dtype.to_string(),
            StoredType::Newer(name) => name.clone(),
            StoredType::Blocks(kind) => kind.to_string(),
        };
        write!(f, "{} {:?}", name.to_lowercase(), self.sizes)
    }
}

/// A tensor's bytes, from a file or in a session.
pub(super) struct Stored<'a> {
    pub description: Description,
    pub bytes: &'a [u8],
}

impl<'a> Stored<'a> {
    pub fn of(tensor: &TensorType, bytes: &'a [u8]) -> Self {
        Self { description: Description::new(tensor.element().into(), tensor.sizes()), bytes }
    }

    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self { description: Description::new(StoredType::Known(Dtype::U8), vec![bytes.len()]), bytes }
    }

    pub fn transposed(self) -> Self {
        Self { description: self.description.transposed(), ..self }
    }

    /// Writes its values as `element`, row-major, into aligned bytes. It must have an [`element`](Description::element).
    pub fn convert(&self, element: ElementType, target: &mut [u8]) {
        let description = &self.description;
        if description.is_plain(element) {
            return target.copy_from_slice(self.bytes);
        }
        let (own, count) =
            (description.element().expect("the caller has checked the type"), description.sizes.iter().product());
        if element.is_blocks() {
            let mut floats = vec![0f32; count];
            self.convert(ElementType::F32, bytemuck::cast_slice_mut(&mut floats));
            return convert((ElementType::F32, bytemuck::cast_slice(&floats)), (element, target));
        }
        let (narrowed, aligned): (Vec<f32>, Vec<u64>);
        let source = if description.has(Dtype::F64) {
            narrowed = self.bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32).collect();
            bytemuck::cast_slice(&narrowed)
        } else if let (StoredType::Blocks(kind), true) = (&description.dtype, description.is_transposed) {
            let mut floats = vec![0f32; count];
            convert((ElementType::Blocks(*kind), self.bytes), (own, bytemuck::cast_slice_mut(&mut floats)));
            narrowed = floats;
            bytemuck::cast_slice(&narrowed)
        } else if self.bytes.as_ptr().addr().is_multiple_of(own.bytes()) {
            self.bytes
        } else {
            aligned = bytemuck::pod_collect_to_vec(self.bytes);
            &bytemuck::cast_slice(&aligned)[..self.bytes.len()]
        };
        match description.sizes[..] {
            _ if target.is_empty() => {}
            [rows, columns] if description.is_transposed => {
                let transfer =
                    Transfer::new(&description.sizes, (own.into(), &[1, rows]), (element.into(), &[columns, 1]));
                transfer.run(&Engine::reference(), source, target, Store::Overwrite);
            }
            _ => convert((own, source), (element, target)),
        }
    }
}
