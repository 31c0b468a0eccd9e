//! Multi-head attention as a layer, composed of linear layers and one attention.

use super::attend::Along;
use super::support::*;
use super::{Attend, Dense, Padding};
use crate::axis::{NoAxis, Undecided};

// The layer's own names for the axes of its intermediate tensors.
crate::axes!(Batch, Head, Position, Depth, Embed, Query, Key);

type Sequence<'g, E> = Tensor<'g, (Batch, Position, Embed), E>;
type Heads<'g, E> = Tensor<'g, (Batch, Head, Position, Depth), E>;
type Scores<'g, E> = Tensor<'g, (Batch, Head, Query, Key), E>;

/// Where the queries and the keys stand among the axes of the scores.
const QUERY_AXIS: usize = 2;
const KEY_AXIS: usize = 3;

/// The options of a multi-head attention layer with the heads `H`. `K`, `M` and `B` are those of its [`Attend`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MultiHead<'g, H: Axis, K, M = (), B = ()> {
    heads: Dim<H>,
    attend: Attend<'g, K, M, B>,
    key_value_heads: Option<usize>,
    bias: bool,
    key_value_bias: bool,
    zero_attention: bool,
    rotary: Option<f32>,
    init: Init,
}

impl<'g, H: Axis, K, M, B> MultiHead<'g, H, K, M, B> {
    /// A layer with these heads. `over` is the axis of the keys' positions, or an [`Attend`] with a mask and the like.
    pub fn new(heads: Dim<H>, over: impl Into<Attend<'g, K, M, B>>) -> Self {
        let (attend, init) = (over.into(), Init::glorot_uniform());
        Self {
            heads,
            attend,
            key_value_heads: None,
            bias: true,
            key_value_bias: false,
            zero_attention: false,
            rotary: None,
            init,
        }
    }

    /// Grouped queries: the keys and values have only this many heads, each serving a group of query heads.
    pub fn key_value_heads(self, heads: usize) -> Self {
        Self { key_value_heads: Some(heads), ..self }
    }

    /// Whether the four projections have biases, which start at zero. The default is yes.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Whether every query sees one more key and value, the weights `name.key_bias` and `name.value_bias`.
    pub fn key_value_bias(self, key_value_bias: bool) -> Self {
        Self { key_value_bias, ..self }
    }

    /// Whether every query sees one more key and value that are all zeros.
    pub fn zero_attention(self, zero_attention: bool) -> Self {
        Self { zero_attention, ..self }
    }

    /// Applies [`rotary`](Tensor::rotary) positions with this base to the queries and the keys, each counted from 0, or
    /// else as a [cache](Attend::cache) counts them.
    pub fn rotary(self, base: f32) -> Self {
        Self { rotary: Some(base), ..self }
    }

