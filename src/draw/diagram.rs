//! The forward and backward graph as cards and arrows, in no format yet.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::flow::{Entry, Flow};
use super::{Colours, GRADIENT, PLAIN, SAVED, VALUE, dot, mermaid};
use crate::error::{ensure, listed};
use crate::graph::names::is_in_scope;
use crate::graph::{Node, SourceKind, ValueId};
use crate::session::phase::Kind;
use crate::task::Permission;
use crate::{Result, Session};

/// A picture of a session's forward and backward graph, with each task's slots, permissions and saved tensors. It
/// comes from [`Session::diagram`].
#[derive(Clone)]
#[must_use]
pub struct Diagram {
    flow: Flow,
    scope: String,
    depth: Option<usize>,
}

impl<K: Kind> Session<K> {
    /// A picture of the graph as it was written, before any fusion, and of the backward that follows from this session's
    /// loss and frozen weights. Variable axes have their largest sizes.
    pub fn diagram(&self) -> Diagram {
        Diagram { flow: Flow::of(&self.built.model), scope: String::new(), depth: None }
    }
}

impl Diagram {
    /// Shows only the layers in the scope of this name, and the names of their neighbours.
    pub fn scope(self, name: &str) -> Result<Self> {
        let scopes = || self.flow.graph.0.nodes.iter().map(|node| &*node.origin.scope);
        ensure!(
            scopes().any(|scope| is_in_scope(scope, name)),
            Name,
            "no layer lies in a scope `{name}`: the scopes are {}",
            listed(BTreeSet::from_iter(scopes().filter(|scope| !scope.is_empty())))
        );
        Ok(Self { scope: name.to_owned(), ..self })
    }

    /// Draws each scope whose name has `depth` parts as one card: with 1, `h0.up` and `h0.down` become `h0`.
    pub fn fold(self, depth: usize) -> Self {
        Self { depth: Some(depth), ..self }
    }

    /// The picture in the language of Graphviz.
    pub fn to_dot(&self) -> String {
        dot::write(&self.sketch())
    }

    /// The picture as a Mermaid flowchart.
    pub fn to_mermaid(&self) -> String {
        mermaid::write(&self.sketch())
    }
}

impl fmt::Debug for Diagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Diagram").field("scope", &self.scope).field("depth", &self.depth).finish_non_exhaustive()
    }
}

/// A diagram that is being put together.
#[derive(Default)]
pub(super) struct Sketch {
    pub cards: BTreeMap<Place, Card>,
    /// With the slots at which each ends.
    pub arrows: BTreeMap<(Payload, Place, Place), Vec<String>>,
}

/// What a card stands for. A group of nodes goes by the position of its first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Input(ValueId),
    Forward(usize),
    Backward(usize),
    Output(usize),
}

/// What an arrow carries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Payload {
    Value,
    Gradient,
    Saved,
}

/// One box of a diagram.
pub(super) struct Card {
    pub title: String,
    pub colours: Colours,
    pub rows: Vec<Row>,
}

pub(super) struct Row {
    pub cells: Vec<String>,
    pub is_saved: bool,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(value) => write!(f, "i{value}"),
            Self::Forward(node) => write!(f, "f{node}"),
            Self::Backward(node) => write!(f, "b{node}"),
            Self::Output(output) => write!(f, "o{output}"),
        }
    }
}

impl Payload {
    pub fn colour(self) -> &'static str {
        match self {
            Self::Value => VALUE.line,
            Self::Gradient => GRADIENT.line,
            Self::Saved => SAVED.line,
        }
    }
}

impl Sketch {
    fn connect(&mut self, cargo: Payload, from: Place, to: Place, label: Option<&str>) {
        if from != to {
            let labels = self.arrows.entry((cargo, from, to)).or_default();
            labels.extend(label.filter(|label| labels.iter().all(|own| own != label)).map(str::to_owned));
        }
    }
}

