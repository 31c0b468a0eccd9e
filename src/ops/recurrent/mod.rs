//! LSTM and GRU layers, each a linear layer over all steps followed by one operator that runs through them.

#[cfg(feature = "cuda")]
mod cuda;

use slotgrad_kernels::recurrent::{Cell, Gradients, Inputs, Outputs, Recurrent, Saved};

use super::support::*;
use super::{Cast, Linear};
use crate::axis::{NoAxis, Undecided};

builtin!(Lstm, Gru);

macro_rules! recurrences {
    ($($(#[$documentation:meta])* $operator:ident $name:literal $call:ident $kernel:ident $(, $initial:ident $last:ident)?;)*) => {$(
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $operator {
            /// Whether to run from each sequence's last step to its first.
            pub reverse: bool,
        }

        #[operator($operator, name = $name, kernel = $kernel, rules, defined)]
        pub struct $call<B: Axis, T: Axis, G: Axis, H: Axis, E: Float, I: Integer> {
            /// The inputs' share of each gate.
            #[input]
            gates: Tensor<(B, T, G), E>,
            #[weight(saved)]
            weight: Tensor<(G, H), E>,
            #[weight]
            bias: Option<Tensor<(G,), E>>,
            #[input]
            initial_hidden: Option<Tensor<(B, H), E>>,
            $(#[input] $initial: Option<Tensor<(B, H), E>>,)?
            /// From its length on, a sequence's output is zero and its state is kept.
            #[input(saved)]
            lengths: Option<Tensor<(B,), I>>,
            #[output]
            y: Tensor<(B, T, H), E>,
            #[output]
            hidden: Tensor<(B, H), E>,
            $(#[output] $last: Tensor<(B, H), E>,)?
            #[stash]
            steps: [f32],
            #[scratch]
            scratch: [f32],
        }

        impl Rules for $operator {
            fn sizes(&self, s: Sizes<Self>) -> Result<()> {
                let (all, hidden, gates) = (s.weight.axis(0)?, s.weight.axis(1)?, Cell::$operator.gates());
                ensure!(all.size() == gates * hidden.size(), Size, "{hidden} units have {gates} gates each, not {all} in all");
                Ok(())
            }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                Mixing::apart_if(axis.position() == 0 && !matches!(axis.slot(), "weight" | "bias"))
            }
        }

        struct $kernel(Recurrent, Flops);

        impl Kernel for $kernel {
            type Op = $operator;
            type Device = Cpu;

            fn runs_on(cpu: &Cpu) -> bool {
                !cpu.is_interpreter()
            }

            fn init(op: &$operator, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
                let [batch, steps, hidden] = sizes_of(s.y.sizes());
                let layer = Recurrent { cell: Cell::$operator, batch, steps, hidden, reverse: op.reverse };
                s.steps.resize(layer.stash_len());
                s.scratch.resize_each(layer.forward_scratch(cpu.engine()), layer.backward_scratch(cpu.engine()));
                // The gradient always flows through the states.
                Ok(Self(layer, Flops::of_product(&[batch, steps, s.weight.count()], [true, s.weight.needs_grad()])))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                let inputs = Inputs {
                    gates: t.gates.read(),
                    weight: t.weight.read(),
                    bias: t.bias.read(),
                    initial_hidden: t.initial_hidden.read(),
                    initial_cell: None$(.or(t.$initial.read()))?,
                    lengths: t.lengths.read(),
                };
                let final_cell = None$(.or(Some(t.$last.overwrite())))?.unwrap_or_default();
                let outputs = Outputs { y: t.y.overwrite(), final_hidden: t.hidden.overwrite(), final_cell, stash: t.steps.overwrite() };
                self.0.forward(cpu.engine(), inputs, outputs, t.scratch.overwrite()).map_err(|error| Index::Length.error(error))
            }

            fn flops(&self) -> u64 {
                self.1.forward
            }
        }

        impl BackwardKernel for $kernel {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                let saved = Saved {
                    weight: t.weight.read(),
                    lengths: t.lengths.read(),
                    stash: t.steps.read(),
                    dy: Some(t.y.grad()),
                    dfinal_hidden: Some(t.hidden.grad()),
                    dfinal_cell: None$(.or(Some(t.$last.grad())))?,
                };
                let gradients = Gradients {
                    dgates: t.gates.grad_target(),
                    dweight: t.weight.grad_target(),
                    dbias: t.bias.grad_target(),
                    dinitial_hidden: t.initial_hidden.grad_target(),
                    dinitial_cell: None$(.or(t.$initial.grad_target()))?,
                };
                self.0.backward(cpu.engine(), saved, gradients, t.scratch.overwrite()).map_err(|error| Index::Length.error(error))
            }

            fn backward_flops(&self) -> u64 {
                self.1.backward
            }
        }
    )*};
}

recurrences! {
    /// The recurrence of an LSTM over a batch of sequences. As in PyTorch, the gates are input, forget, cell, output.
    Lstm "lstm" LstmCall LstmKernel, initial_cell cell;
    /// The recurrence of a GRU over a batch of sequences. As in PyTorch, the gates are reset, update, new.
    Gru "gru" GruCall GruKernel;
}

impl Define for Lstm {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (g, (batch, step, gate, unit)) = (t.gates.graph(), (Self::B, Self::T, Self::G, Self::H));
        let (units, zeros) =
            (t.weight.size(unit), g.constant((), &[0.0]).broadcast((t.gates.dim(batch), t.weight.dim(unit))));
        let first = (t.initial_hidden.unwrap_or(zeros), t.initial_cell.unwrap_or(zeros));
        let steps = steps(t.gates, t.lengths, (batch, step), self.reverse);
        let ((hidden, cell), y) = g.scan(step, steps, first, |(hidden, cell), (gates, is_step)| {
            let gates = gates + Linear.call(g).x(hidden).weight(t.weight).maybe_bias(t.bias).finish();
            let [input, forget, candidate, output] = gates.split(gate, [units; 4]).map(|own| own.rename(gate, unit));
            let new_cell = forget.sigmoid() * cell + input.sigmoid() * candidate.tanh();
            let new_hidden = output.sigmoid() * new_cell.tanh();
            let is_step = is_step.broadcast_like(hidden);
            ((is_step.select(new_hidden, hidden), is_step.select(new_cell, cell)), is_step.select(new_hidden, 0.0))
        });
        (if self.reverse { y.reverse(step) } else { y }.permute((batch, step, unit)), hidden, cell)
    }
}

