//! Puts the axes in another order.

use super::support::*;
use crate::task::layout::is_permutation;

builtin!(Permute);

attributes! {
    /// Puts the axes in another order.
    pub struct Permute {
        /// For each axis of the output, its position in the input.
        pub order: Vec<usize>,
    }
}

#[operator(Permute, name = "permute", view, rules)]
pub struct PermuteCall<S: Shape, T: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<T, E>,
}

impl Rules for Permute {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (order, x) = (&self.order, s.x);
        ensure!(is_permutation(order, x.rank()), Size, "the order {order:?} must list each axis of {x} once");
        s.y.set(order.iter().map(|&axis| &x.axes()[axis]));
        Ok(())
    }
}

impl ViewRule for Permute {
    fn view(&self, _: &TensorType, _: usize) -> View {
        View::Permute(self.order.clone())
    }
}

/// The shape with no axes: what a permutation must leave over.
#[diagnostic::on_unimplemented(
    message = "`permute` needs every axis of the tensor, but `{Self}` is left out",
    note = "list all axes in their new order; `sum` or `mean` removes one"
)]
pub trait NoneLeft {}

#[diagnostic::do_not_recommend]
impl NoneLeft for () {}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// Puts the axes in the order of `axes`. This copies nothing unless a later kernel needs it to.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Row, Column);
    /// # let g = GraphBuilder::new();
    /// let y = g.constant((Row.of(2), Column.of(3)), &[1, 2, 3, 4, 5, 6]).permute((Column, Row)).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [1, 4, 2, 5, 3, 6]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn permute<T: Shape, Place>(self, _axes: T) -> Tensor<'g, T, E>
    where
        S: HasAll<T, Place, Rest: NoneLeft> + Unambiguous<T>,
    {
        self.permuted(positions::<S, T, Place>()).seen_as()
    }

    /// Axis `i` of the result is axis `order[i]`.
    #[track_caller]
    pub(super) fn permuted(self, order: Vec<usize>) -> Tensor<'g, AnyShape, E> {
        Tensor::assume(self.erase().permuted(order))
    }
}
