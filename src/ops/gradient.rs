//! Derivatives inside a model, which are tensors like any other, and a gradient of one's own for a sub-function.

use super::support::*;
use crate::builder::bounds::{HasGradient, OneNumber};
use crate::error::{Origin, bail};
use crate::graph::GraphData;
use crate::graph::construct::Construct;
use crate::task::erased::AnyOperator;

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The gradient of this scalar with respect to `x`, which is an input, a weight or any value that it depends on.
    ///
    /// The result can be used like any tensor: in a loss, or in another `gradient`, to any order. Call `detach()` on it
    /// where it is meant as data. It is an error if no gradient flows from this tensor to `x`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let x = g.constant((), &[2.0]);
    /// let slope = (x * x * x).gradient(x)?;
    /// let curvature = slope.gradient(x)?.output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), curvature)?, [12.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn gradient<T: Shape, F: HasGradient + Element>(self, x: Tensor<'g, T, F>) -> Result<Tensor<'g, T>>
    where
        S: OneNumber,
        E: HasGradient,
    {
        pull_back(self.erase(), None, x.erase()).map(Tensor::assume)
    }

    /// The vector-Jacobian product: the [`gradient`](Self::gradient) of the sum of this tensor times `seed`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let x = g.constant([2], &[1.0, 2.0]);
    /// let weighted = (x * x).gradient_from(g.constant([2], &[10.0, 100.0]), x)?.output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), weighted)?, [20.0, 400.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[doc(alias = "vjp")]
    #[track_caller]
    pub fn gradient_from<T: Shape, F: HasGradient + Element>(
        self,
        seed: Tensor<'g, S>,
        x: Tensor<'g, T, F>,
    ) -> Result<Tensor<'g, T>>
    where
        E: HasGradient,
    {
        pull_back(self.erase(), Some(seed.erase()), x.erase()).map(Tensor::assume)
    }

    /// The Jacobian-vector product: how fast this tensor changes while `x` moves along `direction`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let x = g.constant([2], &[1.0, 2.0]);
    /// let change = (x * x).sum_all().jacobian_product(x, g.constant([2], &[0.0, 1.0]))?.output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), change)?, [4.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[doc(alias = "jvp")]
    #[track_caller]
    pub fn jacobian_product<T: Shape, F: HasGradient + Element>(
        self,
        x: Tensor<'g, T, F>,
        direction: Tensor<'g, T>,
    ) -> Result<Tensor<'g, S>>
    where
        E: HasGradient,
    {
        // `Jᵀ seed` is linear in the seed, so its gradient by the seed is `J direction`, whatever the seed is.
        let seed = self.filled(0f32).erase();
        pull_back(pull_back(self.erase(), Some(seed), x.erase())?, Some(direction.erase()), seed).map(Tensor::assume)
    }

    /// The Hessian-vector product: how fast the [`gradient`](Self::gradient) of this scalar changes while `x` moves along
    /// `direction`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let x = g.constant([2], &[1.0, 2.0]);
    /// let change = (x * x * x).sum_all().hessian_product(x, g.constant([2], &[1.0, 10.0]))?.output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), change)?, [6.0, 120.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[doc(alias = "hvp")]
    #[track_caller]
    pub fn hessian_product<T: Shape, F: HasGradient + Element>(
        self,
        x: Tensor<'g, T, F>,
        direction: Tensor<'g, T>,
    ) -> Result<Tensor<'g, T>>
    where
        S: OneNumber,
        E: HasGradient,
    {
        self.gradient(x)?.gradient_from(direction, x)
    }
}

#[track_caller]
fn pull_back<'g>(y: AnyTensor<'g>, seed: Option<AnyTensor<'g>>, x: AnyTensor<'g>) -> Result<AnyTensor<'g>> {
    let origin = Origin::caller();
    let check = |graph: &GraphData| {
        let own = |tensor: AnyTensor<'g>| tensor.value_id().filter(|_| std::ptr::eq(tensor.graph(), y.graph()));
        let (Some(to), Some(from), Some(seed)) = (own(x), own(y), seed.map_or(Some(None), |seed| own(seed).map(Some)))
        else {
            bail!(Graph, "a gradient's tensors must all be of one trace or graph")
        };
        let [y, seed, x] =
            [Some(from), seed, Some(to)].map(|value| Vec::from_iter(value.map(|value| &graph.values[value].largest)));
        Construct::Gradient.infer(&[&y, &seed, &x, &[]])?;
        let cause = "it does not depend on it, or only through `detach`, `without_gradient` or integers";
        ensure!(!graph.between(&[to], &[from]).is_empty(), Graph, "no gradient flows from this tensor to `x`: {cause}");
        Ok(())
    };
    // A mistake is returned and not recorded, so a trace can go on after it.
    y.graph().recorded(|graph| check(graph).map_err(|error| error.at(&origin)))?;
    Ok(y.apply(Construct::Gradient).bind_all("seed", seed).bind("x", x).first())
}

impl<'g, S: Shape> Tensor<'g, S> {
    /// These values, with a gradient of your own: `backward` gets the gradient of the result, and returns that of `inputs`,
    /// which is one tensor or a tuple. Nothing flows back through the operators that computed this tensor.
    ///
    /// `backward` is called once, now, and may use any tensor. What it computes from its argument runs in backward,
    /// and is what a second derivative differentiates.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let x = g.weight("x", (), Init::constant(100.0));
    /// // The derivative of log(1 + exp(x)), in a form that does not overflow.
    /// let y = (x.exp() + 1.0).log().with_gradient(x, |dy| dy * x.sigmoid()).output();
    /// # let mut session = Session::gradient(g.build()?).build()?;
    /// let step = session.forward(&Feed::new())?.backward_from(&Seeds::new().with(y, &[2.0]))?;
    /// assert_eq!(step.gradient("x")?, [2.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn with_gradient<X: Inputs<'g>>(self, inputs: X, backward: impl FnOnce(Self) -> X) -> Self {
        let mut value = self.detach();
        let incoming: Self = value.apply(Construct::Incoming).typed();
        let gradients = backward(incoming);
        // Each graft passes the gradient on to the one inside it.
        for (x, gradient) in inputs.list().into_iter().zip(gradients.list()) {
            value = value
                .apply(Construct::Graft)
                .bind("x", x)
                .bind("incoming", incoming)
                .bind("gradient", gradient)
                .typed();
        }
        value
    }
}

#[diagnostic::on_unimplemented(
    message = "`with_gradient` takes a tensor of `f32` or a tuple of up to four, but this is a `{Self}`",
    note = "its closure returns the gradients in the same form"
)]
pub trait Inputs<'g> {
    fn list(self) -> Vec<AnyTensor<'g>>;
}

impl<'g, S: Shape> Inputs<'g> for Tensor<'g, S> {
    fn list(self) -> Vec<AnyTensor<'g>> {
        vec![self.erase()]
    }
}

macro_rules! tuples {
    ($([$($part:ident $index:tt)+])*) => {$(
        impl<'g, $($part: Inputs<'g>),+> Inputs<'g> for ($($part,)+) {
            fn list(self) -> Vec<AnyTensor<'g>> {
                [$(self.$index.list()),+].concat()
            }
        }
    )*};
}

tuples!([A 0 B 1] [A 0 B 1 C 2] [A 0 B 1 C 2 D 3]);
