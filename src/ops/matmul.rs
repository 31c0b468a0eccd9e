//! Batches of matrix products.

use slotgrad_kernels::matmul::{self, BatchAxis, Strides};

use super::Linear;
use super::support::*;

builtin!(Matmul);

/// `a · b` over the last two axes, for each position along the others. Operands are read as they lie, so a transposed
/// or broadcast one costs no copy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Matmul;

#[operator(Matmul, name = "matmul", kernel = MatmulKernel, rules)]
pub struct MatmulCall<L: Shape, M: Axis, K: Axis, N: Axis, E: Float> {
    #[input(saved(for = b))]
    a: Tensor<(L, M, K), E>,
    #[input(saved(for = a))]
    b: Tensor<(L, K, N), E>,
    #[output]
    y: Tensor<(L, M, N), E>,
}

impl Rules for Matmul {
    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        let is_inner = axis.position() + if axis.slot() == "a" { 1 } else { 2 } == axis.rank();
        if is_inner { Mixing::Summed } else { Mixing::Apart }
    }

    fn linearity(&self) -> Linearity {
        Linearity::Product
    }
}

/// The sizes and strides of a batch of matrices.
#[derive(Clone)]
struct Matrices(Vec<(usize, usize)>);

impl Matrices {
    fn new(tensor: &SlotSetup, strides: Vec<usize>) -> Self {
        Self(tensor.sizes().iter().copied().zip(strides).collect())
    }

    fn transposed(&self) -> Self {
        let (mut axes, rank) = (self.0.clone(), self.0.len());
        axes.swap(rank - 2, rank - 1);
        Self(axes)
    }

    /// The number of rows and of columns, and their strides.
    fn matrix(&self) -> (usize, usize, Strides) {
        let [(rows, row), (columns, column)] = *self.0.last_chunk().expect("the signature asks for two axes");
        (rows, columns, Strides { row, column })
    }
}

struct Product(matmul::Matmul, Vec<BatchAxis>);

impl Product {
    /// `c = a · b`, where the columns of `c` are adjacent.
    fn new(a: &Matrices, b: &Matrices, c: &Matrices) -> Self {
        let batch =
            (0..c.0.len() - 2).map(|at| BatchAxis { size: c.0[at].0, a: a.0[at].1, b: b.0[at].1, c: c.0[at].1 });
        let ((rows, depth, a), (_, columns, b), (.., c)) = (a.matrix(), b.matrix(), c.matrix());
        Self(matmul::Matmul { rows, depth, columns, alpha: 1.0, a, b, c_row_stride: c.row }, batch.collect())
    }

    fn run(&self, cpu: &Cpu, a: &[f32], b: &[f32], c: Target) {
        self.0.run_batched(cpu.engine(), &self.1, a, b, c);
    }
}

struct MatmulKernel {
    y: Product,
    da: Product,
    db: Product,
    flops: Flops,
}

impl Kernel for MatmulKernel {
    type Op = Matmul;
    type Device = Cpu;

    fn init(_: &Matmul, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        s.a.accept_strides();
        s.b.accept_strides();
        let [a, b, y] = [&s.a, &s.b, &s.y].map(|tensor| Matrices::new(tensor, tensor.final_strides()));
        let flops = Flops::of_product(&[s.y.count(), a.matrix().1], [s.a.needs_grad(), s.b.needs_grad()]);
        let [da, db] = [s.a, s.b].map(|tensor| Matrices::new(tensor, tensor.grad_strides()));
        Ok(Self {
            y: Product::new(&a, &b, &y),
            da: Product::new(&y, &b.transposed(), &da),
            db: Product::new(&a.transposed(), &y, &db),
            flops,
        })
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        self.y.run(cpu, t.a.read(), t.b.read(), Target::overwrite(t.y.overwrite()));
        Ok(())
    }

    fn flops(&self) -> u64 {
        self.flops.forward
    }
}

