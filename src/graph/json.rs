//! A graph as JSON. `docs/formats.md` describes the format.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use half::{bf16, f16};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::draft::{Draft, NamedSize, check_rules};
use super::{Definition, Graph, GraphData, Literal, Node, Registry, SizeRef, Source, SourceKind, ValueId, number_text};
use crate::error::{Origin, bail, ensure, listed};
use crate::task::attributes::Tree;
use crate::task::{Element, ElementType, TensorType};
use crate::{Error, ErrorKind, Result};

const FORMAT: &str = "slotgrad-graph";
const VERSION: u32 = 1;

/// Parses `text`, after checking that its header has the format `name` and the version `known`. Error messages call the
/// document a `what`.
pub(crate) fn read_versioned<T: DeserializeOwned>(text: &str, (name, known): (&str, u32), what: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format: String,
        version: u32,
    }

    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let invalid = |cause| Error::new(ErrorKind::Format, format!("the {what}'s JSON is not valid: {cause}"));
    let Header { format, version } = serde_json::from_str(text).map_err(invalid)?;
    ensure!(format == name, Format, "this is not a slotgrad {what}: its format is `{format}`, not `{name}`");
    ensure!(
        version == known,
        Format,
        "the {what} has format version {version}, but this slotgrad reads {known}: update it"
    );
    serde_json::from_str(text).map_err(invalid)
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    format: String,
    version: u32,
    sources: Vec<SavedSource>,
    nodes: Vec<SavedNode>,
    outputs: Vec<(String, ValueId)>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedSource {
    id: ValueId,
    name: String,
    element: ElementType,
    axes: Vec<(String, SavedSize)>,
    kind: SavedKind,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedKind {
    Input,
    Weight(Json),
    State(Json),
    Constant(Json),
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a size: a number, {variable, up_to} or {value, axis}")]
enum SavedSize {
    Fixed(usize),
    Variable { variable: String, up_to: usize },
    Of { value: ValueId, axis: usize },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedNode {
    operator: String,
    version: u32,
    attributes: Json,
    scope: String,
    slots: BTreeMap<String, Vec<SavedOperand>>,
    /// The id and the axis names of each output.
    outputs: Vec<(ValueId, Vec<String>)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    recompute: Option<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    without_gradient: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "the id of a value, or a list of named sizes")]
enum SavedOperand {
    Value(ValueId),
    Sizes(Vec<(String, SavedSize)>),
}

impl Graph {
    /// The graph as JSON: its structure, constants and initializers, but not the values of its weights.
    pub fn to_json(&self) -> Result<String> {
        let graph = &*self.0;
        // Ids count the tensors in the order of the file, so that equal graphs give equal text.
        let mut ids = vec![0; graph.values.len()];
        let tensors = graph.sources.iter().map(|source| source.value).chain(graph.nodes.iter().flat_map(Node::outputs));
        tensors.enumerate().for_each(|(id, value)| ids[value] = id);
        let writer = Writer { graph, ids };
        let document = Document {
            format: FORMAT.to_owned(),
            version: VERSION,
            sources: graph.sources.iter().map(|source| writer.source(source)).collect::<Result<_>>()?,
            nodes: graph.nodes.iter().map(|node| writer.node(node)).collect::<Result<_>>()?,
            outputs: graph.outputs.iter().map(|(name, value)| (name.clone(), writer.ids[*value])).collect(),
        };
        serde_json::to_string(&document).map_err(malformed)
    }

    /// Reads what [`to_json`](Self::to_json) wrote, and checks it as `build()` does. Get the keys of the new graph by
    /// name, from [`input`](Self::input) and [`output`](Self::output).
    pub fn from_json(text: &str, registry: &Registry) -> Result<Self> {
        let document: Document = read_versioned(text, (FORMAT, VERSION), "graph")?;
        let mut reader = Reader { draft: Draft::new(), values: HashMap::new(), registry };
        for (index, source) in document.sources.into_iter().enumerate() {
            reader.source(source).map_err(|error| error.within(format_args!("source {index} of the graph")))?;
        }
        for (index, node) in document.nodes.into_iter().enumerate() {
            reader.node(node).map_err(|error| error.within(format_args!("node {index} of the graph")))?;
        }
        for (name, id) in document.outputs {
            let value = reader.value(id).map_err(|error| error.within(format_args!("the output `{name}`")))?;
            reader.draft.add_output(name, value)?;
        }
        check_rules(&reader.draft.graph)?;
        Ok(reader.draft.finish())
    }

    /// Any value as JSON, in the spelling that attributes have, which loses neither NaN nor infinity.
    pub(crate) fn encode_value(value: &impl Serialize) -> Result<String> {
        let json = Tree::of(value).map(number_text::to_json);
        json.map(|json| json.to_string()).map_err(|cause| Error::new(ErrorKind::Format, format!("no JSON: {cause}")))
    }

    /// Undoes [`encode_value`](Self::encode_value).
    pub(crate) fn decode_value<T: DeserializeOwned>(text: &str) -> Result<T> {
        let json = serde_json::from_str(text).map_err(|cause| cause.to_string());
        let value =
            json.and_then(|json| T::deserialize(number_text::from_json(json)).map_err(|cause| cause.to_string()));
        value.map_err(|cause| Error::new(ErrorKind::Format, format!("it is not what this program expects: {cause}")))
    }

    /// The name and type of each weight and state: what is saved beside the JSON.
    pub(crate) fn stored(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        self.0.described(|kind| matches!(kind, SourceKind::Weight(_) | SourceKind::State(_)))
    }
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Format, format!("the graph's JSON is not valid: {cause}"))
}

fn encode(value: impl Serialize) -> Result<Json> {
    Tree::of(value).map(number_text::to_json).map_err(malformed)
}

fn decode<T: DeserializeOwned>(json: Json) -> Result<T> {
    T::deserialize(number_text::from_json(json)).map_err(malformed)
}

/// Calls `convert` with the Rust type of `element` and the type that stores it in JSON, which is `f32` for 16-bit
/// floats.
macro_rules! by_element {
    ($element:expr, $convert:ident($argument:expr, $half:ident)) => {
        match $element {
            ElementType::F32 => $convert::<f32, f32>($argument, |same| same),
            ElementType::Bf16 => $convert($argument, bf16::$half),
            ElementType::F16 => $convert($argument, f16::$half),
            ElementType::I64 => $convert::<i64, i64>($argument, |same| same),
            ElementType::I32 => $convert::<i32, i32>($argument, |same| same),
            ElementType::U8 => $convert::<u8, u8>($argument, |same| same),
            ElementType::Bool => $convert::<bool, bool>($argument, |same| same),
            ElementType::Blocks(_) => unreachable!("no constant has blocks"),
        }
    };
}

fn encode_literal<E: Element, T: Serialize>(literal: &Literal, convert: fn(E) -> T) -> Result<Json> {
    encode(Vec::from_iter(E::from_bytes(literal.bytes()).unwrap_or_default().iter().map(|&value| convert(value))))
}

fn decode_literal<T: DeserializeOwned, E: Element>(json: Json, convert: fn(T) -> E) -> Result<Literal> {
    Ok(Literal::new(E::to_bytes(&Vec::from_iter(decode::<Vec<T>>(json)?.into_iter().map(convert)))))
}

struct Writer<'a> {
    graph: &'a GraphData,
    ids: Vec<usize>,
}

