//! Checks your solutions to the exercises of the course in docs/course, one by one, and stops at the first that fails.
//!
//! It copies the exercises from `tasks/` into the folder `exercises`, where you edit them. An exercise is solved when it
//! compiles, and runs without an error or a warning of the library.

mod compiler;

use std::env::consts::EXE_EXTENSION;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{fs, io};

use clap::Parser;
use serde_json::Value;

/// Checks your solutions to the exercises of the course, and stops at the first that fails.
#[derive(Parser)]
struct Options {
    /// Checks only the exercises of one lesson, such as `5`, or only one exercise, such as `5a`
    only: Option<String>,
    /// The folder of your solutions. To start an exercise afresh, delete its file there
    #[arg(long, value_name = "FOLDER", default_value = "exercises")]
    folder: PathBuf,
}

fn main() -> io::Result<ExitCode> {
    let options = Options::parse();
    let mut names = hand_out(&options.folder)?;
    if let Some(only) = &options.only {
        names.retain(|name| is_chosen(name, only));
        if names.is_empty() {
            eprintln!("There is no exercise `{only}`. Give a lesson, such as `5`, or an exercise, such as `5a`.");
            return Ok(ExitCode::FAILURE);
        }
    }

    let crates = compiler::build(&["exercises"])?;
    for (solved, name) in names.iter().enumerate() {
        if !passes(&options.folder, name, &crates)? {
            println!(
                "\n{solved} of {} are solved. Edit {}, and run this again.",
                names.len(),
                options.folder.join(name).display()
            );
            println!("The comment at its top says what to do. The answer is in docs/course/answers/{}.md.", &name[..2]);
            return Ok(ExitCode::FAILURE);
        }
        println!("solved: {name}");
    }
    println!("\n{0} of {0} are solved. Well done!", names.len());
    Ok(ExitCode::SUCCESS)
}

/// Copies each exercise that the folder lacks into it, and returns the names of all their files, in order.
fn hand_out(folder: &Path) -> io::Result<Vec<String>> {
    fs::create_dir_all(folder.join(".checked"))?;
    let mut names = Vec::new();
    for task in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/exercises/tasks"))? {
        let task = task?;
        let name = task.file_name().to_string_lossy().into_owned();
        if name.starts_with(|first: char| first.is_ascii_digit()) && name.ends_with(".rs") {
            if !folder.join(&name).exists() {
                fs::write(folder.join(&name), fs::read(task.path())?)?;
            }
            names.push(name);
        }
    }
    names.sort();
    Ok(names)
}

/// A file such as `05a_early_stopping.rs` is chosen by its lesson, its letter or its name, with or without the 0.
fn is_chosen(name: &str, only: &str) -> bool {
    let mut spellings = [&name[..2], &name[..3], name.trim_end_matches(".rs"), name].into_iter();
    spellings.any(|spelling| spelling.trim_start_matches('0') == only.trim_start_matches('0'))
}

/// Compiles and runs an exercise, unless it has passed before and has not changed since.
fn passes(folder: &Path, name: &str, crates: &[Value]) -> io::Result<bool> {
    let (file, last_passed) = (folder.join(name), folder.join(".checked").join(name));
    let source = fs::read(&file)?;
    if fs::read(&last_passed).is_ok_and(|passed| passed == source) {
        return Ok(true);
    }
    let program = last_passed.with_extension(EXE_EXTENSION);
    if !compiler::rustc(crates).arg(&file).arg("-o").arg(&program).status()?.success() {
        return Ok(false);
    }
    let has_passed = Command::new(&program).env("SLOTGRAD_WARNINGS", "deny").status()?.success();
    fs::remove_file(program)?;
    if has_passed {
        fs::write(last_passed, source)?;
    }
    Ok(has_passed)
}
