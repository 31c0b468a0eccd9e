//! Recognises indices that only count through a tensor in order, so that a reshape can stand for the gather.
//!
//! `transformers` writes each attention mask as `mask[arange(batch), arange(length)]`. As a gather, that would mix the samples,
//! for all that a session can tell, and rule out micro-batches and data parallelism.

use super::patterns::Producer;
use super::value::{Shape, Value, product};
use crate::ops::formula::Formula;

/// How many operations are followed back.
const DEEPEST: usize = 8;

fn is_one(size: &Formula) -> bool {
    size.number() == Some(1)
}

impl<'g> Value<'g> {
    /// By how much these integers grow along each axis, if they start at 0 and grow evenly.
    fn steps(self, depth: usize) -> Option<Shape> {
        let (shape, depth) = (self.shape(), depth.checked_sub(1)?);
        // The steps of a value whose axes stand at `places` among these.
        let placed = |source: Self, places: &[usize]| {
            let mut steps = vec![Formula::from(0); shape.len()];
            let own = source.shape().into_iter().zip(source.steps(depth)?).filter(|(size, _)| !is_one(size));
            let places = places.iter().zip(source.shape()).filter(|(_, size)| !is_one(size));
            for ((size, step), (&place, _)) in own.zip(places) {
                *steps.get_mut(place)? = (shape[place] == size).then_some(step)?;
            }
            Some(steps)
        };
        let broadcast =
            |source: Self| placed(source, &Vec::from_iter(shape.len().checked_sub(source.rank())?..shape.len()));
        let scaled = |source: Self, factor: Self| {
            let factor = is_one(&product(&factor.shape())).then(|| factor.known())??[0].whole()?.clone();
            Some(broadcast(source)?.into_iter().map(|step| step * &factor).collect())
        };
        match self.made() {
            _ if self.is_float() => None,
            Producer::Range => Some(vec![1.into()]),
            Producer::Spread(source, places) => placed(source, &places),
            Producer::Reshaped(source) => {
                let mut long = (0..shape.len()).filter(|&axis| !is_one(&shape[axis]));
                let places = source.shape().into_iter().map(|size| if is_one(&size) { Some(0) } else { long.next() });
                let places = places.collect::<Option<Vec<_>>>()?;
                placed(source, &places).filter(|_| long.next().is_none())
            }
            Producer::Sum(a, b) => Some(broadcast(a)?.into_iter().zip(broadcast(b)?).map(|(a, b)| a + b).collect()),
            Producer::Product(a, b) => scaled(a, b).or_else(|| scaled(b, a)),
            _ => None,
        }
    }

    /// The axes along which these integers count from 0 up to `size`, the last one fastest. Along the others they repeat.
    fn counted_axes(self, size: &Formula) -> Option<Vec<usize>> {
        let (steps, mut count) = (self.steps(DEEPEST)?, Formula::from(1));
        let axes = Vec::from_iter(
            (0..self.rank()).filter(|&axis| steps[axis].number() != Some(0) && !is_one(&self.size(axis))),
        );
        for &axis in axes.iter().rev() {
            count = (steps[axis] == count).then(|| count * self.size(axis))?;
        }
        (count == *size).then_some(axes)
    }

    /// This value at the `indices` of its axes from `first` on, which have the same shape, if they read it in order.
    pub fn read_in_order(self, first: usize, indices: &[Self]) -> Option<Self> {
        let (shape, read) = (indices.first()?.shape(), first..first + indices.len());
        let counted = |(own, size): (&Self, &Formula)| own.counted_axes(size).filter(|_| own.shape() == shape);
        let axes =
            indices.iter().zip(self.shape().get(read.clone())?).map(counted).collect::<Option<Vec<_>>>()?.concat();
        let own =
            shape.iter().enumerate().map(|(axis, size)| if axes.contains(&axis) { size.clone() } else { 1.into() });
        axes.is_sorted_by(|a, b| a < b)
            .then(|| self.reshape(self.shape_with(read.clone(), own)).expand(self.shape_with(read, shape.clone())))
    }
}
