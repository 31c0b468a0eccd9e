//! A cost model: it measures operators one by one, estimates steps from that, on one rank or many, searches for
//! the best way to spread a model over a machine, and partitions graphs over devices.
//!
//! ```
//! use slotgrad::cost::{CostModel, OperatorCase};
//! use slotgrad::{Device, ops::Linear};
//!
//! let mut costs = CostModel::new();
//! let case = OperatorCase::new(Linear).bind("x", [32, 64]).bind("weight", [16, 64]);
//! let cost = costs.operator(&case, &Device::cpu()?)?;
//! assert_eq!(cost.forward.flops, 2 * 32 * 64 * 16);
//! # slotgrad::Result::<()>::Ok(())
//! ```

mod case;
mod file;
mod forecast;
mod link;
mod machine;
mod measure;
mod partition;
mod price;
mod search;
mod survey;
mod timeline;

use std::collections::BTreeMap;
use std::time::Duration;

pub use case::{OperatorCase, OperatorCost};
pub use forecast::{Forecast, Launches, Rates};
pub use link::Link;
pub use machine::{DeviceView, Hardware, Machine};
pub use price::{PlacedOperator, Prediction, Price};
use serde::{Deserialize, Serialize};

use crate::engine::Model;
use crate::inspect::each_plan;
use crate::plan::Plan;
use crate::session::phase::Kind;
use crate::session::phase::rule::{HasLoss, HasUpdateRule};
use crate::session::{Profile, SessionBuilder};
use crate::{Device, Result};

/// Measurements of tasks and of links between devices. Each is made when it is first needed, and kept.
///
/// A task is known by its operator, attributes, pass, sizes and layouts, and a device by its processor, instruction set,
/// threads and precision. Measure on a machine that is doing nothing else.
#[derive(Clone, Debug, Default)]
pub struct CostModel {
    devices: BTreeMap<String, Measurements>,
    measured: usize,
}

/// What is known of one kind of device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Measurements {
    tasks: BTreeMap<String, Measurement>,
    /// The links to this kind of device, keyed by the kind of device that the bytes come from.
    links: BTreeMap<String, Link>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Measurement {
    nanoseconds: u64,
}

impl CostModel {
    /// A model that has measured nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many measurements this model has made itself, rather than found in its cache or in a file.
    pub fn measured(&self) -> usize {
        self.measured
    }

    /// Estimates a step at the largest sizes, as the sum of its tasks, each measured by itself on its device. The
    /// session is planned but not allocated, so it need not fit.
    pub fn estimate<K: Kind, L: HasLoss, O: HasUpdateRule>(
        &mut self,
        session: &SessionBuilder<K, L, O>,
    ) -> Result<Profile> {
        let mut model = session.0.clone().pretending()?.plan()?;
        self.time(&mut model).map(|()| Profile::of(&model))
    }

    /// Fills in the `times` of the model's plans.
    fn time(&mut self, model: &mut Model) -> Result<()> {
        let devices = model.engine.settings().devices.clone();
        each_plan(model, |plan| self.time_plan(plan, &devices)).into_iter().collect()
    }

    fn time_plan(&mut self, plan: &mut Plan, devices: &[Device]) -> Result<()> {
        let (models, mut times) =
            (Vec::from_iter(devices.iter().map(Device::model)), vec![Duration::ZERO; plan.tasks.len()]);
        for (task, time) in times.iter_mut().enumerate().skip(plan.forward.start) {
            let (device, key) = (plan.tasks[task].device, measure::key(plan, task));
            let known = &mut self.devices.entry(models[device].clone()).or_default().tasks;
            let measurement = match key.as_ref().and_then(|key| known.get(key)) {
                Some(known) => *known,
                None => {
                    self.measured += 1;
                    let time = measure::task(plan, task, &devices[device])?;
                    Measurement { nanoseconds: time.as_nanos() as u64 }
                }
            };
            known.extend(key.map(|key| (key, measurement)));
            *time = Duration::from_nanos(measurement.nanoseconds);
        }
        plan.times = times;
        Ok(())
    }
}
