//! What a step would start on a GPU, and the time that a GPU's published rates allow for it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::Result;
use crate::error::bail;
use crate::inspect::each_plan;
use crate::plan::{Launch, Units};
use crate::session::SessionBuilder;
use crate::session::phase::Kind;
use crate::session::phase::rule::{HasLoss, HasUpdateRule};

/// The most that a GPU does in a second, by its data sheet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// The make and model.
    pub name: &'static str,
    /// Operations on `f32`.
    pub plain: f64,
    /// Operations of the tensor cores in TF32.
    pub tf32: f64,
    /// Operations of the tensor cores on `bf16` and `f16`.
    pub narrow: f64,
    /// Bytes to and from its memory.
    pub bandwidth: f64,
}

impl Rates {
    /// NVIDIA's figures for the H100 SXM, without sparsity.
    pub const H100: Self =
        Self { name: "H100 SXM", plain: 66.9e12, tf32: 494.7e12, narrow: 989.4e12, bandwidth: 3.35e12 };

    fn cost(&self, launch: Launch) -> Launches {
        let Launch { bytes, flops, units, .. } = launch;
        let (rate, tensor_flops) = match units {
            Units::Plain => (self.plain, 0),
            Units::Tf32 => (self.tf32, flops),
            Units::Narrow => (self.narrow, flops),
        };
        let seconds = (flops as f64 / rate).max(bytes as f64 / self.bandwidth);
        Launches {
            count: 1,
            bytes,
            flops,
            tensor_flops,
            time: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        }
    }
}

/// The sums over some launches of kernels, or calls to a library.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launches {
    /// How many they are.
    pub count: usize,
    /// What they read and write, if each touches each of its tensors once.
    pub bytes: usize,
    /// Their arithmetic, as far as [kernels state it](crate::task::Kernel::flops).
    pub flops: u64,
    /// The part of that which is given to the tensor cores.
    pub tensor_flops: u64,
    /// What they take if each runs at the GPU's highest rate of arithmetic or of memory, whichever takes longer.
    pub time: Duration,
}

impl Launches {
    /// The share of the arithmetic that is given to the tensor cores, from 0 to 1.
    pub fn tensor_share(&self) -> f64 {
        self.tensor_flops as f64 / self.flops.max(1) as f64
    }

    fn plus(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            bytes: self.bytes + other.bytes,
            flops: self.flops + other.flops,
            tensor_flops: self.tensor_flops + other.tensor_flops,
            time: self.time.saturating_add(other.time),
        }
    }
}

/// The launches of a step on a GPU, by kernel or library. `Display` prints it as a table.
///
/// The launches are those that the plan really makes. The times are a prediction, and a real step takes longer.
#[derive(Clone, Debug)]
pub struct Forecast {
    rates: Rates,
    methods: Vec<(&'static str, Launches)>,
}

impl Forecast {
    /// Lists a step at the largest sizes. The session's device must be a GPU, whose libraries are asked what they accept. Nothing
    /// runs, and no weight is allocated.
    pub fn of<K: Kind, L: HasLoss, O: HasUpdateRule>(session: &SessionBuilder<K, L, O>, rates: Rates) -> Result<Self> {
        let mut model = session.0.clone().pretending()?.plan()?;
        let device = model.engine.device().clone();
        let Some(gpu) = device.accelerator() else {
            bail!(
                Device,
                "a forecast lists what a GPU starts, but the device is `{}`: for a CPU, use `CostModel::estimate`",
                device.name()
            )
        };
        let mut methods = BTreeMap::<_, Launches>::new();
        for launches in each_plan(&mut model, |plan| gpu.list_launches(plan).map(|()| plan.launches.concat())) {
            for launch in launches? {
                let sum = methods.entry(launch.method).or_default();
                *sum = sum.plus(rates.cost(launch));
            }
        }
        let mut methods = Vec::from_iter(methods);
        methods.sort_by_key(|(_, launches)| Reverse(launches.time));
        Ok(Self { rates, methods })
    }

    /// The name of each kernel or library with its launches, the longest first.
    pub fn methods(&self) -> &[(&'static str, Launches)] {
        &self.methods
    }

    /// Forward, backward and update together.
    pub fn total(&self) -> Launches {
        self.methods.iter().fold(Launches::default(), |sum, (_, launches)| sum.plus(*launches))
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "A prediction from the published rates of the {}. Nothing was timed.", self.rates.name)?;
        let heads = ["launches", "MiB", "GFLOP", "tensor cores", "least ms"];
        writeln!(f, "{}  kernel or library", heads.map(|head| format!("{head:>13}")).concat())?;
        for (name, launches @ Launches { count, bytes, flops, time, .. }) in
            self.methods.iter().chain([&("total", self.total())])
        {
            let [mib, gflop, share, ms] = [
                *bytes as f64 / f64::from(1 << 20),
                *flops as f64 / 1e9,
                1e2 * launches.tensor_share(),
                1e3 * time.as_secs_f64(),
            ];
            writeln!(f, "{count:>13}{mib:>13.1}{gflop:>13.1}{share:>12.1}%{ms:>13.3}  {name}")?;
        }
        Ok(())
    }
}
