//! Named networks on a device, run from its queue by any number of threads.
//!
//! ```
//! use slotgrad::manager::{DeviceManager, Request};
//! use slotgrad::prelude::*;
//!
//! let g = GraphBuilder::new();
//! let (input, x) = g.input("x", [2]);
//! let doubled = (x * 2.0).output();
//! let manager = DeviceManager::new(Device::builder().memory_limit(1 << 20).build()?);
//! manager.add("double", Session::inference(g.build()?))?;
//! let run = manager.run("double", Request::new().with(input, vec![1.0, 2.0]))?;
//! assert_eq!(*run.wait()?.get(doubled)?, [2.0, 4.0]);
//! manager.evict("double")?;
//! assert_eq!(manager.device().memory().used, 0);
//! # Result::<()>::Ok(())
//! ```

mod network;
mod request;
mod run;
mod uploaded;

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

pub use network::Network;
use network::ServedNetwork;
pub use request::{Priority, Request, Response};
pub use run::{Run, RunId};
pub use uploaded::Uploaded;

use crate::device::Buffer;
use crate::device::promise::Promise;
use crate::device::queue::{Ticket, Turn, WhenFull};
use crate::engine::allocation;
use crate::engine::feed::DataFor;
use crate::error::{bail, ensure, listed, lock};
use crate::graph::keys::Key;
use crate::session::options::Options;
use crate::task::span::Span;
use crate::{Device, Element, Error, ErrorKind, Input, Result, Weights};

/// Holds networks on one device, and runs requests for them one at a time, in the order of their priority.
///
/// Every method takes `&self`, so threads can share a manager. Dropping it is [`stop`](Self::stop) with
/// [`Queued::Finish`].
pub struct DeviceManager {
    device: Device,
    state: Arc<Mutex<State>>,
    /// Held while networks are added, so that no name is taken in the meantime.
    adding: Mutex<()>,
}

#[derive(Default)]
struct State {
    networks: BTreeMap<String, Arc<ServedNetwork>>,
    /// The requests that have been accepted and have no result yet.
    open: BTreeMap<Ticket, Open>,
    is_stopped: bool,
}

#[derive(Clone)]
struct Open {
    network: Arc<ServedNetwork>,
    result: Arc<Promise<Result<Response>>>,
}

/// What [`DeviceManager::stop`] does with the requests that are queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queued {
    /// Runs them.
    Finish,
    /// Gives each an error of the kind [`Cancelled`](ErrorKind::Cancelled).
    Cancel,
}

impl DeviceManager {
    /// A manager with no networks yet. Sessions and other managers may use the device too, and share its account.
    pub fn new(device: Device) -> Self {
        Self { device, state: Arc::default(), adding: Mutex::default() }
    }

    /// The device, which has the [account](Device::memory) of the memory.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The names of the networks, in order.
    pub fn networks(&self) -> Vec<String> {
        lock(&self.state).networks.keys().cloned().collect()
    }

    /// Whether the device has room now to [`add`](Self::add) this network. It is planned, and nothing is allocated.
    pub fn fits(&self, network: impl Into<Network>) -> Result<bool> {
        Ok(allocation::check_room(&[network.into().plan(&self.device)?], "a network").is_ok())
    }

    /// Plans a network for this device, and allocates all that its largest run needs.
    pub fn add(&self, name: impl Into<String>, network: impl Into<Network>) -> Result<()> {
        self.add_all([(name.into(), network.into())])
    }

    /// [`add`](Self::add)s all of these networks, or none.
    pub fn add_all(&self, networks: impl IntoIterator<Item = (impl Into<String>, impl Into<Network>)>) -> Result<()> {
        let (names, mut networks): (Vec<String>, Vec<Network>) =
            networks.into_iter().map(|(name, network)| (name.into(), network.into())).unzip();
        let _span = tracing::info_span!("add", device = self.device.name(), networks = ?names).entered();
        self.check_names(&names)?;
        let plan = |(name, network): (&String, &mut Network)| {
            network.plan(&self.device).map_err(|error| error.within(format_args!("the network `{name}`")))
        };
        let mut models = names.iter().zip(&mut networks).map(plan).collect::<Result<Vec<_>>>()?;
        let _adding = lock(&self.adding);
        self.check_names(&names)?;
        let purpose = format!("the network{} {}", if names.len() == 1 { "" } else { "s" }, listed(&names));
        Error::catching(|| Options::allocate(networks.iter().map(|own| &*own.0), &mut models, &purpose))?;
        networks.iter().zip(&models).try_for_each(|(network, model)| network.0.fill(model))?;
        self.count_networks(names.len().cast_signed());
        let served = names
            .into_iter()
            .zip(models)
            .map(|(name, model)| (name.clone(), Arc::new(ServedNetwork::new(name, model))));
        lock(&self.state).networks.extend(served);
        Ok(())
    }

