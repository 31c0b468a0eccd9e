//! What a machine cannot do is an error that says so.

use slotgrad::ErrorKind;
use slotgrad::prelude::*;
use slotgrad::wgpu::{Options, adapters};

use crate::common::*;
use crate::models::Model;

/// The test runs itself again, in a process for which Vulkan has no driver.
#[test]
#[cfg(target_os = "linux")]
fn a_missing_adapter_is_named() -> Result<()> {
    if adapters().is_empty() {
        assert_fails(Device::wgpu(0), ErrorKind::Device, &["no adapter was found", "install"]);
        return Ok(());
    }
    assert_fails(Device::wgpu(9), ErrorKind::Device, &["no adapter 9", &adapters()[0].name]);
    assert_fails(
        Device::builder().build_wgpu(Options::new(0).binding_bytes(5)),
        ErrorKind::Setting,
        &["65536 or more"],
    );
    let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
    let done = alone
        .arg("a_missing_adapter")
        .envs(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"].map(|name| (name, "/dev/null")))
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&done.stdout).contains("1 passed"), "{done:?}");
    Ok(())
}

#[test]
fn software_is_found_but_never_preferred() -> Result<()> {
    assert!(Device::discover()?.iter().any(|device| device.name() == "wgpu:0"));
    let (best, choice) = Device::best()?;
    assert_eq!(best.name() == "cpu", adapters()[0].is_software, "{choice}");
    Ok(())
}

#[test]
fn a_lost_device_is_an_error_and_a_new_one_works() -> Result<()> {
    let (model, options) = (Model::attentive(), Options::new(0).binding_bytes(1 << 25));
    let (start, data) =
        (|| model.settings(&Device::builder().threads(1).build_wgpu(options.clone())?).build(), model.data(0, 4));
    let mut session = start()?;
    let (loss, unread) = (model.step(&mut session, &data)?.loss()?, model.step(&mut session, &data)?);
    options.lose_device()?;
    for outcome in [
        model.step(&mut session, &data).and_then(|report| report.loss()),
        session.weights().get("head.bias").map(|own| own[0]),
    ] {
        assert_fails(outcome, ErrorKind::Device, &["has been lost", "new device"]);
    }
    _ = unread.loss();
    assert_eq!(model.step(&mut start()?, &data)?.loss()?, loss);
    Ok(())
}

#[test]
fn tensors_beyond_all_bindings_are_refused() -> Result<()> {
    let g = GraphBuilder::new();
    let y = g.weight("w", (Batch.of(1 << 18),), Init::constant(1.0)).tanh().output();
    let device = Device::builder().threads(1).build_wgpu(Options::new(0).binding_bytes(1 << 16))?;
    let outcome = Session::inference(g.build()?)
        .seed(0)
        .device(device)
        .build()
        .and_then(|mut own| own.predict(&Feed::new(), y).map(drop));
    assert_fails(outcome, ErrorKind::Device, &["failures.rs", "buffers of up to 65536 bytes", "smaller"]);
    Ok(())
}

/// lavapipe would give a wrong mean here without a word.
#[test]
fn a_long_loop_is_right_or_an_error() -> Result<()> {
    let g = GraphBuilder::new();
    axes!(Head, Depth);
    let heads = |length| (Batch.of(1), Head.of(1), Seq.of(length), Depth.of(1));
    let values = g.constant(heads(70_000), &Vec::from_iter((0..70_000).map(|key| f32::from(key >= 35_000))));
    let y = g.weight("query", heads(1), Init::zeros()).attention(values, values, Attend::over(Seq)).output();
    match Session::inference(g.build()?).seed(0).device(crate::device::gpu()).build()?.predict(&Feed::new(), y) {
        Ok(found) => assert_eq!(*found, [0.5]),
        refused => assert_fails(refused, ErrorKind::Device, &["failures.rs", "software adapter"]),
    }
    Ok(())
}
