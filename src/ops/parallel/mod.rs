//! The four parallel operators. They change no value, and only say how it lies across the ranks that split a model. On
//! one rank they cost nothing.

pub(crate) mod batch_norm;
pub(crate) mod exchange;
pub(crate) mod rules;
pub(crate) mod spread;

use super::support::*;
use crate::task::operator::GraphRule;

builtin!(Repartition, Combine, Replicate, Reduce);

along_axis! {
    /// Splits a whole tensor across the ranks along an axis. Its backward is [`Combine`].
    Repartition
}

#[operator(Repartition, name = "repartition", view, rules)]
pub struct RepartitionCall<S: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for Repartition {
    const GRAPH: Option<GraphRule> = Some(spread::RULE);

    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.x.axis(self.axis).map(drop)
    }
}

/// Gives every rank the whole of a split tensor. Its backward is [`Repartition`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Combine;

#[operator(Combine, name = "combine", view, rules)]
pub struct CombineCall<S: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

/// Hands a whole tensor to ranks that each compute something else from it. Its backward is [`Reduce`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Replicate;

#[operator(Replicate, name = "replicate", view, rules)]
pub struct ReplicateCall<S: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

/// Adds up the ranks' terms of a partial sum. Its backward is [`Replicate`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reduce;

#[operator(Reduce, name = "reduction", view, rules)]
pub struct ReduceCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for Combine {
    const GRAPH: Option<GraphRule> = Some(spread::RULE);
}

impl Rules for Replicate {
    const GRAPH: Option<GraphRule> = Some(spread::RULE);
}

impl Rules for Reduce {
    const GRAPH: Option<GraphRule> = Some(spread::RULE);
}

same_order!(Repartition Combine Replicate Reduce);

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// Splits this tensor along a fixed `axis` across the ranks of [`Parallel::tensor`](crate::distributed::Parallel::tensor).
    /// What is computed from it is split too. A layer that sums over the axis splits its weight to match, and gives a
    /// partial sum, which needs a [`reduction`](Self::reduction).
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Pixel, Class);
    /// let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Pixel.of(784)));
    /// x.repartition(Pixel).linear("fc", Class.of(10)).relu().output();
    /// assert!(g.build().unwrap_err().to_string().contains("call `reduction()` on it first"));
    /// ```
    #[track_caller]
    pub fn repartition<A: Axis, Place>(self, _axis: A) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        let axis = position::<S, A, Place>();
        if self.erase().dim_at(axis).fixed().is_none() {
            let fix = "split a fixed axis, and leave the batch to `Parallel::data()`";
            let message = format!("{} is variable, so it cannot be split across ranks: {fix}", A::NAME);
            return self.fail(ErrorKind::Size, message);
        }
        Repartition::new(axis).call(self.graph()).x(self).finish()
    }

    /// Gathers a split tensor, so that every rank has the whole.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Embed, Class);
    /// let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Embed.of(64)));
    /// x.replicate().linear("head", Class.of(50_000)).combine().softmax(Class).output();
    /// g.build()?;
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn combine(self) -> Self {
        Combine.call(self.graph()).x(self).finish()
    }

    /// Hands this tensor to ranks that each compute a part of what follows. A linear layer or a convolution on it splits
    /// its outputs across the ranks, and an attention layer its heads.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Embed, Hidden);
    /// let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Embed.of(64)));
    /// x.replicate().linear("up", Hidden.of(256)).gelu().linear("down", Embed.of(64)).reduction().output();
    /// g.build()?;
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn replicate(self) -> Self {
        Replicate.call(self.graph()).x(self).finish()
    }

    /// Adds up a partial sum, so that every rank has the whole. See [`replicate`](Self::replicate) for an example.
    #[track_caller]
    pub fn reduction(self) -> Self
    where
        E: Float,
    {
        Reduce.call(self.graph()).x(self).finish()
    }
}
