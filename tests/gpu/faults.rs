//! Errors that arise on the GPU are those of the CPU, and spoil nothing.

use slotgrad::checkpoint::Checkpoints;
use slotgrad::data::{Loader, StoredArray};
use slotgrad::optim::{Optimizer, Update};
use slotgrad::prelude::*;
use slotgrad::train::Trainer;
use slotgrad::{Error, ErrorKind};

use crate::common::*;
use crate::device::gpu;
use crate::models::{Data, Model};

fn spoilt(model: &Model, spoil: impl Fn(&mut Data)) -> Data {
    let mut data = model.data(9, 8);
    spoil(&mut data);
    data
}

/// The error of a bad step among good ones, and the count of steps and the weights after them.
fn around(model: &Model, device: &Device, bad: &Data) -> Result<(Error, u64, Vec<f32>)> {
    let mut session = model.settings(device).build()?;
    (0..3).try_for_each(|seed| model.step(&mut session, &model.data(seed, 8)).map(drop))?;
    let before = snapshot(session.weights());
    let error = model.step(&mut session, bad).and_then(|report| report.loss()).unwrap_err();
    assert_eq!(snapshot(session.weights()), before, "the weights and the running statistics must stay");
    model.step(&mut session, &model.data(3, 8))?.loss()?;
    Ok((error, session.steps(), snapshot(session.weights())))
}

#[test]
fn a_bad_label_or_a_nan_has_the_cpus_error_and_the_session_goes_on() -> Result<()> {
    let model = Model::convolutional();
    let labels = spoilt(&model, |data| data.1[2..5].copy_from_slice(&[1 << 40, 3, -7]));
    for (bad, kind) in [(labels, ErrorKind::Index), (spoilt(&model, |data| data.0[5] = f32::NAN), ErrorKind::NonFinite)]
    {
        let (found, expected) = (around(&model, &gpu(), &bad)?, around(&model, &Device::interpreter(), &bad)?);
        assert_eq!((found.0.kind(), found.0.to_string(), found.1), (kind, expected.0.to_string(), 4));
        assert_close(&found.2, &expected.2, 1e-4, "the weights");
    }
    Ok(())
}

#[test]
fn a_fault_that_nobody_reads_still_arrives_once_and_uncounts_its_steps() -> Result<()> {
    let model = Model::attentive();
    let (mut session, good) = (model.settings(&gpu()).build()?, model.data(0, 8));
    model.step(&mut session, &good)?;
    let before = snapshot(session.weights());
    let mut reports = vec![model.step(&mut session, &spoilt(&model, |data| data.1[0] = 3))?];
    let error = (0..8).find_map(|_| model.step(&mut session, &good).map(|report| reports.push(report)).err());
    assert_fails(
        Err::<(), _>(error.expect("it must arrive within a few steps")),
        ErrorKind::Index,
        &["the label 3 at position 0"],
    );
    assert!(reports.iter().all(|report| report.loss().is_err()), "the steps after it were discarded too");
    assert_eq!((session.steps(), snapshot(session.weights())), (1, before));
    model.step(&mut session, &good)?.loss().map(drop)
}

#[test]
fn a_trainer_that_hears_of_a_fault_late_names_its_step_and_saves_those_before() -> Result<()> {
    let (model, folder) =
        (Model::attentive(), std::env::temp_dir().join(format!("slotgrad-late-{}", std::process::id())));
    let loader = Loader::new(StoredArray::from(Vec::from_iter(1..=9i64)).rows::<i64>(), 1);
    let run = |trainer: Trainer, session: &mut Session| {
        trainer.quiet().fit(session, &loader, |session, number| match number[0] {
            3 => model.step(session, &spoilt(&model, |data| data.1[0] = 3)),
            number => model.step(session, &model.data(number as u64, 8)),
        })
    };
    let [mut failed, mut short, mut resumed] = [0; 3].map(|_| model.settings(&gpu()).build().unwrap());
    let outcome = run(Trainer::for_epochs(1).checkpoints(Checkpoints::new(&folder)), &mut failed);
    assert_fails(outcome, ErrorKind::Index, &["step 3, in epoch 1", "the label 3"]);
    run(Trainer::for_steps(2), &mut short)?;
    assert_eq!(run(Trainer::for_steps(2).checkpoints(Checkpoints::new(&folder)), &mut resumed)?.steps, 2);
    for session in [failed, resumed] {
        assert_eq!((session.steps(), snapshot(session.weights())), (2, snapshot(short.weights())));
    }
    std::fs::remove_dir_all(folder).unwrap();
    Ok(())
}

#[test]
fn a_fault_that_is_read_and_ignored_still_stops_the_update() -> Result<()> {
    let model = Model::attentive();
    let (mut session, bad) = (model.settings(&gpu()).build()?, spoilt(&model, |data| data.1[0] = 3));
    let before = snapshot(session.weights());
    let step = session.forward(&model.feed(&bad))?;
    assert_fails(step.loss(), ErrorKind::Index, &["models.rs", "cross_entropy"]);
    assert!(step.backward()?.update()?.loss().is_err());
    assert_eq!(snapshot(session.weights()), before);
    Ok(())
}

#[test]
fn one_sessions_fault_is_not_anothers() -> Result<()> {
    let (model, device) = (Model::attentive(), gpu());
    let (mut first, mut second) = (model.settings(&device).build()?, model.settings(&device).build()?);
    let failing = model.step(&mut first, &spoilt(&model, |data| data.1[0] = 3))?;
    model.step(&mut second, &model.data(0, 8))?.loss()?;
    assert!(failing.loss().is_err());
    Ok(())
}

/// An optimizer made of ordinary operators, which know nothing of faults.
struct Descent;

impl Optimizer for Descent {
    fn rate(&self) -> f32 {
        0.25
    }

