//! One step as an HTML page: this gathers the facts, and `page.js` shows them.

use serde::Serialize;

use super::arena;
use super::flow::{Entry, Flow};
use super::summary::Summary;
use super::text::visible;
use crate::engine::PassKind;
use crate::graph::{GraphData, Node, ValueId};
use crate::plan::{Owner, Plan};
use crate::session::phase::{Phase, Training};
use crate::session::{Iterations, LayerCost, PlannedTensor, Walk};
use crate::task::Role;
use crate::{Array, ErrorKind, Feed, Result, Session};

/// The steps of which a layer's time is the median.
const TIMED_STEPS: usize = 5;

#[derive(Serialize)]
struct Page {
    step: u64,
    device: String,
    parameters: usize,
    /// Why the step could not be completed.
    failure: Option<String>,
    /// Of the whole step.
    seconds: Option<f64>,
    loss: Option<ValueId>,
    /// By value of the graph.
    tensors: Vec<Tensor>,
    layers: Vec<Layer>,
    /// The arena's tensors, in the order of the picture's `data-tensor`.
    blocks: Vec<Block>,
}

#[derive(Serialize)]
struct Tensor {
    name: String,
    sizes: String,
    value: Option<Summary>,
    gradient: Option<Summary>,
}

#[derive(Serialize)]
struct Layer {
    name: String,
    line: Option<String>,
    /// Each slot as it is declared.
    declared: Vec<String>,
    forward: Vec<Touched>,
    backward: Vec<Touched>,
    /// The layer under which the plan counts this one's time and memory: itself, unless it is fused. `None` if the plan
    /// leaves it out.
    host: Option<usize>,
    cost: Option<LayerCost>,
}

/// A tensor that a task reads or writes, as the page shows it.
#[derive(Serialize)]
struct Touched {
    slot: String,
    permission: String,
    role: Option<Role>,
    tensor: Option<ValueId>,
    is_saved: bool,
}

#[derive(Serialize)]
struct Block {
    #[serde(flatten)]
    tensor: PlannedTensor,
    /// The host that writes it.
    layer: Option<usize>,
}

impl Session<Training> {
    /// A step on `feed` as one HTML page that needs no other file. Choosing a layer in it shows the layer's signature,
    /// sizes, values, gradients, time and memory.
    ///
    /// It [walks](Self::walk) one step and [profiles](Self::profile) a few more, and none of them changes the session.
    /// If a loss or a gradient is not finite, that is no error: the page says so, and shows how far the step came.
    pub fn html_report(&mut self, feed: &Feed<'_>) -> Result<String> {
        let (flow, mut failure) = (Flow::of(&self.built.model), None);
        let tensors = match self.read_tensors(feed, &flow, Pace::WholePasses, &mut failure) {
            Err(error) if error.kind() == ErrorKind::NonFinite => {
                self.read_tensors(feed, &flow, Pace::LayerByLayer, &mut failure)
            }
            read => read,
        }?;
        let profile = unless_not_finite(self.profile(feed, Iterations::new(TIMED_STEPS)), &mut failure)?;
        self.built.model.open(feed, PassKind::WithBackward)?;

        let (graph, plan) = (&flow.graph.0, &*self.built.model.plan());
        let hosts = hosts(graph, plan);
        let host_of = |node: usize| hosts[node].map(|planned| plan.nodes[planned].id);
        let layers = graph.nodes.iter().map(|node| Layer {
            name: visible(&flow.names[node.id]),
            line: node.origin.location.map(ToString::to_string),
            declared: node.signature().slots().iter().map(ToString::to_string).collect(),
            forward: flow.forward(node).into_iter().map(Touched::from).collect(),
            backward: flow.backward(node).into_iter().map(Touched::from).collect(),
            host: host_of(node.id),
            cost: hosts[node.id].zip(profile.as_ref()).map(|(planned, profile)| profile.layers()[planned].clone()),
        });
        let blocks = Vec::from_iter(plan.buffers.iter().filter(|buffer| buffer.bytes > 0).map(|buffer| Block {
            tensor: PlannedTensor {
                name: visible(&plan.name_of(graph, buffer)),
                device: buffer.device,
                offset: buffer.offset,
                bytes: buffer.bytes,
                lifetime: buffer.first..=buffer.last,
            },
            layer: match buffer.owner {
                Owner::Slot { node, .. } => Some(plan.nodes[node].id),
                Owner::Value(value) => graph.producer(value).and_then(|node| host_of(node.id)),
            },
        }));
        let picture = arena::svg(&Vec::from_iter(blocks.iter().map(|block| block.tensor.clone())));
        let page = Page {
            step: self.steps(),
            device: visible(self.device().name()),
            parameters: flow.graph.parameter_count(),
            failure,
            seconds: profile.as_ref().map(|profile| profile.time().as_secs_f64()),
            loss: flow.seeds.first().copied(),
            tensors,
            layers: layers.collect(),
            blocks,
        };
        // Without a `<`, nothing in the data can end its element.
        let data = serde_json::to_string(&page).expect("a page has only strings as keys").replace('<', "\\u003c");
        let (style, script) = (super::STYLE, include_str!("page.js"));
        Ok(format!(include_str!("page.html"), style = style, picture = picture, data = data, script = script))
    }

