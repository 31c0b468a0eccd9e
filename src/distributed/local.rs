//! Builds the graph that one rank of a tensor-parallel group runs. Each split tensor shrinks to the rank's own part,
//! and collectives are inserted where the ranks need each other's data. Batch norms are also synchronised here.
//!
//! The new graph has its sources and outputs at the same positions as the model, so the model's keys work for it too.

use foldhash::HashMap;

use super::Parallel;
use crate::error::{Origin, ensure};
use crate::graph::draft::{Draft, NamedSize};
use crate::graph::{Definition, GraphData, Marks, Node, SizeRef, Slots, SourceKind, ValueId};
use crate::ops::batch_norm::SyncBatchNorm;
use crate::ops::exchange::{Parts, Summed, Sums};
use crate::ops::spread::{self, Cut, Spread, Spreads};
use crate::ops::{BatchNorm, Slice};
use crate::ranks::{Mesh, Partition, Ranks};
use crate::task::{DynOperator, Mode, Role};
use crate::{Graph, Result};

pub(super) struct Local {
    pub graph: Graph,
    /// For each source, how it is split, if it is a weight that each rank keeps only a part of. The list is empty if
    /// the model is used unchanged.
    pub splits: Vec<Option<Partition>>,
}

impl Local {
    /// The graph of this rank of `mesh`. `loss` is the position of the loss among the outputs.
    pub fn of(model: &Graph, mesh: &Mesh, parallel: Parallel, loss: Option<usize>) -> Result<Self> {
        let (graph, ranks) = (&*model.0, &mesh.tensor);
        let mut spreads = Spreads::of(graph)?;
        ensure!(
            loss.is_none_or(|loss| spreads.values[graph.outputs[loss].1] != Spread::Replica),
            Graph,
            "the loss follows from a replica that no layer has split, so each rank's gradient would count: remove that \
         `replicate()`"
        );
        spreads.obstacle.take().filter(|_| ranks.count() > 1).map_or(Ok(()), Err)?;
        let syncs_norms = parallel.syncs_norms && mesh.data.count() > 1;
        if ranks.count() == 1 && !syncs_norms {
            return Ok(Self { graph: model.clone(), splits: Vec::new() });
        }
        let stored = split_weights(graph, &mut spreads);
        let (values, converted) = (vec![usize::MAX; graph.values.len()], HashMap::default());
        let mut writer = Writer { graph, spreads, ranks, draft: Draft::new(), values, converted };
        writer.draft.graph.id = graph.id;
        for variable in &graph.variables {
            writer.draft.variable(&variable.name, variable.max)?;
        }
        let mut splits = Vec::new();
        for source in &graph.sources {
            let spread = stored.get(&source.value).copied().unwrap_or(Spread::Whole);
            writer.spreads.values[source.value] = spread;
            splits.push(writer.part(source.value, spread).map_err(|error| error.at(&source.origin))?);
            let (axes, element) = (writer.axes(source.value, &source.sizes, spread)?, graph.type_of(source).element());
            writer.values[source.value] = writer.draft.add_source(
                source.name.clone(),
                source.kind.clone(),
                element,
                axes,
                source.origin.clone(),
            )?;
        }
        for node in &graph.nodes {
            writer.node(node, syncs_norms.then_some(&mesh.data)).map_err(|error| node.blame(error))?;
        }
        for (name, value) in &graph.outputs {
            let origin = graph.producer(*value).map(|node| node.origin.clone()).unwrap_or_default();
            let whole = writer.convert(*value, Spread::Whole, &origin, Marks::default())?;
            writer.draft.add_output(name.clone(), whole)?;
        }
        Ok(Self { graph: writer.draft.finish(), splits })
    }
}

