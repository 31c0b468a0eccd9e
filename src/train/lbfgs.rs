//! L-BFGS (Nocedal, 1980), which chooses each step by trying the loss at several places.

use std::collections::VecDeque;

use crate::engine::{Counts, Model};
use crate::error::ensure;
use crate::{ErrorKind, Feed, Result, Session};

/// A step must gain this share of what its slope promises, and leave at most this share of the slope: Wolfe's conditions.
const GAIN: f64 = 1e-4;
const FLATTENING: f64 = 0.9;
/// The most places that are tried along one direction.
const TRIES: usize = 30;

/// Minimizes the loss of one fixed batch, with the curvature that the last few steps have shown. On a small, smooth problem,
/// such as a physics-informed network, it gets much further than Adam does.
///
/// It takes the place of the session's optimizer for one call, and changes only the weights that are not frozen. Every try
/// draws the same random numbers. Running statistics, the optimizer's state and the count of steps stay as they are.
#[derive(Clone, Copy, Debug)]
#[must_use = "call `minimize`"]
pub struct Lbfgs {
    iterations: usize,
    history: usize,
}

/// The weights that learn, as one vector, with the loss and its gradient there.
struct Point {
    weights: Vec<f64>,
    loss: f64,
    gradient: Vec<f64>,
}

impl Lbfgs {
    /// Takes up to this many steps. It stops sooner where no step lowers the loss any more.
    pub fn new(iterations: usize) -> Self {
        Self { iterations, history: 20 }
    }

    /// How many steps it remembers, each in the memory of four copies of the weights. The default is 20.
    pub fn history(self, steps: usize) -> Self {
        Self { history: steps, ..self }
    }

    /// Leaves the best weights in the session, and gives their loss. After an error the weights are as they were.
    pub fn minimize(self, session: &mut Session, feed: &Feed<'_>) -> Result<f32> {
        let model = &mut *session.built.model;
        let is_alone = model.engine.settings().mesh.world.count() == 1;
        ensure!(is_alone, Setting, "L-BFGS runs in one process: use a session that is not `parallel`");
        ensure!(self.history > 0, Setting, "the history of L-BFGS is 0: give at least 1");
        let names = model.whole.weights().map(|(name, _)| name).filter(|name| !model.freezing.has(name));
        let names = Vec::from_iter(names.map(str::to_owned));
        let start = names.iter().map(|name| model.engine.weights.get(name)).collect::<Result<Vec<_>>>()?;
        let sizes = start.iter().map(Vec::len);
        let mut problem =
            Problem { counts: model.engine.counts, model, feed, weights: names.into_iter().zip(sizes).collect() };
        let start = Vec::from_iter(start.into_iter().flatten().map(f64::from));

        let best = problem.at(start.clone()).and_then(|first| self.descend(&mut problem, first));
        problem.set(best.as_ref().map_or(&start, |best| &best.weights))?;
        best.map(|best| best.loss as f32)
    }

    fn descend(self, problem: &mut Problem<'_>, mut point: Point) -> Result<Point> {
        let mut history = VecDeque::new();
        for _ in 0..self.iterations {
            let Some(next) = problem.search(&point, &direction(&point.gradient, &history))? else {
                // The remembered curvature may be out of date, so the plain gradient is tried once more before giving
                // up.
                if std::mem::take(&mut history).is_empty() {
                    break;
                }
                continue;
            };
            let (step, change) =
                (moved(&next.weights, -1.0, &point.weights), moved(&next.gradient, -1.0, &point.gradient));
            if dot(&step, &change) > 0.0 {
                history.truncate(self.history - 1);
                history.push_front((step, change));
            }
            point = next;
        }
        Ok(point)
    }
}

/// The two-loop recursion. The `history` has each step with its change of the gradient, the latest first.
fn direction(gradient: &[f64], history: &VecDeque<(Vec<f64>, Vec<f64>)>) -> Vec<f64> {
    let (mut direction, mut shares) = (Vec::from_iter(gradient.iter().map(|each| -each)), Vec::new());
    for (step, change) in history {
        shares.push(dot(step, &direction) / dot(step, change));
        direction = moved(&direction, -shares[shares.len() - 1], change);
    }
    let scale = match history.front() {
        Some((step, change)) => dot(step, change) / dot(change, change),
        None => gradient.iter().map(|each| each.abs()).sum::<f64>().recip().min(1.0),
    };
    direction.iter_mut().for_each(|each| *each *= scale);
    for ((step, change), share) in history.iter().zip(shares).rev() {
        direction = moved(&direction, share - dot(change, &direction) / dot(step, change), step);
    }
    direction
}

struct Problem<'a> {
    model: &'a mut Model,
    feed: &'a Feed<'a>,
    /// The name and the length of each weight that learns.
    weights: Vec<(String, usize)>,
    counts: Counts,
}

impl Problem<'_> {
    fn set(&mut self, mut values: &[f64]) -> Result<()> {
        self.model.engine.counts = self.counts;
        self.weights.iter().try_for_each(|(name, length)| {
            let own = values.split_off(..*length).expect("the vector has all weights");
            self.model.engine.weights.set(name, &Vec::from_iter(own.iter().map(|&each| each as f32)))
        })
    }

    fn at(&mut self, weights: Vec<f64>) -> Result<Point> {
        let weights = Vec::from_iter(weights.into_iter().map(|each| f64::from(each as f32)));
        self.set(&weights)?;
        self.model.forward(self.feed)?;
        let (loss, mut gradient) = (self.model.loss()?.into(), Vec::with_capacity(weights.len()));
        self.model.backward(self.feed)?;
        for (name, _) in &self.weights {
            gradient.extend(self.model.gradient(name)?.into_iter().map(f64::from));
        }
        ensure!(
            gradient.iter().all(|each| each.is_finite()),
            NonFinite,
            "a gradient is NaN or infinite: check the data"
        );
        Ok(Point { weights, loss, gradient })
    }

    /// A lower point along `direction`, found by doubling the step and then halving the interval.
    fn search(&mut self, from: &Point, direction: &[f64]) -> Result<Option<Point>> {
        let slope = dot(&from.gradient, direction);
        let (mut shortest, mut longest, mut length, mut best) = (0.0, f64::INFINITY, 1.0, None);
        for _ in (0..TRIES).take_while(|_| slope < 0.0) {
            let tried = match self.at(moved(&from.weights, length, direction)) {
                Err(error) if error.kind() == ErrorKind::NonFinite => None,
                other => Some(other?),
            };
            match tried.filter(|tried| tried.loss < from.loss + GAIN * length * slope) {
                Some(tried) if dot(&tried.gradient, direction) >= FLATTENING * slope => return Ok(Some(tried)),
                Some(tried) => (shortest, best) = (length, Some(tried)),
                None => longest = length,
            }
            length = if longest.is_finite() { (shortest + longest) / 2.0 } else { 2.0 * length };
        }
        Ok(best)
    }
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// `start + length × direction`
fn moved(start: &[f64], length: f64, direction: &[f64]) -> Vec<f64> {
    start.iter().zip(direction).map(|(start, direction)| start + length * direction).collect()
}
