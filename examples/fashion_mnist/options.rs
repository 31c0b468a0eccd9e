//! The command line, and the progress that it shows.

use std::path::PathBuf;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use slotgrad::{Device, Result};

/// Trains a classifier of clothes on Fashion-MNIST.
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
    /// Decides the first weights and the order of the images
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,
    /// How many threads share the work [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Model {
    /// One hidden layer
    Mlp,
    /// Two convolutions with pooling before it
    Cnn,
}

impl Options {
    pub fn device(&self) -> Result<Device> {
        self.threads.map_or_else(Device::cpu, |threads| Device::builder().threads(threads).build())
    }

    pub fn progress(&self, epoch: u64, images: usize) -> Progress {
        let style =
            ProgressStyle::with_template("{prefix} {bar:40} {pos}/{len} images").expect("the template is valid");
        let bar = ProgressBar::new(images as u64).with_style(style).with_prefix(format!(
            "epoch {}/{}",
            epoch + 1,
            self.epochs
        ));
        Progress { bar, started: Instant::now(), images: 0, loss: 0.0 }
    }
}

/// A bar while an epoch runs, if there is a terminal, and a line when it ends.
pub struct Progress {
    bar: ProgressBar,
    started: Instant,
    images: usize,
    /// Summed over the images.
    loss: f64,
}

impl Progress {
    pub fn add(&mut self, images: usize, mean_loss: f32) {
        self.images += images;
        self.loss += images as f64 * f64::from(mean_loss);
        self.bar.inc(images as u64);
    }

    pub fn finish(self) {
        self.bar.finish_and_clear();
        let (loss, seconds) = (self.loss / self.images as f64, self.started.elapsed().as_secs_f64());
        println!("{}: loss {loss:.4} over {} images in {seconds:.2} s", self.bar.prefix(), self.images);
    }
}
