//! The GPU that tests run on. `TEST_GPU` chooses it: `wgpu`, or `wgpu-portable` for WebGPU's default limits, and else CUDA.
#![allow(dead_code)]

use slotgrad::device::DeviceBuilder;
use slotgrad::{Device, Result};

fn chosen() -> String {
    std::env::var("TEST_GPU").unwrap_or_default()
}

pub fn is_wanted() -> bool {
    !chosen().is_empty()
}

pub fn is_wgpu() -> bool {
    chosen().starts_with("wgpu")
}

/// If it `is_plain`, CUDA does without cuDNN, and wgpu without its optional features.
pub fn build(builder: DeviceBuilder, is_plain: bool) -> Result<Device> {
    #[cfg(feature = "wgpu")]
    if is_wgpu() {
        return builder
            .threads(1)
            .build_wgpu(slotgrad::wgpu::Options::new(0).portable(is_plain || chosen() == "wgpu-portable"));
    }
    assert!(!is_wgpu(), "build the tests with the feature `wgpu`");
    builder.threads(1).build_cuda(slotgrad::cuda::Options::new(0).cudnn(!is_plain))
}

pub fn gpu() -> Device {
    build(Device::builder(), false).unwrap()
}

pub fn plain_gpu() -> Device {
    build(Device::builder(), true).unwrap()
}
