//! The option that narrows a model's weights.

use clap::ValueEnum;
use slotgrad::Compression;
use slotgrad::session::SessionBuilder;
use slotgrad::session::phase::Inference;

#[derive(Clone, Copy, ValueEnum)]
pub enum Width {
    Bf16,
    F16,
    #[value(name = "8")]
    EightBits,
    #[value(name = "4")]
    FourBits,
}

pub fn apply(builder: SessionBuilder<Inference>, width: Option<Width>) -> SessionBuilder<Inference> {
    match width {
        None => builder,
        Some(Width::Bf16) => builder.compress(Compression::Bf16),
        Some(Width::F16) => builder.compress(Compression::F16),
        Some(Width::EightBits) => builder.compress(Compression::EightBits),
        Some(Width::FourBits) => builder.compress(Compression::FourBits),
    }
}
