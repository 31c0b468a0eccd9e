//! The two operators of a key-value cache. Their kernels touch only the places that a text has reached, whatever the capacity is.

use slotgrad_kernels::IndexError;
use slotgrad_kernels::attention::{self, Inputs, Strided};

use super::attention::{Attention, as_it_lies};
use super::support::*;
use crate::device::finite;

builtin!(RememberTokens, CachedAttention);

// The cache's own names for the axes of its tensors.
crate::axes!(pub(super) Batch, pub(super) Query, pub(super) Key, pub(super) KeyHead, pub(super) Depth);

/// Notes which of some new places of a cache hold tokens, and gives each the number of tokens before it. Padding counts as the
/// token before it, or as the first.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RememberTokens;

#[operator(RememberTokens, name = "remember_tokens", kernel = RememberTokens, no_grad, rules, defined)]
pub struct RememberTokensCall<B: Axis, Q: Axis, K: Axis> {
    /// 1 at each place that holds a token, and 0 at padding.
    #[state]
    held: Tensor<(B, K)>,
    /// The first of the new places.
    #[input]
    first: Tensor<(), i64>,
    #[input]
    is_token: Tensor<(B, Q)>,
    #[output]
    positions: Tensor<(B, Q)>,
    /// `first` again. Whatever reads `held` takes this, so that this operator runs even if nothing needs the positions.
    #[output]
    noted: Tensor<(), i64>,
}

impl Rules for RememberTokens {
    fn only_appends(&self) -> bool {
        true
    }
}

/// The places from `first` on, which must lie in the `room`.
fn slots<'g, Q: Axis>(first: Tensor<'g, (), i64>, new: Dim<Q>, room: usize) -> Tensor<'g, (Q,), i64> {
    (first.graph().arange(new) + first.broadcast((new,))).below(room, Index::Cache)
}

/// The same for a kernel.
fn places(first: i64, new: usize, room: usize) -> Result<std::ops::Range<usize>> {
    let outside = (0..new)
        .map(|position| (position, first.saturating_add(position as i64)))
        .find(|&(_, index)| index as u64 >= room as u64);
    match outside {
        Some((position, index)) => Err(Index::Cache.error(IndexError { position, index, bound: room })),
        None => Ok(if new == 0 { 0..0 } else { first as usize..first as usize + new }),
    }
}

impl Define for RememberTokens {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (held, new) = (t.held.read(), t.is_token.dim(Self::Q));
        let places = held.graph().arange(held.dim(Self::K)).broadcast_like(held);
        let first = t.first.broadcast_like(held);
        let is_new = places.greater_or_equal(first) & (places - first).less(t.is_token.size(Self::Q) as i64);
        let slots = slots(t.first, new, held.size(Self::K)).broadcast_like(t.is_token);
        t.held.assign(is_new.select(0.0, held).scatter_add(Self::K, slots, t.is_token));
        let before = places.less(first).select(held, 0.0).sum(Self::K);
        ((before.broadcast_like(t.is_token) + t.is_token.cumulative_sum(Self::Q) - 1.0).maximum(0.0), t.first)
    }
}

#[doc(hidden)]
impl Kernel for RememberTokens {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        let (new, room) = (t.is_token.sizes()[1], t.held.sizes()[1]);
        let places = places(t.first.read()[0], new, room)?;
        t.noted.overwrite().copy_from_slice(t.first.read());
        let rows = t.is_token.read().chunks_exact(new.max(1)).zip(t.positions.overwrite().chunks_exact_mut(new.max(1)));
        for (held, (is_token, positions)) in t.held.write().chunks_exact_mut(room.max(1)).zip(rows) {
            held[places.clone()].copy_from_slice(is_token);
            let mut count: f32 = held[..places.start].iter().sum();
            for (position, is_token) in positions.iter_mut().zip(is_token) {
                count += is_token;
                *position = (count - 1.0).max(0.0);
            }
        }
        Ok(())
    }
}

