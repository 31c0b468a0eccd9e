//! Loops in a static graph: a cell along an axis, and a function of each sample alone.

use std::collections::BTreeMap;

use super::support::*;
use crate::GraphBuilder;
use crate::axis::AnyShape;
use crate::builder::bounds::Scalar;
use crate::graph::construct::{Construct, Scanned};

impl GraphBuilder {
    /// Runs `cell` once for each position along `axis` of the `sequences`, which are one tensor or a tuple.
    ///
    /// The cell gets the state, which starts as `first`, and the sequences' items at that position. It gives the next
    /// state and its results. Each is a tensor, a tuple or `()`. `scan` gives the last state, and the results of all rounds
    /// with `axis` in front.
    ///
    /// `cell` is called once, now. The axis may be variable, and the plan has the same size at every length. Backward
    /// keeps only each round's state, and computes the round again. Each round draws random numbers of its own.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Seq, Feature, Hidden);
    /// let g = GraphBuilder::new();
    /// let (input, x) = g.input("x", (Batch.up_to(8), Seq.up_to(500), Feature.of(3)));
    /// let first = g.constant((), &[0.0]).broadcast((x.dim(Batch), Hidden.of(4)));
    /// let (last, each) = g.scan(Seq, x, first, |hidden, x| {
    ///     let hidden = (x.linear("input", Hidden.of(4)) + hidden.linear("state", Hidden.of(4))).tanh();
    ///     (hidden, hidden)
    /// });
    /// let each: Tensor<(Seq, Batch, Hidden)> = each;
    /// let (last, each) = (last.output(), each.output());
    ///
    /// let mut session = Session::inference(g.build()?).seed(0).build()?;
    /// let results = session.evaluate(&Feed::new().with(input, &[0.5; 15]).size(Seq, 5), (last, each))?;
    /// assert_eq!(results.get(each)?.sizes(), [5, 1, 4]);
    /// assert_eq!(results.get(each)?[16..], *results.get(last)?);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn scan<'g, A: Axis, Places, X: Scannable<'g, A, Places>, State: Tensors<'g>, Y: Stackable<'g, A>>(
        &'g self,
        _axis: A,
        sequences: X,
        first: State,
        cell: impl FnOnce(State, X::Items) -> (State, Y),
    ) -> (State, Y::Stacked) {
        let (lasts, stacked) = self.rounds(
            sequences.list(),
            Scanned { axes: X::axes(), keeps_axis: false },
            first.list(),
            |state, items| {
                let (next, results) = cell(State::of(state), Tensors::of(items));
                (next.list(), results.list())
            },
        );
        (State::of(lasts), Tensors::of(stacked))
    }

    /// For each weight that `loss` depends on, by its name: the gradient of each sample's own loss, with `axis` in front.
    ///
    /// `loss` is called once, now, with the `samples` cut down to the size 1 along `axis`. So a model that takes a batch
    /// works in it unchanged. The samples run one after the other, in the memory of one.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Feature, Out);
    /// let g = GraphBuilder::new();
    /// let x = g.constant((Batch.of(2), Feature.of(2)), &[1.0, 2.0, 3.0, 4.0]);
    /// let gradients = g.gradients_per_sample(Batch, x, |x| x.linear("fc", Out.of(1)).sum_all());
    /// let of_weight = gradients["fc.weight"].with_axes((Batch, Out, Feature)).output();
    /// # let mut session = Session::inference(g.build()?).seed(0).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), of_weight)?, [1.0, 2.0, 3.0, 4.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[must_use = "the gradients are new tensors, by the names of their weights: use them, as in `gradients[\"fc.weight\"]`"]
    #[track_caller]
    pub fn gradients_per_sample<'g, A: Axis, Places, X: Scannable<'g, A, Places>, S: Scalar + Shape>(
        &'g self,
        _axis: A,
        samples: X,
        loss: impl FnOnce(X) -> Tensor<'g, S>,
    ) -> BTreeMap<String, Tensor<'g, AnyShape>> {
        let (_caller, mut names) = (self.for_caller(), Vec::new());
        let (_, stacked) =
            self.rounds(samples.list(), Scanned { axes: X::axes(), keeps_axis: true }, Vec::new(), |_, items| {
                let loss = loss(X::of(items)).erase();
                names = loss.weights_reached();
                if names.is_empty() {
                    return (
                        Vec::new(),
                        vec![loss.fail(ErrorKind::Graph, "this loss depends on no weight".to_owned())],
                    );
                }
                let weights = names.iter().map(|name| self.weight_named(name));
                (
                    Vec::new(),
                    loss.apply(Construct::Gradient).bind_all("x", weights).finish().exactly("gradient", names.len()),
                )
            });
        names.into_iter().zip(stacked.into_iter().map(Tensor::assume)).collect()
    }

    /// Gives the last states and the stacked results of a `cell`, which takes the states and the items.
    #[track_caller]
    pub(crate) fn rounds<'g>(
        &'g self,
        sequences: List<'g>,
        scanned: Scanned,
        firsts: List<'g>,
        cell: impl FnOnce(List<'g>, List<'g>) -> (List<'g>, List<'g>),
    ) -> (List<'g>, List<'g>) {
        let end = self.apply(Construct::ScanEnd(scanned.axes[0])).bind("along", sequences[0]);
        let (counts, begin) = ([sequences.len(), firsts.len()], self.apply(Construct::ScanBegin(scanned)));
        let begun = begin.bind_all("sequences", sequences).bind_all("firsts", firsts).finish();
        let (items, carries) = (begun.exactly("items", counts[0]), begun.exactly("carries", counts[1]));
        let end = end.bind_all("items", items.clone()).bind_all("carries", carries.clone());
        let (nexts, results) = cell(carries, items);
        let count = results.len();
        let ended = end.bind_all("nexts", nexts).bind_all("results", results).finish();
        (ended.exactly("lasts", counts[1]), ended.exactly("stacked", count))
    }
}