impl Define for Gru {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (g, (batch, step, gate, unit)) = (t.gates.graph(), (Self::B, Self::T, Self::G, Self::H));
        let (units, zeros) =
            (t.weight.size(unit), g.constant((), &[0.0]).broadcast((t.gates.dim(batch), t.weight.dim(unit))));
        let steps = steps(t.gates, t.lengths, (batch, step), self.reverse);
        let (hidden, y) = g.scan(step, steps, t.initial_hidden.unwrap_or(zeros), |hidden, (gates, is_step)| {
            let recurrent = Linear.call(g).x(hidden).weight(t.weight).maybe_bias(t.bias).finish();
            let [of_input, of_state] =
                [gates, recurrent].map(|all| all.split(gate, [units; 3]).map(|own| own.rename(gate, unit)));
            let [reset, update] = [0, 1].map(|which| (of_input[which] + of_state[which]).sigmoid());
            let candidate = (of_input[2] + reset * of_state[2]).tanh();
            let new_hidden = candidate + update * (hidden - candidate);
            let is_step = is_step.broadcast_like(hidden);
            (is_step.select(new_hidden, hidden), is_step.select(new_hidden, 0.0))
        });
        (if self.reverse { y.reverse(step) } else { y }.permute((batch, step, unit)), hidden)
    }
}

type Steps<'g, B, T, G> = (Tensor<'g, (B, T, G)>, Tensor<'g, (B, T), bool>);

/// The gates with zeros past each sequence's length, and where each sequence has a step, in the order of the turns.
fn steps<'g, B: Axis, T: Axis, G: Axis>(
    gates: Tensor<'g, (B, T, G)>,
    lengths: Option<Tensor<'g, (B,), i64>>,
    (batch, step): (B, T),
    reverse: bool,
) -> Steps<'g, B, T, G> {
    let (g, dims) = (gates.graph(), (gates.dim(batch), gates.dim(step)));
    let is_step = match lengths.map(|own| own.below(gates.size(step) + 1, Index::Length)) {
        Some(lengths) => g.arange(dims.1).broadcast(dims).less(lengths.broadcast(dims)),
        None => g.constant((), &[true]).broadcast(dims),
    };
    let gates = is_step.broadcast_like(gates).select(gates, 0.0);
    if reverse { (gates.reverse(step), is_step.reverse(step)) } else { (gates, is_step) }
}

