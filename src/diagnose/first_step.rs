//! The values and the gradients of the session's next step.

use super::anatomy::ModelParts;
use super::root_mean_square;
use super::subject::Subject;
use super::training::TrialSession;
use crate::device::Watch;
use crate::error::ensure;
use crate::{Array, Error, ErrorKind, Result};

pub(super) struct FirstStep {
    pub loss: f32,
    /// The elements of each value that the loss is computed from. `None` for the others, and for those that exist only
    /// inside a loop.
    pub values: Vec<Option<Array>>,
    /// For each value that is a layer's output, the Euclidean norm of its gradient.
    pub gradient_norms: Vec<Option<f64>>,
    /// Why the step cannot be completed: a number is not finite.
    pub failure: Option<Error>,
}

impl FirstStep {
    pub fn take(subject: &Subject, anatomy: &ModelParts<'_>, trainee: &mut TrialSession<'_>) -> Result<Self> {
        let count = subject.data().values.len();
        let mut step =
            Self { loss: f32::NAN, values: vec![None; count], gradient_norms: vec![None; count], failure: None };
        // At the rate 0 the update only checks the gradients.
        trainee.reset(0.0)?;
        match step.walk(subject, anatomy, trainee) {
            Err(error) if error.kind() == ErrorKind::NonFinite => {
                let mut watched = TrialSession::watched(subject, Watch::Nan)?;
                watched.reset(0.0)?;
                step.failure = Some(watched.try_step(&subject.batch).err().unwrap_or(error));
            }
            walked => walked?,
        }
        Ok(step)
    }

    fn walk(&mut self, subject: &Subject, anatomy: &ModelParts<'_>, trainee: &mut TrialSession<'_>) -> Result<()> {
        let (graph, feed) = (subject.data(), subject.batch.feed(&subject.graph));
        let mut walk = trainee.session.walk(&feed)?;
        walk.0.finish_pass(false)?;
        let needed = graph.ancestors([subject.loss], false);
        for value in
            (0..needed.len()).filter(|&value| needed[value] && (anatomy.is_fed[value] || value == subject.loss))
        {
            self.values[value] = if_computed(walk.0.read_value(value, "", false))?;
        }
        self.loss = self.values[subject.loss].as_ref().map_or(f32::NAN, |loss| loss[0]);

        let mut walk = walk.backward()?;
        walk.0.finish_pass(true)?;
        for value in anatomy.layers.iter().filter_map(|layer| layer.outputs().next()) {
            let norm = |gradient: Array| root_mean_square(gradient.iter().copied()) * (gradient.len() as f64).sqrt();
            self.gradient_norms[value] = if_computed(walk.0.read_value(value, "", true))?.map(norm);
        }
        let (is_skipped, fix) = (walk.update()?.finish()?.is_skipped()?, "feed one of ordinary data");
        ensure!(!is_skipped, Feed, "no sample of this batch counts toward the loss, so it cannot be diagnosed: {fix}");
        Ok(())
    }
}

fn if_computed(read: Result<Array>) -> Result<Option<Array>> {
    match read {
        Err(error) if matches!(error.kind(), ErrorKind::Feed | ErrorKind::Graph) => Ok(None),
        read => read.map(Some),
    }
}
