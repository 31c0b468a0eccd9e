//! From a table's columns to a model's features.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::dataset::check_samples;
use super::dates::{DateOrTime, DateOrder, Feature, is_date};
use super::table::{Reading, folded, is_free_text, is_missing, plainly_spelled};
use super::{Column, StoredArray, Table, TableReader};
use crate::Result;
use crate::error::{bail, ensure, listed};

/// Makes a row of features of each row of a [`Table`]: a number stays one, a category becomes a 1 among zeros, and a
/// date becomes a count of days and its place in the year, the week and the day.
///
/// It is fitted on the training rows, and can be saved with the model as a [note](crate::checkpoint::Export::note).
/// A missing number or date becomes its column's mean there. A category that is missing, or was not seen there, is all
/// zeros. [`filled`](Self::filled) counts both. The order of the columns in the file does not matter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoder {
    columns: Vec<(String, Encoding)>,
    left_out: Vec<String>,
    #[serde(default = "Table::reader")]
    reader: TableReader,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Mean(f64),
    Categories(Vec<String>),
    /// `order` is what the dates of training showed, and each feature has its mean.
    Dates {
        order: Option<DateOrder>,
        features: Vec<(Feature, f64)>,
    },
}

/// The cells of one column for which an [`Encoder`] has no value of their own. `Display` makes a sentence of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Filled {
    /// The column's name.
    pub column: String,
    /// How many rows have no value.
    pub missing: usize,
    /// How many rows have a category that no row of training had.
    pub unseen: usize,
}

impl Encoder {
    /// Fits all columns but `targets`, on these `rows`.
    pub fn fit(table: &Table, rows: &[usize], targets: &[&str]) -> Result<Self> {
        check_samples(rows, table.rows())?;
        let targets = targets.iter().map(|name| table.column(name).map(Column::name)).collect::<Result<Vec<_>>>()?;
        let mut others = Vec::from_iter(table.columns().iter().filter(|column| !targets.contains(&column.name())));
        others.sort_by_cached_key(|column| (folded(column.name()), column.name()));
        let (mut columns, mut left_out, mut reasons) = (Vec::new(), Vec::new(), Vec::new());
        for column in others {
            match Encoding::fit(table, column, rows)? {
                Ok(encoding) => columns.push((column.name().to_owned(), encoding)),
                Err(reason) => {
                    left_out.push(column.name().to_owned());
                    reasons.push(format!("`{}` {reason}", column.name()));
                }
            }
        }
        ensure!(
            !left_out.is_empty() || !columns.is_empty(),
            Size,
            "there is nothing to learn from: the table has only {}",
            listed(&targets)
        );
        ensure!(
            !columns.is_empty(),
            Size,
            "there is nothing to learn from: {}; add columns of numbers, categories or dates",
            reasons[..reasons.len().min(12)].join(", ")
        );
        let reader = table.reader_for(columns.iter().map(|(name, _)| &**name), &targets)?;
        Ok(Self { columns, left_out, reader })
    }

    /// How many features a row has.
    pub fn features(&self) -> usize {
        self.columns.iter().map(|(_, encoding)| encoding.width()).sum()
    }

    /// The columns from which nothing can be learned: those with one value or none, and those of names, codes or free
    /// text, in which most of the rows have a text of their own or there are over 1,000 texts.
    pub fn left_out(&self) -> &[String] {
        &self.left_out
    }

    /// Reads rows to predict as the table of training was read: with its options, and with what it showed about its
    /// columns. So a few rows are enough, even if they alone could not show their decimal mark or that they are data.
    pub fn reader(&self) -> TableReader {
        self.reader.clone()
    }

    /// The features of all rows, with the sizes `(rows, features)`. The table needs the columns that were fitted.
    pub fn encode(&self, table: &Table) -> Result<StoredArray> {
        let (width, mut start) = (self.features(), 0);
        let mut features = vec![0.0; table.rows() * width];
        for (name, encoding) in &self.columns {
            let mut rows = features.chunks_mut(width.max(1));
            self.encode_column(table, name, encoding, |cell| {
                cell.write(encoding, &mut rows.next().expect("each cell has a row")[start..]);
            })?;
            start += encoding.width();
        }
        StoredArray::from(features).reshape(&[table.rows(), width])
    }

