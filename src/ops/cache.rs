//! The key-value cache of attention: its states, and the places of the new tokens in them.

use std::marker::PhantomData;

use super::attention::Attention;
use super::cached_attention::{Batch, CachedAttention, Depth, Key, KeyHead, Query, RememberTokens, appended, is_seen};
use super::support::*;
use crate::State;

crate::axes!(Head);

/// Lets attention remember the keys and the values of earlier calls, so that a call takes only the tokens that are new.
/// `B` is the axis of the texts, whose size must be fixed, and `Q` that of the new tokens.
///
/// Make one for the whole model, and give it to each attention with [`Attend::cache`](super::Attend::cache). An
/// inference session carries it from call to call, until `reset_state`. A call that would pass its capacity fails with
/// "the cache is full", and leaves it as it was.
#[derive(Clone, Copy, Debug)]
pub struct Cache<'g, B, Q>(pub(super) Places<'g>, PhantomData<(B, Q)>);

#[derive(Clone, Copy, Debug)]
pub(super) struct Places<'g> {
    pub capacity: usize,
    /// Where each new token goes in the cache.
    slots: Tensor<'g, (Query,), i64>,
    /// How many tokens of its text come before it, padding aside.
    pub positions: Tensor<'g, (Batch, Query), i64>,
    /// The slot of the first.
    first: Tensor<'g, (), i64>,
    /// 1 at each place that holds a token, and 0 at padding.
    held: State<'g, (Batch, Key)>,
}

impl<'g, B: Axis, Q: Axis> Cache<'g, B, Q> {
    /// Room for `capacity` tokens of each text. Only the sizes of `tokens` count, which are those of one call.
    #[track_caller]
    pub fn new<E: Element>(tokens: Tensor<'g, (B, Q), E>, capacity: usize) -> Self {
        Self::padded(tokens.filled(true), capacity)
    }

    /// For texts of different lengths. Pad them at their start, with `is_token` false there. Padding takes room too.
    #[track_caller]
    pub fn padded(is_token: Tensor<'g, (B, Q), bool>, capacity: usize) -> Self {
        // The counts are floats, which are exact up to here.
        const MOST: usize = 1 << 24;
        let (g, mut is_token) = (is_token.graph(), is_token.with_axes((Batch, Query)).to_f32());
        let _caller = g.for_caller();
        if is_token.erase().dim_at(0).fixed().is_none() {
            let message = format!("a cache holds a fixed number of texts: declare {} with `of`", B::NAME);
            is_token = is_token.fail(ErrorKind::Size, message);
        } else if !(1..=MOST).contains(&capacity) {
            let message = format!("the capacity of a cache is {capacity}, but must be from 1 to {MOST}");
            is_token = is_token.fail(ErrorKind::Setting, message);
        }
        let (batch, new, room) = (is_token.dim(Batch), is_token.dim(Query), Key.of(capacity));

        let length = g.state(g.unused_name("cache.length".into()), (), Init::zeros());
        let used = length.read();
        let slots = (g.arange(new).to_f32() + used.broadcast((new,))).to_i64();
        length.assign(used + g.count((new,)).to_f32());

        let held = g.state(state_name("tokens", is_token, capacity), (batch, room), Init::zeros());
        let (positions, first) = RememberTokens.call(g).held(held).first(used.to_i64()).is_token(is_token).finish();
        Self(Places { capacity, slots, positions: positions.to_i64(), first, held }, PhantomData)
    }

    /// Where each new token stands in its text, counted from 0 and without padding. Embed or rotate by these.
    #[track_caller]
    pub fn positions(self) -> Tensor<'g, (B, Q), i64> {
        self.0.positions.erase().typed()
    }

    /// How far each place of the cache, along `keys`, lies before each new token. A sliding window or a relative bias is a
    /// function of these.
    #[track_caller]
    pub fn distances<K: Axis>(self, _keys: K) -> Tensor<'g, (Q, K), i64> {
        let Places { capacity, slots, .. } = self.0;
        let pairs = (slots.dim(Query), Key.of(capacity));
        (slots.broadcast(pairs) - slots.graph().arange(pairs.1).broadcast(pairs)).erase().typed()
    }
}

impl<'g> Places<'g> {
    /// Adds the keys and the values to those of earlier calls, and attends to them all. The mask and the bias have the axes of the
    /// scores.
    #[track_caller]
    pub fn attend<E: Float>(
        self,
        attention: Attention,
        [q, k, v]: [AnyTensor<'g>; 3],
        mask: Option<AnyTensor<'g>>,
        bias: Option<AnyTensor<'g>>,
    ) -> AnyTensor<'g> {
        let wide = |own: AnyTensor<'g>| Tensor::<AnyShape, E>::assume(own).to_f32();
        let (k, v) =
            (wide(k).with_axes((Batch, KeyHead, Query, Depth)), wide(v).with_axes((Batch, KeyHead, Query, Depth)));
        let (g, keys, values) = (k.graph(), self.state("keys", k), self.state("values", v));
        let (scores, operator) =
            ((Batch, Head, Query, Key), CachedAttention { scale: attention.scale, dropout: attention.dropout });
        let call = operator.call(g).q(wide(q).with_axes((Batch, Head, Query, Depth))).k(k).v(v).first(self.first);
        let call = call.keys(keys).values(values).held(self.held);
        let call = call.maybe_mask(mask.map(|mask| Tensor::<AnyShape, bool>::assume(mask).with_axes(scores)));
        call.maybe_bias(bias.map(|bias| wide(bias).with_axes(scores))).finish().cast::<E>().erase()
    }

    /// For an attention that sees more than the cache: adds `new` keys or values to those of earlier calls, and gives them all.
    #[track_caller]
    pub fn remember<S: Shape, E: Float>(self, what: &str, new: Tensor<'g, S, E>) -> Tensor<'g, S, E> {
        let new = new.with_axes((Batch, KeyHead, Query, Depth)).to_f32();
        let state = self.state(what, new);
        let all = appended(state.read(), self.first, new);
        state.assign(all);
        all.cast::<E>().erase().typed()
    }

    /// Which of those each new token sees.
    #[track_caller]
    pub fn is_seen(self) -> Tensor<'g, (Batch, Query, Key), bool> {
        is_seen(self.held.read(), self.first, self.slots.dim(Query))
    }

    #[track_caller]
    fn state(
        self,
        what: &str,
        new: Tensor<'g, (Batch, KeyHead, Query, Depth)>,
    ) -> State<'g, (Batch, KeyHead, Key, Depth)> {
        let sizes = (new.dim(Batch), new.dim(KeyHead), Key.of(self.capacity), new.dim(Depth));
        new.graph().state(state_name(what, new, self.capacity), sizes, Init::zeros())
    }
}

/// With their sizes in their names, caches of different sizes can share one store of weights.
fn state_name<S: Shape>(what: &str, new: Tensor<'_, S>, capacity: usize) -> String {
    new.graph().unused_name(format!("cache.{what}_{}x{capacity}", new.erase().dim_at(0).fixed().unwrap_or(0)))
}
