//! Training on several processes, which `mpirun` or Slurm starts. `docs/distributed.md` is the guide.
//!
//! ```
//! # use slotgrad::prelude::*;
//! # axes!(Batch, Feature);
//! # let g = GraphBuilder::new();
//! # let loss = g.input("x", (Batch.up_to(2), Feature.of(1))).1.linear("fc", Feature.of(1)).mean_all().output();
//! let session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).parallel(Parallel::data()).build()?;
//! println!("this is rank {} of {}", session.ranks().rank(), session.ranks().count());
//! # Result::<()>::Ok(())
//! ```

mod buckets;
pub(crate) mod choices;
mod declarations;
mod joining;
mod local;
mod optimizer_state;
pub(crate) mod outline;
mod reducer;
mod sharding;
mod share;
mod spans;
pub(crate) mod splitting;
mod staging;
mod strategy;
mod thread;

use std::any::Any;

pub(crate) use buckets::{buckets, first_uses};
pub(crate) use declarations::share_declarations;
pub(crate) use joining::{divide, join, start_static, start_traced};
pub(crate) use optimizer_state::OptimizerState;
pub(crate) use sharding::sharded_axis;
pub(crate) use share::Share;
pub(crate) use staging::joinings;
pub(crate) use strategy::without_numbers;
pub use strategy::{Split, Strategy};

pub use crate::ranks::Ranks;

/// How the ranks of a job share a session's work. With one rank it changes nothing.
///
/// Each of these treats all layers alike. A [`Strategy`] chooses layer by layer, and [`auto`](Self::auto) searches for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Parallel {
    pub(crate) tensor_ranks: usize,
    pub(crate) stages: usize,
    pub(crate) micro_batches: usize,
    pub(crate) shards_optimizer: bool,
    pub(crate) shards_weights: bool,
    pub(crate) syncs_norms: bool,
    pub(crate) bucket_bytes: usize,
    /// The function that searches for a strategy. It is set by `Parallel::auto()`, and cleared once a strategy is
    /// chosen.
    pub(crate) search: Option<Search>,
}

/// A function that finds a strategy for a session's options, together with the other ranks. The options are passed as
/// `Any`, because their type belongs to `session`, which this module may not import.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Search(pub fn(&dyn Any, &Ranks) -> crate::Result<Strategy>);

/// There is only one search function, so any two values are equal.
impl PartialEq for Search {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Search {}

impl Parallel {
    /// Data parallelism: each rank has the whole model, and takes a share of each batch.
    pub fn data() -> Self {
        Self::tensor(1)
    }

    /// Tensor parallelism: each group of so many neighbouring `ranks` splits the model as its parallel operators say,
    /// such as [`replicate`](crate::Tensor::replicate). If there are several groups, each takes a share of each batch.
    pub fn tensor(ranks: usize) -> Self {
        Self {
            tensor_ranks: ranks,
            stages: 1,
            micro_batches: 1,
            shards_optimizer: false,
            shards_weights: false,
            syncs_norms: false,
            bucket_bytes: 4 << 20,
            search: None,
        }
    }

    /// Pipeline parallelism: the model is cut into so many `stages` of about equal work, each on a rank of its own. They work at
    /// once on different [micro-batches](Self::micro_batches), of which there are four for each stage. If there are ranks for
    /// several pipelines, each takes a share of each batch.
    pub fn pipeline(stages: usize) -> Self {
        Self { stages, micro_batches: stages.saturating_mul(4).max(1), ..Self::data() }
    }

    /// Into how many micro-batches each feed is cut. More keep the stages of a pipeline busier, and each needs less memory.
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: count, ..self }
    }

    /// Spreads the weights, their gradients and the optimizer's state over the ranks that share a batch. Each block of the model
    /// gathers its weights just before it needs them, so all those ranks must make the same calls, predictions too.
    pub fn shard_weights(self) -> Self {
        Self { shards_weights: true, ..self }
    }

    /// Has just one of the ranks that share a batch keep each weight's optimizer state, update it, and send it to the
    /// others.
    pub fn shard_optimizer(self) -> Self {
        Self { shards_optimizer: true, ..self }
    }

    /// Has each batch norm use the statistics of the whole batch, rather than those of the rank's share.
    pub fn sync_batch_norm(self) -> Self {
        Self { syncs_norms: true, ..self }
    }

    /// How many bytes of gradients are sent together. The default is 4 MiB. Larger buckets suit a link with a long
    /// latency, and smaller ones start earlier in backward.
    pub fn bucket_bytes(self, bytes: usize) -> Self {
        Self { bucket_bytes: bytes, ..self }
    }

    /// These settings, with the grid of ranks, the micro-batches and the sharding taken from `strategy`. Batch norms
    /// are synchronised if the model `has_norms`.
    pub(crate) fn following(self, strategy: &Strategy, has_norms: bool) -> Self {
        Self {
            tensor_ranks: strategy.tensor,
            stages: strategy.stages(),
            micro_batches: strategy.micro_batches,
            shards_weights: !strategy.sharded.is_empty(),
            syncs_norms: has_norms,
            search: None,
            ..self
        }
    }

    /// Whether the ranks that share a batch communicate in the middle of forward and backward, and not only to sum
    /// their gradients.
    pub(crate) fn talks_in_passes(self) -> bool {
        self.syncs_norms || self.shards_weights
    }
}