/// The options of a recurrent layer with the units `H`, for a batch along `B`. A [`Dim`] gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Recurrence<'g, B: Axis, H: Axis, E = f32> {
    units: Dim<H>,
    bias: bool,
    reverse: bool,
    /// They hold integers of any type.
    lengths: Option<Tensor<'g, (B,), i64>>,
    initial_hidden: Option<Tensor<'g, (B, H), E>>,
    initial_cell: Option<Tensor<'g, (B, H), E>>,
}

impl<'g, B: Axis, H: Axis, E: Element> Recurrence<'g, B, H, E> {
    /// A layer with biases, whose state starts at zero. Its weights start uniform within `1 / sqrt(units)`.
    pub fn new(units: Dim<H>) -> Self {
        Self { units, bias: true, reverse: false, lengths: None, initial_hidden: None, initial_cell: None }
    }

    /// Whether the layer has biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Whether to run from each sequence's last step to its first, as half of a bidirectional layer does. Its
    /// weights' names then end in `_reverse`, so the two halves can have one name.
    pub fn reverse(self, reverse: bool) -> Self {
        Self { reverse, ..self }
    }

    /// The number of steps of each sequence. From there on its output is zero, and its state is kept. What the input
    /// holds there has no effect, even if it is NaN.
    pub fn lengths<I: Integer>(self, lengths: Tensor<'g, (B,), I>) -> Self {
        Self { lengths: Some(Tensor::assume(lengths.erase())), ..self }
    }

    /// The hidden state before the first step.
    pub fn initial_hidden(self, hidden: Tensor<'g, (B, H), E>) -> Self {
        Self { initial_hidden: Some(hidden), ..self }
    }

    /// An LSTM's cell state before the first step.
    pub fn initial_cell(self, cell: Tensor<'g, (B, H), E>) -> Self {
        Self { initial_cell: Some(cell), ..self }
    }

    /// Declares the weights, and gives the inputs' share of each gate, the weight of the state and its bias.
    fn project<T: Axis, F: Axis>(self, cell: Cell, x: Tensor<'g, (B, T, F), E>) -> Projected<'g, B, T, H, E>
    where
        E: Float,
    {
        let (g, units) = (x.graph(), self.units.erase().fixed().unwrap_or(0));
        let (init, gates) = (Init::layer_default(units), AnyDim::from(units.saturating_mul(cell.gates())));
        let name = |stem| format!("{stem}_l0{}", if self.reverse { "_reverse" } else { "" });
        let of_input = DimsOf::<(Gate, F)>::new(vec![gates.clone(), x.erase().dim_at(2)]);
        let weight_ih = g.weight(name("weight_ih"), of_input, init).cast();
        let weight_hh = g.weight(name("weight_hh"), DimsOf::new(vec![gates.clone(), self.units.erase()]), init).cast();
        let x = self.without_padding(x);
        let bias = |stem| {
            self.bias.then(|| g.weight(name(stem), DimsOf::<(Gate,)>::new(vec![gates.clone()]), init).cast::<E>())
        };
        let (bias_ih, bias_hh) = (bias("bias_ih"), bias("bias_hh"));
        (Linear.call(g).x(x).weight::<_, E>(weight_ih).maybe_bias(bias_ih).finish(), weight_hh, bias_hh)
    }

    /// `x` with zeros past each sequence's length.
    fn without_padding<T: Axis, F: Axis>(&self, x: Tensor<'g, (B, T, F), E>) -> Tensor<'g, (B, T, F), E> {
        // The recurrence itself has the better message for lengths of another batch.
        let batch = |tensor: AnyTensor<'_>| tensor.sizes().first().copied();
        let Some(lengths) = self.lengths.filter(|&lengths| batch(lengths.erase()) == batch(x.erase())) else {
            return x;
        };
        let dims = || DimsOf::<(B, T)>::new(vec![x.erase().dim_at(0), x.erase().dim_at(1)]);
        let steps = x.graph().arange(Dim::<T>::new(x.erase().dim_at(1).size));
        let lengths: Tensor<_, i64> = Cast::new(ElementType::I64).call(x.graph()).x(lengths).finish();
        x.zeroed_outside(steps.spread(vec![1], dims()).less(lengths.spread(vec![0], dims())), vec![0, 1])
    }
}

/// The axis of all gates together has no name.
type Gate = NoAxis;

type Projected<'g, B, T, H, E> =
    (Tensor<'g, (B, T, Gate), E>, Tensor<'g, (Gate, H), E>, Option<Tensor<'g, (Gate,), E>>);

impl<B: Axis, H: Axis, E: Element> From<Dim<H>> for Recurrence<'_, B, H, E> {
    fn from(units: Dim<H>) -> Self {
        Self::new(units)
    }
}

/// The shape of a batch of sequences whose steps lie along `T`.
#[diagnostic::on_unimplemented(
    message = "this layer needs a tensor with the three axes (batch, {T}, features)",
    label = "its axes are `{Self}`",
    note = "put the axes in that order with `permute`"
)]
pub trait Sequences<T>: Shape {
    /// The first axis.
    type Batch: Axis;
    /// The last axis.
    type Feature: Axis;
}

