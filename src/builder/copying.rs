//! Records a finished graph again, so that a pass can change its limits or put more layers into it.

use std::borrow::Cow;
use std::sync::Arc;

use super::{AnyTensor, Context, ContextGuard, GraphBuilder};
use crate::error::{Origin, bail, listed};
use crate::graph::draft::{Draft, NamedSize};
use crate::graph::{Definition, GraphData, Marks, Node, SizeRef, Source, ValueId};
use crate::{Axis, Graph, Result};

/// Maps each value and each variable of the `original` graph to its copy in another graph's draft.
pub(super) struct Counterparts<'a> {
    pub original: &'a GraphData,
    pub values: Vec<Option<ValueId>>,
    pub variables: Vec<Option<SizeRef>>,
}

impl<'a> Counterparts<'a> {
    pub fn new(original: &'a GraphData) -> Self {
        Self { original, values: vec![None; original.values.len()], variables: vec![None; original.variables.len()] }
    }

    pub fn of(&self, value: ValueId) -> ValueId {
        self.values[value].expect("a value precedes its use")
    }

    pub fn names(&self, value: ValueId) -> Vec<Cow<'static, str>> {
        self.original.values[value].largest.axes.iter().map(|axis| axis.name.clone()).collect()
    }

    /// Translates the axes of `value` for the draft. A variable that has no copy yet is declared with its original name
    /// and limit.
    fn axes(&self, draft: &mut Draft, value: ValueId, sizes: &[SizeRef]) -> Result<Vec<NamedSize>> {
        let size = |&size| match size {
            SizeRef::Fixed(_) => Ok(size),
            SizeRef::Of(other, axis) => Ok(SizeRef::Of(self.of(other), axis)),
            SizeRef::Variable(index) => {
                let own = &self.original.variables[index];
                self.variables[index].map_or_else(|| draft.variable(&own.name, own.max), Ok)
            }
        };
        self.names(value).into_iter().zip(sizes.iter().map(size)).map(|(name, size)| Ok((name, size?))).collect()
    }

    fn copy_source(&mut self, draft: &mut Draft, source: &Source) -> Result<()> {
        let (axes, element) = (self.axes(draft, source.value, &source.sizes)?, self.original.type_of(source).element());
        let copy = draft.add_source(source.name.clone(), source.kind.clone(), element, axes, source.origin.clone())?;
        self.values[source.value] = Some(copy);
        Ok(())
    }

    pub fn copy_node(&mut self, draft: &mut Draft, node: &Node, origin: Origin, marks: Marks) -> Result<()> {
        for value in node.operands() {
            if let Definition::Sizes(sizes) = &self.original.values[value].definition {
                let axes = self.axes(draft, value, sizes)?;
                self.values[value] = Some(draft.add_sizes(&axes)?);
            }
        }
        let slots = node.signature().slots().iter().zip(&node.slots);
        let slots =
            slots.map(|(slot, own)| own.iter().filter(|_| slot.role().is_bound()).map(|&own| self.of(own)).collect());
        let copy = draft.add_node(node.operator.clone(), slots.collect(), origin, marks);
        let outputs = Vec::from_iter(copy.map_err(|error| node.blame(error))?.outputs());
        for (old, new) in node.outputs().zip(outputs) {
            draft.name_axes(new, &self.names(old));
            self.values[old] = Some(new);
        }
        Ok(())
    }
}

/// A copy of a graph that is being made, node by node. Its inputs and outputs keep their positions, so the keys of the
/// original also fit the copy.
pub(crate) struct GraphCopy<'a> {
    builder: GraphBuilder,
    copies: Counterparts<'a>,
}

impl<'a> GraphCopy<'a> {
    /// Copies the sources. Each variable gets the limit that `limit` makes of its name and its present one.
    pub fn start(original: &'a GraphData, limit: impl Fn(&str, usize) -> usize) -> Result<Self> {
        Self::with_sources(original, limit, |_| true)
    }

    /// Like `start`, but copies only the sources for which `is_kept` is true. Leaving any out can change the inputs'
    /// keys.
    fn with_sources(
        original: &'a GraphData,
        limit: impl Fn(&str, usize) -> usize,
        is_kept: impl Fn(&Source) -> bool,
    ) -> Result<Self> {
        let (mut builder, mut copies) = (GraphBuilder::new(), Counterparts::new(original));
        let draft = &mut builder.0.get_mut().draft;
        for (copy, variable) in copies.variables.iter_mut().zip(&original.variables) {
            *copy = Some(draft.variable(&variable.name, limit(&variable.name, variable.max))?);
        }
        original
            .sources
            .iter()
            .filter(|source| is_kept(source))
            .try_for_each(|source| copies.copy_source(draft, source))?;
        Ok(Self { builder, copies })
    }

