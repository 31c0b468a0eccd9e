//! Optimizers and learning-rate schedules. Each follows `torch.optim`, defaults included.
//!
//! An optimizer adds tasks to the session's update graph, so one from another crate is planned and run as these are.

mod adagrad;
mod adam;
pub(crate) mod average;
pub(crate) mod clipping;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod lazy_adam;
mod lion;
mod muon;
mod rms_prop;
pub(crate) mod rows;
mod schedule;
mod sgd;

pub use adagrad::Adagrad;
pub use adam::{Adam, AdamW};
pub use lazy_adam::LazyAdam;
pub use lion::Lion;
pub use muon::Muon;
pub use rms_prop::RmsProp;
pub use schedule::Schedule;
pub use sgd::Sgd;
use slotgrad_kernels::optimizer::Step;

use crate::axis::AnyShape;
use crate::error::ensure;
use crate::task::TensorType;
use crate::{GraphBuilder, Init, Result, State, Tensor};

/// While the norms of the clipped gradient and of each weight are at most this, their squares are far from overflowing.
pub(crate) const TAME: f32 = 1e15;

/// The rate below which an update from [`TAME`] numbers cannot overflow, so that it need not be tried on copies first.
///
/// The update moves a weight by at most `rate × gain × gradient`, and adding less than 1e31 to a finite `f32` gives a
/// finite one. Decay shrinks the weight as long as `rate × decay_gain × weight_decay` is below 1.
fn safe_rate(gain: f32, decay_gain: f32, weight_decay: f32) -> f32 {
    let stable = if weight_decay == 0.0 { f32::INFINITY } else { (decay_gain * weight_decay).recip() };
    if weight_decay > 1.0 { 0.0 } else { (0.1 * TAME / gain).min(stable) }
}

/// The sum of the shares that a velocity keeps of all earlier gradients.
fn momentum_gain(momentum: f32) -> f32 {
    (1.0 - momentum).max(0.0).recip()
}

/// The [doubt](Optimizer::doubt) of an optimizer whose `rate` is outside those that it can work with. `usual` is its commonest.
fn doubt_rate(rate: f32, workable: std::ops::RangeInclusive<f32>, usual: f32) -> Option<String> {
    let effect =
        if rate < *workable.start() { "hardly changes the weights" } else { "throws the weights far off in one step" };
    (!workable.contains(&rate)).then(|| format!("the learning rate {rate:e} {effect}: start near {usual:e}"))
}

/// The doubt about a weight decay that is added to the gradient, if it is implausibly large.
fn doubt_decay(weight_decay: f32) -> Option<String> {
    (weight_decay >= 0.5).then(|| {
        format!("the weight decay {weight_decay} outweighs the loss, and pulls all weights to 0: start near 1e-4")
    })
}

/// A rule that changes a weight, given its gradient.
///
/// ```
/// use slotgrad::optim::{Optimizer, Update};
///
/// /// Gradient descent on the running mean of the gradient.
/// struct Smoothed;
///
/// impl Optimizer for Smoothed {
///     fn rate(&self) -> f32 {
///         0.1
///     }
///
///     fn update(&self, update: &Update<'_>) {
///         let (weight, mean) = (update.weight(), update.state("mean"));
///         let smoothed = mean.read() * 0.9 + update.gradient() * 0.1;
///         mean.assign(smoothed);
///         weight.assign(weight.read() - smoothed * update.rate().broadcast_like(smoothed));
///     }
/// }
/// ```
///
/// For speed, declare an operator whose `state` slots are the weight and what the optimizer keeps, and call it here.
pub trait Optimizer: Send + Sync + 'static {
    /// The learning rate, before the schedule.
    fn rate(&self) -> f32;

    /// Says what is odd about its settings at this learning `rate` and how to fix it, if they are allowed but almost surely
    /// a slip. The session gives the text as a [warning](crate::lint).
    fn doubt(&self, _rate: f32) -> Option<String> {
        None
    }

    /// Whether the optimizer leaves a row of a weight unchanged if that row's gradient is zero. It can then be given
    /// only the other rows.
    #[doc(hidden)]
    fn updates_rows(&self) -> bool {
        false
    }

    /// Adds the tasks that update one weight. It is called for each weight when the session is planned.
    fn update(&self, update: &Update<'_>);
}

