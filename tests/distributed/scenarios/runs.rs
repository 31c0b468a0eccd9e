//! The trainer and its files on many ranks.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use slotgrad::checkpoint::{Checkpoints, WeightFile};
use slotgrad::data::Loader;
use slotgrad::distributed::Ranks;
use slotgrad::metrics::Classification;
use slotgrad::prelude::*;
use slotgrad::train::{Outcome, Stop, Trainer};

use super::models::{self, BATCH, Batches, Model, assert_close, assert_fails, assert_weights, samples};

/// A folder that all ranks name alike.
pub(super) struct Folder(pub PathBuf);

impl Folder {
    pub fn new(name: &str) -> Result<Self> {
        let (world, mut id) = (Ranks::world()?, [f64::from(std::process::id())]);
        world.sum(&mut id)?;
        Ok(Self(std::env::temp_dir().join(format!("slotgrad-{name}-{}-{}", world.count(), id[0]))))
    }

    pub fn remove(self) -> Result<()> {
        let world = Ranks::world()?;
        world.barrier().map(|()| (world.rank() == 0).then(|| std::fs::remove_dir_all(self.0).unwrap())).map(drop)
    }
}

/// The last batch of an epoch has one sample, so most ranks' shares of it are empty.
fn fit<'a>(
    trainer: Trainer<'a>,
    model: &'a Model,
    session: &mut Session,
    mut after: impl FnMut(u64),
) -> Result<Outcome> {
    let held_out = Loader::new(Batches(7), 5).shard(session.ranks());
    let score = move |session: &mut Session| {
        let mut metrics = Classification::new(models::CLASSES);
        for batch in held_out.epoch(0) {
            let batch = batch?;
            metrics.add(&session.predict(&batch.feed(model), model.logits)?, &batch.labels)?;
        }
        let metrics = metrics.across(session.ranks())?;
        assert_eq!(metrics.samples(), 7);
        Ok(metrics.scores())
    };
    let train = Loader::new(Batches(3 * BATCH + 1), BATCH).shuffle(3).prefetch(2);
    trainer.validate(score).log_every(1).quiet().fit(session, &train, |session, batch| {
        let report = session.forward(&batch.feed(model))?.backward()?.update();
        report.inspect(|_| after(session.steps()))
    })
}

fn figures(outcome: &Outcome) -> Vec<f32> {
    outcome.history.points().iter().map(|point| point.value as f32).collect()
}

pub fn the_trainer_matches_one_process_and_stops_together() -> Result<()> {
    let (model, world, folder) = (models::perceptron(), Ranks::world()?, Folder::new("trainer")?);
    let settings = model.training(Sgd::new(0.1));
    let (mut alone, mut session) = (settings.clone().build()?, settings.parallel(Parallel::data()).build()?);
    // The loss falls, so by this goal the first weights are the best.
    let trainer = || Trainer::for_epochs(9).maximize("loss").patience(2).restore_best().stop_flag(Arc::default());
    let expected = fit(trainer(), &model, &mut alone, |_| {})?;
    let outcome = fit(trainer().logs(&folder.0), &model, &mut session, |_| {})?;
    assert_eq!((outcome.stop, outcome.steps), (Stop::Early, expected.steps));
    assert_close(&figures(&outcome), &figures(&expected), "the history");
    assert_weights(&session, &alone);
    world.barrier()?;
    let table = std::fs::read_to_string(folder.0.join("metrics.csv")).unwrap();
    assert_eq!(table.lines().count(), 1 + outcome.history.points().len());
    assert_eq!(std::fs::read_dir(&folder.0).unwrap().count(), 3, "only one rank logs");

    // Only the last rank is asked to stop.
    let (flag, start) = (Arc::new(AtomicBool::new(false)), session.steps());
    let ask = |steps| flag.store(steps == start + 5 && world.rank() + 1 == world.count(), Ordering::SeqCst);
    let outcome = fit(Trainer::for_epochs(9).stop_flag(flag.clone()), &model, &mut session, ask)?;
    assert_eq!((outcome.stop, outcome.steps), (Stop::Interrupted, 5));

    let unequal = Loader::new(Batches(30), BATCH).shuffle(world.rank() as u64);
    assert_fails(Trainer::for_epochs(1).fit(&mut session, &unequal, |_, _| unreachable!()), "different runs");
    folder.remove()
}

