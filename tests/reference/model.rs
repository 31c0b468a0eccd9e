//! The graph of a case.

use std::collections::BTreeMap;

use slotgrad::axis::AnyShape;
use slotgrad::{AnyTensor, ElementType, Graph, GraphBuilder, Init, Registry, Result};

use crate::case::{Case, Data, Role};

/// For each of a case's weights and states, the graph's that hold its values, one after another.
pub type Holders = BTreeMap<String, Vec<String>>;

pub struct Model<'g> {
    pub g: &'g GraphBuilder,
    pub registry: Registry,
    pub case: &'g Case,
    pub holders: Holders,
    values: BTreeMap<String, AnyTensor<'g>>,
}

impl<'g> Model<'g> {
    /// A given value is declared when it is first used, so that a layer can declare its weights instead.
    pub fn value(&mut self, name: &str) -> AnyTensor<'g> {
        if let Some(&known) = self.values.get(name) {
            return known;
        }
        let (g, role, given) = (self.g, self.case.roles[name], self.case.given(name));
        let sizes = &given.sizes[..];
        let tensor = match (role, &given.data) {
            (Role::Weight, _) => g.weight(name, sizes, Init::zeros()).erase(),
            (Role::State, _) => g.state(name, sizes, Init::zeros()).into(),
            (Role::Constant, Data::Floats(values)) => g.constant(sizes, values).erase(),
            (Role::Constant, Data::Integers(values)) => g.constant(sizes, values).erase(),
            (Role::Constant, Data::Flags(values)) => g.constant(sizes, values).erase(),
            (Role::Batch, Data::Floats(_)) => g.input(name, &sizes[1..]).1.erase(),
            (Role::Batch, Data::Integers(_)) => g.index_input(name, &sizes[1..]).1.erase(),
            (Role::Batch, Data::Flags(_)) => g.mask_input(name, &sizes[1..]).1.erase(),
        };
        if matches!(role, Role::Weight | Role::State) {
            self.holders.insert(name.to_owned(), vec![name.to_owned()]);
        }
        self.values.insert(name.to_owned(), tensor);
        tensor
    }
}

/// The sizes of a tensor: none if it follows from a mistake, which `build()` will report.
pub fn sizes(tensor: AnyTensor<'_>) -> Vec<usize> {
    tensor.tensor_type().map(|own| own.sizes()).unwrap_or_default()
}

/// A fault of the translation is a panic, so that every error comes from the library.
pub fn build(case: &Case) -> Result<(Graph, Holders)> {
    let g = GraphBuilder::new();
    let mut model =
        Model { g: &g, registry: Registry::builtin(), case, holders: Holders::new(), values: BTreeMap::new() };
    for node in &case.nodes {
        let results = model.layer(node).unwrap_or_else(|| model.operator(node));
        model.values.extend(node.out.iter().cloned().zip(results));
    }
    for name in &case.outputs {
        let output = model.value(name);
        match output.tensor_type().map(|own| own.element()) {
            Some(ElementType::I64) => _ = output.typed::<AnyShape, i64>().output_named(name),
            Some(ElementType::Bool) => _ = output.typed::<AnyShape, bool>().output_named(name),
            _ => _ = output.typed::<AnyShape, f32>().output_named(name),
        }
    }
    let holders = model.holders;
    Ok((g.build()?, holders))
}
