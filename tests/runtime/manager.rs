//! The device manager: its account, its queue and its handles.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use slotgrad::ErrorKind;
use slotgrad::device::Allocation;
use slotgrad::manager::{DeviceManager, Network, Priority, Queued, Request, Response, Run};
use slotgrad::prelude::*;
use slotgrad::session::Stage;

use crate::common::*;
use crate::probe::{Gate, Probe};

/// `y = factor × x`, through a probe.
struct Scaler {
    graph: Graph,
    x: Input,
    y: Output<(Feature,)>,
}

impl Scaler {
    fn new(factor: f32, probe: &Probe) -> Self {
        let g = GraphBuilder::new();
        let (key, x) = g.input("x", (Feature.of(2),));
        let y = (probe.on(x) * g.weight("factor", (Feature.of(2),), Init::constant(factor))).output();
        Self { graph: g.build().unwrap(), x: key, y }
    }

    fn network(&self) -> Network {
        Session::inference(self.graph.clone()).into()
    }

    fn request(&self, value: f32) -> Request {
        Request::new().with(self.x, [value, 1.0])
    }

    fn answer(&self, response: Result<Response>) -> f32 {
        response.unwrap().get(self.y).unwrap()[0]
    }
}

fn device(limit: usize) -> Device {
    Device::builder().name("small").threads(1).memory_limit(limit).queue_capacity(4).build().unwrap()
}

/// A manager whose device is busy with a run of `slow` until the gate opens.
fn busy() -> (DeviceManager, Scaler, Scaler, Run, Gate) {
    let (manager, (probe, gate)) = (DeviceManager::new(device(1 << 20)), Probe::gated(0, Stage::Forward));
    let (slow, quick) = (Scaler::new(3.0, &probe), Scaler::new(2.0, &Probe::fragile()));
    manager.add_all([("slow", slow.network()), ("quick", quick.network())]).unwrap();
    let run = manager.run("slow", slow.request(1.0)).unwrap();
    gate.reached();
    (manager, slow, quick, run, gate)
}

#[test]
fn the_account_is_exact_and_counts_shared_weights_once() -> Result<()> {
    let (model, manager) = (Classifier::new(), DeviceManager::new(device(1 << 20)));
    let (weights, used) = (Weights::new(), || manager.device().memory().used);
    let training = model.training(Adam::new(0.1)).weights(&weights);
    let serving = Session::inference(model.graph.clone()).weights(&weights);
    // Whether weights are packed depends on the device.
    let [trains, serves] =
        [training.clone().memory_report()?, serving.clone().device(manager.device().clone()).memory_report()?];
    assert!(trains.by_device[0] >= trains.weights + trains.optimizer_state + trains.gradients + trains.arena);
    manager.add("training", training)?;
    assert_eq!(used(), trains.by_device[0]);
    manager.add("serving", serving)?;
    assert_eq!(used(), trains.by_device[0] + serves.by_device[0] - serves.weights);
    assert_eq!(manager.device().memory().available, (1 << 20) - used());
    drop(weights);
    manager.evict("training")?;
    assert_eq!(used(), serves.by_device[0]);
    manager.evict("serving")?;
    assert_eq!((used(), manager.networks().len()), (0, 0));
    Ok(())
}

#[test]
fn several_networks_are_added_all_or_none() -> Result<()> {
    let model = Classifier::new();
    let network = || model.training(Adam::new(0.1));
    let needed = network().memory_report()?.by_device[0];
    let manager = DeviceManager::new(device(2 * needed - 1));
    let error = manager.add_all([("a", network()), ("b", network())]).unwrap_err();
    let shortage = error.shortage().map(|shortage| (shortage.needed, shortage.available));
    assert_eq!((error.kind(), shortage), (ErrorKind::Memory, Some((2 * needed, 2 * needed - 1))));
    assert_fails(manager.add_all([("a", network()), ("a", network())]), ErrorKind::DuplicateNetwork, &["`a`"]);
    assert_eq!((manager.device().memory().used, manager.networks().len()), (0, 0));
    assert!(manager.fits(network())?);
    manager.add("a", network())?;
    assert!(!manager.fits(network())?);
    assert_fails(manager.add("a", network()), ErrorKind::DuplicateNetwork, &["`a`", "evict"]);
    assert_fails(manager.run("b", Request::new()), ErrorKind::UnknownNetwork, &["`b`", "it has `a`"]);
    assert_fails(manager.evict("b"), ErrorKind::UnknownNetwork, &["`b`"]);
    Ok(())
}

