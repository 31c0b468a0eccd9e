//! Records a step without taking it, so that another part of the library can examine its whole graph.

use super::{Trace, TracedSession, values};
use crate::engine::{Engine, Freezing};
use crate::graph::draft::check_rules;
use crate::graph::{GraphData, ValueId};
use crate::session::phase::Forwarded;
use crate::{Element, Result, Shape, Tensor};

/// A trace up to its loss, and the session as it stands before that step.
pub(crate) struct Recorded<'a> {
    pub trace: &'a GraphData,
    pub loss: ValueId,
    /// The constants that were given as data.
    pub data: &'a [ValueId],
    pub engine: &'a Engine,
    pub freezing: &'a Freezing,
}

impl TracedSession {
    /// Records `loss`, creates the weights that are new, and calls `look`. The trace does not count as a discarded
    /// step, even if it reads values. So the random streams stay as they are, and it causes no warning.
    #[track_caller]
    pub(crate) fn record_aside<S: Shape, E: Element, T>(
        &mut self,
        loss: impl for<'s> FnOnce(&Trace<'s, Forwarded>) -> Result<Tensor<'s, S, E>>,
        look: impl FnOnce(Recorded<'_>) -> Result<T>,
    ) -> Result<T> {
        let counts = self.tracer().with_engine(|engine, _| Ok(engine.counts))?;
        let review = self.tracer().review.take();
        let looked = self.trace().and_then(|step| {
            let loss = loss(&step)?;
            step.graph().check_penalties();
            values::with_scalar(step.graph(), loss.erase(), "a loss", |tracer, trace, loss| {
                tracer.catch_up(trace).and_then(|()| check_rules(trace))?;
                let data = &tracer.step.data.clone();
                tracer.with_engine(|engine, declarations| {
                    engine.counts = counts;
                    look(Recorded { trace, loss, data, engine, freezing: &declarations.freezing })
                })
            })
        });
        self.tracer().pipeline.idle().engine.counts = counts;
        self.tracer().review = review;
        looked
    }
}