    /// Keeps `data` on the device as the value of `input` in every later run of a network whose request does not give
    /// it. Uploading again replaces it.
    pub fn upload<E, T: DataFor<E>>(&self, name: &str, input: Input<E>, data: &[T]) -> Result<()> {
        let buffer = || self.device.upload(T::to_bytes(data), format_args!("an input of `{name}`")).map(Arc::new);
        self.bind_buffer(name, input.0, T::to_bytes(data).into(), buffer)
    }

    /// Puts `data` on the device once, to be the input of several networks: see [`bind`](Self::bind).
    pub fn upload_tensor<E: Element>(&self, data: &[E]) -> Result<Uploaded<E>> {
        self.device
            .upload(E::to_bytes(data), "an uploaded tensor")
            .map(|buffer| Uploaded(Arc::new(buffer), PhantomData))
    }

    /// [`upload`](Self::upload) for a tensor that is on the device already. Nothing is copied.
    pub fn bind<E>(&self, name: &str, input: Input<E>, tensor: &Uploaded<E>) -> Result<()> {
        let (device, fix) = (self.device.name(), "upload it with this manager");
        ensure!(
            tensor.0.is_on(&self.device),
            Device,
            "the tensor lies in memory that the device `{device}` cannot reach: {fix}"
        );
        self.bind_buffer(name, input.0, (&*tensor.0).into(), || Ok(tensor.0.clone()))
    }

    fn bind_buffer(
        &self,
        name: &str,
        input: Key,
        data: Span<'_>,
        buffer: impl FnOnce() -> Result<Arc<Buffer>>,
    ) -> Result<()> {
        let network = self.find(&lock(&self.state), name)?;
        network.bind(input, data, buffer).unwrap_or_else(|| Err(self.unknown(&lock(&self.state), name)))
    }

    /// The weights of a network: to [`copy_from`](Weights::copy_from) others, or to take a [`snapshot`](Weights::snapshot).
    /// They stay on the device for as long as this handle lives, even if the network is evicted.
    pub fn weights(&self, name: &str) -> Result<Weights> {
        let network = self.find(&lock(&self.state), name)?;
        network.weights().ok_or_else(|| self.unknown(&lock(&self.state), name))
    }

