//! Ranks as threads of the library's own unit tests, so that plain `cargo test` runs the scenarios without MPI.

#[path = "scenarios/mod.rs"]
mod scenarios;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::distributed::{buckets, first_uses};
use crate::prelude::*;
use crate::ranks::{Header, Ranks, Transport, threads};
use crate::{Error, ErrorKind, Result};
use scenarios::models::{self, samples};

/// A transport that notes the length of each sum of floats, in any group.
struct Counting(Arc<dyn Transport>, Arc<Mutex<Vec<usize>>>);

impl Transport for Counting {
    #[cfg(feature = "cuda")]
    fn watch(&self, work: &mut dyn FnMut()) {
        self.0.watch(work);
    }

    fn meet(&self, words: Header) -> Header {
        self.0.meet(words)
    }

    fn sum(&self, values: &mut [f32]) {
        self.1.lock().unwrap().push(values.len());
        self.0.sum(values);
    }

    fn sum_wide(&self, values: &mut [f64]) {
        self.0.sum_wide(values);
    }

    fn scatter_sum(&self, all: &[f32], own: &mut [f32], place: &dyn Fn(usize) -> Range<usize>) {
        self.0.scatter_sum(all, own, place);
    }

    fn broadcast(&self, bytes: &mut [u8], root: usize) {
        self.0.broadcast(bytes, root);
    }

    fn gather(&self, own: &[u8], all: &mut [u8], place: &dyn Fn(usize) -> Range<usize>) {
        self.0.gather(own, all, place);
    }

    fn split(&self, colour: usize) -> Arc<dyn Transport> {
        Arc::new(Self(self.0.split(colour), self.1.clone()))
    }
}

/// Runs `program` on so many ranks, and gives the lengths of the first one's sums.
fn launch(count: usize, program: impl Fn() -> Result<()> + Sync) -> Vec<usize> {
    let sums = Arc::<Mutex<Vec<usize>>>::default();
    let wrap = |rank, seat| if rank == 0 { Arc::new(Counting(seat, sums.clone())) } else { seat };
    threads::launch(count, Duration::from_secs(120), wrap, |_| program())
        .unwrap_or_else(|error| panic!("of {count}: {error}"));
    sums.lock().unwrap().clone()
}

/// These run here on four ranks only. `.ci/mpi` runs them on two and three, as it does all others.
const SLOW: [&str; 7] = [
    "a_model_of_three_times_a_ranks_memory_trains_within_its_prediction",
    "random_strategies_on_random_graphs_match_one_process",
    "the_search_finds_a_strategy_that_matches_one_process",
    "an_unchanged_model_is_split_layer_by_layer",
    "a_checkpoint_resumes_with_another_strategy",
    "a_pipeline_matches_one_process",
    "sharded_weights_match_one_process",
];

macro_rules! tests {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let fewest = if SLOW.contains(&stringify!($name)) { 4 } else { 2 };
            (fewest..=4).for_each(|count| _ = launch(count, scenarios::$name));
        }
    )*};
}

scenarios::each!(tests);

#[test]
fn gradients_are_summed_once_for_each_update_in_buckets() {
    let model = models::perceptron();
    let sums = launch(2, || {
        let mut session = model.training(Sgd::new(0.1)).parallel(Parallel::data().bucket_bytes(400)).build()?;
        let batch = samples(0, 0..4);
        let mut step = session.forward(&batch.feed(&model))?.backward()?;
        for _ in 0..3 {
            step = step.accumulate(&batch.feed(&model))?.backward()?;
        }
        step.update()?;
        let (engine, pass) = (&session.built.model.engine, session.built.model.passes.current());
        let (trained, uses) = (&engine.optimizers().updaters[0].weights, first_uses(session.built.model.graph()));
        let departure = pass.gradients_end(&buckets(&engine.executor.parameters, trained, &uses, 400)[0]);
        let backward = &pass.compiled().backward;
        assert!(departure < backward.end - 1, "{departure}: the first bucket waits for all of {backward:?}");
        Ok(())
    });
    assert_eq!(sums.iter().sum::<usize>(), model.graph.parameter_count());
    assert!((2..model.graph.weights().count()).contains(&sums.len()), "{sums:?}");
}

#[test]
fn a_transformer_block_needs_two_sums_in_each_pass() {
    let model = models::transformer();
    let sums = launch(2, || {
        let mut session = model.training(Sgd::new(0.1)).parallel(Parallel::tensor(2)).build()?;
        session.forward(&samples(0, 0..3).feed(&model))?.backward()?.update().map(drop)
    });
    // The one in the middle is for the gradient of what goes into the head, and the last for the norm.
    let (block, head) = (3 * models::SEQ * models::WIDTH, 3 * models::WIDTH);
    assert_eq!(sums, [block, block, head, block, block, 1]);
}

#[test]
fn ranks_that_go_different_ways_all_get_an_error() {
    launch(3, || {
        let world = Ranks::world()?;
        let outcome = if world.rank() == 1 { world.barrier() } else { world.sum(&mut [1.0]) };
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::Ranks && error.to_string().contains("rank 1 is at a barrier"), "{error}");
        assert!(world.barrier().unwrap_err().to_string().contains("cannot go on"));
        Ok(())
    });
    launch(2, || {
        let world = Ranks::world()?;
        assert!(world.sum(&mut vec![0.0; 1 + world.rank()]).unwrap_err().to_string().contains("other sizes"));
        Ok(())
    });
    launch(2, || {
        let model = models::perceptron();
        let mut session = model.training(Sgd::new(0.1)).parallel(Parallel::data()).build()?;
        session.set_rate(0.1 * session.ranks().rank() as f32)?;
        models::assert_fails(session.forward(&samples(0, 0..4).feed(&model))?.backward()?.update(), "learning rate");
        Ok(())
    });
}

#[test]
fn a_thread_that_fails_or_is_stuck_ends_the_job_with_the_first_error() {
    let failing = Ranks::on_threads(3, |ranks| match ranks.rank() {
        2 => Err(Error::new(ErrorKind::Io, "no data")),
        _ => ranks.barrier(),
    });
    models::assert_fails(failing, "rank 2: no data");
    let late = threads::launch(
        2,
        Duration::from_millis(50),
        |_, seat| seat,
        |ranks| {
            std::thread::sleep(Duration::from_millis(500) * ranks.rank() as u32);
            ranks.barrier()
        },
    );
    models::assert_fails(late, "rank 1 is stuck");
    models::assert_fails(Ranks::on_threads(0, |_| Ok(())), "give 1 to");
}

#[test]
fn collectives_of_threads_are_right_across_their_rounds() -> Result<()> {
    const LEN: usize = 900_001;
    let value = |rank: usize, at: usize| (at % 1000 + 1000 * rank) as f32;
    let program = |ranks: Ranks| {
        let (all, share) =
            (Vec::from_iter((0..LEN).map(|at| value(ranks.rank(), at))), ranks.share_of(ranks.rank(), LEN));
        let (mut own, mut sums, mut gathered) = (vec![0.0; share.len()], all.clone(), vec![0f32; LEN]);
        ranks.scatter_sum(0, &all, &mut own, LEN)?;
        ranks.gather(
            super::Tag::Operator,
            0,
            bytemuck::cast_slice(&own),
            bytemuck::cast_slice_mut(&mut gathered),
            LEN,
        )?;
        ranks.sum_floats(super::Tag::Operator, 0, &mut sums)?;
        assert!(gathered == sums && (0..LEN).all(|at| sums[at] == value(0, at) + value(1, at) + value(2, at)));
        Ok(())
    };
    Ranks::on_threads(3, program).map(drop)
}
