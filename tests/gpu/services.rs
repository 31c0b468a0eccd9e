//! What is built on devices works on a GPU: files, the manager, walks, profiles and the cost model.

use slotgrad::ErrorKind;
use slotgrad::checkpoint::Checkpoints;
use slotgrad::cost::CostModel;
use slotgrad::manager::{DeviceManager, Request};
use slotgrad::prelude::*;
use slotgrad::session::Iterations;

use crate::common::*;
use crate::device::{build, gpu, is_wgpu};
use crate::models::Model;

#[test]
fn a_checkpoint_moves_from_the_gpu_to_the_cpu_and_back() -> Result<()> {
    let (model, folder) =
        (Model::convolutional(), std::env::temp_dir().join(format!("slotgrad-gpu-{}", std::process::id())));
    let mut whole = model.settings(&Device::interpreter()).build()?;
    (0..9).try_for_each(|step| model.step(&mut whole, &model.data(step, 8)).map(drop))?;
    let mut last = Vec::new();
    for device in [gpu(), Device::interpreter(), gpu()] {
        let (mut session, mut checkpoints) = (model.settings(&device).build()?, Checkpoints::new(&folder));
        let first: u64 = checkpoints.resume(&mut session)?.unwrap_or(0);
        (first..first + 3).try_for_each(|step| model.step(&mut session, &model.data(step, 8)).map(drop))?;
        checkpoints.save(&session, &(first + 3))?;
        last = snapshot(session.weights());
    }
    std::fs::remove_dir_all(folder).unwrap();
    assert_close(&last, &snapshot(whole.weights()), 1e-4, "the weights");
    Ok(())
}

#[test]
fn weights_are_shared_on_one_gpu_and_copied_to_other_devices() -> Result<()> {
    let (model, cpu) = (Model::attentive(), Device::cpu()?);
    let (mut session, data) = (model.settings(&gpu()).build()?, model.data(0, 4));
    let serve = |device: &Device, weights: &Weights| {
        Session::inference(model.graph.clone()).seed(0).device(device.clone()).weights(weights).build()
    };
    assert_fails(serve(&cpu, session.weights()), ErrorKind::Device, &["cannot reach", "snapshot"]);
    let (mut near, mut far) = (serve(&gpu(), session.weights())?, serve(&cpu, &session.weights().snapshot(&cpu)?)?);
    let mut values = [0.0; 12];
    for _ in 0..3 {
        model.step(&mut session, &data)?;
        far.weights().copy_from(session.weights())?;
        near.predict_into(&model.feed(&data), model.logits, &mut values)?;
        assert_close(&values, &far.predict(&model.feed(&data), model.logits)?, 1e-5, "the logits");
    }
    Ok(())
}

#[test]
fn a_manager_serves_from_a_gpu_while_another_thread_trains_on_it() -> Result<()> {
    let model = Classifier::new();
    let device = build(Device::builder().memory_limit(1 << 20), false)?;
    let (manager, features) = (DeviceManager::new(device.clone()), noise(1, 2 * FEATURES));
    let mut reference = Session::inference(model.graph.clone()).seed(0).build()?;
    let expected = reference.predict(&Feed::new().with(model.features, &features), model.logits)?;
    manager.add("served", Session::inference(model.graph.clone()).seed(0))?;
    manager.upload("served", model.features, &features)?;
    std::thread::scope(|scope| -> Result<()> {
        let training = scope.spawn(|| {
            let mut session = model.training(Adam::new(0.05)).device(device.clone()).build()?;
            (0..40).try_fold(0.0, |_, _| session.forward(&model.feed(&features, &[0, 1]))?.backward()?.update()?.loss())
        });
        for _ in 0..40 {
            assert_close(
                &manager.run("served", Request::new())?.wait()?.get(model.logits)?,
                &expected,
                1e-5,
                "the logits",
            );
        }
        assert!(training.join().unwrap()? < 0.1);
        Ok(())
    })?;
    assert!(device.memory().used > 0);
    manager.evict("served")?;
    assert_eq!(device.memory().used, 0);
    Ok(())
}

#[test]
fn the_account_holds_what_the_report_says_and_keeps_its_limit() -> Result<()> {
    let (model, device) = (Model::convolutional(), gpu());
    let session = model.settings(&device).build()?;
    let needed = session.memory_report().by_device[0];
    assert_eq!(device.memory().used, needed);
    let small = build(Device::builder().memory_limit(needed - 1), false)?;
    assert_fails(model.settings(&small).build(), ErrorKind::Memory, &[&format!("`{}`", device.name())]);
    Ok(())
}

#[test]
fn a_walk_reads_the_cpus_values_and_gradients() -> Result<()> {
    let (model, mut results, mut on_gpu) = (Model::attentive(), Vec::new(), None);
    for device in [gpu(), Device::cpu()?] {
        let (mut session, data, mut values) = (model.settings(&device).build()?, model.data(0, 3), Vec::new());
        let (mut walk, mut layers) = (session.walk(&model.feed(&data))?, Vec::new());
        while let Some(layer) = walk.next_layer()? {
            walk.value(&layer.name)?;
            layers.push(layer.name);
        }
        // Whether a view has anything to run depends on the layouts that a device chooses, so both read the GPU's layers.
        for name in on_gpu.get_or_insert(layers) {
            values.extend(walk.value(name)?.into_vec());
        }
        let mut walk = walk.backward()?;
        while walk.next_layer()?.is_some() {}
        values.extend(walk.gradient("up")?.into_vec());
        let mut update = walk.update()?;
        while update.next_layer()?.is_some() {}
        update.finish()?;
        results.push([values, snapshot(session.weights())].concat());
    }
    assert_close(&results[0], &results[1], 1e-4, "the walk");
    Ok(())
}

#[test]
fn layers_are_timed_and_estimated_and_the_device_is_described() -> Result<()> {
    let (model, device) = (Classifier::new(), gpu());
    let (settings, features) = (model.training(Adam::new(0.1)).device(device.clone()), noise(1, 2 * FEATURES));
    let mut session = settings.clone().build()?;
    let before = snapshot(session.weights());
    let (measured, mut costs) =
        (session.profile(&model.feed(&features, &[0, 1]), Iterations::new(3))?, CostModel::new());
    assert_eq!(snapshot(session.weights()), before);
    for profile in [measured, costs.estimate(&settings)?] {
        let first = &profile.layers()[0];
        assert!(
            [first.forward, first.backward, first.update].iter().all(|cost| !cost.unwrap().time.is_zero()),
            "{profile}"
        );
    }
    let description = device.describe()?;
    assert!(
        (description.instruction_set.starts_with("sm_") || is_wgpu())
            && description.peak_flops > 0.0
            && description.bandwidth > 0.0
    );
    assert!(costs.link(&Device::cpu()?, &device)?.bandwidth > 0.0);
    assert!(Device::discover()?.iter().any(|own| own.name() == device.name()));
    assert!(is_wgpu() || Device::best()?.1.contains("the first GPU"));
    Ok(())
}

#[test]
fn a_partition_refuses_a_gpu() -> Result<()> {
    let settings = Classifier::new().training(Sgd::new(0.1));
    let partitioned = CostModel::new().partition(settings, &[Device::cpu()?, gpu()]);
    assert_fails(partitioned, ErrorKind::Device, &["only CPU devices"]);
    Ok(())
}
