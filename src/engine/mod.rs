//! The one engine behind every kind of session.
//!
//! A step finds or makes the plan of a graph, binds weights and data to it, and submits it to the device. A plan with
//! its bindings is a [`Pass`]. A static [`Model`] finds the pass for each feed, and a trace makes one from what it has
//! recorded. The [`Engine`] runs passes, accumulates their gradients, and updates the weights.

pub(crate) mod allocation;
mod deferred;
mod executable;
mod executor;
pub(crate) mod feed;
mod figures;
mod freezing;
mod kept;
mod model;
mod objective;
mod observer;
mod optimizers;
mod parameters;
mod pass;
mod passes;
pub(crate) mod pipeline;
mod probe;
mod reduce;
mod replay;
mod rows;
mod scaling;
mod sending;
mod settings;
mod step;
mod updater;
mod usage;

pub(crate) use executable::{Executable, PassGoal};
pub(crate) use executor::Executor;
pub(crate) use figures::{Figures, LazyFigures};
pub(crate) use freezing::Freezing;
pub(crate) use model::Model;
pub(crate) use objective::Objective;
pub(crate) use observer::{Observer, Progress};
pub(crate) use optimizers::{AdjustableSettings, Clipping, Group, Optimizers, check_group_rate, check_rate};
pub(crate) use parameters::Conversation;
pub(crate) use parameters::{Parameter, Parameters};
pub(crate) use pass::{Bindings, Pass, Value};
pub(crate) use passes::{Backward, PassKind, Passes};
pub(crate) use reduce::{PendingBackward, Reducer};
pub(crate) use rows::Rows;
pub(crate) use scaling::LossScale;
pub(crate) use settings::{RandomKey, Settings};
pub(crate) use step::{Counts, Engine};
