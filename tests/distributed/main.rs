//! One rank of a job on MPI. `.ci/mpi` starts it with `mpirun`.
//!
//! With no argument it runs all scenarios, and with some of their names only those. `fail HOW FOLDER` trains until the
//! last rank fails in that way, and `resume FOLDER` finishes that run with a pipeline.

mod scenarios;

use std::process::Command;

use scenarios::models::{self, BATCH, Batches};
use slotgrad::checkpoint::Checkpoints;
use slotgrad::data::Loader;
use slotgrad::distributed::Ranks;
use slotgrad::prelude::*;
use slotgrad::train::Trainer;
use slotgrad::{Error, ErrorKind};

const STEPS: u64 = 12;
const FATAL_STEP: u64 = 7;

fn main() -> Result<()> {
    let (arguments, world) = (Vec::from_iter(std::env::args().skip(1)), Ranks::world()?);
    let names = match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["fail", how, folder] => return train(Some(how), folder),
        ["resume", folder] => return train(None, folder),
        names => names.to_vec(),
    };
    assert!(world.count() > 1, "start this with `mpirun`");
    macro_rules! listed {
        ($($name:ident)*) => { [$((stringify!($name), scenarios::$name as fn() -> Result<()>)),*] };
    }
    let all = scenarios::each!(listed);
    assert!(names.iter().all(|name| all.iter().any(|(own, _)| own == name)), "one of {names:?} is no scenario");
    for (name, scenario) in all.into_iter().filter(|(name, _)| names.is_empty() || names.contains(name)) {
        scenario()?;
        if world.rank() == 0 {
            println!("{name} on {} ranks: ok", world.count());
        }
    }
    Ok(())
}

fn train(failure: Option<&str>, folder: &str) -> Result<()> {
    let (model, world) = (models::perceptron(), Ranks::world()?);
    let (settings, loader) = (model.training(Adam::new(0.01).eps(1e-3)), Loader::new(Batches(50), BATCH).shuffle(1));
    let parallel = if failure.is_some() { Parallel::data().shard_weights() } else { Parallel::pipeline(world.count()) };
    let mut session = settings.clone().parallel(parallel).build()?;
    let trainer = Trainer::for_steps(STEPS).checkpoints(Checkpoints::new(folder)).checkpoint_every(1);
    trainer.fit(&mut session, &loader, |session, batch| {
        let is_due = session.steps() == FATAL_STEP && world.rank() + 1 == world.count();
        let step = session.forward(&batch.feed(&model))?.backward()?;
        let signal = |name| Command::new("sh").arg("-c").arg(format!("kill -{name} {}", std::process::id())).status();
        match failure.filter(|_| is_due) {
            Some("killed") => _ = signal("KILL"),
            Some("stuck") => loop {
                std::thread::park();
            },
            Some("panics") => panic!("the last rank panics"),
            Some("exits") => std::process::exit(0),
            Some(_) => return Err(Error::new(ErrorKind::Io, "the last rank cannot read its data")),
            None => {}
        }
        step.update()
    })?;
    let mut alone = settings.build()?;
    Trainer::for_steps(STEPS)
        .quiet()
        .fit(&mut alone, &loader, |alone, batch| alone.forward(&batch.feed(&model))?.backward()?.update())?;
    models::assert_weights(&session, &alone);
    Ok(())
}
