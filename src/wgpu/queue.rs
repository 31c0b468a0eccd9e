//! The commands of all sessions on an adapter, in their order. They gather in one command buffer until something is read.

use std::sync::{Arc, OnceLock};

use wgpu::{BufferUsages, MapMode};

use super::adapter::{Context, count};
use crate::Result;
use crate::error::lock;
use crate::gpu::faults::Inbox;
use crate::task::span::Remote;

/// The most bytes that pass through one buffer on their way to or from the host.
const PIECE: usize = 8 << 20;
/// The host waits once it has so many bytes on their way, and keeps no more than that in buffers that are free.
const MOST_STAGED: usize = 256 << 20;

/// A dispatch, ready to be made again.
#[derive(Clone)]
pub(super) struct Command {
    pub pipeline: wgpu::ComputePipeline,
    pub tensors: wgpu::BindGroup,
    pub groups: [u32; 2],
}

/// Whether a buffer has been mapped, once that is known.
type Mapped = Arc<OnceLock<bool>>;

fn map(buffer: &wgpu::Buffer, mode: MapMode) -> Mapped {
    let mapped = Mapped::default();
    let set = Arc::clone(&mapped);
    buffer.map_async(mode, .., move |result| _ = set.set(result.is_ok()));
    mapped
}

#[derive(Default)]
pub(super) struct Commands {
    /// It ends before its encoder is used again.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    latest: Option<wgpu::SubmissionIndex>,
    /// The buffers that the encoder's uploads come from, and those of earlier ones, which are free once they are mapped again.
    sending: Vec<wgpu::Buffer>,
    sent: Vec<(wgpu::Buffer, Mapped)>,
    /// What downloads and copies go through.
    landing: Option<ReadbackBuffer>,
    bounce: Option<wgpu::Buffer>,
}

impl Commands {
    fn encoder(&mut self, context: &Context) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        self.encoder.get_or_insert_with(|| context.device.create_command_encoder(&Default::default()))
    }

    fn submit(&mut self, context: &Context) -> Result<Option<wgpu::SubmissionIndex>> {
        self.pass = None;
        if let Some(encoder) = self.encoder.take() {
            count("submissions");
            self.latest =
                Some(context.queue.submit([encoder.finish()]).ok_or_else(|| context.failed("has been lost"))?);
            self.sent.extend(self.sending.drain(..).map(|buffer| (buffer.clone(), map(&buffer, MapMode::Write))));
        }
        context.check().map(|()| self.latest.clone())
    }

    /// A mapped buffer for so many bytes.
    fn stage(&mut self, context: &Context, bytes: usize) -> Result<wgpu::Buffer> {
        let size = bytes.next_power_of_two().max(1 << 10);
        let free = |all: &Self| {
            all.sent.iter().position(|(own, mapped)| own.size() == size as u64 && mapped.get() == Some(&true))
        };
        let held = |all: &Self| {
            all.sending.iter().chain(all.sent.iter().map(|(own, _)| own)).map(wgpu::Buffer::size).sum::<u64>()
        };
        if free(self).is_none() {
            let is_full = held(self) > MOST_STAGED as u64;
            context.wait(if is_full { self.submit(context)? } else { None })?;
            self.sent.retain(|(own, _)| !is_full || own.size() == size as u64);
        }
        match free(self) {
            Some(position) => Ok(self.sent.swap_remove(position).0),
            None => context.own_buffer(size, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC, true),
        }
    }
}

impl Context {
    pub fn submit(&self) -> Result<Option<wgpu::SubmissionIndex>> {
        lock(&self.commands).submit(self)
    }

    /// Waits for all that has been started.
    pub fn finish(&self) -> Result<()> {
        count("waits");
        self.wait(self.submit()?)
    }