/// Each part of the run resumes the checkpoint of the part before. One part runs on the first rank alone.
pub fn a_checkpoint_resumes_with_another_strategy() -> Result<()> {
    let (model, world, folder) = (models::transformer(), Ranks::world()?, Folder::new("resume")?);
    let settings = || model.training(AdamW::new(0.01).eps(1e-3)).schedule(Schedule::cosine(18, 0.1));
    let trainer = |steps| Trainer::for_steps(steps).validate_every(3).stop_flag(Arc::default());
    let resuming = |steps| trainer(steps).checkpoints(Checkpoints::new(&folder.0));
    let mut alone = settings().build()?;
    let expected = fit(trainer(18), &model, &mut alone, |_| {})?;

    let (split, sharded) = (Parallel::tensor(world.count()), Parallel::data().shard_optimizer());
    let both = if world.count() % 2 == 0 { Parallel::tensor(2).shard_optimizer() } else { split };
    for (steps, parallel) in [(3, sharded), (6, both)] {
        fit(resuming(steps), &model, &mut settings().parallel(parallel).build()?, |done| assert!(done > steps - 3))?;
    }
    world.barrier()?;
    if world.rank() == 0 {
        fit(resuming(9), &model, &mut settings().build()?, |done| assert!(done > 6))?;
    }
    world.barrier()?;
    for (steps, parallel) in [(12, Parallel::data().shard_weights()), (15, Parallel::pipeline(world.count()))] {
        fit(resuming(steps), &model, &mut settings().parallel(parallel).build()?, |done| assert!(done > steps - 3))?;
    }
    let mut session = settings().parallel(split).build()?;
    let outcome = fit(resuming(18), &model, &mut session, |done| assert!(done > 15))?;
    assert_close(&figures(&outcome), &figures(&expected), "the history");
    assert_weights(&session, &alone);

    // What split ranks save is the whole model, which one process serves.
    let (file, feed) = (folder.0.join("model.safetensors"), samples(0, 0..3));
    session.save(&file).and_then(|()| world.barrier())?;
    let mut served = Session::load(&file)?;
    let (input, output) = (served.graph().input::<f32>("features")?, served.graph().output::<f32>("output1")?);
    let predicted = served.predict(&Feed::new().with(input, &feed.features), output)?.to_vec();
    assert_close(&predicted, &alone.predict(&feed.feed(&model), model.logits)?, "a prediction");
    let mut loaded = settings().parallel(split).build()?;
    loaded.load_weights(&WeightFile::open(&file)?)?;
    assert_weights(&loaded, &alone);

    // The first rank's trouble with the folder is everyone's.
    assert_fails(Checkpoints::new(&file).save(&session, &()), "this is a file");
    folder.remove()
}

pub fn a_checkpoint_in_pieces_is_whole_or_refused() -> Result<()> {
    let (model, world, folder) = (models::unsplit(), Ranks::world()?, Folder::new("pieces")?);
    let build = || model.training(AdamW::new(0.01)).parallel(Parallel::data().shard_weights()).build();
    let (mut session, mut checkpoints) = (build()?, Checkpoints::new(&folder.0).keep(2));
    for step in 0..4 {
        session.forward(&samples(step, 0..2).feed(&model))?.backward()?.update()?;
        checkpoints.save_best(&session, &())?;
        checkpoints.save(&session, &step)?;
    }
    let files = Vec::from_iter(std::fs::read_dir(&folder.0).unwrap().map(|entry| entry.unwrap().path()));
    let pieces = Vec::from_iter(files.iter().filter(|file| file.to_string_lossy().contains(".safetensors.rank-")));
    assert_eq!((pieces.len(), files.len()), (3 * world.count(), 3 * world.count() + 4), "{files:?}");
    let largest = pieces.iter().map(|file| file.metadata().unwrap().len() as usize).max().unwrap();
    assert!(largest < 3 * size_of::<f32>() * model.graph.parameter_count() / world.count() * 5 / 4);
    let latest = checkpoints.list()?.pop().unwrap();
    assert_eq!(WeightFile::open(&latest)?.get("table")?, session.weights().get("table")?);

    // The resumed run goes on bit for bit.
    let mut resumed = build()?;
    assert_eq!(checkpoints.resume(&mut resumed)?, Some(3));
    for each in [&mut session, &mut resumed] {
        each.forward(&samples(4, 0..2).feed(&model))?.backward()?.update()?;
    }
    assert_eq!(resumed.weights().get("table")?, session.weights().get("table")?);

    let of_last_rank = |main: &std::path::Path| {
        let start = format!("{}.rank-{}-", main.display(), world.count() - 1);
        pieces.iter().find(|file| file.to_string_lossy().starts_with(&start)).unwrap()
    };
    let (piece, older) = (of_last_rank(&latest), of_last_rank(&checkpoints.list()?[0]));
    let faults: [(&dyn Fn() -> std::io::Result<()>, _); 3] = [
        (&|| std::fs::File::options().write(true).open(piece)?.set_len(999), "checksum is wrong"),
        (&|| std::fs::copy(older, piece).map(drop), "not the file that was saved"),
        (&|| std::fs::remove_file(piece), "which is missing"),
    ];
    for (fault, message) in faults {
        world.barrier()?;
        (world.rank() == 0).then(|| fault().unwrap());
        world.barrier()?;
        assert_fails(checkpoints.resume::<usize>(&mut resumed), message);
        assert_eq!(resumed.steps(), 5);
    }
    folder.remove()
}
