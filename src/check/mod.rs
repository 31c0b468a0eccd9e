//! The checker of kernels. It compares backward with finite differences of forward, and a kernel with its operator's
//! [definition](crate::Define).
//!
//! ```
//! use slotgrad::check::{self, Operand};
//! use slotgrad::ops::Linear;
//!
//! let operands = [("x", Operand::normal([3, 4])), ("weight", Operand::normal([2, 4]))];
//! check::operator(Linear, &operands)?;
//! check::definition(Linear, &operands)?;
//! # slotgrad::Result::<()>::Ok(())
//! ```
//!
//! A wrong gradient is an error that names the tensor, the element and both values. So is a kernel that leaves part
//! of an output or a gradient unwritten, or that overwrites a gradient to which it should add.
//!
//! An element counts as agreed only if finite differences have measured its slope well enough to tell. Far from the
//! outputs of a deep network, rounding hides it. The checker then looks at the result of every layer instead, where a
//! wrong backward still shows.
//!
//! Finite differences see every path from a tensor to an output. They therefore disagree with backward, rightly, about
//! a tensor that reaches the outputs both directly and through `detach`.

mod definitions;
mod differences;
mod first_use;
mod operand;
mod probe;
mod taps;

use differences::{Margins, Verdict};
pub use operand::Operand;
use probe::{Probe, Subject};
use slotgrad_kernels::random::Stream;

use crate::error::{bail, ensure};
use crate::session::options::Options;
use crate::session::phase::Gradient;
use crate::task::layout::Layout;
use crate::task::{DynOperator, Mode};
use crate::{Device, Feed, Graph, Result, Session, Weights};

/// [`Checker::graph`] with the default settings.
pub fn graph(graph: &Graph, feed: &Feed<'_>) -> Result<Coverage> {
    Checker::new().graph(graph, feed)
}

/// [`Checker::operator`] with the default settings.
pub fn operator(operator: impl Into<DynOperator>, operands: &[(&str, Operand)]) -> Result<Coverage> {
    Checker::new().operator(operator, operands)
}

/// [`Checker::definition`] with the default settings.
pub fn definition(operator: impl Into<DynOperator>, operands: &[(&str, Operand)]) -> Result<()> {
    Checker::new().definition(operator, operands)
}

/// The settings of a check.
#[derive(Clone, Debug)]
#[must_use]
pub struct Checker {
    device: Option<Device>,
    mode: Mode,
    seed: u64,
    samples: usize,
    tolerance: Option<f32>,
    weights: Weights,
    /// Set for the automatic check at a kernel's first use. Nobody has asked for that or chosen its values, so whatever
    /// is in doubt passes.
    is_lenient: bool,
}

/// How many elements a check that passed has compared, over all its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Coverage {
    /// Those whose gradient agrees with the finite differences.
    pub agreed: usize,
    /// Those about which finite differences say too little: they lie on a kink, or rounding hides the slope. No
    /// fault was found in them at the results of the layers in between either.
    pub undecided: usize,
}

/// The elements of a weight or an input about which the graph's own outputs say too little.
struct Undecided {
    name: String,
    positions: Vec<usize>,
    /// Those of them whose gradient is exactly 0.
    zeros: Vec<usize>,
}

/// Values that replace the first ones of a weight or a state.
type Start<'a> = [(String, &'a [f32])];

impl Checker {
    /// Checks 48 elements of each tensor to within 0.5%, in training mode, on the interpreter and the tuned CPU.
    pub fn new() -> Self {
        Self {
            device: None,
            mode: Mode::Training,
            seed: 0,
            samples: 48,
            tolerance: None,
            weights: Weights::new(),
            is_lenient: false,
        }
    }

    /// Checks on this device alone.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The mode in which the graph runs.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Decides the weights, the random draws, the gradients of the outputs, and which elements are sampled.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many elements of each tensor to check at most. Each costs two forward passes, or some more near a kink.
    pub fn samples(self, samples: usize) -> Self {
        Self { samples, ..self }
    }

    /// The share by which a result may be off. The default is 0.5% against finite differences, and 0.01% of a tensor's
    /// largest element against a definition.
    pub fn tolerance(self, tolerance: f32) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Checks at a copy of these weights and states, rather than at their first values.
    pub fn weights(self, weights: &Weights) -> Self {
        Self { weights: weights.clone(), ..self }
    }

    /// Checks the gradients of the weights, and of the `f32` inputs in `feed`, over all outputs that `feed` allows.
    ///
    /// ```
    /// # use slotgrad::{check::Checker, prelude::*};
    /// axes!(Batch, Feature, Hidden);
    /// let g = GraphBuilder::new();
    /// let (input, x) = g.input("x", (Batch.up_to(8), Feature.of(2)));
    /// x.linear("fc", Hidden.of(3)).tanh().output();
    /// let feed = Feed::new().with(input, &[0.5, -1.0]);
    /// let coverage = Checker::new().device(Device::interpreter()).graph(&g.build()?, &feed)?;
    /// assert_eq!(coverage.agreed, 2 + 6 + 3);
    /// # Result::<()>::Ok(())
    /// ```
    pub fn graph(&self, graph: &Graph, feed: &Feed<'_>) -> Result<Coverage> {
        self.run(graph, feed, &[])
    }