#[test]
fn an_allocation_that_fails_at_any_point_of_an_add_leaves_nothing_behind() -> Result<()> {
    let model = Classifier::new();
    for failing in 0.. {
        let calls = AtomicUsize::new(0);
        let allocator = move |bytes: usize| {
            (calls.fetch_add(1, Ordering::Relaxed) != failing)
                .then(|| Box::new(vec![0u8; bytes]) as Box<dyn Allocation>)
        };
        let manager = DeviceManager::new(Device::builder().threads(1).allocator(allocator).build()?);
        let stores = [Weights::new(), Weights::new()];
        let networks = stores.each_ref().map(|store| model.training(Adam::new(0.1)).weights(store));
        match manager.add_all(["a", "b"].into_iter().zip(networks)) {
            Ok(()) if failing > 30 => return Ok(()),
            Ok(()) => panic!("only {failing} allocations were made"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Memory),
        }
        assert_eq!((manager.device().memory().used, stores[0].names().len(), stores[1].names().len()), (0, 0, 0));
    }
    unreachable!()
}

#[test]
fn requests_run_by_priority_and_a_full_queue_refuses() -> Result<()> {
    let (manager, _, quick, _first, gate) = busy();
    let (sender, order) = channel();
    let mut ids = Vec::new();
    for priority in [Priority::Low, Priority::Normal, Priority::High, Priority::Normal] {
        let (run, sender) = (manager.run("quick", quick.request(1.0).priority(priority))?, sender.clone());
        ids.push(run.id());
        run.on_done(move |id, response| sender.send((id, response.unwrap().id())).unwrap());
    }
    assert_fails(manager.run("quick", quick.request(1.0)), ErrorKind::QueueFull, &["`small`", "4 requests"]);
    gate.open();
    drop(sender);
    assert_eq!(Vec::from_iter(order), [2, 1, 3, 0].map(|index| (ids[index], ids[index])));
    Ok(())
}

#[test]
fn a_run_can_be_awaited_and_cancelled_until_it_begins() -> Result<()> {
    let (manager, slow, quick, first, gate) = busy();
    let (awaited, cancelled) = (manager.run("quick", quick.request(4.0))?, manager.run("quick", quick.request(5.0))?);
    assert!(
        !first.cancel() && !cancelled.is_done() && cancelled.cancel() && !cancelled.cancel() && cancelled.is_done()
    );
    assert_fails(cancelled.wait(), ErrorKind::Cancelled, &["`quick`"]);
    // The gate opens only once the future has been polled, so it must be woken.
    let both = async {
        let mut awaited = std::pin::pin!(awaited);
        let early = std::future::poll_fn(|context| awaited.as_mut().poll(context).is_ready().into()).await;
        gate.open();
        (early, quick.answer(awaited.await), slow.answer(first.await))
    };
    assert_eq!(pollster::block_on(both), (false, 8.0, 3.0));
    Ok(())
}

#[test]
fn evicting_waits_for_the_runs_and_takes_no_new_ones() -> Result<()> {
    let (manager, slow, _, first, gate) = busy();
    let (second, is_evicted) = (manager.run("slow", slow.request(2.0))?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| manager.evict("slow").map(|()| is_evicted.store(true, Ordering::SeqCst)).unwrap());
        while manager.networks().len() > 1 {
            std::thread::yield_now();
        }
        assert_fails(manager.run("slow", slow.request(1.0)), ErrorKind::UnknownNetwork, &[]);
        gate.open();
        gate.reached();
        assert!(!is_evicted.load(Ordering::SeqCst));
        gate.open();
    });
    assert!(first.is_done() && second.is_done());
    assert_eq!((slow.answer(first.wait()), slow.answer(second.wait())), (3.0, 6.0));
    Ok(())
}

#[test]
fn stopping_gives_every_request_its_result() -> Result<()> {
    for how in [Queued::Finish, Queued::Cancel] {
        let (manager, slow, quick, first, gate) = busy();
        let queued = [manager.run("quick", quick.request(1.0))?, manager.run("quick", quick.request(2.0))?];
        std::thread::scope(|scope| {
            scope.spawn(|| manager.stop(how));
            while !manager.networks().is_empty() || (how == Queued::Cancel && !queued[0].is_done()) {
                std::thread::yield_now();
            }
            gate.open();
        });
        assert_eq!((slow.answer(first.wait()), manager.device().memory().used), (3.0, 0));
        let results =
            queued.map(|run| run.wait().map(|response| quick.answer(Ok(response))).map_err(|error| error.kind()));
        assert_eq!(results, if how == Queued::Finish { [Ok(2.0), Ok(4.0)] } else { [Err(ErrorKind::Cancelled); 2] });
        assert_fails(manager.run("quick", quick.request(1.0)), ErrorKind::Stopped, &["`small`"]);
        assert_fails(manager.add("quick", quick.network()), ErrorKind::Stopped, &[]);
    }
    Ok(())
}

