//! Treats a graph as one scalar function, whose slopes can be measured. The scalar is the sum of all elements of the
//! outputs, each times a random number, its *seed*. The seeds are also the outputs' gradients in backward.

use half::{bf16, f16};
use slotgrad_kernels::random::Stream;

use super::differences::Change;
use super::{Checker, Start};
use crate::axis::AnyShape;
use crate::error::{bail, ensure, listed};
use crate::graph::keys::Key;
use crate::graph::{SizeRef, SourceKind};
use crate::session::Step;
use crate::session::phase::{AwaitingSeeds, Gradient};
use crate::task::layout::Layout;
use crate::{Device, ElementType, Error, ErrorKind, Feed, Graph, Input, Output, Result, Seeds, Session};

pub(super) struct Probe<'a, 'f> {
    checker: &'a Checker,
    graph: &'a Graph,
    first_tap: usize,
    feed: &'a Feed<'f>,
    start: &'a Start<'a>,
    pub device: &'a Device,
    /// The session that computes the gradients. It also tests that each kernel writes all of its outputs, and adds to a
    /// gradient where it should.
    audited: Session<Gradient>,
    /// The session that runs forward for the finite differences. It never completes a step, so its states stay as they
    /// are and its random draws repeat.
    repeated: Session<Gradient>,
    outputs: Vec<Seeded>,
}

/// An output that has a gradient.
struct Seeded {
    key: Key,
    element: ElementType,
    /// Its values while nothing is moved.
    values: Vec<f32>,
    seeds: Vec<f32>,
}

/// A weight or an input, with the gradient that backward gave it.
pub(super) struct Subject {
    pub name: String,
    pub sizes: Vec<usize>,
    pub values: Vec<f32>,
    pub gradient: Vec<f32>,
    /// The operators and slots that read it, as text for an error.
    pub readers: String,
    /// For an input, its position in the feed.
    entry: Option<usize>,
}

impl<'a, 'f> Probe<'a, 'f> {
    /// The outputs from `first_tap` on are *taps*: results of layers, which the checker has added to the user's
    /// outputs. Their elements that are not finite are left out.
    pub fn new(
        checker: &'a Checker,
        graph: &'a Graph,
        first_tap: usize,
        feed: &'a Feed<'f>,
        start: &'a Start<'a>,
        device: &'a Device,
    ) -> Result<Self> {
        let session = || checker.session(graph, device, start);
        let (mut audited, repeated) = (session()?, session()?);
        audited.built.model.engine.executor.settings.watch = crate::device::Watch::Duties;

        let (data, step) = (&*graph.0, audited.forward(feed)?);
        let is_learned = |source: usize| matches!(data.sources[source].kind, SourceKind::Weight(_));
        let depends = data.depending(|source| is_learned(source) || entry_of(feed, source).is_some());
        let mut outputs = Vec::new();
        for (index, (name, value)) in data.outputs.iter().enumerate().filter(|(_, (_, value))| depends[*value]) {
            let (key, element) = (Key { graph: data.id, index }, data.values[*value].largest.element());
            let Ok((values, sizes)) = read(&step, key, element) else { continue };
            if let Some(position) = values.iter().position(|value| value.is_nan()).filter(|_| index < first_tap) {
                let place = Layout::row_major(&sizes).coordinates(position);
                bail!(NonFinite, "the output `{name}{place:?}` is NaN: check at values for which it is defined");
            }
            // The seeds keep away from 0, so that every element counts.
            let stream = Stream::new(checker.seed).named("seeds").named(name);
            let seed = |(position, value): (u64, &f32)| {
                let drawn = stream.uniform(position) - 0.5;
                if index < first_tap || value.is_finite() { 2.0 * drawn + 0.5f32.copysign(drawn) } else { 0.0 }
            };
            let seeds = (0..).zip(&values).map(seed).collect();
            outputs.push(Seeded { key, element, values, seeds });
        }
        drop(step);
        ensure!(!outputs.is_empty(), Graph, "no output has a gradient, so there is nothing to check");
        Ok(Self { checker, graph, first_tap, feed, start, device, audited, repeated, outputs })
    }

