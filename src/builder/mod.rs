//! Building a graph: typed tensors over an erased core.
//!
//! Nothing here returns a `Result`. A mistake is recorded with the caller's line, what follows from it is poisoned so
//! that it raises no second error, and `build()` reports them all.

pub(crate) mod bounds;
pub(crate) mod call;
pub(crate) mod copying;
pub(crate) mod define;
pub(crate) mod dims;
#[cfg(feature = "onnx")]
mod importing;
mod lints;
mod merged;
mod nested;
pub(crate) mod rename;
mod sources;
pub(crate) mod tensor;

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

pub use call::{Call, CallResults};
pub use define::{Change, Define, Derive, Results, Slots};
pub use dims::{Dim, Dims};
pub use nested::{GraphCall, GraphResults};
pub use tensor::{AnyTensor, State, Tensor};

use crate::error::{Origin, users_line};
use crate::graph::draft::{Draft, check_rules};
use crate::graph::{GraphData, Marks, ValueId};
use crate::{Error, ErrorKind, Graph, Result};

/// Collects a model. Tensors borrow it, and [`build`](Self::build) turns it into a [`Graph`].
pub struct GraphBuilder(RefCell<BuilderState>, Option<Box<dyn Tracing>>);

/// The builder's link to a traced session, which runs the graph while it is still being built.
pub(crate) trait Tracing: Any + Send {
    /// A scope has ended, in which these values were made.
    fn end_scope(&self, values: Range<ValueId>);
}

/// What a builder holds while a graph is being built.
struct BuilderState {
    draft: Draft,
    errors: Vec<(Option<&'static Location<'static>>, Error)>,
    context: Context,
    /// How many blocks have been marked for recomputation.
    blocks: usize,
    /// The penalties that no loss has collected yet.
    penalties: Vec<(Origin, Option<ValueId>)>,
    /// The first value of the current micro-batch of a trace. A weight or state that an earlier micro-batch declared
    /// may be declared again, which gives the same value.
    first_value: ValueId,
    merges: merged::Merges,
}

impl BuilderState {
    fn new() -> Self {
        let (errors, context, penalties, merges) = Default::default();
        Self { draft: Draft::new(), errors, context, blocks: 0, penalties, first_value: 0, merges }
    }
}

/// What the enclosing `scope`, `shared` and `recompute` calls say.
#[derive(Clone, Default)]
struct Context {
    scope: Arc<str>,
    shared: bool,
    marks: Marks,
    /// The lints that are allowed, a bit for each.
    allowed: u64,
    /// The line of user code that called a model or opened a scope. Nodes that the library adds inside that call are
    /// attributed to this line.
    caller: Option<&'static Location<'static>>,
}

/// Restores the builder's context when it is dropped.
pub(crate) struct ContextGuard<'g> {
    graph: &'g GraphBuilder,
    outer: Context,
}

impl Drop for ContextGuard<'_> {
    fn drop(&mut self) {
        self.graph.0.borrow_mut().context = std::mem::take(&mut self.outer);
    }
}

impl GraphBuilder {
    /// An empty graph.
    pub fn new() -> Self {
        Self(RefCell::new(BuilderState::new()), None)
    }

    /// Finishes the graph, or reports each mistake in it with the line that made it.
    pub fn build(self) -> Result<Graph> {
        self.check_penalties();
        let BuilderState { draft, errors, .. } = self.0.into_inner();
        Error::gather(errors.into_iter().map(|(_, error)| error))?;
        check_rules(&draft.graph)?;
        Ok(draft.finish())
    }

    /// Runs `body` with `name.` before the name of everything that it declares. In a traced session, reading a tensor
    /// caches the values that were computed for it. Those made inside the scope are released when the scope ends.
    #[track_caller]
    pub fn scope<R>(&self, name: impl AsRef<str>, body: impl FnOnce() -> R) -> R {
        let count = || self.0.borrow().draft.graph.values.len();
        let (_entered, first) = (self.enter(name.as_ref()), count());
        let result = body();
        self.1.iter().for_each(|tracing| tracing.end_scope(first..count()));
        result
    }

    /// Runs `body` with sharing allowed: a layer whose name is taken uses the weights of that name.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Feature, Code);
    /// let g = GraphBuilder::new();
    /// let (_, left) = g.input("left", (Batch.of(2), Feature.of(5)));
    /// let (_, right) = g.input("right", (Batch.of(2), Feature.of(5)));
    /// let sum = left.linear("encoder", Code.of(3)) + g.shared(|| right.linear("encoder", Code.of(3)));
    /// sum.output();
    /// assert_eq!(g.build()?.parameter_count(), 5 * 3 + 3);
    /// # Result::<()>::Ok(())
    /// ```
    pub fn shared<R>(&self, body: impl FnOnce() -> R) -> R {
        let _entered = self.change(|building| building.context.shared = true);
        body()
    }

    /// Runs `body` as a block whose values are not kept for backward, but computed again from the block's inputs.
    /// That saves memory, and costs one more forward pass of the block. The results are the same, random masks and
    /// running statistics included.
    pub fn recompute<R>(&self, body: impl FnOnce() -> R) -> R {
        let _entered = self.change(|building| {
            building.context.marks.block.get_or_insert(building.blocks);
            building.blocks += 1;
        });
        body()
    }

    /// Runs `body` without gradients: none flows through what it computes, and nothing of that is kept for backward.
    pub fn without_gradient<R>(&self, body: impl FnOnce() -> R) -> R {
        let _entered = self.change(|building| building.context.marks.stops_gradient = true);
        body()
    }

