//! The triangles and the diagonals of matrices.

use super::formula::{Factor, Formula};
use super::support::*;
use crate::axis::Leading;
use crate::task::tensor_type::MAX_ELEMENTS;

/// An offset that lies outside every matrix does what any larger one does.
fn bounded(offset: i64) -> i64 {
    offset.clamp(-(MAX_ELEMENTS as i64), MAX_ELEMENTS as i64)
}

impl<'g> AnyTensor<'g> {
    /// Zeros in the place of all elements that are not on or above a diagonal, or else not on or below it.
    pub(crate) fn triangle(self, [row, column]: [usize; 2], offset: Tensor<'g, (), i64>, upper: bool) -> Self {
        let sides = || AnyDims(vec![self.dim_at(row), self.dim_at(column)]);
        let matrix = offset.spread(Vec::new(), sides());
        let diagonals = matrix.erase().positions(1) - matrix.erase().positions(0);
        let is_kept = if upper { diagonals.greater_or_equal(matrix) } else { diagonals.less_or_equal(matrix) };
        is_kept.spread(vec![row, column], AnyDims(self.dims())).choose(self, self.number(0))
    }

    /// The elements `[i, i + offset]`, along the axis of the rows.
    pub(crate) fn diagonal_of(self, [row, column]: [usize; 2], offset: i64) -> Self {
        let (g, [rows, columns]) = (self.graph(), [0, 1].map(|at| Formula::from(Factor::Size(at))));
        let length = (rows + offset.min(0)).at_most(columns - offset.max(0)).at_least(0);
        let length = g.computed_size(&length, &[self.dim_at(row), self.dim_at(column)]);
        let rows = if offset < 0 {
            self.selected(row, g.positions(length.clone()) - offset)
        } else {
            self.sliced(row, 0, length.clone())
        };
        let indices =
            (g.positions(length) + offset.max(0)).spread(vec![row], rows.dims_with(column..column + 1, [1.into()]));
        rows.gathered(column, indices).at(column, 0)
    }
}

/// The positions of the two axes of a matrix.
fn sides<S: HasAll<(R, C), Place>, R, C, Place>() -> [usize; 2] {
    sizes_of(&positions::<S, (R, C), Place>())
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// These matrices with zeros above the diagonal that starts `offset` columns to the right: PyTorch's `tril`.
    #[doc = listing!(Row Column; "let x = g.constant((Row.of(2), Column.of(2)), &[1, 2, 3, 4]);"
        "let y = x.lower_triangle((Row, Column), 0);" => "[1., 0., 3., 4.]")]
    #[track_caller]
    pub fn lower_triangle<R: Axis, C: Axis, Place>(self, _axes: (R, C), offset: i64) -> Self
    where
        S: HasAll<(R, C), Place> + Unambiguous<(R, C)>,
    {
        self.composed(|x| x.triangle(sides::<S, R, C, Place>(), x.graph().constant((), &[offset]), false))
    }

    /// These matrices with zeros below the diagonal that starts `offset` columns to the right: PyTorch's `triu`.
    #[doc = listing!(Row Column; "let x = g.constant((Row.of(2), Column.of(2)), &[1, 2, 3, 4]);"
        "let y = x.upper_triangle((Row, Column), 1);" => "[0., 2., 0., 0.]")]
    #[track_caller]
    pub fn upper_triangle<R: Axis, C: Axis, Place>(self, _axes: (R, C), offset: i64) -> Self
    where
        S: HasAll<(R, C), Place> + Unambiguous<(R, C)>,
    {
        self.composed(|x| x.triangle(sides::<S, R, C, Place>(), x.graph().constant((), &[offset]), true))
    }

    /// The diagonal of these matrices that starts `offset` columns to the right. It lies along the axis of the rows.
    #[doc = listing!(Row Column; "let x = g.constant((Row.of(2), Column.of(3)), &[1, 2, 3, 4, 5, 6]);"
        "let y: Tensor<(Row,), _> = x.diagonal((Row, Column), 1);" => "[2., 6.]")]
    #[track_caller]
    pub fn diagonal<R: Axis, C: Axis, Place>(self, _axes: (R, C), offset: i64) -> Tensor<'g, S::Merged<R>, E>
    where
        S: HasAll<(R, C), Place> + Unambiguous<(R, C)>,
    {
        self.composed(|x| x.diagonal_of(sides::<S, R, C, Place>(), bounded(offset)))
    }

    /// Square matrices that have the elements along `axis` on their diagonal. Their `columns` are a new last axis.
    #[doc = listing!(Row Column; "let y = g.constant((Row.of(2),), &[3, 4]).diagonal_matrix(Row, Column);" => "[3., 0., 0., 4.]")]
    #[track_caller]
    pub fn diagonal_matrix<A: Axis, C: Axis, Place>(self, _axis: A, _columns: C) -> Tensor<'g, S::Then<C>, E>
    where
        S: Has<A, Place> + Unambiguous<A> + Leading,
    {
        self.composed(|x| {
            let (row, column) = (position::<S, A, Place>(), x.rank());
            let full = x.spread((0..column).collect(), x.dims_with(column..column, [x.dim_at(row)]));
            full.positions(row).equal(full.positions(column)).choose(full, full.number(0))
        })
    }
}
