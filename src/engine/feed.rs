//! The data of one batch, and the sizes that it gives the variable axes.

use smallvec::SmallVec;

use crate::error::{bail, ensure, listed};
use crate::graph::keys::Key;
use crate::graph::{GraphData, SizeRef, Source, SourceKind};
use crate::ranks::{Ranks, Tag};
use crate::task::span::Span;
use crate::task::tensor_type::Axes;
use crate::{Axis, Element, Float, Input, Output, Result};

/// The data of one batch: a borrowed slice for each input, in row-major order. Nothing is copied.
///
/// The size of a variable axis follows from the lengths. Where they leave it open, as for an input with two variable
/// axes, [`size`](Self::size) or [`sizes`](Self::sizes) states it.
#[derive(Clone, Debug, Default)]
pub struct Feed<'f> {
    pub(crate) entries: Entries<Span<'f>>,
    pub(crate) sizes: StatedSizes,
}

pub(crate) type StatedSizes = SmallVec<[(StatedAxis, usize); 4]>;

/// An axis whose size a feed states.
#[derive(Clone, Copy, Debug)]
pub(crate) enum StatedAxis {
    Named(&'static str),
    /// The axis at `position` of an input, for which the feed has stated `rank` sizes.
    Of {
        input: Key,
        position: usize,
        rank: usize,
    },
}

impl StatedAxis {
    pub fn all_of(input: Key, sizes: &[usize]) -> impl Iterator<Item = (Self, usize)> {
        sizes.iter().enumerate().map(move |(position, &size)| (Self::Of { input, position, rank: sizes.len() }, size))
    }

    /// The index of the axis's variable, or `None` if the axis is fixed and has this `size`.
    fn variable(self, graph: &GraphData, size: usize) -> Result<Option<usize>> {
        match self {
            Self::Named(name) => {
                let Some(index) = graph.variables.iter().position(|variable| variable.name == name) else {
                    let known = listed(graph.variables.iter().map(|variable| &variable.name));
                    bail!(Feed, "the feed gives a size for {name}, which is no variable axis: those are {known}")
                };
                Ok(Some(index))
            }
            Self::Of { input, position, rank } => {
                let source = &graph.sources[input.within(graph, "input")?];
                let (name, tensor) = (&source.name, graph.type_of(source));
                ensure!(
                    rank == tensor.rank(),
                    Feed,
                    "the input `{name}` is {tensor}, but the feed gives it {rank} sizes"
                );
                match source.sizes[position] {
                    SizeRef::Variable(index) => Ok(Some(index)),
                    own if own == SizeRef::Fixed(size) => Ok(None),
                    _ => bail!(
                        Feed,
                        "the input `{name}` is {tensor}, but the feed gives its axis {position} the size {size}"
                    ),
                }
            }
        }
    }
}

/// The gradients of the outputs, from which a gradient session's backward starts.
#[derive(Clone, Debug, Default)]
pub struct Seeds<'f>(pub(crate) Entries<&'f [u8]>);

/// A list of keyed entries, of which the first eight need no allocation. A `SmallVec` would do the same, but it is
/// invariant in the lifetime, which would keep a function from adding its own data to a feed that it was given.
#[derive(Clone, Debug)]
pub(crate) struct Entries<T> {
    first: [Option<(Key, T)>; 8],
    more: Vec<(Key, T)>,
}

impl<T> Default for Entries<T> {
    fn default() -> Self {
        Self { first: Default::default(), more: Vec::new() }
    }
}

impl<T> Entries<T> {
    pub fn push(&mut self, entry: (Key, T)) {
        match self.first.iter_mut().find(|place| place.is_none()) {
            Some(place) => *place = Some(entry),
            None => self.more.push(entry),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Key, T)> {
        self.first.iter().map_while(Option::as_ref).chain(&self.more)
    }
}

/// The type `E` itself. It is a trait so that data of another type gets a message of its own.
#[diagnostic::on_unimplemented(
    message = "this input holds `{E}`, but the data is a slice of `{Self}`",
    label = "data of the wrong element type",
    note = "convert the data, or declare the input with `input` for `f32` and `index_input` for `i64`"
)]
pub trait DataFor<E>: Element {}

