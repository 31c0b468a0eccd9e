//! A sketch as a Mermaid flowchart.

use super::diagram::{Payload, Sketch};
use super::text;

pub(super) fn write(sketch: &Sketch) -> String {
    let settings = r#"%%{init: {"flowchart": {"wrappingWidth": 900, "rankSpacing": 30, "padding": 8}}}%%"#;
    let mut lines = vec![settings.to_owned(), "flowchart TB".to_owned()];
    for (place, card) in &sketch.cards {
        let rows = card.rows.iter().map(|row| {
            let cells = Vec::from_iter(row.cells.iter().map(|cell| escape(cell))).join(" · ");
            if row.is_saved { format!("<br/><mark>{cells}</mark>") } else { format!("<br/>{cells}") }
        });
        lines.push(format!("  {place}[\"<b>{}</b>{}\"]", escape(&card.title), String::from_iter(rows)));
        lines.push(format!("  style {place} fill:{},stroke:{},color:#111", card.colours.fill, card.colours.line));
    }
    // An arrow from each forward to its backward would shear the two columns apart. The marked rows say what is saved.
    let arrows = || sketch.arrows.iter().filter(|((cargo, ..), _)| *cargo != Payload::Saved);
    for (&(cargo, from, to), slots) in arrows() {
        let label = if slots.is_empty() { String::new() } else { format!("|\"{}\"|", escape(&slots.join(", "))) };
        lines.push(match cargo {
            // Mermaid has no arrow that points against the layout, so this has two heads, and its style hides one.
            Payload::Gradient => format!("  {to} <-->{label} {from}"),
            _ => format!("  {from} -->{label} {to}"),
        });
    }
    for (cargo, more) in [(Payload::Value, ""), (Payload::Gradient, ",marker-end:none")] {
        let own = arrows().enumerate().filter(|(_, (arrow, _))| arrow.0 == cargo);
        let positions = Vec::from_iter(own.map(|(position, _)| position.to_string()));
        if !positions.is_empty() {
            lines.push(format!(
                "  linkStyle {} stroke:{},stroke-width:1.5px{more}",
                positions.join(","),
                cargo.colour()
            ));
        }
    }
    lines.join("\n") + "\n"
}

/// A label is read as Mermaid, as Markdown, as mathematics and as HTML. So all but the characters that none of them
/// gives a meaning to are written as numbers.
fn escape(name: &str) -> String {
    let mut escaped = String::new();
    for character in text::visible(name).chars() {
        let starts_link = character == '.' && escaped.to_ascii_lowercase().ends_with("www");
        match (character.is_ascii_alphanumeric() || " ,()=/.".contains(character)) && !starts_link {
            true => escaped.push(character),
            false => escaped += &format!("#{};", u32::from(character)),
        }
        // Mermaid looks for `\n`, `$$` and `fa:fa-` even after it has decoded the numbers, so those are broken up.
        if matches!(character, '\\' | '$' | ':') {
            escaped += "<wbr/>";
        }
    }
    escaped
}
