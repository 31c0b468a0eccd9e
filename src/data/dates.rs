//! Dates and times as people write them, and the features that a model can learn from.

use std::f64::consts::TAU;

use chrono::format::{Parsed, StrftimeItems, parse_and_remainder};
use chrono::{Datelike, NaiveDate, Timelike};
use serde::{Deserialize, Serialize};

/// What comes first in a date such as `01/02/2024`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DateOrder {
    /// That is the first of February.
    DayFirst,
    /// That is the second of January.
    MonthFirst,
}

/// The forms of a date that need no [`DateOrder`]. `%B` takes a month's English name, whole or shortened.
const DATES: [&str; 16] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%B %d, %Y",
    "%B %d %Y",
    "%d %B %Y",
    "%d %B, %Y",
    "%d-%B-%Y",
    "%d-%B-%y",
    "%A, %d %B %Y",
    "%A, %B %d, %Y",
    "%Y%m%dT%H%M%S",
    "%Y-%m",
    "%B %Y",
];
const DAY_FIRST: [&str; 3] = ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"];
const MONTH_FIRST: [&str; 3] = ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"];
const TIMES: [&str; 4] = ["%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

const SECONDS_OF_DAY: f64 = 86_400.0;

/// A date, a time of day, or both, by the clock of the place where it was written.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct DateOrTime {
    date: Option<NaiveDate>,
    /// Since midnight.
    seconds: u32,
}

impl DateOrTime {
    pub fn parse(cell: &str, order: DateOrder) -> Option<Self> {
        // This spares most words and numbers the trial of every form.
        if cell.len() > 50 || cell.bytes().filter(u8::is_ascii_digit).count() < 3 || cell.parse::<f64>().is_ok() {
            return None;
        }
        let ordered = if order == DateOrder::DayFirst { DAY_FIRST } else { MONTH_FIRST };
        let with_date = DATES.iter().chain(&ordered).find_map(|form| Self::with_date(cell, form));
        with_date.or_else(|| Some(Self { date: None, seconds: time_of_day(cell)? }))
    }

    fn with_date(cell: &str, form: &str) -> Option<Self> {
        let mut parsed = Parsed::new();
        let rest = parse_and_remainder(&mut parsed, cell, StrftimeItems::new(form)).ok()?;
        // `1.2.10` is a version.
        if form == "%d.%m.%y" && cell.len() - rest.len() < "01.02.10".len() {
            return None;
        }
        if parsed.day().is_none() {
            parsed.set_day(1).ok()?;
        }
        // `%Y` takes any number for a year.
        let date = parsed.to_naive_date().ok().filter(|date| (1000..=9999).contains(&date.year()))?;
        let seconds = match rest {
            "" => parsed.to_naive_time().map_or(0, |time| time.num_seconds_from_midnight()),
            _ => time_of_day(rest.strip_prefix(['T', ' ', ','])?.trim_start())?,
        };
        Some(Self { date: Some(date), seconds })
    }

    /// Since 1970, or since midnight if there is no date.
    pub fn days(self) -> f64 {
        f64::from(self.date.map_or(0, |date| date.to_epoch_days())) + f64::from(self.seconds) / SECONDS_OF_DAY
    }
}

fn time_of_day(text: &str) -> Option<u32> {
    TIMES.iter().find_map(|form| {
        let mut parsed = Parsed::new();
        let zone = parse_and_remainder(&mut parsed, text, StrftimeItems::new(form)).ok()?.trim_start();
        let is_offset = || parse_and_remainder(&mut Parsed::new(), zone, StrftimeItems::new("%#z")) == Ok("");
        let is_whole = ["", "UTC", "GMT"].contains(&zone) || is_offset();
        parsed.to_naive_time().ok().filter(|_| is_whole).map(|time| time.num_seconds_from_midnight())
    })
}

pub(super) fn is_date(cell: &str) -> bool {
    [DateOrder::DayFirst, DateOrder::MonthFirst].into_iter().any(|order| DateOrTime::parse(cell, order).is_some())
}

/// One number about a [`DateOrTime`]. A place in a cycle is a sine and a cosine, so that its end lies beside its start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Feature {
    /// The days since this one. It lies among those of training, since `f32` would round the days since 1970 to minutes.
    DaysSince(f64),
    Sine(Cycle),
    Cosine(Cycle),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cycle {
    Year,
    Week,
    Day,
}

impl Cycle {
    fn angle(self, moment: DateOrTime) -> f64 {
        let turns = match (self, moment.date) {
            (Self::Day, _) => f64::from(moment.seconds) / SECONDS_OF_DAY,
            // Counting by months puts a date at the same place in leap years.
            (Self::Year, Some(date)) => (f64::from(date.month0()) + f64::from(date.day0()) / 31.0) / 12.0,
            (Self::Week, Some(date)) => f64::from(date.weekday().num_days_from_monday()) / 7.0,
            (_, None) => 0.0,
        };
        TAU * turns
    }
}

impl Feature {
    /// Those that vary among `moments`, each with its mean. A cycle that they do not nearly fill would only repeat the
    /// passing of time, and take values later that training never saw.
    pub fn fit(moments: &[DateOrTime]) -> Vec<(Self, f64)> {
        let values = |feature: Self| moments.iter().map(move |&moment| feature.of(moment));
        let range = |feature| values(feature).fold(f64::MIN, f64::max) - values(feature).fold(f64::MAX, f64::min);
        let mean = |feature| values(feature).sum::<f64>() / moments.len() as f64;
        let days = Self::DaysSince(0.0);
        // Monthly values are dated on the first, whose weekday says nothing.
        let is_monthly = moments.iter().all(|moment| moment.date.is_none_or(|date| date.day() == 1));
        let cycles = [(Cycle::Year, 330.0), (Cycle::Week, if is_monthly { f64::MAX } else { 6.0 }), (Cycle::Day, 0.5)];
        let cycles = cycles.into_iter().filter(|&(_, filled)| range(days) >= filled);
        let waves = cycles.flat_map(|(cycle, _)| [Self::Sine(cycle), Self::Cosine(cycle)]);
        let all = [Self::DaysSince(mean(days).floor())].into_iter().chain(waves);
        all.filter(|&feature| range(feature) > 1e-6).map(|feature| (feature, mean(feature))).collect()
    }

    pub fn of(self, moment: DateOrTime) -> f64 {
        match self {
            Self::DaysSince(origin) => moment.days() - origin,
            Self::Sine(cycle) => cycle.angle(moment).sin(),
            Self::Cosine(cycle) => cycle.angle(moment).cos(),
        }
    }
}
