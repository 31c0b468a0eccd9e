//! Attention on a GPU: by cuDNN's fused kernels where activations are `bf16`, and else by the library's own.
//!
//! cuDNN does not promise what this operator does of hidden NaNs and of queries that see no key. So a kernel looks for numbers
//! that are not finite after it, and only if there are any do the library's kernels compute the results again.

use std::sync::Arc;

use slotgrad_kernels::copy::Element as Stored;
use slotgrad_kernels::cuda::dnn::{self, Operand, Plan};

use super::*;
use crate::ops::gpu::cuda::*;
use crate::plan::Units;

/// The queries, keys and features that a block takes.
const TILE: usize = 64;

struct OnGpu {
    host: AttentionKernel,
    fused: Option<ByCudnn>,
}

/// cuDNN's plans, and where what they need lies.
struct ByCudnn {
    plans: (Arc<Plan>, Option<Arc<Plan>>),
    /// The type of the mask and the bias as one tensor, and its samples, heads and queries.
    bias: Option<(Stored, [usize; 3])>,
    /// In the stash: cuDNN's sums, the seed of its dropout, and whether its results are doubted.
    stash: [u64; 3],
    /// In the scratch, after that bias: the workspace of forward.
    workspace: u64,
    /// Or backward's: the means, room for each gradient that nobody needs, and the workspace.
    backward: [u64; 5],
}

/// The addresses of the mask, the bias, the stash and the scratch.
type Others = [u64; 4];

/// The kernels' `Heads`.
fn heads(values: Out, strides: [usize; 3]) -> [u64; 5] {
    joined(values.words().into_iter().chain(words(strides)))
}

fn grid(heads: usize, positions: usize, features: usize) -> Grid {
    Grid::new([heads * positions.div_ceil(TILE), features.div_ceil(TILE).max(1), 1], [16, 16, 1])
}

impl OnGpu {
    fn new(cuda: &Raw, op: &Attention, s: Setup<'_, AttentionKernel>) -> Self {
        let may_fuse = s.y.is_narrow && !s.bias.as_ref().is_some_and(|bias| bias.needs_grad());
        let (tensors, has) = ([&mut *s.q, s.k, s.v], [s.mask.is_some(), s.bias.is_some()]);
        let unwanted = tensors.each_ref().map(|own| if own.needs_grad() { 0 } else { own.count() });
        let learns = tensors.iter().any(|own| own.needs_grad());
        for tensor in tensors {
            if may_fuse {
                tensor.take_as(ElementType::Bf16);
                (tensor.grad_element, tensor.only_overwrites_grad) = (ElementType::Bf16, true);
            } else {
                tensor.take_as_stored();
            }
        }
        s.y.take_as_stored();
        let (host, [log_sums, scratch]) = AttentionKernel::arranged(op, s);
        let rows = host.attention.batch * host.attention.heads * host.attention.queries;
        cuda.reserve(Temporary::Kernel, F32.bytes_of(rows));
        let described = Self::describe(&host, has);
        let plans = may_fuse.then(|| cuda.ask_cudnn("attention", |dnn| dnn.attention(&described, learns))).flatten();
        let fused =
            plans.map(|plans| {
                let [mut stash, mut forward] = [ScratchLayout::default(); 2];
                stash.take(F32.bytes_of(host.attention.stash_len()));
                forward.take(described.bias.map_or(0, |(element, sizes)| {
                    element.bytes_of(sizes.iter().product::<usize>() * host.attention.keys)
                }));
                let (mut backward, [dq, dk, dv]) = (forward, unwanted.map(|count| Stored::Bf16.bytes_of(count)));
                let own = ByCudnn {
                    bias: described.bias,
                    stash: [F32.bytes_of(rows), 4 * size_of::<u64>(), size_of::<i32>()].map(|bytes| stash.take(bytes)),
                    workspace: forward.take(workspace_bytes(&plans.0)),
                    backward: [F32.bytes_of(rows), dq, dk, dv, plans.1.as_deref().map_or(0, workspace_bytes)]
                        .map(|bytes| backward.take(bytes)),
                    plans,
                };
                log_sums.resize(stash.floats());
                scratch.resize_each(forward.floats(), backward.floats());
                own
            });
        Self { host, fused }
    }

