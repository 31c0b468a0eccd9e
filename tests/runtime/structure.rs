//! The shape of the source: imports point one way, and no file grows without bound.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Each module may use only those before it.
const LAYERS: &str = "error lint task array axis graph builder transform plan ranks device gpu cuda wgpu ops optim batching weights lora data metrics \
                      engine review distributed inspect session manager traced check checkpoint cost draw diagnose train onnx hub models discovery";

pub fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|each: char| !each.is_alphanumeric() && each != '_').filter(|word| !word.is_empty())
}

/// The first word of each path after `crate::`, outside comments. `$crate` is where a macro is used, not where it is.
pub fn imports(source: &str) -> Vec<String> {
    let code = String::from_iter(
        source.lines().filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]),
    );
    let code = code.replace("$crate", "");
    let heads = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => Vec::from_iter(list.split(';').next().unwrap().split(',')),
        None => vec![rest],
    });
    heads.filter_map(|path| Some(words(path).next()?.to_owned())).collect()
}

#[test]
fn imports_point_one_way() {
    let layers = BTreeMap::from_iter(LAYERS.split_whitespace().zip(0..));
    let (library, mut homes) = (fs::read_to_string(root().join("src/lib.rs")).unwrap(), layers.clone());
    for export in library.split("\npub use ").skip(1) {
        let mut names = words(export.split(';').next().unwrap());
        if let Some(&layer) = layers.get(names.next().unwrap()) {
            homes.extend(names.filter(|name| !layers.contains_key(name)).map(|name| (name, layer)));
        }
    }
    let (mut upward, mut checked) = (Vec::new(), 0);
    for file in files(&root().join("src")).iter().filter(|file| file.extension().is_some_and(|kind| kind == "rs")) {
        let path = file.strip_prefix(root().join("src")).unwrap();
        let module = words(path.to_str().unwrap()).next().unwrap();
        if module == "lib" {
            continue;
        }
        let own = *layers.get(module).unwrap_or_else(|| panic!("give `{module}` its place in LAYERS"));
        for (name, &layer) in
            imports(&fs::read_to_string(file).unwrap()).iter().filter_map(|name| homes.get_key_value(&**name))
        {
            checked += 1;
            upward.extend((layer > own).then(|| format!("{} uses `{name}`", path.display())));
        }
    }
    assert!(checked > 1000 && upward.is_empty(), "of {checked} imports, these point up: {upward:#?}");
}

/// `src/lib.rs` without the modules that are `above`, and without what it exports from them.
#[cfg(unix)]
fn library_without(above: &[&str]) -> String {
    let library = fs::read_to_string(root().join("src/lib.rs")).unwrap();
    let lines = library.lines().map(|line| {
        let mut words = words(line).filter(|word| !["pub", "crate"].contains(word));
        let is_item = !line.trim_start().starts_with("//") && matches!(words.next(), Some("mod" | "use"));
        let is_above = is_item && words.next().is_some_and(|module| module == "prelude" || above.contains(&module));
        format!("{}{line}\n", if is_above { "#[cfg(any())] " } else { "" })
    });
    lines.collect()
}

/// Imports do not show a call of a method, or of an operator such as `+`, that a higher module has given to a type of a
/// lower one. The compiler does.
#[test]
#[cfg(unix)]
#[ignore = "compiles the library once for each layer, which `.ci/layers` does"]
fn each_module_compiles_without_those_above_it() {
    let (copy, layers) =
        (Path::new(env!("CARGO_TARGET_TMPDIR")).join("layers"), Vec::from_iter(LAYERS.split_whitespace()));
    _ = fs::remove_dir_all(copy.join("source"));
    for folder in ["", "src"] {
        fs::create_dir_all(copy.join("source").join(folder)).unwrap();
        let names = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().file_name());
        for name in names.filter(|name| !["src", "lib.rs", "target"].iter().any(|own| name == own)) {
            let path = Path::new(folder).join(name);
            std::os::unix::fs::symlink(root().join(&path), copy.join("source").join(path)).unwrap();
        }
    }
    // `CUT_BELOW` can name the only layers that the library is cut below.
    let cuts = std::env::var("CUT_BELOW").unwrap_or_else(|_| layers[1..].join(" "));
    let failures = words(&cuts).filter_map(|cut| {
        let count = layers.iter().position(|layer| *layer == cut).expect("a cut is below a layer");
        fs::write(copy.join("source/src/lib.rs"), library_without(&layers[count..])).unwrap();
        let mut cargo = std::process::Command::new(env!("CARGO"));
        cargo.args([
            "check",
            "-p",
            "slotgrad",
            "--lib",
            "--features",
            "cuda,images",
            "--locked",
            "--message-format",
            "short",
        ]);
        let output = cargo
            .current_dir(copy.join("source"))
            .env("CARGO_TARGET_DIR", copy.join("target"))
            .env("CARGO_INCREMENTAL", "1")
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        let errors =
            Vec::from_iter(said.lines().filter(|line| line.contains("error[") || line.starts_with("error"))).join("\n");
        (!output.status.success()).then(|| format!("up to `{}`:\n{errors}\n", layers[count - 1]))
    });
    let failures = String::from_iter(failures);
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn no_source_file_is_longer_than_500_lines() {
    let all =
        ["src", "kernels/src", "kernels/cuda", "macros/src"].into_iter().flat_map(|folder| files(&root().join(folder)));
    let long = Vec::from_iter(all.filter(|file| fs::read_to_string(file).unwrap().lines().count() > 500));
    assert!(long.is_empty(), "these have more than one job: {long:?}");
}
