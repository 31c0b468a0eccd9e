//! One mistake: its program, the program with the fix, and what the compiler said.

use crate::read;

const MARK: &str = " //~ ";
const MOST_LINES: usize = 30;
const MOST_CHANGED_LINES: usize = 4;

pub struct Case {
    name: &'static str,
    wrong: String,
    right: String,
    diagnostic: String,
}

impl Case {
    pub fn load(name: &'static str) -> Self {
        let [wrong, right, diagnostic] = [("fail", "rs"), ("pass", "rs"), ("fail", "stderr")]
            .map(|(kind, extension)| read(format!("ui-tests/{kind}/{name}.{extension}")));
        Self { name, wrong, right, diagnostic }
    }

    /// Where the program with the mistake lies.
    pub fn path(&self) -> String {
        format!("ui-tests/fail/{}.rs", self.name)
    }

    /// The number of the marked line, and the message expected there.
    fn mark(&self) -> (usize, &str) {
        let marked = (1..).zip(self.wrong.lines()).find_map(|(number, line)| Some((number, line.split_once(MARK)?.1)));
        marked.unwrap_or_else(|| panic!("{}: no line has `//~`", self.name))
    }

    /// A fault if no error in the compiler's output has the expected message.
    pub fn silence(&self, output: &str) -> Option<String> {
        let is_said = output.lines().any(|line| line.starts_with("error") && line.contains(self.mark().1));
        (!is_said).then(|| format!("{}: the message after `//~` is missing from\n{output}", self.name))
    }

    /// Each way in which the case or its message falls short.
    pub fn faults(&self) -> Vec<String> {
        let (Self { name, diagnostic, .. }, (line, expected)) = (self, self.mark());
        let lines = Vec::from_iter(diagnostic.lines());
        let reports = lines.iter().filter(|line| line.starts_with("error") || line.starts_with("warning")).count();
        let place = lines.iter().find(|line| line.trim_start().starts_with("-->"));
        // The compiler owns the wording of moves, borrows, and unknown methods and fields.
        let is_ours = lines[0].starts_with("error[E0277]") || lines[0].starts_with("error:");
        let has_note = |line: &str| line.trim_start_matches([' ', '=']).starts_with("note: ") && line.starts_with(' ');
        let has_fix = lines.iter().any(|line| has_note(line) && !line.contains("note: required"));
        let quotes_standard_library = diagnostic.contains("$RUST") || diagnostic.contains("/rustc/");
        let rules = [
            (reports == 1, "there must be one error, and nothing else"),
            (lines[0].contains(expected), "the first line must have the message after `//~`"),
            (!lines[0].contains("trait") && !lines[0].contains("type mismatch"), "the first line must be plain"),
            (place.is_some_and(|place| place.contains(&format!("{name}.rs:{line}:"))), "it must point at the mark"),
            (has_fix || !is_ours, "a note must give the fix"),
            (lines.len() <= MOST_LINES, "it is too long"),
            (!quotes_standard_library, "it must not quote the standard library"),
            ((1..=MOST_CHANGED_LINES).contains(&self.fix().len()), "the twin must differ by the fix alone"),
        ];
        rules.iter().filter(|(holds, _)| !holds).map(|(_, rule)| format!("{name}: {rule}")).collect()
    }

    /// The lines that only one of the two programs has at their place, as a diff shows them.
    fn fix(&self) -> Vec<String> {
        let wrong = Vec::from_iter(self.wrong.lines().map(|line| line.split_once(MARK).map_or(line, |(code, _)| code)));
        let right = Vec::from_iter(self.right.lines());
        let (mut wrong, mut right, mut changes) = (&wrong[..], &right[..], Vec::new());
        while !(wrong.is_empty() && right.is_empty()) {
            // The nearest pair of equal lines, or else the ends.
            let pairs = (0..wrong.len()).flat_map(|removed| (0..right.len()).map(move |added| (removed, added)));
            let equal = pairs.filter(|&(removed, added)| wrong[removed] == right[added]);
            let (removed, added) = equal.min_by_key(|(old, new)| old + new).unwrap_or((wrong.len(), right.len()));
            changes.extend(wrong[..removed].iter().map(|line| format!("- {}", line.trim())));
            changes.extend(right[..added].iter().map(|line| format!("+ {}", line.trim())));
            (wrong, right) = (wrong.get(removed + 1..).unwrap_or(&[]), right.get(added + 1..).unwrap_or(&[]));
        }
        changes
    }

    /// The case's section of the catalogue. It leaves out the notes that quote the library's bounds.
    pub fn entry(&self) -> String {
        let title = self.wrong.lines().next().unwrap_or_default().trim_start_matches("// ");
        let message = self.diagnostic.lines().take_while(|line| !line.starts_with("note: required"));
        let message = message.filter(|line| !line.contains("= help: the trait") && !line.contains("= note: required"));
        let message = Vec::from_iter(message.map(|line| line.split_once(MARK).map_or(line, |(code, _)| code)));
        let (number, message, fix) = (&self.name[1..3], message.join("\n"), self.fix().join("\n"));
        format!("\n### {number}. {title}\n\n```text\n{message}\n```\n\n```diff\n{fix}\n```\n")
    }
}
