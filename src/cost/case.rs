//! One operator at given sizes.

use serde::Serialize;

use super::CostModel;
use crate::axis::AnyShape;
use crate::error::bail;
use crate::session::Cost;
use crate::task::{DynOperator, Mode, Role};
use crate::{AnyTensor, Device, ElementType, GraphBuilder, Init, Result, Session};

/// A call of an operator, with the sizes of what stands in its slots.
#[derive(Clone, Debug)]
#[must_use]
pub struct OperatorCase {
    operator: DynOperator,
    slots: Vec<(String, ElementType, Vec<usize>)>,
    mode: Mode,
}

/// What [`CostModel::operator`] finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OperatorCost {
    /// Its forward, with the copies that row-major operands and results need.
    pub forward: Cost,
    /// Its backward, for every gradient. `None` if it has none.
    pub backward: Option<Cost>,
    /// The bytes that a device allocates to run it: weights, states, results, gradients, stash and scratch.
    pub allocated: usize,
}

impl OperatorCase {
    /// No slot is bound yet, and the mode is training.
    pub fn new(operator: impl Into<DynOperator>) -> Self {
        Self { operator: operator.into(), slots: Vec::new(), mode: Mode::Training }
    }

    /// Puts a tensor of `f32` with these sizes in `slot`, or just the sizes if it takes those.
    pub fn bind(self, slot: impl Into<String>, sizes: impl Into<Vec<usize>>) -> Self {
        self.bind_as(slot, ElementType::F32, sizes)
    }

    /// [`bind`](Self::bind) for another element type.
    pub fn bind_as(mut self, slot: impl Into<String>, element: ElementType, sizes: impl Into<Vec<usize>>) -> Self {
        self.slots.push((slot.into(), element, sizes.into()));
        self
    }

    /// The mode in which it runs.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }
}

impl CostModel {
    /// Measures one operator on `device`. Floats lie between 0 and 1, indices are 0 unless they choose rows of a table, and masks are true.
    pub fn operator(&mut self, case: &OperatorCase, device: &Device) -> Result<OperatorCost> {
        let (g, signature) = (GraphBuilder::new(), case.operator.signature());
        let mut call = g.apply(case.operator.clone());
        for (index, (slot, element, sizes)) in case.slots.iter().enumerate() {
            let (name, role) =
                (format!("{slot}{index}"), signature.position(slot).map(|at| signature.slots()[at].role()));
            call = match role {
                Some(Role::Size) => call.bind_sizes(slot, &sizes[..]),
                Some(Role::State) => call.bind(slot, g.any_state(&name, *element, sizes, Init::constant(1.0))),
                Some(Role::Weight) if *element == ElementType::F32 => {
                    call.bind(slot, g.weight(name, &sizes[..], Init::zeros()))
                }
                _ => call.bind(slot, g.any_input(&name, *element, sizes)),
            };
        }
        let results = call.finish();
        let outputs = signature.slots().iter().filter(|slot| slot.role() == Role::Output);
        let outputs: Vec<AnyTensor<'_>> = outputs.flat_map(|slot| results.get_all(slot.name())).collect();
        outputs.iter().for_each(|output| _ = output.mark_output(None));
        if outputs.is_empty() {
            g.constant::<f32, _>([0], &[]).erase().typed::<AnyShape, f32>().output();
        }
        // A separate device without a limit counts the allocations, so that other users of `device` do not affect the
        // figure.
        let tracker = device.unlimited();
        let settings = Session::gradient(g.build()?).mode(case.mode).device(tracker.clone());
        let settings = settings.precision(device.host().engine.precision());
        let allocated = settings.clone().build().map(|_session| tracker.memory().used)?;
        let profile = self.estimate(&settings)?;
        let Some(layer) = profile.layers().first() else { bail!(Graph, "`{}` has nothing to run", signature.name()) };
        let forward = Cost::sum(profile.layers().iter().filter_map(|layer| layer.forward)).unwrap_or_default();
        Ok(OperatorCost { forward, backward: layer.backward, allocated })
    }
}
