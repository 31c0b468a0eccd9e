//! What goes into a run, and what comes out.

use std::fmt;
use std::marker::PhantomData;

use super::RunId;
use crate::engine::Model;
use crate::engine::feed::DataFor;
use crate::engine::feed::StatedAxis;
use crate::error::bail;
use crate::graph::Literal;
use crate::graph::keys::Key;
use crate::session::{Report, Values};
use crate::task::layout::ByAxis;
use crate::{Axis, Element, Feed, Graph, Input, Output, Result};

/// Which requests a device runs first. Those of one priority run in the order in which they came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Only when nothing else waits.
    Low = -1,
    /// The usual priority, which traced steps have too.
    #[default]
    Normal = 0,
    /// Before all others that wait.
    High = 1,
}

/// The data of one run, and what is wanted of it. Unlike a [`Feed`], it owns its data.
#[derive(Default)]
#[must_use]
pub struct Request {
    inputs: Vec<(Key, Box<dyn Data>)>,
    sizes: Vec<(StatedAxis, usize)>,
    pub(super) outputs: Vec<Key>,
    priority: Priority,
    pub(super) trains: bool,
    pub(super) conversation: Option<u64>,
}

trait Data: Send {
    fn bytes(&self) -> &[u8];
}

impl<T: Element, D: AsRef<[T]> + Send> Data for (D, PhantomData<T>) {
    fn bytes(&self) -> &[u8] {
        T::to_bytes(self.0.as_ref())
    }
}

impl Request {
    /// An evaluation of every output that its inputs allow, at the normal priority.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the data of `input`: a `Vec`, an array, an `Arc<[T]>` or the like. It is not copied.
    pub fn with<E, T: DataFor<E>>(mut self, input: Input<E>, data: impl AsRef<[T]> + Send + 'static) -> Self {
        self.inputs.push((input.0, Box::new((data, PhantomData))));
        self
    }

    /// See [`Feed::size`].
    pub fn size<A: Axis>(mut self, _axis: A, size: usize) -> Self {
        self.sizes.push((StatedAxis::Named(A::NAME), size));
        self
    }

    /// See [`Feed::sizes`].
    pub fn sizes<E>(mut self, input: Input<E>, sizes: &[usize]) -> Self {
        self.sizes.extend(StatedAxis::all_of(input.0, sizes));
        self
    }

    /// Asks for this output. Once any is named, only those that are named are computed.
    pub fn output<S, E>(mut self, output: Output<S, E>) -> Self {
        self.outputs.push(output.0);
        self
    }

    /// Where it goes in the queue.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Makes it a whole training step, for a network that has a loss and an optimizer.
    pub fn train(self) -> Self {
        Self { trains: true, ..self }
    }

    /// Has an inference network go on from the states, such as a key-value cache, that the earlier requests with this `id`
    /// have left. They take memory until [`end_conversation`](super::DeviceManager::end_conversation).
    pub fn conversation(self, id: u64) -> Self {
        Self { conversation: Some(id), ..self }
    }

    pub(super) fn rank(&self) -> i32 {
        self.priority as i32
    }

    pub(super) fn feed(&self) -> Feed<'_> {
        let mut feed = Feed::new();
        self.inputs.iter().for_each(|(key, data)| feed.entries.push((*key, data.bytes().into())));
        feed.sizes.extend(self.sizes.iter().copied());
        feed
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("priority", &self.priority)
            .field("trains", &self.trains)
            .finish_non_exhaustive()
    }
}

/// The outputs of a run, copied to the host.
#[derive(Clone)]
pub struct Response {
    pub(super) id: RunId,
    pub(super) graph: Graph,
    pub(super) outputs: Vec<(usize, Literal, ByAxis)>,
    pub(super) report: Option<Report>,
}

impl Response {
    pub(super) fn copied(id: RunId, model: &Model, outputs: &[Key]) -> Result<Self> {
        let copy = |key: &Key| model.output(*key).map(|(bytes, sizes)| (key.index, Literal::new(bytes), sizes.into()));
        Ok(Self {
            id,
            graph: model.passes.graph.clone(),
            outputs: outputs.iter().map(copy).collect::<Result<_>>()?,
            report: None,
        })
    }

    /// The run that this answers.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// The values of an output.
    pub fn get<S, E: Element>(&self, output: Output<S, E>) -> Result<Values<'_, E>> {
        let index = output.0.within(&self.graph.0, "output")?;
        let name = &self.graph.0.outputs[index].0;
        match self.outputs.iter().find(|(own, ..)| *own == index) {
            Some((_, literal, sizes)) => Values::new(name, literal.bytes(), sizes),
            None => bail!(
                Feed,
                "the output `{name}` was not computed: name it in the request, with the inputs that it needs"
            ),
        }
    }

    /// What the update did, if the request was to [`train`](Request::train).
    pub fn report(&self) -> Option<&Report> {
        self.report.as_ref()
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Response").field("id", &self.id).field("report", &self.report).finish_non_exhaustive()
    }
}
