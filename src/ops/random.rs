//! Random tensors and random choices, drawn anew in every pass.

use super::support::*;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
use crate::graph::init::Rule;
use crate::{Dims, GraphBuilder};

builtin!(Draw, Sample);

attributes! {
    /// A tensor drawn from a distribution.
    #[derive(Copy)]
    pub struct Draw {
        /// The distribution of each element.
        pub distribution: Init,
    }
}

#[operator(Draw, name = "draw", rules)]
pub struct DrawCall<S: Shape> {
    #[size]
    sizes: Dims<S>,
    #[output]
    y: Tensor<S>,
    #[argument]
    random: Random,
}

impl Rules for Draw {
    fn sizes(&self, _: Sizes<Self>) -> Result<()> {
        self.distribution.check()
    }

    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

#[doc(hidden)]
impl Kernel for Draw {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        self.distribution.fill(cpu.engine(), t.random.stream(), t.y.sizes(), t.y.overwrite());
        Ok(())
    }
}

cuda_kernel!([Draw] {
    init(op, s, _) -> Rule { op.distribution.resolved(s.y.sizes()) }
    forward(&rule, t, cuda) {
        let y = t.y.overwrite();
        let (count, grid) = (y.count(), cuda.grid(y.count()));
        let uniform = |low: f32, high: f32| {
            launch!(cuda, RANDOM.draw_uniform, grid; t.random, low, high, high.next_down().max(low), y, count)
        };
        let normal = |mean: f32, deviation: f32, low: f32, high: f32| {
            let (deviation, bounds) = slotgrad_kernels::random::truncation(mean, deviation, low, high);
            launch!(cuda, RANDOM.draw_normal, grid; t.random, mean, deviation, bounds.map(f64::to_bits), low, high, y, count)
        };
        match rule {
            Rule::Constant(value) => uniform(value, value),
            Rule::Uniform { low, high } => uniform(low, high),
            Rule::Normal { mean, deviation } => normal(mean, deviation, f32::NEG_INFINITY, f32::INFINITY),
            Rule::TruncatedNormal { mean, deviation, low, high } => normal(mean, deviation, low, high),
            _ => unreachable!("the rule has been resolved"),
        }
    }
});

wgpu_kernel!([Draw] {
    init(op, s, _) -> Rule { op.distribution.resolved(s.y.sizes()) }
    forward(&rule, t, wgpu) {
        let y = t.y.out();
        let between = |name, low: f32, high: f32| wgpu.kernel(name).random(t.random).float("low", low).float("high", high).write("y", y);
        let uniform = |low: f32, high: f32| between("draw_uniform", low, high).float("last", high.next_down().max(low));
        let normal = |mean: f32, deviation: f32, low: f32, high: f32| {
            let (deviation, [first, last]) = slotgrad_kernels::random::truncation(mean, deviation, low, high);
            // A probability far out in a tail is too small for `f32`, but its logarithm is not.
            let tails = [[first, last], [1.0 - last, 1.0 - first]].map(|[from, to]| {
                let most = from.max(to).max(f64::MIN_POSITIVE);
                [most.ln(), from / most, (to - from) / most, 0.0].map(|own| (own as f32).to_bits())
            });
            between("draw_normal", low, high).float("mean", mean).float("deviation", deviation).words("tails", tails)
        };
        let own = match rule {
            Rule::Constant(value) => uniform(value, value),
            Rule::Uniform { low, high } => uniform(low, high),
            Rule::Normal { mean, deviation } => normal(mean, deviation, f32::NEG_INFINITY, f32::INFINITY),
            Rule::TruncatedNormal { mean, deviation, low, high } => normal(mean, deviation, low, high),
            _ => unreachable!("the rule has been resolved"),
        };
        own.run(y.count())
    }
});

/// A class for each row of logits, drawn with the probabilities of its softmax.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample;

#[operator(Sample, name = "sample", rules)]
pub struct SampleCall<L: Shape, C: Axis, E: Float> {
    #[input(logits)]
    logits: Tensor<(L, C), E>,
    #[output]
    classes: Tensor<L, i64>,
    #[argument]
    random: Random,
}

impl Rules for Sample {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let classes = s.logits.axis(s.logits.rank() - 1)?;
        ensure!(classes.size() > 0, Size, "{classes} is empty, so there is no class to draw");
        Ok(())
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(!axis.is_last())
    }
}

