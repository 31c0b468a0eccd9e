//! The node that works out, in each step, which rows of a layer anybody needs.

use std::any::Any;
use std::ops::Range;
use std::sync::LazyLock;

use super::program::unnamed;
use crate::Result;
use crate::graph::construct::untyped;
use crate::task::attributes::Tree;
use crate::task::erased::{AnyKernel, AnyOperator, Instantiate, Pass};
use crate::task::frame::{Frame, Which};
use crate::task::inference::Inferred;
use crate::task::layout::ByAxis;
use crate::task::{Cpu, DeviceKind, ElementType, Signature, TensorType};

/// A test of the position `offset + Σ strides × coordinates` of an element.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Condition {
    pub test: Test,
    pub offset: isize,
    pub strides: ByAxis,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Test {
    /// Holds if the element of the row-major tensor `of` at the tested position differs from `value`.
    Unless {
        of: usize,
        value: i64,
    },
    Within(Range<usize>),
}

/// The elements that meet all the conditions of at least one term.
pub(super) type Terms = Vec<Vec<Condition>>;

/// `(tensors) -> mask`: marks the rows that meet `terms`. Here, `Test::Unless` refers to its tensor by its position
/// among `tensors`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct RowMask {
    pub sizes: ByAxis,
    pub terms: Terms,
}

impl AnyOperator for RowMask {
    fn signature(&self) -> &'static Signature {
        static SIGNATURE: LazyLock<Signature> =
            LazyLock::new(|| Signature::declare("needed_rows", 1, untyped(&["~tensors"], &["~mask"]), &[]));
        &SIGNATURE
    }

    fn infer(&self, _: &[&[&TensorType]]) -> Result<Inferred> {
        Ok([(1, unnamed(ElementType::Bool, self.sizes.iter().copied()))].into_iter().collect())
    }

    fn attributes(&self) -> Result<Tree> {
        Ok(Tree::Text(format!("{self:?}")))
    }

    fn host_kernel(&self) -> Option<Instantiate> {
        Some(|operator, _, _| Ok(Box::new(operator.downcast_ref::<Self>().expect("it is its own kernel").clone())))
    }

    fn has_kernel_on(&self, cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }
}

impl AnyKernel for RowMask {
    fn run(&mut self, _: Pass, mut frame: Frame<'_, dyn Any>) -> Result<()> {
        let (tensors, mut mask) = (frame.next(), frame.next());
        let Some((mask, _)) = mask.write(Which::Value) else { return Ok(()) };
        let holds = |row: usize, Condition { test, offset, strides }: &Condition| {
            let step =
                |(rest, at): (usize, usize), (size, stride): (&usize, &usize)| (rest / size, at + rest % size * stride);
            let position = self.sizes.iter().zip(strides).rfold((row, 0), step).1.wrapping_add_signed(*offset);
            match *test {
                Test::Within(ref range) => range.contains(&position),
                Test::Unless { of, value } => {
                    let (element, bytes) =
                        (tensors.operands()[of].element, tensors.read(of, Which::Value).map(Cpu::slice::<u8>));
                    bytes.and_then(|bytes| bytes.chunks_exact(element.bytes()).nth(position)).is_some_and(|own| {
                        match element {
                            ElementType::I64 => bytemuck::pod_read_unaligned::<i64>(own) != value,
                            ElementType::I32 => i64::from(bytemuck::pod_read_unaligned::<i32>(own)) != value,
                            _ => element.read_as_f32(own) != value as f32,
                        }
                    })
                }
            }
        };
        for (row, is_needed) in Cpu::slice_mut::<u8>(mask).iter_mut().enumerate() {
            *is_needed = self.terms.iter().any(|term| term.iter().all(|condition| holds(row, condition))).into();
        }
        Ok(())
    }

    fn flops(&self, _: Pass) -> u64 {
        0
    }
}
