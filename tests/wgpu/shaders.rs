//! Every shader that the other tests have run also translates for Metal and DirectX.

use std::collections::BTreeSet;
use std::{env, fs};

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

fn translate(text: &str) -> Result<(), Box<dyn std::error::Error>> {
    let module = naga::front::wgsl::parse_str(text)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::SUBGROUP | Capabilities::SHADER_FLOAT16)
        .validate(&module)?;
    let (_, entries) = msl::write_string(
        &module,
        &info,
        &msl::Options { lang_version: (2, 4), ..Default::default() },
        &Default::default(),
    )?;
    entries.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
    let entries = hlsl::Writer::new(&mut String::new(), &options, &Default::default()).write(&module, &info, None)?;
    Ok(entries.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?)
}

/// The names of the functions that a text declares.
fn functions(text: &str) -> impl Iterator<Item = String> {
    text.lines().filter_map(|line| Some(line.strip_prefix("fn ")?.split_once('(')?.0.to_owned()))
}

#[test]
#[ignore = "needs the folder SLOTGRAD_WGSL, which `.ci/wgpu` has the other tests fill"]
fn all_translate_and_use_the_whole_library() {
    let texts = |folder: &str| {
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .map(|file| (fs::read_to_string(&file).unwrap(), file))
    };
    let library = texts(concat!(env!("CARGO_MANIFEST_DIR"), "/src/wgpu/shaders"));
    let (mut unused, mut count) =
        (BTreeSet::from_iter(library.flat_map(|(text, _)| Vec::from_iter(functions(&text)))), 0);
    // The tests of users' kernels have one that is wrong on purpose.
    for (text, file) in texts(&env::var("SLOTGRAD_WGSL").unwrap()).filter(|(text, _)| !text.contains("unknown(")) {
        translate(&text).unwrap_or_else(|cause| panic!("{}: {cause:?}", file.display()));
        functions(&text).for_each(|name| _ = unused.remove(&name));
        count += 1;
    }
    assert!(unused.is_empty(), "no test has run {unused:?}");
    println!("{count} shaders translate for Metal and DirectX");
}
