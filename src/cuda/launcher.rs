//! A GPU as kernels see it.

use std::cell::{RefCell, RefMut};
use std::fmt;
use std::sync::{Mutex, MutexGuard};

use foldhash::HashMap;
use slotgrad_kernels::cuda::sources::{self, Source};
use slotgrad_kernels::cuda::{self as driver, Gpu, Memory, Stream};
use smallvec::SmallVec;

pub(super) use super::arguments::{Out, Pointer};
use super::batch::Batch;
pub(super) use super::resources::Temporary;
use super::resources::{self, Resources};
use super::tally::{Started, Tally};
use super::{Argument, Fault, OnDevice, Slice};
use crate::error::lock;
use crate::gpu::faults::Describe;
use crate::gpu::{Pass, launch_in_init};
use crate::{Error, Precision, Result};

/// The threads of a block in every built-in kernel.
pub(crate) const BLOCK: usize = 256;

/// A GPU, as a [`Kernel`](crate::task::Kernel) sees it. `init` compiles, and `forward` and `backward` launch.
pub struct Cuda {
    pub(super) raw: Raw,
}

/// All that a GPU can do for a kernel, by plain addresses and sizes. [`Cuda::raw`] gives it.
pub struct Raw {
    pub(super) setting: Setting,
    /// `None` in `init`.
    pub(super) run: Option<RefCell<Run>>,
}

/// What stays the same for a session.
#[derive(Clone, Copy)]
pub(super) struct Setting {
    pub gpu: &'static Gpu,
    pub resources: &'static Mutex<Resources>,
    pub precision: Precision,
    pub tf32: bool,
    pub cudnn: bool,
}

/// The state of the tasks that are being started or captured.
pub(super) struct Run {
    pub resources: MutexGuard<'static, Resources>,
    pub stream: Stream,
    pub pass: Pass,
    pub tables: Tables,
    pub batch: Option<Batch>,
    /// If it is there, launches are only listed, and no address is real.
    pub tally: Option<Tally>,
}

/// What launches refer to, which must live as long as a graph of them, by its contents.
pub(super) type Tables = HashMap<Vec<u64>, Memory>;