impl BackwardKernel for MatmulKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        if let (Some(b), Some(da)) = (t.b.read(), t.a.grad_target()) {
            self.da.run(cpu, t.y.grad(), b, da);
        }
        if let (Some(a), Some(db)) = (t.a.read(), t.b.grad_target()) {
            self.db.run(cpu, a, t.y.grad(), db);
        }
        Ok(())
    }

    fn backward_flops(&self) -> u64 {
        self.flops.backward
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    /// A batch of matrices, as cuBLAS takes them.
    fn matrices(tensor: &SlotSetup, strides: &[usize]) -> Option<Matrix> {
        let ((batch, &[rows, columns]), (apart, &[row, column])) =
            (tensor.sizes().split_last_chunk()?, strides.split_last_chunk()?);
        let mut axes = batch.iter().zip(apart).rev().filter(|(size, _)| **size != 1).peekable();
        let distance = axes.peek().map_or(0, |(_, stride)| **stride);
        axes.try_fold(distance, |expected, (size, &stride)| (stride == expected).then_some(size * stride))?;
        let lies = |rows, row, columns, column| (column == 1 || columns == 1) && (rows == 1 || row >= columns);
        (lies(rows, row, columns, column) || lies(columns, column, rows, row)).then_some(Matrix {
            row,
            column,
            batch: distance,
            ..dense(0, 0, 0)
        })
    }

    struct Batched {
        sizes: [usize; 4],
        /// The values of `a` and `b`.
        operands: [Matrix; 2],
        flops: Flops,
    }

    impl Batched {
        fn new(cuda: &Raw, mut operands: [&mut SlotSetup; 2], y: &mut SlotSetup) -> Self {
            let (leading, &[rows, columns]) = y.sizes().split_last_chunk().expect("the signature asks for two axes");
            let (count, depth) = (leading.iter().product(), rows_and_width(operands[0].sizes()).1);
            let needs_grad = operands.each_ref().map(|tensor| tensor.needs_grad());
            let element = slot_type(cuda.operand_type());
            let lying = operands.each_mut().map(|tensor| {
                tensor.take_as(element);
                tensor.accept_narrow_grad();
                let (sizes, rank) = (tensor.sizes(), tensor.sizes().len());
                let plain = dense(0, sizes[rank - 2], sizes[rank - 1]);
                matrices(tensor, tensor.strides()).inspect(|_| tensor.accept_strides()).unwrap_or(plain)
            });
            y.take_as_stored();
            y.grad_element = element;
            let flops = Flops::of_product(&[y.count(), depth], needs_grad);
            let own = Self { sizes: [count, rows, depth, columns], operands: lying, flops };
            let stored = |element: ElementType| Elements { address: 0, element: element.into() };
            let results = [y.element(), operands[0].grad_element, operands[1].grad_element].map(stored);
            let products =
                own.products([stored(element); 3], results).into_iter().zip([true, needs_grad[0], needs_grad[1]]);
            products
                .filter(|(_, is_wanted)| *is_wanted)
                .for_each(|((sizes, matrices), _)| cuda.reserve_product(sizes, matrices));
            own
        }

        /// The sizes and the matrices of the products that give `y` and the gradients of `a` and `b`.
        fn products(&self, [a, b, dy]: [Elements; 3], [y, da, db]: [Elements; 3]) -> [([usize; 4], [Matrix; 3]); 3] {
            let [count, rows, depth, columns] = self.sizes;
            let [a, b] = [(a, 0), (b, 1)].map(|(Elements { address, element }, which)| Matrix {
                address,
                element,
                ..self.operands[which]
            });
            let dy = dense(dy, rows, columns);
            [
                (self.sizes, [a, b, dense(y, rows, columns)]),
                ([count, rows, columns, depth], [dy, transposed(b), dense(da, rows, depth)]),
                ([count, depth, rows, columns], [transposed(a), dy, dense(db, depth, columns)]),
            ]
        }

        /// Runs the products whose results are wanted.
        fn run(&self, cuda: &Raw, operands: [Elements; 3], results: [Out; 3]) -> Result<()> {
            let mut wanted = self
                .products(operands, results.map(|own| own.values))
                .into_iter()
                .zip(results)
                .filter(|(_, to)| to.is_wanted());
            wanted.try_for_each(|((sizes, [a, b, c]), to)| cuda.multiply(sizes, a, b, c, to.adds))
        }
    }

    fn dense(first: impl Pointer, height: usize, width: usize) -> Matrix {
        Matrix { batch: height * width, ..rows(first, width) }
    }

    cuda_kernel!([Matmul] {
        init(_, s, cuda) -> Batched { Batched::new(cuda, [s.a, s.b], s.y) }
        forward(this, t, cuda) {
            this.run(cuda, [t.a.floats(), t.b.floats(), Elements::default()], [t.y.out(), Out::default(), Out::default()])
        }
        backward(this, t, cuda) {
            this.run(cuda, [t.a.floats(), t.b.floats(), t.y.grad_floats()], [Out::default(), t.a.grad_out(), t.b.grad_out()])
        }
        flops(this) { this.flops }
    });
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use super::*;
    use crate::ops::gpu::wgpu::*;

    /// The distance between a tensor's matrices, if that is always the same.
    fn distance(tensor: &SlotSetup) -> Option<usize> {
        let leading = tensor.sizes().len() - 2;
        let mut axes =
            tensor.sizes().iter().zip(tensor.strides()).take(leading).rev().filter(|(size, _)| **size != 1).peekable();
        let distance = axes.peek().map_or(0, |(_, stride)| **stride);
        axes.try_fold(distance, |expected, (size, &stride)| (stride == expected).then_some(size * stride))
            .map(|_| distance)
    }

    /// Takes a tensor as it lies if it can, and gives its matrices with their rows as the outer index.
    fn matrices(tensor: &mut SlotSetup) -> Side {
        let batch = distance(tensor).inspect(|_| tensor.accept_strides());
        let ([rows, columns], strides) = (last_two(tensor.sizes()), last_two(&tensor.final_strides()));
        Side::plain(batch.unwrap_or(rows * columns), (rows, strides[0]), (columns, strides[1]))
    }

    fn last_two(all: &[usize]) -> [usize; 2] {
        *all.last_chunk().expect("the signature asks for two axes")
    }

    wgpu_kernel!([Matmul] {
        init(_, s, wgpu) -> ([Product; 3], Flops) {
            let ([rows, columns], [_, depth], needs_grad) = (last_two(s.y.sizes()), last_two(s.a.sizes()), [s.a.needs_grad(), s.b.needs_grad()]);
            let count = s.y.sizes().iter().rev().skip(2).product();
            let (a, b, dy) = (matrices(s.a), matrices(s.b), Side::plain(rows * columns, (rows, columns), (columns, 1)));
            let all = [([a, b.transposed()], [rows, columns]), ([dy, b], [rows, depth]), ([a.transposed(), dy.transposed()], [depth, columns])];
            let products = all.map(|(sides, [height, width])| Product { count, sides, result: [height * width, width] });
            products.into_iter().zip([true, needs_grad[0], needs_grad[1]]).filter(|(_, is)| *is).try_for_each(|(own, _)| wgpu.prepare(own))?;
            (products, Flops::of_product(&[s.y.count(), depth], needs_grad))
        }
        forward((products, _), t, wgpu) { wgpu.multiply(products[0], [t.a.values(), t.b.values(), t.y.out()], Epilogue::NONE) }
        backward((products, _), t, wgpu) {
            wgpu.multiply(products[1], [t.y.seeds(), t.b.values(), t.a.grad_out()], Epilogue::NONE)?;
            wgpu.multiply(products[2], [t.a.values(), t.y.seeds(), t.b.grad_out()], Epilogue::NONE)
        }
        flops(this) { this.1 }
    });
}

