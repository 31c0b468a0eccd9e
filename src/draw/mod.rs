//! Pictures of a step: its graph as DOT or Mermaid, its arena as SVG, and all of it as an HTML page.
//!
//! `flow` says what each task touches. `diagram` arranges that as cards and arrows, which `dot` and `mermaid` write.

mod arena;
mod diagram;
mod dot;
mod flow;
mod mermaid;
mod page;
pub(crate) mod plot;
mod strategy;
mod summary;
pub(crate) mod text;

pub use diagram::Diagram;

/// The style sheet of every page.
pub(crate) const STYLE: &str = include_str!("page.css");

/// The colours of a kind of thing, the same in every picture. Those who confuse red and green can tell them apart.
#[derive(Clone, Copy)]
pub(crate) struct Colours {
    pub line: &'static str,
    fill: &'static str,
}

pub(crate) const VALUE: Colours = Colours { line: "#2166ac", fill: "#dbe9f6" };
pub(crate) const GRADIENT: Colours = Colours { line: "#8e3b9c", fill: "#efdff3" };
const SAVED: Colours = Colours { line: "#b36b00", fill: "#fde7b8" };
const PLAIN: Colours = Colours { line: "#6b7280", fill: "#f3f4f6" };
