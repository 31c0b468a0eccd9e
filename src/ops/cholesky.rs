//! Triangular systems and the Cholesky factor, by halving the matrix, so that most of the work is in matrix products.

use super::matmul::Matmul;
use super::support::*;
use crate::axis::HasLast;

builtin!(Cholesky, SolveTriangular);

/// A plan has some tasks for each row, so larger matrices would take too long to plan.
const MOST_ROWS: usize = 1024;

fn check_square(matrices: &TensorType) -> Result<()> {
    let [rows, columns] = matrices.axes().last_chunk().expect("the signature asks for two axes");
    ensure!(rows.size() == columns.size(), Size, "the matrices must be square, but have {rows} and {columns}");
    ensure!(rows.size() <= MOST_ROWS, Size, "the matrices have {rows} rows, and the limit is {MOST_ROWS}");
    Ok(())
}

/// The lower triangular `y` for which `y yᵀ` is the mean of `x` and `xᵀ`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Cholesky;

#[operator(Cholesky, name = "cholesky", rules, defined)]
struct CholeskyCall<L: Shape, R: Axis, C: Axis, E: Float> {
    #[input]
    x: Tensor<(L, R, C), E>,
    #[output]
    y: Tensor<(L, R, C), E>,
}

impl Rules for Cholesky {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_square(s.x)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.position() + 2 < axis.rank())
    }
}

impl Define for Cholesky {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let x = t.x.erase().unnamed().floats();
        factor((x + transposed(x)) * 0.5).erase().typed()
    }
}

/// The `y` for which `a y = b`, where only one triangle of `a` is read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SolveTriangular {
    upper: bool,
}

#[operator(SolveTriangular, name = "solve_triangular", rules, defined)]
struct SolveTriangularCall<L: Shape, R: Axis, C: Axis, K: Axis, E: Float> {
    #[input]
    a: Tensor<(L, R, C), E>,
    #[input]
    b: Tensor<(L, R, K), E>,
    #[output]
    y: Tensor<(L, C, K), E>,
}

impl Rules for SolveTriangular {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_square(s.a)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.position() + 2 < axis.rank() || (axis.slot() == "b" && axis.is_last()))
    }
}

impl Define for SolveTriangular {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        solve(t.a.erase().unnamed().floats(), t.b.erase().unnamed().floats(), self.upper).erase().typed()
    }
}

fn transposed(x: Floats<'_>) -> Floats<'_> {
    x.erase().moved(1, 2).floats()
}

fn times<'g>(a: Floats<'g>, b: Floats<'g>) -> Floats<'g> {
    a.erase().with(Matmul, b).floats()
}

fn halves(x: Floats<'_>, axis: usize) -> [Floats<'_>; 2] {
    let all = x.sizes()[axis];
    [(0, all / 2), (all / 2, all - all / 2)].map(|(start, length)| x.erase().sliced(axis, start, length).floats())
}

fn joined([first, second]: [Floats<'_>; 2], axis: usize) -> Floats<'_> {
    first.erase().joined(axis, [second.erase()]).floats()
}

fn solve<'g>(a: Floats<'g>, b: Floats<'g>, upper: bool) -> Floats<'g> {
    match a.sizes()[1] {
        0 => return b,
        1 => return b / a.spread(vec![0, 1, 2], b.dims()),
        _ => {}
    }
    let (blocks, mut y) = (halves(a, 1).map(|rows| halves(rows, 2)), halves(b, 1));
    let (first, second) = if upper { (1, 0) } else { (0, 1) };
    y[first] = solve(blocks[first][first], y[first], upper);
    y[second] = solve(blocks[second][second], y[second] - times(blocks[second][first], y[first]), upper);
    joined(y, 1)
}

fn factor(x: Floats<'_>) -> Floats<'_> {
    if x.sizes()[1] <= 1 {
        return x.within(Domain::Pivot).sqrt();
    }
    let [[corner, beside], [_, rest]] = halves(x, 1).map(|rows| halves(rows, 2));
    let first = factor(corner);
    let solved = solve(first, beside, false);
    let last = factor(rest - times(transposed(solved), solved));
    joined([joined([first, beside.filled(0.0)], 2), joined([transposed(solved), last], 2)], 1)
}

/// The shape of the right side of a system of equations whose matrices have the shape `Left`.
#[diagnostic::on_unimplemented(
    message = "matrices with the axes `{Left}` cannot be solved for a right side with `{Self}`",
    label = "the axes do not fit",
    note = "`(.., Row, Column)` and `(.., Row, Side)` give `(.., Column, Side)`: use `permute`, `rename` or `broadcast`"
)]
pub trait RightSide<Left>: Shape {
    /// The shape of the solution.
    type Solution: Shape;
}

macro_rules! right_sides {
    ($([$($leading:ident)*])*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($leading: Axis,)* R: Axis, C: Axis, K: Axis> RightSide<($($leading,)* R, C)> for ($($leading,)* R, K) {
            type Solution = ($($leading,)* C, K);
        }
    )*};
}

right_sides!([] [A] [A B] [A B D] [A B D F]);

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The lower triangular `L` for which `L Lᵀ` is this symmetric matrix, over the last two axes. A matrix that is not positive
    /// definite is an error of the step.
    #[doc = listing!(Row Column; "let y = g.constant((Row.of(2), Column.of(2)), &[4f32, 2., 2., 10.]).cholesky();" => "[2., 0., 1., 3.]")]
    #[track_caller]
    pub fn cholesky(self) -> Self
    where
        S: HasLast<Leading: HasLast>,
        E: Float,
    {
        self.apply(Cholesky).typed()
    }

    /// The `x` for which `self.matmul(x)` is `b`, where only the lower triangle of this square matrix is read.
    #[doc = listing!(Row Column Side; "let a = g.constant((Row.of(2), Column.of(2)), &[2f32, 0., 1., 3.]);"
        "let y: Tensor<(Column, Side)> = a.solve_lower_triangular(g.constant((Row.of(2), Side.of(1)), &[4f32, 11.]));" => "[2., 3.]")]
    #[track_caller]
    pub fn solve_lower_triangular<T, F: SameElement<E>>(self, b: Tensor<'g, T, F>) -> Tensor<'g, T::Solution, E>
    where
        T: RightSide<S>,
        E: Float,
    {
        self.apply(SolveTriangular { upper: false }).bind("b", b).typed()
    }

    /// [`solve_lower_triangular`](Self::solve_lower_triangular) with the upper triangle.
    #[doc = listing!(Row Column Side; "let a = g.constant((Row.of(2), Column.of(2)), &[2f32, 1., 0., 3.]);"
        "let y = a.solve_upper_triangular(g.constant((Row.of(2), Side.of(1)), &[7f32, 9.]));" => "[2., 3.]")]
    #[track_caller]
    pub fn solve_upper_triangular<T, F: SameElement<E>>(self, b: Tensor<'g, T, F>) -> Tensor<'g, T::Solution, E>
    where
        T: RightSide<S>,
        E: Float,
    {
        self.apply(SolveTriangular { upper: true }).bind("b", b).typed()
    }
}