/// Finds the weights that every use wants split along the same axis, and returns how each is split. A rank stores only
/// its own part of those.
fn split_weights(graph: &GraphData, spreads: &mut Spreads<'_>) -> HashMap<ValueId, Spread> {
    let mut uses = HashMap::<ValueId, Vec<Spread>>::default();
    let operands = graph.nodes.iter().flat_map(|node| node.operands().zip(spreads.operands[node.id].clone()));
    for (value, spread) in operands.chain(graph.outputs.iter().map(|(_, value)| (*value, Spread::Whole))) {
        if graph.source_of(value).is_some_and(|source| matches!(source.kind, SourceKind::Weight(_))) {
            uses.entry(value).or_default().push(spread);
        }
    }
    let split = |(value, uses): (ValueId, Vec<Spread>)| {
        let Spread::Split { axis, cut } = uses[0] else { return None };
        let along = |spread: &Spread| match *spread {
            Spread::Split { axis: own, cut } if own == axis => Some(cut),
            _ => None,
        };
        uses.iter().map(along).collect::<Option<Vec<Cut>>>()?.into_iter().for_each(|other| spreads.join(cut, other));
        Some((value, uses[0]))
    };
    uses.into_iter().filter_map(split).collect()
}

/// Writes the rank's graph into `draft`, node by node of the model's `graph`.
struct Writer<'a> {
    graph: &'a GraphData,
    spreads: Spreads<'a>,
    ranks: &'a Ranks,
    draft: Draft,
    /// For each value of the model, the value that stands for it in the rank's graph.
    values: Vec<ValueId>,
    /// The results of `convert` so far, so that no conversion is added twice. The key is the model's value, the spread
    /// that was wanted, and whether the conversion stops the gradient.
    converted: HashMap<(ValueId, Spread, bool), ValueId>,
}

