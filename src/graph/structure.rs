//! Exact descriptions of computations, by which equal ones are recognised.

use crate::task::attributes::Tree;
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
    fn value(&mut self, value: &Tree) {
        let (kind, word) = match *value {
            Tree::Unit => (0, 0),
            Tree::Bool(value) => (1, value.into()),
            Tree::Unsigned(value) => (2, value),
            Tree::Signed(value) => (3, value as u64),
            Tree::F32(value) => (4, value.to_bits().into()),
            Tree::F64(value) => (5, value.to_bits()),
            Tree::Text(ref text) => (6, text.len() as u64),
            Tree::Option(ref inner) => (7, inner.is_some().into()),
            Tree::List(ref items) => (8, items.len() as u64),
            Tree::Map(ref entries) => (9, entries.len() as u64),
        };
        self.0.extend([kind, word]);
        match value {
            Tree::Text(text) => self.text(text.as_bytes()),
            Tree::Option(Some(inner)) => self.value(inner),
            Tree::List(items) => items.iter().for_each(|item| self.value(item)),
            Tree::Map(entries) => entries.iter().flat_map(|(key, item)| [key, item]).for_each(|item| self.value(item)),
            _ => {}
        }
    }

    fn text(&mut self, bytes: &[u8]) {
        self.0.extend(bytes.chunks(8).map(|chunk| chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))));
    }
}
