//! Attention, and rotary positions.

use super::padding::PadValue;
use super::support::*;
use crate::ops::attention::Attention;

pub(super) const RULES: Rules = &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary))];

/// An input with the axes (batch, head, position, depth). One with three axes has so many heads in its last.
fn heads<'g>(n: &Node<'_, 'g>, slot: usize, count: &'static str) -> Result<Value<'g>> {
    let x = n.ranked(slot, 3..=4)?;
    n.ignore(&[count]);
    Ok(if x.rank() == 3 { x.divide(2, n.count(count, None)?).moved(2, 1) } else { x })
}

/// A result with heads, in the form of the first input.
fn like_first<'g>(n: &Node<'_, 'g>, y: Value<'g>) -> Result<Value<'g>> {
    Ok(if n.input(0)?.rank() == 3 { y.moved(1, 2).merge(2..4) } else { y })
}

fn attention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    n.ignore(&["softmax_precision"]);
    let with_past = |slot, past| {
        let new = heads(n, slot, "kv_num_heads")?;
        Ok::<_, crate::Error>(if n.optional(past)?.is_some() {
            Value::concat(&[n.ranked(past, 4..=4)?, new], 2)
        } else {
            new
        })
    };
    let (q, k, v) = (heads(n, 0, "q_num_heads")?, with_past(1, 4)?, with_past(2, 5)?);
    let (pairs, cap, stage) =
        (q.shape_with(3..4, [k.size(2)]), n.float("softcap", 0.0), n.int("qk_matmul_output_mode", 0));
    let scale = n.maybe_float("scale").map_or_else(|| q.fixed(3).map(|depth| (depth as f32).sqrt().recip()), Ok)?;
    // A mask that is too short hides the last keys.
    let given = n.optional(3)?.map(|_| n.ranked(3, 1..=4)).transpose()?.map(|own| {
        let (last, hidden) = (own.rank() - 1, own.number(if own.is_mask() { 0.0 } else { f32::NEG_INFINITY }));
        own.pad(last, [0.into(), k.size(2) - own.size(last)], PadValue::Constant(hidden))
    });
    let bias = given.filter(|own| !own.is_mask()).map(|own| own.map(|own| own).expand(pairs.clone()));
    let needs_scores = cap > 0.0 || n.wants(3);
    let causal = n.flag("is_causal") && !needs_scores && n.optional(4)?.is_none() && n.optional(6)?.is_none();
    let masks = given.filter(|own| own.is_mask()).into_iter().chain(limits(n, &pairs, n.flag("is_causal") && !causal)?);
    let mask = masks.reduce(|a, b| a & b).map(|own| own.expand(pairs.clone()));
    if !needs_scores {
        let y = q.attention([k, v], [mask, bias], Attention { causal, scale: Some(scale), ..Attention::default() });
        return Ok(vec![like_first(n, y)?, k, v]);
    }

    let for_each_head = |own: Value<'g>| {
        let members = n.context.dim(&q.size(1).over(own.size(1)));
        own.shaped(own.tensor().repeated(1, members, false), own.shape_with(1..2, [q.size(1)]))
    };
    let (hidden, products) = (q.number(f32::NEG_INFINITY), q.matmul(for_each_head(k).transposed()).scaled(scale));
    let capped = if cap > 0.0 { products.map(|own| (own / cap).tanh() * cap) } else { products };
    let biased = bias.map_or(capped, |bias| capped + bias);
    let masked = mask.map_or(biased, |mask| mask.choose(biased, hidden));
    let (sees_none, zero) = (masked.fold(&[3], Merge::Max).equal(hidden), q.number(0.0));
    let probabilities = sees_none.choose(zero, sees_none.choose(zero, masked).softmax(3));
    let scores = [products, capped, masked, probabilities][position(stage, 4)?];
    Ok(vec![like_first(n, probabilities.matmul(for_each_head(v)))?, k, v, scores])
}

/// The masks that follow from the positions of the queries and the keys.
fn limits<'g>(n: &Node<'_, 'g>, pairs: &[Formula], is_causal: bool) -> Result<Vec<Value<'g>>> {
    let context = n.context;
    let (queries, keys) = (context.range(&pairs[2]).with_axis(1), context.range(&pairs[3]));
    let lengths = n.optional(6)?.map(|own| own.reshape(vec![pairs[0].clone(), 1.into(), 1.into(), 1.into()]));
    // The queries are the last of the tokens that are there.
    let first = match (n.optional(4)?, lengths) {
        (Some(past), _) => context.integer(past.size(2)),
        (None, Some(lengths)) => lengths - context.integer(&pairs[2]),
        (None, None) => context.integer(0),
    };
    let ahead = keys - (queries + first);
    let reach = |name| Some(n.int(name, -1)).filter(|&own| own >= 0);
    let masks = [
        is_causal.then(|| !context.integer(0).less(ahead)),
        reach("left_window_size").map(|own| !ahead.less(context.integer(-own))),
        reach("right_window_size").map(|own| !context.integer(own).less(ahead)),
        lengths.map(|lengths| keys.less(lengths)),
    ];
    Ok(masks.into_iter().flatten().collect())
}

fn rotary<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, is_interleaved) = (heads(n, 0, "num_heads")?, n.flag("interleaved"));
    let depth = x.fixed(3)? as i64;
    let half = Some(bounded("rotary_embedding_dim", n.int("rotary_embedding_dim", 0), 0)? as i64)
        .filter(|&own| own > 0)
        .unwrap_or(depth)
        / 2;
    let table = |slot| {
        let own = match n.optional(3)? {
            Some(_) => n.ranked(slot, 2..=2)?.select(0, n.ranked(3, 2..=2)?),
            None => n.ranked(slot, 3..=3)?,
        };
        Ok::<_, crate::Error>(own.slice(2, 0, half, 1).with_axis(1))
    };
    let (cos, sin) = (table(1)?, table(2)?);
    let [a, b] =
        [0, 1].map(|part| if is_interleaved { x.slice(3, part, half, 2) } else { x.slice(3, part * half, half, 1) });
    let turned = [a * cos - b * sin, a * sin + b * cos];
    let turned = if is_interleaved {
        Value::concat(&turned.map(|own| own.with_axis(4)), 4).merge(3..5)
    } else {
        Value::concat(&turned, 3)
    };
    like_first(
        n,
        if 2 * half == depth { turned } else { Value::concat(&[turned, x.slice(3, 2 * half, depth - 2 * half, 1)], 3) },
    )
}
