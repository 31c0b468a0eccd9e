//! Deciding what each column holds, and reading its cells.

use std::collections::{BTreeSet, HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

use super::layout::{Cells, TextColumn};
use super::number::{Decimal, Reading, is_currency, is_missing};
use super::{Column, Kind, MissingValues, Table, TableReader, Values, find};
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

pub(super) fn table(mut cells: Cells, options: &TableReader) -> Result<Table> {
    let numbers = |names: &[String]| -> Result<Vec<usize>> {
        let all = || cells.columns.iter().map(|column| &*column.name);
        names.iter().map(|name| Ok(cells.columns[find(all(), name)?].number)).collect()
    };
    let (ignored, declared) = (numbers(&options.ignored)?, numbers(&options.categories)?);
    cells.columns.retain(|column| !ignored.contains(&column.number));

    let surveys = Vec::from_iter(cells.columns.iter().map(ColumnSummary::of));
    let is_numeric =
        |(column, survey): &(&TextColumn, &ColumnSummary)| survey.has_numbers && !declared.contains(&column.number);
    let mut marks = cells.columns.iter().zip(&surveys).filter(is_numeric).filter_map(|(_, survey)| survey.decimal);
    let shared = marks.next().filter(|&first| marks.all(|mark| mark == first));
    let is_saved_alike = options.training.as_ref().is_some_and(|known| known.delimiter == cells.delimiter);
    let (mut columns, mut needed) = (Vec::new(), Vec::new());
    for (column, survey) in cells.columns.iter().zip(&surveys) {
        let known = options.kind_in_training(&column.name);
        // Rows to predict are not refused for what their target holds, or another column that the model does not use.
        let is_unused = options.training.is_some() && known.is_none();
        let has_values = column.cells.iter().any(|cell| !is_missing(cell, false));
        let refuses_missing = options.missing == MissingValues::Refuse && !is_unused;
        let reader = ColumnReader { cells: &cells, column, options, refuses_missing };
        let shown = options.decimal.or(survey.decimal).or(shared);
        let read = match known {
            _ if declared.contains(&column.number) => reader.categories(Kind::Declared),
            Some(Kind::Numbers { decimal, .. }) => reader.numbers(shown.or(decimal.filter(|_| is_saved_alike))),
            Some(kind) => reader.categories(kind.clone()),
            None if survey.has_numbers || !has_values => reader.numbers(shown),
            None => reader.categories(Kind::Text),
        };
        needed.extend((has_values && !is_unused).then_some(columns.len()));
        columns.push(read.or_else(|error| if is_unused { reader.categories(Kind::Text) } else { Err(error) })?);
    }
    let Cells { delimiter, has_header, width, lines, mut skipped, .. } = cells;
    skipped.sort_by_key(|row| row.line);
    let mut table = Table { columns, lines, skipped, options: options.clone(), delimiter, has_header, width };
    if options.missing == MissingValues::SkipRow {
        table = table.without_missing(&needed);
        ensure!(table.rows() > 0, Format, "every row lacks a value: `ignore` the columns that have few, or fill them");
    }
    Ok(table)
}

/// Whether so many different texts in so many rows are names, codes or remarks, and not categories.
pub(in crate::data) fn is_free_text(distinct: usize, rows: usize) -> bool {
    distinct > (rows / 2).clamp(10, 1000)
}

/// A category without what people vary in typing it: letter case, wide letters, extra spaces and a final full stop.
pub(in crate::data) fn plainly_spelled(category: &str) -> String {
    let plain =
        if category.is_ascii() { category.to_lowercase() } else { String::from_iter(category.nfkc()).to_lowercase() };
    Vec::from_iter(plain.strip_suffix('.').unwrap_or(&plain).split_whitespace()).join(" ")
}

/// What a column says about itself.
struct ColumnSummary {
    /// It is a column of numbers, in which anything else is a mistake.
    has_numbers: bool,
    /// The mark that most of its numbers prove.
    decimal: Option<Decimal>,
}

impl ColumnSummary {
    fn of(column: &TextColumn) -> Self {
        let (mut numbers, mut words, mut units) = (Vec::new(), Vec::new(), HashSet::new());
        let (mut points, mut commas) = (0, 0);
        for cell in column.cells.iter().filter(|cell| !is_missing(cell, true)) {
            match Reading::of(cell) {
                Some(reading) => {
                    numbers.push(cell);
                    points += usize::from(reading.evidence() == Some(Decimal::Point));
                    commas += usize::from(reading.evidence() == Some(Decimal::Comma));
                    units.insert(reading.unit);
                }
                None if is_infinity(cell) => numbers.push(cell),
                None => words.push(cell),
            }
        }
        let decimal = (points + commas > 0).then_some(if points >= commas { Decimal::Point } else { Decimal::Comma });
        let is_text = units.is_empty() || are_codes(&numbers, &words) || are_phrases(&numbers, units.len());
        Self { has_numbers: !is_text, decimal }
    }
}

fn is_infinity(cell: &str) -> bool {
    ["inf", "infinity", "∞"].iter().any(|word| word.eq_ignore_ascii_case(cell.trim_start_matches(['+', '-'])))
}

/// Whether the `words` in a column belong there, as among ticket numbers, or in `1`, `2`, `3+`. A few stray ones are
/// more likely slips of the pen, and to read the column as text for their sake would lose all of its numbers.
fn are_codes(numbers: &[&str], words: &[&str]) -> bool {
    let is_digits = |cell: &&str| cell.bytes().all(|byte| byte.is_ascii_digit());
    let is_code = |cell: &&&str| {
        let is_marked = |each: char| each.is_ascii_uppercase() && each != 'O';
        cell.contains(is_marked)
            && cell.contains(|each: char| each.is_ascii_digit())
            && !cell.contains(char::is_lowercase)
    };
    let are_whole = numbers.iter().all(is_digits);
    let are_serial = are_whole && numbers.iter().all(|cell| cell.len() >= 4);
    let one_in = if are_whole { 50 } else { 10 };
    words.len() > numbers.len()
        || (!words.is_empty() && are_whole && are_few(numbers))
        || (words.len() > 1 && one_in * words.len() >= numbers.len() + words.len())
        || words.iter().filter(is_code).count() > usize::from(!are_serial)
}

/// Whether numbers with several words beside them are phrases such as `1 year` and `2 years`, or addresses, and not
/// measurements in mixed units.
fn are_phrases(numbers: &[&str], units: usize) -> bool {
    let is_worded = |cell: &&str| cell.ends_with(char::is_alphabetic);
    units > 1 && numbers.iter().filter(|cell| is_worded(cell)).count() > 1 && (units > 4 || are_few(numbers))
}

/// Whether these are a few values that come again and again, which lose little as categories.
fn are_few(numbers: &[&str]) -> bool {
    HashSet::<_>::from_iter(numbers).len() <= (numbers.len() / 3).min(20)
}

struct ColumnReader<'a> {
    cells: &'a Cells,
    column: &'a TextColumn,
    options: &'a TableReader,
    refuses_missing: bool,
}