/// One weight, as an [`Optimizer`] sees it.
#[derive(Debug)]
pub struct Update<'g> {
    pub(crate) name: &'g str,
    pub(crate) sizes: &'g [usize],
    pub(crate) weight: State<'g, AnyShape>,
    pub(crate) gradient: Tensor<'g, AnyShape>,
    /// If the gradient has only some of the weight's rows: one more than the number of each, or 0 for none.
    pub(crate) rows: Option<Tensor<'g, AnyShape, i64>>,
    pub(crate) rate: Tensor<'g, ()>,
    pub(crate) scale: Tensor<'g, ()>,
    pub(crate) limit: Tensor<'g, ()>,
    /// How many built-in updates have been added, and the least of their [`safe_rate`]s.
    pub(crate) built_in: &'g std::cell::Cell<(usize, f32)>,
}

impl<'g> Update<'g> {
    /// The builder of the update graph, inside the scope of the weight's name.
    pub fn graph(&self) -> &'g GraphBuilder {
        self.rate.graph()
    }

    /// The weight's name.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The weight's sizes.
    pub fn sizes(&self) -> &[usize] {
        self.sizes
    }

    /// The weight.
    pub fn weight(&self) -> State<'g, AnyShape> {
        self.weight
    }

    /// Its gradient: over all micro-batches, clipped, and finite.
    pub fn gradient(&self) -> Tensor<'g, AnyShape> {
        clipped(self.gradient, self.scale, self.limit)
    }

    /// `(raw, scale, limit)`, where the [`gradient`](Self::gradient) is `clamp(raw × scale, -limit, limit)`. A kernel
    /// that works this out as it reads saves a pass over memory.
    pub fn raw_gradient(&self) -> (Tensor<'g, AnyShape>, Tensor<'g, ()>, Tensor<'g, ()>) {
        (self.gradient, self.scale, self.limit)
    }

    /// The learning rate of this step, after the schedule.
    pub fn rate(&self) -> Tensor<'g, ()> {
        self.rate
    }

    /// Declares a state with the weight's sizes, which starts at zero. For any other, use [`GraphBuilder::state`].
    #[track_caller]
    pub fn state(&self, name: &str) -> State<'g, AnyShape> {
        self.graph().state(name, self.sizes(), Init::zeros())
    }

    /// Runs `body`, which adds a built-in update of ordinary operators that cannot overflow below `safe_rate`.
    fn bounded(&self, safe_rate: f32, body: impl FnOnce() -> Result<()>) {
        let before = self.graph().counts().1;
        body().unwrap_or_else(|error| self.graph().report(error));
        let added = self.graph().counts().1 - before;
        self.built_in.update(|(count, least)| (count + added, least.min(safe_rate)));
    }

    /// Moves the weight against `direction`, and shrinks it by the decoupled `weight_decay`.
    fn descend(&self, direction: Tensor<'g, AnyShape>, weight_decay: f32) {
        let weight = self.weight.read();
        self.weight.assign(weight - (direction + weight * weight_decay) * self.rate.broadcast_like(weight));
    }

    /// Notes a call of a built-in optimizer's operator, and declares the count of the weight's updates for it.
    fn count(&self, safe_rate: f32) -> State<'g, (), i64> {
        self.built_in.update(|(count, least)| (count + 1, least.min(safe_rate)));
        self.graph().typed_state("count", (), Init::zeros())
    }
}