/// Puts new keys and values into a cache, and has each new query attend to the tokens up to its own.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CachedAttention {
    /// What multiplies the scores. The default is `1 / sqrt(depth)`.
    pub scale: Option<f32>,
    /// In training, the chance that a probability is dropped.
    pub dropout: f32,
}

#[operator(CachedAttention, name = "cached_attention", kernel = CachedKernel, rules, defined, predicts)]
pub struct CachedAttentionCall<B: Axis, H: Axis, G: Axis, Q: Axis, K: Axis, D: Axis, V: Axis> {
    #[input]
    q: Tensor<(B, H, Q, D)>,
    #[input]
    k: Tensor<(B, G, Q, D)>,
    #[input]
    v: Tensor<(B, G, Q, V)>,
    /// The first of the new places.
    #[input]
    first: Tensor<(), i64>,
    #[state]
    keys: Tensor<(B, G, K, D)>,
    #[state]
    values: Tensor<(B, G, K, V)>,
    /// Above 0 at each place that holds a token, the new ones included.
    #[state]
    held: Tensor<(B, K)>,
    #[input]
    mask: Option<Tensor<(B, H, Q, K), bool>>,
    #[input]
    bias: Option<Tensor<(B, H, Q, K)>>,
    #[output]
    y: Tensor<(B, H, Q, V)>,
    #[scratch]
    is_seen: [u8],
    #[scratch]
    scratch: [f32],
}

impl CachedAttention {
    fn attention(&self) -> Attention {
        Attention { causal: false, scale: self.scale, dropout: self.dropout }
    }
}

impl Rules for CachedAttention {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        self.attention().check(s.q, s.k)
    }

    fn only_appends(&self) -> bool {
        true
    }
}

/// The keys or values of a cache, with `new` ones in the places from `first` on.
pub(super) fn appended<'g, S: Shape, N: Shape>(
    all: Tensor<'g, S>,
    first: Tensor<'g, (), i64>,
    new: Tensor<'g, N>,
) -> Tensor<'g, S> {
    let (all, new) = (all.with_axes((Batch, KeyHead, Key, Depth)), new.with_axes((Batch, KeyHead, Query, Depth)));
    let places = all.graph().arange(all.dim(Key));
    let offsets = places - first.broadcast_like(places);
    let is_new =
        offsets.greater_or_equal(0i64) & offsets.less(all.graph().count((new.dim(Query),)).broadcast_like(offsets));
    let slots = slots(first, new.dim(Query), all.size(Key)).broadcast_like(new);
    is_new.broadcast_like(all).select(0.0, all).scatter_add(Key, slots, new).erase().typed()
}

/// Which places each of the `new` tokens sees: those up to its own that hold a token.
pub(super) fn is_seen<'g>(
    held: Tensor<'g, (Batch, Key)>,
    first: Tensor<'g, (), i64>,
    new: Dim<Query>,
) -> Tensor<'g, (Batch, Query, Key), bool> {
    let (pairs, slots) = ((held.dim(Batch), new, held.dim(Key)), slots(first, new, held.size(Key)));
    held.greater(0.0).broadcast(pairs)
        & held.graph().arange(pairs.2).broadcast(pairs).less_or_equal(slots.broadcast(pairs))
}

impl Define for CachedAttention {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (g, held, new) = (t.q.graph(), t.held.read(), t.q.dim(Self::Q));
        let (keys, values) = (appended(t.keys.read(), t.first, t.k), appended(t.values.read(), t.first, t.v));
        t.keys.assign(keys);
        t.values.assign(values);
        let is_seen =
            is_seen(held.with_axes((Batch, Key)), t.first, new.rename(Query)).with_axes((Self::B, Self::Q, Self::K));
        let is_seen = is_seen.broadcast((held.dim(Self::B), t.q.dim(Self::H), new, held.dim(Self::K)));
        let call =
            self.attention().call(g).q(t.q).k(keys).v(values).mask(t.mask.map_or(is_seen, |mask| mask & is_seen));
        call.maybe_bias(t.bias).finish()
    }
}

