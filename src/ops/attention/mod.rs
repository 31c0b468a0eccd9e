//! Scaled dot-product attention.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "wgpu")]
mod wgpu;

use slotgrad_kernels::attention::{self, Gradients, Inputs, Saved, Strided, StridedTarget};

use super::support::*;
use crate::task::{Mask, Mode, Random};

builtin!(Attention);

/// `dropout(softmax(scale q · kᵀ + bias)) · v` over the keys that a query sees, without ever holding the scores.
///
/// A query that sees no key has zero output and zero gradients. A key, a value or a bias that is hidden from a query
/// has no effect on it, even if it is NaN.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Attention {
    /// Whether query `i` sees only the keys up to `i`.
    pub causal: bool,
    /// What multiplies the scores. The default is `1 / sqrt(depth)`.
    pub scale: Option<f32>,
    /// In training, the chance that a probability is dropped.
    pub dropout: f32,
}

#[operator(Attention, name = "attention", kernel = AttentionKernel, rules, defined)]
pub struct AttentionCall<B: Axis, H: Axis, G: Axis, Q: Axis, K: Axis, D: Axis, V: Axis, E: Float> {
    #[input(saved)]
    q: Tensor<(B, H, Q, D), E>,
    /// Each of its heads serves a group of neighbouring query heads.
    #[input(saved)]
    k: Tensor<(B, G, K, D), E>,
    #[input(saved)]
    v: Tensor<(B, G, K, V), E>,
    /// True where a query sees a key.
    #[input(saved)]
    mask: Option<Tensor<(B, H, Q, K), bool>>,
    #[input(saved)]
    bias: Option<Tensor<(B, H, Q, K), E>>,
    #[output(saved)]
    y: Tensor<(B, H, Q, V), E>,
    #[stash]
    log_sums: [f32],
    #[scratch]
    scratch: [f32],
    #[argument]
    mode: Mode,
    #[argument]
    random: Random,
}

impl Rules for Attention {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        self.check(s.q, s.k)
    }

    fn is_total(&self) -> bool {
        true
    }

    fn need(&self, slot: &str) -> Need {
        let by_keys = Mask { slot: "mask", unless: 0, axes: Some(&[Some(0), None, Some(3), None]) };
        Need { apart: (slot == "q").then_some(2), mask: matches!(slot, "k" | "v").then_some(by_keys) }
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        // Keys and values go with the queries of their group of heads.
        if axis.position() < 2 { Mixing::ApartAt(axis.position()) } else { Mixing::Mixed }
    }
}

crate::axes!(Member);

impl Define for Attention {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (g, pairs) = (t.q.graph(), (t.q.dim(Self::B), t.q.dim(Self::H), t.q.dim(Self::Q), t.k.dim(Self::K)));
        // Each head of the keys and the values is repeated for the members of its group.
        let members = Member.of(t.q.size(Self::H) / t.k.size(Self::G).max(1));
        let k =
            t.k.broadcast((pairs.0, t.k.dim(Self::G), members, pairs.3, t.k.dim(Self::D)))
                .flatten((Self::G, Member), Self::H);
        let v =
            t.v.broadcast((pairs.0, t.v.dim(Self::G), members, pairs.3, t.v.dim(Self::V)))
                .flatten((Self::G, Member), Self::H);

        // A probability of 0 would not hide a NaN from a product. So each NaN moves to the scores, where the mask can hide it.
        let ((q, of_q), (k, of_k), (v, of_v)) = (apart(t.q), apart(k), apart(v));
        let faults = of_q.sum(Self::D).broadcast(pairs) + (of_k.sum(Self::D) + of_v.sum(Self::V)).broadcast(pairs);

        let products = q.matmul(k.permute((Self::B, Self::H, Self::D, Self::K)));
        let mut scores = products * self.scale_at(q.size(Self::D)) + faults;
        scores = t.bias.map_or(scores, |bias| scores + bias);
        scores = t.mask.map_or(scores, |mask| mask.select(scores, f32::NEG_INFINITY));
        if self.causal {
            let is_earlier = g.arange(pairs.3).broadcast(pairs).less_or_equal(g.arange(pairs.2).broadcast(pairs));
            scores = is_earlier.select(scores, f32::NEG_INFINITY);
        }

        // The softmax of a query that sees no key would be NaN.
        let is_seen = scores.not_equal(f32::NEG_INFINITY);
        let sees_any = is_seen.to_f32().sum(Self::K).greater(0.0).broadcast(pairs);
        let probabilities = is_seen.select(sees_any.select(scores, 0.0).softmax(Self::K), 0.0);
        probabilities.dropout(self.dropout).matmul(v)
    }
}

/// `x` with 0 wherever it is NaN or infinite, and a tensor that is NaN in those places and 0 elsewhere.
fn apart<S: Shape>(x: Tensor<'_, S>) -> (Tensor<'_, S>, Tensor<'_, S>) {
    (x.is_finite().select(x, 0.0), x.detach() * 0.0)
}

impl Attention {
    pub(super) fn check(&self, q: &TensorType, k: &TensorType) -> Result<()> {
        let (heads, groups) = (q.axis(1)?, k.axis(1)?);
        ensure!(
            heads.size().is_multiple_of(groups.size()),
            Size,
            "the queries' {heads} must be a multiple of the keys' {groups}"
        );
        ensure!(self.scale.is_none_or(f32::is_finite), Setting, "the scale must be finite");
        check_share("dropout", self.dropout)
    }

    /// The kernel, without dropout, for queries and values of these sizes.
    pub(super) fn kernel(&self, q: &[usize], v: &[usize]) -> attention::Attention {
        let ([batch, heads, queries, depth], [_, kv_heads, keys, value_depth]) = (sizes_of(q), sizes_of(v));
        let (scale, causal) = (self.scale_at(depth), self.causal);
        attention::Attention { batch, heads, kv_heads, queries, keys, depth, value_depth, scale, causal, dropout: None }
    }