    fn read_tensors(
        &mut self,
        feed: &Feed<'_>,
        flow: &Flow,
        pace: Pace,
        failure: &mut Option<String>,
    ) -> Result<Vec<Tensor>> {
        let graph = &flow.graph.0;
        let mut walk = self.walk(feed)?;
        pace.run(&mut walk, failure)?;
        let mut tensors = Vec::new();
        for value in 0..graph.values.len() {
            let (array, mut tensor) = (read(&walk, flow, value, false)?, graph.values[value].largest.clone());
            array.iter().for_each(|array| tensor.axes = array.axes().into());
            let may_be_smaller = array.is_none() && graph.producer(value).is_some() && !graph.variables.is_empty();
            let sizes = visible(&format!("{}{tensor}", if may_be_smaller { "at most " } else { "" }));
            let name = visible(flow.name_of(value));
            tensors.push(Tensor { name, sizes, value: array.as_ref().map(Summary::of), gradient: None });
        }
        if failure.is_some() {
            return Ok(tensors);
        }
        let Some(mut walk) = unless_not_finite(walk.backward(), failure)? else { return Ok(tensors) };
        pace.run(&mut walk, failure)?;
        for (value, tensor) in tensors.iter_mut().enumerate().filter(|(value, _)| flow.needs_gradient[*value]) {
            tensor.gradient = read(&walk, flow, value, true)?.as_ref().map(Summary::of);
        }
        Ok(tensors)
    }
}

impl From<Entry> for Touched {
    fn from(Entry { slot, permission, role, value, is_saved, .. }: Entry) -> Self {
        Self { slot, permission: permission.to_string(), role, tensor: value, is_saved }
    }
}

/// How a walk is taken through its passes.
#[derive(Clone, Copy)]
enum Pace {
    WholePasses,
    /// Much slower in a deep model, but what came before a layer that fails can still be read.
    LayerByLayer,
}

impl Pace {
    fn run<P: Phase>(self, walk: &mut Walk<P>, failure: &mut Option<String>) -> Result<()> {
        match self {
            Self::WholePasses => walk.0.finish_pass(P::HAS_GRADIENTS)?,
            Self::LayerByLayer => while unless_not_finite(walk.next_layer(), failure)?.flatten().is_some() {},
        }
        Ok(())
    }
}

/// `None` for a constant, and for what the step has not computed.
fn read<P: Phase>(walk: &Walk<P>, flow: &Flow, value: ValueId, is_gradient: bool) -> Result<Option<Array>> {
    if flow.graph.0.source_of(value).is_some_and(|source| source.name.is_empty()) {
        return Ok(None);
    }
    match walk.0.read_value(value, flow.name_of(value), is_gradient) {
        Err(error) if matches!(error.kind(), ErrorKind::Feed | ErrorKind::Graph) => Ok(None),
        other => other.map(Some),
    }
}

/// Turns the error for a number that is not finite into the page's `failure`, unless it has one.
fn unless_not_finite<T>(result: Result<T>, failure: &mut Option<String>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NonFinite => {
            failure.get_or_insert(error.to_string());
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// For each node of the graph, the node of the plan that does its work. A fused node stands for all that lies between
/// its operands and its outputs.
fn hosts(graph: &GraphData, plan: &Plan) -> Vec<Option<usize>> {
    let mut hosts = vec![None; graph.nodes.len()];
    for (position, planned) in plan.nodes.iter().enumerate() {
        let is_fused = planned.signature() != graph.nodes[planned.id].signature()
            && planned.bindings().all(|(_, value)| value < graph.values.len());
        let mut pending: Vec<&Node> = planned
            .outputs()
            .filter(|&value| value < graph.values.len())
            .filter_map(|value| graph.producer(value))
            .collect();
        pending.push(&graph.nodes[planned.id]);
        while let Some(node) = pending.pop() {
            if hosts[node.id].is_none() {
                hosts[node.id] = Some(position);
                let inner = node.reads().filter(|&value| is_fused && planned.operands().all(|own| own != value));
                pending.extend(inner.filter_map(|value| graph.producer(value)));
            }
        }
    }
    hosts
}