type List<'g> = Vec<AnyTensor<'g>>;

#[diagnostic::on_unimplemented(
    message = "the state and the results of a scan are tensors, but this is a `{Self}`",
    note = "give one tensor, a tuple of up to four, or `()`"
)]
pub trait Tensors<'g>: Sized {
    fn list(self) -> List<'g>;
    fn take(all: &mut std::vec::IntoIter<AnyTensor<'g>>) -> Self;

    fn of(all: List<'g>) -> Self {
        Self::take(&mut all.into_iter())
    }
}

#[diagnostic::on_unimplemented(
    message = "each sequence must be a tensor with the axis `{A}`, but this is a `{Self}`",
    note = "give one tensor or a tuple of up to four; the cell can use other tensors as they are"
)]
pub trait Scannable<'g, A, Places>: Tensors<'g> {
    type Items: Tensors<'g>;

    fn axes() -> Vec<usize>;
}

#[diagnostic::on_unimplemented(
    message = "the results of a cell are tensors with room for one more axis, but this is a `{Self}`",
    note = "a cell gives `(next_state, results)`, where the results are one tensor, a tuple of up to four, or `()`"
)]
pub trait Stackable<'g, A>: Tensors<'g> {
    type Stacked: Tensors<'g>;
}

impl<'g, S: Shape, E: Element> Tensors<'g> for Tensor<'g, S, E> {
    fn list(self) -> List<'g> {
        vec![self.erase()]
    }

    fn take(all: &mut std::vec::IntoIter<AnyTensor<'g>>) -> Self {
        Self::assume(all.next().expect("there is one for each"))
    }
}

impl<'g, A: Axis, Place, S: Has<A, Place> + Unambiguous<A>, E: Element> Scannable<'g, A, Place> for Tensor<'g, S, E> {
    type Items = Tensor<'g, S::Without, E>;

    fn axes() -> Vec<usize> {
        vec![position::<S, A, Place>()]
    }
}

impl<'g, A: Axis, E: Element> Stackable<'g, A> for Tensor<'g, AnyShape, E> {
    type Stacked = Self;
}

macro_rules! shapes {
    ($([$($axis:ident)*])*) => {$(
        impl<'g, A: Axis, $($axis: Axis,)* E: Element> Stackable<'g, A> for Tensor<'g, ($($axis,)*), E> {
            type Stacked = Tensor<'g, (A, $($axis,)*), E>;
        }
    )*};
}

shapes!([] [B] [B C] [B C D] [B C D F] [B C D F G]);

impl<'g> Tensors<'g> for () {
    fn list(self) -> List<'g> {
        Vec::new()
    }

    fn take(_: &mut std::vec::IntoIter<AnyTensor<'g>>) {}
}

impl<A> Stackable<'_, A> for () {
    type Stacked = ();
}

macro_rules! tuples {
    ($([$($part:ident $place:ident $index:tt)+])*) => {$(
        impl<'g, $($part: Tensors<'g>),+> Tensors<'g> for ($($part,)+) {
            fn list(self) -> List<'g> {
                [$(self.$index.list()),+].concat()
            }

            fn take(all: &mut std::vec::IntoIter<AnyTensor<'g>>) -> Self {
                ($($part::take(all),)+)
            }
        }

        impl<'g, A, $($place, $part: Scannable<'g, A, $place>),+> Scannable<'g, A, ($($place,)+)> for ($($part,)+) {
            type Items = ($($part::Items,)+);

            fn axes() -> Vec<usize> {
                [$($part::axes()),+].concat()
            }
        }

        impl<'g, A, $($part: Stackable<'g, A>),+> Stackable<'g, A> for ($($part,)+) {
            type Stacked = ($($part::Stacked,)+);
        }
    )*};
}

tuples!([T P 0 U Q 1] [T P 0 U Q 1 V R 2] [T P 0 U Q 1 V R 2 W S 3]);
