//! The CUDA device, on a GPU or on the host stand-in. The reference cases and the operators' tests run on it too.

#[path = "../../operators/cases.rs"]
#[allow(dead_code)]
mod cases;
#[path = "../../runtime/common.rs"]
#[allow(dead_code)]
mod common;
#[path = "../../gpu/device.rs"]
mod device;
#[path = "../../gpu/faults.rs"]
mod faults;
mod forecast;
mod installation;
mod kernels;
#[path = "../../gpu/models.rs"]
mod models;
mod narrow;
#[path = "../../gpu/noisy.rs"]
mod noisy;
mod outside;
#[path = "../../gpu/services.rs"]
mod services;
#[path = "../../gpu/sorting.rs"]
mod sorting;
mod stand_in;
#[path = "../../gpu/training.rs"]
mod training;
#[path = "../../../examples/bench/workloads.rs"]
#[allow(dead_code)]
mod workloads;

/// The runner of the bundle shows what this prints.
#[test]
fn all_libraries_are_loaded() -> slotgrad::Result<()> {
    let show = |own: slotgrad::cuda::Library| {
        println!("loaded {} {} from {}", own.name, own.version, own.path.unwrap_or_default().display())
    };
    slotgrad::cuda::libraries()?.into_iter().for_each(show);
    println!("loaded on {}", device::gpu().describe()?.processor);
    slotgrad::cuda::cudnn(0).map(show)
}
