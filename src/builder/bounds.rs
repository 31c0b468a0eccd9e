//! What the compiler asks of a tensor that is differentiated.

use crate::axis::AnyShape;

#[diagnostic::on_unimplemented(
    message = "a loss must be a scalar, but this has the axes `{Self}`",
    label = "not a single number",
    note = "reduce it with `mean_all()` or `sum_all()` before `output()`"
)]
pub trait Scalar {}

#[diagnostic::do_not_recommend]
impl Scalar for () {}
#[diagnostic::do_not_recommend]
impl Scalar for AnyShape {}

/// The same demand as [`Scalar`], with advice for a tensor that is not a loss.
#[diagnostic::on_unimplemented(
    message = "only a scalar has a gradient, but this has the axes `{Self}`",
    label = "not a single number",
    note = "reduce it with `sum_all()` first, or weigh its elements with `gradient_from(weights, x)`"
)]
pub trait OneNumber {}

#[diagnostic::do_not_recommend]
impl OneNumber for () {}
#[diagnostic::do_not_recommend]
impl OneNumber for AnyShape {}

#[diagnostic::on_unimplemented(
    message = "a tensor of `{Self}` has no gradient",
    label = "not a floating-point tensor",
    note = "only floating-point tensors are differentiable; for token ids, read the gradient of the embedding's weight"
)]
pub trait HasGradient {}

#[diagnostic::do_not_recommend]
impl HasGradient for f32 {}
#[diagnostic::do_not_recommend]
impl HasGradient for half::bf16 {}
#[diagnostic::do_not_recommend]
impl HasGradient for half::f16 {}
