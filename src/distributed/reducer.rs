//! Sums the gradients of the ranks that share a batch. Each bucket of gradients is sent as soon as it is complete,
//! while the backward of the step's last micro-batch goes on.

use super::Parallel;
use super::buckets::{buckets, first_uses};
use super::thread::CommunicationThread;
use crate::batching::Tally;
use crate::device::Buffer;
use crate::engine::{Executor, Parameter, PendingBackward, Reducer};
use crate::graph::GraphData;
use crate::ranks::{Exchange, Tag};
use crate::weights::{Entry, Table};
use crate::{Device, Result};

const STARTED: &str = "the thread starts before the first gradient is sent";

pub(super) struct DataParallel {
    parallel: Parallel,
    /// For each parameter, the first node that uses it. This is empty for a traced model, which has no single graph.
    first_uses: Vec<usize>,
    /// The parameters that the latest step has trained, and their buckets.
    trained: Vec<usize>,
    buckets: Vec<Vec<usize>>,
    /// For each rank: `states` has the ids of the states that it broadcasts to the others, and `updated` has the
    /// store's entries of the weights that it alone updates.
    states: Vec<Vec<usize>>,
    updated: Vec<Vec<usize>>,
    thread: Option<CommunicationThread>,
}

impl DataParallel {
    pub fn new(parallel: Parallel, graph: Option<&GraphData>) -> Self {
        let (trained, buckets, states, updated, thread) = Default::default();
        Self { parallel, first_uses: graph.map_or(Vec::new(), first_uses), trained, buckets, states, updated, thread }
    }

    /// Learns what the other ranks' traces have done in this step. Returns the parameters that a gradient has reached
    /// on any rank, and notes that each changed state is to come from the first rank that has changed it.
    fn survey(&mut self, Executor { parameters, settings, .. }: &mut Executor) -> Result<Vec<usize>> {
        const REACHED: u8 = 1;
        const CHANGED: u8 = 2;
        let (ranks, mut ids) = (&settings.mesh.data, Vec::new());
        parameters.list(&mut ids, |_| true);
        let flags = |own: &Parameter| u8::from(own.is_reached) * REACHED + u8::from(own.state.is_changed) * CHANGED;
        let (own, mut all) = (Vec::from_iter(ids.iter().map(|&id| flags(&parameters[id]))), Vec::new());
        all.resize(ranks.count() * own.len(), 0);
        ranks.gather(Tag::Gradients, 1, &own, &mut all, ranks.count())?;
        let first = |place: usize, flag| (0..ranks.count()).find(|rank| all[rank * own.len() + place] & flag != 0);
        self.states.iter_mut().for_each(Vec::clear);
        for (id, rank) in ids.iter().enumerate().filter_map(|(place, &id)| Some((id, first(place, CHANGED)?))) {
            parameters[id].allocate_state(&settings.devices, false)?;
            // A rank that only receives the state allows infinities in it. The rank that has run the state's operators
            // knows whether they do, and checks it.
            let state = &mut parameters[id].state;
            (state.allows_infinity, state.is_changed) = (state.allows_infinity || !state.is_changed, true);
            self.states[rank].push(id);
        }
        Ok(ids.iter().enumerate().filter(|&(place, _)| first(place, REACHED).is_some()).map(|(_, &id)| id).collect())
    }

    /// Makes the buckets of the `trained` parameters, unless the step before trained the same ones, and starts a
    /// communication thread with enough room for them.
    fn arrange(&mut self, executor: &Executor, trained: &[usize]) -> Result<()> {
        let (parameters, ranks) = (&executor.parameters, &executor.settings.mesh.gradients);
        if self.trained != trained {
            trained.clone_into(&mut self.trained);
            self.buckets = buckets(parameters, trained, &self.first_uses, self.parallel.bucket_bytes);
            self.updated = vec![Vec::new(); ranks.count()];
            let owned = trained.iter().filter_map(|&id| parameters[id].owner.zip(parameters[id].entry));
            owned.for_each(|(owner, entry)| self.updated[owner].push(entry));
        }
        let sent = self.buckets.iter().chain(&self.states).flatten().map(|&id| parameters[id].tensor.bytes()).sum();
        let (requests, packing) = (self.buckets.len() + ranks.count(), self.host_bytes(executor.device(), sent));
        if self.thread.as_ref().is_none_or(|thread| !thread.has_room(requests, packing)) {
            self.thread = None;
            self.thread = Some(CommunicationThread::start(ranks.clone(), parameters.len() + ranks.count(), packing)?);
        }
        Ok(())
    }
}

