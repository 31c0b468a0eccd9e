//! What sessions and plans dispatch beside the operators' kernels.

use std::borrow::Cow;
use std::cell::RefMut;
use std::time::{Duration, Instant};

use slotgrad_kernels::copy::{Element, Transfer};

use super::Wgpu;
use super::bound::{Bound, Sealed};
use crate::Result;
use crate::device::accelerator::Scalar;
use crate::device::execute::Executes;
use crate::gpu::faults::NO_SAMPLES;
use crate::gpu::{Gpu, Pass, device_kind};
use crate::plan::{Launch, Task};
use crate::task::frame::{Memory, Region};
use crate::task::span::{Remote, Span, SpanMut};
use crate::task::{DeviceKind, Store};

device_kind!(Wgpu);

impl Executes for Wgpu {
    fn transfer(&self, transfer: &Transfer, from: Span<'_>, to: SpanMut<'_>, store: Store) -> Result<()> {
        self.transfer(transfer, Self::slice::<u8>(from).bound(), Self::target(to, store).bound(), 1.0)
    }

    fn bytes<'a>(&self, memory: &'a Memory<'_>, region: Region) -> Result<Cow<'a, [u8]>> {
        let mut bytes = vec![0; region.len];
        if let Span::Remote(remote) = memory.span(region) {
            self.flush_jobs().and_then(|()| self.context().download(remote, &mut bytes))?;
        }
        Ok(bytes.into())
    }
}

fn bound((bytes, element): Scalar) -> Bound {
    Bound::new(bytes, element.into())
}

impl Gpu for Wgpu {
    type Mark = Instant;

    fn pass(&self) -> Result<RefMut<'_, Pass>> {
        self.run().map(|run| RefMut::map(run, |run| &mut run.pass))
    }

    fn zero(&self, bytes: Remote) -> Result<()> {
        self.fill_zeros(Bound::new(bytes, Element::U8))
    }

    fn flush(&self) -> Result<()> {
        self.flush_jobs()
    }

    /// Not every adapter has a clock, so the host waits and reads its own.
    fn mark(&self) -> Result<Instant> {
        self.flush_jobs().and_then(|()| self.context().finish()).map(|()| Instant::now())
    }

    fn elapsed(earlier: &Instant, later: &Instant) -> Result<Duration> {
        Ok(*later - *earlier)
    }

    fn take_launches(&self, _: &Task, _: u64) -> Result<Vec<Launch>> {
        Ok(std::mem::take(&mut self.run()?.listed))
    }

    fn ceilings(&self) -> Result<(f64, f64)> {
        self.measure_ceilings()
    }

    fn copy_unless_faulty(&self, pairs: &[[Remote; 2]]) -> Result<()> {
        // An allocation is padded to whole words.
        let words = |all: Remote| Bound::new(Remote { len: all.len.next_multiple_of(4), ..all }, Element::I32);
        pairs.iter().try_for_each(|&[from, to]| self.add_copy(words(from), words(to)))
    }

    fn check_loss(&self, loss: Scalar, denominator: Option<Scalar>, site: u64) -> Result<()> {
        self.kernel("check_loss")
            .read("loss", bound(loss))
            .read("denominator", denominator.map(bound))
            .site(site)
            .run(1)
    }

    fn skip_if_empty(&self, denominator: Scalar) -> Result<()> {
        self.kernel("skip_if_empty").read("denominator", bound(denominator)).site(NO_SAMPLES as u64).run(1)
    }

    fn check_finite(&self, tensors: &[Remote], site: u64) -> Result<()> {
        let norms = self.temporary(super::driver::Temporary::Kernel, Element::F32, tensors.len())?;
        tensors
            .iter()
            .enumerate()
            .try_for_each(|(at, &own)| self.add_norm_of_site(Bound::new(own, Element::F32), norms.skip(at), site))
    }

    fn gather_figures(&self, figures: [Scalar; 3], to: Remote) -> Result<()> {
        let own = self.kernel("gather_figures").site(NO_SAMPLES as u64).write("figures", Bound::new(to, Element::I32));
        ["first_figure", "second_figure", "third_figure"]
            .into_iter()
            .zip(figures)
            .fold(own, |own, (name, figure)| own.read(name, bound(figure)))
            .run(1)
    }
}
