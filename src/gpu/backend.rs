//! A GPU as sessions see it.

use std::any::TypeId;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use super::faults::{FIGURES_BYTES, FaultSource, FaultTracker};
use super::{Driver, Gpu, Pass, Start, execute};
use crate::device::RunContext;
use crate::device::accelerator::{Accelerator, Fetched, RemoteMemory, Scalar};
use crate::device::finite::spoiled;
use crate::error::{bail, lock};
use crate::plan::Plan;
use crate::ranks::Ranks;
use crate::task::DynOperator;
use crate::task::erased::{AnyKernel, Instantiate, NarrowStorage, Processor};
use crate::task::frame::{Memory, Part};
use crate::task::setup::SetupFrame;
use crate::task::span::{Remote, Span};
use crate::{Error, Precision, Registry, Result};

pub(crate) struct Backend<D: Driver> {
    registry: Arc<Registry>,
    pub(super) ledger: Arc<Mutex<FaultTracker>>,
    /// For what is launched outside any plan.
    alone: Mutex<(D::Recorded, Pass)>,
    /// It is dropped last, when the memory above has been freed.
    pub(super) driver: D,
}

impl<D: Driver> Backend<D> {
    pub fn new(driver: D, registry: Arc<Registry>) -> Self {
        Self { registry, ledger: Arc::default(), alone: Mutex::default(), driver }
    }

    fn instantiator(&self, operator: &DynOperator) -> Option<&Instantiate> {
        self.registry.kernels.get(&[operator.as_any().type_id(), TypeId::of::<D::Gpu>()])
    }

    /// The address of the session's fault record.
    pub(super) fn record(&self) -> Result<u64> {
        lock(&self.ledger).record(|bytes| self.driver.own_memory(bytes))
    }

    /// Starts a task that other ranks take part in, as if for the first time, so that it is never replayed: the ranks must
    /// meet before each run of it, and NCCL needs all of them or none to capture.
    fn run_collective(&self, plan: &mut Plan, task: usize, memory: &mut Memory<'_>, context: RunContext) -> Result<()> {
        // Later tasks would count on an upload that goes away with this run.
        let is_uploaded = |part: &Part| part.region.len > 0 && matches!(memory.span(part.region), Span::Host(_));
        let resident = plan.resident.take().filter(|_| !plan.tasks[task].operands.parts().any(is_uploaded));
        let result = execute::run(self, plan, task..task + 1, memory, context);
        plan.resident = resident;
        result
    }

    fn launch(&self, work: impl FnOnce(&D::Gpu) -> Result<()>) -> Result<()> {
        let (record, (recorded, pass)) = (self.record()?, &mut *lock(&self.alone));
        pass.record = record;
        self.driver.start(Start::Alone, recorded, pass, |gpu| work(gpu).and_then(|()| gpu.flush()))
    }
}

impl<D: Driver> Processor for Backend<D> {
    fn narrow_storage(&self) -> NarrowStorage {
        self.driver.narrow_storage()
    }

    /// Recomputing is not free here: a GPU's products are so fast that its passes over memory take much of a step.
    fn recomputes_freely(&self) -> bool {
        false
    }

    fn has_kernel(&self, operator: &DynOperator) -> bool {
        self.instantiator(operator).is_some()
    }

    fn kernel(&self, operator: &DynOperator, frame: SetupFrame<'_>) -> Result<Box<dyn AnyKernel>> {
        let Some(instantiate) = self.instantiator(operator) else {
            bail!(
                Device,
                "it has no kernel for the device `{self:?}`: add one with `Registry::register_kernel`, and give that \
                 registry to `{}::Options::registry`",
                D::MODULE
            )
        };
        instantiate(&*operator.0, frame, &self.driver.planning())
    }
}

impl<D: Driver> Accelerator for Backend<D> {
    fn for_session(&self, precision: Precision) -> Arc<dyn Accelerator> {
        Arc::new(Self::new(self.driver.for_session(precision), Arc::clone(&self.registry)))
    }

