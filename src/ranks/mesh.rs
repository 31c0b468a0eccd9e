//! The ranks of a job as a grid, and the groups that its rows and columns form.

use std::sync::Arc;

use super::{Ranks, Tag};
use crate::Result;
use crate::error::{ensure, lock};

/// The groups that one rank belongs to. Ranks with consecutive numbers form a tensor-parallel group, and the stages of
/// a pipeline lie furthest apart: `rank = (stage * data_groups + data_group) * tensor_ranks + tensor_rank`.
#[derive(Clone, Default)]
pub(crate) struct Mesh {
    pub world: Ranks,
    /// The ranks that see the same samples as this one: its `tensor` group in each of the `stages`.
    pub model: Ranks,
    /// The ranks that hold the parts of the same split layers.
    pub tensor: Ranks,
    /// The ranks that hold the same part of the model, and see different samples.
    pub data: Ranks,
    /// The same ranks as `data`, as a separate group for the communication thread. That thread's collectives keep no
    /// order with the caller's, so the two cannot share a group.
    pub gradients: Ranks,
    /// The ranks that run the stages of one pipeline, on the same samples.
    pub stages: Ranks,
    /// Two pairs of ranks: this one with the stage before it, and this one with the stage after it. At an end of the
    /// pipeline, the group has only this rank.
    pub neighbours: [Ranks; 2],
}

impl Ranks {
    /// Arranges the ranks as so many `stages`, each with groups of `tensor` neighbours.
    pub(crate) fn mesh(&self, tensor: usize, stages: usize) -> Result<Mesh> {
        let (rank, count, each) = (self.rank(), self.count(), tensor.saturating_mul(stages));
        if count == 1 && each > 0 {
            return Ok(Mesh::default());
        }
        // The ranks compare their arguments first, so that all get an error if they differ, even a rank whose own are
        // valid.
        self.collective(Tag::Building, [tensor, stages], |_| {})?;
        let method = if stages == 1 { "tensor" } else { "pipeline" };
        ensure!(
            count.is_multiple_of(each),
            Setting,
            "{count} ranks do not make groups of {each} for `Parallel::{method}`: start a multiple of that"
        );
        let mut meshes = lock(&self.0.meshes);
        let known = meshes.iter().position(|mesh| mesh.tensor.count() == tensor && mesh.stages.count() == stages);
        let position = known.unwrap_or_else(|| {
            let data = count / each;
            let (part, share, stage) = (rank % tensor, rank / tensor % data, rank / (tensor * data));
            // Splitting a transport is a collective, which all ranks must call or none. So the size of the `largest`
            // group of this kind decides that, and not the size of this rank's own.
            let group = |colour, rank, count, largest: usize| {
                let transport = self.0.transport.as_ref().filter(|_| largest > 1).map(|own| lock(own).split(colour));
                Self::new(rank, count, transport, Arc::clone(&self.0.job))
            };
            let (line, across) = (share * tensor + part, || group(stage * tensor + part, share, data, data));
            // A stage is in two pairs, but a split puts each rank in one group. So one split makes the pairs that start
            // at even stages, and another those that start at odd ones.
            let [even, odd] = [0, 1].map(|shift| {
                let (pair, place) = ((stage + shift) / 2, (stage + shift) % 2);
                let has_partner = if place == 0 { stage + 1 < stages } else { stage > 0 };
                let (rank, count) = if has_partner { (place, 2) } else { (0, 1) };
                group(line * stages + pair, rank, count, stages - shift)
            });
            let layers = group(rank / tensor, part, tensor, tensor);
            meshes.push(Mesh {
                world: Self::default(),
                model: if stages == 1 { layers.clone() } else { group(share, stage * tensor + part, each, each) },
                tensor: layers,
                data: across(),
                gradients: across(),
                stages: group(line, stage, stages, stages),
                neighbours: if stage % 2 == 0 { [odd, even] } else { [even, odd] },
            });
            meshes.len() - 1
        });
        Ok(Mesh { world: self.clone(), ..meshes[position].clone() })
    }
}