struct CachedKernel {
    /// With all the capacity as its keys.
    attention: attention::Attention,
    /// The strides of the queries and of the output, and those of the mask and the bias.
    rows: [[usize; 3]; 2],
    scores: [[usize; 4]; 2],
}

impl Kernel for CachedKernel {
    type Op = CachedAttention;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(op: &CachedAttention, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let attention = op.attention().kernel(s.q.sizes(), s.values.sizes());
        let attention::Attention { batch, heads, queries, keys, .. } = attention;
        s.is_seen.resize(batch * if s.mask.is_some() { heads } else { 1 } * queries * keys);
        s.scratch.resize(attention.forward_scratch(cpu.engine()) + attention.stash_len());
        // With the heads inside the positions, merging them afterwards is a view.
        s.y.set_order(&[0, 2, 1, 3]);
        let scores = [s.mask, s.bias].map(|tensor| tensor.map(as_it_lies).unwrap_or_default());
        Ok(Self { attention, rows: [s.q, s.y].map(|own| sizes_of(&own.final_strides())), scores })
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let attention::Attention { heads, kv_heads, queries, keys: room, depth, value_depth, .. } = self.attention;
        let places = places(t.first.read()[0], queries, room)?;
        let (keys, values, len) = (t.keys.write(), t.values.write(), places.end);
        for (name, new, all, width) in
            [("keys", t.k.read(), &mut *keys, depth), ("values", t.v.read(), &mut *values, value_depth)]
        {
            if let Some((_, value)) =
                finite::first_bad(cpu.engine(), ElementType::F32, bytemuck::cast_slice(new), false)
            {
                return Err(finite::spoiled(&format!("the cache's {name}"), &value.to_string()));
            }
            let heads = all.chunks_exact_mut((room * width).max(1)).zip(new.chunks_exact((queries * width).max(1)));
            heads.for_each(|(all, new)| all[places.start * width..][..new.len()].copy_from_slice(new));
        }

        let (held, mask, is_seen) = (t.held.write(), t.mask.read(), t.is_seen.overwrite());
        let masks = if mask.is_some() { heads } else { 1 };
        for (index, row) in
            is_seen.chunks_exact_mut(len.max(1)).take(self.attention.batch * masks * queries).enumerate()
        {
            let (sample, head, query) = (index / queries / masks, index / queries % masks, index % queries);
            let (earlier, later) = row.split_at_mut(places.start + query + 1);
            earlier.iter_mut().zip(&held[sample * room..]).for_each(|(own, &held)| *own = (held > 0.0).into());
            later.fill(0);
            if let (Some(mask), [by_sample, by_head, by_query, by_key]) = (mask, self.scores[0]) {
                let mask = &mask[sample * by_sample + head * by_head + query * by_query..];
                earlier.iter_mut().enumerate().for_each(|(key, own)| *own &= mask[key * by_key].min(1));
            }
        }
        let cached = |values, width: usize| Strided { values, strides: [kv_heads * room * width, room * width, width] };
        let inputs = Inputs {
            q: Strided { values: t.q.read(), strides: self.rows[0] },
            k: cached(keys, depth),
            v: cached(values, value_depth),
            mask: Some(Strided {
                values: is_seen,
                strides: [masks * queries * len, usize::from(masks > 1) * queries * len, len, 1],
            }),
            bias: t.bias.read().map(|values| Strided { values, strides: self.scores[1] }),
        };
        let (stash, scratch) = t.scratch.overwrite().split_at_mut(self.attention.stash_len());
        attention::Attention { keys: len, ..self.attention }.forward(
            cpu.engine(),
            inputs,
            t.y.overwrite(),
            self.rows[1],
            stash,
            scratch,
        );
        Ok(())
    }
}