#[diagnostic::do_not_recommend]
impl<E: Element> DataFor<E> for E {}

impl<'f> Feed<'f> {
    /// A feed with no data yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the data of `input`.
    #[must_use]
    pub fn with<E, T: DataFor<E>>(mut self, input: Input<E>, data: &'f [T]) -> Self {
        self.entries.push((input.0, T::to_bytes(data).into()));
        self
    }

    /// States the size of a variable axis.
    #[must_use]
    pub fn size<A: Axis>(mut self, _axis: A, size: usize) -> Self {
        self.sizes.push((StatedAxis::Named(A::NAME), size));
        self
    }

    /// States the size of each axis of `input`. It needs no types for the axes, which a loaded graph does not have.
    #[must_use]
    pub fn sizes<E>(mut self, input: Input<E>, sizes: &[usize]) -> Self {
        self.sizes.extend(StatedAxis::all_of(input.0, sizes));
        self
    }

    /// This feed with other data in one of its entries, if one is named.
    pub(crate) fn replacing<'a>(&'a self, entry: Option<usize>, bytes: &'a [u8]) -> Feed<'a> {
        let mut entries = Entries::default();
        for (position, &(key, own)) in self.entries.iter().enumerate() {
            entries.push((key, if entry == Some(position) { Span::Host(bytes) } else { own }));
        }
        Feed { entries, sizes: self.sizes.clone() }
    }

    /// Fails unless all these ranks have been fed the same data.
    pub(crate) fn check_same(&self, ranks: &Ranks) -> Result<()> {
        if ranks.count() > 1 {
            let each = self
                .entries
                .iter()
                .map(|(key, fed)| crc32fast::hash(fed.host().unwrap_or(&[])).rotate_left(key.index as u32));
            let own = f64::from(each.fold(0, u32::wrapping_add));
            let mut sum = [own];
            ranks.sum_wide(Tag::Feeding, 0, &mut sum)?;
            let fix = "shard the loader with `session.ranks()`, and not with all ranks";
            ensure!(
                sum[0] == own * ranks.count() as f64,
                Ranks,
                "ranks that split the model were fed different data: {fix}"
            );
        }
        Ok(())
    }

    /// Checks the data against the graph. Finds which sources are there, and the size of each variable: its largest
    /// if no input that is fed has it.
    pub(crate) fn resolve(
        &self,
        graph: &GraphData,
        available: &mut Vec<bool>,
        variables: &mut Vec<usize>,
    ) -> Result<()> {
        available.clear();
        available.extend(graph.sources.iter().map(|source| !matches!(source.kind, SourceKind::Input)));
        for (key, _) in self.entries.iter() {
            let index = key.within(graph, "input")?;
            let name = &graph.sources[index].name;
            ensure!(!std::mem::replace(&mut available[index], true), Feed, "the input `{name}` is fed twice: keep one");
        }
        variables.clear();
        variables.resize(graph.variables.len(), UNKNOWN);
        for &(axis, size) in &self.sizes {
            let Some(index) = axis.variable(graph, size)? else { continue };
            let (name, max) = (&graph.variables[index].name, graph.variables[index].max);
            ensure!(size <= max, Feed, "the feed gives {name}={size}, but the graph allows {name} up to {max}");
            variables[index] = size;
        }
        let inputs =
            || self.entries.iter().map(|(key, bytes)| FedInput::new(graph, &graph.sources[key.index], bytes.len()));
        // An input with two unknown axes may become solvable once another input has settled one of them.
        for _ in 0..graph.variables.len() {
            inputs().try_for_each(|input| input.solve(variables))?;
        }
        inputs().try_for_each(|input| input.check(variables, available))?;
        for (size, variable) in variables.iter_mut().zip(&graph.variables).filter(|(size, _)| **size == UNKNOWN) {
            *size = variable.max;
        }
        Ok(())
    }
}

