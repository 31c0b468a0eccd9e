//! A page of the course: its blocks of code, the changes that its diffs describe, and the outputs that it shows.

use std::path::Path;
use std::{env, fs};

pub fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display())).replace("\r\n", "\n")
}

/// The names of the folder's files that have this extension, without it and in order.
pub fn stems(folder: &str, extension: &str) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut stems = Vec::from_iter(names.filter_map(|name| name.strip_suffix(extension).map(str::to_owned)));
    stems.sort();
    stems
}

/// Whether the pages are to be written again, and not compared.
pub fn is_overwriting() -> bool {
    env::var("COURSE").is_ok_and(|value| value == "overwrite")
}

/// The language and the text of each fenced block, and the prose around them, whose language is `None`.
pub fn blocks(page: &str) -> Vec<(Option<&str>, &str)> {
    let block = |(position, part)| match position % 2 {
        0 => (None, part),
        _ => str::split_once(part, '\n').map(|(language, text)| (Some(language), text)).unwrap(),
    };
    page.split("```").enumerate().map(block).collect()
}

/// Where these lines stand together in the source, however they are indented.
pub fn places(source: &str, lines: &[&str]) -> Vec<usize> {
    let source = Vec::from_iter(source.lines().map(str::trim));
    let matches = |window: &[&str]| window.iter().copied().eq(lines.iter().map(|line| line.trim()));
    source.windows(lines.len()).enumerate().filter(|(_, window)| matches(window)).map(|(at, _)| at).collect()
}

/// The source with the `-` lines of the diff replaced by its `+` lines.
pub fn apply(source: &str, diff: &str) -> String {
    let marked = |mark| Vec::from_iter(diff.lines().filter_map(|line| line.strip_prefix(mark)));
    let (removed, added) = (marked("- "), marked("+ "));
    let [at] = places(source, &removed)[..] else { panic!("the exercise must have the `-` lines once:\n{diff}") };
    let mut lines = Vec::from_iter(source.lines().map(str::to_owned));
    let indent = " ".repeat(lines[at].len() - lines[at].trim_start().len());
    lines.splice(at..at + removed.len(), added.iter().map(|line| format!("{indent}{line}")));
    lines.join("\n") + "\n"
}

/// Compares the page's `text` blocks with these outputs, and returns a complaint for each that differs.
pub fn compare_outputs(path: &str, outputs: &[String]) -> Vec<String> {
    let (written, mut outputs) = (read(path), outputs.iter());
    let (mut fresh, mut faults) = (String::new(), Vec::new());
    for (language, shown) in blocks(&written) {
        let actual = match language {
            Some("text") => outputs.next().unwrap_or_else(|| panic!("{path} shows an output that nothing gives")),
            _ => shown,
        };
        if stable_words(actual) != stable_words(shown) {
            faults.push(format!("{path} shows\n{shown}but the reader gets\n{actual}"));
        }
        fresh += &language.map_or(actual.to_owned(), |language| format!("```{language}\n{actual}```"));
    }
    assert_eq!(outputs.next(), None, "{path} lacks a `text` block for an output");
    if is_overwriting() {
        fs::write(path, fresh).unwrap();
        faults.clear();
    }
    faults
}

/// The words that are the same on every processor. Each fraction becomes `#`, and sampled text is left out.
fn stable_words(text: &str) -> Vec<&str> {
    let lines = text.lines().map(|line| if line.starts_with("sampled:") { "sampled:" } else { line });
    let words = lines.flat_map(|line| line.split(|letter: char| letter.is_whitespace() || "[](),".contains(letter)));
    let is_fraction = |word: &str| word.contains('.') && word.trim_end_matches([':', ';']).parse::<f64>().is_ok();
    words.filter(|word| !word.is_empty()).map(|word| if is_fraction(word) { "#" } else { word }).collect()
}