    /// The same for cuDNN, given whether there is a mask and a bias.
    fn describe(host: &AttentionKernel, [has_mask, has_bias]: [bool; 2]) -> dnn::Attention {
        let attention::Attention { batch, heads, kv_heads, queries, keys, depth, value_depth, .. } = host.attention;
        // Along an axis of one element the stride is arbitrary, but cuDNN checks it.
        let checked = |strides: [usize; 3], sizes: [usize; 4]| {
            std::array::from_fn(
                |axis| if sizes[axis] == 1 { sizes[axis + 1..].iter().product() } else { strides[axis] },
            )
        };
        let sizes =
            [[batch, heads, queries, depth], [batch, kv_heads, keys, depth], [batch, kv_heads, keys, value_depth]];
        let [inputs, gradients] =
            [host.inputs, host.gradients].map(|all| std::array::from_fn(|at| checked(all[at], sizes[at])));
        let varying =
            std::array::from_fn(
                |axis| if host.scores.iter().any(|strides| strides[axis] > 0) { sizes[0][axis] } else { 1 },
            );
        dnn::Attention {
            sizes: host.attention,
            dropout: host.dropout,
            inputs,
            gradients,
            output: checked(host.output, [batch, heads, queries, value_depth]),
            // A mask is 0 or minus infinity, which `bf16` holds.
            bias: (has_mask || has_bias).then_some((if has_bias { Stored::F32 } else { Stored::Bf16 }, varying)),
        }
    }

    /// The kernels' `Attention`.
    fn packed(&self, qkv: [Elements; 3], [mask, bias, stash, _]: Others, random: crate::cuda::Random) -> [u64; 36] {
        let (
            own,
            attention::Attention { heads: count, kv_heads, queries, keys, depth, value_depth, scale, causal, .. },
        ) = (&self.host, self.host.attention);
        let inputs = (0..3).flat_map(|at| heads(Out::overwrite(qkv[at]), own.inputs[at]));
        let scores = [mask, bias]
            .into_iter()
            .zip(own.scores)
            .flat_map(|(address, strides)| [address].into_iter().chain(words(strides)));
        let is_doubted = self.fused.as_ref().map_or(0, |fused| stash + fused.stash[2]);
        let sizes = words([count, count / kv_heads.max(1), queries, keys, depth, value_depth, causal.into()]);
        joined(
            inputs
                .chain(scores)
                .chain(random.words())
                .chain([is_doubted])
                .chain(sizes)
                .chain([floats(scale, own.dropout)]),
        )
    }

    /// Makes what cuDNN reads beside the heads, and gives the addresses of all that forward takes. Only forward draws the seed.
    fn prepare(
        &self,
        cuda: &Raw,
        fused: &ByCudnn,
        all: [u64; 36],
        tensors: [Elements; 4],
        [.., stash, scratch]: Others,
        is_forward: bool,
    ) -> Result<[u64; Operand::COUNT]> {
        let (seed, (element, [samples, heads, queries])) =
            (stash + fused.stash[1], fused.bias.unwrap_or((Stored::F32, [0; 3])));
        let (count, bias) =
            (samples * heads * queries * self.host.attention.keys, Elements { address: scratch, element });
        let grid = cuda.grid(count.max(is_forward.into()));
        launch!(cuda, ATTENTION.attention_prepare, grid; all, if is_forward { seed } else { 0 }, bias, heads, queries, count)?;
        let ([q, k, v, y], offset) = (tensors.map(|own| own.at()), seed + 2 * size_of::<u64>() as u64);
        Ok(joined([q, k, v, y, stash + fused.stash[0], scratch, seed, offset]))
    }

    /// cuDNN leaves out the tiles that a causal mask hides, and its backward does five products where forward does two.
    fn fused_work(&self, products: u64) -> Started {
        let flops = self.host.flops.forward / 2 * products / if self.host.attention.causal { 2 } else { 1 };
        Started { method: "cuDNN attention", flops, units: Units::Narrow }
    }

