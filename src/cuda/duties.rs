//! What sessions and plans launch beside the operators' kernels.

use std::borrow::Cow;
use std::cell::RefMut;
use std::time::Duration;

use slotgrad_kernels::copy::{Element, Transfer};
use slotgrad_kernels::cuda::Event;

use super::batch::JobKind;
use super::launcher::{Grid, Out, Temporary, launch};
use super::{Cuda, OnDevice, Raw, ceilings};
use crate::Result;
use crate::device::accelerator::Scalar;
use crate::device::execute::Executes;
use crate::gpu::{Gpu, Pass, device_kind};
use crate::plan::{Launch, Task};
use crate::task::frame::{Memory, Region};
use crate::task::span::{Remote, Span, SpanMut};
use crate::task::{DeviceKind, ElementType, Store};

device_kind!(Cuda);

impl Executes for Cuda {
    fn transfer(&self, transfer: &Transfer, from: Span<'_>, to: SpanMut<'_>, store: Store) -> Result<()> {
        let to = Out { adds: store == Store::Add, ..Out::overwrite(Self::slice_mut::<u8>(to)) };
        self.raw.transfer(transfer, Self::slice::<u8>(from), to)
    }

    fn bytes<'a>(&self, memory: &'a Memory<'_>, region: Region) -> Result<Cow<'a, [u8]>> {
        let mut bytes = vec![0; region.len];
        if let Span::Remote(remote) = memory.span(region) {
            // SAFETY: the region lies in a borrowed buffer.
            unsafe { self.raw.stream()?.download(remote.address, &mut bytes) }.on_device()?;
        }
        Ok(bytes.into())
    }
}

/// The addresses of some scalars as `f32`.
fn widened<const N: usize>(cuda: &Raw, scalars: [Scalar; N]) -> Result<[u64; N]> {
    let mut addresses = [0; N];
    for (position, (remote, element)) in scalars.into_iter().enumerate() {
        addresses[position] = remote.address;
        if element != ElementType::F32 {
            addresses[position] =
                cuda.temporary(Temporary::Kernel, N * size_of::<f32>())? + (position * size_of::<f32>()) as u64;
            let transfer = Transfer::new(&[], (element.into(), &[]), (Element::F32, &[]));
            cuda.transfer(&transfer, remote.address, Out::overwrite(addresses[position]))?;
        }
    }
    Ok(addresses)
}

fn one_thread() -> Grid {
    Grid::new([1; 3], [1; 3])
}

impl Gpu for Cuda {
    type Mark = Event;

    fn pass(&self) -> Result<RefMut<'_, Pass>> {
        self.raw.run().map(|run| RefMut::map(run, |run| &mut run.pass))
    }

    fn zero(&self, bytes: Remote) -> Result<()> {
        self.raw.fill_zeros(bytes.address, bytes.len)
    }

    fn flush(&self) -> Result<()> {
        self.raw.flush()
    }

    fn mark(&self) -> Result<Event> {
        let event = Event::timed(self.raw.setting.gpu).on_device()?;
        self.raw.stream()?.record(&event).on_device().map(|()| event)
    }

    fn elapsed(earlier: &Event, later: &Event) -> Result<Duration> {
        later.wait().and_then(|()| later.since(earlier)).on_device()
    }

    fn take_launches(&self, task: &Task, flops: u64) -> Result<Vec<Launch>> {
        Ok(self.raw.run()?.tally.as_mut().map(|tally| tally.take(task, flops)).unwrap_or_default())
    }

    fn ceilings(&self) -> Result<(f64, f64)> {
        ceilings::measure(&self.raw)
    }

    fn copy_unless_faulty(&self, pairs: &[[Remote; 2]]) -> Result<()> {
        pairs
            .iter()
            .try_for_each(|[from, to]| self.raw.add_job(JobKind::Copy, to.len, &[], &[from.address, to.address]))
    }

    fn check_loss(&self, loss: Scalar, denominator: Option<Scalar>, site: u64) -> Result<()> {
        let [loss, address] = widened(&self.raw, [loss, denominator.unwrap_or(loss)])?;
        launch!(self.raw, DEVICE.check_loss, one_thread(); loss, denominator.map_or(0, |_| address), [self.raw.record(), site])
    }

    fn skip_if_empty(&self, denominator: Scalar) -> Result<()> {
        let [denominator] = widened(&self.raw, [denominator])?;
        launch!(self.raw, DEVICE.skip_if_empty, one_thread(); denominator, self.raw.record())
    }

    fn check_finite(&self, tensors: &[Remote], site: u64) -> Result<()> {
        let norms = self.raw.temporary(Temporary::Kernel, tensors.len() * size_of::<f32>())?;
        let mut each = tensors.iter().zip((norms..).step_by(size_of::<f32>()));
        each.try_for_each(|(own, norm)| {
            self.raw.add_job(JobKind::Norm, own.len / size_of::<f32>(), &[], &[own.address, norm, site])
        })
    }

    fn gather_figures(&self, figures: [Scalar; 3], to: Remote) -> Result<()> {
        let [first, second, third] = widened(&self.raw, figures)?;
        launch!(self.raw, DEVICE.gather_figures, one_thread(); self.raw.record(), first, second, third, to.address)
    }
}
