//! What the plans of real models start.

use slotgrad::cost::{Forecast, Launches, Rates};
use slotgrad::prelude::*;
use slotgrad::session::Iterations;
use slotgrad::{ErrorKind, Precision};

use crate::common::*;
use crate::device::gpu;
use crate::models::Model;
use crate::workloads::{Name, Workload};

fn sum(forecast: &Forecast, is_counted: impl Fn(&str) -> bool, figure: fn(&Launches) -> usize) -> usize {
    forecast.methods().iter().filter(|(method, _)| is_counted(method)).map(|(_, launches)| figure(launches)).sum()
}

#[test]
fn real_models_in_bf16_use_the_tensor_cores_and_copy_little() -> Result<()> {
    for name in [Name::Gpt2Full, Name::LlamaFull, Name::Resnet50Full, Name::Mlp] {
        let forecast =
            Forecast::of(&Workload::new(name)?.settings().device(gpu()).precision(Precision::Bf16), Rates::H100)?;
        let (total, copied) = (forecast.total(), sum(&forecast, |method| method.starts_with("copy"), |own| own.bytes));
        assert!(total.tensor_share() >= 0.98, "{forecast}");
        // The perceptron's activations are small beside its weights, which are rounded in each step.
        assert!(copied < total.bytes / 15 || name == Name::Mlp, "{forecast}");
    }
    Ok(())
}

#[test]
fn a_products_figures_are_those_of_its_sizes() -> Result<()> {
    let g = GraphBuilder::new();
    g.input("x", (Batch.of(2048), Feature.of(512))).1.linear("fc", Dense::new(Class.of(1024)).bias(false)).output();
    let settings = Session::inference(g.build()?).seed(0);
    assert_fails(Forecast::of(&settings, Rates::H100), ErrorKind::Device, &["`cpu`", "CostModel::estimate"]);

    let (flops, bytes) = (2 * 2048 * 512 * 1024, 4 * (2048 * 512 + 512 * 1024 + 2048 * 1024));
    let tf32 = Device::builder().threads(1).build_cuda(slotgrad::cuda::Options::new(0).tf32(true))?;
    // By the arithmetic, and with the tensor cores by the memory.
    for (device, tensor_flops, seconds) in [(gpu(), 0, flops as f64 / 66.9e12), (tf32, flops, bytes as f64 / 3.35e12)] {
        let own = Forecast::of(&settings.clone().device(device), Rates::H100)?.total();
        assert_eq!((own.count, own.bytes, own.flops, own.tensor_flops), (1, bytes, flops, tensor_flops));
        assert!((own.time.as_secs_f64() / seconds - 1.0).abs() < 1e-3, "{own:?}");
    }
    Ok(())
}

#[test]
fn a_profile_says_what_ran() -> Result<()> {
    let model = Model::convolutional();
    let plain = Device::builder().threads(1).build_cuda(slotgrad::cuda::Options::new(0).cudnn(false))?;
    for (device, method) in [(gpu(), "cuDNN convolution"), (plain, "cuBLASLt")] {
        let profile = model.settings(&device).build()?.profile(&model.feed(&model.data(0, 4)), Iterations::new(1))?;
        let text = profile.to_string();
        assert!(text.lines().any(|line| line.contains("stem/") && line.contains(method)), "{profile}");
    }
    Ok(())
}