    fn forward(
        &self,
        cuda: &Raw,
        [q, k, v]: [Elements; 3],
        others @ [.., stash, scratch]: Others,
        random: crate::cuda::Random,
        y: Out,
    ) -> Result<()> {
        let (all, sizes, output) =
            (self.packed([q, k, v], others, random), self.host.attention, heads(y, self.host.output));
        if let Some(fused) = &self.fused {
            let addresses = self.prepare(cuda, fused, all, [q, k, v, y.values], others, true)?;
            cuda.run_cudnn(self.fused_work(2), &fused.plans.0, &addresses, scratch + fused.workspace)?;
            let grid = cuda.packs(sizes.batch * sizes.heads * sizes.queries.max(sizes.keys) * sizes.depth);
            launch!(cuda, ATTENTION.attention_doubts, grid; all, output, stash + fused.stash[0], sizes.batch)?;
        }
        let grid = grid(sizes.batch * sizes.heads, sizes.queries, sizes.value_depth);
        cuda.usually_idle(self.fused.is_some(), || launch!(cuda, ATTENTION.attention, grid; all, output, stash))
    }

    fn backward(
        &self,
        cuda: &Raw,
        [q, k, v, y, dy]: [Elements; 5],
        others @ [.., stash, scratch]: Others,
        random: crate::cuda::Random,
        (targets, dbias): ([Out; 3], u64),
    ) -> Result<()> {
        let all = self.packed([q, k, v], others, random);
        if let Some(fused @ ByCudnn { plans: (_, Some(plan)), .. }) = &self.fused {
            let (mut addresses, [means, spare @ .., workspace]) = (
                self.prepare(cuda, fused, all, [q, k, v, y], others, false)?,
                fused.backward.map(|offset| scratch + offset),
            );
            let [dq, dk, dv] = std::array::from_fn(|at| targets[at].values.or(spare[at]).at());
            addresses[Operand::Dq as usize..].copy_from_slice(&[dq, dk, dv, dy.at(), means]);
            cuda.run_cudnn(self.fused_work(5), plan, &addresses, workspace)?;
        }
        let attention::Attention { batch, heads: count, kv_heads, queries, keys, depth, value_depth, .. } =
            self.host.attention;
        let ([y, dy], rows) =
            ([y, dy].map(|values| heads(Out::overwrite(values), self.host.output)), batch * count * queries);
        let [dq, dk, dv] = std::array::from_fn(|at| heads(targets[at], self.host.gradients[at]));
        let means = cuda.temporary(Temporary::Kernel, F32.bytes_of(rows))?;
        cuda.usually_idle(self.fused.is_some(), || {
            launch!(cuda, ATTENTION.attention_means, Grid::lines(rows, value_depth); all, y, dy, means, rows)?;
            if targets[0].is_wanted() || dbias != 0 {
                launch!(cuda, ATTENTION.attention_queries, grid(batch * count, queries, depth); all, dy, stash, means, dq, dbias)?;
            }
            if targets[1].is_wanted() || targets[2].is_wanted() {
                let grid = grid(batch * kv_heads, keys, depth.max(value_depth));
                launch!(cuda, ATTENTION.attention_keys, grid; all, dy, stash, means, dk, dv, kv_heads)?;
            }
            Ok(())
        })
    }
}

cuda_kernel!([Attention] {
    init(op, s, cuda) -> OnGpu { OnGpu::new(cuda, op, s) }
    forward(this, t, cuda) {
        let others = [t.mask.read().at(), t.bias.read().at(), t.log_sums.overwrite().at(), t.scratch.overwrite().at()];
        this.forward(cuda, [t.q.floats(), t.k.floats(), t.v.floats()], others, t.random, t.y.out())
    }
    backward(this, t, cuda) {
        let others = [t.mask.read().at(), t.bias.read().at(), t.log_sums.read().at(), t.scratch.overwrite().at()];
        let tensors = [t.q.floats(), t.k.floats(), t.v.floats(), t.y.floats(), t.y.grad_floats()];
        let targets = ([t.q.grad_out(), t.k.grad_out(), t.v.grad_out()], t.bias.grad_mut().at());
        this.backward(cuda, tensors, others, t.random, targets)
    }
    flops(this) { this.host.flops }
});