    /// Copies the next node.
    pub fn node(&mut self, node: &Node) -> Result<()> {
        self.copies.copy_node(&mut self.builder.0.get_mut().draft, node, node.origin.clone(), node.marks)
    }

    /// Inserts layers after `node`, which has been copied already. The closure `follow` gets the copies of `input` and
    /// of the node's first output, and later nodes read its result instead of that output. The closure runs in `scope`
    /// with sharing allowed, so it may declare the same weights again.
    pub fn follow(
        &mut self,
        (node, input): (&Node, ValueId),
        scope: &str,
        follow: impl for<'g> FnOnce(AnyTensor<'g>, AnyTensor<'g>) -> AnyTensor<'g>,
    ) -> Result<()> {
        let output = node.outputs().next().expect("a layer has an output");
        let [x, y] =
            [input, output].map(|value| AnyTensor { graph: &self.builder, value: Some(self.copies.of(value)) });
        let (marks, allowed, caller) = (node.marks, node.origin.allowed, node.origin.location);
        let entered: ContextGuard<'_> = self.builder.change(|building| {
            building.context = Context { scope: scope.into(), shared: true, marks, allowed, caller }
        });
        let result = follow(x, y).value;
        drop(entered);
        self.copies.values[output] = result;
        self.builder.recorded(|_| Ok(()))
    }

    pub fn finish(mut self) -> Result<Graph> {
        for (name, value) in &self.copies.original.outputs {
            let value = self.copies.of(*value);
            self.builder.0.get_mut().draft.add_output(name.clone(), value)?;
        }
        let mut copy = Arc::unwrap_or_clone(self.builder.build()?.0);
        (copy.id, copy.fitted) = (self.copies.original.id, self.copies.original.fitted.clone());
        Ok(Graph(Arc::new(copy)))
    }
}

impl Graph {
    /// The same model, in which a variable `axis` may have a size up to `limit`. The keys of this graph fit that one too.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch);
    /// let g = GraphBuilder::new();
    /// let (input, x) = g.input("x", (Batch.up_to(2),));
    /// let sum = x.sum_all().output();
    /// let mut session = Session::inference(g.build()?.with_limit(Batch, 100)?).build()?;
    /// assert_eq!(*session.predict(&Feed::new().with(input, &[1.0; 100]), sum)?, [100.0]);
    /// # Result::<()>::Ok(())
    /// ```
    pub fn with_limit<A: Axis>(&self, _axis: A, limit: usize) -> Result<Self> {
        let names = || self.0.variables.iter().map(|variable| &variable.name);
        if names().all(|name| name != A::NAME) {
            bail!(
                Name,
                "{} is no variable axis of this graph, which has {}: declare it with `up_to`",
                A::NAME,
                listed(names())
            );
        }
        let mut copying = GraphCopy::start(&self.0, |name, present| if name == A::NAME { limit } else { present })?;
        self.0.nodes.iter().try_for_each(|node| copying.node(node))?;
        copying.finish()
    }
}

#[cfg(feature = "onnx")]
impl Graph {
    /// This graph with all its inputs, but nothing else that its outputs do not need.
    pub(crate) fn pruned(&self) -> Result<Self> {
        let needed = self.0.ancestors(self.0.outputs.iter().map(|(_, value)| *value), true);
        let is_kept = |source: &Source| needed[source.value] || matches!(source.kind, crate::graph::SourceKind::Input);
        let mut copying = GraphCopy::with_sources(&self.0, |_, limit| limit, is_kept)?;
        self.0
            .nodes
            .iter()
            .filter(|node| node.outputs().any(|value| needed[value]))
            .try_for_each(|node| copying.node(node))?;
        copying.finish()
    }

    /// For each axis of each value, whether its size depends on a variable.
    pub(crate) fn varying_axes(&self) -> Result<Vec<Vec<bool>>> {
        let mut copying = GraphCopy::start(&self.0, |_, limit| limit)?;
        self.0.nodes.iter().try_for_each(|node| copying.node(node))?;
        let draft = &copying.builder.0.get_mut().draft;
        let axes = |(value, copy): (&crate::graph::Value, &Option<ValueId>)| {
            (0..value.largest.rank()).map(|axis| copy.is_some_and(|copy| draft.varies(copy, axis))).collect()
        };
        Ok(self.0.values.iter().zip(&copying.copies.values).map(axes).collect())
    }
}