    /// Checks one operator, with an operand for each slot that is to be bound. Name a variadic slot once for each of
    /// its tensors.
    pub fn operator(&self, operator: impl Into<DynOperator>, operands: &[(&str, Operand)]) -> Result<Coverage> {
        let operator = operator.into();
        let signature = operator.signature();
        ensure!(
            signature.is_differentiable(),
            Graph,
            "`{}` has no backward, so there is nothing to check",
            signature.name()
        );
        let (graph, start) = operand::graph(operator, operands)?;
        self.run(&graph, &Feed::new(), &start)
    }

    fn run(&self, graph: &Graph, feed: &Feed<'_>, start: &Start<'_>) -> Result<Coverage> {
        ensure!(self.samples > 0, Setting, "`samples(0)` would check nothing: give at least 1");
        self.check_tolerance()?;
        let devices = match &self.device {
            Some(device) => vec![device.clone()],
            None => vec![Device::interpreter(), Device::cpu()?],
        };
        let (mut coverage, tapped, outputs) = (Coverage::default(), taps::tapped(graph), graph.0.outputs.len());
        for device in &devices {
            let probe = |graph| Probe::new(self, graph, outputs, feed, start, device);
            let undecided = self.compare(probe(graph)?, &mut coverage)?;
            if !undecided.is_empty() {
                self.look_closer(probe(&tapped)?, &undecided, &mut coverage)?;
            }
        }
        Ok(coverage)
    }

    fn check_tolerance(&self) -> Result<()> {
        let Some(tolerance) = self.tolerance else { return Ok(()) };
        ensure!(tolerance > 0.0 && tolerance < 1.0, Setting, "the tolerance is {tolerance}: give one between 0 and 1");
        Ok(())
    }

    /// A session of `graph` that runs each operator by itself, with the checker's weights and those of `start`.
    fn session(&self, graph: &Graph, device: &Device, start: &Start<'_>) -> Result<Session<Gradient>> {
        let builder = Session::gradient(graph.clone()).device(device.clone()).optimizations(&[]);
        let options = Options { tries_kernels: false, ..*builder.mode(self.mode).seed(self.seed).0 };
        let mut session = Session::trial(options)?;
        let own = session.weights().names();
        for name in self.weights.names().iter().filter(|name| own.contains(name)) {
            session.set_weight(name, &self.weights.get(name)?)?;
        }
        start.iter().try_for_each(|(name, values)| session.set_weight(name, values))?;
        Ok(session)
    }

    /// Counts the sampled elements that agree, and gives the others.
    fn compare(&self, mut probe: Probe<'_, '_>, coverage: &mut Coverage) -> Result<Vec<Undecided>> {
        let subjects = probe.subjects()?;
        let has_elements = subjects.is_empty() || subjects.iter().any(|subject| !subject.values.is_empty());
        ensure!(
            has_elements,
            Setting,
            "all that has a gradient is empty, so nothing would be checked: give larger sizes"
        );
        let (overall, mut undecided) = (largest_gradient(&subjects), Vec::new());
        for mut subject in subjects {
            let sampled = Vec::from_iter(self.sample(&subject.name, subject.values.len()));
            let positions = self.undecided(&mut probe, &mut subject, &sampled, overall)?;
            coverage.agreed += sampled.len() - positions.len();
            if !positions.is_empty() {
                let zeros = positions.iter().copied().filter(|&at| subject.gradient[at] == 0.0).collect();
                undecided.push(Undecided { name: subject.name, positions, zeros });
            }
        }
        Ok(undecided)
    }

    /// Checks the `undecided` elements again, with the result of every layer as an output, and adds them to the
    /// `coverage`.
    ///
    /// A wrong gradient found here is an error. An element that agrees here stays undecided, since the nearest layers
    /// outweigh the rest of its way to the real outputs. Only a gradient of 0 can be confirmed, by seeing that the
    /// element's effect ends on that way.
    fn look_closer(&self, mut probe: Probe<'_, '_>, undecided: &[Undecided], coverage: &mut Coverage) -> Result<()> {
        let subjects = probe.subjects()?;
        let overall = largest_gradient(&subjects);
        for mut subject in subjects {
            let Some(Undecided { positions, zeros, .. }) = undecided.iter().find(|own| own.name == subject.name) else {
                continue;
            };
            if probe.has_taps() {
                // A layer may have no derivative at an element that the real outputs do not use.
                let finite = Vec::from_iter(positions.iter().copied().filter(|&at| subject.gradient[at].is_finite()));
                self.undecided(&mut probe, &mut subject, &finite, overall)
                    .map_err(|error| error.within("with the result of every layer as an output"))?;
            }
            let mut unused = 0;
            for &position in zeros {
                unused += usize::from(probe.is_unused(&mut subject, position)?);
            }
            coverage.agreed += unused;
            coverage.undecided += positions.len() - unused;
        }
        Ok(())
    }