impl Reducer for DataParallel {
    /// The size of the buffer in which small tensors are packed together. An accelerator needs no such buffer.
    fn host_bytes(&self, device: &Device, bytes: usize) -> usize {
        if device.accelerator().is_some() { 0 } else { bytes.min(self.parallel.bucket_bytes) }
    }

    fn reduce(
        &mut self,
        executor: &mut Executor,
        last: Option<PendingBackward<'_>>,
        trained: Option<&[usize]>,
        tally: &mut Tally,
        place: usize,
    ) -> Result<()> {
        if let Some(last) = &last {
            executor.parameters.reach(last.pass, &executor.settings.devices, last.context.accumulate)?;
        }
        self.states.resize_with(executor.settings.mesh.data.count(), Vec::new);
        match trained {
            Some(trained) => {
                // As in PyTorch, the first rank's running statistics are everyone's.
                executor.parameters.list(&mut self.states[0], |parameter| parameter.state.is_changed);
                self.arrange(executor, trained)
            }
            None => self.survey(executor).and_then(|trained| self.arrange(executor, &trained)),
        }?;
        // A gradient that this rank has not computed counts as 0.
        self.trained.iter().try_for_each(|&id| executor.parameters[id].reach(&executor.settings.devices, true))?;

        // Two groups of NCCL that work at once on one GPU can deadlock, so there backward's own collectives go first.
        let has_collectives = self.parallel.tensor_ranks > 1 || self.parallel.talks_in_passes();
        let overlaps = !has_collectives || executor.device().accelerator().is_none();
        let [gradient, state]: [fn(&mut Parameter) -> &mut Buffer; 2] =
            [|own| &mut own.gradient, |own| &mut own.state.working];
        let thread = self.thread.as_mut().expect(STARTED);
        let mut tasks = last.as_ref().map_or(0..0, |last| last.pass.compiled().backward.clone());
        for bucket in &self.buckets {
            if let Some(last) = &last {
                let departure = if overlaps { last.pass.gradients_end(bucket).max(tasks.start) } else { tasks.end };
                last.run(executor, std::mem::replace(&mut tasks.start, departure)..departure)?;
            }
            thread.send(Exchange::AllReduce, &mut executor.parameters, bucket, gradient);
        }
        last.iter().try_for_each(|last| last.run(executor, tasks.clone()))?;

        let Executor { parameters, settings, .. } = executor;
        let states = || self.states.iter().enumerate().filter(|(_, ids)| !ids.is_empty());
        states().for_each(|(rank, ids)| thread.send(Exchange::Broadcast(rank), parameters, ids, state));
        tally.merge(|sums| settings.mesh.data.sum_wide(Tag::Tallying, place, sums))?;
        let sent = self.buckets.iter().map(|ids| (ids, gradient)).chain(states().map(|(_, ids)| (ids, state)));
        sent.map(|(ids, buffer)| thread.collect(parameters, ids, buffer)).fold(Ok(()), Result::and)
    }

    fn share_weights(&mut self, weights: &mut Table) -> Result<()> {
        let buffer: fn(&mut Entry) -> &mut Buffer = |entry| {
            entry.version += 1;
            &mut entry.buffer
        };
        let (thread, entries) = (self.thread.as_mut().expect(STARTED), &mut weights.entries);
        let each = || self.updated.iter().enumerate().filter(|(_, own)| !own.is_empty());
        each().for_each(|(owner, own)| thread.send(Exchange::Broadcast(owner), entries, own, buffer));
        each().map(|(_, own)| thread.collect(entries, own, buffer)).fold(Ok(()), Result::and)
    }
}