/// Declares the operator of a built-in optimizer, whose kernel is the optimizer itself: the slots that all have, and
/// the `states` of its own.
macro_rules! update_operator {
    ($optimizer:ident, $call:ident, $name:literal, { $($states:tt)* }, |$this:ident, $slots:ident, $step:ident, $engine:ident| $body:expr) => {
        #[crate::operator($optimizer, name = $name, kernel = $optimizer, rules, no_grad, defined)]
        pub struct $call<S: Shape> {
            #[state]
            weight: Tensor<S>,
            /// How many updates this weight has had.
            #[state]
            count: Tensor<(), i64>,
            $($states)*
            #[input]
            gradient: Tensor<S>,
            #[input]
            rate: Tensor<()>,
            #[input]
            scale: Tensor<()>,
            #[input]
            limit: Tensor<()>,
        }

        crate::graph::registry::builtin!($optimizer);

        impl crate::task::Rules for $optimizer {
            fn sizes(&self, s: crate::task::Sizes<Self>) -> crate::Result<()> {
                self.check(s)
            }

            fn mixing(&self, _: crate::task::SlotAxis<'_>) -> crate::task::Mixing {
                crate::task::Mixing::Apart
            }
        }

        #[doc(hidden)]
        impl crate::task::Kernel for $optimizer {
            type Op = Self;
            type Device = crate::task::Cpu;

            fn init(op: &Self, _: crate::task::Setup<Self>, _: &Self::Device) -> crate::Result<Self> {
                Ok(*op)
            }

            fn forward(&mut self, mut $slots: crate::task::Forward<Self>, cpu: &Self::Device) -> crate::Result<()> {
                let $step = super::next_step($slots.count.write(), [$slots.rate.read(), $slots.scale.read(), $slots.limit.read()]);
                let ($this, $engine) = (&*self, cpu.engine());
                $body;
                Ok(())
            }
        }
    };
}

use update_operator;

/// Adds 1 to the `count` of a weight's updates, and gives the number of this one.
fn count_update(count: State<'_, (), i64>) -> Tensor<'_, ()> {
    let before = count.read();
    let number = before + before.filled(1);
    count.assign(number);
    number.to_f32()
}

/// `clamp(raw × scale, -limit, limit)`
fn clipped<'g>(raw: Tensor<'g, AnyShape>, scale: Tensor<'g, ()>, limit: Tensor<'g, ()>) -> Tensor<'g, AnyShape> {
    clipping::ScaleGradient.call(raw.graph()).gradient(raw).scale(scale).limit(limit).finish()
}

/// Sets `state` to `keep × state + addend`, and gives that.
fn blend<'g>(state: State<'g, AnyShape>, keep: f32, addend: Tensor<'g, AnyShape>) -> Tensor<'g, AnyShape> {
    let blended = state.read() * keep + addend;
    state.assign(blended);
    blended
}

fn next_step(count: &mut [i64], [rate, scale, limit]: [&[f32]; 3]) -> Step {
    count[0] = count[0].saturating_add(1).max(1);
    Step { rate: rate[0], number: count[0].unsigned_abs(), scale: scale[0], limit: limit[0] }
}

/// Checks settings that must be finite and not negative, and others that must also be below 1.
fn check_settings(amounts: &[(&str, f32)], shares: &[(&str, f32)]) -> Result<()> {
    for (name, value) in amounts {
        ensure!(
            value.is_finite() && *value >= 0.0,
            Setting,
            "`{name}` is {value}, but must be finite and not negative"
        );
    }
    for (name, value) in shares {
        ensure!((0.0..1.0).contains(value), Setting, "`{name}` is {value}, but must be at least 0 and below 1");
    }
    Ok(())
}

/// Checks a state that the settings need, which a caller of the bare operator may have left out.
fn check_state(state: Option<&TensorType>, slot: &str, is_needed: bool) -> Result<()> {
    ensure!(state.is_some() || !is_needed, Binding, "these settings need the slot `{slot}`");
    Ok(())
}
