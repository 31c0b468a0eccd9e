//! The gradient of a large table, as the few rows that a step has looked up.
//!
//! The gradient's buffer holds `capacity` rows of values, followed by one `i64` for each row: the row's id in the table
//! plus one, or 0 if the row is not in use.

use foldhash::HashMap;
use slotgrad_kernels::index::Embedding;
use slotgrad_kernels::{Engine, Target};

use crate::graph::{GraphData, Node};
use crate::plan::PlacedLookup;

/// A table's gradient is kept as rows only if the table has at least this many times the rows that one batch can look
/// up.
const SPARSENESS: usize = 4;

#[derive(Clone)]
pub(crate) struct Rows {
    /// For how many rows the buffer has room. It grows if several micro-batches need more.
    pub capacity: usize,
    pub width: usize,
    /// Where each id that has been looked up lies in the buffer, and the same for each id of the latest lookup.
    places: HashMap<i64, i64>,
    latest: Vec<i64>,
    scratch: Vec<f32>,
}

impl Rows {
    /// `None` unless the weight `source` is only looked up, and has many more rows than a batch does.
    pub fn of(graph: &GraphData, source: usize, uses: &[&Node]) -> Option<Self> {
        let (table, [rows, width]) =
            (graph.sources[source].value, graph.type_of(&graph.sources[source]).sizes()[..].try_into().ok()?);
        let ids = |node: &&Node| {
            node.operator
                .0
                .looks_up()
                .filter(|_| node.slots[1][0] == table)
                .map(|_| graph.values[node.slots[0][0]].largest.count())
        };
        let capacity = uses.iter().map(ids).sum::<Option<usize>>()?.next_multiple_of(2);
        let (places, latest, scratch) = Default::default();
        (capacity > 0 && width > 0 && capacity <= rows / SPARSENESS).then_some(Self {
            capacity,
            width,
            places,
            latest,
            scratch,
        })
    }

    pub fn values_bytes(&self) -> usize {
        self.capacity * self.width * size_of::<f32>()
    }

    pub fn bytes(&self) -> usize {
        self.values_bytes() + self.capacity * size_of::<i64>()
    }

    /// Forgets all rows, for a buffer that has been cleared.
    pub fn clear(&mut self) {
        self.places.clear();
        self.places.reserve(self.capacity);
    }

    /// Gives each of the `ids` a place. Returns a larger capacity if the present one is too small.
    pub fn place(&mut self, ids: &[i64]) -> Option<usize> {
        self.latest.clear();
        self.latest.reserve(self.capacity);
        for &id in ids {
            let next = self.places.len() as i64;
            self.latest.push(*self.places.entry(id).or_insert(next));
        }
        (self.places.len() > self.capacity).then(|| (self.places.len() * 3 / 2).next_multiple_of(2))
    }

    /// Adds the `gradient` of a lookup, whose `ids` have just been placed.
    pub fn add(
        &mut self,
        engine: &Engine,
        lookup: &PlacedLookup,
        (ids, gradient): (&[i64], &[f32]),
        buffer: &mut [u8],
    ) {
        let (values, numbers) = buffer.split_at_mut(self.values_bytes());
        let (values, numbers): (&mut [f32], &mut [i64]) =
            (bytemuck::cast_slice_mut(values), bytemuck::cast_slice_mut(numbers));
        self.latest.iter().zip(ids).for_each(|(&place, id)| numbers[place as usize] = id + 1);
        let Self { capacity: rows, width, .. } = *self;
        let kernel =
            Embedding { rows, width, bags: gradient.len() / width, bag_len: lookup.bag_len, mean: lookup.is_mean };
        self.scratch.resize(self.scratch.len().max(kernel.backward_scratch(engine)), 0.0);
        kernel
            .backward(engine, &self.latest, gradient, Target::add(values), &mut self.scratch)
            .expect("each place is in the buffer");
    }

    /// Changes the capacity, and copies the contents of the `old` buffer into `new`, which must be cleared and have
    /// room for `capacity` rows.
    pub fn move_to(&mut self, capacity: usize, old: &[u8], new: &mut [u8]) {
        let (values, numbers) = old.split_at(self.values_bytes());
        self.capacity = capacity;
        new[..values.len()].copy_from_slice(values);
        new[self.values_bytes()..][..numbers.len()].copy_from_slice(numbers);
    }

    /// The whole gradient, of `count` elements.
    pub fn spread(&self, buffer: &[u8], count: usize) -> Vec<u8> {
        let (row_bytes, mut whole) = (self.width * size_of::<f32>(), vec![0; count * size_of::<f32>()]);
        for (&id, &place) in &self.places {
            whole[id as usize * row_bytes..][..row_bytes]
                .copy_from_slice(&buffer[place as usize * row_bytes..][..row_bytes]);
        }
        whole
    }
}
