//! Finds the course's two programs. `cargo test` has built them already, so Cargo is only asked where they lie.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use serde_json::Value;

use crate::compiler;

/// Cargo's reports on both programs, and on the crates that they need.
pub static CRATES: LazyLock<Vec<Value>> = LazyLock::new(|| compiler::build(&["course", "exercises"]).unwrap());

pub fn example(name: &str) -> Command {
    let own = CRATES.iter().filter(|report| report["target"]["name"] == name);
    Command::new(own.filter_map(|report| report["executable"].as_str()).next_back().unwrap())
}

/// An empty folder for one test.
pub fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder).unwrap();
    }
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// How a program ended, and what it wrote.
#[derive(Debug)]
pub struct Run {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Run {
    let Output { status, stdout, stderr } = command.env("RUST_BACKTRACE", "0").output().unwrap();
    // Windows writes the paths in messages with backslashes.
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap().replace('\\', "/"));
    Run { succeeded: status.success(), stdout, stderr }
}