#[test]
fn a_panic_fails_its_request_alone_and_a_callback_may_wait() -> Result<()> {
    let (manager, _, quick, _first, gate) = busy();
    let (manager, quick, (sender, receiver)) = (Arc::new(manager), Arc::new(quick), channel());
    let broken = manager.run("quick", quick.request(-1.0))?;
    manager.run("quick", quick.request(1.0))?.on_done(|_, _| std::panic::resume_unwind(Box::new("a callback")));
    let (inner, model) = (Arc::clone(&manager), Arc::clone(&quick));
    manager.run("quick", quick.request(1.0))?.on_done(move |_, _| {
        let answer = model.answer(inner.run("quick", model.request(7.0).priority(Priority::Low)).unwrap().wait());
        sender.send((answer, inner.evict("quick"))).unwrap();
    });
    let last = manager.run("quick", quick.request(3.0))?;
    gate.open();
    assert_fails(broken.wait(), ErrorKind::Panic, &["manager.rs", "test.probe", "a negative number"]);
    assert!(matches!(receiver.recv().unwrap(), (14.0, Ok(()))));
    assert_eq!(quick.answer(last.wait()), 6.0);
    Ok(())
}

#[test]
fn an_uploaded_input_serves_every_run_that_does_not_give_it() -> Result<()> {
    let (model, manager) = (Scaler::new(2.0, &Probe::fragile()), DeviceManager::new(device(1 << 20)));
    manager.add("model", model.network())?;
    let run = |request| manager.run("model", request)?.wait();
    assert_fails(run(Request::new()), ErrorKind::Feed, &["`x`"]);
    assert_fails(manager.upload("model", model.x, &[1.0]), ErrorKind::Feed, &["needs 2 values"]);
    let before = manager.device().memory().used;
    for value in [4.0, 5.0] {
        manager.upload("model", model.x, &[value, 0.0])?;
        assert_eq!((model.answer(run(Request::new())), manager.device().memory().used), (2.0 * value, before + 8));
    }
    assert_eq!(model.answer(run(model.request(1.0))), 2.0);
    assert_fails(run(model.request(1.0).train()), ErrorKind::Graph, &["cannot train"]);
    Ok(())
}

#[test]
fn a_network_trains_as_a_session_does() -> Result<()> {
    let (model, manager) = (Classifier::new(), DeviceManager::new(device(1 << 20)));
    let mut session = model.training(Adam::new(0.1)).device(device(1 << 20)).build()?;
    manager.add("model", model.training(Adam::new(0.1)))?;
    for seed in 0..3 {
        let (features, labels) = (noise(seed, 2 * FEATURES), [0, 2]);
        let expected = session.forward(&model.feed(&features, &labels))?.backward()?.update()?.loss()?;
        let response = manager
            .run("model", Request::new().with(model.features, features).with(model.labels, labels).train())?
            .wait()?;
        assert_eq!((response.report().unwrap().loss()?, response.get(model.loss)?[0]), (expected, expected));
    }
    assert_eq!(snapshot(&manager.weights("model")?), snapshot(session.weights()));
    Ok(())
}

#[test]
fn a_snapshot_is_of_one_step_while_training_goes_on() -> Result<()> {
    // Every element of every weight falls by 1 in each step.
    let g = GraphBuilder::new();
    let terms = (0..8).map(|index| g.weight(format!("w{index}"), [2000], Init::zeros()).sum_all());
    let loss = terms.reduce(|sum, term| sum + term).unwrap().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(1.0)).build()?;
    let (weights, server, is_done) = (session.weights().clone(), device(1 << 20), AtomicBool::new(false));
    let served = weights.snapshot(&server)?;
    assert_eq!(server.memory().used, 8 * 2000 * 4);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                session.forward(&Feed::new()).and_then(|step| step.backward()?.update()).unwrap();
            }
        });
        let (mut seen, mut is_torn) = (std::collections::BTreeSet::new(), false);
        while seen.len() < 30 && !is_torn {
            served.copy_from(&weights).unwrap();
            for values in [snapshot(&served), snapshot(&weights.snapshot(&server).unwrap())] {
                is_torn |= values.iter().any(|value| *value != values[0]);
                seen.insert(values[0] as i64);
            }
        }
        is_done.store(true, Ordering::Relaxed);
        assert!(!is_torn);
    });
    assert_fails(Weights::new().copy_from(&served), ErrorKind::Name, &["`snapshot`"]);
    assert_fails(served.copy_from(&Weights::new()), ErrorKind::Name, &["`w0`"]);
    assert_fails(weights.snapshot(&device(1000)), ErrorKind::Memory, &["64000 bytes"]);
    Ok(())
}

