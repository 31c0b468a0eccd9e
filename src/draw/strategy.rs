//! A parallel strategy as SVG: a row for each layer, with a bar across the ranks that run it.

use super::text::xml;
use super::{Colours, GRADIENT, PLAIN, VALUE};
use crate::batching::Batching;
use crate::distributed::choices::Choices;
use crate::distributed::outline::{Outline, without_parallel_operators};
use crate::distributed::{Split, Strategy};
use crate::{Graph, Result};

/// The widths of the names, of the bars and of the remarks, and the heights of the heading and of a row.
const NAMES: f64 = 300.0;
const BARS: f64 = 440.0;
const REMARKS: f64 = 240.0;
const TOP: f64 = 56.0;
const ROW: f64 = 16.0;
/// With more ranks, a bar is not divided among them.
const MOST_CELLS: usize = 64;

impl Strategy {
    /// Draws what it does to each layer of `graph`, as an SVG picture. The ranks go from left to right, and the layers down.
    pub fn to_svg(&self, graph: &Graph) -> Result<String> {
        self.check()?;
        let outline = Outline::of(without_parallel_operators(graph), &Batching::default());
        let (choices, cell) = (Choices::of_strategy(&outline, self)?, BARS / self.ranks() as f64);
        let (stages, each) = (choices.stages(), self.data * self.tensor);
        let text = |x: f64, y: f64, anchor: &str, text: &str| {
            format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, xml(text))
        };
        let heading = self.to_string().lines().next().unwrap_or_default().to_owned();
        let mut parts = vec![format!(r#"<text x="8" y="20" font-size="15" font-weight="bold">{heading}</text>"#)];
        let labelled = (0..self.ranks()).step_by(if self.ranks() <= 16 { 1 } else { each * self.stages().div_ceil(8) });
        parts.extend(
            labelled.map(|rank| text(NAMES + cell * (rank as f64 + 0.5), TOP - 8.0, "middle", &rank.to_string())),
        );
        parts.push(text(NAMES - 12.0, TOP - 8.0, "end", "rank"));
        for (row, (layer, split)) in outline.layers.iter().zip(&choices.splits).enumerate() {
            let (block, top) = (outline.block_of(layer.node), TOP + ROW * row as f64);
            let (Colours { line, fill }, how) = match split {
                Split::Whole => (PLAIN, "whole"),
                Split::Outputs => (VALUE, "outputs split"),
                Split::Inputs => (GRADIENT, "inputs split"),
            };
            // A bar has a cell for each copy or part of the layer.
            let cells = if self.ranks() <= MOST_CELLS { each } else { 1 };
            let (left, width) = (NAMES + cell * (stages[block] * each) as f64, cell * (each / cells) as f64);
            parts.extend((0..cells).map(|own| {
                let (x, height) = (left + width * own as f64, ROW - 3.0);
                format!(r#"<rect x="{x:.1}" y="{top}" width="{width:.1}" height="{height}" fill="{fill}" stroke="{line}" stroke-width="0.6"/>"#)
            }));
            let choice = choices.blocks[block];
            let remarks =
                [(true, how), (choice.is_sharded && self.data > 1, "sharded"), (choice.recomputes, "recomputed")];
            let remarks = Vec::from_iter(remarks.into_iter().filter(|(holds, _)| *holds).map(|(_, remark)| remark));
            parts.push(text(NAMES - 12.0, top + 11.0, "end", &layer.name));
            parts.push(text(NAMES + BARS + 12.0, top + 11.0, "start", &remarks.join(", ")));
        }
        let (width, height) = (NAMES + BARS + REMARKS, TOP + ROW * outline.layers.len() as f64 + 8.0);
        Ok(format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" width=\"{width}\" height=\"{height}\" \
             font-family=\"sans-serif\" font-size=\"12\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
            parts.join("\n")
        ))
    }
}
