//! Why a model does not learn: the checks that an expert makes first, run on copies of a session.
//!
//! [`Session::diagnose`] gives a [`Diagnosis`], which prints as a verdict, lists its [`Finding`]s and draws itself as a page.
//! `docs/diagnosis.md` describes each check.

// What the checks share.
mod anatomy;
mod baseline;
mod batch;
mod first_step;
mod influence;
mod subject;
mod training;

// The checks.
mod activations;
mod chance;
mod future;
mod overfit;
mod rates;
mod samples;
mod scale;
mod updates;

// The results.
mod finding;
mod page;

use std::fmt;
use std::ops::RangeInclusive;

use anatomy::ModelParts;
use baseline::Baseline;
pub use finding::{Finding, Symptom};
use first_step::FirstStep;
use influence::Influence;
use subject::Subject;
use training::TrialSession;

use crate::draw::text::visible;
use crate::session::phase::rule::{HasGradient, Optimizes, Scalar};
use crate::session::phase::{Forwarded, Kind};
use crate::traced::{Trace, TracedSession};
use crate::{Element, Feed, Result, Session, Shape, Tensor};

/// What [`Session::diagnose`] has found and measured. `Display` gives the verdict in words.
#[derive(Clone, Default)]
#[must_use = "print the diagnosis, or look at its findings"]
pub struct Diagnosis {
    findings: Vec<Finding>,
    /// A sentence from each check on what it has measured.
    facts: Vec<String>,
    first_loss: f32,
    chance_loss: Option<f32>,
    sees_later_positions: Option<bool>,
    layers: Vec<scale::LayerScale>,
    activations: Vec<activations::Flatness>,
    updates: Vec<updates::Update>,
    /// The trials of training, in the order of rising rate.
    trials: Vec<training::Trial>,
    fitting_rates: Option<RangeInclusive<f32>>,
}

impl Diagnosis {
    /// What is wrong, with causes before their effects. A healthy model has none.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The loss of the batch in the next training step.
    pub fn first_loss(&self) -> f32 {
        self.first_loss
    }

    /// The loss of a guess: equal logits, or else the best prediction that is the same for all samples. `None` if the loss
    /// does not compare a prediction with a target.
    pub fn chance_loss(&self) -> Option<f32> {
        self.chance_loss
    }

    /// Whether the output at one position of a sequence depends on later positions. `None` if there is no sequence.
    pub fn sees_later_positions(&self) -> Option<bool> {
        self.sees_later_positions
    }

    /// The name of each trained weight, and the size of its next update as a share of its own size.
    pub fn updates(&self) -> impl Iterator<Item = (&str, f32)> {
        self.updates.iter().map(|update| (update.weight.as_str(), update.share))
    }

    /// The lowest and the highest rate of the default optimizer, among those tried, at which the batch was overfitted.
    pub fn fitting_rates(&self) -> Option<RangeInclusive<f32>> {
        self.fitting_rates.clone()
    }

    fn of(subject: &Subject) -> Result<Self> {
        let (anatomy, mut trainee) = (&ModelParts::of(subject), TrialSession::of(subject)?);
        let first = &FirstStep::take(subject, anatomy, &mut trainee)?;
        let mut diagnosis = Self { first_loss: first.loss, ..Self::default() };
        match &first.failure {
            Some(error) => {
                diagnosis.findings.push(Finding::general(Symptom::NotFinite, error.to_string()));
                diagnosis.facts.push("The first step fails, so the model could not be trained.".to_owned());
                scale::check(subject, anatomy, first, &mut diagnosis);
            }
            None => {
                let (baseline, mut influence) =
                    (Baseline::of(&subject.batch, subject, anatomy), Influence::new(subject, anatomy, first)?);
                chance::check(subject, anatomy, baseline, &mut diagnosis);
                samples::check(subject, anatomy, &mut influence, &mut diagnosis);
                future::check(subject, anatomy, first, &mut influence, &mut diagnosis);
                scale::check(subject, anatomy, first, &mut diagnosis);
                activations::check(subject, anatomy, first, &mut diagnosis);
                updates::check(subject, &mut trainee, &mut diagnosis)?;
                rates::check(subject, baseline, &mut trainee, &mut diagnosis)?;
                overfit::check(subject, anatomy, baseline, &mut trainee, &mut diagnosis)?;
            }
        }
        diagnosis.findings.sort_by_key(|finding| finding.symptom as usize);
        Ok(diagnosis)
    }

