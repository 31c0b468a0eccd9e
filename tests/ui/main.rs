//! The mistakes that do not compile.
//!
//! A case is a program in `ui-tests/fail`. Its first line is a title, and `//~` marks the line at which the error is
//! expected, with a part of the message. Its twin in `ui-tests/pass` differs only by the fix.
//!
//! The whole messages are compared with their snapshots on the compiler that `ui-tests/compiler.txt` names. Any other
//! words its part differently, so there each case only has to fail with the message after its mark.
//!
//! To write the snapshots and the messages in `docs/mistakes.md` again: `TRYBUILD=overwrite cargo test --test ui`

mod case;
mod twins;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use case::Case;

const CATALOGUE: &str = "docs/mistakes.md";
const GENERATED: &str = "<!-- The rest of this page is generated: TRYBUILD=overwrite cargo test --test ui -->\n";

/// Tells a copy of this program to write the snapshots of the cases in the folder that it names.
const COPIES: &str = "SLOTGRAD_UI_COPIES";

#[test]
fn each_mistake_gives_one_error_that_teaches() {
    if let Some(folder) = env::var_os(COPIES) {
        return compile(Path::new(&folder));
    }
    let (recorded, own) = (Path::new("ui-tests"), compiler());
    let overwrites = env::var_os("TRYBUILD").is_some_and(|mode| mode == "overwrite");
    if overwrites {
        fs::write(recorded.join("compiler.txt"), &own).unwrap();
    }
    let fresh = (read(recorded.join("compiler.txt")) != own).then(|| compile_copies(recorded));
    if fresh.is_none() {
        compile(recorded);
    }
    let cases = Vec::from_iter(twins::NAMES.iter().map(|name| Case::load(recorded, name)));
    let mut faults = Vec::from_iter(cases.iter().flat_map(Case::faults));
    faults.extend(
        fresh.iter().flat_map(|folder| twins::NAMES.iter().filter_map(|name| Case::load(folder, name).silence())),
    );

    let page = read(CATALOGUE);
    let (written, generated) = page.split_once(GENERATED).expect("the catalogue marks its generated part");
    let entries = String::from_iter(cases.iter().map(Case::entry));
    if overwrites {
        fs::write(CATALOGUE, format!("{written}{GENERATED}{entries}")).unwrap();
    } else {
        assert!(generated == entries, "{CATALOGUE} is out of date: run `TRYBUILD=overwrite cargo test --test ui`");
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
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

fn compile(folder: &Path) {
    trybuild::TestCases::new().compile_fail(folder.join("fail/*.rs"));
}

/// Copies the cases, and writes their snapshots beside the copies. trybuild is told to by the environment, which is
/// safe to set only for a new process.
fn compile_copies(recorded: &Path) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ui-tests");
    fs::remove_dir_all(&folder).ok();
    let cases = twins::NAMES.iter().flat_map(|name| [format!("fail/{name}.rs"), format!("pass/{name}.rs")]);
    for file in cases.chain(["setup.rs".to_owned()]) {
        fs::create_dir_all(folder.join(&file).parent().unwrap()).unwrap();
        fs::copy(recorded.join(&file), folder.join(&file)).unwrap();
    }
    let mut writer = Command::new(env::current_exe().unwrap());
    writer.arg("each_mistake_gives").env(COPIES, &folder).env("TRYBUILD", "overwrite");
    let output = writer.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stderr, output.stdout].concat()));
    folder
}

fn compiler() -> String {
    let rustc = env::var_os("RUSTC").unwrap_or("rustc".into());
    String::from_utf8(Command::new(rustc).arg("--version").output().unwrap().stdout).unwrap()
}

fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display())).replace("\r\n", "\n")
}