    /// Calls `examine` with another probe and its `subject`, in which one element is at `moved`. `None` if the graph is
    /// not defined there.
    pub fn nearby<T>(
        &self,
        subject: &Subject,
        position: usize,
        moved: f32,
        examine: impl FnOnce(&mut Probe<'_, '_>, &mut Subject) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut values = subject.values.clone();
        values[position] = moved;
        let (feed, mut start) =
            (self.feed.replacing(subject.entry, bytemuck::cast_slice(&values)), self.start.to_vec());
        start.extend(subject.entry.is_none().then(|| (subject.name.clone(), &values[..])));
        let mut probe = match Probe::new(self.checker, self.graph, self.first_tap, &feed, &start, self.device) {
            Err(error) if self.is_undefined(&error) => return Ok(None),
            probe => probe?,
        };
        let own = probe.subjects()?.into_iter().find(|own| own.name == subject.name);
        own.map(|mut own| examine(&mut probe, &mut own)).transpose()
    }

    /// Whether several layers compute enough values for kinks to lie close together.
    pub fn has_many_kinks(&self) -> bool {
        let data = &*self.graph.0;
        let results = data.nodes.iter().flat_map(|node| node.outputs());
        data.nodes.len() > 1 && results.map(|value| data.values[value].largest.count()).sum::<usize>() > 1000
    }

    /// Runs backward, and gives the weights and `f32` inputs that a gradient reaches.
    pub fn subjects(&mut self) -> Result<Vec<Subject>> {
        let data = &*self.graph.0;
        let seeds = self
            .outputs
            .iter()
            .fold(Seeds::new(), |seeds, output| seeds.with(Output::<AnyShape>::new(output.key), &output.seeds));
        let step = self.audited.forward(self.feed)?.backward_from(&seeds)?;
        let roots = Vec::from_iter(self.outputs.iter().map(|output| data.outputs[output.key.index].1));
        let (reached, mut variables) = (data.reaching(&roots), Vec::new());
        self.feed.resolve(data, &mut Vec::new(), &mut variables)?;

        let mut subjects = Vec::new();
        for (index, source) in data.sources.iter().enumerate().filter(|(_, source)| reached[source.value]) {
            let (name, entry, largest) = (source.name.clone(), entry_of(self.feed, index), data.type_of(source));
            let (values, gradient) =
                match (&source.kind, entry.and_then(|entry| self.feed.entries.iter().nth(entry).copied())) {
                    (SourceKind::Weight(_), _) => (self.repeated.weights().get(&name)?, step.gradient(&name)?),
                    (_, Some((key, bytes))) if largest.element() == ElementType::F32 => (
                        bytemuck::pod_collect_to_vec(bytes.host().unwrap_or(&[])),
                        step.input_gradient(Input::<f32>::new(key))?,
                    ),
                    _ => continue,
                };
            let sizes = source.sizes.iter().zip(largest.sizes()).map(|(size, largest)| match size {
                SizeRef::Variable(variable) => variables[*variable],
                _ => largest,
            });
            let readers = listed(data.nodes.iter().flat_map(|node| {
                let slots = node.bindings().filter(|(_, value)| *value == source.value);
                slots.map(|(slot, _)| format!("{}({})", node.signature().name(), slot.name()))
            }));
            subjects.push(Subject { name, sizes: sizes.collect(), values, gradient, readers, entry });
        }
        Ok(subjects)
    }

    /// Whether there are outputs beside the user's.
    pub fn has_taps(&self) -> bool {
        self.outputs.iter().any(|output| output.key.index >= self.first_tap)
    }

    /// Runs forward with one element of `subject` at `moved`, and puts the element back. Gives the values of each
    /// output, or `None` where the graph is not defined.
    fn outputs_at(&mut self, subject: &mut Subject, position: usize, moved: f32) -> Result<Option<Vec<Vec<f32>>>> {
        let original = std::mem::replace(&mut subject.values[position], moved);
        let outputs = self.outputs_with(subject);
        subject.values[position] = original;
        if subject.entry.is_none() {
            self.repeated.set_weight(&subject.name, &subject.values)?;
        }
        match outputs {
            Err(error) if self.is_undefined(&error) => Ok(None),
            outputs => outputs.map(Some),
        }
    }

