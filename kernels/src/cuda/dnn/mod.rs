//! Convolutions and attention, by cuDNN's graph interface.

mod attention;
mod convolution;
mod descriptor;
mod graph;

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

pub use attention::{Attention, Operand};
pub use convolution::ConvPass;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use descriptor::Attribute::*;
use descriptor::Kind::*;
use descriptor::Setting::{Addresses, Code, Integers, Part, Parts};
use descriptor::{Descriptor, Functions, Handle, Setting, Type};
use graph::Graph;
pub use graph::{ALIGNMENT, Given};

use super::error::{call, require};
use super::{Failure, Gpu, Installation, Library, Result, Stream};

/// A handle of cuDNN, with the plans that it has made.
pub struct Dnn {
    functions: &'static Functions,
    handle: Handle,
    gpu: &'static Gpu,
    version: usize,
    /// By a description of what they compute.
    plans: HashMap<String, Result<Arc<Plan>>>,
}

// SAFETY: any thread may use a handle, and `&mut` lets only one at a time.
unsafe impl Send for Dnn {}

/// A graph, with the engine that runs it.
pub struct Plan {
    plan: Descriptor,
    _configuration: Descriptor,
    graph: Graph,
    /// The bytes that a run needs beside its tensors.
    pub workspace: usize,
}

// SAFETY: finished descriptors are data of the host that any thread may use.
unsafe impl Send for Plan {}
// SAFETY: they are used only by `Dnn::run`, which borrows the one handle that they are for exclusively.
unsafe impl Sync for Plan {}

impl Plan {
    /// The tensors that a run must be given.
    pub fn tensors(&self) -> &[Given] {
        &self.graph.given
    }
}

/// What an engine may do.
#[derive(Clone, Copy)]
struct Allowed {
    /// For operands of `f32`, that is to round them to 10 bits.
    tensor_cores: bool,
    workspace: usize,
}

