//! Compares an operator's kernel with its definition.

use half::{bf16, f16};
use slotgrad_kernels::random::Stream;

use super::{Checker, Operand, Start, operand};
use crate::axis::AnyShape;
use crate::error::{bail, ensure};
use crate::graph::SourceKind;
use crate::session::Step;
use crate::session::phase::AwaitingSeeds;
use crate::task::DynOperator;
use crate::task::layout::Layout;
use crate::{Device, Element, ElementType, Feed, Graph, Result, Seeds};

/// An output, a gradient or a state.
struct Found {
    what: String,
    sizes: Vec<usize>,
    values: Vec<f64>,
}

impl Checker {
    /// Checks that the kernel of an operator gives the outputs, the gradients and the states that its definition does.
    /// The operands are those of [`operator`](Self::operator). The default device is the tuned CPU, and the definition
    /// runs on the interpreter. It is an error if the operator lacks either.
    pub fn definition(&self, operator: impl Into<DynOperator>, operands: &[(&str, Operand)]) -> Result<()> {
        self.check_tolerance()?;
        let (operator, device) = (operator.into(), self.device.clone().map_or_else(Device::cpu, Ok)?);
        let name = operator.signature().name();
        ensure!(operator.0.definition().is_some(), Graph, "`{name}` has no definition, so there is nothing to compare");
        let has_kernel = device.processor().has_kernel(&operator);
        ensure!(has_kernel, Graph, "`{name}` has no kernel on the {device:?}, so there is nothing to compare");
        let (graph, start) = operand::graph(operator, operands)?;
        let defined = self.results(&graph, &Device::of_definitions(), &start)?;
        let by_kernel = self.results(&graph, &device, &start)?;
        for (found, Found { what, sizes, values }) in by_kernel.into_iter().zip(defined) {
            // Terms that cancel leave their rounding errors, so even a tensor of zeros is allowed a little.
            let largest =
                values.iter().filter(|value| value.is_finite()).fold(0.1, |most, value| value.abs().max(most));
            let margin = f64::from(self.tolerance.unwrap_or(1e-4)) * largest;
            let agree = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= margin || (a.is_nan() && b.is_nan());
            if let Some(at) = found.values.iter().zip(&values).position(|pair| !agree(pair)) {
                let (place, kernel, wanted) = (Layout::row_major(&sizes).coordinates(at), found.values[at], values[at]);
                bail!(
                    Kernel,
                    "{name}: {what} differs at {place:?}: the kernel gives {} (on the {device:?}), but the definition gives {}",
                    kernel as f32,
                    wanted as f32
                );
            }
        }
        Ok(())
    }

    /// All that one step of an operator's `graph` computes on `device`.
    fn results(&self, graph: &Graph, device: &Device, start: &Start<'_>) -> Result<Vec<Found>> {
        let (data, mut session, mut all) = (&*graph.0, self.session(graph, device, start)?, Vec::new());
        let is_learned = data.depending(|source| matches!(data.sources[source].kind, SourceKind::Weight(_)));
        let (step, mut seeded) = (session.forward(&Feed::new())?, Vec::new());
        for (name, value) in &data.outputs {
            let tensor = &data.values[*value].largest;
            let values = read(&step, graph, name, tensor.element())?;
            if is_learned[*value] && tensor.element() == ElementType::F32 {
                let stream = Stream::new(self.seed).named("seeds").named(name);
                let seed = Vec::from_iter((0..values.len() as u64).map(|position| stream.normal(position)));
                seeded.push((graph.output::<f32>(name)?, seed));
            }
            all.push(Found { what: format!("the output `{name}`"), sizes: tensor.sizes(), values });
        }
        let seeds = seeded.iter().fold(Seeds::new(), |seeds, (output, seed)| seeds.with(*output, seed));
        let mut add = |what: String, sizes: Vec<usize>, values: Vec<f32>| {
            all.push(Found { what, sizes, values: values.into_iter().map(f64::from).collect() });
        };
        let step = step.backward_from(&seeds)?;
        for (name, tensor) in graph.weights() {
            add(format!("the gradient of `{name}`"), tensor.sizes(), step.gradient(name)?);
        }
        drop(step);
        for state in data.sources.iter().filter(|source| matches!(source.kind, SourceKind::State(_))) {
            add(
                format!("the state `{}`", state.name),
                data.type_of(state).sizes(),
                session.weights().get(&state.name)?,
            );
        }
        Ok(all)
    }
}

/// The output `name`, whatever its elements are.
fn read(step: &Step<'_, '_, AwaitingSeeds>, graph: &Graph, name: &str, element: ElementType) -> Result<Vec<f64>> {
    fn widened<E: Element>(
        step: &Step<'_, '_, AwaitingSeeds>,
        output: Result<crate::Output<AnyShape, E>>,
        widen: fn(E) -> f64,
    ) -> Result<Vec<f64>> {
        Ok(step.get(output?)?.iter().copied().map(widen).collect())
    }
    match element {
        ElementType::F32 | ElementType::Blocks(_) => widened::<f32>(step, graph.output(name), f64::from),
        ElementType::Bf16 => widened::<bf16>(step, graph.output(name), f64::from),
        ElementType::F16 => widened::<f16>(step, graph.output(name), f64::from),
        ElementType::I64 => widened::<i64>(step, graph.output(name), |value| value as f64),
        ElementType::I32 => widened::<i32>(step, graph.output(name), f64::from),
        ElementType::U8 => widened::<u8>(step, graph.output(name), f64::from),
        ElementType::Bool => widened::<bool>(step, graph.output(name), f64::from),
    }
}