    /// Checks the elements at `positions`, and returns those that are undecided. A wrong gradient is an error.
    fn undecided(
        &self,
        probe: &mut Probe<'_, '_>,
        subject: &mut Subject,
        positions: &[usize],
        overall: f64,
    ) -> Result<Vec<usize>> {
        let (typical, mut undecided) = (root_mean_square(&subject.gradient), Vec::new());
        let judge = |probe: &mut Probe<'_, '_>, subject: &mut Subject, position: usize| {
            let (value, claimed) = (subject.values[position], subject.gradient[position].into());
            let margins = self.margins(claimed, typical, overall);
            differences::judge(value, claimed, margins, |moved| probe.change(subject, position, moved))
        };
        let may_be_chance = self.is_lenient || probe.has_many_kinks();
        for &position in positions {
            let (value, claimed) = (subject.values[position], subject.gradient[position]);
            // Among thousands of kinks, now and then one lies on each side of a value, nearer than the shortest step,
            // and the two feign another slope. A wrong backward is still wrong a little further on.
            let is_chance = |probe: &Probe<'_, '_>, subject: &Subject| -> Result<bool> {
                for moved in [1.0, -1.0].map(|side| value + side * value.abs().max(1.0) / 512.0) {
                    let verdict = probe.nearby(subject, position, moved, |probe, own| judge(probe, own, position))?;
                    if matches!(verdict, Some(Verdict::Differs(_))) {
                        return Ok(false);
                    }
                }
                Ok(true)
            };
            match judge(probe, subject, position)? {
                Verdict::Agrees => {}
                Verdict::Undecided => undecided.push(position),
                Verdict::Differs(_) if claimed.is_finite() && may_be_chance && is_chance(probe, subject)? => {
                    undecided.push(position)
                }
                Verdict::Differs(slope) => bail!(
                    Kernel,
                    "the gradient of `{}{:?}` is wrong: backward gives {claimed}, but finite differences give {} \
                     (where it holds {value}, on the {:?}); it is read by {}",
                    subject.name,
                    Layout::row_major(&subject.sizes).coordinates(position),
                    slope as f32,
                    probe.device,
                    subject.readers
                ),
            }
        }
        Ok(undecided)
    }

    /// The margins for a gradient that backward has `claimed`. `typical` is the root mean square of the gradients in
    /// the same tensor, and `overall` is the largest such figure of any tensor.
    fn margins(&self, claimed: f64, typical: f64, overall: f64) -> Margins {
        // A gradient far smaller than its neighbours may be a sum of terms that cancel, with their rounding errors. That
        // keeps it from being called wrong. To be called right, it must be measured well enough to tell its sign.
        let tolerance = f64::from(self.tolerance.unwrap_or(5e-3));
        let share_of = |least: f64| tolerance * claimed.abs().max(least);
        let agreement = share_of(0.05 * typical).min(claimed.abs() * tolerance.max(0.25));
        let resolution = if claimed == 0.0 { share_of(typical) } else { agreement };
        let refutation = share_of(0.05 * typical + 2e-3 * overall + 2e-4);
        Margins { agreement, resolution, refutation, at_every_step: self.is_lenient }
    }

    /// The positions to check among `count` elements: the first and the last, where loops go wrong most often, and a
    /// random one from each stretch between them.
    fn sample(&self, name: &str, count: usize) -> impl Iterator<Item = usize> + use<> {
        let (stream, samples) = (Stream::new(self.seed).named("samples").named(name), self.samples.min(count));
        (0..samples).map(move |index| match index {
            0 => 0,
            _ if index + 1 == samples => count - 1,
            _ => {
                let (start, end) = (index * count / samples, (index + 1) * count / samples);
                start + stream.bits(index as u64) as usize % (end - start)
            }
        })
    }
}

impl Default for Checker {
    fn default() -> Self {
        Self::new()
    }
}

fn largest_gradient(subjects: &[Subject]) -> f64 {
    subjects.iter().map(|subject| root_mean_square(&subject.gradient)).fold(0.0, f64::max)
}

/// The root mean square of `values`, with those that are not finite counted as 0.
fn root_mean_square(values: &[f32]) -> f64 {
    let squares = values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2));
    (squares.sum::<f64>() / values.len().max(1) as f64).sqrt()
}