#[diagnostic::do_not_recommend]
impl<B: Axis, T: Axis, F: Axis> Sequences<T> for (B, T, F) {
    type Batch = B;
    type Feature = F;
}

macro_rules! undecided {
    ($($axis:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<S: Shape> Sequences<$axis> for S {
            type Batch = NoAxis;
            type Feature = NoAxis;
        }
    )*};
}

undecided!(Undecided<0>, Undecided<1>);

/// The hidden state after each step, the last hidden state, and the last cell state.
type LstmResults<'g, B, T, H, E> = (Tensor<'g, (B, T, H), E>, Tensor<'g, (B, H), E>, Tensor<'g, (B, H), E>);

/// The hidden state after each step, and the last one.
type GruResults<'g, B, T, H, E> = (Tensor<'g, (B, T, H), E>, Tensor<'g, (B, H), E>);

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// An LSTM layer along `steps`, with the weights of a one-layer `nn.LSTM`, from `name.weight_ih_l0` on. It gives
    /// the hidden state after each step, the last hidden state, and the last cell state.
    ///
    /// ```
    /// # use slotgrad::{prelude::*, ops::Recurrence};
    /// axes!(Batch, Seq, Embed, Hidden);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Seq.up_to(20), Embed.of(4)));
    /// let (_, lengths) = g.index_input("lengths", (Batch.up_to(8),));
    /// let (_, hidden, _) = x.lstm("lstm", Seq, Recurrence::new(Hidden.of(6)).lengths(lengths));
    /// hidden.output();
    /// assert_eq!(g.build()?.parameter_count(), 4 * 6 * (4 + 6 + 2));
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn lstm<T: Axis, H: Axis>(
        self,
        name: impl AsRef<str>,
        _steps: T,
        units: impl Into<Recurrence<'g, S::Batch, H, E>>,
    ) -> LstmResults<'g, S::Batch, T, H, E>
    where
        S: Sequences<T>,
        E: Float,
    {
        let (options, _scope) = (units.into(), self.graph().enter(name.as_ref()));
        let (gates, weight, bias) = options.project(Cell::Lstm, self.seen_as::<(S::Batch, T, S::Feature)>());
        let call = Lstm { reverse: options.reverse }.call(self.graph()).gates(gates).weight(weight).maybe_bias(bias);
        let call = call.maybe_initial_hidden(options.initial_hidden).maybe_initial_cell(options.initial_cell);
        call.maybe_lengths(options.lengths).finish()
    }

    /// A GRU layer along `steps`, with the weights of a one-layer `nn.GRU`, from `name.weight_ih_l0` on. It gives the
    /// hidden state after each step, and the last one.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Seq, Embed, Hidden);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Seq.up_to(20), Embed.of(4)));
    /// x.gru("gru", Seq, Hidden.of(6)).0.output();
    /// assert_eq!(g.build()?.parameter_count(), 3 * 6 * (4 + 6 + 2));
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn gru<T: Axis, H: Axis>(
        self,
        name: impl AsRef<str>,
        _steps: T,
        units: impl Into<Recurrence<'g, S::Batch, H, E>>,
    ) -> GruResults<'g, S::Batch, T, H, E>
    where
        S: Sequences<T>,
        E: Float,
    {
        let (options, _scope) = (units.into(), self.graph().enter(name.as_ref()));
        let mut x = self.seen_as::<(S::Batch, T, S::Feature)>();
        if options.initial_cell.is_some() {
            x = x
                .fail(ErrorKind::Binding, "gru: there is no slot `initial_cell`, since a GRU has no cell state".into());
        }
        let (gates, weight, bias) = options.project(Cell::Gru, x);
        let call = Gru { reverse: options.reverse }.call(self.graph()).gates(gates).weight(weight).maybe_bias(bias);
        call.maybe_initial_hidden(options.initial_hidden).maybe_lengths(options.lengths).finish()
    }
}
