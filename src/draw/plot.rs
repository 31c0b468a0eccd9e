//! Lines over two axes, as SVG.

use super::text::xml;

/// The edges of the plot, in a picture of 960 by 270. The legend stands to its right.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 680.0;
const TOP: f64 = 26.0;
const BOTTOM: f64 = 226.0;

/// So that a value which rounding has put just past a tick gets no further one.
const SLACK: f64 = 1e-6;

pub(crate) struct Plot {
    /// The title and the scale of each axis.
    pub x: (&'static str, Scale),
    pub y: (&'static str, Scale),
    pub lines: Vec<Line>,
}

pub(crate) struct Line {
    pub name: String,
    pub colour: String,
    pub points: Vec<Point>,
}

pub(crate) struct Point {
    pub x: f64,
    pub y: f64,
    /// A point with a label is marked, and shows it under the pointer.
    pub label: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scale {
    Linear,
    /// Linear, with ticks at whole numbers only.
    Count,
    /// From 0 to 100.
    Percent,
    Logarithmic,
}

impl Scale {
    /// Where a value lies on a ruler with even ticks. It is not finite for one that the scale cannot show.
    fn straightened(self, value: f64) -> f64 {
        if self == Self::Logarithmic { value.log10() } else { value }
    }
}

impl Plot {
    /// Points that a scale cannot show are left out. It is empty if no point is left.
    pub fn to_svg(&self) -> String {
        let straight = |point: &Point| {
            Some((self.x.1.straightened(point.x), self.y.1.straightened(point.y))).filter(|(x, y)| (x + y).is_finite())
        };
        let all = Vec::from_iter(self.lines.iter().flat_map(|line| &line.points).filter_map(straight));
        if all.is_empty() {
            return String::new();
        }
        let across = PlotAxis::over(self.x.1, all.iter().map(|(x, _)| *x), SLACK, [LEFT, RIGHT]);
        let up = PlotAxis::over(self.y.1, all.iter().map(|(_, y)| *y), SLACK, [BOTTOM, TOP]);
        let mut parts = vec![
            format!(
                r#"<svg viewBox="0 0 960 270" font-size="12" role="img"><title>{} by {}</title>"#,
                self.y.0, self.x.0
            ),
            format!(r#"<text x="375" y="264" text-anchor="middle">{}</text>"#, self.x.0),
            format!(r#"<text x="62" y="12" text-anchor="end">{}</text>"#, self.y.0),
        ];
        for (x, label) in across.ticks() {
            parts.push(format!(r##"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="#e5e5e5"/>"##));
            parts.push(format!(r#"<text x="{x:.1}" y="244" text-anchor="middle">{label}</text>"#));
        }
        for (y, label) in up.ticks() {
            parts.push(format!(r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#e5e5e5"/>"##));
            parts.push(format!(r#"<text x="62" y="{:.1}" text-anchor="end">{label}</text>"#, y + 4.0));
        }
        for (row, Line { name, colour, points }) in self.lines.iter().enumerate() {
            let place = |point: &Point| straight(point).map(|(x, y)| (across.place(x), up.place(y)));
            let path = String::from_iter(points.iter().filter_map(place).map(|(x, y)| format!("{x:.1},{y:.1} ")));
            parts.push(format!(r#"<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#));
            for ((x, y), label) in points.iter().filter_map(|point| place(point).zip(point.label.as_deref().map(xml))) {
                parts.push(format!(
                    r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"><title>{label}</title></circle>"#
                ));
            }
            parts.push(format!(r#"<text x="700" y="{}" fill="{colour}">{}</text>"#, 30 + 13 * row, xml(name)));
        }
        parts.join("\n") + "\n</svg>\n"
    }
}

/// An axis from `first` to `last` times a round `interval`, which is drawn between two `ends`.
pub(crate) struct PlotAxis {
    scale: Scale,
    interval: f64,
    first: f64,
    last: f64,
    ends: [f64; 2],
}

impl PlotAxis {
    /// The values may pass its first and its last tick by the share `slack` of an interval. Without values, it runs from 0 to 1.
    pub fn over(scale: Scale, values: impl Iterator<Item = f64>, slack: f64, ends: [f64; 2]) -> Self {
        let widest = if scale == Scale::Percent { (0.0, 100.0) } else { (f64::INFINITY, f64::NEG_INFINITY) };
        let (low, high) = values.fold(widest, |(low, high), value| (low.min(value), high.max(value)));
        let (low, high) = if low <= high { (low, high) } else { (0.0, 1.0) };
        let finest = if scale == Scale::Linear { (1e-4 * high.abs()).max(1e-12) } else { 1.0 };
        let least = (high / 8.0 - low / 8.0).max(finest);
        let power = 10f64.powf(least.log10().floor());
        let interval = power * [1.0, 2.0, 5.0].into_iter().find(|round| round * power >= least).unwrap_or(10.0);
        let first = (low / interval + slack).floor();
        Self { scale, interval, first, last: (high / interval - slack).ceil().max(first + 1.0), ends }
    }

    pub fn place(&self, value: f64) -> f64 {
        self.ends[0] + (self.ends[1] - self.ends[0]) * (value / self.interval - self.first) / (self.last - self.first)
    }

    /// The place and the label of each.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = -(self.interval.log10() + 1e-9).floor();
        (self.first as i64..=self.last as i64).map(move |tick| {
            let value = tick as f64 * self.interval;
            let label = match self.scale {
                Scale::Logarithmic => format!("1e{value}"),
                _ if decimals <= 5.0 && value.abs() < 1e7 => format!("{value:.*}", decimals as usize),
                _ => format!("{value:.2e}"),
            };
            (self.place(value), label)
        })
    }
}
