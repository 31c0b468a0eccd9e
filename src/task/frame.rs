//! Carves a plan's memory into the slices that one task may touch.
//!
//! It rests on three facts, each established in this file:
//! 1. [`Memory`] holds pointers that came from live borrows, and knows which of them were exclusive.
//! 2. [`Operands::new`] refuses a task in which a written region overlaps any other.
//! 3. A [`Frame`] borrows the memory exclusively and hands out each slot once.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use smallvec::SmallVec;

use super::arguments::Arguments;
use super::layout::{ByAxis, Layout};
use super::span::{Remote, Span, SpanMut};
use super::{DeviceKind, ElementType, Mode, Store};
use crate::Result;
use crate::error::ensure;

/// A range of bytes in one of the [`Memory`]'s spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Region {
    pub space: usize,
    pub start: usize,
    pub len: usize,
}

/// What a task does to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum Access {
    Read,
    /// Fills it, whatever it held.
    Overwrite,
    /// Fills it on the first micro-batch of a step, and adds to it on the others.
    OverwriteOrAdd,
    /// Adds to it, or changes it in place.
    Modify,
    /// Fills it, having read there the operand that it replaces.
    Replace,
}

/// A value or a gradient of an [`Operand`].
#[derive(Debug)]
pub(crate) struct Part {
    pub region: Region,
    pub access: Access,
    pub element: ElementType,
    pub layout: Layout,
    /// The region holds stale bytes that the task has not yet taken on to write.
    stale: AtomicBool,
}

impl Part {
    pub fn new(region: Region, access: Access, element: ElementType, layout: Layout) -> Self {
        Self { region, access, element, layout, stale: AtomicBool::new(false) }
    }

    pub fn is_stale(&self) -> bool {
        self.stale.load(Ordering::Relaxed)
    }

    pub fn set_stale(&self, stale: bool) {
        self.stale.store(stale, Ordering::Relaxed);
    }
}

/// One tensor of a task.
#[derive(Debug)]
pub(crate) struct Operand {
    /// The position of its slot in the signature.
    pub slot: u32,
    pub element: ElementType,
    pub sizes: ByAxis,
    pub value: Option<Part>,
    pub gradient: Option<Part>,
}

/// The tensors of a task, in the order of their slots. What one of them writes, no other touches.
#[derive(Debug)]
pub(crate) struct Operands(Vec<Operand>);

impl Operands {
    pub fn new(operands: Vec<Operand>) -> Result<Self> {
        let operands = Self(operands);
        let parts = operands.parts().filter(|part| part.region.len > 0);
        let mut parts: SmallVec<[_; 16]> = parts.map(|part| (part.region, part.access)).collect();
        parts.sort_unstable_by_key(|(region, _)| *region);
        // How far the regions seen so far reach, and how far the written ones do.
        let (mut touched, mut written) = ((0, 0), (0, 0));
        for (region, access) in &parts {
            let (start, end) = ((region.space, region.start), (region.space, region.start.saturating_add(region.len)));
            let free = if *access == Access::Read { written } else { touched };
            ensure!(start >= free, Graph, "the planner gave overlapping memory to one task: please report this");
            touched = touched.max(end);
            if *access != Access::Read {
                written = end;
            }
        }
        Ok(operands)
    }

    pub fn list(&self) -> &[Operand] {
        &self.0
    }

    /// The memory that holds the list.
    pub fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<Operand>()
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.0.iter().flat_map(|operand| operand.value.iter().chain(&operand.gradient))
    }
}

#[derive(Clone, Copy)]
enum Space {
    Host { base: NonNull<u8>, len: usize, right: Right },
    Remote(Remote, Right),
}

#[derive(Clone, Copy, PartialEq)]
enum Right {
    Read,
    ReadConstant,
    Write,
}

impl Space {
    /// Aligned for any element type.
    const EMPTY: Self = Self::Host { base: NonNull::<u64>::dangling().cast(), len: 0, right: Right::Write };
}

/// The storage of a [`Memory`], kept between steps so that they need not allocate.
#[derive(Default)]
pub(crate) struct SpaceTable(Vec<Space>);

// SAFETY: the pointers are used only through a `Memory`, which first clears the table, then fills it from borrowed
// byte slices, and those may be used from any thread.
unsafe impl Send for SpaceTable {}
// SAFETY: a shared table gives out writable bytes only through a `SlotFrame`, whose regions no other frame shares.
unsafe impl Sync for SpaceTable {}

/// The buffers that a plan runs on, numbered, and borrowed for `'m`.
pub(crate) struct Memory<'m> {
    table: &'m mut SpaceTable,
    borrows: PhantomData<&'m mut &'m [u8]>,
}

impl<'m> Memory<'m> {
    /// Every space is empty until it is lent.
    pub fn new(table: &'m mut SpaceTable) -> Self {
        table.0.fill(Space::EMPTY);
        Self { table, borrows: PhantomData }
    }