    fn identity(&self) -> usize {
        self.driver.identity()
    }

    fn processor(&self) -> (String, String) {
        self.driver.processor()
    }

    fn ceilings(&self) -> Result<(f64, f64)> {
        let mut measured = (0.0, 0.0);
        self.launch(|gpu| gpu.ceilings().map(|own| measured = own)).map(|()| measured)
    }

    fn workspace_bytes(&self) -> usize {
        self.driver.workspace_bytes()
    }

    fn connect(&self, ranks: &Ranks) -> Result<()> {
        self.driver.connect(ranks)
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn RemoteMemory>>> {
        self.driver.allocate(bytes)
    }

    fn run(&self, plan: &mut Plan, tasks: Range<usize>, memory: &mut Memory<'_>, context: RunContext) -> Result<()> {
        let (mut start, end) = (tasks.start, tasks.end);
        while start < end {
            let stop = (start..end).find(|&task| plan.is_collective(task)).unwrap_or(end);
            if start < stop {
                execute::run(self, plan, start..stop, memory, context)?;
            }
            if stop < end {
                self.run_collective(plan, stop, memory, context)?;
            }
            start = stop + 1;
        }
        Ok(())
    }

    fn list_launches(&self, plan: &mut Plan) -> Result<()> {
        execute::list(&self.driver, plan)
    }

    fn copy(&self, pairs: &[[Remote; 2]]) -> Result<()> {
        self.launch(|gpu| gpu.copy_unless_faulty(pairs))
    }

    fn check_loss(&self, loss: Scalar, denominator: Option<Scalar>) -> Result<()> {
        static SITE: LazyLock<Arc<FaultSource>> =
            LazyLock::new(|| FaultSource::new(None, |[bits, ..]| Error::non_finite_loss(f32::from_bits(bits as u32))));
        lock(&self.ledger).is_unsure = true;
        self.launch(|gpu| gpu.check_loss(loss, denominator, SITE.id))
    }

    fn skip_if_empty(&self, denominator: Scalar) -> Result<()> {
        self.launch(|gpu| gpu.skip_if_empty(denominator))
    }

    fn check_states(&self, states: &[Remote], is_deferred: bool) -> Result<()> {
        static SITE: LazyLock<Arc<FaultSource>> = LazyLock::new(|| {
            FaultSource::new(None, |_| spoiled("a state, such as a running statistic,", "NaN or infinite"))
        });
        lock(&self.ledger).is_unsure = true;
        self.launch(|gpu| gpu.check_finite(states, SITE.id))?;
        let mut ledger = lock(&self.ledger);
        if is_deferred { Ok(()) } else { ledger.check().or_else(|error| ledger.forget().and(Err(error))) }
    }

    fn fetch(&self, figures: [Scalar; 3], step: u64) -> Result<Fetched> {
        let to = FaultTracker::figures(self.record()?);
        self.launch(|gpu| gpu.gather_figures(figures, to))?;
        let (outcome, ledger) =
            (lock(&self.ledger).fetch(step, to, || self.driver.inbox(FIGURES_BYTES))?, Arc::clone(&self.ledger));
        Ok(Box::new(move |waits| {
            loop {
                match outcome.get() {
                    Some(Ok(values)) => return Ok(Some(*values)),
                    Some(Err(incident)) => return Err(incident.deliver()),
                    None if waits => lock(&ledger).receive()?,
                    None => return Ok(None),
                }
            }
        }))
    }

    fn wait(&self) -> Result<()> {
        lock(&self.ledger).check()
    }

    fn completed(&self, started: u64) -> Result<u64> {
        lock(&self.ledger).completed(started)
    }

    fn recover(&self, step: &mut u64) -> Result<()> {
        lock(&self.ledger).recover(step)
    }
}

impl<D: Driver> fmt::Debug for Backend<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver.fmt(f)
    }
}
