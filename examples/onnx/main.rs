//! Runs an ONNX model, teaches it new classes, or imports it and writes it again.

mod finetune;
#[path = "../common/pictures.rs"]
mod pictures;
mod predict;
#[path = "../common/run.rs"]
mod run;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::str::FromStr;

use clap::Parser;
use slotgrad::onnx::Model;
use slotgrad::{ErrorKind, Result};

/// Runs an ONNX model, teaches it new classes, or imports it and writes it again.
#[derive(Parser)]
enum Command {
    /// Runs a model once, and shows its outputs
    Run(predict::Options),
    /// Gives a model of pictures a new last layer, trains it on a folder of pictures, and writes the result as ONNX
    Finetune(finetune::Options),
    /// Lists the values that a model computes, and their operators
    Values { model: PathBuf },
    /// Imports a model and exports it, with standard operators of opset 18
    Convert {
        #[arg(value_name = "IN")]
        model: PathBuf,
        #[arg(value_name = "OUT")]
        target: PathBuf,
        /// Fixes the size of a dimension. All others stay variable
        #[arg(long, value_name = "DIMENSION=N", value_parser = named::<usize>)]
        size: Vec<(String, usize)>,
        /// The size at which a variable dimension is checked, and which the file notes as its limit
        #[arg(long, value_name = "DIMENSION=N", value_parser = named::<usize>)]
        limit: Vec<(String, usize)>,
    },
}

/// Reads `NAME=VALUE`.
fn named<T: FromStr<Err: ToString>>(text: &str) -> std::result::Result<(String, T), String> {
    let (name, value) = text.split_once('=').ok_or("it needs a name, `=` and a value")?;
    Ok((name.to_owned(), value.parse().map_err(|cause: T::Err| cause.to_string())?))
}

fn main() -> Result<ExitCode> {
    match Command::parse() {
        Command::Run(options) => predict::main(&options)?,
        Command::Finetune(options) => return finetune::main(&options),
        Command::Values { model } => Model::open(model)?.values().for_each(|(name, own)| println!("{name} ({own})")),
        Command::Convert { model, target, size, limit } => {
            let model = size.iter().fold(Model::open(model)?, |model, (name, size)| model.size(name, *size));
            convert(limit.iter().fold(model, |model, (name, limit)| model.limit(name, *limit)), &target)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn convert(mut model: Model, target: &Path) -> Result<()> {
    // The export works at any size, but the import needs some at which the model is valid: pictures can be too small for its
    // windows, and texts too long for its positions.
    let mut imported = model.import();
    for limit in [16, 8, 256, 64] {
        if imported.as_ref().is_err_and(|error| error.kind() == ErrorKind::Size) {
            model = model.default_limit(limit);
            imported = model.import();
        }
    }
    let imported = imported?;
    imported.export().save(target)?;
    println!("wrote {}, with {} parameters", target.display(), imported.graph.parameter_count());
    Ok(())
}