/// The shape of a right operand of [`matmul`](Tensor::matmul) that fits the left operand's shape, `Left`.
#[diagnostic::on_unimplemented(
    message = "a tensor with the axes `{Left}` cannot be multiplied by one with `{Self}`",
    label = "the axes do not fit",
    note = "`(.., Row, Inner)` times `(.., Inner, Column)` sums over `Inner`, which must be the same axis in both",
    note = "the leading axes must agree too, unless the right operand has none: use `permute`, `rename` or `broadcast`"
)]
pub trait Multiplies<Left>: Shape {
    /// The shape of the product.
    type Product: Shape;

    #[doc(hidden)]
    #[track_caller]
    fn multiply<'g, E: Float>(left: Tensor<'g, Left, E>, right: Tensor<'g, Self, E>) -> Tensor<'g, Self::Product, E>;
}

macro_rules! multiplies {
    (|$a:ident, $b:ident| $product:expr; $([$($left:ident)*] [$($right:ident)*];)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($left: Axis,)* M: Axis, K: Axis, N: Axis> Multiplies<($($left,)* M, K)> for ($($right,)* K, N) {
            type Product = ($($left,)* M, N);

            fn multiply<'g, E: Float>($a: Tensor<'g, ($($left,)* M, K), E>, $b: Tensor<'g, Self, E>) -> Tensor<'g, Self::Product, E> {
                $product
            }
        }
    )*};
}

multiplies! {
    |a, b| Matmul.call(a.graph()).a(a).b(b).finish();
    [] []; [A] [A]; [A B] [A B]; [A B C] [A B C]; [A B C D] [A B C D];
}

// One matrix for the whole batch is a linear layer, whose gradient needs no copy for each sample.
multiplies! {
    |a, b| Linear.call(a.graph()).x(a).weight(b.permuted(vec![1, 0]).seen_as::<(N, K)>()).finish();
    [A] []; [A B] []; [A B C] []; [A B C D] [];
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The matrix product of `(.., Row, Inner)` and `(.., Inner, Column)`. `other` has the same leading axes, or none.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Row, Inner, Column);
    /// # let g = GraphBuilder::new();
    /// let a = g.constant((Row.of(2), Inner.of(2)), &[1f32, 2., 3., 4.]);
    /// let y = a.matmul(g.constant((Inner.of(2), Column.of(1)), &[10f32, 1.])).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [12., 34.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn matmul<T: Multiplies<S>, F: SameElement<E>>(self, other: Tensor<'g, T, F>) -> Tensor<'g, T::Product, E>
    where
        E: Float,
    {
        T::multiply(self, other.same())
    }
}
