//! What holds for the built-in operators beyond the reference cases.

mod cases;
mod definitions;
mod domains;
mod elements;
mod exports;
mod gradients;
mod hostile;
mod layers;
mod long_sums;
mod masking;
mod numerics;
mod randomness;
#[path = "../onnx/round_trip.rs"]
mod round_trip;
mod special;
mod support;
#[path = "../gpu/device.rs"]
mod test_gpu;