    pub fn lend(&mut self, space: usize, bytes: impl Into<Span<'m>>) {
        let host = |bytes: &[u8], right| Space::Host { len: bytes.len(), base: NonNull::from(bytes).cast(), right };
        *self.table.place(space) = match bytes.into() {
            Span::Host(bytes) => host(bytes, Right::Read),
            Span::Constant(bytes) => host(bytes, Right::ReadConstant),
            Span::Remote(remote) => Space::Remote(remote, Right::Read),
        };
    }

    pub fn lend_mut(&mut self, space: usize, bytes: impl Into<SpanMut<'m>>) {
        *self.table.place(space) = match bytes.into() {
            SpanMut::Host(bytes) => {
                Space::Host { len: bytes.len(), base: NonNull::from(bytes).cast(), right: Right::Write }
            }
            SpanMut::Remote(remote) => Space::Remote(remote, Right::Write),
        };
    }

    /// Calls `work` with `bytes` lent as a constant, which need not live as long as the other spaces.
    pub fn with_constant<R>(&mut self, space: usize, bytes: &[u8], work: impl FnOnce(&mut Self) -> R) -> R {
        struct Lent<'a, 'm>(&'a mut Memory<'m>, usize);

        impl Drop for Lent<'_, '_> {
            fn drop(&mut self) {
                *self.0.table.place(self.1) = Space::EMPTY;
            }
        }

        // A span borrows the memory, so none outlives `work`, and the guard takes the bytes back however that ends.
        let (lent, base) = (Lent(self, space), NonNull::from(bytes).cast());
        *lent.0.table.place(space) = Space::Host { len: bytes.len(), base, right: Right::ReadConstant };
        work(lent.0)
    }

    /// The memory of a plan that runs inside a task. `window` is given the position and the length of each part of that
    /// task, and gives the space that it becomes and which of its bytes.
    pub fn within<'a>(
        &'a mut self,
        operands: &Operands,
        table: &'a mut SpaceTable,
        window: impl Fn(usize, usize) -> (usize, Range<usize>),
    ) -> Memory<'a> {
        let mut inner = Memory::new(table);
        for (position, Part { region, access, .. }) in operands.parts().enumerate() {
            let (space, bytes) = window(position, region.len);
            assert!(bytes.start <= bytes.end && bytes.end <= region.len, "a window lies outside its operand");
            let region = Region { start: region.start + bytes.start, len: bytes.len(), ..*region };
            // SAFETY: `self` is borrowed exclusively for `'a`, each window lies in a part of its own, and a part that is
            // written overlaps no other.
            unsafe {
                match access {
                    Access::Read => inner.lend(space, self.table.span(region)),
                    _ => inner.lend_mut(space, self.table.span_mut(region)),
                }
            }
        }
        inner
    }

    /// All of a space that has been lent.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn whole(&self, space: usize) -> Region {
        let (Space::Host { len, .. } | Space::Remote(Remote { len, .. }, _)) = self.table.0[space];
        Region { space, start: 0, len }
    }

    pub fn span(&self, region: Region) -> Span<'_> {
        // SAFETY: no frame exists while `self` is shared.
        unsafe { self.table.span(region) }
    }

    pub fn span_mut(&mut self, region: Region) -> SpanMut<'_> {
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.table.span_mut(region) }
    }

    /// A region of the host's memory.
    pub fn read(&self, region: Region) -> &[u8] {
        self.span(region).host().expect(ON_HOST)
    }

    /// A region of the host's memory.
    pub fn write(&mut self, region: Region) -> &mut [u8] {
        self.span_mut(region).host().expect(ON_HOST)
    }

    pub fn frame<'a, D: ?Sized>(
        &'a mut self,
        operands: &'a Operands,
        arguments: Arguments,
        device: &'a D,
    ) -> Frame<'a, D> {
        Frame { table: self.table, rest: &operands.0, slot: 0, arguments, device }
    }
}

const ON_HOST: &str = "the host's tasks get the host's memory";

impl SpaceTable {
    fn place(&mut self, index: usize) -> &mut Space {
        if self.0.len() <= index {
            self.0.resize(index + 1, Space::EMPTY);
        }
        &mut self.0[index]
    }

    /// The part of its space that `region` is, which is checked to lie in it.
    fn part(&self, region: Region) -> Space {
        let (start, len) = (region.start, region.len);
        match if len == 0 { return Space::EMPTY } else { self.0[region.space] } {
            Space::Host { base, len: whole, right } => {
                assert!(start <= whole && len <= whole - start, "a region lies outside its space");
                // SAFETY: `start` lies in the allocation.
                Space::Host { base: unsafe { base.add(start) }, len, right }
            }
            Space::Remote(remote, right) => Space::Remote(remote.part(start..start.saturating_add(len)), right),
        }
    }