    pub fn dispatch(&self, all: &[Command]) {
        let mut commands = lock(&self.commands);
        let mut pass = commands
            .pass
            .take()
            .unwrap_or_else(|| commands.encoder(self).begin_compute_pass(&Default::default()).forget_lifetime());
        for Command { pipeline, tensors, groups: [across, down] } in all {
            count("dispatches");
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, tensors, &[]);
            pass.dispatch_workgroups(*across, *down, 1);
        }
        commands.pass = Some(pass);
    }

    /// Copies each piece to its offset in a whole allocation.
    pub fn send(&self, to: Remote, pieces: &[(usize, &[u8])]) -> Result<()> {
        for (buffer, offset, range) in self.pieces(to, PIECE) {
            let mut commands = lock(&self.commands);
            let stage = commands.stage(self, range.len())?;
            let mut view =
                stage.get_mapped_range_mut(..).map_err(|cause| self.failed(&format!("has failed ({cause})")))?;
            for &(start, bytes) in pieces {
                let (first, end) = (start.max(range.start), (start + bytes.len()).min(range.end));
                if first < end {
                    view.slice(first - range.start..end - range.start)
                        .copy_from_slice(&bytes[first - start..end - start]);
                }
            }
            drop(view);
            stage.unmap();
            commands.encoder(self).copy_buffer_to_buffer(
                &stage,
                0,
                &buffer,
                offset,
                range.len().next_multiple_of(4) as u64,
            );
            commands.sending.push(stage);
        }
        Ok(())
    }

    pub fn download(&'static self, from: Remote, to: &mut [u8]) -> Result<()> {
        let known = lock(&self.commands).landing.take().filter(|own| own.room() >= from.len.min(PIECE));
        let mut landing =
            known.map_or_else(|| ReadbackBuffer::new(self, from.len.min(PIECE).next_power_of_two()), Ok)?;
        for (start, piece) in (0..).step_by(PIECE).zip(to.chunks_mut(PIECE)) {
            landing.request(from.part(start..start + piece.len()))?;
            landing.take(piece)?;
        }
        lock(&self.commands).landing = Some(landing);
        Ok(())
    }

    /// Copies whole words between two allocations. They may lie in one buffer, within which wgpu does not copy.
    pub fn copy(&self, from: Remote, to: Remote) -> Result<()> {
        const BOUNCED: usize = 1 << 20;
        // An allocation in several buffers starts at the start of the first, so both are cut alike.
        for ((source, start, range), (destination, offset, _)) in
            self.pieces(from, BOUNCED).into_iter().zip(self.pieces(to, BOUNCED))
        {
            let mut commands = lock(&self.commands);
            let new = || self.own_buffer(BOUNCED, BufferUsages::COPY_SRC | BufferUsages::COPY_DST, false);
            let bounce = commands.bounce.take().map_or_else(new, Ok)?;
            commands.encoder(self).copy_buffer_to_buffer(&source, start, &bounce, 0, range.len() as u64);
            commands.encoder(self).copy_buffer_to_buffer(&bounce, 0, &destination, offset, range.len() as u64);
            commands.bounce = Some(bounce);
        }
        self.check()
    }

    /// Sets whole words to 0.
    pub fn clear(&self, bytes: Remote) -> Result<()> {
        for (buffer, offset, range) in self.pieces(bytes, usize::MAX) {
            lock(&self.commands).encoder(self).clear_buffer(&buffer, offset, Some(range.len() as u64));
        }
        self.check()
    }
}

/// A buffer that the host can read.
pub(super) struct ReadbackBuffer {
    context: &'static Context,
    buffer: wgpu::Buffer,
    /// The copy that is under way, and the bytes by which it starts early, at a whole word.
    coming: Option<(Option<wgpu::SubmissionIndex>, Mapped, usize)>,
}

/// What a copy may need beyond its bytes, to start and end at whole words.
const SLACK: usize = 8;

impl ReadbackBuffer {
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let buffer = context.own_buffer(
            bytes.next_multiple_of(8) + SLACK,
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            false,
        )?;
        Ok(Self { context, buffer, coming: None })
    }

    fn room(&self) -> usize {
        self.buffer.size() as usize - SLACK
    }
}

impl Inbox for ReadbackBuffer {
    fn request(&mut self, from: Remote) -> Result<()> {
        self.take(&mut [])?;
        let early = (from.address % 4) as usize;
        let pieces = self.context.pieces(
            Remote { address: from.address - early as u64, len: (early + from.len).next_multiple_of(4) },
            usize::MAX,
        );
        let mut commands = lock(&self.context.commands);
        for (buffer, offset, range) in pieces {
            commands.encoder(self.context).copy_buffer_to_buffer(
                &buffer,
                offset,
                &self.buffer,
                range.start as u64,
                range.len() as u64,
            );
        }
        self.coming = Some((commands.submit(self.context)?, map(&self.buffer, MapMode::Read), early));
        Ok(())
    }

    fn has_arrived(&self) -> Result<bool> {
        self.context.wait(None).map(|()| self.coming.iter().all(|(_, mapped, _)| mapped.get().is_some()))
    }

    fn take(&mut self, to: &mut [u8]) -> Result<()> {
        let Some((submission, mapped, early)) = self.coming.clone() else { return self.context.check() };
        if !self.has_arrived()? {
            count("waits");
        }
        // Another thread may have seen the end first, and be about to say so.
        while mapped.get().is_none() {
            self.context.wait(submission.clone())?;
        }
        let view = self
            .buffer
            .get_mapped_range(..)
            .map_err(|cause| self.context.failed(&format!("has been lost ({cause})")))?;
        to.copy_from_slice(&view[early..early + to.len()]);
        drop(view);
        self.buffer.unmap();
        self.coming = None;
        Ok(())
    }
}