    /// Queues a request, and returns at once. It gets exactly one result, unless this is an error.
    pub fn run(&self, name: &str, request: Request) -> Result<Run> {
        let mut state = lock(&self.state);
        let open = Open { network: self.find(&state, name)?, result: Arc::default() };
        let (Open { network, result }, shared, device) = (open.clone(), Arc::clone(&self.state), self.device.label());
        let (priority, span) = (request.rank(), tracing::Span::current());
        let job = move |ticket: Ticket, turn: Turn| {
            let id = RunId(ticket.1);
            let _span = tracing::info_span!(parent: &span, "run", device = &*device, network = network.name, id = id.0)
                .entered();
            let response = match turn {
                Turn::Run => Error::catching(|| network.serve(id, request)),
                Turn::Cancelled => Err(Error::new(ErrorKind::Cancelled, "it was cancelled before it began")),
            };
            let outcome = match (&response, turn) {
                (Ok(_), _) => "succeeded",
                (_, Turn::Run) => "failed",
                (_, Turn::Cancelled) => "cancelled",
            };
            ::metrics::counter!("slotgrad_runs_total", "device" => Arc::clone(&device), "outcome" => outcome)
                .increment(1);
            ::metrics::gauge!("slotgrad_open_runs", "device" => device).decrement(1);
            let response = response.map_err(|error| error.within(format_args!("run {id} of `{}`", network.name)));
            // A callback's panic has been reported by its hook, and must not leave the request open.
            _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| result.keep(response)));
            let closed = lock(&shared).open.remove(&ticket);
            drop(closed);
        };
        self.gauge("slotgrad_open_runs").increment(1);
        let ticket = self.device.submit(priority, WhenFull::Refuse, Box::new(job)).inspect_err(|_| {
            self.gauge("slotgrad_open_runs").decrement(1);
            ::metrics::counter!("slotgrad_runs_total", "device" => self.device.label(), "outcome" => "refused")
                .increment(1);
        })?;
        let run = Run::new(self.device.clone(), ticket, Arc::clone(&open.result));
        state.open.insert(ticket, open);
        Ok(run)
    }

    /// Waits for the requests that a network has, and then frees the states of one of its
    /// [conversations](Request::conversation). A later request with that `id` starts a new one.
    pub fn end_conversation(&self, name: &str, id: u64) -> Result<()> {
        let state = lock(&self.state);
        let network = self.find(&state, name)?;
        let open = state.open.iter().filter(|(_, open)| Arc::ptr_eq(&open.network, &network));
        let open = Vec::from_iter(open.map(|(ticket, open)| (*ticket, open.clone())));
        drop(state);
        self.retire(&open, []);
        network.end_conversation(id);
        Ok(())
    }

    /// Takes no more requests for a network, waits for the results of those that it has, and frees its memory.
    pub fn evict(&self, name: &str) -> Result<()> {
        let _span = tracing::info_span!("evict", device = self.device.name(), network = name).entered();
        let mut state = lock(&self.state);
        let network = self.find(&state, name)?;
        state.networks.remove(name);
        let open = state.open.iter().filter(|(_, open)| Arc::ptr_eq(&open.network, &network));
        let open = Vec::from_iter(open.map(|(ticket, open)| (*ticket, open.clone())));
        drop(state);
        self.retire(&open, [network]);
        Ok(())
    }

    /// Takes no more networks or requests, gives every request its result, and evicts all networks.
    pub fn stop(&self, queued: Queued) {
        let (adding, mut state) = (lock(&self.adding), lock(&self.state));
        state.is_stopped = true;
        let (open, networks) = (Vec::from_iter(state.open.clone()), std::mem::take(&mut state.networks));
        drop((adding, state));
        // Cancel from the back of the queue, so that no request starts merely because those before it are gone.
        for (ticket, _) in open.iter().rev().filter(|_| queued == Queued::Cancel) {
            self.device.queue().cancel(*ticket);
        }
        self.retire(&open, networks.into_values());
    }

    fn retire(&self, open: &[(Ticket, Open)], networks: impl IntoIterator<Item = Arc<ServedNetwork>>) {
        for (ticket, Open { result, .. }) in open {
            self.device.queue().help(*ticket);
            result.wait();
        }
        for network in networks {
            network.unload();
            self.count_networks(-1);
        }
    }

    fn check_names(&self, names: &[String]) -> Result<()> {
        let state = lock(&self.state);
        self.check_running(&state)?;
        for (position, name) in names.iter().enumerate() {
            ensure!(
                !state.networks.contains_key(name) && !names[..position].contains(name),
                DuplicateNetwork,
                "the name `{name}` is taken on the device `{}`: evict that network first, or choose another name",
                self.device.name()
            );
        }
        Ok(())
    }

    fn check_running(&self, state: &State) -> Result<()> {
        if state.is_stopped {
            bail!(Stopped, "the manager of the device `{}` has been stopped: make a new one", self.device.name())
        }
        Ok(())
    }

    fn find(&self, state: &State, name: &str) -> Result<Arc<ServedNetwork>> {
        self.check_running(state)?;
        state.networks.get(name).cloned().ok_or_else(|| self.unknown(state, name))
    }

    fn unknown(&self, state: &State, name: &str) -> Error {
        let (device, known) = (self.device.name(), listed(state.networks.keys()));
        Error::new(
            ErrorKind::UnknownNetwork,
            format!("there is no network `{name}` on the device `{device}`: it has {known}"),
        )
    }

    /// A device is in use while any of its managers has a network.
    fn count_networks(&self, change: isize) {
        let before = self.device.networks().fetch_add(change, Ordering::Relaxed);
        self.gauge("slotgrad_networks").increment(change as f64);
        ::metrics::gauge!("slotgrad_devices_in_use").increment(((before + change).signum() - before.signum()) as f64);
    }

    fn gauge(&self, name: &'static str) -> ::metrics::Gauge {
        ::metrics::gauge!(name, "device" => self.device.label())
    }
}

impl Drop for DeviceManager {
    fn drop(&mut self) {
        self.stop(Queued::Finish);
    }
}

impl fmt::Debug for DeviceManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceManager")
            .field("device", &self.device.name())
            .field("networks", &self.networks())
            .finish()
    }
}
