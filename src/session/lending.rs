//! Weights, activations and outputs in memory that the caller owns.

use std::sync::Arc;

use super::options::Options;
use super::phase::Kind;
use super::{Session, SessionBuilder};
use crate::device::{AnyOwnMemory, OwnMemory};
use crate::engine::{Model, allocation};
use crate::error::{bail, ensure};
use crate::graph::{GraphData, Source, SourceKind, ValueId};
use crate::plan::names;
use crate::{ElementType, Result};

impl<K: Kind, L, O> SessionBuilder<K, L, O> {
    /// Keeps a tensor of `f32` in your own `memory`, where kernels then read and write it in place, in row-major order. The device's
    /// limit does not count it. It is for a session on a CPU that is not parallel.
    ///
    /// `name` is that of a weight, whose memory must have just its size. Or it names an output, a layer's result or a scope's, as for
    /// [`Walk::value`](super::Walk::value). That memory must hold the largest batch. Each `forward`, `evaluate` and `predict` that
    /// computes the value fills it from its start.
    pub fn keep_in<T>(self, name: impl Into<String>, memory: &OwnMemory<T>) -> Self
    where
        T: AsRef<[f32]> + AsMut<[f32]> + Send + Sync + 'static,
    {
        self.with(|options| options.lent.push((name.into(), Arc::new(memory.clone()) as Arc<dyn AnyOwnMemory>)))
    }
}

impl<K: Kind> Session<K> {
    /// Calls `read` with the memory that was given to [`keep_in`](SessionBuilder::keep_in) for `name`.
    pub fn read_own_memory<T>(&self, name: &str, read: impl FnOnce(&[f32]) -> T) -> Result<T> {
        let Model { engine, passes, .. } = &*self.built.model;
        let (value, weights) = (find(&passes.graph.0, name)?, engine.weights.read());
        let position = passes.lent.iter().position(|&own| own == value);
        let of_value = position.map(|own| &engine.executor.arenas.all()[engine.settings().devices.len() + own]);
        match of_value.or(weights.entry(name).map(|entry| &entry.buffer)).filter(|buffer| buffer.is_lent()) {
            Some(buffer) => buffer.floats().map(read),
            None => bail!(Name, "`{name}` is not in memory of your own: give that to the builder's `keep_in`"),
        }
    }
}

fn find(graph: &GraphData, name: &str) -> Result<ValueId> {
    names::find_value(graph, &names::distinct(&graph.nodes), name)
}

impl Options {
    /// The values of `graph` that nodes compute into the caller's memory.
    pub(super) fn lent_values(&self, graph: &GraphData) -> Result<Vec<ValueId>> {
        let is_on_host = self.settings.devices.iter().all(|device| device.accelerator().is_none());
        ensure!(
            self.lent.is_empty() || (is_on_host && self.parallel.is_none()),
            Setting,
            "only a session on a CPU that is not `parallel` can keep a tensor in your memory: leave out `keep_in`"
        );
        let mut values = Vec::new();
        for (name, _) in &self.lent {
            let value = find(graph, name)?;
            let is_plain_weight =
                |source: &Source| matches!(source.kind, SourceKind::Weight(_)) && source.held.is_none();
            ensure!(
                graph.values[value].largest.element() == ElementType::F32
                    && graph.source_of(value).is_none_or(is_plain_weight),
                Setting,
                "`{name}` cannot be kept in your memory: name a weight, an output or a layer's result that is held as f32"
            );
            ensure!(!values.contains(&value), Setting, "`{name}` is given memory twice: keep one `keep_in`");
            values.push(value);
        }
        values.retain(|&value| graph.source_of(value).is_none());
        Ok(values)
    }

    /// Allocates planned models, each using the memory that the caller lent through its options. If that fails, the
    /// lent memory goes back to the caller.
    pub fn allocate<'a>(all: impl Iterator<Item = &'a Self>, models: &mut [Box<Model>], purpose: &str) -> Result<()> {
        let lent = all.zip(&mut *models).try_for_each(|(options, model)| options.lend(model));
        let allocated = lent.and_then(|()| allocation::allocate(models, purpose));
        models.iter().for_each(|model| model.engine.weights.write().lent.clear());
        allocated
    }

    fn lend(&self, Model { engine, passes, .. }: &mut Model) -> Result<()> {
        for (name, lender) in &self.lent {
            let Some((buffer, has_values)) = lender.lend() else {
                bail!(
                    Setting,
                    "the memory for `{name}` is not there: another session has it, or it has been taken back"
                )
            };
            let (value, given) = (find(&passes.graph.0, name)?, buffer.len() / size_of::<f32>());
            let (tensor, position) =
                (&passes.graph.0.values[value].largest, passes.lent.iter().position(|&own| own == value));
            let fits = given == tensor.count() || (given > tensor.count() && position.is_some());
            ensure!(fits, Size, "`{name}` is {tensor}, so its memory needs {} floats, but has {given}", tensor.count());
            if let Some(position) = position {
                engine.executor.arenas.set(engine.executor.settings.devices.len() + position, buffer);
                continue;
            }
            let (mut weights, source) =
                (engine.weights.write(), passes.graph.0.source_of(value).expect("it is a weight"));
            ensure!(
                weights.find(&source.name).is_none(),
                Setting,
                "the shared weights have `{name}` already: lend it to their first session"
            );
            weights.lent.insert(source.name.clone(), (buffer, has_values));
        }
        Ok(())
    }
}