impl Writer<'_> {
    fn axes(&self, value: ValueId, sizes: &[SizeRef]) -> Vec<(String, SavedSize)> {
        let sizes = sizes.iter().map(|size| match *size {
            SizeRef::Fixed(size) => SavedSize::Fixed(size),
            SizeRef::Variable(index) => {
                let variable = &self.graph.variables[index];
                SavedSize::Variable { variable: variable.name.clone(), up_to: variable.max }
            }
            SizeRef::Of(value, axis) => SavedSize::Of { value: self.ids[value], axis },
        });
        self.names(value).into_iter().zip(sizes).collect()
    }

    fn names(&self, value: ValueId) -> Vec<String> {
        self.graph.values[value].largest.axes.iter().map(|axis| axis.name.to_string()).collect()
    }

    fn source(&self, source: &Source) -> Result<SavedSource> {
        let element = self.graph.type_of(source).element();
        let kind = match &source.kind {
            SourceKind::Input => SavedKind::Input,
            SourceKind::Weight(init) => SavedKind::Weight(encode(init)?),
            SourceKind::State(init) => SavedKind::State(encode(init)?),
            SourceKind::Constant(literal) => {
                SavedKind::Constant(by_element!(element, encode_literal(literal, to_f32))?)
            }
        };
        let axes = self.axes(source.value, &source.sizes);
        Ok(SavedSource { id: self.ids[source.value], name: source.name.clone(), element, axes, kind })
    }

    fn node(&self, node: &Node) -> Result<SavedNode> {
        let mut slots = BTreeMap::<_, Vec<_>>::new();
        for (slot, value) in node.bindings().filter(|(slot, _)| slot.role().is_bound()) {
            slots.entry(slot.name().to_owned()).or_default().push(match &self.graph.values[value].definition {
                Definition::Sizes(sizes) => SavedOperand::Sizes(self.axes(value, sizes)),
                _ => SavedOperand::Value(self.ids[value]),
            });
        }
        Ok(SavedNode {
            operator: node.signature().name().to_owned(),
            version: node.signature().version(),
            attributes: number_text::to_json(node.operator.0.attributes().map_err(|error| node.blame(error))?),
            scope: node.origin.scope.to_string(),
            slots,
            outputs: node.outputs().map(|value| (self.ids[value], self.names(value))).collect(),
            recompute: node.marks.block,
            without_gradient: node.marks.stops_gradient,
        })
    }
}

