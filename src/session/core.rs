//! The passes of a session, without the types that keep them in order.

use slotgrad_kernels::random::Stream;
use smallvec::SmallVec;

use super::MemoryReport;
use super::feed::{Feed, Seeds};
use super::loss::Tally;
use super::runner::{Given, Moment, Objective, PassKind, Runner};
use super::step::Report;
use super::trainer::{Clipping, Trainer};
use super::weights::Table;
use crate::Result;
use crate::error::{bail, ensure, listed};
use crate::graph::SourceKind;
use crate::graph::keys::Key;

/// The labels of the random streams that are forked from the seed.
const TRAINING_STREAM: u64 = 0;
const EVALUATION_STREAM: u64 = 1;
pub(super) const UPDATE_STREAM: u64 = 2;

const ONLY_TRAINING: &str = "only a training session's steps come here";

pub(crate) struct Core {
    pub(super) runner: Runner,
    pub(super) trainer: Option<Trainer>,
    /// `None` until the first plan has been made.
    report: Option<MemoryReport>,
    /// The steps completed, and the evaluations made.
    pub(crate) step: u64,
    evaluations: u64,
    /// Test each kernel against its duties, for the gradient checker.
    pub(crate) audit: bool,
    /// The weights' version when the open step began, and the run-time values of its latest forward.
    version: u64,
    moment: Moment,
    /// The buffers are not those of the plans, since allocating them failed.
    is_unallocated: bool,
}

impl Core {
    pub(super) fn new(runner: Runner, trainer: Option<Trainer>) -> Self {
        let moment = Moment { step: 0, stream: Stream::new(0), accumulate: false, audit: false };
        Self {
            runner,
            trainer,
            report: None,
            step: 0,
            evaluations: 0,
            audit: false,
            version: 0,
            moment,
            is_unallocated: true,
        }
    }

