//! The loss curve as SVG.

use super::history::{History, LOSS, VALIDATION_LOSS};
use crate::draw::plot::{PlotAxis, Scale};

const SERIES: [(&str, &str, &str); 2] = [(LOSS, "training", "#0072b2"), (VALIDATION_LOSS, "validation", "#d55e00")];

/// The edges of the plot, in a picture of 720 by 420.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 690.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 370.0;

pub(super) fn draw(history: &History) -> String {
    let points =
        |name| history.series(name).filter(|(_, loss)| loss.is_finite()).map(|(step, loss)| (step as f64, loss));
    let all = || SERIES.iter().flat_map(|(name, ..)| points(name));
    let steps = PlotAxis::over(Scale::Count, all().map(|(step, _)| step).chain([0.0]), 0.0, [LEFT, RIGHT]);
    let losses = PlotAxis::over(Scale::Linear, all().map(|(_, loss)| loss), 0.0, [BOTTOM, TOP]);

    let mut lines = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 420" font-family="sans-serif" font-size="13">"#
            .into(),
        r#"<title>Loss</title><rect width="720" height="420" fill="white"/>"#.into(),
        r#"<text x="380" y="410" text-anchor="middle">step</text><text x="62" y="22" text-anchor="end">loss</text>"#
            .into(),
    ];
    for (x, label) in steps.ticks() {
        lines.push(format!(r##"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="#e5e5e5"/>"##));
        lines.push(format!(r#"<text x="{x:.1}" y="390" text-anchor="middle">{label}</text>"#));
    }
    for (y, label) in losses.ticks() {
        lines.push(format!(r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#e5e5e5"/>"##));
        lines.push(format!(r#"<text x="62" y="{:.1}" text-anchor="end">{label}</text>"#, y + 4.0));
    }
    for ((name, label, colour), legend) in SERIES.into_iter().zip([530, 620]) {
        let places = Vec::from_iter(points(name).map(|(step, loss)| (steps.place(step), losses.place(loss))));
        if places.is_empty() {
            continue;
        }
        let line = String::from_iter(places.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")));
        lines.push(format!(r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#));
        if places.len() <= 50 {
            lines.extend(
                places.iter().map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)),
            );
        }
        lines.push(format!(r#"<text x="{legend}" y="22" fill="{colour}">{label}</text>"#));
    }
    lines.join("\n") + "\n</svg>\n"
}
