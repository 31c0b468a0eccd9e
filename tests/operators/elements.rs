//! Operators on every element type.

use slotgrad::ops::Padding;
use slotgrad::prelude::*;
use slotgrad::{AnyTensor, Element, ElementType, Registry, bf16, f16};

use crate::cases::{self, cast};
use crate::support::{assert_close, evaluate, on_each_backend, outputs_and_gradients};

axes!(Row, Column);

/// An operator on narrow types gives what it gives on the same values in wide ones, up to the rounding of its results.
fn compare_with_wide_types(float: ElementType, integer: ElementType, tolerance: f32) -> Result<()> {
    let registry = Registry::builtin();
    for case in cases::all() {
        let mut results = Vec::new();
        for is_widened in [true, false] {
            let g = GraphBuilder::new();
            case.declare(&g, case.load(&registry)?, |tensor: AnyTensor| {
                let own = tensor.tensor_type().expect("the case is valid").element();
                let narrow = cast(
                    tensor,
                    if own.is_float() {
                        float
                    } else if own.is_integer() {
                        integer
                    } else {
                        own
                    },
                );
                if is_widened { cast(narrow, own) } else { narrow }
            });
            on_each_backend(&g.build()?, |session| {
                outputs_and_gradients(session).map(|all| results.push(all.concat()))
            })?;
        }
        // Shown only if the test fails.
        println!("comparing `{}`", case.operator);
        results[1..].iter().for_each(|result| assert_close(result, &results[0], tolerance));
    }
    Ok(())
}

#[test]
fn every_operator_takes_bf16_and_i32() -> Result<()> {
    compare_with_wide_types(ElementType::Bf16, ElementType::I32, 2f32.powi(-6))
}

#[test]
fn every_operator_takes_f16_and_u8() -> Result<()> {
    compare_with_wide_types(ElementType::F16, ElementType::U8, 2f32.powi(-9))
}

fn move_elements<E: Element>([zero, a, b]: [E; 3]) -> Result<()> {
    let moved = evaluate(|g| {
        let x = g.constant((Row.of(2), Column.of(1)), &[a, b]);
        let x = x.concat(Column, [x.reverse(Row)]).pad(Column, [1, 0], Padding::Constant(0.0));
        let x = x.gather(Column, g.constant((Row.of(2), Column.of(3)), &[2, 0, 1, 0, 1, 2]));
        g.arange(Column.of(3)).not_equal(2).broadcast_like(x).select(x, b)
    })?;
    assert_eq!(moved, [b, zero, b, zero, b, b]);
    Ok(())
}

#[test]
fn elements_of_any_type_are_moved_exactly() -> Result<()> {
    move_elements([0, i64::MAX, i64::MIN + 1])?;
    move_elements([0, i32::MAX, -3])?;
    move_elements([0u8, 255, 7])?;
    move_elements([false, false, true])?;
    move_elements([bf16::ZERO, bf16::MAX, bf16::ONE])?;
    move_elements([f16::ZERO, f16::MIN_POSITIVE_SUBNORMAL, f16::ONE])
}

#[test]
fn large_integers_are_compared_and_added_exactly() -> Result<()> {
    const LARGE: i64 = 1 << 60;
    let sums = evaluate(|g| g.constant([2], &[LARGE, LARGE]) + g.constant([2], &[0i64, 1]))?;
    assert_eq!(sums, [LARGE, LARGE + 1]);
    assert_eq!(evaluate(|g| g.constant([2], &sums).greater(LARGE))?, [false, true]);
    Ok(())
}

#[test]
fn a_sum_of_bf16_accumulates_in_a_wider_type() -> Result<()> {
    assert_eq!(evaluate(|g| g.constant([4096], &[bf16::ONE; 4096]).sum_all().to_f32())?, [4096.0]);
    Ok(())
}