/// A compiled kernel.
#[derive(Clone, Copy, Debug)]
pub struct Function(&'static driver::Function);

/// The threads of a launch. One without blocks launches nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid(driver::Grid);

impl Grid {
    /// So many blocks along x, y and z, each of so many threads.
    pub fn new(blocks: [usize; 3], threads: [usize; 3]) -> Self {
        Self(driver::Grid { blocks, threads, shared: 0 })
    }

    /// The bytes of dynamic shared memory of each block, at most 48 KiB.
    pub fn shared(self, bytes: usize) -> Self {
        Self(driver::Grid { shared: bytes, ..self.0 })
    }

    /// So many blocks of 256 threads.
    pub fn blocks(count: usize) -> Self {
        Self::new([count, 1, 1], [BLOCK, 1, 1])
    }

    /// For a kernel that uses `Line` of `common.cuh`: as many warps for each line as its width makes worth while.
    pub fn lines(lines: usize, width: usize) -> Self {
        let lanes = (width / 16).next_power_of_two().clamp(32, BLOCK);
        Self::new([lines.div_ceil(BLOCK / lanes), 1, 1], [lanes, BLOCK / lanes, 1])
    }

    /// The number of blocks along x, y or z.
    pub fn count(self, axis: usize) -> usize {
        self.0.blocks[axis]
    }
}

impl Cuda {
    /// The kernel `name` of a CUDA C++ `source` without includes, which is compiled after the [prelude](super).
    /// Compiled sources are cached, in the process and on disk.
    pub fn compile(&self, source: &str, name: &str) -> Result<Function> {
        self.raw.load(name, &format!("{}#line 1\n{source}", sources::PRELUDE), name)
    }

    /// A grid for a kernel that loops with the prelude's `FOR_EACH(i, count)`.
    pub fn grid(&self, count: usize) -> Grid {
        self.raw.grid(count)
    }

    /// Starts a kernel, after those before it. The number, sizes and kinds of the arguments are checked against it.
    ///
    /// A step is captured once and then replayed, so `forward` and `backward` must make the same launches each time.
    ///
    /// # Safety
    /// The kernel must touch only the elements of its arguments, and write only those of `SliceMut`s and `Target`s.
    pub unsafe fn launch(&self, function: Function, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        self.raw.launch(function, grid, arguments)
    }

    /// In `forward` or `backward`: an argument with which a kernel can make the step fail, as it must on bad data. The kernel
    /// calls `fault.raise(first, second, third)`, and `describe` makes the step's error of those three numbers. The step then
    /// changes no weight.
    pub fn fault(&self, describe: fn([i64; 3]) -> Error) -> Result<Fault> {
        self.raw.fault(describe).map(Fault)
    }

    /// What the built-in kernels are made of: products, convolutions, copies, sums, temporaries and faults.
    ///
    /// # Safety
    /// Its methods take addresses and sizes on trust. Whatever they are asked to read or write must lie within a slot
    /// that the task may read or write, or within a temporary or a table.
    pub unsafe fn raw(&self) -> &Raw {
        &self.raw
    }
}

impl Raw {
    /// The kernel `name` of a whole `text`, to which no prelude is added. Messages call the text `file`.
    pub fn load(&self, file: &str, text: &str, name: &str) -> Result<Function> {
        self.setting.gpu.module(file, text).and_then(|module| module.function(name)).map(Function).on_device()
    }

    /// The kernel `name` of one of the library's own [`sources`].
    pub fn builtin(&self, source: &'static Source, name: &str) -> Result<Function> {
        self.variant(source, "", false, name)
    }

    /// The same from the source as it is after some `#define` lines, and after that of `PACKED` if it `is_packed`.
    pub fn variant(&self, source: &'static Source, definitions: &str, is_packed: bool, name: &str) -> Result<Function> {
        let definitions = [definitions, if is_packed { "#define PACKED\n" } else { "" }].concat();
        self.setting
            .gpu
            .builtin(source, &definitions)
            .and_then(|module| module.function(name))
            .map(Function)
            .on_device()
    }

    /// As [`Cuda::grid`].
    pub fn grid(&self, count: usize) -> Grid {
        Grid::blocks(count.div_ceil(BLOCK).min(32 * self.setting.gpu.processors))
    }

    /// As [`Cuda::launch`].
    pub fn launch(&self, function: Function, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        let values = SmallVec::<[_; 16]>::from_iter(arguments.iter().map(|argument| argument.value()));
        if grid.0.blocks.contains(&0) && self.run()?.tally.is_some() {
            return Ok(());
        }
        let words = values.iter().flat_map(|value| value.bytes().as_chunks().0).map(|word| u64::from_ne_bytes(*word));
        self.start(Started::plain(function.0.name()), words, |stream| {
            // SAFETY: whoever has taken a `Raw` vouches for what its launches touch. The backend passes the planner's regions.
            unsafe { function.0.launch(stream, grid.0, &values) }.on_device()
        })
    }

    /// All work goes to the stream through here, after any batch of jobs. `words` has the addresses that it touches.
    pub(crate) fn start(
        &self,
        what: Started,
        words: impl IntoIterator<Item = u64>,
        work: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        let stream = self.stream()?;
        if let Some(tally) = &mut self.run()?.tally {
            tally.add(Some(what), words);
            return Ok(());
        }
        work(stream)
    }

    pub(super) fn run(&self) -> Result<RefMut<'_, Run>> {
        self.run.as_ref().map(RefCell::borrow_mut).ok_or_else(launch_in_init)
    }

    /// The stream, with everything so far on it.
    pub(super) fn stream(&self) -> Result<Stream> {
        self.flush()?;
        Ok(self.run()?.stream)
    }

    pub(crate) fn record(&self) -> u64 {
        self.run().map_or(0, |run| run.pass.record)
    }

    /// The number of multiprocessors.
    pub fn processors(&self) -> usize {
        self.setting.gpu.processors
    }

    /// The precision of the session.
    pub fn precision(&self) -> Precision {
        self.setting.precision
    }

    /// A grid for `FOR_PACKS` of `floats.cuh`, where a thread takes eight elements.
    pub fn packs(&self, count: usize) -> Grid {
        self.grid(count.div_ceil(8))
    }

    /// A grid for `FOR_QUADS`, where a thread takes four elements.
    pub fn quads(&self, count: usize) -> Grid {
        self.grid(count.div_ceil(4))
    }

    /// A grid for `column_sums` of `common.cuh`, over each of `copies` matrices. Its blocks along y share the rows.
    pub fn columns(&self, copies: usize, rows: usize, width: usize) -> Grid {
        let across = width.next_power_of_two().min(32);
        let (blocks, down) = (copies * width.div_ceil(across), BLOCK / across);
        Grid::new([blocks, self.shares(blocks, rows / down), 1], [across, down, 1])
    }

    /// Into how many parts to cut the `terms` of each thread, for `blocks` to become enough to fill the GPU.
    pub fn shares(&self, blocks: usize, terms: usize) -> usize {
        (4 * self.processors() / blocks.max(1)).min(terms / 16).max(1)
    }

    /// Sets so many bytes to 0.
    pub fn fill_zeros(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: whoever has taken a `Raw` passes a part of a slot or of a temporary.
        let fill = |stream: Stream| unsafe { stream.fill(address, bytes, 0) }.on_device();
        if bytes == 0 { Ok(()) } else { self.start(Started::plain("fill"), [address], fill) }
    }

    /// Copies so many bytes, which must not overlap.
    pub fn copy(&self, from: impl Pointer, to: impl Pointer, bytes: usize) -> Result<()> {
        // SAFETY: whoever has taken a `Raw` passes parts of different slots, which the planner keeps apart.
        let copy = |stream: Stream| unsafe { stream.copy(from.at(), to.at(), bytes) }.on_device();
        if bytes == 0 { Ok(()) } else { self.start(Started::plain("copy"), [from.at(), to.at()], copy) }
    }

    /// In `init`: announces a later call of [`temporary`](Self::temporary).
    pub fn reserve(&self, which: Temporary, bytes: usize) {
        lock(self.setting.resources).reserve(which, bytes);
    }

    /// Memory that is the task's until it ends.
    pub fn temporary(&self, which: Temporary, bytes: usize) -> Result<u64> {
        // A batch that waits may be about to use it.
        self.flush()?;
        let Run { tally, resources, .. } = &mut *self.run()?;
        tally.as_mut().map_or_else(|| resources.temporary(which, bytes), |tally| Ok(tally.temporary(which, bytes)))
    }

    /// The address of a copy of `words`.
    pub fn table(&self, words: Vec<u64>) -> Result<u64> {
        let mut run = self.run()?;
        if run.tally.is_some() {
            return Ok(0);
        }
        if let Some(known) = run.tables.get(&words) {
            return Ok(known.address());
        }
        let mut memory = resources::allocate(self.setting.gpu, size_of_val(&words[..]))?;
        memory.upload(bytemuck::cast_slice(&words)).on_device()?;
        Ok(run.tables.entry(words).or_insert(memory).address())
    }

    /// The prelude's `Fault` for the present task. `describe` makes the step's error of the three numbers that a kernel
    /// raises it with.
    pub fn fault(&self, describe: Describe) -> Result<[u64; 2]> {
        let pass = &mut self.run()?.pass;
        Ok([pass.record, pass.site(describe)])
    }

    /// Raises a fault at the first of `indices` that is neither below `bound` nor `exempt`. Its details are the position, the index
    /// and the bound.
    pub fn check_indices(
        &self,
        indices: Slice<'_, i64>,
        bound: usize,
        exempt: Option<i64>,
        describe: Describe,
    ) -> Result<()> {
        let (grid, fault) = (Grid::blocks(indices.count().min(1)), self.fault(describe)?);
        launch!(self, DEVICE.check_indices, grid; indices, indices.count(), bound, exempt.is_some(), exempt.unwrap_or(0), fault)
    }
}