    /// What [`encode`](Self::encode) fills in for this table: an entry for each column in which it fills anything.
    pub fn filled(&self, table: &Table) -> Result<Vec<Filled>> {
        let mut all = Vec::new();
        for (name, encoding) in &self.columns {
            let mut filled = Filled { column: name.clone(), missing: 0, unseen: 0 };
            self.encode_column(table, name, encoding, |cell| match cell {
                Cell::Missing => filled.missing += 1,
                Cell::Unseen => filled.unseen += 1,
                Cell::Number(_) | Cell::Category(_) | Cell::Date(_) => {}
            })?;
            all.extend(Some(filled).filter(|filled| filled.missing + filled.unseen > 0));
        }
        Ok(all)
    }

    /// Shows `visit` what each row of a column is to its `encoding`.
    fn encode_column(&self, table: &Table, name: &str, encoding: &Encoding, visit: impl FnMut(Cell)) -> Result<()> {
        let column = table.column(name)?;
        let Some((names, codes)) = column.categories() else {
            let numbers = column.numbers().unwrap_or_default();
            if let Some(row) = numbers.iter().position(|number| !number.is_nan()) {
                let (line, is_date) = (table.lines()[row], matches!(encoding, Encoding::Dates { .. }));
                ensure!(!is_date, Format, "line {line}: `{name}` held dates in training, but holds {}", numbers[row]);
                self.reader.check_unit(name, column).map_err(|error| error.within(format_args!("line {line}")))?;
            }
            numbers.iter().map(of_number(encoding)).for_each(visit);
            return Ok(());
        };
        let cells = match encoding {
            Encoding::Categories(known) => among(known, names),
            Encoding::Dates { order, .. } => {
                let dates = Dates::read(table, column, *order)?;
                dates.moments.into_iter().map(|moment| moment.map_or(Cell::Missing, Cell::Date)).collect()
            }
            Encoding::Mean(_) => {
                let is_word = |text: &String| !is_missing(text, true) && Reading::of(text).is_none();
                if let Some(code) =
                    names.iter().position(is_word).or(names.iter().position(|text| !is_missing(text, true)))
                {
                    bail!(
                        Format,
                        "{} is text, but the column held numbers in training: correct it",
                        place(table, column, code)
                    );
                }
                vec![Cell::Missing; names.len()]
            }
        };
        codes.iter().map(|&code| usize::try_from(code).map_or(Cell::Missing, |code| cells[code])).for_each(visit);
        Ok(())
    }
}

/// A value as an [`Encoding`] sees it.
#[derive(Clone, Copy)]
enum Cell {
    Missing,
    Unseen,
    Number(f64),
    Category(usize),
    Date(DateOrTime),
}

impl Cell {
    /// `features` starts with this column's, which are zero.
    fn write(self, encoding: &Encoding, features: &mut [f32]) {
        match (self, encoding) {
            (Self::Number(number), _) | (_, &Encoding::Mean(number)) => features[0] = number as f32,
            (Self::Category(position), _) => features[position] = 1.0,
            (_, Encoding::Categories(_)) => {}
            (_, Encoding::Dates { features: kinds, .. }) => {
                for (feature, &(kind, mean)) in features.iter_mut().zip(kinds) {
                    *feature = if let Self::Date(moment) = self { kind.of(moment) } else { mean } as f32;
                }
            }
        }
    }
}

impl Encoding {
    /// The inner error says why nothing can be learned from the column.
    fn fit(table: &Table, column: &Column, rows: &[usize]) -> Result<Result<Self, &'static str>> {
        const CONSTANT: &str = "has one value";
        let present = Vec::from_iter(rows.iter().copied().filter(|&row| !column.is_missing(row)));
        if present.is_empty() {
            return Ok(Err("has no values"));
        }
        let Some((names, codes)) = column.categories() else {
            let numbers = column.numbers().unwrap_or_default();
            let mean = present.iter().map(|&row| numbers[row]).sum::<f64>() / present.len() as f64;
            let varies = present.iter().any(|&row| numbers[row] != numbers[present[0]]);
            return Ok(if varies { Ok(Self::Mean(mean)) } else { Err(CONSTANT) });
        };
        if !column.is_declared() && Dates::are_in(names) {
            let Dates { order, moments } = Dates::read(table, column, None)?;
            let features =
                Feature::fit(&Vec::from_iter(present.iter().filter_map(|&row| moments[codes[row] as usize])));
            return Ok(if features.is_empty() { Err(CONSTANT) } else { Ok(Self::Dates { order, features }) });
        }
        // The order in which they come does not depend on how they are spelled.
        let mut seen = HashSet::new();
        let known = Vec::from_iter(present.iter().map(|&row| codes[row]).filter(|&code| seen.insert(code)));
        Ok(match known.len() {
            // A column that is either ticked or empty has one category, and varies.
            1 if present.len() == rows.len() => Err(CONSTANT),
            count if is_free_text(count, present.len()) => {
                Err("is free text, with too many different values to be categories")
            }
            _ => Ok(Self::Categories(known.iter().map(|&code| names[code as usize].clone()).collect())),
        })
    }

    fn width(&self) -> usize {
        match self {
            Self::Mean(_) => 1,
            Self::Categories(known) => known.len(),
            Self::Dates { features, .. } => features.len(),
        }
    }
}

