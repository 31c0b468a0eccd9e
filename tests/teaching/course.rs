//! Holds each page of the course to its program.
//!
//! A `rust` block has excerpts of the lesson's code, and the `text` block is what the lesson prints. Fractions may
//! differ, as they do between processors, so each lesson states the conclusions of its page with `claim`.
//!
//! To write the outputs and the pictures again: `COURSE=overwrite cargo test --test teaching`

use std::fs;

use crate::page::{self, read};
use crate::programs::{example, folder, run};

fn lessons() -> Vec<String> {
    Vec::from_iter(page::stems("docs/course", ".md").into_iter().filter(|name| name != "README"))
}

#[test]
fn each_page_shows_what_its_program_prints_and_draws() {
    let (folder, mut faults) = (folder("course"), Vec::new());
    for name in lessons() {
        let (path, number) = (format!("docs/course/{name}.md"), name[..2].trim_start_matches('0'));
        let (written, picture) = (read(&path), format!("pictures/{name}.svg"));
        assert!(
            written.contains(&format!("cargo run --example course -- {number}\n")),
            "{path} must say how to run it"
        );
        assert!(written.contains(&format!("]({picture})")), "{path} must show its picture");

        let lesson = run(example("course").arg(number).current_dir(&folder));
        if !lesson.succeeded || !lesson.stderr.is_empty() {
            faults.push(format!("{name} says\n{}", lesson.stderr));
            continue;
        }
        faults.extend(page::compare_outputs(&path, &[lesson.stdout]));

        let (kept, drawn) = (format!("docs/course/{picture}"), read(folder.join(format!("target/course/{name}.svg"))));
        assert!(!drawn.contains("NaN") && drawn.len() < 40_000, "{name} must draw a small picture of finite values");
        if page::is_overwriting() {
            fs::write(kept, drawn).unwrap();
        } else if labels(&read(&kept)) != labels(&drawn) {
            faults.push(format!("{kept} is out of date: the lesson now draws {:?}", labels(&drawn)));
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

/// The texts of a picture, but for the numbers, which depend on the processor.
fn labels(svg: &str) -> Vec<&str> {
    let texts = svg.split("</text>").filter_map(|before| before.rsplit_once('>')).map(|(_, text)| text.trim());
    texts.filter(|text| text.parse::<f64>().is_err()).collect()
}

#[test]
fn each_page_shows_only_code_that_its_program_has() {
    let shared = read("examples/course/fashion.rs");
    for name in lessons() {
        let (written, own) =
            (read(format!("docs/course/{name}.md")), read(format!("examples/course/{}.rs", &name[3..])));
        let listings = page::blocks(&written).into_iter().filter(|(language, _)| *language == Some("rust"));
        for code in listings.flat_map(|(_, listing)| listing.split("\n\n")) {
            let is_in = |source: &str| !page::places(source, &Vec::from_iter(code.lines())).is_empty();
            assert!(is_in(&own) || is_in(&shared), "{name}.md shows code that its program does not have:\n{code}");
        }
    }
}

#[test]
fn the_program_and_the_contents_list_every_lesson() {
    assert_eq!(Vec::from_iter(run(&mut example("course")).stdout.lines()), lessons());
    assert_eq!(page::stems("docs/course/pictures", ".svg"), lessons());
    let contents = read("docs/course/README.md");
    for name in lessons() {
        assert!(contents.contains(&format!("]({name}.md)")), "the course's contents lack {name}");
    }
    let unknown = run(example("course").arg("17"));
    assert!(!unknown.succeeded && unknown.stderr.contains("there is no such lesson"), "{unknown:?}");
}

#[test]
fn the_book_has_every_page() {
    let summary = read("docs/SUMMARY.md");
    for folder in ["", "course/", "course/answers/"] {
        for name in page::stems(&format!("docs/{folder}"), ".md").into_iter().filter(|name| name != "SUMMARY") {
            assert!(summary.contains(&format!("]({folder}{name}.md)")), "docs/SUMMARY.md lacks {folder}{name}.md");
        }
    }
}
