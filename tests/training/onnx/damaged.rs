//! Files that are damaged, too large, or reach outside their folder.

use std::fs::{self, File};

use rten_onnx::onnx::{AttributeProto, DataType, GraphProto, NodeProto};
use slotgrad::ErrorKind;
use slotgrad::onnx::Model;
use slotgrad::prelude::*;

use super::files::{encoded, fixture, input, model, tensor, with_external_data};
use super::predict;
use crate::common::{Scratch, assert_fails, fuzz};

#[test]
fn damaged_onnx_files_are_imported_or_refused_by_name() -> Result<()> {
    let sample = |name: &str| {
        let scratch = Scratch::new();
        Model::open(fixture(name))?.default_limit(8).import()?.export().save(scratch.path("model.onnx"))?;
        Result::<_>::Ok([fs::read(fixture(name))?, fs::read(scratch.path("model.onnx"))?])
    };
    let shapes =
        vec![tensor("to", DataType::INT64, &[2], &[-1i64, 2]), tensor("w", DataType::FLOAT, &[2, 2], &[1f32; 4])];
    let lines = ["a = Reshape x to", "b = MatMul a w", "s = Shape b", "c = Expand b s", "y = Tile c s"];
    let small = model(vec![input("x", DataType::FLOAT, &["n", "4"])], shapes, &lines);
    let samples = [&sample("lstm_script")?[..], &[small.clone(), small]].concat();
    fuzz(&samples, &["\x7f", "\0", "\x01", "\u{7ff}"], |path| Model::open(path)?.default_limit(8).import().map(drop));
    Ok(())
}

#[test]
fn what_is_no_whole_model_is_refused_with_the_cause() -> Result<()> {
    let (scratch, whole) = (Scratch::new(), fs::read(fixture("lstm_script"))?);
    let nested = (0..100).fold(GraphProto::default(), |inner, _| {
        let attribute = vec![AttributeProto { g: Some(inner), ..Default::default() }];
        GraphProto { node: vec![NodeProto { attribute, ..Default::default() }], ..Default::default() }
    });
    let weights = |dims: &[i64]| model(Vec::new(), vec![tensor("w", DataType::FLOAT, dims, &[1f32])], &["y = Neg w"]);
    for (bytes, cause) in [
        (Vec::new(), "no graph"),
        (whole[..whole.len() / 2].to_vec(), "past the end"),
        (b"<!DOCTYPE html><html>".to_vec(), "no ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
        (encoded(nested), "deep"),
        (weights(&[1 << 30]), "need 4294967296 bytes"),
        (weights(&[1 << 62, 1 << 62]), "cannot have the sizes"),
        (weights(&[-1]), "cannot have the sizes"),
    ] {
        assert_fails(Model::open(scratch.write("bad.onnx", bytes)), ErrorKind::Format, &["bad.onnx", cause]);
    }
    File::create(scratch.path("large.onnx"))?.set_len(1 << 31)?;
    assert_fails(Model::open(scratch.path("large.onnx")), ErrorKind::Format, &["2 GiB", "external data"]);
    assert_fails(Model::open(scratch.path("absent.onnx")), ErrorKind::Io, &["absent.onnx"]);
    Ok(())
}

#[test]
fn a_small_file_that_describes_a_huge_computation_is_refused() {
    let scratch = Scratch::new();
    let huge = || vec![tensor("sizes", DataType::INT64, &[2], &[1i64 << 40; 2])];
    let import = |bytes| Model::open(scratch.write("huge.onnx", bytes))?.import();
    assert_fails(import(model(Vec::new(), huge(), &["y = ConstantOfShape sizes"])), ErrorKind::Size, &["huge.onnx"]);
    let circle = model(vec![input("x", DataType::FLOAT, &["2"])], Vec::new(), &["a = Add x y", "y = Neg a"]);
    assert_fails(import(circle), ErrorKind::Name, &["huge.onnx", "`y`"]);
}

#[test]
fn external_data_is_read_only_from_the_folder_of_the_model() -> Result<()> {
    let (scratch, bytes) = (Scratch::new(), bytemuck::cast_slice(&[9f32, 1.0, 2.0]).to_vec());
    let outside = scratch.write("outside.bin", &bytes);
    scratch.write("model/data/w.bin", &bytes);
    let open = |entries: &[(&str, &str)]| Model::open(with_external_data(&scratch, entries));
    let imported = open(&[("location", "data/w.bin"), ("offset", "4"), ("length", "8")])?.import()?;
    assert_eq!(predict(&imported, &[10.0, 20.0])?, [11.0, 22.0]);

    let mut escapes = vec!["../outside.bin", "data/../../outside.bin", outside.to_str().unwrap(), ""];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, scratch.path("model/link.bin"))?;
        std::os::unix::fs::symlink(&scratch.0, scratch.path("model/up"))?;
        escapes.extend(["link.bin", "up/outside.bin"]);
    }
    for location in escapes {
        assert_fails(open(&[("location", location)]), ErrorKind::Format, &["`w`", "own folder"]);
    }
    assert_fails(open(&[("location", "data")]), ErrorKind::Format, &["no plain file"]);
    assert_fails(open(&[("location", "absent.bin")]), ErrorKind::Io, &["absent.bin"]);
    for offset in ["8", "-1", "18446744073709551615"] {
        assert_fails(
            open(&[("location", "data/w.bin"), ("offset", offset)]),
            ErrorKind::Format,
            &["does not lie within"],
        );
    }
    Ok(())
}
