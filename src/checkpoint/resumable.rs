//! What checkpoints need of a session that trains, static or traced.

use super::description;
use super::progress::{Progress, RunSettings};
use crate::engine::{Engine, Freezing};
use crate::ranks::Mesh;
use crate::session::phase::Kind;
use crate::session::phase::rule::Optimizes;
use crate::traced::TracedSession;
use crate::{Graph, Result, Session, Weights};

#[diagnostic::on_unimplemented(
    message = "only a session that trains has checkpoints",
    note = "build it with an optimizer, or keep just its weights with `save`"
)]
pub(crate) trait Resumable {
    /// The store of weights, and a graph that declares the session's weights and states in it.
    fn model(&self) -> Result<(Weights, Graph)>;

    /// The ranks that train it.
    fn mesh(&self) -> &Mesh;

    /// How far the session has come, once the steps that are under way have run.
    fn progress(&self) -> Result<Progress>;

    /// Calls `read` with an engine whose optimizers have the state of every weight that is not frozen.
    fn inspect<T>(&self, read: impl FnOnce(&Engine) -> Result<T>) -> Result<T>;

    /// Like `inspect`, but `change` may modify the engine.
    fn modify(&mut self, change: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()>;

    fn set_freezing(&mut self, freezing: Freezing) -> Result<()>;

    /// Makes the weights and states of `graph` that a traced session has not declared yet.
    fn declare(&mut self, _graph: &Graph) -> Result<()> {
        Ok(())
    }
}

impl<K: Kind + Optimizes> Resumable for Session<K> {
    fn model(&self) -> Result<(Weights, Graph)> {
        Ok((self.weights().clone(), self.graph().clone()))
    }

    fn mesh(&self) -> &Mesh {
        &self.built.model.engine.settings().mesh
    }

    fn progress(&self) -> Result<Progress> {
        let (model, engine, objective) =
            (&self.built.model, &self.built.model.engine, self.built.model.passes.objective());
        let mut outputs = model.graph().outputs.iter().zip(&model.whole.0.outputs);
        let loss = outputs.find(|((_, own), _)| objective.is_some_and(|objective| objective.value == *own));
        let mut lines = description::model(&model.whole.0, loss.expect("the loss is an output").1.1)?;
        lines.extend(description::groups(engine.optimizers(), &model.whole));
        Progress::of(engine, RunSettings::new(engine, lines, model.freezing.clone())?)
    }

    fn inspect<T>(&self, read: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        read(&self.built.model.engine)
    }

    fn modify(&mut self, change: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()> {
        self.built.model.allocate().and_then(|()| change(&mut self.built.model.engine))
    }

    fn set_freezing(&mut self, freezing: Freezing) -> Result<()> {
        Session::set_freezing(self, freezing)
    }
}

impl Resumable for TracedSession {
    fn model(&self) -> Result<(Weights, Graph)> {
        Ok((self.weights().clone(), self.declared()?))
    }

    fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    fn progress(&self) -> Result<Progress> {
        let mut tracer = self.tracer();
        let declared = tracer.declared_model.as_ref().map(|(nodes, count)| (description::layers(nodes), *count));
        tracer.with_engine(|engine, declarations| {
            let mut run = RunSettings::new(engine, Vec::new(), declarations.freezing.clone())?;
            if let Some((layers, count)) = declared {
                run.layers =
                    Some([layers?, description::groups(engine.optimizers(), &declarations.graph(0..count)?)].concat());
            }
            let later = Some(declarations.start_run()).filter(|ids| !ids.is_empty());
            run.later_weights = later.map(|ids| declarations.graph(ids)?.to_json()).transpose()?;
            Progress::of(engine, run)
        })
    }

    fn inspect<T>(&self, read: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        self.with_all_states(|engine| read(engine))
    }

    fn modify(&mut self, change: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()> {
        let changed = self.with_all_states(|engine| {
            change(engine).map(|()| (engine.optimizers().rates.clone(), engine.counts.evaluations))
        });
        let tracer = &mut *self.tracer();
        changed.map(|changed| (tracer.rates, tracer.evaluations) = changed)
    }

    fn set_freezing(&mut self, freezing: Freezing) -> Result<()> {
        self.tracer().set_freezing(freezing)
    }

    fn declare(&mut self, graph: &Graph) -> Result<()> {
        self.tracer()
            .with_engine(|engine, declarations| declarations.declare(engine, &graph.0, engine.settings().drawing))
    }
}

impl TracedSession {
    /// Calls `work` with an engine whose current update is that of all weights which are not frozen.
    fn with_all_states<T>(&self, work: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        self.tracer().with_engine(|engine, declarations| {
            let (Engine { executor, optimizers, .. }, mut ids) = (&mut *engine, Vec::new());
            executor.parameters.list(&mut ids, |_| true);
            ids.retain(|&id| declarations.is_trained(id));
            optimizers.iter_mut().filter(|_| !ids.is_empty()).try_for_each(|own| own.select(executor, &ids))?;
            work(engine)
        })
    }
}
