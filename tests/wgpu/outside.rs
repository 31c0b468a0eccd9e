//! Kernels for other crates' operators.

use slotgrad::prelude::*;
use slotgrad::task::{Backward, BackwardKernel, Forward, Kernel, Setup};
use slotgrad::wgpu::{Options, Wgpu};
use slotgrad::{ErrorKind, Registry};

use crate::common::*;
use crate::noisy::{Noise, losses};

struct NoiseWgpu(String);

impl Kernel for NoiseWgpu {
    type Op = Noise;
    type Device = Wgpu;

    fn init(op: &Noise, _: Setup<Self>, _: &Wgpu) -> Result<Self> {
        Ok(Self(op.source.clone()))
    }

    /// It runs too many threads, whose writes must be dropped.
    fn forward(&mut self, mut t: Forward<Self>, wgpu: &Wgpu) -> Result<()> {
        let own = wgpu.dispatch(&self.0, "noise").float("least", 0.5).random(t.random).step_count(t.step);
        own.read("x", t.x.read()).write("y", t.y.overwrite()).run(t.x.read().count() + 500)
    }
}

impl BackwardKernel for NoiseWgpu {
    fn backward(&mut self, mut t: Backward<Self>, wgpu: &Wgpu) -> Result<()> {
        let own = wgpu.dispatch(&self.0, "in_groups").float("least", 0.5).random(t.random).step_count(t.step);
        own.read("x", t.y.grad()).write("y", t.x.grad_target()).run_groups(t.y.grad().count().div_ceil(16), 16)
    }
}

const SOURCE: &str = "
fn in_groups(number: u32) { noise(16u * number + lane); }
fn noise(i: u32) { set_y(i, x(i) * (given.least + random_uniform(i) * f32(step_count(0u).x))); }";

fn device() -> Result<Device> {
    let mut registry = Registry::builtin();
    registry.register_kernel::<NoiseWgpu>()?;
    Device::builder().threads(1).build_wgpu(Options::new(0).registry(registry))
}

#[test]
fn no_built_in_operator_lacks_a_kernel() {
    assert_eq!(Vec::from_iter(Registry::builtin().without_kernel::<Wgpu>()), [""; 0]);
}

#[test]
fn a_replayed_kernel_gets_each_steps_count_and_random_numbers() -> Result<()> {
    assert_close(&losses(SOURCE, device()?)?, &losses("", Device::interpreter())?, 1e-6, "the losses");
    Ok(())
}

#[test]
fn a_missing_or_wrong_kernel_is_an_error_that_names_it() -> Result<()> {
    assert_fails(
        losses(SOURCE, crate::device::gpu()),
        ErrorKind::Device,
        &["noisy.rs", "test.noise", "wgpu::Options::registry"],
    );
    let wrong = losses(&SOURCE.replace("x(i) *", "unknown(i) *"), device()?);
    assert_fails(wrong, ErrorKind::Device, &["noisy.rs", "`noise` does not compile", ":3:", "unknown"]);
    Ok(())
}
