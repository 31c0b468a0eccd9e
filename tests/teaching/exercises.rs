//! Each exercise fails as it is given, with the message that its answer's page shows, and passes with its answer.
//!
//! A lesson's answers are on one page. Each has a heading with the exercise's name, a `text` block with the message, and a
//! `diff` block that solves it. Linking takes most of a compiler's time, so all that compiles is linked into two programs.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::compiler::rustc;
use crate::page::{self, read};
use crate::programs::{CRATES, Run, example, folder, run};

struct Exercise {
    name: String,
    given: String,
    solved: String,
}

/// The exercises in order, each with the answer that its page has.
fn exercises() -> Vec<Exercise> {
    let exercise = |name: String| {
        let (given, answers) = (read(format!("examples/exercises/tasks/{name}.rs")), read(answers_page(&name)));
        let section = answers.split("\n## ").find(|section| section.starts_with(&format!("`{name}`\n")));
        let blocks = page::blocks(section.unwrap_or_else(|| panic!("{name} has no answer")));
        let diffs = blocks.into_iter().filter(|(language, _)| *language == Some("diff"));
        let solved = diffs.fold(given.clone(), |source, (_, diff)| page::apply(&source, diff));
        Exercise { name, given, solved }
    };
    page::stems("examples/exercises/tasks", ".rs").into_iter().map(exercise).collect()
}

fn answers_page(exercise: &str) -> String {
    format!("docs/course/answers/{}.md", &exercise[..2])
}

/// Puts an exercise where a reader has it, and returns its path inside the folder.
fn write(folder: &Path, name: &str, source: &str) -> String {
    let file = format!("exercises/{name}.rs");
    fs::create_dir_all(folder.join("exercises")).unwrap();
    fs::write(folder.join(&file), source).unwrap();
    file
}

/// Links these sources into one program, which runs the one that its argument names.
fn link<'a>(folder: &Path, sources: impl Iterator<Item = (&'a String, &'a String)>) -> PathBuf {
    let (mut modules, mut arms) = (String::new(), String::new());
    for (name, source) in sources {
        let file = write(folder, name, &format!("{source}pub fn start() -> Result<()> {{ main() }}"));
        modules += &format!("#[path = {file:?}] mod exercise_{name};\n");
        arms += &format!("{name:?} => exercise_{name}::start(),\n");
    }
    let choice = format!("match &*std::env::args().nth(1).unwrap() {{ {arms} _ => unreachable!() }}");
    fs::write(folder.join("all.rs"), format!("{modules}fn main() -> slotgrad::Result<()> {{ {choice} }}")).unwrap();
    let compiled = run(rustc(&CRATES).arg("all.rs").current_dir(folder));
    assert!(compiled.succeeded, "{}", compiled.stderr);
    folder.join(format!("all{EXE_SUFFIX}"))
}

/// Runs one exercise of a linked program. As in the checker, a warning makes it fail.
fn start(program: &Path, name: &str) -> Run {
    run(Command::new(program).arg(name).env("SLOTGRAD_WARNINGS", "deny"))
}

/// Of the compiler's report, the errors and the notes that the library wrote. The rest changes with the compiler.
fn compile_error(report: &str) -> String {
    let is_ours = |line: &&str| match line.trim_start().strip_prefix("= note: ") {
        Some(note) => {
            let others = ["required ", "this error originates", "the full name", "consider using", "expected "];
            !others.iter().any(|start| note.starts_with(start))
        }
        None => line.starts_with("error") && !line.starts_with("error: aborting"),
    };
    report.lines().filter(is_ours).map(|line| line.trim_start().replace("= note", "  = note") + "\n").collect()
}

/// What a program says as it fails, without the lines that Rust puts around a panic.
fn run_error(report: &str) -> String {
    let is_ours =
        |line: &&str| !(line.is_empty() || line.starts_with("thread '") || line.starts_with("note: run with"));
    report.lines().filter(is_ours).map(|line| format!("{line}\n")).collect()
}

