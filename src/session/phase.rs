//! The kinds of session and the phases of a step, as types that take no memory.
//!
//! Every method of a [`Step`](super::Step) exists in every phase, with bounds that only the right phases meet. Each
//! bound stands for one mistake, and carries the message for it.

use std::marker::PhantomData;

mod sealed {
    pub trait Sealed {}
}

/// What a [`Session`](super::Session) is for.
pub trait Kind: sealed::Sealed {
    /// The phase in which `forward` leaves a step.
    type Forwarded: Phase;
}

/// How far a [`Step`](super::Step) has come.
pub trait Phase: sealed::Sealed {
    #[doc(hidden)]
    type Guard<'s>: Default;
    #[doc(hidden)]
    const HAS_GRADIENTS: bool = false;
}

/// Keeps the session borrowed until an open step is finished or dropped. All that a step has done lies in the
/// session's working memory, which the next `forward` starts afresh, so there is nothing to undo.
#[doc(hidden)]
#[derive(Default)]
pub struct Open<'s>(PhantomData<&'s mut ()>);

impl Drop for Open<'_> {
    fn drop(&mut self) {}
}

macro_rules! markers {
    ($trait:ident: $($(#[$documentation:meta])* $name:ident { $($item:tt)* })*) => {$(
        $(#[$documentation])*
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $name;

        impl sealed::Sealed for $name {}
        impl $trait for $name { $($item)* }
    )*};
}

markers! { Kind:
    /// Has a loss and an optimizer: `forward`, `backward`, `update`.
    Training { type Forwarded = Forwarded; }
    /// Trains without ever holding all gradients: `forward`, `backward_and_update`.
    UpdateInBackward { type Forwarded = AwaitingUpdate; }
    /// Gives the gradients of weights and inputs: `forward`, `backward_from`.
    Gradient { type Forwarded = AwaitingSeeds; }
    /// Only evaluates and predicts.
    // Its `forward` is refused. With this phase, the calls that follow raise no second error.
    Inference { type Forwarded = Forwarded; }
}

markers! { Phase:
    /// A training step after `forward`, or a trace while its model is recorded.
    Forwarded { type Guard<'s> = Open<'s>; }
    /// A training step after `backward`.
    Backwarded { type Guard<'s> = Open<'s>; const HAS_GRADIENTS: bool = true; }
    /// A step of an [`UpdateInBackward`] session after `forward`.
    AwaitingUpdate { type Guard<'s> = Open<'s>; }
    /// A step of a [`Gradient`] session after `forward`.
    AwaitingSeeds { type Guard<'s> = Open<'s>; }
    /// A step of a [`Gradient`] session after `backward_from`.
    Differentiated { type Guard<'s> = (); }
    /// The results of `evaluate`.
    Evaluated { type Guard<'s> = (); }
}

/// Marks the builder of a [`TracedSession`](crate::traced::TracedSession).
#[derive(Debug)]
#[non_exhaustive]
pub struct Traced;

/// A setting of a [`SessionBuilder`](super::SessionBuilder) that has been given, or is not needed.
#[derive(Debug)]
pub enum Given {}

/// A setting of a [`SessionBuilder`](super::SessionBuilder) that is still missing.
#[derive(Debug)]
pub enum Missing {}

/// The traits that bound the methods of sessions and steps. Each carries the compiler's message for one mistake.
pub(crate) mod rule {
    use super::*;
    pub use crate::builder::bounds::{HasGradient, Scalar};

    macro_rules! rules {
        ($($name:ident for [$($type:ty),*] $message:literal, $label:literal, $note:literal;)*) => {$(
            #[diagnostic::on_unimplemented(message = $message, label = $label, note = $note)]
            pub trait $name {}
            $(#[diagnostic::do_not_recommend] impl $name for $type {})*
        )*};
    }

    rules! {
        InTraining for [Forwarded, Backwarded, AwaitingUpdate, AwaitingSeeds, Differentiated]
            "an evaluation or inference step has no `backward`, no gradients and no `update`",
            "this step only evaluates",
            "to train, start the step with `forward` on a session from `Session::builder`";
        BeforeBackward for [Forwarded, AwaitingUpdate, AwaitingSeeds, Evaluated]
            "`backward` runs once for each `forward`, and this step has had its turn",
            "the gradients exist already",
            "call `update` to use them, or `accumulate(&feed)` to add another batch";
        PlainBackward for [Forwarded, Backwarded, Differentiated, Evaluated]
            "this kind of session has no plain `backward`",
            "not for this session",
            "a gradient session takes `backward_from(&seeds)`, and one that updates in backward `backward_and_update()`";
        SeededBackward for [AwaitingSeeds, Backwarded, Differentiated, Evaluated]
            "`backward_from` needs a gradient session",
            "this session starts from its loss",
            "call `backward()`, or build the session with `Session::gradient`";
        FusedBackward for [AwaitingUpdate, Backwarded, Differentiated, Evaluated]
            "`backward_and_update` needs a session that is planned for it",
            "not for this session",
            "add `.update_in_backward()` to the session's builder, or call `backward()?.update()`";
        HasOptimizer for [Forwarded, Backwarded, AwaitingUpdate, Evaluated]
            "a gradient session has no optimizer, so it cannot update, accumulate or clip",
            "not for this session",
            "to train, build the session with `Session::builder(graph).loss(..).optimizer(..)`";
        ReadyToUpdate for [Backwarded, AwaitingSeeds, Differentiated, Evaluated]
            "`update` needs gradients: call `backward` first",
            "this step has only run `forward`",
            "`backward` returns the step to go on with: `step.backward()?.update()?`";
        ReadyToAccumulate for [Backwarded, AwaitingSeeds, Differentiated, Evaluated]
            "`accumulate` adds to gradients: call `backward` first",
            "this step has only run `forward`",
            "each micro-batch has its own backward: `step.backward()?.accumulate(&feed)?.backward()?`";
        ReadyToClip for [Backwarded, AwaitingSeeds, Differentiated, Evaluated]
            "there are no gradients to clip yet: call `backward` first",
            "this step has only run `forward`",
            "clip between the two: `step.backward()?.clip_norm(1.0).update()?`";
        ReadyToReduce for [Backwarded, AwaitingSeeds, Differentiated, Evaluated]
            "there are no gradients to reduce yet: call `backward` first",
            "this step has only run `forward`",
            "reduce after the last micro-batch: `step.backward()?.reduce()?`";
        HasGradients for [Backwarded, Differentiated, Evaluated]
            "there are no gradients to read yet: call `backward` first",
            "this step has only run `forward`",
            "`backward` returns the step that has them: `let step = step.backward()?;`";
        HasInputGradients for [AwaitingSeeds, Differentiated, Evaluated]
            "a training session computes no gradients of inputs",
            "not for this session",
            "build a session with `Session::gradient`, which can share the same weights";
        HasSteps for [Training, UpdateInBackward, Gradient]
            "an inference session has no `forward` and `backward`",
            "this session only evaluates",
            "call `evaluate` or `predict`; to train, build a session with `Session::builder`";
        Optimizes for [Training, UpdateInBackward, Traced]
            "only a training session has a loss, an optimizer and a learning rate",
            "not for this session",
            "build one with `Session::builder(graph).loss(..).optimizer(..)`";
        HasLoss for [Given]
            "a training session needs a loss",
            "no loss has been given",
            "add `.loss(loss)` before `.build()`; to only predict, use `Session::inference`";
        HasUpdateRule for [Given]
            "a training session needs an optimizer",
            "no optimizer has been given",
            "add one before `.build()`, such as `.optimizer(Adam::new(1e-3))`";
        SingleValue for [(), crate::axis::AnyShape]
            "`scalar` reads an output without axes, but this has `{Self}`",
            "not a single number",
            "read all its values with `get`";
        SessionBackward for []
            "`backward` needs a forward pass: call `forward` first",
            "a session has no pass to go back through",
            "`forward` returns the step to go on with: `session.forward(&feed)?.backward()?`";
        SessionUpdate for []
            "`update` needs gradients: call `forward` and `backward` first",
            "a session has no gradients between steps",
            "each call returns the step to go on with: `session.forward(&feed)?.backward()?.update()?`";
        SecondUpdate for []
            "`update` runs once for each `backward`, and this step is finished",
            "this is the report of an update",
            "start the next step with `session.forward(&feed)`";
    }
}