    fn update(&self, update: &Update<'_>) {
        update.weight().assign(update.weight().read() - update.gradient() * 0.25);
    }
}

#[test]
fn an_infinite_gradient_names_its_weight_and_reaches_none_under_any_optimizer() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", ());
    let [sound, root] = ["sound", "root"].map(|name| g.weight(name, (), Init::constant(1.0)));
    let loss = (sound + (root * x).sqrt()).output();
    let settings = Session::builder(g.build()?).loss(loss).device(gpu());
    for settings in [settings.clone().optimizer(Sgd::new(0.25)), settings.optimizer(Descent)] {
        let mut session = settings.build()?;
        let mut step = |x: f32| session.forward(&Feed::new().with(input, &[x]))?.backward()?.update()?.loss();
        assert_fails(step(0.0), ErrorKind::NonFinite, &["[root]", "NaN or infinite"]);
        assert_eq!((step(4.0)?, snapshot(session.weights())), (3.0, vec![0.75, 0.75]));
    }
    Ok(())
}

#[test]
fn each_operator_with_indices_reports_the_first_bad_one_as_the_cpu_does() -> Result<()> {
    type Build = for<'g> fn(Tensor<'g, (Batch, Seq, Feature)>, Tensor<'g, (Batch,), i64>) -> Tensor<'g, ()>;
    let models: [Build; 4] = [
        |_, ids| ids.embedding("table", Class.of(3), Hidden.of(2)).sum_all(),
        |_, ids| ids.one_hot(Class.of(3)).sum_all(),
        |x, ids| x.sum((Seq, Feature)).gather(Batch, ids).sum_all(),
        |x, ids| x.gru("gru", Seq, Recurrence::new(Hidden.of(2)).lengths(ids)).0.sum_all(),
    ];
    for model in models {
        let g = GraphBuilder::new();
        let (input, ids) = g.index_input("ids", (Batch.of(600),));
        let total = model(g.weight("x", (Batch.of(600), Seq.of(2), Feature.of(1)), Init::zeros()), ids).output();
        let (graph, ids) =
            (g.build()?, Vec::from_iter((0..600).map(|at| if at >= 300 { 1000 - 3 * at + 700 } else { 1 })));
        let [found, expected] = [gpu(), Device::interpreter()].map(|device| {
            let mut session = Session::inference(graph.clone()).seed(0).device(device).build().unwrap();
            session.predict(&Feed::new().with(input, &ids), total).unwrap_err().to_string()
        });
        assert!(found == expected && found.contains("800 at position 300"), "{found}\n{expected}");
    }
    Ok(())
}

#[test]
fn a_target_that_is_no_probability_has_the_cpus_error_and_changes_no_weight() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, target) = g.input("target", (Batch.of(3),));
    let loss = g.weight("logits", (Batch.of(3),), Init::zeros()).binary_cross_entropy_with_logits(target).output();
    let settings = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(6.0));
    let mut messages = Vec::new();
    for device in [gpu(), Device::interpreter()] {
        let mut session = settings.clone().device(device).build()?;
        let mut step =
            |targets: [f32; 3]| session.forward(&Feed::new().with(input, &targets))?.backward()?.update()?.loss();
        // By the third step a GPU replays what it has captured.
        (0..3).try_for_each(|_| step([0.5; 3]).map(drop))?;
        let refused = step([0.0, 255.0, 2.0]);
        messages.push(refused.clone().unwrap_err().to_string());
        assert_fails(refused, ErrorKind::Domain, &["the target 255 at position 1"]);
        step([0.0, 1.0, 0.5])?;
        assert_close(&snapshot(session.weights()), &[-1.0, 1.0, 0.0], 1e-6, "the weights");
    }
    assert_eq!(messages[0], messages[1]);
    Ok(())
}

#[test]
fn an_infinity_is_followed_to_its_maker() -> Result<()> {
    let model = Classifier::with_loss(|logits, labels| (logits * 0.0).sqrt().cross_entropy(Class, labels));
    let [found, expected] = [gpu(), Device::interpreter()].map(|device| {
        let mut session = model.training(Sgd::new(0.1)).device(device).locate_nan().build().unwrap();
        let features = noise(1, FEATURES);
        session
            .forward(&model.feed(&features, &[0]))
            .and_then(|step| step.backward()?.update())
            .unwrap_err()
            .to_string()
    });
    assert!(found == expected && found.contains("sqrt: it made an infinity"), "{found}\n{expected}");
    Ok(())
}

#[test]
fn a_diagnosis_survives_the_trials_that_diverge() -> Result<()> {
    let (model, features) = (Classifier::new(), noise(1, 4 * FEATURES));
    let [found, expected] = [gpu(), Device::interpreter()].map(|device| {
        let session = model.training(Sgd::new(1e6)).device(device).build().unwrap();
        let diagnosis = session.diagnose(&model.feed(&features, &[0, 1, 2, 0])).unwrap();
        Vec::from_iter(diagnosis.findings().iter().map(|finding| finding.symptom))
    });
    assert!(found == expected && !found.is_empty(), "{found:?}\n{expected:?}");
    Ok(())
}

#[test]
fn the_first_nan_is_located() -> Result<()> {
    let model = Classifier::with_loss(|logits, labels| (logits - 9.0).sqrt().cross_entropy(Class, labels));
    let [found, expected] = [gpu(), Device::interpreter()].map(|device| {
        let mut session = model.training(Sgd::new(0.1)).device(device).locate_nan().build().unwrap();
        session.forward(&model.feed(&noise(1, FEATURES), &[0])).unwrap_err().to_string()
    });
    assert!(found == expected && found.contains("sqrt: it made the first NaN"), "{found}\n{expected}");
    Ok(())
}