const UNKNOWN: usize = usize::MAX;

struct FedInput<'a> {
    graph: &'a GraphData,
    source: &'a Source,
    /// The number of elements that were fed.
    count: usize,
}

impl<'a> FedInput<'a> {
    fn new(graph: &'a GraphData, source: &'a Source, bytes: usize) -> Self {
        Self { graph, source, count: bytes / graph.type_of(source).element().bytes() }
    }

    fn sizes(&self, variables: &[usize]) -> impl Iterator<Item = usize> {
        self.source.sizes.iter().zip(self.graph.type_of(self.source).axes()).map(|(size, largest)| match size {
            SizeRef::Variable(variable) => variables[*variable],
            _ => largest.size(),
        })
    }

    /// Settles the input's variable, if it has just one that is unknown.
    fn solve(&self, variables: &mut [usize]) -> Result<()> {
        let mut unknown = self.source.variables().filter(|&variable| variables[variable] == UNKNOWN);
        let (Some(variable), None) = (unknown.next(), unknown.next()) else { return Ok(()) };
        let each: usize = self.sizes(variables).filter(|&size| size != UNKNOWN).product();
        let Some(size) = self.count.checked_div(each) else { return Ok(()) };
        let (input, count) = (&self.source.name, self.count);
        let (axis, max) = (&self.graph.variables[variable].name, self.graph.variables[variable].max);
        ensure!(
            size * each == count,
            Feed,
            "the input `{input}` has {each} values for each {axis}, but was fed {count}, which is no multiple{}",
            if self.source.variables().count() > 1 { ": pad the sequences of a batch to one length" } else { "" }
        );
        ensure!(
            size <= max,
            Feed,
            "the input `{input}` was fed {axis}={size}, but the graph allows {axis} up to {max}: feed less, or raise `up_to`"
        );
        variables[variable] = size;
        Ok(())
    }

    fn check(&self, variables: &mut [usize], available: &[bool]) -> Result<()> {
        let (input, count, largest) = (&self.source.name, self.count, self.graph.type_of(self.source));
        if let Some(open) = self.source.variables().find(|&variable| variables[variable] == UNKNOWN) {
            let axis = &self.graph.variables[open].name;
            if count != largest.count() {
                let unfed = self.graph.sources.iter().zip(available).filter(|(_, is_there)| !**is_there);
                let telling = Vec::from_iter(
                    unfed.filter(|(other, _)| other.variables().eq([open])).map(|(other, _)| &other.name),
                );
                let or = if telling.is_empty() {
                    String::new()
                } else {
                    format!(", or also feed one of {}", listed(telling))
                };
                // An axis whose name is not capitalised like a type has come from a file, so the user has no type to
                // pass to `size`.
                let call = if axis.starts_with(char::is_uppercase) {
                    format!("size({axis}, n)")
                } else {
                    "sizes(input, &[..])".into()
                };
                bail!(Feed, "{count} values for `{input}` leave {axis} open: add `.{call}` to the feed{or}");
            }
            for variable in self.source.variables() {
                variables[variable] = variables[variable].min(self.graph.variables[variable].max);
            }
        }
        let needed: usize = self.sizes(variables).product();
        if needed != count {
            let axes =
                Vec::from_iter(largest.axes().iter().zip(self.sizes(variables)).map(|(axis, size)| axis.resized(size)));
            bail!(Feed, "the input `{input}` needs {needed} values, for {}, but was fed {count}", Axes(&axes));
        }
        Ok(())
    }
}

impl<'f> Seeds<'f> {
    /// No seeds yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the gradient of `output`, in row-major order.
    #[must_use]
    pub fn with<S, E: Float>(mut self, output: Output<S, E>, gradient: &'f [f32]) -> Self {
        self.0.push((output.0, bytemuck::cast_slice(gradient)));
        self
    }
}
