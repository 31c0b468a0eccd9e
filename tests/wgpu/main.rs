//! The wgpu device, on any adapter. Run it with `TEST_GPU=wgpu`. The reference cases and the operators' tests run on it too.

#[path = "../operators/cases.rs"]
#[allow(dead_code)]
mod cases;
#[path = "../runtime/common.rs"]
#[allow(dead_code)]
mod common;
#[path = "../gpu/device.rs"]
mod device;
mod failures;
#[path = "../gpu/faults.rs"]
mod faults;
mod large;
#[path = "../gpu/models.rs"]
mod models;
#[path = "../gpu/noisy.rs"]
mod noisy;
mod numbers;
mod outside;
#[path = "../gpu/services.rs"]
mod services;
mod shaders;
#[path = "../gpu/sorting.rs"]
mod sorting;
mod steps;
#[path = "../gpu/training.rs"]
mod training;

/// The runner of the bundle shows what this prints.
#[test]
fn the_adapter_is_named() {
    assert!(device::is_wgpu(), "set TEST_GPU=wgpu");
    println!("loaded {:?}", device::gpu());
}