    /// How the projections' weights start. The default is [`Init::glorot_uniform`].
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// The linear layer `name` from `x` to `heads` heads of `depth` features.
    #[track_caller]
    fn project<E: Float>(&self, name: &str, x: AnyTensor<'g>, heads: usize, depth: usize) -> Heads<'g, E> {
        let dense = Dense::new(Embed.of(heads.saturating_mul(depth))).bias(self.bias).init(self.init);
        let x: Sequence<E> = x.typed();
        x.linear(name, dense).unflatten(Embed, Head.of(heads), Depth).permute((Batch, Head, Position, Depth))
    }

    /// `x`, whose positions lie along `axis` of the scores, with zeros at those that the mask leaves out of all pairs.
    /// The mask's axes stand at `places` among the scores'.
    #[track_caller]
    fn without_hidden<E: Float>(&self, x: AnyTensor<'g>, axis: usize, places: &[usize]) -> AnyTensor<'g> {
        let Some(mut mask) = self.attend.mask.filter(|_| places.contains(&axis) && self.attend.cache.is_none()) else {
            return x;
        };
        let (kept, others): (Vec<_>, Vec<_>) = (0..places.len()).partition(|&own| [0, axis].contains(&places[own]));
        if !others.is_empty() {
            mask = mask.to_f32().sum_over(&others).to_bool();
        }
        let places = kept.into_iter().map(|own| usize::from(places[own] == axis));
        Tensor::<AnyShape, E>::assume(x).zeroed_outside(mask, places.collect()).erase()
    }

    /// Appends the keys or values that every query sees.
    #[track_caller]
    fn extend<E: Float>(&self, name: &str, mut x: Heads<'g, E>) -> Heads<'g, E> {
        if self.key_value_bias {
            let (heads, depth) = (x.dim(Head), x.dim(Depth));
            let deviation = (x.size(Head).saturating_mul(x.size(Depth)).max(1) as f32).sqrt().recip();
            let learned = x.graph().weight(name, (heads, depth), Init::normal(0.0, deviation)).cast::<E>();
            x = x.concat(Position, [learned.broadcast((x.dim(Batch), heads, Position.of(1), depth))]);
        }
        if self.zero_attention { x.pad(Position, [0, 1], Padding::Constant(0.0)) } else { x }
    }

    /// `places` has the positions among the scores' axes of those of the mask, and of those of the bias.
    #[track_caller]
    fn run<E: Float>(self, [x, keys, values]: [AnyTensor<'g>; 3], places: [Vec<usize>; 2]) -> AnyTensor<'g> {
        let (width, heads) = (x.dim_at(2).fixed(), self.heads.erase().fixed());
        let Some((width, heads)) = width.zip(heads).filter(|&(width, heads)| heads > 0 && width % heads == 0) else {
            return x.fail(ErrorKind::Size, format!("the features of {x:?} cannot be divided among {:?}", self.heads));
        };
        let _caller = x.graph().for_caller();
        let (graph, depth, groups) = (x.graph(), width / heads, self.key_value_heads.unwrap_or(heads));
        let added = usize::from(self.key_value_bias) + usize::from(self.zero_attention);
        // A query that the mask leaves no key still sees the added ones.
        let x = if added == 0 { self.without_hidden::<E>(x, QUERY_AXIS, &places[0]) } else { x };
        let is_one_tensor = keys.value_id() == values.value_id();
        let keys = self.without_hidden::<E>(keys, KEY_AXIS, &places[0]);
        let values = if is_one_tensor { keys } else { self.without_hidden::<E>(values, KEY_AXIS, &places[0]) };
        let mut q = self.project::<E>("query", x, heads, depth);
        let mut k = self.project::<E>("key", keys, groups, depth);
        let mut v = self.project::<E>("value", values, groups, depth);
        let cache = self.attend.cache;
        if let Some(base) = self.rotary {
            let rotated = |x: Heads<'g, E>| match cache {
                Some(cache) => x.rotary(cache.positions.with_axes((Batch, Position)), base),
                None => x.rotary(graph.arange(x.dim(Position)), base),
            };
            (q, k) = (rotated(q), rotated(k));
        }
        let keys = cache.map_or(k.dim(Position).rename(Key), |cache| Key.of(cache.capacity));
        let scores = (q.dim(Batch), q.dim(Head), q.dim(Position).rename(Query), keys);
        let ([mask_places, bias_places], &Attend { mut operator, mask, bias, .. }) = (places, &self.attend);
        let mut mask: Option<Scores<bool>> = mask.map(|mask| mask.spread(mask_places, scores));
        let mut bias: Option<Scores<E>> =
            bias.map(|bias| Tensor::<AnyShape, E>::assume(bias).spread(bias_places, scores));
        let merge = |mixed: Tensor<'g, (Batch, Head, Query, Depth), E>| {
            let merged = mixed.permute((Batch, Query, Head, Depth)).flatten((Head, Depth), Embed);
            merged.linear("output", Dense::new(Embed.of(width)).bias(self.bias).init(self.init)).erase()
        };
        if let Some(cache) = cache {
            if added == 0 {
                let (mask, bias) = (mask.map(Tensor::erase), bias.map(Tensor::erase));
                return merge(cache.attend::<E>(operator, [q, k, v].map(Tensor::erase), mask, bias).typed());
            }
            (k, v) = (cache.remember("keys", k), cache.remember("values", v));
            let is_seen = cache.is_seen().with_axes((Batch, Query, Key)).broadcast(scores);
            (operator.causal, mask) = (false, Some(mask.map_or(is_seen, |mask| mask & is_seen)));
        }
        if added > 0 {
            // The added keys come last, where a causal attention would hide them, so causality becomes a mask.
            if std::mem::take(&mut operator.causal) {
                let square = (scores.2, scores.3);
                let earlier =
                    graph.arange(scores.3).broadcast(square).less_or_equal(graph.arange(scores.2).broadcast(square));
                let earlier = earlier.broadcast(scores);
                mask = Some(match mask {
                    Some(mask) => mask & earlier,
                    None => earlier,
                });
            }
            if let Some(mask) = &mut mask {
                *mask = mask.pad(Key, [0, added], Padding::Constant(1.0));
            }
            if let Some(bias) = &mut bias {
                *bias = bias.pad(Key, [0, added], Padding::Constant(0.0));
            }
        }

        let (k, v) =
            (self.extend("key_bias", k).rename(Position, Key), self.extend("value_bias", v).rename(Position, Key));
        let call = operator.call(graph).q(q.rename(Position, Query)).k(k).v(v);
        merge(call.maybe_mask(mask).maybe_bias(bias).finish())
    }
}

/// The axes of queries that attend to `Keys` and `Values`, where each has three: a batch, positions and features. As one
/// bound, it gives one message however many of the three have another rank.
#[diagnostic::on_unimplemented(
    message = "multi-head attention needs queries, keys and values with the three axes (batch, position, features)",
    label = "the queries have `{Self}`, the keys `{Keys}` and the values `{Values}`",
    note = "add a missing axis with `reshape`; for tensors that have their heads already, call `attention`"
)]
pub trait Streams<Keys, Values>: Shape {
    type Batch: Axis;
    type Position: Axis;
    type KeyBatch: Axis;
    type KeyPosition: Axis;
    type KeyFeature: Axis;
    type ValueFeature: Axis;
    /// `Keys` and `Values` again. Bounds on these wait until the ranks have been found right.
    type Keys;
    type Values;
}

#[diagnostic::do_not_recommend]
impl<B: Axis, Q: Axis, F: Axis, KB: Axis, K: Axis, KF: Axis, VB, VK, VF: Axis> Streams<(KB, K, KF), (VB, VK, VF)>
    for (B, Q, F)
{
    type Batch = B;
    type Position = Q;
    type KeyBatch = KB;
    type KeyPosition = K;
    type KeyFeature = KF;
    type ValueFeature = VF;
    type Keys = (KB, K, KF);
    type Values = (VB, VK, VF);
}

macro_rules! undecided {
    ($($values:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<S: Shape, Keys> Streams<Keys, $values> for S {
            type Batch = NoAxis;
            type Position = NoAxis;
            type KeyBatch = NoAxis;
            type KeyPosition = NoAxis;
            type KeyFeature = NoAxis;
            type ValueFeature = NoAxis;
            type Keys = ();
            type Values = ();
        }
    )*};
}

undecided!(Undecided<0>, Undecided<1>);

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// A multi-head attention layer from these queries to `keys` and `values`, which may have other widths. All have
    /// the axes (batch, position, features). Its linear layers are `name.query`, `key`, `value` and `output`.
    ///
    /// For self-attention pass this tensor three times; to mask it, first [`rename`](Self::rename) the keys' positions.
    ///
    /// ```
    /// # use slotgrad::{prelude::*, ops::MultiHead};
    /// axes!(Batch, Seq, Key, Embed, Head);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Seq.up_to(20), Embed.of(12)));
    /// let x = x.multi_head_attention("causal", x, x, MultiHead::new(Head.of(3), Attend::over(Seq).causal(true)));
    ///
    /// let (_, is_token) = g.mask_input("is_token", (Batch.up_to(8), Seq.up_to(20)));
    /// let (keys, over) = (x.rename(Seq, Key), Attend::over(Key).mask(is_token.rename(Seq, Key)));
    /// x.multi_head_attention("padded", keys, keys, MultiHead::new(Head.of(3), over)).output();
    /// assert_eq!(g.build()?.parameter_count(), 2 * 4 * (12 * 12 + 12));
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn multi_head_attention<
        H: Axis,
        K: Axis,
        T,
        U,
        F: SameElement<E>,
        G: SameElement<E>,
        M,
        B,
        MaskPlace,
        BiasPlace,
    >(
        self,
        name: impl AsRef<str>,
        keys: Tensor<'g, T, F>,
        values: Tensor<'g, U, G>,
        options: MultiHead<'g, H, K, M, B>,
    ) -> Self
    where
        S: Streams<T, U, KeyPosition: Along<K>>,
        S::Keys: SameAxes<(S::Batch, S::KeyPosition, S::KeyFeature)>,
        S::Values: SameAxes<(S::KeyBatch, S::KeyPosition, S::ValueFeature)>,
        (S::Batch, H, S::Position, K): HasAll<M, MaskPlace> + Unambiguous<M> + HasAll<B, BiasPlace> + Unambiguous<B>,
        E: Float,
    {
        let _scope = self.graph().enter(name.as_ref());
        let places = [
            positions::<(S::Batch, H, S::Position, K), M, MaskPlace>(),
            positions::<(S::Batch, H, S::Position, K), B, BiasPlace>(),
        ];
        options.run::<E>([self.erase(), keys.into(), values.into()], places).typed()
    }
}