    pub(crate) fn scale_at(&self, depth: usize) -> f32 {
        self.scale.unwrap_or((depth.max(1) as f32).sqrt().recip())
    }
}

/// Takes a mask or a bias with any strides, and gives those.
pub(super) fn as_it_lies(tensor: &mut SlotSetup) -> [usize; 4] {
    tensor.accept_strides();
    sizes_of(tensor.strides())
}

struct AttentionKernel {
    attention: attention::Attention,
    dropout: f32,
    /// The strides of `q`, `k` and `v`, and those of their gradients.
    inputs: [[usize; 3]; 3],
    gradients: [[usize; 3]; 3],
    /// Those of the mask and the bias.
    scores: [[usize; 4]; 2],
    output: [usize; 3],
    /// Masked scores count too, and those that backward computes again do not.
    flops: Flops,
}

impl AttentionKernel {
    /// Asks for all that each device needs, and gives the stash and the scratch back.
    fn arranged<'a>(op: &Attention, s: Setup<'a, Self>) -> (Self, [&'a mut HiddenSetup; 2]) {
        let attention = op.kernel(s.q.sizes(), s.v.sizes());
        let attention::Attention { batch, heads, queries, keys, depth, value_depth, .. } = attention;
        s.log_sums.resize(attention.stash_len());
        let [q, k] = [s.q.needs_grad(), s.k.needs_grad()];
        let weights = q || k || s.bias.as_ref().is_some_and(|bias| bias.needs_grad());
        let scoring = Flops::of_product(&[batch, heads, queries, keys, depth], [q, k]);
        let mixing = Flops::of_product(&[batch, heads, queries, keys, value_depth], [weights, s.v.needs_grad()]);
        // With the heads inside the positions, merging them afterwards is a view.
        s.y.set_order(&[0, 2, 1, 3]);
        let mut qkv = [s.q, s.k, s.v];
        for tensor in qkv.iter_mut().filter(|tensor| tensor.strides()[3] == 1 && tensor.order()[3] == 3) {
            tensor.set_order(&tensor.order());
            tensor.accept_strides();
        }
        let own = Self {
            attention,
            flops: Flops {
                forward: scoring.forward.saturating_add(mixing.forward),
                backward: scoring.backward.saturating_add(mixing.backward),
            },
            dropout: if s.mode == Mode::Training { op.dropout } else { 0.0 },
            inputs: qkv.each_ref().map(|tensor| sizes_of(&tensor.final_strides())),
            gradients: qkv.each_ref().map(|tensor| sizes_of(&tensor.grad_strides())),
            scores: [s.mask, s.bias].map(|tensor| tensor.map(as_it_lies).unwrap_or_default()),
            output: sizes_of(&s.y.final_strides()),
        };
        (own, [s.log_sums, s.scratch])
    }

    fn with(&self, random: Random) -> attention::Attention {
        let dropout =
            (self.dropout > 0.0).then_some(attention::Dropout { probability: self.dropout, stream: random.stream() });
        attention::Attention { dropout, ..self.attention }
    }

    fn inputs<'a>(&self, qkv: [&'a [f32]; 3], mask: Option<&'a [u8]>, bias: Option<&'a [f32]>) -> Inputs<'a> {
        let [q, k, v] = [0, 1, 2].map(|at| Strided { values: qkv[at], strides: self.inputs[at] });
        let mask = mask.map(|values| Strided { values, strides: self.scores[0] });
        Inputs { q, k, v, mask, bias: bias.map(|values| Strided { values, strides: self.scores[1] }) }
    }
}

impl Kernel for AttentionKernel {
    type Op = Attention;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(op: &Attention, mut s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        // What dropout draws depends on a sample's place in the batch.
        let separable = usize::from(op.dropout == 0.0 || s.mode != Mode::Training);
        let tensors = [&mut s.q, &mut s.k, &mut s.v, &mut s.y].into_iter().chain(&mut s.mask).chain(&mut s.bias);
        tensors.for_each(|own| own.separable = separable);
        let (own, [_, scratch]) = Self::arranged(op, s);
        scratch.resize_each(own.attention.forward_scratch(cpu.engine()), own.attention.backward_scratch(cpu.engine()));
        Ok(own)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let inputs = self.inputs([t.q.read(), t.k.read(), t.v.read()], t.mask.read(), t.bias.read());
        self.with(t.random).forward(
            cpu.engine(),
            inputs,
            t.y.overwrite(),
            self.output,
            t.log_sums.overwrite(),
            t.scratch.overwrite(),
        );
        Ok(())
    }

    fn flops(&self) -> u64 {
        self.flops.forward
    }
}

impl BackwardKernel for AttentionKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let inputs = self.inputs([t.q.read(), t.k.read(), t.v.read()], t.mask.read(), t.bias.read());
        let [output, doutput] = [t.y.read(), t.y.grad()].map(|values| Strided { values, strides: self.output });
        let [dq, dk, dv] = [(0, t.q.grad_target()), (1, t.k.grad_target()), (2, t.v.grad_target())]
            .map(|(at, target)| target.map(|target| StridedTarget { target, strides: self.gradients[at] }));
        let (saved, gradients) = (
            Saved { output, doutput, stash: t.log_sums.read() },
            Gradients { dq, dk, dv, dbias: t.bias.grad_target() },
        );
        self.with(t.random).backward(cpu.engine(), inputs, saved, gradients, t.scratch.overwrite());
        Ok(())
    }

    fn backward_flops(&self) -> u64 {
        self.flops.backward
    }
}
