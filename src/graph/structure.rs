//! Exact descriptions of computations, by which equal ones are recognised.

use serde_value::Value;

use crate::task::{DynOperator, TensorType};

/// A sequence of words that two computations share only if they are the same. It means nothing in another process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Structure(Vec<u64>);

impl Structure {
    pub fn with_capacity(words: usize) -> Self {
        Self(Vec::with_capacity(words))
    }

    pub fn number(&mut self, number: usize) {
        self.0.push(number as u64);
    }

    pub fn word(&mut self, word: u64) {
        self.0.push(word);
    }

    pub fn list(&mut self, numbers: impl ExactSizeIterator<Item = usize>) {
        self.number(numbers.len());
        numbers.for_each(|number| self.number(number));
    }

    /// The element type and the sizes. Names do not change what is computed.
    pub fn tensor(&mut self, tensor: &TensorType) {
        self.number(tensor.element().number());
        self.list(tensor.axes().iter().map(|axis| axis.size()));
    }

    /// The operator and its attributes. `false` if those cannot be serialised, so that nothing is known to equal it.
    #[must_use]
    pub fn operator(&mut self, operator: &DynOperator) -> bool {
        // Each type of operator has a signature of its own, whatever its name.
        self.number(std::ptr::from_ref(operator.signature()).addr());
        operator.0.attributes().map(|attributes| self.value(&attributes)).is_ok()
    }

    pub fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<u64>()
    }

    /// Floats go by their bits, which tells 0.0 from -0.0 and takes NaN to equal itself.
    fn value(&mut self, value: &Value) {
        let (kind, word) = match *value {
            Value::Unit => (0, 0),
            Value::Bool(value) => (1, value.into()),
            Value::U8(value) => (2, value.into()),
            Value::U16(value) => (2, value.into()),
            Value::U32(value) => (2, value.into()),
            Value::U64(value) => (2, value),
            Value::I8(value) => (3, value as u64),
            Value::I16(value) => (3, value as u64),
            Value::I32(value) => (3, value as u64),
            Value::I64(value) => (3, value as u64),
            Value::F32(value) => (4, value.to_bits().into()),
            Value::F64(value) => (5, value.to_bits()),
            Value::Char(value) => (6, value.into()),
            Value::String(ref text) => (7, text.len() as u64),
            Value::Bytes(ref bytes) => (8, bytes.len() as u64),
            Value::Option(ref inner) => (9, inner.is_some().into()),
            Value::Newtype(_) => (10, 0),
            Value::Seq(ref items) => (11, items.len() as u64),
            Value::Map(ref entries) => (12, entries.len() as u64),
        };
        self.0.extend([kind, word]);
        match value {
            Value::String(text) => self.text(text.as_bytes()),
            Value::Bytes(bytes) => self.text(bytes),
            Value::Option(Some(inner)) | Value::Newtype(inner) => self.value(inner),
            Value::Seq(items) => items.iter().for_each(|item| self.value(item)),
            Value::Map(entries) => entries.iter().flat_map(|(key, item)| [key, item]).for_each(|item| self.value(item)),
            _ => {}
        }
    }

    fn text(&mut self, bytes: &[u8]) {
        self.0.extend(bytes.chunks(8).map(|chunk| chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))));
    }
}