    /// Chooses, for each weight that `prefix` names, whether it is frozen. The plans must then be made again.
    pub(super) fn mark_frozen(&mut self, prefix: &str, frozen: bool) -> Result<()> {
        let (graph, prefix) = (&self.runner.graph, prefix.strip_suffix('.').unwrap_or(prefix));
        let is_named = |name: &str| {
            prefix.is_empty() || name.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let names = || listed(graph.weights().map(|(name, _)| name));
        ensure!(
            graph.weights().any(|(name, _)| is_named(name)),
            Name,
            "no weight is named `{prefix}` or `{prefix}.*`: there are {}",
            names()
        );
        for (source, wanted) in graph.0.sources.iter().zip(&mut self.runner.differentiated) {
            if matches!(source.kind, SourceKind::Weight(_)) && is_named(&source.name) {
                *wanted = !frozen;
            }
        }
        Ok(())
    }

    /// Plans the update, and the passes at the largest sizes.
    pub(super) fn plan(&mut self) -> Result<()> {
        self.is_unallocated = true;
        self.trainer.iter_mut().try_for_each(|trainer| trainer.plan(&mut self.runner))?;
        self.runner.plan_largest()?;
        self.report = Some(MemoryReport::of(self));
        Ok(())
    }

    pub(super) fn report(&self) -> &MemoryReport {
        self.report.as_ref().expect("a core is planned before it is used")
    }

    pub(super) fn allocate(&mut self) -> Result<()> {
        if self.is_unallocated {
            self.runner.allocate()?;
            self.trainer.iter_mut().try_for_each(|trainer| trainer.allocate(&self.runner))?;
            self.is_unallocated = false;
        }
        Ok(())
    }

    /// Freezes or unfreezes weights of a session that has been built. If that fails, they stay as they were.
    pub(super) fn set_frozen(&mut self, prefix: &str, frozen: bool) -> Result<()> {
        let before = self.runner.differentiated.clone();
        self.mark_frozen(prefix, frozen)?;
        self.plan().and_then(|()| self.allocate()).or_else(|error| {
            self.runner.differentiated = before;
            self.plan().and(Err(error))
        })
    }

    /// The forward pass of a step's first micro-batch.
    pub(super) fn begin(&mut self, feed: &Feed<'_>) -> Result<()> {
        if let Some(trainer) = &mut self.trainer {
            (trainer.tally, trainer.clipping) = (Tally::default(), Clipping::NONE);
        }
        self.forward(feed, 0)
    }

    pub(super) fn accumulate(&mut self, feed: &Feed<'_>) -> Result<()> {
        let batches = self.trainer().tally.batches;
        self.forward(feed, batches)
    }

    fn forward(&mut self, feed: &Feed<'_>, batch: u64) -> Result<()> {
        self.allocate()?;
        self.runner.select(feed, PassKind::WithBackward, [])?;
        let weights = self.runner.weights.clone();
        let weights = weights.read();
        if batch == 0 {
            self.runner.load_states(&weights, true);
            self.version = self.runner.version(&weights);
        }
        let stream = Stream::new(self.runner.settings.seed).fork(TRAINING_STREAM).fork(self.step).fork(batch);
        let accumulate = self.trainer.as_ref().is_some_and(|trainer| trainer.tally.has_weight());
        self.moment = Moment { step: self.step, stream, accumulate, audit: self.audit };
        self.check_version(&weights)?;
        self.runner.run_on(&weights, self.runner.plan().forward.clone(), feed, Given::Seeds(&[]), self.moment)
    }

    fn check_version(&self, weights: &Table) -> Result<()> {
        let cause = "another session changed the shared weights in the middle of this step";
        ensure!(
            self.runner.version(weights) == self.version,
            Graph,
            "{cause}: finish one session's step before the other's"
        );
        Ok(())
    }

    pub(super) fn trainer(&mut self) -> &mut Trainer {
        self.trainer.as_mut().expect(ONLY_TRAINING)
    }

    /// The loss of the latest pass.
    pub(super) fn loss(&self) -> Result<f32> {
        let Some(trainer) = &self.trainer else { bail!(Graph, "this session has no loss: read an output with `get`") };
        match self.runner.scalar(trainer.loss) {
            Some(loss) => Ok(loss),
            None => bail!(Graph, "the loss was not computed: name it among the outputs of `evaluate`"),
        }
    }

    /// Counts the latest micro-batch, and returns the seed of its backward.
    fn seed(&mut self) -> Result<f32> {
        let denominator = self.trainer().denominator;
        let denominator = denominator.read(&self.runner);
        // The mean of no samples may be NaN, but it has no weight.
        let loss = if denominator == Some(0.0) { 0.0 } else { self.loss()? };
        ensure!(
            loss.is_finite(),
            NonFinite,
            "the loss is {loss}, so the step is discarded: check the data, or lower the learning rate"
        );
        Ok(self.trainer().tally.add(loss, denominator))
    }

    pub(super) fn backward(&mut self, feed: &Feed<'_>) -> Result<()> {
        let seed = self.seed()?;
        self.run_backward(feed, &[bytemuck::bytes_of(&seed)])
    }

    fn run_backward(&mut self, feed: &Feed<'_>, seeds: &[&[u8]]) -> Result<()> {
        let weights = self.runner.weights.clone();
        let weights = weights.read();
        self.check_version(&weights)?;
        self.runner.run_on(&weights, self.runner.plan().backward.clone(), feed, Given::Seeds(seeds), self.moment)
    }

    pub(super) fn backward_from(&mut self, feed: &Feed<'_>, seeds: &Seeds<'_>) -> Result<()> {
        let graph = &self.runner.graph.0;
        seeds.0.iter().try_for_each(|(key, _)| key.within(graph, "output").map(drop))?;
        let find = |&output: &usize| {
            let ((name, value), mut given) =
                (&graph.outputs[output], seeds.0.iter().filter(|(key, _)| key.index == output));
            let (Some((_, bytes)), None) = (given.next(), given.next()) else {
                bail!(Feed, "the output `{name}` needs one seed: add it with `with`, or `detach()` it in the graph")
            };
            let (needed, count) = (self.runner.plan().counts[*value], bytes.len() / size_of::<f32>());
            ensure!(needed == count, Feed, "the seed of the output `{name}` needs {needed} values, but has {count}");
            Ok(*bytes)
        };
        let ordered = self.runner.prepared().seeds.iter().map(find).collect::<Result<SmallVec<[_; 8]>>>()?;
        self.run_backward(feed, &ordered)?;
        self.runner.commit_states(&mut self.runner.weights.write());
        self.step += 1;
        Ok(())
    }

    pub(super) fn update(&mut self) -> Result<Report> {
        let (weights, step) = (self.runner.weights.clone(), self.step);
        self.trainer().prepare_update(step)?;
        let mut weights = weights.write();
        self.check_version(&weights)?;
        let trainer = self.trainer.as_mut().expect(ONLY_TRAINING);
        let norm = trainer.update(&self.runner, &mut weights, step)?;
        Ok(self.complete(&mut weights, norm))
    }

    pub(super) fn backward_and_update(&mut self, feed: &Feed<'_>) -> Result<Report> {
        let (seed, weights, step) = (self.seed()?, self.runner.weights.clone(), self.step);
        self.trainer().prepare_update(step)?;
        let mut weights = weights.write();
        self.check_version(&weights)?;
        let trainer = self.trainer.as_mut().expect(ONLY_TRAINING);
        let (mut start, mut squares) = (self.runner.plan().backward.start, 0.0);
        for completion in 0..self.runner.plan().completions.len() {
            let end = self.runner.plan().completions[completion].end;
            self.runner.run_on(&weights, start..end, feed, Given::Seeds(&[bytemuck::bytes_of(&seed)]), self.moment)?;
            squares += f64::from(trainer.update_one(&self.runner, &mut weights, completion, step)?).powi(2);
            start = end;
        }
        Ok(self.complete(&mut weights, squares.sqrt() as f32))
    }

    fn complete(&mut self, weights: &mut Table, gradient_norm: f32) -> Report {
        self.runner.commit_states(weights);
        self.step += 1;
        let trainer = self.trainer();
        Report { loss: trainer.tally.loss(), gradient_norm, rate: trainer.rate() }
    }

    /// Computes `outputs` in evaluation mode: into the arena, or the one of them into `buffer`.
    pub(super) fn evaluate(
        &mut self,
        feed: &Feed<'_>,
        outputs: impl IntoIterator<Item = Key>,
        buffer: Option<&mut [u8]>,
    ) -> Result<()> {
        self.allocate()?;
        self.runner.select(
            feed,
            if buffer.is_some() { PassKind::IntoBuffer } else { PassKind::Evaluation },
            outputs,
        )?;
        if let (Some(buffer), [output]) = (&buffer, &self.runner.plan().outputs[..]) {
            let each = self.runner.graph.0.values[output.value].largest.element().bytes();
            let (needed, given) = (output.region.len / each, buffer.len() / each);
            ensure!(
                needed == given,
                Feed,
                "the output has {needed} values, for {:?}, but its buffer has {given}",
                output.sizes
            );
        }
        let weights = self.runner.weights.clone();
        let weights = weights.read();
        // An inference session carries its state from call to call. Elsewhere an evaluation leaves no trace.
        self.runner.load_states(&weights, !matches!(self.runner.settings.objective, Objective::None));
        let stream = Stream::new(self.runner.settings.seed).fork(EVALUATION_STREAM).fork(self.evaluations);
        self.evaluations += 1;
        let moment = Moment { step: self.step, stream, accumulate: false, audit: self.audit };
        self.runner.run_on(
            &weights,
            self.runner.plan().forward.clone(),
            feed,
            buffer.map_or(Given::Seeds(&[]), Given::Output),
            moment,
        )
    }
}
