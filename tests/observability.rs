//! Metrics and spans. Their recorders belong to the whole process, so this is a program of its own, with one test.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use slotgrad::manager::{DeviceManager, Request};
use slotgrad::prelude::*;
use tracing::span::{Attributes, Id, Record};

static METRICS: LazyLock<Mutex<BTreeMap<String, Arc<AtomicU64>>>> = LazyLock::new(Mutex::default);
static SPANS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Collector;

fn cell(key: &Key) -> Arc<AtomicU64> {
    let name = key.labels().fold(key.name().to_owned(), |name, label| format!("{name} {}", label.value()));
    Arc::clone(METRICS.lock().unwrap().entry(name).or_default())
}

impl Recorder for Collector {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(cell(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

impl tracing::Subscriber for Collector {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut text = span.metadata().name().to_owned();
        span.record(&mut |field: &tracing::field::Field, value: &dyn Debug| text += &format!(" {field}={value:?}"));
        let mut spans = SPANS.lock().unwrap();
        spans.push(text);
        Id::from_u64(spans.len() as u64)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &tracing::Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn work_is_reported() -> Result<()> {
    metrics::set_global_recorder(Collector).unwrap();
    tracing::subscriber::set_global_default(Collector).unwrap();
    a_manager_reports_its_memory_its_runs_and_their_spans()?;
    an_html_report_enters_the_device_no_more_often_for_more_layers()
}

/// Each entry costs time for every weight, so one for each layer would make the report quadratic.
fn an_html_report_enters_the_device_no_more_often_for_more_layers() -> Result<()> {
    axes!(Hidden);
    let entries = |layers: usize| {
        let g = GraphBuilder::new();
        let (input, x) = g.input("x", (Hidden.of(2),));
        let loss = (0..layers).fold(x, |x, layer| x.linear(format!("fc{layer}"), Hidden.of(2))).sum_all().output();
        let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
        SPANS.lock().unwrap().clear();
        session.html_report(&Feed::new().with(input, &[1.0, 2.0]))?;
        Result::<_>::Ok(SPANS.lock().unwrap().iter().filter(|span| span.starts_with("tasks ")).count())
    };
    let (few, many) = (entries(3)?, entries(30)?);
    assert!(few > 0 && many == few, "{few} and {many}");
    Ok(())
}

fn a_manager_reports_its_memory_its_runs_and_their_spans() -> Result<()> {
    let count = |name: &str| METRICS.lock().unwrap()[name].load(Ordering::SeqCst);
    let gauge = |name: &str| f64::from_bits(count(name));
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", [2]);
    x.scope("bend", |x| x.tanh()).output();
    let manager = DeviceManager::new(Device::builder().name("left").threads(1).build()?);
    let (network, other) = (Session::inference(g.build()?), DeviceManager::new(Device::interpreter()));
    manager.add("model", network.clone())?;
    other.add_all([("first", network.clone()), ("second", network)])?;
    assert_eq!(gauge("slotgrad_devices_in_use"), 2.0);
    drop(other);
    assert_eq!(gauge("slotgrad_devices_in_use"), 1.0);
    manager.run("model", Request::new().with(input, [1.0, 2.0]))?.wait()?;
    manager.run("model", Request::new())?.wait().unwrap_err();
    let used = manager.device().memory().used as f64;
    assert!(used > 0.0);
    assert_eq!(
        ["memory_used_bytes", "networks", "open_runs"].map(|name| gauge(&format!("slotgrad_{name} left"))),
        [used, 1.0, 0.0]
    );
    assert_eq!([count("slotgrad_runs_total left succeeded"), count("slotgrad_runs_total left failed")], [1, 1]);
    manager.evict("model")?;
    assert_eq!([gauge("slotgrad_memory_used_bytes left"), gauge("slotgrad_networks left")], [0.0, 0.0]);
    let spans = SPANS.lock().unwrap();
    for expected in [
        r#"run device="left" network="model" id=1"#,
        r#"task layer="bend/tanh""#,
        "plan nodes=1",
        r#"evict device="left" network="model""#,
    ] {
        assert!(spans.iter().any(|span| span == expected), "{expected} is not among {spans:?}");
    }
    Ok(())
}
