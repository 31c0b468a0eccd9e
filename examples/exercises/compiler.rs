//! Compiles single files against the library that Cargo has built already, so that each takes only a moment.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, io};

use serde_json::Value;

/// Has Cargo build these examples, if they are not built yet, and returns its report on each crate that they need.
pub fn build(examples: &[&str]) -> io::Result<Vec<Value>> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit());
    cargo.args(["build", "--quiet", "--offline", "--message-format=json-render-diagnostics"]);
    cargo.args(examples.iter().flat_map(|name| ["--example", name]));
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    let output = cargo.output()?;
    if !output.status.success() {
        return Err(io::Error::other("Cargo could not build the library"));
    }
    String::from_utf8_lossy(&output.stdout).lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

/// A call of the compiler that finds the crates which the exercises use. The caller adds the source and the output.
pub fn rustc(crates: &[Value]) -> Command {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "-Awarnings", "-Cstrip=symbols"]);
    for report in crates {
        let Some(name @ ("slotgrad" | "serde")) = report["target"]["name"].as_str() else { continue };
        let files = report["filenames"].as_array().into_iter().flatten().filter_map(Value::as_str);
        for file in files.filter(|file| file.ends_with(".rlib")) {
            let folder = Path::new(file).with_file_name("");
            rustc.args([format!("--extern={name}={file}"), format!("-Ldependency={}", folder.display())]);
        }
    }
    rustc
}