#[test]
fn each_exercise_fails_as_given_with_the_message_on_its_page() {
    let (folder, exercises) = (folder("exercises-given"), exercises());
    let compiles = |exercise: &&Exercise| !exercise.given.starts_with("// Make it compile");
    let program = link(&folder, exercises.iter().filter(compiles).map(|exercise| (&exercise.name, &exercise.given)));
    let message = |exercise: &Exercise| {
        let Exercise { name, given, .. } = exercise;
        let Run { succeeded, stderr, .. } = match compiles(&exercise) {
            true => start(&program, name),
            false => run(rustc(&CRATES).args([&write(&folder, name, given), "--emit=metadata"]).current_dir(&folder)),
        };
        assert!(!succeeded, "{name} does not fail as it is given");
        if compiles(&exercise) { run_error(&stderr) } else { compile_error(&stderr) }
    };
    let mut faults = Vec::new();
    for lesson in exercises.chunk_by(|a, b| a.name[..2] == b.name[..2]) {
        faults
            .extend(page::compare_outputs(&answers_page(&lesson[0].name), &Vec::from_iter(lesson.iter().map(message))));
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn each_exercise_passes_with_its_answer() {
    let exercises = exercises();
    let sources = exercises.iter().map(|exercise| (&exercise.name, &exercise.solved));
    let program = link(&folder("exercises-solved"), sources);
    for Exercise { name, .. } in &exercises {
        let solved = start(&program, name);
        assert!(solved.succeeded, "{name} fails with its answer:\n{}", solved.stderr);
    }
}

#[test]
fn each_lesson_sets_its_exercises_and_points_to_their_answers() {
    let names = page::stems("examples/exercises/tasks", ".rs");
    for lesson in page::stems("docs/course/pictures", ".svg") {
        let (written, number) = (read(format!("docs/course/{lesson}.md")), &lesson[..2]);
        assert!(written.contains(&format!("](answers/{number}.md)")), "{lesson} does not point to its answers");
        for name in names.iter().filter(|name| name.starts_with(number)) {
            assert!(written.contains(&format!("/tasks/{name}.rs)")), "{lesson} does not set {name}");
        }
    }
}

#[test]
fn the_checker_stops_at_the_first_exercise_that_is_not_solved() {
    let (folder, exercises) = (folder("exercises-checked"), exercises());
    let check = |arguments: &[&str]| run(example("exercises").args(arguments).current_dir(&folder));
    let (first, second) = (&exercises[0], &exercises[1]);

    let fresh = check(&[]);
    assert!(!fresh.succeeded && fresh.stderr.contains("error[E"), "{fresh:?}");
    assert!(
        fresh.stdout.contains(&format!("0 of {} are solved. Edit exercises/{}.rs", exercises.len(), first.name)),
        "{fresh:?}"
    );

    // The second exercise compiles, and fails when it runs.
    let file = write(&folder, &first.name, &first.solved);
    let half = check(&["1"]);
    assert!(!half.succeeded && half.stderr.contains("the weight should be 3"), "{half:?}");
    assert!(half.stdout.contains(&format!("1 of 2 are solved. Edit exercises/{}.rs", second.name)), "{half:?}");

    // What has passed is not compiled again, until it changes. If it ran, the unknown instruction set would stop it.
    let again = run(example("exercises").arg("1a").current_dir(&folder).env("SLOTGRAD_ISA", "none of them"));
    assert!(again.succeeded && again.stdout.contains("1 of 1 are solved"), "{again:?}");
    fs::remove_file(folder.join(&file)).unwrap();
    assert!(!check(&["01a"]).succeeded && read(folder.join(file)) == first.given);

    let warned = check(&["11b_pixels"]);
    assert!(!warned.succeeded && warned.stderr.contains("a denied warning"), "{warned:?}");

    let unknown = check(&["17"]);
    assert!(!unknown.succeeded && unknown.stderr.contains("There is no exercise `17`"), "{unknown:?}");
}