impl Diagram {
    fn shows(&self, node: &Node) -> bool {
        is_in_scope(&node.origin.scope, &self.scope)
    }

    /// The scope that the node is folded into, if any.
    fn folded<'n>(&self, node: &'n Node) -> Option<&'n str> {
        let scope = Some(&*node.origin.scope).filter(|scope| !scope.is_empty() && self.shows(node))?;
        let mut ends = scope.match_indices('.').map(|(at, _)| at).chain([scope.len()]);
        Some(&scope[..ends.nth(self.depth?.saturating_sub(1))?])
    }

    fn sketch(&self) -> Sketch {
        let (flow, graph, mut sketch) = (&self.flow, &self.flow.graph.0, Sketch::default());
        // Only neighbours in the graph's order are folded together, so that no arrow leads back to an earlier card.
        let together = |a: &Node, b: &Node| self.folded(a).is_some() && self.folded(a) == self.folded(b);
        let groups = Vec::from_iter(graph.nodes.chunk_by(together));
        let first = Vec::from_iter(groups.iter().flat_map(|group| group.iter().map(|_| group[0].id)));
        let origin = |value: ValueId| match graph.producer(value) {
            Some(node) => Some(Place::Forward(first[node.id])),
            None => matches!(graph.source_of(value)?.kind, SourceKind::Input).then_some(Place::Input(value)),
        };
        let is_shown = |value: ValueId| graph.producer(value).is_some_and(|node| self.shows(node));

        for group in groups.iter().filter(|group| self.shows(&group[0])) {
            self.add_cards(group, &mut sketch);
        }
        for node in &graph.nodes {
            let is_drawn = |entry: &Entry| entry.value.filter(|&value| self.shows(node) || is_shown(value));
            for entry in flow.forward(node).iter().filter(|entry| entry.permission == Permission::Read) {
                if let Some(from) = is_drawn(entry).and_then(origin) {
                    let label = self.folded(node).is_none().then_some(&*entry.slot);
                    sketch.connect(Payload::Value, from, Place::Forward(first[node.id]), label);
                }
            }
            for entry in flow.backward(node).iter().filter(|entry| entry.permission == Permission::Add) {
                if let Some(Place::Forward(to)) = is_drawn(entry).and_then(origin) {
                    let label = self.folded(node).is_none().then_some(&*entry.slot);
                    sketch.connect(Payload::Gradient, Place::Backward(first[node.id]), Place::Backward(to), label);
                }
            }
        }
        for (index, (name, value)) in graph.outputs.iter().enumerate() {
            let Some(from) = origin(*value).filter(|_| is_shown(*value) || self.scope.is_empty()) else { continue };
            sketch.cards.insert(Place::Output(index), self.terminal(format!("output {name}"), *value));
            sketch.connect(Payload::Value, from, Place::Output(index), None);
            if let (Place::Forward(node), true) = (from, flow.seeds.contains(value) && flow.needs_gradient[*value]) {
                sketch.connect(Payload::Gradient, Place::Output(index), Place::Backward(node), Some("seed"));
            }
        }
        // What an arrow ends at and has no card yet is an input, or lies outside the scope.
        for place in sketch.arrows.keys().flat_map(|&(_, from, to)| [from, to]) {
            let outside = |title| Card { title, colours: PLAIN, rows: Vec::new() };
            sketch.cards.entry(place).or_insert_with(|| match place {
                Place::Input(value) => self.terminal(format!("input {}", flow.name_of(value)), value),
                Place::Backward(node) => outside(format!("{} backward", flow.names[node])),
                Place::Forward(node) => outside(flow.names[node].clone()),
                Place::Output(_) => unreachable!("an output gets its card before its arrows"),
            });
        }
        sketch
    }

    fn terminal(&self, title: String, value: ValueId) -> Card {
        let cells = vec![self.flow.graph.0.values[value].largest.to_string()];
        Card { title, colours: PLAIN, rows: vec![Row { cells, is_saved: false }] }
    }

    /// The group's forward and backward, and the arrow for what is saved between them.
    fn add_cards(&self, group: &[Node], sketch: &mut Sketch) {
        let (flow, node) = (&self.flow, &group[0]);
        let places = [Place::Forward(node.id), Place::Backward(node.id)];
        let (title, [forward, backward], saved) = match self.folded(node) {
            Some(scope) => {
                let (rows, saved) = self.overview(group);
                (scope, rows, Vec::from_iter(saved))
            }
            None => {
                let tasks = [flow.forward(node), flow.backward(node)];
                let saved = tasks[1].iter().filter(|entry| entry.is_saved).map(|entry| entry.slot.clone()).collect();
                (&*flow.names[node.id], tasks.map(|task| task.iter().map(|entry| self.row(entry)).collect()), saved)
            }
        };
        sketch.cards.insert(places[0], Card { title: title.to_owned(), colours: VALUE, rows: forward });
        if group.iter().any(|node| flow.has_backward(node)) {
            let title = format!("{title} backward");
            sketch.cards.insert(places[1], Card { title, colours: GRADIENT, rows: backward });
            saved.iter().for_each(|slot| sketch.connect(Payload::Saved, places[0], places[1], Some(slot)));
        }
    }

    fn row(&self, entry: &Entry) -> Row {
        let graph = &self.flow.graph.0;
        let holds = match entry.value {
            // These have no card and no arrow, which would double the size of the picture.
            Some(value) if graph.source_of(value).is_some_and(|source| !matches!(source.kind, SourceKind::Input)) => {
                format!("{} {}", self.flow.name_of(value), graph.values[value].largest)
            }
            Some(value) => graph.values[value].largest.to_string(),
            None => entry.role.map_or("argument".to_owned(), |role| role.to_string()),
        };
        Row { cells: vec![entry.slot.clone(), entry.permission.to_string(), holds], is_saved: entry.is_saved }
    }

    /// The rows of a folded scope's two cards, and how many tensors other than weights it saves, if any.
    fn overview(&self, group: &[Node]) -> ([Vec<Row>; 2], Option<String>) {
        let (flow, graph) = (&self.flow, &self.flow.graph.0);
        let is_weight = |value: &ValueId| graph.source_of(*value).is_some_and(|source| source.is_stored());
        let weights = BTreeSet::from_iter(group.iter().flat_map(Node::reads).filter(is_weight));
        let parameters = |wanted: &dyn Fn(ValueId) -> bool| {
            let counts = weights.iter().filter(|&&value| wanted(value));
            counted(counts.map(|&value| graph.values[value].largest.count()).sum(), "parameter")
        };
        let saved = Vec::from_iter(group.iter().flat_map(|node| flow.backward(node)).filter(|entry| entry.is_saved));
        let values =
            BTreeSet::from_iter(saved.iter().filter_map(|entry| entry.value).filter(|value| !is_weight(value)));
        let stashes = saved.iter().filter(|entry| entry.value.is_none()).count();

        let row = |text: String| Row { cells: vec![text], is_saved: false };
        let result = group.iter().flat_map(Node::outputs).last().map(|value| graph.values[value].largest.to_string());
        let contents = format!("{}, {}", counted(group.len(), "operator"), parameters(&|_| true));
        let gradients = format!("gradients of {}", parameters(&|value| flow.needs_gradient[value]));
        let mut rows = [Vec::from_iter([contents].into_iter().chain(result).map(row)), vec![row(gradients)]];
        let count = values.len() + stashes;
        let saved = (count > 0).then(|| counted(count, "tensor"));
        for (own, verb) in rows.iter_mut().zip(["saves", "reads"]) {
            own.extend(saved.iter().map(|saved| Row { cells: vec![format!("{verb} {saved}")], is_saved: true }));
        }
        (rows, saved)
    }
}

fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