    /// # Safety
    /// The table must be that of a live [`Memory`], and nothing may write the region for `'a`.
    unsafe fn span<'a>(&self, region: Region) -> Span<'a> {
        match self.part(region) {
            Space::Host { base, len, right } => {
                // SAFETY: the bytes are borrowed, and the caller vouches that nothing writes them.
                let bytes = unsafe { slice::from_raw_parts(base.as_ptr(), len) };
                if right == Right::ReadConstant { Span::Constant(bytes) } else { Span::Host(bytes) }
            }
            Space::Remote(remote, _) => Span::Remote(remote),
        }
    }

    /// # Safety
    /// The table must be that of a live [`Memory`], and nothing else may touch the region for `'a`.
    unsafe fn span_mut<'a>(&self, region: Region) -> SpanMut<'a> {
        match self.part(region) {
            // SAFETY: the bytes are borrowed exclusively, and the caller vouches that nothing else touches them.
            Space::Host { base, len, right: Right::Write } => unsafe {
                SpanMut::Host(slice::from_raw_parts_mut(base.as_ptr(), len))
            },
            Space::Remote(remote, Right::Write) => SpanMut::Remote(remote),
            _ => panic!("a task writes a read-only space"),
        }
    }
}

/// Hands out the slots in the signature's order, to fill the struct that a kernel for the device `D` takes.
pub struct Frame<'a, D: ?Sized> {
    table: &'a SpaceTable,
    /// The operands of this slot and of the later ones.
    rest: &'a [Operand],
    slot: u32,
    arguments: Arguments,
    pub(crate) device: &'a D,
}

impl<'a, D: ?Sized> Frame<'a, D> {
    pub(crate) fn next(&mut self) -> SlotFrame<'a> {
        let operands;
        (operands, self.rest) = self.rest.split_at(self.rest.iter().take_while(|each| each.slot == self.slot).count());
        self.slot += 1;
        SlotFrame { table: self.table, operands }
    }

    pub(crate) fn on<E>(self, device: &'a E) -> Frame<'a, E> {
        Frame { table: self.table, rest: self.rest, slot: self.slot, arguments: self.arguments, device }
    }
}

#[allow(missing_docs)]
impl<D: DeviceKind> Frame<'_, D> {
    pub fn skip(&mut self) {
        self.next();
    }

    pub fn mode(&self) -> Mode {
        self.arguments.mode
    }

    pub fn stepcount(&self) -> D::StepCount {
        self.device.step_count(self.arguments)
    }

    pub fn random(&self) -> D::Random {
        self.device.random(self.arguments)
    }
}

/// The sole right to some operands of a task. It is not `Clone`: it can only be split or reborrowed.
pub(crate) struct SlotFrame<'a> {
    table: &'a SpaceTable,
    operands: &'a [Operand],
}

impl<'a> SlotFrame<'a> {
    pub fn operands(&self) -> &'a [Operand] {
        self.operands
    }

    /// Splits off the first operand.
    pub fn pop(&mut self) -> Option<Self> {
        let first;
        (first, self.operands) = self.operands.split_at_checked(1)?;
        Some(Self { table: self.table, operands: first })
    }

    pub fn reborrow(&mut self) -> SlotFrame<'_> {
        SlotFrame { table: self.table, operands: self.operands }
    }

    /// The bytes of the `part` of an operand, if the task reads it.
    pub fn read(&self, operand: usize, part: Which) -> Option<Span<'a>> {
        let part = part.of(self.operands.get(operand)?).filter(|part| part.access == Access::Read)?;
        // SAFETY: the region lies in a space that is borrowed for `'a`, and no part of this task writes it.
        Some(unsafe { self.table.span(part.region) })
    }

    /// The bytes of the `part` of the first operand, if the task writes it, and whether they are stale. The caller
    /// takes on to write them, so they are stale only once.
    pub fn write(&mut self, part: Which) -> Option<(SpanMut<'_>, Store)> {
        self.write_at(0, part)
    }

    /// The same for any operand.
    pub fn write_at(&mut self, operand: usize, part: Which) -> Option<(SpanMut<'_>, Store)> {
        let part = part.of(self.operands.get(operand)?).filter(|part| part.access != Access::Read)?;
        let store = if part.is_stale() { Store::Overwrite } else { Store::Add };
        part.set_stale(false);
        // SAFETY: the region lies in an exclusively borrowed space, overlaps no other part of this task, and can be
        // reached only through `self`, which stays borrowed.
        Some((unsafe { self.table.span_mut(part.region) }, store))
    }
}

/// Selects a [`Part`] of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Which {
    Value,
    Gradient,
}

impl Which {
    pub fn of(self, operand: &Operand) -> Option<&Part> {
        match self {
            Self::Value => operand.value.as_ref(),
            Self::Gradient => operand.gradient.as_ref(),
        }
    }
}
