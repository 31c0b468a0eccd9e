//! A sketch in the language of Graphviz: forward runs down the left, and backward up the right.

use super::diagram::{Card, Payload, Place, Sketch};
use super::{SAVED, text};

pub(super) fn write(sketch: &Sketch) -> String {
    let mut lines = vec![
        "digraph step {".to_owned(),
        "  graph [ranksep=0.3, nodesep=0.4, pad=0.2];".to_owned(),
        "  node [shape=plain, fontname=Helvetica, fontsize=10];".to_owned(),
        "  edge [fontname=Helvetica, fontsize=9, arrowsize=0.7];".to_owned(),
    ];
    for (&place, card) in &sketch.cards {
        // Graphviz keeps the arrows within a group straight.
        let group = if matches!(place, Place::Backward(_)) { "backward" } else { "forward" };
        lines.push(format!("  {place} [group={group}, label=<{}>];", table(card)));
        let Place::Backward(node) = place else { continue };
        let forward = Place::Forward(node);
        lines.push(format!("  {{ rank=same; {forward}; {place}; }}"));
        if !sketch.arrows.contains_key(&(Payload::Saved, forward, place)) {
            lines.push(format!("  {forward} -> {place} [style=invis];"));
        }
    }
    for (&(cargo, from, to), slots) in &sketch.arrows {
        let (colour, slots) = (cargo.colour(), escape(&slots.join(", ")));
        let arrow = match cargo {
            Payload::Value => format!("{from} -> {to} [label=<&nbsp;{slots}>"),
            // It is laid out in the direction of forward, so that each backward stands beside its forward.
            Payload::Gradient => format!("{to} -> {from} [dir=back, label=<&nbsp;{slots}>"),
            Payload::Saved => format!("{from} -> {to} [style=dashed, label=<saved: {slots}>"),
        };
        lines.push(format!("  {arrow}, color=\"{colour}\", fontcolor=\"{colour}\"];"));
    }
    lines.join("\n") + "\n}\n"
}

fn table(Card { title, colours, rows }: &Card) -> String {
    let columns = rows.iter().map(|row| row.cells.len()).max().unwrap_or(1);
    let rows = rows.iter().map(|row| {
        let fill = if row.is_saved { SAVED.fill } else { "white" };
        let cells = row.cells.iter().map(|cell| format!(r#"<td align="left" bgcolor="{fill}">{}</td>"#, escape(cell)));
        format!("<tr>{}</tr>", String::from_iter(cells))
    });
    format!(
        r#"<table color="{}" cellborder="0" cellspacing="0" cellpadding="3"><tr><td colspan="{columns}" bgcolor="{}"><b>{}</b></td></tr>{}</table>"#,
        colours.line,
        colours.fill,
        escape(title),
        String::from_iter(rows),
    )
}

/// Graphviz replaces `\N` and its like even in a table, and its XML parser refuses `]]`.
fn escape(name: &str) -> String {
    text::xml(name).replace('\\', r"\\").replace(']', "&#93;")
}
