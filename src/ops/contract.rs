//! Products of two tensors that are summed over the axes that the result lacks, as one batch of matrix products.

use super::arithmetic::Mul;
use super::fold::Merge;
use super::matmul::Matmul;
use super::support::*;
use crate::axis::rank;
use crate::task::layout::are_distinct;

/// A tensor with a label for each axis. No label stands twice.
#[derive(Clone)]
pub(crate) struct Labelled<'g, L>(pub AnyTensor<'g>, pub Vec<L>);

impl<'g, L: PartialEq + Clone> Labelled<'g, L> {
    fn places(&self, labels: &[L]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.1.iter().position(|own| own == label)).collect()
    }

    fn labels(&self, wanted: impl Fn(&L) -> bool) -> Vec<L> {
        self.1.iter().filter(|&label| wanted(label)).cloned().collect()
    }

    /// Sums over the axes that are not `kept`, and puts the others in that order.
    pub fn reduced(&self, kept: &[L]) -> Self {
        let summed = self.places(&self.labels(|label| !kept.contains(label)));
        let x = if summed.is_empty() { self.0 } else { self.0.folded(summed, Merge::Sum) };
        let left = Self(x, self.labels(|label| kept.contains(label)));
        Self(x.permuted(left.places(kept)), kept.iter().filter(|label| left.1.contains(label)).cloned().collect())
    }

    /// The product with `other`, summed over the axes that are not `kept`. The caller sees to it that axes with the same
    /// label have the same size.
    pub fn times(&self, other: &Self, kept: &[L]) -> Self {
        let batch = self.labels(|label| other.1.contains(label) && kept.contains(label));
        let inner = self.labels(|label| other.1.contains(label) && !kept.contains(label));
        let [rows, columns] =
            [self, other].map(|own| own.labels(|label| kept.contains(label) && !batch.contains(label)));
        let [a, b] = [(self, [&batch, &rows, &inner]), (other, [&batch, &inner, &columns])]
            .map(|(own, groups)| own.reduced(&groups.map(Vec::clone).concat()).0);
        let [first, split, second] = [batch.len(), batch.len() + rows.len(), batch.len() + inner.len()];
        let to = a.dims_with(split..a.rank(), (second..b.rank()).map(|axis| b.dim_at(axis)));
        let a = a.merged(split..split + inner.len()).merged(first..split);
        let b = b.merged(second..second + columns.len()).merged(first..second);
        Self(matrix_product(a, b).reshaped(to), [batch, rows, columns].concat()).reduced(kept)
    }
}

/// The product of two batches of matrices, of floats or of integers.
pub(crate) fn matrix_product<'g>(a: AnyTensor<'g>, b: AnyTensor<'g>) -> AnyTensor<'g> {
    let rank = a.rank();
    if a.element().is_float() || rank < 2 {
        return a.with(Matmul, b);
    }
    let all = || a.dims_with(rank..rank, [b.dim_at(rank - 1)]);
    let terms = a
        .spread((0..rank).collect(), all())
        .with(Mul, b.spread((0..rank - 2).chain([rank - 1, rank]).collect(), all()));
    terms.folded(vec![rank - 1], Merge::Sum)
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// Multiplies this tensor and `other`, whose axes are matched by name, and sums over each axis that `result` does not list.
    /// It does what `einsum` does elsewhere, with the names of the axes for letters.
    ///
    /// An axis of the result that neither tensor has, or one that stands twice in any of the three, is an error at `build()`.
    #[doc = listing!(Batch Query Key Depth; "let q = g.constant((Batch.of(1), Query.of(1), Depth.of(2)), &[1f32, 2.]);"
        "let k = g.constant((Key.of(2), Batch.of(1), Depth.of(2)), &[10f32, 1., 20., 2.]);"
        "let y = q.contract(k, (Batch, Query, Key));" => "[12., 24.]")]
    #[track_caller]
    pub fn contract<T: Shape, F: SameElement<E>, R: Shape>(
        self,
        other: Tensor<'g, T, F>,
        _result: R,
    ) -> Tensor<'g, R, E>
    where
        E: Float,
    {
        let [left, right, result] = [S::NAMES, T::NAMES, R::NAMES].map(Option::unwrap_or_default);
        let has_names = rank::<S>() == self.erase().rank() && rank::<T>() == other.erase().rank() && R::NAMES.is_some();
        let is_unique = |names: &[&str]| {
            are_distinct(&Vec::from_iter(names.iter().filter_map(|name| names.iter().position(|own| own == name))))
        };
        let fault = match result.iter().find(|name| !left.contains(name) && !right.contains(name)) {
            Some(name) => {
                Some(format!("the result has {name}, which neither tensor has: add it afterwards with `broadcast`"))
            }
            None if ![left, right, result].into_iter().all(is_unique) => {
                Some("an axis stands twice: `rename` one of the two".into())
            }
            None if !has_names && other.erase().tensor_type().is_some() => {
                Some("the axes need names: give them with `with_axes`".into())
            }
            None => None,
        };
        let sizes = left.iter().zip(self.erase().sizes());
        let mut pairs = sizes.flat_map(|own| right.iter().zip(other.erase().sizes()).map(move |theirs| (own, theirs)));
        let fault = fault.or_else(|| {
            let ((name, a), (_, b)) = pairs.find(|(own, theirs)| own.0 == theirs.0 && own.1 != theirs.1)?;
            Some(format!("{name} has {a} positions in one tensor, and {b} in the other: make them agree"))
        });
        self.composed(|x| match fault {
            Some(fault) => x.fail(ErrorKind::Size, format!("contract: {fault}")),
            None => Labelled(x, left.to_vec()).times(&Labelled(other.erase().unnamed(), right.to_vec()), result).0,
        })
    }
}
