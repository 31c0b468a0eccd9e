//! Multi-head attention between its projections, as the three transformers use it.

use super::Stream;
use super::axes::{Batch, Embed, Seq};
use crate::Tensor;
use crate::ops::Attend;

crate::axes!(Head, Depth, Key);

/// True at each position that may be attended to.
pub(super) type Mask<'g> = Tensor<'g, (Batch, Seq), bool>;

#[derive(Clone, Copy)]
pub(super) struct Heads<'g> {
    pub count: usize,
    pub dropout: f32,
    pub causal: bool,
    pub mask: Option<Mask<'g>>,
}

impl<'g> Heads<'g> {
    /// Cuts queries, keys and values into heads, attends in each, and joins the results.
    pub fn attend(self, projected: [Stream<'g>; 3]) -> Stream<'g> {
        let cut = |x: Stream<'g>| x.unflatten(Embed, Head.of(self.count), Depth).permute((Batch, Head, Seq, Depth));
        let [queries, keys, values] = projected.map(cut);
        let (keys, values) = (keys.rename(Seq, Key), values.rename(Seq, Key));
        let over = Attend::over(Key).causal(self.causal).dropout(self.dropout);
        let mixed = match self.mask {
            Some(mask) => queries.attention(keys, values, over.mask(mask.rename(Seq, Key))),
            None => queries.attention(keys, values, over),
        };
        mixed.permute((Batch, Seq, Head, Depth)).flatten((Head, Depth), Embed)
    }
}
