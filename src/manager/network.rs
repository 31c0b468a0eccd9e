//! A network, before and after it has been added.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::{Request, Response, RunId};
use crate::device::Buffer;
use crate::engine::{Conversation, Model};
use crate::error::{bail, ensure, lock};
use crate::graph::keys::Key;
use crate::plan::Placement;
use crate::session::options::{ALONE, Options};
use crate::session::phase::{Inference, Training};
use crate::session::{Report, SessionBuilder};
use crate::task::span::Span;
use crate::{Device, Error, Feed, Result, Weights};

/// What a [`DeviceManager`](super::DeviceManager) can add: the builder of an inference or a training session, whatever
/// device it names. Each run of an inference network starts from the same states, unless it belongs to a
/// [conversation](Request::conversation).
#[derive(Clone)]
pub struct Network(pub(super) Box<Options>);

impl From<SessionBuilder<Inference>> for Network {
    fn from(builder: SessionBuilder<Inference>) -> Self {
        Self(builder.0)
    }
}

impl From<SessionBuilder<Training>> for Network {
    fn from(builder: SessionBuilder<Training>) -> Self {
        Self(builder.0)
    }
}

impl Network {
    pub(super) fn plan(&mut self, device: &Device) -> Result<Box<Model>> {
        ensure!(
            self.0.settings.devices.len() < 2,
            Setting,
            "it is partitioned, but a manager has one device: build it as a session"
        );
        ensure!(self.0.parallel.is_none(), Setting, "{ALONE}");
        self.0.place(vec![device.clone()], Placement::default());
        Error::catching(|| self.0.plan())
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("parameters", &self.0.graph.parameter_count()).finish_non_exhaustive()
    }
}

/// A network that the manager has under a name.
pub(super) struct ServedNetwork {
    pub name: String,
    /// `None` once it has been evicted.
    loaded: Mutex<Option<Loaded>>,
}

struct Loaded {
    model: Box<Model>,
    uploads: Vec<(Key, Arc<Buffer>)>,
    conversations: HashMap<u64, Conversation>,
}

impl ServedNetwork {
    pub fn new(name: String, model: Box<Model>) -> Self {
        Self { name, loaded: Mutex::new(Some(Loaded { model, uploads: Vec::new(), conversations: HashMap::new() })) }
    }

    pub fn unload(&self) {
        *lock(&self.loaded) = None;
    }

    /// `None` if it has just been evicted.
    pub fn weights(&self) -> Option<Weights> {
        lock(&self.loaded).as_ref().map(|loaded| loaded.model.engine.weights.clone())
    }

    /// Makes `buffer`, which holds `data`, the value of `input` in later runs. `None` if the network has just been
    /// evicted.
    pub fn bind(&self, input: Key, data: Span<'_>, buffer: impl FnOnce() -> Result<Arc<Buffer>>) -> Option<Result<()>> {
        lock(&self.loaded).as_mut().map(|Loaded { model, uploads, .. }| {
            let (graph, mut feed) = (model.graph(), Feed::new());
            feed.entries.push((input, data));
            // With two variable axes, only a request can say whether the length fits.
            if graph.sources[input.within(graph, "input")?].variables().count() < 2 {
                feed.resolve(graph, &mut Vec::new(), &mut Vec::new())?;
            }
            let buffer = buffer()?;
            uploads.retain(|(key, _)| *key != input);
            uploads.push((input, buffer));
            Ok(())
        })
    }

    pub fn end_conversation(&self, id: u64) {
        lock(&self.loaded).iter_mut().for_each(|loaded| _ = loaded.conversations.remove(&id));
    }

    pub fn serve(&self, id: RunId, request: Request) -> Result<Response> {
        let mut loaded = lock(&self.loaded);
        let Some(Loaded { model, uploads, conversations }) = loaded.as_mut() else {
            bail!(Stopped, "the network has been evicted")
        };
        let mut feed = request.feed();
        for (key, buffer) in uploads.iter() {
            if feed.entries.iter().all(|(given, _)| given != key) {
                feed.entries.push((*key, (&**buffer).into()));
            }
        }
        let outputs =
            if request.outputs.is_empty() { model.passes.possible_outputs(&feed)? } else { request.outputs.clone() };
        if let Some(key) = request.conversation {
            let is_inference = !request.trains && model.engine.optimizers.is_none();
            ensure!(
                is_inference,
                Setting,
                "only inference has conversations: add the network from `Session::inference`"
            );
            let (is_new, conversation) = (!conversations.contains_key(&key), conversations.entry(key).or_default());
            model.engine.executor.parameters.reset();
            model.engine.executor.parameters.exchange(conversation);
            let evaluated = Error::catching(|| model.evaluate(&feed, outputs.iter().copied(), None));
            model.engine.executor.parameters.exchange(conversation);
            if is_new && evaluated.is_err() {
                conversations.remove(&key);
            }
            return evaluated.and_then(|()| Response::copied(id, model, &outputs));
        }
        if !request.trains {
            model.engine.executor.parameters.reset();
            model.evaluate(&feed, outputs.iter().copied(), None)?;
            return Response::copied(id, model, &outputs);
        }
        ensure!(
            model.engine.optimizers.is_some(),
            Graph,
            "an inference network cannot train: add one from `Session::builder`"
        );
        model.forward(&feed)?;
        let response = Response::copied(id, model, &outputs)?;
        model.backward(&feed)?;
        let report = model.engine.update()?;
        // Wait for the update, so that an error in it goes to this request and not to a later one.
        report.wait().map(|_| Response { report: Some(Report(report)), ..response })
    }
}