#[doc(hidden)]
impl Kernel for Sample {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (logits, classes) = (t.logits.read(), t.classes.overwrite());
        Domain::Logit.check(cpu, logits)?;
        t.random.stream().categorical(cpu.engine(), rows_and_width(t.logits.sizes()).1, logits, classes);
        classes.iter().position(|&class| class < 0).map_or(Ok(()), |row| Err(nothing_to_draw(row)))
    }
}

fn nothing_to_draw(row: usize) -> Error {
    let fix = "leave at least one class unmasked";
    Error::new(ErrorKind::Domain, format!("all logits of the draw at position {row} are -inf: {fix}"))
}

cuda_kernel!([Sample] {
    init(_, s, _) -> (usize, usize) { rows_and_width(s.logits.sizes()) }
    forward(&(rows, classes), t, cuda) {
        let drawn = t.classes.overwrite().at();
        Domain::Logit.watch(cuda, t.logits.read())?;
        launch!(cuda, RANDOM.sample, Grid::blocks(rows); t.random, t.logits.read(), drawn, classes)?;
        let fault = cuda.fault(|[row, ..]| nothing_to_draw(row as usize))?;
        launch!(cuda, DEVICE.check_indices, Grid::blocks(rows.min(1)); drawn, rows, classes, false, 0i64, fault)
    }
});

wgpu_kernel!([Sample] {
    init(_, s, _) -> (usize, usize) { rows_and_width(s.logits.sizes()) }
    forward(&(rows, classes), t, wgpu) {
        let (logits, drawn) = (t.logits.values(), t.classes.out());
        Domain::Logit.guard(wgpu, logits)?;
        let own = wgpu.kernel("draw_class").define("ACROSS", "across_group").random(t.random).size("width", classes);
        own.read("x", logits).write("classes", drawn).loops_long().run_groups(rows, 64)?;
        check_indices(wgpu, drawn, classes, None, |[row, ..]| nothing_to_draw(row as usize))
    }
});

impl GraphBuilder {
    /// A tensor that every pass draws anew from `distribution`, as a generator's noise is. Its sizes may be variable.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Code);
    /// # let g = GraphBuilder::new();
    /// let noise = g.random((Code.of(8),), Init::uniform(2.0, 3.0)).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!(session.predict(&Feed::new(), noise)?.iter().all(|value| (2.0..3.0).contains(value)));
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn random<D: Dims>(&self, dims: D, distribution: Init) -> Tensor<'_, D::Shape> {
        Draw::new(distribution).call(self).sizes(dims).finish()
    }

    /// Whole numbers that every pass draws anew, each of `range` equally often. The range has at most 2²⁴ numbers.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch);
    /// # let g = GraphBuilder::new();
    /// let dice = g.random_integers((Batch.of(8),), 1..7).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!(session.predict(&Feed::new(), dice)?.iter().all(|value| (1..7).contains(value)));
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn random_integers<D: Dims>(&self, dims: D, range: std::ops::Range<i64>) -> Tensor<'_, D::Shape, i64> {
        const STEPS: i64 = 1 << 24;
        let coarse = self.random(dims, Init::uniform(0.0, STEPS as f32)).to_i64();
        let Some(count) = range.end.checked_sub(range.start).filter(|count| (1..=STEPS).contains(count)) else {
            return coarse.fail(ErrorKind::Setting, format!("the range {range:?} must have from 1 to {STEPS} numbers"));
        };
        // One draw has 24 bits, which would favour some numbers of a large range. A second one fills its gaps.
        let scaled = coarse * count + self.random(coarse.dims(), Init::uniform(0.0, count as f32)).to_i64();
        // This is `scaled / STEPS`: a quotient of floats, which is at most 1 too large, and its correction.
        let rough = (scaled.to_f32() / STEPS as f32).to_i64();
        rough - scaled.less(rough * STEPS).to_i64() + range.start
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// Draws a position along `axis`, with the probabilities of the softmax of these logits. Where those are
    /// undefined, as with a NaN or with only minus infinity, that is an error of the step.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Vocab);
    /// # let g = GraphBuilder::new();
    /// let token = g.constant((Vocab.of(3),), &[0f32, 99., 0.]).sample(Vocab).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), token)?, [1]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn sample<A: Axis, Place>(self, _axis: A) -> Tensor<'g, S::Without, i64>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        Sample.call(self.graph()).logits(self.rows_along::<A, Place>()).finish().seen_as()
    }
}