    /// Registers a term for the loss, such as a layer's weight penalty. [`penalty`](Self::penalty) collects them, and
    /// one that it never collects is an error at `build()`.
    #[track_caller]
    pub fn add_penalty<'g>(&'g self, term: Tensor<'g, ()>) {
        let (origin, term) = (self.origin(), term.erase());
        let value = match std::ptr::eq(term.graph, self) {
            true => term.value,
            false => self.record(
                origin.clone(),
                Err(Error::new(ErrorKind::Graph, "this penalty is a tensor from another graph")),
            ),
        };
        self.0.borrow_mut().penalties.push((origin, value));
    }

    /// The penalties that have been registered since the last call.
    pub(crate) fn take_penalties(&self) -> Vec<Tensor<'_, ()>> {
        let penalties = std::mem::take(&mut self.0.borrow_mut().penalties);
        penalties.into_iter().map(|(_, value)| Tensor::assume(AnyTensor { graph: self, value })).collect()
    }

    /// Records a mistake that a layer of your own has found. `build()` reports it with the caller's line.
    #[track_caller]
    pub fn report(&self, error: Error) {
        self.record::<()>(self.origin(), Err(error));
    }

    pub(crate) fn traced(tracing: Box<dyn Tracing>) -> Self {
        Self(RefCell::new(BuilderState::new()), Some(tracing))
    }

    pub(crate) fn tracing(&self) -> Option<&dyn Tracing> {
        self.1.as_deref()
    }

    /// Forgets all that has been recorded, and makes room for about as much.
    pub(crate) fn clear(&mut self) {
        let old = std::mem::replace(self.0.get_mut(), BuilderState::new()).draft.graph;
        let new = &mut self.0.get_mut().draft.graph;
        new.sources.reserve(old.sources.len());
        new.values.reserve(old.values.len());
        new.nodes.reserve(old.nodes.len());
    }

    /// Starts another micro-batch of a trace. What is recorded next may declare the same weights again, and its random
    /// nodes and recomputed blocks are numbered from 0 again.
    pub(crate) fn start_over(&self) {
        let building = &mut *self.0.borrow_mut();
        (building.first_value, building.blocks) = (building.draft.graph.values.len(), 0);
        building.draft.restart_draws();
    }

    /// Calls `read` with the graph so far, unless there are mistakes in it.
    pub(crate) fn recorded<T>(&self, read: impl FnOnce(&GraphData) -> Result<T>) -> Result<T> {
        let building = self.0.borrow();
        Error::gather(building.errors.iter().map(|(_, error)| error.clone()))?;
        read(&building.draft.graph)
    }

    /// Records a mistake if a penalty has not been collected.
    pub(crate) fn check_penalties(&self) {
        let forgotten = self.0.borrow().penalties.first().map(|(origin, _)| origin.clone());
        if let Some(origin) = forgotten {
            let message = "this penalty is part of no loss: add `g.penalty()` to the loss, after the last layer";
            self.record::<()>(origin, Err(Error::new(ErrorKind::Graph, message)));
        }
    }

    /// [`scope`](Self::scope) without a closure, through which `#[track_caller]` would not reach.
    #[track_caller]
    pub(crate) fn enter(&self, name: &str) -> ContextGuard<'_> {
        let (scope, entered) = (self.scoped(name).into(), self.for_caller());
        self.0.borrow_mut().context.scope = scope;
        entered
    }

    /// Attributes all that the library builds, in closures too, to the caller's line, until the guard is dropped.
    #[track_caller]
    pub(crate) fn for_caller(&self) -> ContextGuard<'_> {
        let line = users_line();
        self.change(|building| building.context.caller = line.or(building.context.caller))
    }

    /// Runs `body`, and marks the nodes that it adds as communicating with other ranks.
    pub(crate) fn collectively<R>(&self, body: impl FnOnce() -> R) -> R {
        let _entered = self.change(|building| building.context.marks.is_collective = true);
        body()
    }

    fn change(&self, change: impl FnOnce(&mut BuilderState)) -> ContextGuard<'_> {
        let mut building = self.0.borrow_mut();
        let outer = building.context.clone();
        change(&mut building);
        ContextGuard { graph: self, outer }
    }

    fn scoped(&self, name: &str) -> String {
        let scope = &self.0.borrow().context.scope;
        [&**scope, if scope.is_empty() || name.is_empty() { "" } else { "." }, name].concat()
    }

    #[track_caller]
    fn origin(&self) -> Origin {
        let context = &self.0.borrow().context;
        Origin {
            location: users_line().or(context.caller),
            scope: context.scope.clone(),
            defining: None,
            allowed: context.allowed,
        }
    }

    /// Changes the draft. A failure is recorded, and gives `None`.
    fn attempt<T>(&self, origin: Origin, change: impl FnOnce(&mut Draft) -> Result<T>) -> Option<T> {
        let result = change(&mut self.0.borrow_mut().draft);
        self.record(origin, result)
    }

    /// Returns the value in `result`, or records its error and returns `None`. Only the first error of each source
    /// location is kept, so that a mistake in a loop is reported once.
    fn record<T>(&self, origin: Origin, result: Result<T>) -> Option<T> {
        let errors = &mut self.0.borrow_mut().errors;
        let is_new = |errors: &[_]| !errors.iter().any(|(location, _): &(_, Error)| *location == origin.location);
        result.map_err(|error| is_new(errors).then(|| errors.push((origin.location, error.at(&origin))))).ok()
    }

    /// How many sources and nodes there are so far.
    pub(crate) fn counts(&self) -> (usize, usize) {
        let graph = &self.0.borrow().draft.graph;
        (graph.sources.len(), graph.nodes.len())
    }

    fn id(&self) -> u64 {
        self.0.borrow().draft.graph.id
    }
}

impl Default for GraphBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for GraphBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphBuilder").finish_non_exhaustive()
    }
}
