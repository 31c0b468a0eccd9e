//! The linear layer.

use super::product::{Product, product_backward, product_forward};
use super::support::*;
use crate::axis::{HasLast, Leading, WithLast};

builtin!(Linear);

/// `y = x · weightᵀ + bias`, over the last axis.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Linear;

#[operator(Linear, name = "linear", kernel = LinearKernel, rules, defined, derived)]
pub struct LinearCall<L: Shape, In: Axis, Out: Axis, E: Float> {
    #[input(saved(for = weight))]
    x: Tensor<(L, In), E>,
    #[weight(saved(for = x))]
    weight: Tensor<(Out, In), E>,
    #[weight]
    bias: Option<Tensor<(Out,), E>>,
    #[output]
    y: Tensor<(L, Out), E>,
}

impl Rules for Linear {
    fn shared_out(&self) -> Option<&'static str> {
        Some("weight")
    }

    fn linearity(&self) -> Linearity {
        Linearity::Affine
    }

    fn skips_rows(&self) -> bool {
        true
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        if axis.is_last() && axis.slot() != "bias" { Mixing::Summed } else { Mixing::Apart }
    }
}

impl Define for Linear {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let y = t.x.matmul(t.weight.permute((Self::In, Self::Out)));
        t.bias.map_or(y, |bias| y + bias.broadcast_like(y))
    }
}

/// The definition would do. With this, a second derivative need not compute the product again.
impl Derive for Linear {
    fn derive<'g>(&self, Change { slot, dt, y, .. }: Change<'g, Self>) -> Results<'g, Self> {
        match (slot, dt.bias) {
            ("bias", Some(change)) => change.broadcast_like(y),
            _ => dt.x.linear_with(dt.weight),
        }
    }
}

struct LinearKernel(Product, Flops);

impl Kernel for LinearKernel {
    type Op = Linear;
    type Device = Cpu;

    fn init(_: &Linear, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let product = Product::new(None, s.x.sizes(), s.weight.sizes());
        product.accept_forms(cpu.engine(), [s.x, s.weight, s.y]);
        product.accept_narrow_result(s.y, None);
        Ok(Self(product, product.flops(s.x, s.weight)))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        product_forward!(self.0, t, cpu, None, &mut [])
    }

    fn flops(&self) -> u64 {
        self.1.forward
    }
}

impl BackwardKernel for LinearKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        product_backward!(self.0, t, cpu, &mut [])
    }

    fn backward_flops(&self) -> u64 {
        self.1.backward
    }
}

cuda_kernel!([Linear] {
    init(_, s, cuda) -> Layer { Layer::new(cuda, None, None, operands!(init s, None, None)) }
    forward(this, t, cuda) { this.forward(cuda, operands!(t, Elements::default()), t.y.out(), 0) }
    backward(this, t, cuda) { backward!(this, t, cuda, t.y.grad_floats(), 0) }
    flops(this) { this.flops }
});

wgpu_kernel!([Linear] {
    init(_, s, wgpu) -> Layer { Layer::new(wgpu, None, None, [s.x, s.weight], [s.y])? }
    forward(this, t, wgpu) { this.forward(wgpu, [t.x.values(), t.weight.values(), t.bias.values(), Bound::NONE], t.y.out()) }
    backward(this, t, wgpu) { layer_backward!(this, t, wgpu, t.y.seeds()) }
    flops(this) { this.flops }
});

/// The options of a [`linear`](Tensor::linear) layer whose outputs lie along `A`. A [`Dim`] gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dense<A: Axis> {
    outputs: Dim<A>,
    bias: bool,
    init: Option<Init>,
    activation: Option<Activation>,
    l1: f32,
    l2: f32,
}

/// A function that a [`Dense`] layer can end with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::relu`]
    Relu,
    /// [`Tensor::sigmoid`]
    Sigmoid,
    /// [`Tensor::tanh`]
    Tanh,
    /// [`Tensor::gelu`]
    Gelu,
    /// [`Tensor::silu`]
    Silu,
}

