//! The time of a step, layer by layer, as a table and as a trace.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use super::Stage;
use crate::engine::Model;
use crate::plan::{Plan, Task, names};

/// The time of a step, layer by layer: measured by [`Session::profile`](crate::Session::profile), or estimated by a
/// [`CostModel`](crate::cost::CostModel). `Display` prints it as a table.
///
/// The layers are those of the plan, so operators that it has fused are one, under the name of the fused operator.
#[derive(Clone, Debug)]
pub struct Profile {
    layers: Vec<LayerCost>,
    /// Each task in the order of the step: its layer, stage, device and cost.
    tasks: Vec<(usize, Stage, usize, Cost)>,
    devices: Vec<String>,
}

/// What one layer costs. A stage is `None` where the layer has no such task.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayerCost {
    /// Its scope and operator, such as `fc1/linear`. Tasks that belong to no layer are under `(step)`.
    pub name: String,
    /// How long its kernel takes to prepare, which it does once for each plan.
    pub init: Option<Duration>,
    /// Its forward, with the copies that it needs.
    pub forward: Option<Cost>,
    /// Its backward, with what that computes again.
    pub backward: Option<Cost>,
    /// The update of the weights that it is the first to use.
    pub update: Option<Cost>,
    /// On a GPU, the kernels and libraries that its forward and backward run, each once. A measured profile has them.
    pub methods: Vec<&'static str>,
}

/// What some tasks cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// Their time.
    pub time: Duration,
    /// Their arithmetic, as far as [kernels state it](crate::task::Kernel::flops).
    pub flops: u64,
    /// The bytes that they read and write.
    pub bytes: usize,
}

impl Cost {
    pub(crate) fn of(plan: &Plan, task: &Task, time: Duration) -> Self {
        Self { time, flops: plan.flops(task), bytes: task.traffic() }
    }

    pub(crate) fn sum(costs: impl IntoIterator<Item = Self>) -> Option<Self> {
        costs.into_iter().reduce(|sum, cost| Self {
            time: sum.time + cost.time,
            flops: sum.flops + cost.flops,
            bytes: sum.bytes + cost.bytes,
        })
    }
}

impl LayerCost {
    /// Forward, backward and update together.
    pub fn total(&self) -> Cost {
        Cost::sum([self.forward, self.backward, self.update].into_iter().flatten()).unwrap_or_default()
    }
}

impl Profile {
    /// Builds the profile from the `times` of the model's current plan and of its updaters' plans.
    pub(crate) fn of(model: &Model) -> Self {
        let (graph, plan) = (model.graph(), &*model.plan());
        let (users, rest) = (names::first_users(graph, &plan.nodes), plan.nodes.len());
        let entry = |plan: &Plan, task: usize, layer: Option<usize>, stage| {
            let time = plan.times.get(task).copied().unwrap_or_default();
            (layer.unwrap_or(rest), stage, plan.tasks[task].device, Cost::of(plan, &plan.tasks[task], time))
        };
        let passes = [(plan.forward.clone(), Stage::Forward), (plan.backward.clone(), Stage::Backward)];
        let passes = passes.into_iter().flat_map(|(tasks, stage)| tasks.map(move |task| (task, stage)));
        let mut tasks = Vec::from_iter(passes.map(|(task, stage)| entry(plan, task, plan.tasks[task].node, stage)));
        for updater in model.engine.optimizers.iter().flat_map(|optimizers| &optimizers.updaters) {
            let layer = |task| updater.owner(task).and_then(|source| users[source]);
            tasks.extend(
                updater.plan.forward.clone().map(|task| entry(&updater.plan, task, layer(task), Stage::Update)),
            );
        }
        tasks.retain(|(.., cost)| cost.bytes > 0);

        let names = names::distinct(&plan.nodes).into_iter().chain(["(step)".to_owned()]);
        let inits = plan.init_times.iter().copied().chain([None]);
        let empty =
            |(name, init)| LayerCost { name, init, forward: None, backward: None, update: None, methods: Vec::new() };
        let mut layers = Vec::from_iter(names.zip(inits).map(empty));
        for &(layer, stage, _, cost) in &tasks {
            let LayerCost { forward, backward, update, .. } = &mut layers[layer];
            let sum = match stage {
                Stage::Backward => backward,
                Stage::Update => update,
                _ => forward,
            };
            *sum = Cost::sum(sum.iter().copied().chain([cost]));
        }
        for (task, launches) in plan.tasks.iter().zip(&plan.launches) {
            let methods = &mut layers[task.node.unwrap_or(rest)].methods;
            for launch in launches {
                methods.extend((!methods.contains(&launch.method)).then_some(launch.method));
            }
        }
        Self {
            layers,
            tasks,
            devices: model.engine.settings().devices.iter().map(|device| device.name().to_owned()).collect(),
        }
    }