/// Two floats as a field of a kernel's struct.
pub fn floats(first: f32, second: f32) -> u64 {
    bytemuck::cast([first, second])
}

/// Sizes as the fields of a kernel's struct.
pub fn words<const N: usize>(sizes: [usize; N]) -> [u64; N] {
    sizes.map(|size| size as u64)
}

/// A kernel's struct from its fields, and zeros for the rest.
pub fn joined<const N: usize>(fields: impl IntoIterator<Item = u64>) -> [u64; N] {
    let mut fields = fields.into_iter();
    let all = std::array::from_fn(|_| fields.next().unwrap_or(0));
    assert!(fields.next().is_none(), "the struct has room for a tensor of any rank");
    all
}

/// Starts the built-in kernel `SOURCE.name`. After `packed` come the tensors and the distances that decide whether it is the one
/// that is compiled with `PACKED`.
macro_rules! launch {
    ($cuda:expr, $source:ident.$name:ident, $grid:expr $(, packed [$($tensor:expr),*] $distances:expr)?; $($argument:expr),* $(,)?) => {{
        let is_packed = false $(|| $crate::cuda::raw::are_packed(&[$(&$tensor),*], &$distances))?;
        $cuda.launch(
            $cuda.variant(&slotgrad_kernels::cuda::sources::$source, "", is_packed, stringify!($name))?,
            $grid,
            &[$(&$argument),*],
        )
    }};
}

pub(crate) use launch;

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

impl fmt::Debug for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Setting { gpu, tf32, cudnn, .. } = self.setting;
        let with = |is_on: bool, name| if is_on { name } else { "" };
        write!(f, "cuda ({}, sm_{}{}{})", gpu.name, gpu.architecture, with(tf32, ", tf32"), with(cudnn, ", cuDNN"))
    }
}
