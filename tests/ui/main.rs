//! The mistakes that do not compile.
//!
//! A case is a program in `ui-tests/fail`. Its first line is a title, and `//~` marks the line at which the error is
//! expected, with a part of the message. Its twin in `ui-tests/pass` differs only by the fix.
//!
//! With any compiler, each case must fail with the message after its mark. The whole messages are compared with their
//! snapshots only on the compiler that `ui-tests/compiler.txt` names, since any other words its own part differently.
//!
//! To write the snapshots and the messages in `docs/mistakes.md` again:
//! `TRYBUILD=overwrite cargo test --test ui -- --ignored`

mod case;
#[path = "../../examples/exercises/compiler.rs"]
mod compiler;
mod twins;

use std::path::Path;
use std::{env, fs, thread};

use case::Case;

const CATALOGUE: &str = "docs/mistakes.md";
const GENERATED: &str = "<!-- The rest of this page is generated from the snapshots in ui-tests/fail. -->\n";
const OVERWRITE: &str = "TRYBUILD=overwrite cargo test --test ui -- --ignored";

#[test]
fn each_mistake_is_refused_with_its_message() {
    let (cases, crates) = (cases(), compiler::build(&["exercises"]).unwrap());
    let compile = |case: &Case| {
        let mut rustc = compiler::rustc(&crates);
        rustc.args(["--emit=metadata", "--out-dir", env!("CARGO_TARGET_TMPDIR")]).arg(case.path());
        case.silence(&String::from_utf8_lossy(&rustc.output().unwrap().stderr))
    };
    let share = cases.len().div_ceil(thread::available_parallelism().map_or(1, usize::from));
    let faults = thread::scope(|scope| {
        let workers = cases.chunks(share).map(|own| scope.spawn(|| Vec::from_iter(own.iter().filter_map(compile))));
        Vec::from_iter(Vec::from_iter(workers).into_iter().flat_map(|worker| worker.join().unwrap()))
    });
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
#[ignore = "trybuild checks every dependency again, in a folder of its own: `.ci/run` runs it"]
fn each_message_equals_its_snapshot() {
    let (record, own) = ("ui-tests/compiler.txt", compiler::rustc(&[]).arg("--version").output().unwrap().stdout);
    let overwrites = env::var_os("TRYBUILD").is_some_and(|mode| mode == "overwrite");
    if overwrites {
        fs::write(record, own).unwrap();
    } else if read(record).as_bytes() != own {
        return eprintln!("nothing is compared, since the snapshots are those of {}", read(record));
    }
    trybuild::TestCases::new().compile_fail("ui-tests/fail/*.rs");
    if overwrites {
        fs::write(CATALOGUE, catalogue()).unwrap();
    }
}

#[test]
fn each_snapshot_is_one_error_that_teaches() {
    let faults = Vec::from_iter(cases().iter().flat_map(Case::faults));
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
    assert!(read(CATALOGUE) == catalogue(), "{CATALOGUE} is out of date: run `{OVERWRITE}`");
}

#[test]
fn each_case_has_a_twin_that_runs() {
    for folder in ["ui-tests/fail", "ui-tests/pass"] {
        let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names = Vec::from_iter(files.filter_map(|file| Some(file.strip_suffix(".rs")?.to_owned())));
        names.sort();
        assert_eq!(names, twins::NAMES, "{folder} differs from the list in tests/ui/twins.rs");
    }
}

fn cases() -> Vec<Case> {
    twins::NAMES.iter().map(|name| Case::load(name)).collect()
}

/// The page of mistakes, with an entry for each snapshot after its written part.
fn catalogue() -> String {
    let page = read(CATALOGUE);
    let (written, _) = page.split_once(GENERATED).expect("the catalogue marks its generated part");
    format!("{written}{GENERATED}{}", String::from_iter(cases().iter().map(Case::entry)))
}

fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display())).replace("\r\n", "\n")
}