#[test]
fn sixteen_threads_lose_no_request_among_panics_and_failed_allocations() -> Result<()> {
    const THREADS: u64 = 16;
    const OPERATIONS: usize = 100_000;
    let allocations = Mutex::new(Random::new(0));
    let allocator = move |bytes: usize| {
        (allocations.lock().unwrap().below(12) > 0).then(|| Box::new(vec![0u8; bytes]) as Box<dyn Allocation>)
    };
    let models = Vec::from_iter((0..8).map(|index| Arc::new(Scaler::new(index as f32 + 2.0, &Probe::fragile()))));
    let each = Session::inference(models[0].graph.clone()).memory_report()?.by_device[0];
    let device = Device::builder().threads(2).allocator(allocator).memory_limit(6 * each).queue_capacity(24).build()?;
    let (manager, results, accepted) =
        (DeviceManager::new(device), Arc::new(Mutex::new(Vec::new())), Mutex::new(Vec::new()));
    let refusals = Mutex::new(std::collections::HashSet::new());
    let work = |seed: u64| {
        let (mut random, mut held) = (Random::new(seed), Vec::new());
        for _ in 0..OPERATIONS / THREADS as usize {
            let (index, choice) = (random.below(models.len()), random.below(100));
            let (model, name) = (Arc::clone(&models[index]), index.to_string());
            let outcome = match choice {
                0..4 => manager.add(name, model.network()),
                4..6 => manager.evict(&name),
                6..16 => Ok(held.last().into_iter().for_each(|(run, _): &(Run, _)| _ = run.cancel())),
                _ => {
                    let value = random.below(1000) as f32 - 20.0;
                    let request =
                        model.request(value).priority(random.pick(&[Priority::Low, Priority::Normal, Priority::High]));
                    let results = Arc::clone(&results);
                    let record = move |id, response: Result<Response>| {
                        let answer = response.map(|response| (response.id(), response.get(model.y).unwrap()[0]));
                        results.lock().unwrap().push((id, answer.map_err(|error| error.kind()), value, index));
                    };
                    manager.run(&name, request).map(|run| {
                        accepted.lock().unwrap().push(run.id());
                        held.push((run, record));
                    })
                }
            };
            refusals.lock().unwrap().extend(outcome.err().map(|error| error.kind()));
            if held.len() > 2 {
                let (run, record) = held.remove(0);
                match random.below(3) {
                    0 => record(run.id(), run.wait()),
                    1 => record(run.id(), pollster::block_on(run)),
                    _ => run.on_done(record),
                }
            }
        }
        held.into_iter().for_each(|(run, record)| record(run.id(), run.wait()));
    };
    std::thread::scope(|scope| (0..THREADS).for_each(|seed| _ = scope.spawn(move || work(seed))));
    manager.stop(Queued::Finish);
    assert_eq!(manager.device().memory().used, 0);

    // A callback may still be on its way out.
    while Arc::strong_count(&results) > 1 {
        std::thread::yield_now();
    }
    let (mut results, mut accepted) = (results.lock().unwrap(), accepted.into_inner().unwrap());
    results.sort_by_key(|(id, ..)| *id);
    accepted.sort();
    assert!(accepted.is_sorted_by(|first, second| first < second) && results.iter().map(|(id, ..)| *id).eq(accepted));
    let mut counts = [0; 3];
    for &(id, answer, value, index) in results.iter() {
        let expected = if value < 0.0 { Err(ErrorKind::Panic) } else { Ok((id, value * (index as f32 + 2.0))) };
        assert!(answer == expected || answer == Err(ErrorKind::Cancelled), "{answer:?} is not {expected:?}");
        counts[if answer != expected { 2 } else { usize::from(value < 0.0) }] += 1;
    }
    assert!(counts[0] > 1000 && counts[1] > 10 && counts[2] > 10, "{counts:?}");
    let (refusals, known) =
        (refusals.into_inner().unwrap(), [ErrorKind::Memory, ErrorKind::DuplicateNetwork, ErrorKind::UnknownNetwork]);
    assert!(known.iter().all(|kind| refusals.contains(kind)), "{refusals:?}");
    assert!(refusals.iter().all(|kind| known.contains(kind) || *kind == ErrorKind::QueueFull), "{refusals:?}");
    Ok(())
}

#[test]
fn a_device_is_described_by_measurement() -> Result<()> {
    let found = Device::discover()?;
    let description = found[0].describe().unwrap();
    assert!(description.peak_flops > 0.0 && description.bandwidth > 0.0 && description.memory.maximum > 0);
    assert_eq!(description.instruction_set, found[0].describe().unwrap().instruction_set);
    assert_eq!(description.peak_flops, found[0].clone().describe().unwrap().peak_flops);
    assert!(device(1 << 20).describe().unwrap().to_string().contains("1 thread, 0.0 of 1.0 MiB used"));
    assert_fails(Device::builder().queue_capacity(0).build(), ErrorKind::Setting, &["at least 1"]);
    Ok(())
}