    /// The first line of the verdict.
    fn headline(&self) -> String {
        match self.findings.len() {
            0 => "Nothing wrong was found.".to_owned(),
            1 => "One thing is wrong.".to_owned(),
            count => format!("{count} things are wrong. The first may be the cause of the others."),
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.headline())?;
        self.findings.iter().try_for_each(|finding| writeln!(f, "- {finding}"))?;
        write!(f, "Measured:")?;
        self.facts.iter().try_for_each(|fact| write!(f, "\n- {}", visible(fact)))
    }
}

impl fmt::Debug for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<K: Kind> Session<K> {
    /// Looks for the reasons why the model might not learn, on one batch of ordinary data.
    ///
    /// It trains copies on the batch at several rates, which takes as long as one or two thousand steps. The session's
    /// weights, states, optimizer, count of steps and random streams stay as they are.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// use slotgrad::diagnose::Symptom;
    /// axes!(Batch, Feature, Class);
    /// let g = GraphBuilder::new();
    /// let (input, x) = g.input("x", (Batch.up_to(8), Feature.of(2)));
    /// let (labels, y) = g.index_input("y", (Batch.up_to(8),));
    /// let loss = x.linear("fc", Class.of(2)).cross_entropy(Class, y).output();
    /// let session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(1e-7)).build()?;
    ///
    /// let feed = Feed::new().with(input, &[1.0, 0.0, 0.0, 1.0]).with(labels, &[0i64, 1]);
    /// let diagnosis = session.diagnose(&feed)?;
    /// assert!(diagnosis.findings().iter().any(|finding| finding.symptom == Symptom::RateTooLow));
    /// # Result::<()>::Ok(())
    /// ```
    pub fn diagnose(&self, feed: &Feed<'_>) -> Result<Diagnosis>
    where
        K: Optimizes,
    {
        Diagnosis::of(&Subject::of_model(&self.built.model, feed)?)
    }
}

impl TracedSession {
    /// [`Session::diagnose`] for the step that `loss` records. It is recorded once, so every trial takes the same branches.
    /// Weights that the session does not have yet are created, as by any trace.
    #[track_caller]
    pub fn diagnose<S: Scalar + Shape, E: HasGradient + Element>(
        &mut self,
        loss: impl for<'s> FnOnce(&Trace<'s, Forwarded>) -> Result<Tensor<'s, S, E>>,
    ) -> Result<Diagnosis> {
        Diagnosis::of(&self.record_aside(loss, Subject::of_trace)?)
    }
}

/// A number with three significant digits, such as `2.31`, `0.00100` or `1.20e-7`.
fn number(value: impl Into<f64>) -> String {
    match value.into() {
        value if value == 0.0 || !value.is_finite() => value.to_string(),
        value if (9.995e-4..1e5).contains(&value.abs()) => {
            format!("{value:.*}", (2.0 - (value.abs() * 1.0005).log10().floor()).max(0.0) as usize)
        }
        value => format!("{value:.2e}"),
    }
}

/// The root of the mean square of the finite values.
fn root_mean_square(values: impl IntoIterator<Item = f32>) -> f64 {
    let finite = values.into_iter().filter(|value| value.is_finite());
    let (sum, count) = finite.fold((0.0, 0usize), |(sum, count), value| (sum + f64::from(value).powi(2), count + 1));
    (sum / count.max(1) as f64).sqrt()
}
