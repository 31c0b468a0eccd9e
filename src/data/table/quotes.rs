//! Telling the quotes that enclose a cell from those that are part of its text.
//!
//! The `csv` crate takes every quote right after a delimiter for the start of a quoted cell, and no other. In files that
//! people write, a quoted cell may follow a space, and a text may start with a quote that encloses nothing.

use std::ops::Range;

use super::records::{commonest, is_separator};

/// A quote at the start of a cell. The positions are bytes of the text.
pub(super) struct Opening {
    /// Where the spaces before it start.
    pub cell: usize,
    pub quote: usize,
    pub closing: Closing,
}

/// Where the quote that opens a cell is closed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Closing {
    /// The cell ends with a quote, which stands before this position.
    AtEnd(usize),
    /// More text follows the next quote on the same line, as in `"Best" prices`.
    Early,
    Never,
}

pub(super) fn openings(text: &str, delimiter: char) -> impl Iterator<Item = Opening> {
    let is_boundary = move |each: char| each == '\n' || is_separator(each, delimiter);
    let is_padding = move |each: char| each.is_whitespace() && !is_boundary(each);
    let mut next = 0;
    std::iter::from_fn(move || {
        loop {
            let quote = next + text[next..].find('"')?;
            next = quote + 1;
            let before = text[..quote].trim_end_matches(is_padding);
            if !before.chars().next_back().is_none_or(is_boundary) {
                continue;
            }
            let closing = match after_single_quote(text, next) {
                Some(end) if text[end..].trim_start_matches(is_padding).chars().next().is_none_or(is_boundary) => {
                    next = end;
                    Closing::AtEnd(end)
                }
                Some(end) if !text[quote..end].contains('\n') => Closing::Early,
                _ => Closing::Never,
            };
            return Some(Opening { cell: before.len(), quote, closing });
        }
    })
}

/// Where the first quote from `start` on that is not doubled ends.
fn after_single_quote(text: &str, mut start: usize) -> Option<usize> {
    loop {
        let end = start + text[start..].find('"')? + 1;
        if !text[end..].starts_with('"') {
            return Some(end);
        }
        start = end + 1;
    }
}

/// Whether the quotes in a text with tabs between its cells are ordinary characters. Many programs write such files
/// without any quoting. That shows where lines that are whole rows by themselves have a quote that encloses no cell, or
/// one that would join cells, unless all rows are quoted.
pub(super) fn are_ordinary(text: &str) -> bool {
    let tabs = |line: &str| line.bytes().filter(|&byte| byte == b'\t').count();
    let rows = || text.lines().filter(|line| line.contains('\t'));
    let without_quotes = commonest(rows().filter(|line| !line.contains('"')).map(tabs));
    let Some(usual) = without_quotes.map(|(tabs, _)| tabs).or(rows().next().map(tabs)) else { return false };
    let whole_lines = |span: Range<usize>| {
        let start = text[..span.start].rfind('\n').map_or(0, |end| end + 1);
        start..text[span.end..].find('\n').map_or(text.len(), |length| span.end + length)
    };
    let are_rows = |span| text[whole_lines(span)].lines().all(|line| line.is_empty() || tabs(line) == usual);

    let (mut joins_cells, mut rows_without_quotes, mut next) = (false, 0, 0);
    // Only the lines that lie wholly between two quoted cells.
    let count_rows = |between: &str, is_first: bool| {
        let lines = between.split_inclusive('\n').skip(usize::from(!is_first));
        lines.filter(|line| line.ends_with('\n') && tabs(line) == usual).count()
    };
    for Opening { quote, closing, .. } in openings(text, '\t') {
        match closing {
            Closing::AtEnd(end) => {
                joins_cells |= text[quote..end].contains('\t') && are_rows(quote..end);
                rows_without_quotes += count_rows(&text[next..quote], next == 0);
                next = end;
            }
            _ if are_rows(quote..quote) => return true,
            _ => {}
        }
    }
    // One of them is the header.
    joins_cells && rows_without_quotes + count_rows(&format!("{}\n", text[next..].trim_end_matches('\n')), false) > 1
}
