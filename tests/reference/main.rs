//! Compares values, gradients and training runs with those that PyTorch computed. See `README.md` beside this file.

mod case;
mod layers;
mod methods;
mod model;
mod run;
#[path = "../gpu/device.rs"]
mod test_gpu;
mod traced;
mod translate;

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use case::Case;
use libtest_mimic::{Arguments, Failed, Trial};
use run::Backend;
use slotgrad::Registry;

fn main() {
    let committed = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/reference/cases");
    let folder = env::var_os("REFERENCE_CASES").map_or_else(committed, PathBuf::from);
    let entries = fs::read_dir(&folder).unwrap_or_else(|error| panic!("cannot read {}: {error}", folder.display()));
    let mut files = Vec::from_iter(entries.map(|entry| entry.expect("the folder can be listed").path()));
    files.retain(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
    files.sort();

    let on_gpu = if test_gpu::is_wanted() { &Backend::on_gpu()[..] } else { &[] };
    let mut trials = Vec::new();
    let cases = Vec::from_iter(files.iter().flat_map(|file| case::read(file)).map(Arc::new));
    for case in &cases {
        for &backend in Backend::ON_HOST.iter().chain(on_gpu) {
            let case = Arc::clone(case);
            trials.push(Trial::test(format!("{}::{}", case.name, backend.name), move || run::check(&case, backend)));
        }
    }
    assert!(!trials.is_empty(), "{} holds no cases", folder.display());
    trials.push(Trial::test("every_differentiable_operator_has_a_second_order_case", move || cover(&cases)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn cover(cases: &[Arc<Case>]) -> Result<(), Failed> {
    let registry = Registry::builtin();
    let mut missing = Vec::from_iter(registry.signatures().filter(|own| own.is_differentiable()).map(|own| own.name()));
    for case in cases.iter().filter(|case| case.name.starts_with("second_order.")) {
        let saved: serde_json::Value = serde_json::from_str(&model::build(case)?.0.to_json()?)?;
        let nodes = saved["nodes"].as_array().expect("a saved graph lists its nodes");
        missing.retain(|&name| nodes.iter().all(|node| node["operator"] != name));
    }
    if missing.is_empty() { Ok(()) } else { Err(format!("add cases to generate.py for {missing:?}").into()) }
}
