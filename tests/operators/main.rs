//! What holds for the built-in operators beyond the reference cases.

mod cases;
mod elements;
mod gradients;
mod hostile;
mod layers;
mod numerics;
mod randomness;
mod support;
