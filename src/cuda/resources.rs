//! What all sessions on one GPU share: the libraries' handles, and memory that holds nothing from one task to the next.

use std::collections::BTreeMap;
use std::sync::Mutex;

use slotgrad_kernels::cuda::dnn::Dnn;
use slotgrad_kernels::cuda::{Blas, Gpu, Memory};

use super::OnDevice;
use crate::Result;
use crate::error::lock;
use crate::gpu::no_room;

/// A piece of memory that a task may use until it ends. There are several, since the user of one may call that of another.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Temporary {
    /// A kernel's own.
    Kernel,
    /// The partial sums of a copy.
    Sums,
    /// Copies of a library's operands in the type and at the addresses that it needs.
    Staged,
}

/// Whoever holds its lock may put several launches in a row on the GPU's streams.
pub(super) struct Resources {
    gpu: &'static Gpu,
    blas: Option<Blas>,
    /// `None` until cuDNN has been looked for.
    dnn: Option<Result<Dnn>>,
    temporaries: [Option<Memory>; 3],
    reserved: [usize; 3],
}

/// Enough for the partial sums of all but very large models.
const LEAST_TEMPORARY: usize = 1 << 20;

impl Resources {
    pub fn of(gpu: &'static Gpu) -> &'static Mutex<Self> {
        static ALL: Mutex<BTreeMap<usize, &'static Mutex<Resources>>> = Mutex::new(BTreeMap::new());
        let new =
            || Self { gpu, blas: None, dnn: None, temporaries: Default::default(), reserved: [LEAST_TEMPORARY; 3] };
        lock(&ALL).entry(identity(gpu)).or_insert_with(|| Box::leak(Box::new(Mutex::new(new()))))
    }

    pub fn blas(&mut self) -> Result<&mut Blas> {
        Ok(match &mut self.blas {
            Some(blas) => blas,
            none => none.insert(Blas::new(self.gpu).on_device()?),
        })
    }

    /// Fails, with the reason, if there is no cuDNN that can be used.
    pub fn dnn(&mut self) -> Result<&mut Dnn> {
        self.dnn.get_or_insert_with(|| Dnn::new(self.gpu).on_device()).as_mut().map_err(|cause| cause.clone())
    }

    /// Announces a size, which the memory report then has.
    pub fn reserve(&mut self, which: Temporary, bytes: usize) {
        self.reserved[which as usize] = self.reserved[which as usize].max(bytes);
    }

    /// The address of at least `bytes`. It changes only when the temporary grows, which a captured run never makes it,
    /// since the same run has come before.
    pub fn temporary(&mut self, which: Temporary, bytes: usize) -> Result<u64> {
        self.reserve(which, bytes);
        let place = &mut self.temporaries[which as usize];
        place.take_if(|memory| memory.bytes() < bytes);
        Ok(match place {
            Some(memory) => memory.address(),
            none => none.insert(allocate(self.gpu, self.reserved[which as usize])?).address(),
        })
    }

    /// What a graph that uses the temporaries depends on.
    pub fn addresses(&self) -> [u64; 3] {
        self.temporaries.each_ref().map(|memory| memory.as_ref().map_or(0, Memory::address))
    }

    pub fn bytes(&self) -> usize {
        Blas::workspace_bytes() + self.reserved.iter().sum::<usize>()
    }
}

pub(super) fn identity(gpu: &'static Gpu) -> usize {
    std::ptr::from_ref(gpu).addr()
}

/// Memory for the device's own use, which no account counts.
pub(super) fn allocate(gpu: &'static Gpu, bytes: usize) -> Result<Memory> {
    Memory::new(gpu, bytes).on_device()?.ok_or_else(|| no_room(&gpu.name, bytes))
}

/// Cuts one piece of memory into several, each of which starts at a multiple of 256 bytes from the first.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScratchLayout(usize);

impl ScratchLayout {
    /// The offset of a new piece of so many bytes.
    pub fn take(&mut self, bytes: usize) -> u64 {
        let start = self.0.next_multiple_of(256);
        self.0 = start.saturating_add(bytes);
        start as u64
    }

    /// The size of the whole.
    pub fn bytes(self) -> usize {
        self.0
    }

    /// The same, as the elements of a scratch or a stash of `f32`.
    pub fn floats(self) -> usize {
        self.0.div_ceil(size_of::<f32>())
    }
}