impl Writer<'_> {
    /// How `value` is divided among the ranks if it has this `spread`. `None` unless it is split among several ranks.
    fn part(&self, value: ValueId, spread: Spread) -> Result<Option<Partition>> {
        let (Spread::Split { axis, cut }, count @ 2..) = (spread, self.ranks.count()) else { return Ok(None) };
        let (whole, pieces) = (self.graph.values[value].largest.clone(), self.spreads.pieces(cut));
        ensure!(
            pieces >= count,
            Size,
            "{} can be cut into only {pieces} pieces here, which are too few for {count} ranks: use fewer in \
             `Parallel::tensor`",
            whole.axes()[axis]
        );
        Ok(Some(Partition { whole, axis, pieces, ranks: self.ranks.clone() }))
    }

    /// The names and sizes of the axes that a source, or the value in a size slot, has on this rank.
    fn axes(&self, value: ValueId, sizes: &[SizeRef], spread: Spread) -> Result<Vec<NamedSize>> {
        let each = sizes.iter().map(|&size| match size {
            SizeRef::Of(other, axis) => SizeRef::Of(self.values[other], axis),
            size => size,
        });
        let mut axes =
            Vec::from_iter(self.graph.values[value].largest.axes().iter().map(|axis| axis.name.clone()).zip(each));
        if let Some(part) = self.part(value, spread)? {
            let (name, size) = &mut axes[part.axis];
            ensure!(matches!(size, SizeRef::Fixed(_)), Size, "{name} is variable, {FIXED}");
            *size = SizeRef::Fixed(part.positions(self.ranks.rank()).len());
        }
        Ok(axes)
    }

    fn node(&mut self, node: &Node, data: Option<&Ranks>) -> Result<()> {
        let mut wanted = self.spreads.operands[node.id].clone().into_iter();
        let mut slots = Slots::new();
        for (slot, values) in node.signature().slots().iter().zip(&node.slots) {
            let bound = values.iter().filter(|_| slot.role().is_bound()).zip(&mut wanted);
            let own = bound.map(|(&value, wanted)| match &self.graph.values[value].definition {
                Definition::Sizes(sizes) => {
                    self.axes(value, sizes, wanted).and_then(|axes| self.draft.add_sizes(&axes))
                }
                _ => {
                    let stops_gradient = slot.role() == Role::State || !node.has_gradient(slot);
                    self.convert(value, wanted, &node.origin, Marks { stops_gradient, ..node.marks })
                }
            });
            slots.push(own.collect::<Result<_>>()?);
        }
        if let Some(output) = node.outputs().next().filter(|_| spread::is_parallel(node)) {
            // A parallel operator only asks for its operand in another spread. That conversion has been added above, so
            // the operator needs no node.
            self.values[output] = slots[0][0];
            return Ok(());
        }
        let norm = node.operator.downcast::<BatchNorm>().filter(|norm| norm.mode != Some(Mode::Evaluation));
        let (operator, marks) = match norm.zip(data) {
            Some((&norm, ranks)) => {
                let operator = SyncBatchNorm { norm, place: node.id, ranks: ranks.clone() };
                (operator.into(), Marks { is_collective: true, ..node.marks })
            }
            None => (node.operator.clone(), node.marks),
        };
        let outputs = Vec::from_iter(self.draft.add_node(operator, slots, node.origin.clone(), marks)?.outputs());
        let mut label = node.label;
        for (value, own) in node.outputs().zip(outputs) {
            self.name(own, value);
            self.values[value] = own;
            if let Some(Partition { axis, whole, .. }) = self.part(value, self.spreads.values[value])? {
                ensure!(!self.draft.varies(own, axis), Size, "{} is variable, {FIXED}", whole.axes()[axis]);
                // Ranks draw the same random numbers for a value that they all have, and different ones for their own
                // parts of a split value.
                label = node.label.wrapping_add(self.ranks.rank() as u64);
            }
        }
        self.draft.graph.nodes.last_mut().expect("it has just been added").label = label;
        Ok(())
    }

    fn name(&mut self, own: ValueId, value: ValueId) {
        let names = self.graph.values[value].largest.axes().iter().map(|axis| axis.name.clone());
        self.draft.name_axes(own, &Vec::from_iter(names));
    }

    /// Returns the value of the rank's graph that holds the model's `value` in the `wanted` spread. If that differs
    /// from the spread in which it was computed, this adds the slice or the collective that converts it.
    fn convert(&mut self, value: ValueId, wanted: Spread, origin: &Origin, marks: Marks) -> Result<ValueId> {
        let (has, own, key) = (self.spreads.values[value], self.values[value], (value, wanted, marks.stops_gradient));
        if let Some(&known) = self.converted.get(&key) {
            return Ok(known);
        }
        let (place, ranks) = (value, self.ranks.clone());
        let has_gradient = self.spreads.has_gradient[value] && !marks.stops_gradient;
        let sums = |summed| DynOperator::from(Sums { summed, place, ranks: ranks.clone() });
        let parts = |combines, Partition { axis, pieces, ranks, .. }| {
            Parts { combines, sums_gradient: false, axis, pieces, place, ranks }.into()
        };
        let mut length = None;
        let operator = match (has, wanted, self.part(value, has)?, self.part(value, wanted)?) {
            _ if ranks.count() == 1 => return Ok(own),
            (_, _, Some(part), None) => parts(true, part),
            (Spread::Whole | Spread::Replica, _, _, Some(part)) => {
                ensure!(
                    !self.draft.varies(own, part.axis),
                    Size,
                    "{} is variable, {FIXED}",
                    part.whole.axes()[part.axis]
                );
                if has == Spread::Whole && has_gradient {
                    parts(false, part)
                } else {
                    let positions = part.positions(ranks.rank());
                    length = Some(self.draft.add_sizes(&[("".into(), SizeRef::Fixed(positions.len()))])?);
                    Slice::new(part.axis, positions.start).into()
                }
            }
            (Spread::Partial, Spread::Whole, ..) => sums(Summed::Value),
            (Spread::Whole, Spread::Replica, ..) if has_gradient => sums(Summed::Gradient),
            (Spread::Whole, Spread::Partial, ..) => sums(Summed::Later),
            _ => return Ok(own),
        };
        let mut slots: Slots = vec![Default::default(); operator.signature().slots().len()];
        slots[0].push(own);
        slots[1].extend(length);
        let marks = Marks { is_collective: length.is_none(), ..marks };
        let converted = self.draft.add_node(operator, slots, origin.clone(), marks)?.outputs().next();
        let converted = converted.expect("each of them has an output");
        self.name(converted, value);
        self.converted.insert(key, converted);
        Ok(converted)
    }
}

const FIXED: &str = "so it cannot be split across ranks: split a fixed axis, and leave the batch to `Parallel::data()`";
