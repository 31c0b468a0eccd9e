//! The graph in which one operator is checked.

use crate::axis::AnyShape;
use crate::graph::Literal;
use crate::task::pattern::ElementPattern;
use crate::task::{Arity, DynOperator, Role};
use crate::{AnyTensor, Element, ElementType, Graph, GraphBuilder, Init, Result, Tensor};

/// What [`Checker::operator`](super::Checker::operator) puts in a slot. In a state slot, it is a state.
#[derive(Clone)]
pub struct Operand {
    sizes: Vec<usize>,
    contents: Contents,
}

type DeclareConstant = for<'g> fn(&'g GraphBuilder, &[usize], &Literal) -> AnyTensor<'g>;

#[derive(Clone)]
enum Contents {
    Drawn(Init),
    Values(Vec<f32>),
    Constant(Literal, DeclareConstant),
    None,
}

impl Operand {
    /// A tensor of these sizes from the standard normal distribution.
    pub fn normal(sizes: impl Into<Vec<usize>>) -> Self {
        Self { sizes: sizes.into(), contents: Contents::Drawn(Init::normal(0.0, 1.0)) }
    }

    /// A tensor that is uniform between `low` and `high`, for an operator that is not defined everywhere.
    pub fn uniform(sizes: impl Into<Vec<usize>>, low: f32, high: f32) -> Self {
        Self { sizes: sizes.into(), contents: Contents::Drawn(Init::uniform(low, high)) }
    }

    /// A tensor with these values, in row-major order.
    pub fn values(sizes: impl Into<Vec<usize>>, values: &[f32]) -> Self {
        Self { sizes: sizes.into(), contents: Contents::Values(values.to_vec()) }
    }

    /// A tensor of any element type that has no gradient, as labels and masks are.
    pub fn constant<E: Element>(sizes: impl Into<Vec<usize>>, values: &[E]) -> Self {
        let declare: DeclareConstant =
            |graph, sizes, literal| graph.constant(sizes, E::from_bytes(literal.bytes()).unwrap_or_default()).erase();
        Self { sizes: sizes.into(), contents: Contents::Constant(Literal::new(E::to_bytes(values)), declare) }
    }

    /// A tensor without a gradient, from its dense bytes.
    pub(super) fn of_bytes(sizes: Vec<usize>, element: ElementType, bytes: &[u8]) -> Self {
        fn typed<E: Element>(sizes: Vec<usize>, bytes: &[u8]) -> Operand {
            Operand::constant(sizes, E::from_bytes(Literal::new(bytes).bytes()).unwrap_or_default())
        }
        match element {
            ElementType::F32 => typed::<f32>(sizes, bytes),
            ElementType::Bf16 => typed::<half::bf16>(sizes, bytes),
            ElementType::F16 => typed::<half::f16>(sizes, bytes),
            ElementType::I64 => typed::<i64>(sizes, bytes),
            ElementType::I32 => typed::<i32>(sizes, bytes),
            ElementType::U8 => typed::<u8>(sizes, bytes),
            ElementType::Bool => typed::<bool>(sizes, bytes),
            ElementType::Blocks(_) => unreachable!("no slot takes blocks"),
        }
    }

    /// The sizes for a size slot.
    pub fn sizes(sizes: impl Into<Vec<usize>>) -> Self {
        Self { sizes: sizes.into(), contents: Contents::None }
    }
}

impl std::fmt::Debug for Operand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Operand").field("sizes", &self.sizes).finish_non_exhaustive()
    }
}

/// The values that were given for weights and states, by name.
type Given<'a> = Vec<(String, &'a [f32])>;

/// A graph of the operator alone, whose weights and outputs are named after the slots: `x`, or `parts.0`, `parts.1`.
pub(super) fn graph<'a>(operator: DynOperator, operands: &'a [(&str, Operand)]) -> Result<(Graph, Given<'a>)> {
    let (signature, graph, mut given) = (operator.signature(), GraphBuilder::new(), Vec::new());
    let mut call = graph.apply(operator);
    for (index, (slot, Operand { sizes, contents })) in operands.iter().enumerate() {
        let declared = signature.position(slot).map(|position| &signature.slots()[position]);
        let earlier = operands[..index].iter().filter(|(other, _)| other == slot).count();
        let is_listed = earlier > 0 || declared.is_some_and(|slot| slot.arity() == Arity::Variadic);
        let name = if is_listed { format!("{slot}.{earlier}") } else { (*slot).to_owned() };
        let declare = |init| match declared.filter(|slot| slot.role() == Role::State).map(|slot| &slot.element) {
            Some(&ElementPattern::Exact(element)) => graph.any_state(&name, element, sizes, init),
            Some(_) => graph.state(&name, &sizes[..], init).into(),
            None => graph.weight(&name, &sizes[..], init).erase(),
        };
        call = match contents {
            Contents::Drawn(init) => call.bind(slot, declare(*init)),
            Contents::Values(values) => {
                given.push((name.clone(), &values[..]));
                call.bind(slot, declare(Init::zeros()))
            }
            Contents::Constant(literal, declare) => call.bind(slot, declare(&graph, sizes, literal)),
            Contents::None => call.bind_sizes(slot, &sizes[..]),
        };
    }
    let results = call.finish();
    for slot in signature.slots().iter().filter(|slot| slot.role() == Role::Output) {
        for (index, tensor) in results.get_all(slot.name()).into_iter().enumerate() {
            let suffix = if slot.arity() == Arity::Variadic { format!(".{index}") } else { String::new() };
            Tensor::<AnyShape>::assume(tensor).output_named(format!("{}{suffix}", slot.name()));
        }
    }
    // An operator may do nothing but change states, and a session needs an output.
    if signature.slots().iter().all(|slot| slot.role() != Role::Output) {
        graph.constant((), &[false]).output();
    }
    Ok((graph.build()?, given))
}
