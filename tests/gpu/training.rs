//! Training on the GPU gives what it gives on the CPU, replayed or not.

use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;
use slotgrad::session::phase::Training;
use slotgrad::{ErrorKind, Precision, bf16};

use crate::common::*;
use crate::device::{gpu, is_wgpu, plain_gpu};
use crate::models::{LARGEST_BATCH, Model};

/// The losses, the gradients' norms, the predictions and the weights of a run. No report is read before its end.
fn run(model: &Model, settings: SessionBuilder<Training>, steps: u64) -> Result<[Vec<f32>; 4]> {
    let (mut session, mut reports, mut predictions) =
        (settings.schedule(Schedule::cosine(steps, 0.1)).build()?, Vec::new(), Vec::new());
    for step in 0..steps {
        // Two plans take turns, and each is captured and replayed.
        let data = model.data(step, if step % 4 == 3 { 5 } else { LARGEST_BATCH });
        reports.push(session.forward(&model.feed(&data))?.backward()?.clip_norm(0.8).update()?);
        if step % 5 == 4 {
            predictions.extend(&*session.predict(&model.feed(&data), model.logits)?);
        }
    }
    let losses = reports.iter().map(|report| report.loss()).collect::<Result<_>>()?;
    let norms = reports.iter().map(|report| report.gradient_norm()).collect::<Result<_>>()?;
    Ok([losses, norms, predictions, snapshot(session.weights())])
}

#[track_caller]
fn assert_alike(found: &[Vec<f32>], expected: &[Vec<f32>], tolerance: f32) {
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_close(found, expected, tolerance, &format!("result {at}"));
    }
}

#[test]
fn twenty_steps_with_dropout_and_a_schedule_follow_the_cpu_and_learn() -> Result<()> {
    for model in Model::both() {
        let expected = run(&model, model.settings(&Device::interpreter()), 20)?;
        for device in [gpu(), plain_gpu()] {
            let found = run(&model, model.settings(&device), 20)?;
            assert_alike(&found, &expected, 2e-4);
            assert!(found[0][18] < 0.8 * found[0][0], "the losses are {:?}", found[0]);
        }
    }
    Ok(())
}

#[test]
fn a_run_repeats_bit_for_bit() -> Result<()> {
    for model in Model::both() {
        assert_eq!(run(&model, model.settings(&gpu()), 5)?, run(&model, model.settings(&gpu()), 5)?);
    }
    Ok(())
}

#[test]
fn rounded_products_stay_near_the_exact_ones_and_differ_from_them() -> Result<()> {
    let mut ways = vec![(gpu(), Precision::Bf16, 3e-2), (gpu(), Precision::F16, 3e-3)];
    if !is_wgpu() {
        ways.push((
            Device::builder().threads(1).build_cuda(slotgrad::cuda::Options::new(0).tf32(true))?,
            Precision::F32,
            3e-3,
        ));
    }
    for model in Model::both() {
        let exact = run(&model, model.settings(&gpu()), 3)?;
        for (device, precision, tolerance) in ways.clone() {
            let found = run(&model, model.settings(&device).precision(precision), 3)?;
            assert_alike(&found[..1], &exact[..1], tolerance);
            assert_ne!(found[3], exact[3], "{device:?} in {precision:?} has not rounded");
        }
    }
    Ok(())
}

#[test]
fn an_overflow_in_f16_skips_the_step() -> Result<()> {
    let model = Classifier::with_loss(|logits, labels| logits.cross_entropy(Class, labels) * 1e3);
    let mut session = model.training(Sgd::new(1e-4)).device(gpu()).precision(Precision::F16).build()?;
    let (features, before) = (noise(1, 2 * FEATURES), snapshot(session.weights()));
    let mut skipped = 0;
    while session.forward(&model.feed(&features, &[0, 1]))?.backward()?.update()?.is_skipped()? {
        skipped += 1;
        assert_eq!(snapshot(session.weights()), before);
    }
    assert!((5..15).contains(&skipped) && snapshot(session.weights()) != before, "{skipped} steps were skipped");
    Ok(())
}

#[test]
fn micro_batches_recomputation_and_updates_in_backward_follow_the_cpu() -> Result<()> {
    let model = Model::convolutional();
    let results = |device: &Device| -> Result<Vec<Vec<f32>>> {
        let least = model.settings(device).memory_report()?;
        let mut session = model.settings(device).memory_budget(least.transient - least.arena / 16).build()?;
        let mut eager = model.settings(device).update_in_backward().build()?;
        let mut losses = Vec::new();
        for step in 0..4 {
            let [first, second] = [LARGEST_BATCH, 9].map(|samples| model.data(step + samples as u64, samples));
            let both =
                session.forward(&model.feed(&first))?.backward()?.accumulate(&model.feed(&second))?.backward()?;
            losses.extend([both.update()?.loss()?, eager.forward(&model.feed(&first))?.backward_and_update()?.loss()?]);
        }
        Ok(vec![losses, snapshot(session.weights()), snapshot(eager.weights())])
    };
    assert_alike(&results(&gpu())?, &results(&Device::interpreter())?, 2e-4);
    Ok(())
}

#[test]
fn a_batch_whose_labels_are_all_ignored_has_no_loss_and_changes_nothing() -> Result<()> {
    let model = Model::convolutional();
    let (mut session, mut data) = (model.settings(&gpu()).build()?, model.data(0, 4));
    model.step(&mut session, &data)?;
    let before = snapshot(session.weights());
    data.1.fill(-1);
    let report = model.step(&mut session, &data)?;
    assert_eq!((report.loss()?, report.gradient_norm()?, report.is_skipped()?), (0.0, 0.0, true));
    assert_eq!(snapshot(session.weights()), before);
    // The step that is queued behind an empty one counts.
    let reports = [model.step(&mut session, &data)?, model.step(&mut session, &model.data(1, 4))?];
    assert_eq!((reports[0].is_skipped()?, reports[1].is_skipped()?), (true, false));
    assert_ne!(snapshot(session.weights()), before);
    Ok(())
}

#[test]
fn a_loss_of_bf16_is_checked_and_reported() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", ());
    let loss = (g.weight("w", (), Init::constant(3.0)) * x).cast::<bf16>().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.0)).device(gpu()).build()?;
    let mut step = |x: f32| session.forward(&Feed::new().with(input, &[x]))?.backward()?.update()?.loss();
    assert_eq!(step(0.5)?, 1.5);
    assert_fails(step(f32::INFINITY), ErrorKind::NonFinite, &["the loss is inf"]);
    Ok(())
}
