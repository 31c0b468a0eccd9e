//! Runs each folder of ONNX's test layout, and counts what passes. `README.md` beside this file has the commands.

mod case;
mod tensors;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use case::Outcome;

fn main() -> ExitCode {
    let given = env::var_os("ONNX_CASES").map(PathBuf::from);
    let folder = given.clone().unwrap_or_else(|| PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/onnx/fixtures"));
    let entries = fs::read_dir(&folder).unwrap_or_else(|error| panic!("cannot read {}: {error}", folder.display()));
    let mut cases = Vec::from_iter(entries.map(|entry| entry.expect("the folder can be listed").path()));
    cases.retain(|case| case.join("model.onnx").exists());
    cases.sort();
    assert!(!cases.is_empty(), "{} holds no folder with a model.onnx", folder.display());

    let (filter, exports) =
        (env::args().skip(1).find(|own| !own.starts_with('-')), env::var_os("ONNX_EXPORTS").map(PathBuf::from));
    let [mut passed, mut failed, mut unsupported, mut with_constants] = [0; 4];
    for case in &cases {
        let name = case.file_name().unwrap_or_default().to_string_lossy();
        if filter.as_ref().is_some_and(|own| !name.contains(own)) {
            continue;
        }
        let export = exports.as_ref().map(|own| own.join(&*name));
        match std::panic::catch_unwind(|| case::run(case, export.as_deref()))
            .unwrap_or(Outcome::Failed("it panicked".into()))
        {
            Outcome::Passed { has_constants } => {
                (passed, with_constants) = (passed + 1, with_constants + usize::from(has_constants))
            }
            Outcome::Unsupported(reason) => {
                println!("unsupported {name}: {reason}");
                unsupported += 1;
            }
            Outcome::Failed(reason) => {
                println!("FAILED {name}: {reason}");
                failed += 1;
            }
        }
    }
    println!(
        "{with_constants} of those that passed had an input that decides a size or a setting, which was given as a constant"
    );
    println!("{passed} passed, {failed} failed, {unsupported} unsupported");
    // The project's own cases must all be supported.
    if failed > 0 || (given.is_none() && unsupported > 0) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
