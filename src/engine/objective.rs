//! The loss from which a backward pass starts.

use std::sync::OnceLock;

use super::probe::check_splittable;
use crate::batching::{Batching, Loss};
use crate::graph::ValueId;
use crate::{Device, Graph, Result};

/// A loss, and what is known of how its micro-batches combine. Each fact is worked out when it is first needed.
pub(crate) struct Objective {
    graph: Graph,
    pub value: ValueId,
    batching: Batching,
    /// For each source, whether it stands for a value that a trace has computed and read. It is empty for a static
    /// graph.
    was_read: Vec<bool>,
    loss: OnceLock<Loss>,
    splittable: OnceLock<Result<()>>,
}

impl Objective {
    pub fn new(graph: Graph, value: ValueId, batching: Batching, was_read: Vec<bool>) -> Self {
        Self { graph, value, batching, was_read, loss: OnceLock::new(), splittable: OnceLock::new() }
    }

    pub fn loss(&self) -> &Loss {
        let was_read = |source: usize| self.was_read.get(source) == Some(&true);
        self.loss.get_or_init(|| Loss::of(&self.graph.0, self.value, &self.batching, &was_read))
    }

    /// Fails unless micro-batches and ranks can give the loss of the whole batch.
    pub fn check_splittable(&self, device: &Device) -> Result<()> {
        self.splittable.get_or_init(|| check_splittable(&self.graph.0, self.loss(), device)).clone()
    }
}