    /// The layers, in the order of forward.
    pub fn layers(&self) -> &[LayerCost] {
        &self.layers
    }

    /// The time of the whole step: the sum of its tasks' times.
    pub fn time(&self) -> Duration {
        self.tasks.iter().map(|(.., cost)| cost.time).sum()
    }

    /// The step in Chrome's trace format, which Perfetto opens. Each device is a track, and the tasks follow each other
    /// without gaps.
    pub fn to_chrome_trace(&self) -> String {
        let tracks = self.devices.iter().enumerate().map(|(device, name)| {
            json!({ "name": "thread_name", "ph": "M", "pid": 1, "tid": device + 1, "args": { "name": name } })
        });
        let (microseconds, mut now) = (|time: Duration| time.as_nanos() as f64 / 1e3, Duration::ZERO);
        let slices = self.tasks.iter().map(|&(layer, stage, device, Cost { time, flops, bytes })| {
            now += time;
            json!({
                "name": format!("{} {stage}", self.layers[layer].name), "cat": stage.to_string(),
                "ph": "X", "pid": 1, "tid": device + 1, "ts": microseconds(now - time), "dur": microseconds(time),
                "args": { "flops": flops, "bytes": bytes },
            })
        });
        json!({ "traceEvents": Vec::from_iter(tracks.chain(slices)), "displayTimeUnit": "ms" }).to_string()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = |stage: fn(&LayerCost) -> Option<Cost>| Cost::sum(self.layers.iter().filter_map(stage));
        let total = LayerCost {
            name: "total".to_owned(),
            init: self.layers.iter().filter_map(|layer| layer.init).reduce(|sum, time| sum + time),
            forward: all(|layer| layer.forward),
            backward: all(|layer| layer.backward),
            update: all(|layer| layer.update),
            methods: Vec::new(),
        };
        let heads = ["init ms", "forward", "backward", "update", "share", "GFLOP/s", "MiB"];
        writeln!(f, "{}  layer", heads.map(|head| format!("{head:>9}")).concat())?;
        for layer in self.layers.iter().filter(|layer| layer.total().bytes > 0).chain([&total]) {
            let (Cost { time, flops, bytes }, step) = (layer.total(), self.time().as_secs_f64().max(f64::MIN_POSITIVE));
            let stages = [layer.forward, layer.backward, layer.update].map(|cost| Some(cost?.time));
            for time in [layer.init].into_iter().chain(stages) {
                write!(f, "{:>9}", time.map_or("-".to_owned(), |time| format!("{:.3}", 1e3 * time.as_secs_f64())))?;
            }
            let rate =
                (flops > 0 && !time.is_zero()).then(|| format!("{:.1}", flops as f64 / time.as_secs_f64() / 1e9));
            write!(f, "{:>8.1}%{:>9}", 100.0 * time.as_secs_f64() / step, rate.as_deref().unwrap_or("-"))?;
            let methods =
                if layer.methods.is_empty() { String::new() } else { format!("  [{}]", layer.methods.join(", ")) };
            writeln!(f, "{:>9.2}  {}{methods}", bytes as f64 / f64::from(1 << 20), layer.name.escape_debug())?;
        }
        Ok(())
    }
}