    fn outputs_with(&mut self, subject: &Subject) -> Result<Vec<Vec<f32>>> {
        let feed = self.feed.replacing(subject.entry, bytemuck::cast_slice(&subject.values));
        if subject.entry.is_none() {
            self.repeated.set_weight(&subject.name, &subject.values)?;
        }
        let step = self.repeated.forward(&feed)?;
        self.outputs.iter().map(|output| Ok(read(&step, output.key, output.element)?.0)).collect()
    }

    /// What putting one element of `subject` at `moved` does to the scalar.
    pub fn change(&mut self, subject: &mut Subject, position: usize, moved: f32) -> Result<Change> {
        // A value at the edge of an operator's domain, such as a target of 1, has a slope on one side only.
        let Some(outputs) = self.outputs_at(subject, position, moved)? else {
            return Ok(Change { amount: f64::NAN, rounding: 0.0 });
        };
        let (mut amount, mut moved_squares, mut all_squares) = (0.0, 0.0, 0.0);
        for (Seeded { element, values, seeds, .. }, moved) in self.outputs.iter().zip(outputs) {
            for ((&new, &old), &seed) in moved.iter().zip(values).zip(seeds).filter(|(_, seed)| **seed != 0.0) {
                let square = if old.is_finite() { (f64::from(seed * old) * epsilon(*element)).powi(2) } else { 0.0 };
                all_squares += square;
                if new != old {
                    amount += f64::from(seed) * (f64::from(new) - f64::from(old));
                    moved_squares += square;
                }
            }
        }
        Ok(Change { amount, rounding: f64::sqrt(if amount == 0.0 { all_squares } else { moved_squares }) })
    }

    /// Whether the effect of one element of `subject` ends before the user's outputs, as at a dead ReLU, rather than
    /// fading below their rounding. That is taken to be so if moving the element changes none of those outputs, and
    /// changes each tap clearly or not at all. If there are no taps, a vast step must change nothing either.
    pub fn is_unused(&mut self, subject: &mut Subject, position: usize) -> Result<bool> {
        let finite = self.outputs.iter().flat_map(|output| &output.values).filter(|value| value.is_finite());
        let clear = 64.0 * f32::EPSILON * finite.fold(0.0, |largest, value| value.abs().max(largest));
        let (value, steps) = (subject.values[position], if self.has_taps() { &[1e-2][..] } else { &[1e-2, 1e12] });
        for step in steps.iter().flat_map(|step| [*step, -step]) {
            let Some(outputs) = self.outputs_at(subject, position, value + step * value.abs().max(1.0))? else {
                return Ok(false);
            };
            for (output, moved) in self.outputs.iter().zip(outputs) {
                let changed = moved.iter().zip(&output.values).filter(|(new, old)| new != old && !old.is_nan());
                let distance = changed.map(|(new, old)| (new - old).abs()).reduce(f32::max);
                if distance.is_some_and(|distance| output.key.index < self.first_tap || distance < clear) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Whether `error` says that a value has been moved out of an operator's domain.
    fn is_undefined(&self, error: &Error) -> bool {
        self.checker.is_lenient || matches!(error.kind(), ErrorKind::Domain | ErrorKind::NonFinite)
    }
}

fn entry_of(feed: &Feed<'_>, source: usize) -> Option<usize> {
    feed.entries.iter().position(|(key, _)| key.index == source)
}

/// The values and the sizes of a floating-point output.
fn read(step: &Step<'_, '_, AwaitingSeeds>, key: Key, element: ElementType) -> Result<(Vec<f32>, Vec<usize>)> {
    fn widened<E: crate::Float + Into<f32>>(
        step: &Step<'_, '_, AwaitingSeeds>,
        key: Key,
    ) -> Result<(Vec<f32>, Vec<usize>)> {
        let values = step.get(Output::<AnyShape, E>::new(key))?;
        Ok((values.iter().map(|&value| value.into()).collect(), values.sizes().to_vec()))
    }
    match element {
        ElementType::Bf16 => widened::<bf16>(step, key),
        ElementType::F16 => widened::<f16>(step, key),
        _ => widened::<f32>(step, key),
    }
}

fn epsilon(element: ElementType) -> f64 {
    match element {
        ElementType::Bf16 => bf16::EPSILON.into(),
        ElementType::F16 => f16::EPSILON.into(),
        _ => f32::EPSILON.into(),
    }
}
