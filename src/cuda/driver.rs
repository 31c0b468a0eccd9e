//! A GPU's memory and stream. Tasks run one by one at first, and as one captured graph once their addresses repeat.

use std::cell::RefCell;
use std::fmt;
use std::sync::{Arc, Mutex};

use slotgrad_kernels::cuda::{Gpu, Graph, Memory, Pinned};

use super::launcher::{Run, Setting, Tables};
use super::resources::{self, Resources};
use super::staging::Uploads;
use super::tally::Tally;
use super::{Cuda, OnDevice, Options, Raw};
use crate::device::accelerator::RemoteMemory;
use crate::error::lock;
use crate::gpu::faults::Inbox;
use crate::gpu::{self, Pass, Start};
use crate::ranks::Ranks;
use crate::task::erased::NarrowStorage;
use crate::task::span::Remote;
use crate::{Error, Precision, Result};

/// A static session copies two lists of states. A traced one has new lists all the time.
const KEPT_TABLES: usize = 8;

pub(super) struct Driver {
    setting: Setting,
    uploads: Mutex<Uploads>,
    lease: Arc<Lease>,
}

/// What a device and all its sessions share. When the last of them goes, other programs get the memory that they have freed.
struct Lease(&'static Gpu);

impl Drop for Lease {
    fn drop(&mut self) {
        _ = self.0.release_idle_memory();
    }
}

#[derive(Default)]
pub(super) struct Recorded {
    /// Every address that the latest run depended on.
    addresses: Vec<u64>,
    tables: Tables,
    graph: Option<Graph>,
}

impl Driver {
    pub fn new(gpu: &'static Gpu, &Options { tf32, cudnn, .. }: &Options) -> Self {
        let resources = Resources::of(gpu);
        let missed = |cause: &Error| tracing::warn!("convolutions and attention will be slower without cuDNN: {cause}");
        let cudnn = cudnn && lock(resources).dnn().inspect_err(missed).is_ok();
        let setting = Setting { gpu, resources, precision: Precision::F32, tf32, cudnn };
        Self { setting, uploads: Mutex::new(Uploads::new(gpu)), lease: Arc::new(Lease(gpu)) }
    }

    fn launch(
        &self,
        how: Start,
        recorded: &mut Recorded,
        cuda: &Cuda,
        work: impl FnOnce(&Cuda) -> Result<()>,
    ) -> Result<()> {
        let (gpu, earlier) = (self.setting.gpu, std::mem::take(&mut recorded.addresses));
        let Start::Repeated(mut addresses) = how else { return work(cuda) };
        addresses.extend(cuda.raw.run()?.resources.addresses());
        if addresses == earlier {
            let graph = match &mut recorded.graph {
                Some(graph) => graph,
                none => {
                    cuda.raw.run()?.stream = gpu.recording;
                    none.insert(gpu.recording.capture(|| work(cuda)).on_device()??)
                }
            };
            // SAFETY: each address in the graph is among `addresses`, which have not changed, or in a kept table.
            unsafe { gpu.stream.replay(graph) }.on_device()?;
        } else {
            (recorded.graph, cuda.raw.run()?.tables) = Default::default();
            work(cuda)?;
        }
        recorded.addresses = addresses;
        Ok(())
    }
}

impl gpu::Driver for Driver {
    type Gpu = Cuda;
    type Recorded = Recorded;
    const MODULE: &str = "cuda";

    fn for_session(&self, precision: Precision) -> Self {
        let uploads = Mutex::new(Uploads::new(self.setting.gpu));
        Self { setting: Setting { precision, ..self.setting }, uploads, lease: Arc::clone(&self.lease) }
    }

    fn planning(&self) -> Cuda {
        Cuda { raw: Raw { setting: self.setting, run: None } }
    }

    fn narrow_storage(&self) -> NarrowStorage {
        if self.setting.precision == Precision::Bf16 { NarrowStorage::Direct } else { NarrowStorage::None }
    }

    fn identity(&self) -> usize {
        resources::identity(self.setting.gpu)
    }

    fn processor(&self) -> (String, String) {
        (self.setting.gpu.name.clone(), format!("sm_{}", self.setting.gpu.architecture))
    }

    fn workspace_bytes(&self) -> usize {
        lock(self.setting.resources).bytes()
    }

    fn connect(&self, ranks: &Ranks) -> Result<()> {
        ranks.connect(self.setting.gpu)
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn RemoteMemory>>> {
        Ok(Memory::new(self.setting.gpu, bytes).on_device()?.map(|memory| Box::new(memory) as _))
    }

    fn send(&self, to: &mut dyn RemoteMemory, pieces: &[(usize, &[u8])]) -> Result<()> {
        let fill = |all: &mut [u8]| {
            pieces.iter().for_each(|&(start, bytes)| all[start..][..bytes.len()].copy_from_slice(bytes))
        };
        lock(&self.uploads).send(to.remote(), fill)
    }

    fn download(&self, from: Remote, to: &mut [u8]) -> Result<()> {
        // SAFETY: it is a part of a live allocation.
        unsafe { self.setting.gpu.stream.download(from.address, &mut to[..from.len]) }.on_device()
    }

    fn inbox(&self, bytes: usize) -> Result<Box<dyn Inbox>> {
        Ok(Box::new((self.setting.gpu, Pinned::new(self.setting.gpu, bytes).on_device()?)))
    }

    fn start(
        &self,
        how: Start,
        recorded: &mut Recorded,
        pass: &mut Pass,
        work: impl FnOnce(&Cuda) -> Result<()>,
    ) -> Result<()> {
        if how == Start::Watched || (how == Start::Alone && recorded.tables.len() > KEPT_TABLES) {
            recorded.tables.clear();
        }
        let run = Run {
            resources: lock(self.setting.resources),
            stream: self.setting.gpu.stream,
            pass: std::mem::take(pass),
            tables: std::mem::take(&mut recorded.tables),
            batch: None,
            tally: (how == Start::Listed).then(Tally::default),
        };
        let cuda = Cuda { raw: Raw { setting: self.setting, run: Some(RefCell::new(run)) } };
        let result = self.launch(how, recorded, &cuda, work);
        cuda.raw
            .run
            .map(RefCell::into_inner)
            .into_iter()
            .for_each(|run| (*pass, recorded.tables) = (run.pass, run.tables));
        result
    }
}

impl Inbox for (&'static Gpu, Pinned) {
    fn request(&mut self, from: Remote) -> Result<()> {
        // SAFETY: the figures are allocated and as long as this buffer, and all copies into it are on this stream.
        unsafe { self.1.download(self.0.stream, from.address) }.on_device()
    }

    fn has_arrived(&self) -> Result<bool> {
        self.1.copied().is_reached().on_device()
    }

    fn take(&mut self, to: &mut [u8]) -> Result<()> {
        self.1.bytes().on_device().map(|bytes| to.copy_from_slice(bytes))
    }
}

impl RemoteMemory for Memory {
    fn remote(&self) -> Remote {
        Remote { address: self.address(), len: self.bytes() }
    }

    fn owner(&self) -> usize {
        resources::identity(self.gpu())
    }

    fn download(&self, start: usize, to: &mut [u8]) -> Result<()> {
        self.download(start, to).on_device()
    }

    fn upload(&mut self, from: &[u8]) -> Result<()> {
        self.upload(from).on_device()
    }

    fn copy_from(&mut self, from: Remote) -> Result<()> {
        // SAFETY: `from` is another allocation on this GPU, of the same length.
        unsafe { self.gpu().stream.copy(from.address, self.address(), from.len) }.on_device()
    }

    fn clear(&mut self) -> Result<()> {
        self.clear().on_device()
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Raw { setting: self.setting, run: None }.fmt(f)
    }
}