impl ColumnReader<'_> {
    fn error(&self, row: usize, problem: &str) -> Error {
        let (line, TextColumn { number, name, cells }) = (self.cells.lines[row], self.column);
        let shown = String::from_iter(cells[row].chars().take(60));
        let value = if shown.is_empty() { "the empty cell".to_owned() } else { format!("`{shown}`") };
        Error::new(ErrorKind::Format, format!("line {line}, column {number} (`{name}`): {value} {problem}"))
    }

    fn allow_missing(&self, row: usize) -> Result<()> {
        let problem = "is a missing value: fill it in, `ignore` the column, or choose a policy for `missing` values";
        if self.refuses_missing { Err(self.error(row, problem)) } else { Ok(()) }
    }

    fn numbers(&self, decimal: Option<Decimal>) -> Result<Column> {
        let mut unit = None;
        let mut read = |(row, cell): (usize, &str)| {
            if is_missing(cell, true) {
                return self.allow_missing(row).map(|()| f64::NAN);
            }
            let fixes = "correct it, `ignore` the column, or declare that it holds `categories`";
            let Some(reading) = Reading::of(cell) else {
                return Err(self.error(row, &format!("is no finite number, but this is a column of numbers: {fixes}")));
            };
            let (first, line) = unit.get_or_insert_with(|| (reading.unit.clone(), self.cells.lines[row]));
            if first.is_empty() && is_currency(&reading.unit) {
                (*first, *line) = (reading.unit.clone(), self.cells.lines[row]);
            }
            if *first != reading.unit && !(reading.unit.is_empty() && is_currency(first)) {
                return Err(self.error(row, &format!("has another unit than line {line}: {fixes}")));
            }
            // Semicolons are used where the comma is decimal. Elsewhere a point is, unless the table shows otherwise.
            let customary = match self.cells.delimiter {
                ';' => cell.contains(',').then_some(Decimal::Comma),
                _ => cell.contains('.').then_some(Decimal::Point),
            };
            match reading.value(decimal.or(customary)) {
                Some(value) if (value as f32).is_finite() => Ok(value),
                Some(_) => Err(self.error(row, &format!("is too large for `f32`: {fixes}"))),
                None if decimal.is_some() => Err(self.error(row, "has another decimal mark than the rest: correct it")),
                None => Err(self.error(row, "may be a fraction or in the thousands: choose the `decimal` mark")),
            }
        };
        let values = Values::Numbers(self.column.cells.iter().enumerate().map(&mut read).collect::<Result<_>>()?);
        let kind = Kind::Numbers { decimal, unit: unit.map(|(unit, _)| unit).unwrap_or_default() };
        Ok(Column { name: self.column.name.clone(), values, kind })
    }

    fn categories(&self, kind: Kind) -> Result<Column> {
        let declared = kind == Kind::Declared;
        let (mut spellings, mut chosen) = (HashMap::new(), Vec::new());
        let is_exact = declared || {
            let distinct = HashSet::<_>::from_iter(&self.column.cells).len();
            // In rows to predict, the encoder matches each spelling with a category of training.
            let is_open = self.options.training.is_some() || is_free_text(distinct, self.column.cells.len());
            is_open && !self.options.merges_spellings
        };
        for (row, cell) in self.column.cells.iter().enumerate() {
            if cell.is_empty() || (!declared && is_missing(cell, false)) {
                chosen.push(self.allow_missing(row).map(|()| None)?);
                continue;
            }
            let key = if is_exact { cell.to_string() } else { plainly_spelled(cell) };
            let is_truth = ["true", "false", "yes", "no"].contains(&&*key);
            let &mut first = spellings.entry(key).or_insert(row);
            let spelling = &self.column.cells[first];
            if spelling != cell && !is_truth && !self.options.merges_spellings {
                let line = self.cells.lines[first];
                let problem = format!(
                    "differs from `{spelling}` on line {line} only in spelling: choose `merge_spellings` if they are the same, or \
                     declare that the column holds `categories` if they are not"
                );
                return Err(self.error(row, &problem));
            }
            chosen.push(Some(spelling));
        }
        let mut distinct = BTreeSet::new();
        distinct.extend(chosen.iter().flatten().copied());
        let mut names = Vec::from_iter(distinct);
        names.sort_by_cached_key(|name| name.to_lowercase());
        let codes: HashMap<_, _> = names.iter().copied().zip(0..).collect();
        let codes = chosen.iter().map(|name| name.map_or(-1, |name| codes[name])).collect();
        let values = Values::Categories(names.into_iter().map(str::to_owned).collect(), codes);
        Ok(Column { name: self.column.name.clone(), values, kind })
    }
}
