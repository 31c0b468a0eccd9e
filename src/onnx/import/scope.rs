//! What the names of one graph stand for, and the translation of its nodes one after the other.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use rten_onnx::onnx::{GraphProto, NodeProto, TensorProto};

use super::context::Context;
use super::node::Node;
use super::operators::{self, Rule};
use super::roles::Role;
use super::value::Value;
use super::{Model, name_of, type_of};
use crate::Result;
use crate::error::{bail, ensure};
use crate::onnx::tensor::Tensors;

/// The most nodes that are translated, and the most that they may become. A loop counts once for each of its rounds.
const MOST_NODES: usize = 1 << 20;

/// What a name stands for. A sequence exists only while the model is imported.
#[derive(Clone)]
pub(super) enum Item<'g> {
    Tensor(Value<'g>),
    Sequence(Vec<Value<'g>>),
}

impl<'g> Item<'g> {
    pub fn tensor(&self) -> Result<Value<'g>> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Sequence(_) => bail!(Unsupported, "it has a sequence where slotgrad needs a tensor"),
        }
    }
}

/// What all scopes of a model share.
pub(super) struct Shared<'m, 'g> {
    pub model: &'m Model,
    roles: &'m HashMap<&'m str, Role>,
    /// Each initializer is declared at its first use.
    declared: RefCell<HashMap<String, Value<'g>>>,
    tensors: RefCell<Tensors>,
    steps: Cell<usize>,
}

impl<'m> Shared<'m, '_> {
    pub fn new(model: &'m Model, roles: &'m HashMap<&'m str, Role>) -> Self {
        Self {
            model,
            roles,
            declared: RefCell::default(),
            tensors: RefCell::new(Tensors::of(&model.path)),
            steps: Cell::new(0),
        }
    }
}

pub(super) struct Scope<'s, 'g> {
    pub context: &'g Context<'g>,
    pub shared: &'s Shared<'s, 'g>,
    outer: Option<&'s Scope<'s, 'g>>,
    items: HashMap<String, Item<'g>>,
}

impl<'s, 'g> Scope<'s, 'g> {
    pub fn outermost(context: &'g Context<'g>, shared: &'s Shared<'s, 'g>) -> Self {
        Self { context, shared, outer: None, items: HashMap::new() }
    }

    pub fn define(&mut self, name: &str, item: Item<'g>) {
        self.items.insert(name.to_owned(), item);
    }

    pub fn get(&self, name: &str) -> Result<Item<'g>> {
        match (self.items.get(name), self.outer) {
            (Some(item), _) => Ok(item.clone()),
            (None, Some(outer)) => outer.get(name),
            (None, None) => self.initializer(name).map(Item::Tensor),
        }
    }

    fn initializer(&self, name: &str) -> Result<Value<'g>> {
        if let Some(&value) = self.shared.declared.borrow().get(name) {
            return Ok(value);
        }
        let Some(data) = self.shared.model.initializers.get(name) else {
            bail!(Name, "no input, initializer or earlier node gives a value named `{name}`")
        };
        let data = data.as_ref().map_err(Clone::clone)?;
        let value = match self.shared.roles.get(name).copied().unwrap_or(Role::Constant) {
            Role::Constant => self.context.constant(data).map_err(|error| error.within(format_args!("`{name}`")))?,
            Role::Statistic => self.context.statistic(name, data),
            Role::Weight { is_transposed } => self.context.weight(name, data, is_transposed),
        };
        self.shared.declared.borrow_mut().insert(name.to_owned(), value);
        Ok(value)
    }

    /// The constant that stands in an attribute or in an inner graph.
    pub fn constant(&self, tensor: &TensorProto) -> Result<Value<'g>> {
        self.context.constant(&self.shared.tensors.borrow_mut().read(tensor.clone())?)
    }

    /// Counts a node, or a round of a loop.
    pub fn count_step(&self) -> Result<()> {
        let steps = self.shared.steps.replace(self.shared.steps.get() + 1);
        Self::check_count(steps.max(self.context.builder.counts().1))
    }

    /// Fails if so many nodes or rounds are too many.
    pub fn check_count(count: usize) -> Result<()> {
        ensure!(
            count <= MOST_NODES,
            Unsupported,
            "with its loops written out, the model has more than {MOST_NODES} nodes, which is the limit"
        );
        Ok(())
    }

    pub fn run(&mut self, proto: &NodeProto) -> Result<()> {
        let results = self.translate(proto).map_err(|error| {
            let name = proto.name.iter().chain(&proto.output).find(|name| !name.is_empty());
            error.within(format_args!("the {} `{}`", type_of(proto), name.map_or("", String::as_str)))
        })?;
        proto.output.iter().zip(results).for_each(|(name, item)| self.define(name, item));
        Ok(())
    }

    fn translate(&self, proto: &NodeProto) -> Result<Vec<Item<'g>>> {
        self.count_step()?;
        let inputs = proto.input.iter().map(|name| (!name.is_empty()).then(|| self.get(name)).transpose());
        let node = Node::new(proto, self, inputs.collect::<Result<_>>()?);
        let _scope = self.context.builder.labelled(proto.name.as_deref().unwrap_or_default());
        let results = match operators::rule(type_of(proto)).expect("all operators have been looked up") {
            Rule::One(rule) => rule(&node).map(|value| vec![Item::Tensor(value)]),
            Rule::Many(rule) => rule(&node).map(|values| values.into_iter().map(Item::Tensor).collect()),
            Rule::Items(rule) => rule(&node),
        };
        // A rule's own error may only follow from one that the graph has recorded.
        let results = self.context.check().and(results)?;
        node.check_all_read(results.len()).map(|()| results)
    }

    /// The outputs of a graph inside a node, given its inputs.
    pub fn call(&self, graph: &GraphProto, inputs: Vec<Item<'g>>) -> Result<Vec<Item<'g>>> {
        ensure!(
            inputs.len() == graph.input.len(),
            Format,
            "its graph takes {} inputs, not {}",
            graph.input.len(),
            inputs.len()
        );
        let mut inner = Scope { outer: Some(self), ..Scope::outermost(self.context, self.shared) };
        graph.input.iter().zip(inputs).for_each(|(input, item)| inner.define(name_of(input), item));
        for tensor in &graph.initializer {
            inner.define(tensor.name.as_deref().unwrap_or_default(), Item::Tensor(self.constant(tensor)?));
        }
        graph.node.iter().try_for_each(|node| inner.run(node))?;
        graph.output.iter().map(|output| inner.get(name_of(output))).collect()
    }
}
