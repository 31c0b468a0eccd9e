//! What a trainer needs of its session, static or traced, beyond what checkpoints do.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::checkpoint::Resumable;
use crate::review::Review;
use crate::session::phase::rule::Optimizes;
use crate::session::phase::{Kind, Traced, Training, UpdateInBackward};
use crate::traced::TracedSession;
use crate::{Result, Session};

const REVIEWED: &str = "a session with an optimizer has its checks";

/// The kinds of session that have an optimizer.
#[diagnostic::on_unimplemented(
    message = "only a training session has a loss, an optimizer and a learning rate",
    note = "build one with `Session::builder(graph).loss(..).optimizer(..)`"
)]
pub trait SessionKind {
    type Session;
}

impl SessionKind for Training {
    type Session = Session<Self>;
}

impl SessionKind for UpdateInBackward {
    type Session = Session<Self>;
}

impl SessionKind for Traced {
    type Session = TracedSession;
}

/// A session of the kind `K`.
#[diagnostic::on_unimplemented(
    message = "this trainer cannot train a `{Self}`",
    note = "the session needs an optimizer, and a traced one is judged with `validate_traced` in place of `validate`"
)]
pub(super) trait Trainable<K>: Resumable {
    /// Notes how far the session has come, and its learning rates. It does not wait for the steps that are under way.
    fn bookmark(&self) -> Bookmark;

    /// Whether it has completed a step since the bookmark, once those that are under way have run.
    fn has_stepped_since(&mut self, bookmark: &Bookmark) -> bool;

    /// Goes back to the rates of a bookmark.
    fn reset_rates(&mut self, bookmark: &Bookmark) -> Result<()>;

    /// The checks that warn of likely mistakes.
    fn review(&self) -> Arc<Review>;
}

/// How far a session has come, and its rates there.
pub(super) struct Bookmark {
    /// The steps of a static session, or the traces of a traced one.
    count: u64,
    rates: SmallVec<[f32; 4]>,
}

impl Bookmark {
    /// The same place, with all rates multiplied by `factor`.
    pub fn scaled(mut self, factor: f32) -> Self {
        self.rates.iter_mut().for_each(|rate| *rate *= factor);
        self
    }
}

impl<K: Kind + Optimizes> Trainable<K> for Session<K> {
    fn bookmark(&self) -> Bookmark {
        Bookmark { count: self.steps(), rates: self.built.model.engine.optimizers().rates[..].into() }
    }

    fn has_stepped_since(&mut self, bookmark: &Bookmark) -> bool {
        // The trainer has an error already, so these are ignored. It only needs the count of steps to leave out those
        // that a fault has discarded.
        _ = self.device().wait();
        _ = self.built.model.engine.recover();
        self.steps() > bookmark.count
    }

    fn reset_rates(&mut self, bookmark: &Bookmark) -> Result<()> {
        bookmark.rates.iter().enumerate().try_for_each(|(group, &rate)| self.set_group_rate(group, rate))
    }

    fn review(&self) -> Arc<Review> {
        self.built.reviewed.as_ref().expect(REVIEWED).review.clone()
    }
}

impl Trainable<Traced> for TracedSession {
    fn bookmark(&self) -> Bookmark {
        let tracer = self.tracer();
        Bookmark { count: tracer.traces(), rates: tracer.rates[..].into() }
    }

    fn has_stepped_since(&mut self, bookmark: &Bookmark) -> bool {
        self.tracer().has_stepped_after(bookmark.count)
    }

    fn reset_rates(&mut self, bookmark: &Bookmark) -> Result<()> {
        bookmark.rates.iter().enumerate().try_for_each(|(group, &rate)| self.set_group_rate(group, rate))
    }

    fn review(&self) -> Arc<Review> {
        self.tracer().review.clone().expect(REVIEWED)
    }
}
