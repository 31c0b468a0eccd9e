//! Finite differences in `f32`.
//!
//! No one step suits every element: a long one crosses kinks and feels curvature, and a short one drowns in rounding.
//! So the slope is estimated at a ladder of steps, from the left, the right and both sides. An estimate is trusted as
//! far as it agrees with those at the neighbouring steps.

use crate::Result;

/// The steps are `max(|value|, 1) / 2^n` for these `n`.
const LADDER: std::ops::Range<i32> = 3..16;

/// How many of the longest steps reach across several neighbouring values of a 16-bit float.
const LONG_STEPS: usize = 3;

/// The `n` of the step that is tried first, and that settles most elements alone.
const USUAL: i32 = 7;

/// What moving one element did to the checked scalar.
#[derive(Clone, Copy)]
pub(super) struct Change {
    pub amount: f64,
    /// The size of the rounding errors of the outputs that moved.
    pub rounding: f64,
}

/// How far a slope may lie from the gradient that backward claims.
#[derive(Clone, Copy)]
pub(super) struct Margins {
    /// The slope agrees if it is within `agreement` of the gradient, and has been measured to within `resolution`.
    pub agreement: f64,
    pub resolution: f64,
    /// The slope differs if it is further away than this. Between the two margins, backward's own rounding could be the
    /// cause.
    pub refutation: f64,
    /// If set, the slope counts as different only if it also differs at the long steps, which see past the rounding
    /// inside a kernel.
    pub at_every_step: bool,
}

/// What a measured slope says about a gradient.
pub(super) enum Verdict {
    Agrees,
    Undecided,
    /// The gradient is wrong, and this is the measured slope.
    Differs(f64),
}

#[derive(Clone, Copy)]
struct Estimate {
    slope: f64,
    doubt: f64,
}

/// The slopes on both sides of a value, at one step.
struct Slopes {
    step: f64,
    left: f64,
    right: f64,
    rounding: f64,
}

impl Slopes {
    fn central(&self) -> f64 {
        (self.left + self.right) / 2.0
    }
}

/// Whether the slope at `value` is `claimed`. `change` runs forward with the element moved.
pub(super) fn judge(
    value: f32,
    claimed: f64,
    margins: Margins,
    mut change: impl FnMut(f32) -> Result<Change>,
) -> Result<Verdict> {
    let mut rung = |halvings: i32| -> Result<Slopes> {
        let step = value.abs().max(1.0) * 0.5f32.powi(halvings);
        let (below, above) = (value - step, value + step);
        let (down, up) = (change(below)?, change(above)?);
        let slope = |change: Change, moved: f32| change.amount / (f64::from(moved) - f64::from(value));
        let rounding = down.rounding.max(up.rounding);
        Ok(Slopes { step: step.into(), left: slope(down, below), right: slope(up, above), rounding })
    };
    let Margins { agreement, resolution, refutation: allowed, at_every_step } = margins;
    let agrees = |slope: f64, margin: f64| claimed.is_finite() && (slope - claimed).abs() <= agreement + margin;
    let is_near = |slope: f64, margin: f64| claimed.is_finite() && (slope - claimed).abs() <= allowed + margin;
    let usual = rung(USUAL)?;
    if usual.rounding / (2.0 * usual.step) <= resolution && agrees(usual.central(), 0.0) {
        return Ok(Verdict::Agrees);
    }

    let rungs = LADDER.map(rung).collect::<Result<Vec<_>>>()?;
    let left = estimates(&rungs, |rung| rung.left, 2.0);
    let right = estimates(&rungs, |rung| rung.right, 2.0);
    let central = estimates(&rungs, Slopes::central, 4.0);
    let all = [&left[..], &right, &central].concat();
    if all.iter().any(|estimate| estimate.doubt <= resolution && agrees(estimate.slope, estimate.doubt)) {
        return Ok(Verdict::Agrees);
    }
    let is_kink = surest(&left)
        .zip(surest(&right))
        .is_some_and(|(left, right)| (left.slope - right.slope).abs() > allowed + 2.0 * (left.doubt + right.doubt));
    // Short steps may be too noisy to show a kink close by. The central slope is then wrong, but one side's is right.
    let fits_a_side =
        [&left, &right].into_iter().filter_map(|side| surest(side)).any(|side| is_near(side.slope, 2.0 * side.doubt));
    let Some(best) = surest(&all) else { return Ok(Verdict::Undecided) };
    let sides_with_claim = |rung: &Slopes| (rung.central() - claimed).abs() < (best.slope - claimed).abs() / 2.0;
    let fits_a_long_step = at_every_step && rungs[..LONG_STEPS].iter().any(sides_with_claim);
    let is_excused = is_kink || fits_a_side || fits_a_long_step || is_near(best.slope, 4.0 * best.doubt);
    let is_refuted = !is_excused && holds_up_close(&rungs, best.slope, claimed);
    Ok(if is_refuted || claimed.is_nan() { Verdict::Differs(best.slope) } else { Verdict::Undecided })
}

/// Whether the shortest steps that can tell `slope` from `claimed` side with `slope`. In a deep network, long steps
/// cross many kinks, and can agree with each other on an average that is not the slope at the value itself.
fn holds_up_close(rungs: &[Slopes], slope: f64, claimed: f64) -> bool {
    let (gap, rounding) = ((slope - claimed).abs(), rounding(rungs));
    let telling = |rung: &&Slopes| rounding / rung.step < gap / 4.0;
    let shortest = Vec::from_iter(rungs.iter().rev().filter(telling).take(3));
    // One kink nearby moves the slope on its own side only.
    let is_straight = |rung: &Slopes| [rung.left, rung.right].iter().all(|side| (side - slope).abs() < gap / 3.0);
    shortest.len() == 3
        && shortest[..2].iter().all(|rung| is_straight(rung))
        && shortest.iter().all(|rung| (rung.central() - slope).abs() < gap / 4.0)
}

/// The largest rounding error of any rung, which is used for all. A short step may move no output at all, and its slope
/// of exactly 0 must not count as surer than the others.
fn rounding(rungs: &[Slopes]) -> f64 {
    rungs.iter().map(|rung| rung.rounding).fold(0.0, f64::max)
}

/// Richardson's extrapolation of a difference whose error shrinks `gain` times when the step is halved.
fn estimates(rungs: &[Slopes], difference: fn(&Slopes) -> f64, gain: f64) -> Vec<Estimate> {
    let rounding = rounding(rungs);
    let extrapolate = |pair: &[Slopes]| (gain * difference(&pair[1]) - difference(&pair[0])) / (gain - 1.0);
    let estimate = |four: &[Slopes]| {
        let [longer, slope, shorter] = [0, 1, 2].map(|first| extrapolate(&four[first..]));
        Estimate { slope, doubt: ((longer - slope).abs() + (shorter - slope).abs()) / 2.0 + rounding / four[2].step }
    };
    rungs.windows(4).map(estimate).filter(|estimate| estimate.doubt.is_finite()).collect()
}

fn surest(estimates: &[Estimate]) -> Option<Estimate> {
    estimates.iter().copied().min_by(|first, second| first.doubt.total_cmp(&second.doubt))
}
