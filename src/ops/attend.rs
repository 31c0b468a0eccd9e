//! How a model calls attention: its options, and the axes that the compiler asks of its operands.

use std::marker::PhantomData;

use super::attention::Attention;
use super::cache::{Cache, Places};
use super::support::*;
use crate::axis::{NoAxis, Undecided};

/// The options of an attention over the keys along `K`, with a mask that has the axes `M` and a bias that has `B`. The
/// bare axis gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attend<'g, K, M = (), B = ()> {
    pub(super) operator: Attention,
    pub(super) mask: Option<Tensor<'g, AnyShape, bool>>,
    pub(super) bias: Option<AnyTensor<'g>>,
    pub(super) cache: Option<Places<'g>>,
    axes: PhantomData<(K, M, B)>,
}

impl<K: Axis> Attend<'_, K> {
    /// Every query sees every position along `keys`.
    pub fn over(_keys: K) -> Self {
        Self { operator: Attention::default(), mask: None, bias: None, cache: None, axes: PhantomData }
    }
}

impl<K: Axis> From<K> for Attend<'_, K> {
    fn from(keys: K) -> Self {
        Self::over(keys)
    }
}

impl<'g, K, M, B> Attend<'g, K, M, B> {
    /// Whether query `i` sees only the keys up to `i`.
    pub fn causal(self, causal: bool) -> Self {
        Self { operator: Attention { causal, ..self.operator }, ..self }
    }

    /// What multiplies the scores. The default is `1 / sqrt(depth)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { operator: Attention { scale: Some(scale), ..self.operator }, ..self }
    }

    /// In training, drops each probability with this chance.
    pub fn dropout(self, dropout: f32) -> Self {
        Self { operator: Attention { dropout, ..self.operator }, ..self }
    }

    /// A query sees a key only where `mask` is true. It has any of the scores' axes, such as `(Batch, Key)`, and is
    /// repeated along the others.
    pub fn mask<N: Shape>(self, mask: Tensor<'g, N, bool>) -> Attend<'g, K, N, B> {
        self.maybe_mask(Some(mask))
    }

    pub(crate) fn maybe_mask<N: Shape>(self, mask: Option<Tensor<'g, N, bool>>) -> Attend<'g, K, N, B> {
        let Self { operator, bias, cache, .. } = self;
        Attend { operator, mask: mask.map(Tensor::seen_as), bias, cache, axes: PhantomData }
    }

    /// Adds `bias` to the scaled scores. It has any of their axes, and is repeated along the others.
    pub fn bias<C: Shape, E: Float>(self, bias: Tensor<'g, C, E>) -> Attend<'g, K, M, C> {
        self.maybe_bias(Some(bias))
    }

    pub(crate) fn maybe_bias<C: Shape, E: Float>(self, bias: Option<Tensor<'g, C, E>>) -> Attend<'g, K, M, C> {
        let Self { operator, mask, cache, .. } = self;
        Attend { operator, mask, bias: bias.map(Tensor::erase), cache, axes: PhantomData }
    }

    /// Takes the keys and the values as those of new tokens, and adds them to those that `cache` has of earlier calls. Each
    /// query then sees all up to its own token. A mask or a bias has the cache's capacity along the keys.
    pub fn cache<N: Axis, Q: Axis>(self, cache: Cache<'g, N, Q>) -> Self {
        Self { cache: Some(cache.0), ..self }
    }
}

/// The axes of queries that attend to `Keys` and `Values`, where each has four: a batch, heads, positions and features.
/// As one bound, it gives one message however many of the three have another rank.
#[diagnostic::on_unimplemented(
    message = "attention needs queries, keys and values with the four axes (batch, head, position, depth)",
    label = "the queries have `{Self}`, the keys `{Keys}` and the values `{Values}`",
    note = "make heads with `unflatten` and `permute`; or call `multi_head_attention`, which takes three axes"
)]
pub trait Heads<Keys, Values>: Shape {
    type Batch: Axis;
    type Head: Axis;
    type Position: Axis;
    type Depth: Axis;
    type KeyBatch: Axis;
    type KeyHead: Axis;
    type KeyPosition: Axis;
    type ValueDepth: Axis;
    /// `Keys` and `Values` again. Bounds on these wait until the ranks have been found right.
    type Keys;
    type Values;
}

#[diagnostic::do_not_recommend]
impl<B: Axis, H: Axis, Q: Axis, D: Axis, KB: Axis, KH: Axis, K: Axis, KD, VB, VH, VK, V: Axis>
    Heads<(KB, KH, K, KD), (VB, VH, VK, V)> for (B, H, Q, D)
{
    type Batch = B;
    type Head = H;
    type Position = Q;
    type Depth = D;
    type KeyBatch = KB;
    type KeyHead = KH;
    type KeyPosition = K;
    type ValueDepth = V;
    type Keys = (KB, KH, K, KD);
    type Values = (VB, VH, VK, V);
}

macro_rules! undecided {
    ($($values:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<S: Shape, Keys> Heads<Keys, $values> for S {
            type Batch = NoAxis;
            type Head = NoAxis;
            type Position = NoAxis;
            type Depth = NoAxis;
            type KeyBatch = NoAxis;
            type KeyHead = NoAxis;
            type KeyPosition = NoAxis;
            type ValueDepth = NoAxis;
            type Keys = ();
            type Values = ();
        }
    )*};
}

undecided!(Undecided<0>, Undecided<1>);

/// The axis of a tensor's positions, when it is the one that the caller has `Named`.
#[diagnostic::on_unimplemented(
    message = "the positions must lie along `{Named}`, but this tensor has `{Self}` in that place",
    label = "the axes do not match",
    note = "put the axes in the order that the layer takes with `permute`, or `rename` one"
)]
pub trait Along<Named>: Axis {}

