//! GGUF files, which `fixtures/gguf_files.py` has written.

use std::fs;
use std::path::{Path, PathBuf};

use slotgrad::ErrorKind;
use slotgrad::checkpoint::WeightFile;
use slotgrad::data::StoredArray;
use slotgrad::models::Pretrained;
use slotgrad::models::axes::*;
use slotgrad::prelude::*;

use crate::common::{Scratch, assert_fails, fuzz};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training/fixtures").join(name)
}

fn expected(name: &str) -> Result<Vec<f32>> {
    StoredArray::read_npz(fixture("gguf.npz"), name)?.to_vec()
}

#[track_caller]
fn assert_near(found: &[f32], expected: &[f32], tolerance: f32, name: &str) {
    let bound = tolerance * expected.iter().fold(0f32, |most, own| most.max(own.abs()));
    assert!(
        found.len() == expected.len()
            && found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= bound),
        "{name}"
    );
}

#[test]
fn each_type_of_block_is_read_held_and_multiplied() -> Result<()> {
    let file = WeightFile::open(fixture("blocks.gguf"))?;
    assert_fails(file.get("ternary"), ErrorKind::Format, &["blocks.gguf", "`ternary`", "unsupported gguf type 35"]);
    let names = Vec::from_iter(file.tensors().map(|(name, _)| name.to_owned()).filter(|name| name != "ternary"));
    assert_eq!(names.len(), 12);
    for name in names {
        let (weight, g) = (expected(&name)?, GraphBuilder::new());
        assert_near(&file.get(&name)?, &weight, 1e-7, &name);
        let transposed = Vec::from_iter((0..512).map(|at| weight[at % 2 * 256 + at / 2]));
        assert_near(&file.clone().transpose(|_| true).get(&name)?, &transposed, 1e-7, &name);

        let table = g.weight(&name, (Vocab.of(2), Embed.of(256)), Init::zeros());
        let ((key, x), ids) = (g.input("x", (Batch.up_to(30), Embed.of(256))), g.constant((Seq.of(2),), &[0i64, 1]));
        let (product, rows, twice) =
            (x.linear_with(table).output(), ids.embedding_with(table).output(), (table * 2.0).output());
        let own = name.clone();
        let mut session =
            Session::inference(g.build()?).load(&file.clone().except(move |other| other != own)).build()?;
        assert!(session.memory_report().weights <= 512 * 17 / 16);
        for count in [1, 4, 30] {
            let x = Vec::from_iter((0..count * 256).map(|at| (at * at % 19) as f32 - 9.0));
            let dot = |(x, row): (&[f32], &[f32])| {
                x.iter().zip(row).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>() as f32
            };
            let sums = Vec::from_iter(x.chunks(256).flat_map(|x| weight.chunks(256).map(move |row| (x, row))).map(dot));
            assert_near(&session.predict(&Feed::new().with(key, &x), product)?, &sums, 1e-5, &name);
        }
        assert_near(&session.predict(&Feed::new(), rows)?, &weight, 1e-7, &name);
        assert_near(
            &session.predict(&Feed::new(), twice)?,
            &Vec::from_iter(weight.iter().map(|own| own * 2.0)),
            1e-7,
            &name,
        );
        assert_fails(session.set_weight(&name, &[0.0; 512]), ErrorKind::Setting, &[&name.to_lowercase()]);
    }
    Ok(())
}

fn logits(model: &Pretrained) -> Result<(Session<Inference>, Vec<f32>)> {
    let g = GraphBuilder::new();
    let (tokens, x) = g.index_input("tokens", (Batch.of(1), Seq.of(7)));
    let logits = model.next_tokens(x).output();
    let mut session = Session::inference(g.build()?).load(model.weights()).build()?;
    let values = session.predict(&Feed::new().with(tokens, &[3, 1, 4, 1, 5, 9, 2]), logits)?.to_vec();
    Ok((session, values))
}

#[test]
fn a_model_gives_the_logits_of_transformers_and_is_saved_as_a_folder() -> Result<()> {
    for kind in ["llama", "qwen2", "qwen3", "gpt2"] {
        let (scratch, model) = (Scratch::new(), Pretrained::open(fixture(&format!("{kind}.gguf")))?);
        let (session, values) = logits(&model)?;
        assert_near(&values, &expected(kind)?, 1e-5, kind);
        let last = &values[6 * 11..];
        let likeliest = (0..11).max_by(|&left, &right| last[left].total_cmp(&last[right])).unwrap();
        assert_eq!(model.generator(&session)?.generate(&[3, 1, 4, 1, 5, 9, 2], 1)?, [likeliest as i64]);
        model.save(&session, &scratch.0)?;
        assert_near(&logits(&Pretrained::open(&scratch.0)?)?.1, &values, 1e-5, kind);
    }
    Ok(())
}

#[test]
fn a_file_that_cannot_be_used_is_refused_with_the_cause() {
    let (scratch, whole) = (Scratch::new(), fs::read(fixture("llama.gguf")).unwrap());
    let versioned = |version: [u8; 4]| [&whole[..4], &version, &whole[8..]].concat();
    let cases = [
        (whole[..whole.len() - 40].to_vec(), "truncated"),
        (whole[..99].to_vec(), "truncated"),
        (versioned([1, 0, 0, 0]), "version 1"),
        (versioned([0, 0, 0, 3]), "big-endian"),
        ([&whole[..8], &[0xff; 8], &whole[16..]].concat(), "damaged"),
        (fs::read(fixture("blocks.gguf")).unwrap(), "architecture `none`"),
        (b"{\"model_type\": \"llama\"}".to_vec(), "no GGUF file"),
    ];
    for (bytes, cause) in cases {
        assert_fails(Pretrained::open(scratch.write("model.gguf", bytes)), ErrorKind::Format, &["model.gguf", cause]);
    }
}

#[test]
fn damaged_files_are_read_or_refused() {
    let samples = ["blocks.gguf", "llama.gguf"].map(|name| fs::read(fixture(name)).unwrap());
    fuzz(&samples, &["\0\0\0", "\x09\0\0", "\x7f\x7f\x7f"], |path| {
        let file = Pretrained::open(path).map(|model| model.weights().clone()).or_else(|_| WeightFile::open(path))?;
        file.tensors().filter(|(name, _)| *name != "ternary").try_for_each(|(name, _)| file.get(name).map(drop))
    });
}
