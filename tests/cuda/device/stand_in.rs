//! What only the stand-in can show: its counters. Each case is a process of its own.
//!
//! `.ci/cuda` runs these with `--include-ignored`. The stand-in is a set of Linux libraries, and so is what is used here
//! to load and to hide them.
#![cfg(target_os = "linux")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::process::Command;
use std::{env, fs};

use slotgrad::data::{Loader, StoredArray};
use slotgrad::prelude::*;
use slotgrad::session::Report;
use slotgrad::train::Trainer;

use crate::device::gpu;
use crate::models::{LARGEST_BATCH, Model};

/// The output of the test `name`, run alone with these variables.
pub fn alone(name: &str, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    let done = command.args([name, "--exact", "--include-ignored", "--nocapture"]).env("ALONE", "1");
    let done = done.envs(variables.iter().copied()).output().unwrap();
    let output = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
    assert!(done.status.success() && output.contains("1 passed"), "{output}");
    output
}

pub fn is_alone() -> bool {
    env::var_os("ALONE").is_some()
}

/// A function of the stand-in's driver.
fn function(name: &CStr) -> *mut c_void {
    unsafe extern "C" {
        fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    }
    // SAFETY: both names are C strings.
    let found = unsafe { dlsym(dlopen(c"libcuda.so".as_ptr(), 1), name.as_ptr()) };
    assert!(!found.is_null(), "this is not the stand-in");
    found
}

fn all_counters() -> [u64; 8] {
    let mut all = [0; 8];
    // SAFETY: it has this type, and writes eight counters.
    unsafe { transmute::<*mut c_void, extern "C" fn(*mut u64)>(function(c"standInCounters"))(all.as_mut_ptr()) };
    all
}

/// What other processes could allocate.
pub fn free_bytes() -> u64 {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it has this type, and writes two sizes.
    let status = unsafe {
        transmute::<*mut c_void, extern "C" fn(*mut u64, *mut u64) -> c_int>(function(c"cuMemGetInfo_v2"))(
            &mut free, &mut total,
        )
    };
    assert_eq!(status, 0);
    free
}

/// Direct launches, graph launches, waits for a stream, and live allocations.
fn counters() -> [u64; 4] {
    let all = all_counters();
    [all[0] + all[7], all[1], all[2], all[5]]
}

/// Waits for a stream or an event, and direct copies to the host.
fn waits() -> u64 {
    all_counters()[2..5].iter().sum()
}

fn during(work: impl FnOnce() -> Result<()>) -> Result<[u64; 4]> {
    let before = counters();
    work()?;
    let after = counters();
    Ok(std::array::from_fn(|at| after[at].wrapping_sub(before[at])))
}

#[test]
#[ignore = "needs the stand-in"]
fn a_step_is_three_graphs_and_the_host_does_not_wait() -> Result<()> {
    if !is_alone() {
        alone("stand_in::a_step_is_three_graphs_and_the_host_does_not_wait", &[]);
        return Ok(());
    }
    let (model, device) = (Model::convolutional(), gpu());
    let data = model.data(0, LARGEST_BATCH);
    let steps = |session: &mut Session, count| (0..count).try_for_each(|_| model.step(session, &data).map(drop));
    // The first session also makes what all sessions share.
    steps(&mut model.settings(&device).build()?, 3)?;
    let leaked = during(|| {
        let mut session = model.settings(&device).build()?;
        steps(&mut session, 3)?;
        // Beside the graphs, the states are loaded, checked in three launches and committed, the loss and its denominator
        // are checked, and the figures are gathered.
        assert_eq!(during(|| steps(&mut session, 10))?, [80, 30, 0, 0]);
        Ok(())
    })?[3];
    assert_eq!(leaked, 0);

    let update = |layers: usize| {
        let g = GraphBuilder::new();
        let weights = (0..layers).map(|layer| g.weight(format!("w{layer}"), [5000], Init::constant(1.0)).sum_all());
        let loss = weights.reduce(|a, b| a + b).unwrap().output();
        let settings = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.1)).optimizations(&[]);
        let mut session =
            settings.group(|name, _| name.ends_with('1'), Sgd::new(0.1)).device(device.clone()).build()?;
        let step = session.forward(&Feed::new())?.backward()?;
        during(|| step.update().map(drop)).map(|[launches, ..]| launches)
    };
    assert_eq!((update(2)?, update(30)?), (7, 7), "the launches of an update do not depend on the number of weights");
    Ok(())
}

#[test]
#[ignore = "needs the stand-in"]
fn the_trainer_waits_no_more_than_a_loop_that_reads_no_report() -> Result<()> {
    if !is_alone() {
        alone("stand_in::the_trainer_waits_no_more_than_a_loop_that_reads_no_report", &[]);
        return Ok(());
    }
    let (model, device) = (Model::attentive(), gpu());
    let (data, loader) = (model.data(0, 8), Loader::new(StoredArray::from(vec![0f32; 12]).rows::<f32>(), 1));
    // How often the host has waited before each of 12 steps.
    let count = |run: &dyn Fn(&mut Session, &mut dyn FnMut(&mut Session) -> Result<Report>) -> Result<()>| {
        let (mut session, mut counts) = (model.settings(&device).build()?, Vec::new());
        (0..3).try_for_each(|_| model.step(&mut session, &data)?.loss().map(drop))?;
        let before = waits();
        run(&mut session, &mut |session| {
            counts.push(waits() - before);
            model.step(session, &data)
        })?;
        Result::<_>::Ok(counts)
    };
    let trainer = || Trainer::for_epochs(1).log_every(1).quiet();
    let fitted = count(&|session, step| trainer().fit(session, &loader, |session, _| step(session)).map(drop))?;
    let unread = count(&|session, step| (0..12).try_for_each(|_| step(session).map(drop)))?;
    let read = count(&|session, step| (0..12).try_for_each(|_| step(session)?.loss().map(drop)))?;
    assert_eq!(fitted, unread);
    assert!(fitted.iter().zip(&read).skip(1).all(|(fitted, read)| fitted < read), "{fitted:?} against {read:?}");
    Ok(())
}

#[test]
#[ignore = "needs the stand-in"]
fn compiled_kernels_are_kept_on_disk_and_a_damaged_file_is_made_again() -> Result<()> {
    const NAME: &str = "stand_in::compiled_kernels_are_kept_on_disk_and_a_damaged_file_is_made_again";
    if is_alone() {
        let g = GraphBuilder::new();
        let y = g.constant((crate::common::Batch.of(2),), &[1i64, 0]).one_hot(crate::common::Class.of(2)).output();
        assert_eq!(*Session::inference(g.build()?).device(gpu()).build()?.predict(&Feed::new(), y)?, [0., 1., 1., 0.]);
        return Ok(());
    }
    let folder = env::temp_dir().join(format!("slotgrad-kernels-{}", std::process::id()));
    let files = || {
        alone(NAME, &[("SLOTGRAD_KERNEL_CACHE", folder.to_str().unwrap())]);
        let paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        std::collections::BTreeMap::from_iter(
            paths.map(|path| (path.clone(), path.metadata().unwrap().modified().unwrap())),
        )
    };
    let first = files();
    assert_eq!(first, files(), "nothing is compiled twice");
    let file = first.keys().next().expect("a file has been written");
    let mut bytes = fs::read(file).unwrap();
    let (at, whole) = (bytes.len() - 100, bytes.clone());
    bytes[at] ^= 1;
    fs::write(file, bytes).unwrap();
    files();
    assert!(fs::read(file).unwrap() == whole);
    fs::remove_dir_all(folder).unwrap();
    Ok(())
}
