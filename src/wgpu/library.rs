//! The library's WGSL, of which a shader gets only what it uses.
//!
//! The files in `shaders/` hold declarations, with a blank line after each. Two things in them are not WGSL. A word in capitals is
//! replaced by what the dispatch has defined it as. A line that starts with `@each(i, N)` is repeated with each number below `N` in
//! place of `$i`, so that arrays are indexed by constants and stay in registers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

macro_rules! files {
    ($($name:literal),*) => {
        [$(include_str!(concat!("shaders/", $name, ".wgsl"))),*]
    };
}

/// A line that is to be repeated more often becomes a loop.
const MOST_UNROLLED: usize = 128;

/// Each declaration, by its name. That of a function ends in its parenthesis.
static DECLARATIONS: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
    let all = files![
        "attention",
        "copy",
        "faults",
        "functions",
        "index",
        "jobs",
        "lines",
        "loss",
        "norm",
        "numbers",
        "pool",
        "product",
        "random",
        "reduce",
        "sort"
    ];
    let declaration = |text: &str| {
        let code = String::from_iter(
            text.lines().filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]),
        );
        let (keyword, rest) = code.split_once(' ')?;
        let name = words(rest).next()?.0.to_owned() + if keyword == "fn" { "(" } else { "" };
        Some((name, code.clone()))
    };
    // A checkout on Windows may have other line ends.
    all.iter().flat_map(|file| Vec::from_iter(file.replace('\r', "").split("\n\n").filter_map(declaration))).collect()
});

/// Each word, with all the text up to the next.
fn words(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let (is_letter, mut rest) = (|own: char| own.is_alphanumeric() || own == '_', text);
    std::iter::from_fn(move || {
        let (word, after) = rest.split_at(rest.find(|own| !is_letter(own)).unwrap_or(rest.len()));
        let gap;
        (gap, rest) = after.split_at(after.find(is_letter).unwrap_or(after.len()));
        Some((word, gap)).filter(|_| !word.is_empty() || !gap.is_empty())
    })
}

/// The names that a text uses, as `DECLARATIONS` has them.
fn names(text: &str) -> impl Iterator<Item = String> {
    words(text).map(|(word, gap)| if gap.starts_with('(') { format!("{word}(") } else { word.to_owned() })
}

fn unrolled(line: &str) -> String {
    let parts = line.trim_start().strip_prefix("@each(").and_then(|rest| rest.split_once(") "));
    let Some(((name, count), statement)) =
        parts.and_then(|(head, statement)| Some((head.split_once(", ")?, statement)))
    else {
        return format!("{line}\n");
    };
    let (marker, count) =
        (format!("${name}"), count.trim_end_matches('u').parse().expect("the count has been defined"));
    if count > MOST_UNROLLED {
        return format!(
            "for (var {name} = 0u; {name} < {count}u; {name}++) {{ {} }}\n",
            unrolled(&statement.replace(&marker, name))
        );
    }
    (0..count).map(|number| unrolled(&statement.replace(&marker, &number.to_string()))).collect()
}

/// `text` and after it every declaration that it needs and does not have itself.
pub(super) fn complete(mut text: String, definitions: &BTreeMap<&'static str, String>) -> String {
    let all = Vec::from_iter(names(&text));
    let declares = |pair: &&[String]| ["fn", "const", "struct", "private", "workgroup"].contains(&&*pair[0]);
    let (mut known, mut wanted) =
        (BTreeSet::from_iter(all.windows(2).filter(declares).map(|pair| pair[1].clone())), all.clone());
    while let Some(name) = wanted.pop() {
        let Some(declaration) = DECLARATIONS.get(&name).filter(|_| known.insert(name)) else { continue };
        let defined = String::from_iter(
            words(declaration).flat_map(|(word, gap)| [definitions.get(word).map_or(word, String::as_str), gap]),
        );
        wanted.extend(names(&defined));
        text.extend(defined.lines().map(unrolled));
    }
    text
}