struct Reader<'a> {
    draft: Draft,
    /// Maps each id in the file to the value that has been made for it in the draft.
    values: HashMap<usize, ValueId>,
    registry: &'a Registry,
}

impl Reader<'_> {
    fn value(&self, id: usize) -> Result<ValueId> {
        match self.values.get(&id) {
            Some(value) => Ok(*value),
            None => bail!(Format, "it uses the value {id}, which nothing before it defines"),
        }
    }

    fn define(&mut self, id: usize, value: ValueId) -> Result<()> {
        ensure!(self.values.insert(id, value).is_none(), Format, "the value {id} is defined twice");
        Ok(())
    }

    fn axes(&mut self, axes: Vec<(String, SavedSize)>) -> Result<Vec<NamedSize>> {
        let size = |(name, size): (String, SavedSize)| {
            let size = match size {
                SavedSize::Fixed(size) => SizeRef::Fixed(size),
                SavedSize::Variable { variable, up_to } => self.draft.variable(&variable, up_to)?,
                SavedSize::Of { value, axis } => {
                    let value = self.value(value)?;
                    self.draft.graph.values[value].largest.axis(axis)?;
                    SizeRef::Of(value, axis)
                }
            };
            Ok((Cow::Owned(name), size))
        };
        axes.into_iter().map(size).collect()
    }

    fn source(&mut self, saved: SavedSource) -> Result<()> {
        let kind = match saved.kind {
            SavedKind::Input => SourceKind::Input,
            SavedKind::Weight(init) => SourceKind::Weight(decode(init)?),
            SavedKind::State(init) => SourceKind::State(decode(init)?),
            SavedKind::Constant(json) => {
                SourceKind::Constant(by_element!(saved.element, decode_literal(json, from_f32))?)
            }
        };
        let axes = self.axes(saved.axes)?;
        let value = self.draft.add_source(saved.name, kind, saved.element, axes, Origin::default())?;
        self.define(saved.id, value)
    }

    fn node(&mut self, saved: SavedNode) -> Result<()> {
        let operator = self.registry.load(&saved.operator, saved.version, saved.attributes)?;
        let (signature, name) = (operator.signature(), &saved.operator);
        let mut slots = vec![smallvec::SmallVec::new(); signature.slots().len()];
        for (slot, operands) in saved.slots {
            let Some(position) = signature.position(&slot) else {
                let known = listed(signature.slots().iter().map(|slot| slot.name()));
                bail!(Binding, "`{name}` has no slot `{slot}`: its slots are {known}")
            };
            for operand in operands {
                slots[position].push(match operand {
                    SavedOperand::Value(id) => self.value(id)?,
                    SavedOperand::Sizes(axes) => self.axes(axes).and_then(|axes| self.draft.add_sizes(&axes))?,
                });
            }
        }
        let origin = Origin { scope: saved.scope.into(), ..Origin::default() };
        let marks =
            super::Marks { block: saved.recompute, stops_gradient: saved.without_gradient, ..Default::default() };
        let node = self.draft.add_node(operator, slots, origin, marks).map_err(|error| error.within(name))?;
        let outputs = Vec::from_iter(node.outputs());
        let ranks = outputs.iter().map(|&value| self.draft.graph.values[value].largest.rank());
        let fits = ranks.eq(saved.outputs.iter().map(|(_, names)| names.len()));
        ensure!(fits, Format, "the outputs listed for `{name}` are not those that it computes");
        for (value, (id, names)) in outputs.into_iter().zip(saved.outputs) {
            self.draft.name_axes(value, &Vec::from_iter(names.into_iter().map(Cow::Owned)));
            self.define(id, value)?;
        }
        Ok(())
    }
}
