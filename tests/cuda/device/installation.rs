//! Installations, drivers and libraries that are not as they should be. Only the stand-in can play them.
#![cfg(target_os = "linux")]

use std::{env, fs};

use slotgrad::prelude::*;

use crate::device::gpu;
use crate::models::Model;
use crate::stand_in::{alone, free_bytes, is_alone};

/// A folder with only some of the stand-in's libraries.
fn only(libraries: &[&str]) -> String {
    let own =
        env::temp_dir().join(format!("slotgrad-libraries-{}", std::process::id())).join(libraries.len().to_string());
    fs::create_dir_all(&own).unwrap();
    for name in libraries {
        std::os::unix::fs::symlink(format!("{}/{name}", env::var("STAND_IN_LIBRARIES").unwrap()), own.join(name))
            .unwrap();
    }
    own.to_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs the stand-in"]
fn what_is_wrong_is_named_and_what_is_optional_stops_nothing() {
    const NAME: &str = "installation::what_is_wrong_is_named_and_what_is_optional_stops_nothing";
    if is_alone() {
        let (model, ordinal) = (Model::convolutional(), env::var("ORDINAL").map_or(0, |text| text.parse().unwrap()));
        let train = |device| {
            let (mut session, data) = (model.settings(&device).build()?, model.data(0, 4));
            model.step(&mut session, &data)?.loss()?;
            session.profile(&model.feed(&data), slotgrad::session::Iterations::new(1))
        };
        match Device::cuda(ordinal).and_then(train) {
            Ok(profile) => {
                println!("trained\n{profile}{:?}", slotgrad::cuda::cudnn(ordinal).map_err(|error| error.to_string()))
            }
            Err(error) => println!("{error}\n{}", Device::best().unwrap().1),
        }
        return;
    }
    let (path, all) = ("LD_LIBRARY_PATH", ["libcuda.so", "libnvrtc.so.13", "libcublasLt.so.13"]);
    let folders = [0, 1, 2, 3].map(|count| only(&all[..count]));
    // CUDA 12's names for the same stand-ins, beside CUDA 13's.
    for (name, new) in [("libnvrtc.so.12", all[1]), ("libcublasLt.so.12", all[2])] {
        std::os::unix::fs::symlink(new, format!("{}/{name}", folders[3])).unwrap();
    }
    let (driver, own_gpu) = ("STAND_IN_DRIVER_VERSION", ("CUDA_VISIBLE_DEVICES", "0"));
    let cases: [(&[(&str, &str)], &[&str]); 12] = [
        (&[(path, &folders[0])], &["driver (libcuda) was not found", "nvidia.com", "chose cpu"]),
        (&[(path, &folders[1])], &["libnvrtc.so.13 cannot be loaded", "pip install nvidia-cuda-nvrtc"]),
        (&[(path, &folders[2])], &["libcublasLt.so.13 cannot be loaded", "pip install"]),
        (&[(path, &folders[3])], &["trained", "libcudnn.so.9 cannot be loaded", "pip install nvidia-cudnn-cu13"]),
        (&[("STAND_IN_CUDNN_OF_CUDA_11", "1")], &["trained", "cuDNN is for CUDA 11"]),
        (&[(driver, "11080")], &["is for CUDA 11.8, but 12.0 is needed"]),
        (&[(driver, "12090")], &["libnvrtc.so.12 cannot be loaded", "nvidia-cuda-nvrtc-cu12"]),
        (&[(driver, "12000"), (path, &folders[3])], &["trained", "nvidia-cudnn-cu12"]),
        (&[("STAND_IN_INIT_ERROR", "100")], &["cuInit failed with CUDA_ERROR_NO_DEVICE (", "chose cpu"]),
        (&[("STAND_IN_MEMORY", "1000")], &["bytes are needed", "`cuda:0`"]),
        (&[("ORDINAL", "3"), ("SLURM_LOCALID", "3"), own_gpu], &["trained"]),
        (&[("ORDINAL", "3"), ("SLURM_LOCALID", "1"), own_gpu], &["CUDA cannot be used", "3"]),
    ];
    for (variables, parts) in cases {
        let output = alone(NAME, variables);
        assert!(parts.iter().all(|part| output.contains(part)), "{variables:?}: {parts:?} are not all in: {output}");
    }
    fs::remove_dir_all(std::path::Path::new(&folders[0]).parent().unwrap()).unwrap();
}

#[test]
#[ignore = "needs the stand-in"]
fn what_a_library_refuses_goes_another_way() {
    let tests = [
        "narrow::decoders_follow_the_cpu",
        "narrow::layers_with_relus_follow_the_cpu",
        "narrow::a_relu_after_a_product_keeps_a_nan",
    ];
    for (refusal, gone, instead) in [
        ("STAND_IN_REFUSE_GRAPHS", "cuDNN", "attention_keys"),
        ("STAND_IN_REFUSE_PRODUCTS", "cuBLASLt", "plain_product"),
        ("STAND_IN_REFUSE_EPILOGUES", "cuBLASLt with an activation", "epilogue"),
        ("STAND_IN_RELU_LOSES_NAN", "cuBLASLt with an activation", "epilogue"),
    ] {
        let output = tests.map(|test| alone(test, &[(refusal, "1"), ("REFUSED", "1")])).concat();
        assert!(
            !output.contains(&format!("\"{gone}")) && output.contains(&format!("\"{instead}\"")),
            "{refusal}: {output}"
        );
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn the_limit_is_what_is_free_and_freed_memory_is_kept_while_a_device_lives() -> Result<()> {
    const NAME: &str = "installation::the_limit_is_what_is_free_and_freed_memory_is_kept_while_a_device_lives";
    if !is_alone() {
        alone(NAME, &[("STAND_IN_MEMORY", "1073741824"), ("STAND_IN_MEMORY_OF_OTHERS", "9000000000")]);
        return Ok(());
    }
    let (device, model) = (gpu(), Model::convolutional());
    assert_eq!(device.memory().maximum, 960 << 20);
    let mut session = model.settings(&device).build()?;
    model.step(&mut session, &model.data(0, 4))?.loss()?;
    let least = free_bytes();
    drop(session);
    assert_eq!(free_bytes(), least);
    drop(device);
    assert!(free_bytes() > least);
    Ok(())
}
