//! Weights as safetensors files.

use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use slotgrad::checkpoint::{WeightFile, check_writable};
use slotgrad::prelude::*;
use slotgrad::{ElementType, ErrorKind, bf16, f16};

use crate::common::{Feature, Hidden, Model, Scratch, assert_fails, fuzz, names_in};

fn trained() -> Model {
    let mut model = Model::new(0);
    model.epoch(0);
    model
}

/// A file that the `safetensors` crate writes.
fn foreign(tensors: &[(&str, Dtype, &[usize], Vec<u8>)]) -> Vec<u8> {
    let views = tensors
        .iter()
        .map(|(name, dtype, sizes, bytes)| (*name, TensorView::new(*dtype, sizes.to_vec(), bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

fn headed(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes()].concat()
}

fn layer() -> Result<Session<slotgrad::session::phase::Inference>> {
    let g = GraphBuilder::new();
    g.input("x", (Feature.of(3),)).1.linear("fc", Hidden.of(2)).output();
    Session::inference(g.build()?).build()
}

#[test]
fn a_saved_model_predicts_without_its_code_and_other_readers_agree() -> Result<()> {
    let (scratch, mut model) = (Scratch::new(), trained());
    let path = scratch.path("new/model.safetensors");
    model.session.export().note("limits", &[f32::INFINITY, 0.1]).note("b", &1).note("c", &2).save(&path)?;
    let mut loaded = Session::load(&path)?;
    let (features, logits) = (loaded.graph().input::<f32>("features")?, loaded.graph().output::<f32>("logits")?);
    let expected =
        model.session.predict(&Feed::new().with(model.keys.features, &[1.0, -2.0]), model.keys.logits)?.to_vec();
    assert_eq!(*loaded.predict(&Feed::new().with(features, &[1.0, -2.0]), logits)?, expected);
    assert_eq!(WeightFile::open(scratch.path("new"))?.note::<[f32; 2]>("limits")?, [f32::INFINITY, 0.1]);

    let bytes = fs::read(&path).unwrap();
    let theirs = SafeTensors::deserialize(&bytes).unwrap().tensor("fc1.weight").unwrap();
    assert_eq!((theirs.shape(), theirs.data()), (&[5, 2][..], bytemuck::cast_slice(&model.values()[0])));
    loaded.export().note("c", &2).note("b", &1).note("limits", &[f32::INFINITY, 0.1]).save(&path)?;
    assert!(fs::read(&path).unwrap() == bytes, "the same model gives the same bytes");
    assert_eq!(names_in(&scratch.path("new")), ["model.safetensors"]);
    Ok(())
}

#[test]
fn halves_shards_names_and_transposes_come_back() -> Result<()> {
    let (scratch, model) = (Scratch::new(), trained());
    type Rounding = fn(f32) -> f32;
    let roundings: [(_, Rounding); 3] = [
        (ElementType::F32, |same| same),
        (ElementType::Bf16, |value| bf16::from_f32(value).to_f32()),
        (ElementType::F16, |value| f16::from_f32(value).to_f32()),
    ];
    for (element, round) in roundings {
        let export = model.session.export().element(element).transpose(|name| name.starts_with("fc1"));
        export.rename(|name| format!("net.{name}")).save_shards(&scratch.0, 40)?;
        let index = fs::read_to_string(scratch.path("model.safetensors.index.json")).unwrap();
        let files = names_in(&scratch.0);
        assert!(
            files.len() > 2 && files.iter().all(|file| index.contains(file) || file.ends_with(".json")),
            "{files:?}"
        );

        let (mut fresh, open) =
            (Model::new(1), || WeightFile::open(&scratch.0).unwrap().rename(|name| name[4..].to_owned()));
        assert_fails(fresh.session.load_weights(&open()), ErrorKind::Size, &["`fc1.weight`", "`transpose` would fit"]);
        fresh.session.load_weights(&open().transpose(|name| name == "fc1.weight"))?;
        assert!(fresh.values().concat().into_iter().eq(model.values().concat().into_iter().map(round)));
    }
    assert_fails(Session::load(&scratch.0), ErrorKind::Format, &["no graph"]);
    let shard = &names_in(&scratch.0)[0];
    fs::remove_file(scratch.path(shard)).unwrap();
    assert_fails(WeightFile::open(&scratch.0), ErrorKind::Io, &[shard]);
    let outside = scratch.write("index.json", r#"{"weight_map": {"a": "../a.safetensors"}}"#);
    assert_fails(WeightFile::open(outside), ErrorKind::Format, &["beside it"]);
    Ok(())
}

#[test]
fn foreign_files_load_wholly_or_in_part() -> Result<()> {
    let scratch = Scratch::new();
    let weight = ("fc.weight", Dtype::F64, &[3, 2][..], [1f64, 4., 2., 5., 3., 6.].map(f64::to_le_bytes).concat());
    let bias = ("fc.bias", Dtype::F16, &[2][..], [7., 8.].map(|value| f16::from_f32(value).to_le_bytes()).concat());
    // An integer buffer that the model lacks is no mismatch.
    let mut bytes =
        foreign(&[weight, bias, ("ids", Dtype::I64, &[1], vec![0; 8]), ("scale", Dtype::F32, &[1], vec![0; 4])]);
    // Not every writer aligns the values.
    bytes[0] += 1;
    bytes.insert(8 + usize::from(bytes[0]) - 1, b' ');
    let path = scratch.write("foreign", bytes);

    let mut session = layer()?;
    let before = session.weights().get("fc.weight")?;
    let mismatch = session.load_matching_weights(&WeightFile::open(&path)?)?;
    assert_eq!(
        [mismatch.missing.concat(), mismatch.extra.concat(), mismatch.misshapen.concat()],
        ["", "scale", "fc.weight"]
    );
    assert_eq!((session.weights().get("fc.weight")?, session.weights().get("fc.bias")?), (before, vec![7., 8.]));

    session.set_weight("fc.bias", &[0.0, 9.0])?;
    session.load_weights(&WeightFile::open(&path)?.transpose(|_| true).except(|name| name != "fc.weight"))?;
    assert_eq!(crate::common::values(session.weights()).concat(), [1., 2., 3., 4., 5., 6., 0., 9.]);
    let prefixed = WeightFile::open(&path)?.rename(|name| format!("module.{name}"));
    assert_fails(session.load_matching_weights(&prefixed), ErrorKind::Name, &["extra: `module.fc.bias`"]);
    assert_fails(session.load_weights(&prefixed.rename(|_| "one".into())), ErrorKind::Name, &["rename them apart"]);
    Ok(())
}

#[test]
fn a_tensor_of_a_newer_type_is_an_error_only_when_it_is_asked_for() -> Result<()> {
    let scratch = Scratch::new();
    for dtype in ["C64", "F8_E4M3FNUZ", "F3_OF_TOMORROW"] {
        let count = if dtype == "C64" { 1 } else { 8 };
        let header = format!(
            r#"{{"fc.weight":{{"dtype":"{dtype}","shape":[{count}],"data_offsets":[0,8]}},
                "fc.bias":{{"dtype":"F32","shape":[2],"data_offsets":[8,16]}}}}"#
        );
        let values = [0f32, 0.0, 7.0, 8.0].map(f32::to_le_bytes).concat();
        let (file, mut session) =
            (WeightFile::open(scratch.write("new", [headed(&header), values].concat()))?, layer()?);
        assert_fails(file.get("fc.weight"), ErrorKind::Format, &["`fc.weight`", &dtype.to_lowercase()]);
        assert_fails(session.load_weights(&file), ErrorKind::Size, &["`fc.weight`", &dtype.to_lowercase()]);
        session.load_weights(&file.except(|name| name == "fc.weight"))?;
        assert_eq!(session.weights().get("fc.bias")?, [7.0, 8.0]);
    }
    Ok(())
}

#[test]
fn a_tied_weight_loads_under_any_of_its_names() -> Result<()> {
    let (scratch, values) = (Scratch::new(), [1f32, 2.0].map(f32::to_le_bytes).concat());
    let file = |notes: &str| {
        let header = format!(r#"{{"__metadata__":{notes},"a":{{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}}}"#);
        [headed(&header), values.clone()].concat()
    };
    let single = scratch.write("tied", file(r#"{"format":"pt","b":"a","c":"a"}"#));
    scratch.write("shard.safetensors", file("{}"));
    let index = r#"{"metadata": {"total_size": 8, "b": "a", "c": "a"}, "weight_map": {"a": "shard.safetensors"}}"#;
    let model = |names: &[&str]| {
        let g = GraphBuilder::new();
        names.iter().for_each(|name| _ = g.weight(*name, (Hidden.of(2),), Init::zeros()).exp().output());
        Session::inference(g.build()?).build()
    };
    for path in [single, scratch.write("index.json", index)] {
        for names in [&["a"][..], &["b"], &["a", "c"], &["b", "c"]] {
            let mut session = model(names)?;
            session.load_weights(&WeightFile::open(&path)?)?;
            assert_eq!(crate::common::values(session.weights()), vec![[1.0, 2.0]; names.len()]);
        }
        model(&["b"])?.load_weights(&WeightFile::open(&path)?.rename(|name| name.replace('a', "b")))?;
        let other = model(&["d"])?.load_weights(&WeightFile::open(&path)?);
        assert!(other.is_err_and(|error| error.to_string().ends_with("missing: `d`\nextra: `a`")));
    }
    Ok(())
}

#[test]
fn a_large_file_that_is_rewritten_loads_nothing_and_one_that_is_replaced_keeps_its_values() -> Result<()> {
    let scratch = Scratch::new();
    let file = |value: f32, padding: usize| {
        let floats = |count| value.to_le_bytes().repeat(count);
        let rest = ("rest", Dtype::U8, &[padding][..], vec![0; padding]);
        foreign(&[("fc.weight", Dtype::F32, &[2, 3], floats(6)), rest])
    };
    scratch.write("a.safetensors", foreign(&[("fc.bias", Dtype::F32, &[2], 1f32.to_le_bytes().repeat(2))]));
    let index = r#"{"weight_map": {"fc.bias": "a.safetensors", "fc.weight": "b.safetensors"}}"#;
    let (index, mut session) = (scratch.write("index.json", index), layer()?);
    let before = crate::common::values(session.weights());
    for padding in [1 << 24, 0] {
        scratch.write("b.safetensors", file(1.0, 1 << 24));
        let opened = WeightFile::open(&index)?;
        scratch.write("b.safetensors", file(2.0, padding));
        assert_fails(opened.get("fc.weight"), ErrorKind::Io, &["b.safetensors", "changed"]);
        assert_fails(session.load_weights(&opened), ErrorKind::Io, &["b.safetensors", "changed"]);
        assert_eq!(crate::common::values(session.weights()), before);
    }

    let path = scratch.write("b.safetensors", file(1.0, 1 << 24));
    let opened = WeightFile::open(&index)?;
    session.save(path)?;
    session.load_weights(&opened)?;
    assert_eq!(crate::common::values(session.weights()).concat(), [1.0; 8]);
    Ok(())
}

#[test]
fn a_save_that_fails_leaves_the_old_file() -> Result<()> {
    let (scratch, mut session) = (Scratch::new(), layer()?);
    let path = scratch.write("model", "old");
    session.set_weight("fc.bias", &[1e5, 0.0])?;
    assert_fails(session.export().element(ElementType::F16).save(&path), ErrorKind::Setting, &["`fc.bias`", "bf16"]);
    assert_fails(session.export().rename(|_| "one".into()).save(&path), ErrorKind::Name, &["taken"]);
    check_writable(&path)?;
    assert_fails(check_writable(path.join("below")), ErrorKind::Io, &["below", "cannot be written"]);
    assert_fails(check_writable(scratch.path("new/")), ErrorKind::Io, &["name a file"]);
    assert_fails(session.save(&scratch.0), ErrorKind::Io, &["name a file"]);
    assert_fails(session.save(path.join("below")), ErrorKind::Io, &["below", "cannot be written"]);
    assert_eq!((fs::read(path).unwrap(), names_in(&scratch.0).len()), (b"old".to_vec(), 1));
    Ok(())
}

#[test]
fn the_checksum_of_a_large_file_covers_its_last_byte() -> Result<()> {
    let (scratch, g) = (Scratch::new(), GraphBuilder::new());
    g.weight("w", (Hidden.of(4_200_000),), Init::constant(3.0)).sum_all().output();
    Session::inference(g.build()?).seed(0).build()?.save(scratch.path("large"))?;
    assert!(WeightFile::open(scratch.path("large"))?.get("w")? == vec![3.0; 4_200_000]);
    let mut bytes = fs::read(scratch.path("large"))?;
    *bytes.last_mut().unwrap() ^= 1;
    assert_fails(WeightFile::open(scratch.write("large", bytes)), ErrorKind::Format, &["checksum"]);
    Ok(())
}

#[test]
fn files_of_other_kinds_and_later_versions_are_refused() {
    let scratch = Scratch::new();
    for (bytes, cause) in [
        (b"PK\x03\x04 pytorch_model".to_vec(), "again"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "git lfs pull"),
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "claims"),
        (headed(r#"{"a":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,4000000000000]}}"#), "truncated"),
        (headed(r#"{"__metadata__":{"slotgrad.version":"3"}}"#), "version 3"),
    ] {
        assert_fails(WeightFile::open(scratch.write("file", bytes)), ErrorKind::Format, &["file", cause]);
    }
}

#[test]
fn damaged_files_are_read_or_refused() {
    let sample =
        foreign(&[("fc.weight", Dtype::BF16, &[3, 2], vec![1; 12]), ("fc.bias", Dtype::F64, &[2], vec![1; 16])]);
    let read = |path: &Path| {
        let file = WeightFile::open(path)?.transpose(|_| true);
        file.tensors().try_for_each(|(name, _)| file.get(name).map(drop))?;
        layer()?.load_matching_weights(&file).map(drop)
    };
    fuzz(&[sample], &["0", "9", "[", "]", ",", "I", "\""], read);
}
