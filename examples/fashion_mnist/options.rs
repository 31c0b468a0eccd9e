//! The command line.

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use slotgrad::Precision;
use slotgrad::distributed::Parallel;
use slotgrad::train::Trainer;

use crate::run::Run;

/// Trains a classifier of clothes on Fashion-MNIST. Under `mpirun`, the ranks share the work.
#[derive(Parser)]
pub struct Options {
    /// The folder of the four IDX files, gzipped or not [default: the bundled sample]
    #[arg(long, value_name = "DIR", hide_default_value = true)]
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/fashion_mnist/sample"))]
    pub data: PathBuf,
    /// The network
    #[arg(long, value_enum, default_value = "mlp")]
    pub model: Model,
    /// How often to go through the training images
    #[arg(long, value_name = "N", default_value = "10")]
    pub epochs: u64,
    /// What the operands of matrix products and convolutions are rounded to
    #[arg(long, value_enum, default_value = "f32")]
    precision: Rounding,
    /// How the ranks share the work
    #[arg(long, value_enum, default_value = "data")]
    parallel: Sharing,
    #[command(flatten)]
    pub run: Run,
    /// Also saves a checkpoint after each so many steps
    #[arg(long, value_name = "N", requires = "checkpoint")]
    checkpoint_every: Option<u64>,
    /// Saves the trained model, with its graph, as a safetensors file
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Model {
    /// One hidden layer
    Mlp,
    /// Two convolutions with pooling before it
    Cnn,
}

#[derive(Clone, Copy, ValueEnum)]
enum Rounding {
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sharing {
    /// Each takes a share of the batch
    Data,
    /// Each also holds only a share of the weights
    Sharded,
    /// Each runs some of the layers
    Pipeline,
    /// In the way that a search finds fastest
    Auto,
}

impl Options {
    pub fn parallel(&self, ranks: usize) -> Parallel {
        match self.parallel {
            Sharing::Data => Parallel::data(),
            Sharing::Sharded => Parallel::data().shard_weights(),
            Sharing::Pipeline => Parallel::pipeline(ranks),
            Sharing::Auto => Parallel::auto(),
        }
    }

    pub fn precision(&self) -> Precision {
        match self.precision {
            Rounding::F32 => Precision::F32,
            Rounding::Bf16 => Precision::Bf16,
            Rounding::F16 => Precision::F16,
        }
    }

    pub fn trainer(&self) -> Trainer<'static> {
        let trainer = self.run.configure(Trainer::for_epochs(self.epochs));
        self.checkpoint_every.into_iter().fold(trainer, Trainer::checkpoint_every)
    }
}