impl<A: Axis> Dense<A> {
    /// A layer with a bias. As in PyTorch, both it and the weight start uniform within `1 / sqrt(inputs)`.
    pub fn new(outputs: Dim<A>) -> Self {
        Self { outputs, bias: true, init: None, activation: None, l1: 0.0, l2: 0.0 }
    }

    /// Whether the layer has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// How the weight starts. The bias then starts at zero.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }

    /// Applies a function to the outputs.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Adds `factor Σ |weight|` to the graph's [penalty](crate::GraphBuilder::penalty).
    pub fn l1_penalty(self, factor: f32) -> Self {
        Self { l1: factor, ..self }
    }

    /// Adds `factor Σ weight²` to the graph's [penalty](crate::GraphBuilder::penalty).
    pub fn l2_penalty(self, factor: f32) -> Self {
        Self { l2: factor, ..self }
    }
}

impl<A: Axis> From<Dim<A>> for Dense<A> {
    fn from(outputs: Dim<A>) -> Self {
        Self::new(outputs)
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// A linear layer over the last axis, with the weights `name.weight` and `name.bias`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Pixel, Hidden, Class);
    /// let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(32), Pixel.of(784)));
    /// let hidden = x.linear("fc1", Hidden.of(64)).relu();
    /// hidden.linear("fc2", Dense::new(Class.of(10)).bias(false)).output();
    /// assert_eq!(g.build()?.parameter_count(), 784 * 64 + 64 + 64 * 10);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn linear<A: Axis, L: Leading>(
        self,
        name: impl AsRef<str>,
        options: impl LayerOutputs<Dense<A>>,
    ) -> Tensor<'g, L::Then<A>, E>
    where
        S: HasLast<Leading = L>,
        E: Float,
    {
        let Dense { outputs, bias, init, activation, l1, l2 } = options.into();
        let _scope = self.graph().enter(name.as_ref());
        let inputs = self.erase().dim_at(crate::axis::rank::<S>() - 1);
        let (weight, bias) =
            self.parameters::<(A, S::Last), _>(vec![outputs.erase(), inputs], bias.then_some(outputs), init);
        if l1 != 0.0 || l2 != 0.0 {
            penalise(weight.to_f32().seen_as(), l1, l2);
        }
        let y = Linear.call(self.graph()).x(self).weight(weight).maybe_bias(bias).finish();
        match activation {
            None => y,
            Some(Activation::Relu) => y.relu(),
            Some(Activation::Sigmoid) => y.sigmoid(),
            Some(Activation::Tanh) => y.tanh(),
            Some(Activation::Gelu) => y.gelu(),
            Some(Activation::Silu) => y.silu(),
        }
    }

    /// `x · weightᵀ` over the last axis, with a weight that exists already, as a tied embedding table does.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Seq, Vocab, Embed);
    /// # let g = GraphBuilder::new();
    /// let table = g.weight("tokens", (Vocab.of(50), Embed.of(8)), Init::normal(0.0, 0.02));
    /// let logits = g.index_input("ids", (Seq.of(5),)).1.embedding_with(table).linear_with(table);
    /// assert_eq!(logits.size(Vocab), 50);
    /// ```
    #[track_caller]
    pub fn linear_with<A: Axis, B: Axis, F: SameElement<E>>(
        self,
        weight: Tensor<'g, (A, B), F>,
    ) -> Tensor<'g, WithLast<S, A>, E>
    where
        S: HasLast,
        (A, B): SameAxes<(A, S::Last)>,
        E: Float,
    {
        Linear.call(self.graph()).x(self).weight(weight.same::<(A, S::Last), E>()).finish()
    }
}

#[track_caller]
fn penalise(weight: Tensor<'_, AnyShape>, l1: f32, l2: f32) {
    if ![l1, l2].iter().all(|factor| (0.0..f32::INFINITY).contains(factor)) {
        _ = weight
            .erase()
            .fail(ErrorKind::Setting, format!("the penalties are {l1} and {l2}, but must be finite and at least 0"));
    }
    if l1 > 0.0 {
        weight.graph().add_penalty(weight.abs().sum_all() * l1);
    }
    if l2 > 0.0 {
        weight.graph().add_penalty((weight * weight).sum_all() * l2);
    }
}