impl Dnn {
    /// Fails, with the reason, unless a cuDNN that fits the other libraries is installed.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let major = Installation::get()?.major;
        let remedy = format!("`pip install nvidia-cudnn-cu{major}`, and put its lib folder on LD_LIBRARY_PATH");
        let functions = descriptor::functions().map_err(|cause| Failure(format!("{cause}: {remedy}")))?;
        let mut handle = ptr::null_mut();
        gpu.enter()?;
        // SAFETY: the first two calls return a number, and the last writes one handle.
        unsafe {
            let (version, own) = ((functions.cudnnGetVersion)(), (functions.cudnnGetCudartVersion)() / 1000);
            require!(
                own == major as usize,
                "cuDNN is for CUDA {own}, but the other libraries are for CUDA {major}: {remedy}"
            );
            call!(functions.cudnnCreate(&mut handle)).map(|()| Self {
                functions,
                handle,
                gpu,
                version,
                plans: HashMap::new(),
            })
        }
    }

    /// Its version and file.
    pub fn library(&self) -> Library {
        let version = [self.version / 10_000, self.version / 100 % 100, self.version % 100];
        Library::new("cuDNN", &version, self.functions.cudnnGetVersion as _)
    }

    /// The plan for what `key` describes, whose graph is built only once.
    fn plan(
        &mut self,
        key: String,
        allowed: Allowed,
        build: impl FnOnce(&mut Graph) -> Result<()>,
    ) -> Result<Arc<Plan>> {
        if let Some(known) = self.plans.get(&key) {
            return known.clone();
        }
        let mut graph = Graph::default();
        let plan = self.gpu.enter().and_then(|()| build(&mut graph)).and_then(|()| self.choose(graph, allowed));
        self.plans.entry(key).or_insert(plan.map(Arc::new)).clone()
    }

    /// Takes the first engine that the heuristics suggest, that repeats bit for bit, and that rounds no more than it may.
    fn choose(&self, mut graph: Graph, allowed: Allowed) -> Result<Plan> {
        let operations = graph.operations.clone();
        let settings = [
            (CUDNN_ATTR_OPERATIONGRAPH_OPS, Parts(&operations)),
            (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Setting::Library(self.handle)),
        ];
        let whole = graph.part(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &settings)?;
        let mut refusal = Failure("cuDNN has no engine for it".to_owned());
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            for configuration in
                suggestions(whole, mode as _).inspect_err(|cause| refusal = cause.clone()).unwrap_or_default()
            {
                match self.finish(&configuration, allowed) {
                    Ok((plan, workspace)) => return Ok(Plan { plan, _configuration: configuration, graph, workspace }),
                    Err(cause) => refusal = cause,
                }
            }
        }
        Err(refusal)
    }

    /// The plan of an engine's configuration and its workspace, if it is allowed.
    fn finish(&self, configuration: &Descriptor, allowed: Allowed) -> Result<(Descriptor, usize)> {
        let (engine, mut notes, mut workspace) =
            (Descriptor::blank(CUDNN_BACKEND_ENGINE_DESCRIPTOR)?, [0i32; 32], [0i64]);
        let refused = [
            CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
            CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
            CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
        ];
        let mut refused =
            refused.into_iter().chain((!allowed.tensor_cores).then_some(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
        // SAFETY: each attribute is read as its own type, and the plan is kept with its configuration.
        unsafe {
            configuration.get(CUDNN_ATTR_ENGINECFG_ENGINE, Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut [engine.0])?;
            let count = engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, Type::CUDNN_TYPE_NUMERICAL_NOTE, &mut notes)?;
            if let Some(note) = refused.find(|&note| notes[..count].contains(&(note as i32))) {
                return Err(Failure(format!("cuDNN's last engine for it has {note:?}")));
            }
            let settings = [
                (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Part(configuration.0)),
                (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Setting::Library(self.handle)),
            ];
            let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &settings)?;
            plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, Type::CUDNN_TYPE_INT64, &mut workspace)?;
            let workspace = workspace[0] as usize;
            require!(
                workspace <= allowed.workspace,
                "cuDNN's last engine for it wants a workspace of {workspace} bytes"
            );
            Ok((plan, workspace))
        }
    }

    /// Starts one of this handle's plans.
    ///
    /// # Safety
    /// `addresses` must have each of the plan's [tensors](Plan::tensors) at its place. Those and the workspace must be
    /// allocated and aligned, and what is written must lie apart from all else.
    pub unsafe fn run(&mut self, stream: Stream, plan: &Plan, addresses: &[u64], workspace: u64) -> Result<()> {
        let (dnn, Graph { given, numbers, .. }) = (self.functions, &plan.graph);
        let on_host = numbers.iter().map(|(id, value)| (*id, ptr::from_ref(value).expose_provenance() as u64));
        let (ids, pointers): (Vec<_>, Vec<_>) =
            given.iter().map(|own| (own.id, addresses[own.place])).chain(on_host).unzip();
        let settings = [
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Integers(&ids)),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Addresses(&pointers)),
            (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Addresses(&[workspace])),
        ];
        // SAFETY: the caller vouches for the GPU's memory. The host's numbers are read during the call.
        unsafe {
            let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &settings)?;
            call!(dnn.cudnnSetStream(self.handle, stream.enter()?.cast()))?;
            call!(dnn.cudnnBackendExecute(self.handle, plan.plan.0, pack.0))
        }
    }
}

/// The configurations of engines that one of cuDNN's heuristics suggests for a graph, the best first.
fn suggestions(graph: Handle, mode: i32) -> Result<Vec<Descriptor>> {
    let settings = [
        (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Part(graph)),
        (CUDNN_ATTR_ENGINEHEUR_MODE, Code(Type::CUDNN_TYPE_HEUR_MODE, mode)),
    ];
    let (results, of) = (CUDNN_ATTR_ENGINEHEUR_RESULTS, Type::CUDNN_TYPE_BACKEND_DESCRIPTOR);
    // SAFETY: the graph outlives this call, and the results are read into blank configurations.
    unsafe {
        let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &settings)?;
        let blanks = (0..heuristic.get::<Handle>(results, of, &mut [])?)
            .map(|_| Descriptor::blank(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
        let mut all = blanks.collect::<Result<Vec<_>>>()?;
        let count = heuristic.get(results, of, &mut Vec::from_iter(all.iter().map(|own| own.0)))?;
        all.truncate(count);
        Ok(all)
    }
}

impl Drop for Dnn {
    fn drop(&mut self) {
        self.plans.clear();
        // SAFETY: it is destroyed once.
        _ = self.gpu.enter().map(|()| unsafe { (self.functions.cudnnDestroy)(self.handle) });
    }
}