/// Where each of `names` is among the `known` categories. Another file may spell it another way.
fn among(known: &[String], names: &[String]) -> Vec<Cell> {
    let exact: HashMap<_, _> = known.iter().zip(0..).collect();
    let loose: HashMap<_, _> = known.iter().map(|name| plainly_spelled(name)).zip(0..).collect();
    let find = |name: &String| exact.get(name).or(loose.get(&plainly_spelled(name)));
    names.iter().map(|name| find(name).map_or(Cell::Unseen, |&position| Cell::Category(position))).collect()
}

/// Codes that are text in one file may all be digits in another.
fn of_number(encoding: &Encoding) -> impl Fn(&f64) -> Cell {
    let value = |name: &String| Reading::of(name)?.likeliest();
    let known =
        if let Encoding::Categories(known) = encoding { Some(Vec::from_iter(known.iter().map(value))) } else { None };
    move |&number| match &known {
        _ if number.is_nan() => Cell::Missing,
        Some(known) => known.iter().position(|&value| value == Some(number)).map_or(Cell::Unseen, Cell::Category),
        None => Cell::Number(number),
    }
}

/// Names the first cell of `column` that has the category `code`.
fn place(table: &Table, column: &Column, code: usize) -> String {
    let (names, codes) = column.categories().expect("the column holds text");
    let row = codes.iter().position(|&own| own == code as i64).expect("each category occurs");
    format!("line {}, column `{}`: `{}`", table.lines()[row], column.name(), names[code])
}

/// The texts of a column, read as dates.
struct Dates {
    /// Of each category.
    moments: Vec<Option<DateOrTime>>,
    /// `None` if nothing has shown it.
    order: Option<DateOrder>,
}

impl Dates {
    /// Whether so many of these texts are dates that the others must be mistakes.
    fn are_in(names: &[String]) -> bool {
        let tried =
            Vec::from_iter(names.iter().step_by(names.len().div_ceil(200)).filter(|name| !is_missing(name, true)));
        !tried.is_empty() && 10 * tried.iter().filter(|name| is_date(name)).count() >= 9 * tried.len()
    }

    /// The order is the one that the table was told, or that makes more dates, or else the `usual` one.
    /// A text that is no date, or that may be two, is an error.
    fn read(table: &Table, column: &Column, usual: Option<DateOrder>) -> Result<Self> {
        let (names, _) = column.categories().expect("the column holds text");
        let read = |order| Vec::from_iter(names.iter().map(|name| DateOrTime::parse(name, order)));
        let (day_first, month_first) = (read(DateOrder::DayFirst), read(DateOrder::MonthFirst));
        let shown = match day_first.iter().flatten().count().cmp(&month_first.iter().flatten().count()) {
            Ordering::Greater => Some(DateOrder::DayFirst),
            Ordering::Less => Some(DateOrder::MonthFirst),
            Ordering::Equal => None,
        };
        let order = table.date_order().or(shown).or(usual);
        if let Some(code) = day_first.iter().zip(&month_first).position(|(one, other)| one != other && order.is_none())
        {
            bail!(
                Format,
                "{} may start with the day or with the month: choose the `date_order`",
                place(table, column, code)
            );
        }
        let moments = if order == Some(DateOrder::MonthFirst) { month_first } else { day_first };
        let is_stray = |(moment, name): (&Option<DateOrTime>, &String)| moment.is_none() && !is_missing(name, true);
        if let Some(code) = moments.iter().zip(names).position(is_stray) {
            bail!(
                Format,
                "{} is not a date like the others: correct it, `ignore` the column, or declare that it holds `categories`",
                place(table, column, code)
            );
        }
        Ok(Self { moments, order })
    }
}

impl fmt::Display for Filled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [(self.missing, "missing"), (self.unseen, "not seen in training")];
        let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
        write!(f, "values of `{}` are filled in: {}", self.column, Vec::from_iter(counts).join(", "))
    }
}
