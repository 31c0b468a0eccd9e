//! Full checkpoints, in a loop of one's own.

use std::fs;
use std::path::Path;

use slotgrad::ErrorKind;
use slotgrad::checkpoint::{Checkpoints, WeightFile};
use slotgrad::prelude::*;
use slotgrad::train::Trainer;

use crate::common::{Model, Scratch, assert_fails, names_in};

#[test]
fn a_resumed_session_goes_on_bit_for_bit_and_old_checkpoints_go() -> Result<()> {
    let (scratch, mut model) = (Scratch::new(), Model::new(3));
    let mut checkpoints = Checkpoints::new(&scratch.0).keep(2);
    assert_eq!(checkpoints.resume::<u64>(&mut model.session)?, None);
    model.session.set_rate(0.03)?;
    checkpoints.save_best(&model.session, &0)?;
    for epoch in 0..3 {
        model.epoch(epoch);
        model.keys.validate(&mut model.session)?;
        checkpoints.save(&model.session, &(epoch + 1))?;
    }
    assert_eq!(
        names_in(&scratch.0),
        [".lock", "best.safetensors", "step-000000012.safetensors", "step-000000018.safetensors"]
    );

    let mut resumed = Model::new(3);
    assert_fails(checkpoints.save(&resumed.session, &0), ErrorKind::Setting, &["step-000000018", "resume it"]);
    assert_fails(Checkpoints::new(&scratch.0).save(&model.session, &0), ErrorKind::Io, &["another run"]);
    assert_eq!(checkpoints.resume(&mut resumed.session)?, Some(3));
    assert_eq!(resumed.keys.validate(&mut resumed.session)?, model.keys.validate(&mut model.session)?);
    model.epoch(3);
    resumed.epoch(3);
    assert_eq!(resumed.values(), model.values());

    resumed.session.load_weights(&WeightFile::open(checkpoints.best())?)?;
    assert_eq!(resumed.values(), Model::new(3).values());
    Ok(())
}

#[test]
fn a_checkpoint_of_another_run_is_refused_and_changes_nothing() -> Result<()> {
    let (scratch, mut model) = (Scratch::new(), Model::new(0));
    model.epoch(0);
    let mut checkpoints = Checkpoints::new(&scratch.0);
    checkpoints.save(&model.session, &"state")?;
    let longer = || Model::with(0, Adam::new(0.05), Schedule::cosine(120, 0.1));
    for (mut other, kind, cause) in [
        (Model::new(1), ErrorKind::Setting, "the seed 0"),
        (longer(), ErrorKind::Setting, "allow_new_schedule"),
        (Model::with(0, Sgd::new(0.05), Schedule::cosine(60, 0.1)), ErrorKind::Name, "extra: `fc1.weight.mean`"),
    ] {
        let before = other.values();
        assert_fails(checkpoints.resume::<String>(&mut other.session), kind, &["step-000000006", cause]);
        assert_eq!((other.values(), other.session.steps()), (before, 0));
    }
    assert_fails(checkpoints.resume::<u64>(&mut Model::new(0).session), ErrorKind::Format, &["the state of its run"]);
    assert_eq!(checkpoints.allow_new_schedule().resume(&mut longer().session)?, Some("state".to_owned()));
    Ok(())
}

#[test]
fn damage_anywhere_is_refused_by_name() -> Result<()> {
    let (scratch, mut model) = (Scratch::new(), Model::new(0));
    let mut checkpoints = Checkpoints::new(&scratch.0);
    checkpoints.save(&model.session, &0)?;
    model.epoch(0);
    let path = checkpoints.save(&model.session, &1)?;
    let (whole, mut fresh) = (fs::read(&path).unwrap(), Model::new(0));
    for at in (0..100).chain((100..whole.len()).step_by(37)).chain([whole.len() - 1]) {
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        for bytes in [&flipped, &whole[..at]] {
            fs::write(&path, bytes).unwrap();
            let parts = ["step-000000006.safetensors", "remove it to resume from", "step-000000000.safetensors"];
            assert_fails(checkpoints.resume::<u64>(&mut fresh.session), ErrorKind::Format, &parts);
        }
    }
    assert_eq!(fresh.values(), Model::new(0).values());
    fs::remove_file(path).unwrap();
    assert_eq!(checkpoints.resume(&mut fresh.session)?, Some(0));
    Ok(())
}

/// The file is never written again: a later format adds one of its own.
#[test]
fn a_checkpoint_of_format_version_1_still_predicts_and_resumes() -> Result<()> {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training/fixtures/checkpoint-format-1.safetensors");
    let mut loaded = Session::load(&fixture)?;
    let (features, logits) = (loaded.graph().input::<f32>("features")?, loaded.graph().output::<f32>("logits")?);
    let predicted = loaded.predict(&Feed::new().with(features, &[1.0, -2.0]), logits)?.to_vec();
    assert!(
        predicted.iter().zip([-0.6235078, 0.046007782]).all(|(own, then)| (own - then).abs() < 1e-5),
        "{predicted:?}"
    );

    let (scratch, mut model) = (Scratch::new(), Model::new(0));
    scratch.write("step-000000008.safetensors", fs::read(fixture).unwrap());
    let outcome = model.fit(Trainer::for_steps(12).checkpoints(Checkpoints::new(&scratch.0)).quiet())?;
    let losses = Vec::from_iter(outcome.history.series("train/loss"));
    assert_eq!(Vec::from_iter(losses.iter().map(|loss| loss.0)), [6, 8, 12]);
    assert!((losses[2].1 - 0.512506).abs() < 1e-4, "{losses:?}");
    Ok(())
}

/// Two ranks with sharded weights wrote these files after two steps. They are never written again either.
#[test]
fn a_checkpoint_of_format_version_2_still_resumes() -> Result<()> {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training/fixtures/checkpoint-format-2");
    let settings = || {
        let g = GraphBuilder::new();
        let (w, b) = (g.weight("w", [3, 2], Init::normal(0.0, 1.0)), g.weight("b", [2], Init::constant(1.0)));
        let loss = (w.square().mean_all() + b.square().mean_all()).output();
        Result::<_>::Ok(Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.1)))
    };
    let step = |session: &mut Session| session.forward(&Feed::new())?.backward()?.update().map(drop);
    let (scratch, mut resumed, mut whole) = (Scratch::new(), settings()?.build()?, settings()?.build()?);
    for file in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
        scratch.write(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
    }
    assert_eq!(Checkpoints::new(&scratch.0).resume::<String>(&mut resumed)?.as_deref(), Some("two steps"));
    (0..3).try_for_each(|_| step(&mut whole)).and(step(&mut resumed))?;
    for name in ["w", "b"] {
        let (own, expected) = (resumed.weights().get(name)?, whole.weights().get(name)?);
        assert!(
            own.iter().zip(&expected).all(|(own, expected)| (own - expected).abs() < 1e-6),
            "{own:?}, {expected:?}"
        );
    }
    Ok(())
}
