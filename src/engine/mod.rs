//! The one engine behind every kind of session.
//!
//! A step is: find or make the plan of a graph, bind weights and data, and submit. The first two give a [`Pass`]. A static
//! [`Model`] finds the pass for each feed, and a trace makes one from what it has recorded. The [`Engine`] does the rest.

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
mod probe;
mod reduce;
mod replay;
mod rows;
mod scaling;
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
pub(crate) use optimizers::{Adjustable, Clipping, Group, Optimizers, check_group_rate, check_rate};
pub(crate) use parameters::Conversation;
pub(crate) use parameters::{Parameter, Parameters};
pub(crate) use pass::{Bindings, Pass, Value};
pub(crate) use passes::{Backward, PassKind, Passes};
pub(crate) use reduce::{PutOff, Reducer};
pub(crate) use scaling::LossScale;
pub(crate) use settings::{RandomKey, Settings};
pub(crate) use step::{Counts, Engine};