#[diagnostic::do_not_recommend]
impl<A: Axis> Along<A> for A {}

#[diagnostic::do_not_recommend]
impl<A: Axis> Along<Undecided<0>> for A {}

#[diagnostic::do_not_recommend]
impl<A: Axis> Along<Undecided<1>> for A {}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The attention of these queries to `keys` and `values`, all with the axes (batch, head, position, depth). `over`
    /// is the axis of the keys' positions, or an [`Attend`]. Fewer heads of keys than of queries give grouped queries.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Head, Seq, Depth);
    /// # let g = GraphBuilder::new();
    /// let v = g.constant((Batch.of(1), Head.of(1), Seq.of(2), Depth.of(1)), &[2f32, 4.]);
    /// let y = (v * 0.0).attention(v, v, Attend::over(Seq).causal(true)).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [2., 3.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn attention<K: Axis, T, U, F: SameElement<E>, G: SameElement<E>, M, B, MaskPlace, BiasPlace>(
        self,
        keys: Tensor<'g, T, F>,
        values: Tensor<'g, U, G>,
        over: impl Into<Attend<'g, K, M, B>>,
    ) -> Tensor<'g, (S::Batch, S::Head, S::Position, S::ValueDepth), E>
    where
        S: Heads<T, U, KeyPosition: Along<K>>,
        S::Keys: SameAxes<(S::Batch, S::KeyHead, S::KeyPosition, S::Depth)>,
        S::Values: SameAxes<(S::KeyBatch, S::KeyHead, S::KeyPosition, S::ValueDepth)>,
        (S::Batch, S::Head, S::Position, K):
            HasAll<M, MaskPlace> + Unambiguous<M> + HasAll<B, BiasPlace> + Unambiguous<B>,
        E: Float,
    {
        let Attend { operator, mask, bias, cache, .. } = over.into();
        let (_caller, q) = (self.graph().for_caller(), self.seen_as::<(S::Batch, S::Head, S::Position, S::Depth)>());
        let k = Tensor::<(S::Batch, S::KeyHead, K, S::Depth), E>::assume(keys.into());
        let v = Tensor::<(S::Batch, S::KeyHead, K, S::ValueDepth), E>::assume(values.into());
        let scores = || {
            let keys = cache.map_or(k.erase().dim_at(2), |cache| cache.capacity.into());
            DimsOf::<(S::Batch, S::Head, S::Position, K)>::new(
                [0, 1, 2].map(|axis| q.erase().dim_at(axis)).into_iter().chain([keys]).collect(),
            )
        };
        let mask_places = positions::<(S::Batch, S::Head, S::Position, K), M, MaskPlace>();
        let bias_places = positions::<(S::Batch, S::Head, S::Position, K), B, BiasPlace>();
        let mask = mask.map(|mask| mask.spread(mask_places, scores()));
        let bias = bias.map(|bias| Tensor::<AnyShape, E>::assume(bias).spread(bias_places, scores()));
        if let Some(cache) = cache {
            return cache
                .attend::<E>(
                    operator,
                    [q.erase(), k.erase(), v.erase()],
                    mask.map(Tensor::erase),
                    bias.map(Tensor::erase),
                )
                .typed();
        }
        operator.call(self.graph()).q(q).k(k).v(v).maybe_mask(mask).maybe_bias(bias).finish()
    }
}
