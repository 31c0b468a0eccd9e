//! Whole models follow the CPU, and a step asks little of wgpu.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use slotgrad::cost::{Forecast, Rates};
use slotgrad::models::axes::{Batch, Channel, Class, Height, Seq, Vocab, Width};
use slotgrad::models::{self, Gpt2, ResNet};
use slotgrad::prelude::*;
use slotgrad::wgpu::Options;

use crate::common::{assert_close, noise};
use crate::device::gpu;
use crate::models::{LARGEST_BATCH, Model};

fn assert_follows(g: GraphBuilder, loss: Output, optimizer: impl slotgrad::optim::Optimizer) -> Result<()> {
    let settings = Session::builder(g.build()?).loss(loss).optimizer(optimizer).seed(1);
    let [found, expected] = [gpu(), Device::cpu()?].map(|device| {
        let mut session = settings.clone().device(device).build()?;
        (0..10).map(|_| session.forward(&Feed::new())?.backward()?.update()?.loss()).collect::<Result<Vec<_>>>()
    });
    let (found, expected) = (found?, expected?);
    assert_close(&found, &expected, 2e-4, "the losses");
    assert!(found[9] < 0.9 * found[0], "{found:?}");
    Ok(())
}

#[test]
fn ten_steps_of_a_gpt_follow_the_cpu() -> Result<()> {
    let (g, mut config) = (GraphBuilder::new(), Gpt2::small());
    (config.vocabulary, config.layers, config.width, config.heads, config.context) = (101, 2, 32, 2, 40);
    let ids = |step: usize| {
        g.constant((Batch.of(2), Seq.of(40)), &Vec::from_iter((0..80).map(|at| (at * at * step % 101) as i64)))
    };
    let loss = models::gpt2(ids(7), &config).cross_entropy(Vocab, ids(11)).output();
    assert_follows(g, loss, AdamW::new(1e-2).eps(1e-5))
}

#[test]
fn ten_steps_of_a_resnet_follow_the_cpu() -> Result<()> {
    let (g, mut config) = (GraphBuilder::new(), ResNet::resnet18());
    (config.width, config.classes) = (4, 5);
    let x = g.constant((Batch.of(6), Channel.of(3), Height.of(48), Width.of(48)), &noise(1, 6 * 3 * 48 * 48));
    let loss =
        models::resnet(x, &config).cross_entropy(Class, g.constant((Batch.of(6),), &[0i64, 1, 2, 3, 4, 0])).output();
    assert_follows(g, loss, Sgd::new(1e-3).momentum(0.9))
}

/// The counters of this thread, by their first label.
#[derive(Default)]
struct Counts(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

impl Recorder for Counts {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let label = key.labels().next().filter(|_| key.name() == "slotgrad_wgpu_calls_total");
        label.map_or(Counter::noop(), |own| {
            Counter::from_arc(Arc::clone(self.0.lock().unwrap().entry(own.value().to_owned()).or_default()))
        })
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

fn counted(work: impl FnOnce() -> Result<()>) -> Result<BTreeMap<String, u64>> {
    let counts = Counts::default();
    metrics::with_local_recorder(&counts, work)?;
    Ok(counts.0.into_inner().unwrap().into_iter().map(|(name, count)| (name, count.load(Ordering::Relaxed))).collect())
}

#[test]
fn a_step_is_one_submission_that_creates_nothing_and_waits_for_nothing() -> Result<()> {
    // Other settings than the other tests' keep their submissions apart from these.
    let device = Device::builder().threads(1).build_wgpu(Options::new(0).binding_bytes(1 << 26))?;
    let model = Model::convolutional();
    let (mut session, data) = (model.settings(&device).build()?, model.data(0, LARGEST_BATCH));
    let first = counted(|| model.step(&mut session, &data)?.loss().map(drop))?;
    assert!(first["buffers"] > 0 && first["bind groups"] > 0 && first["pipelines"] > 0, "{first:?}");
    let planned = Forecast::of(&model.settings(&device), Rates::H100)?;
    let updates = planned.methods().iter().find(|(method, _)| *method == "update").map(|(_, launches)| launches.count);
    assert_eq!(updates, Some(1), "{planned}");
    (0..3).try_for_each(|_| model.step(&mut session, &data)?.loss().map(drop))?;
    for _ in 0..3 {
        let mut report = None;
        let counts = counted(|| model.step(&mut session, &data).map(|own| report = Some(own)))?;
        // Beside the plans, the states are loaded, checked in three dispatches and committed, the loss and its denominator are
        // checked, and the figures are gathered.
        let expected = [("dispatches".to_owned(), planned.total().count as u64 + 8), ("submissions".to_owned(), 1)];
        assert_eq!(counts, BTreeMap::from(expected));
        report.unwrap().loss()?;
    }
    Ok(())
}
