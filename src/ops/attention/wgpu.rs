//! Attention through wgpu.

use super::*;
use crate::ops::gpu::wgpu::*;

/// A thread keeps up to five arrays of a head's depth.
const DEEPEST: usize = 1024;

impl AttentionKernel {
    /// `tensors` are the queries, keys, values, mask and bias.
    fn kernel<'a>(
        &self,
        wgpu: &'a Wgpu,
        name: &'static str,
        [q, k, v, mask, bias]: [Bound; 5],
        random: crate::wgpu::Random,
    ) -> Dispatch<'a> {
        let attention::Attention { heads, kv_heads, queries, keys, depth, value_depth, scale, causal, .. } =
            self.attention;
        let of_heads = self
            .inputs
            .into_iter()
            .chain(self.gradients)
            .chain([self.output])
            .map(|[sample, head, position]| [sample, head, position, 0]);
        wgpu.kernel(name)
            .list("strides", &Vec::from_iter(of_heads.chain(self.scores)))
            .sizes(
                ["heads", "group", "query_count", "key_count", "is_causal"],
                [heads, heads / kv_heads.max(1), queries, keys, causal.into()],
            )
            .constant("DEPTH", depth)
            .constant("VALUE_DEPTH", value_depth)
            .define("DROPS", self.dropout > 0.0)
            .float("scale", scale)
            .float("probability", self.dropout)
            .random(random)
            .read("queries", q)
            .read("keys", k)
            .read("values", v)
            .read("mask", mask.of(Stored::Bool))
            .read("bias", bias)
            .loops_long()
    }

    fn rows(&self) -> usize {
        self.attention.batch * self.attention.heads * self.attention.queries
    }
}

wgpu_kernel!([Attention] {
    init(op, s, _) -> AttentionKernel {
        let (own, [_, scratch]) = AttentionKernel::arranged(op, s);
        let depth = own.attention.depth.max(own.attention.value_depth);
        ensure!(depth <= DEEPEST, Size, "a head has a depth of {depth}, but wgpu takes at most {DEEPEST}: use more heads");
        scratch.resize_each(0, own.rows());
        own
    }
    forward(this, t, wgpu) {
        let own = this.kernel(wgpu, "attention", [t.q.values(), t.k.values(), t.v.values(), t.mask.values(), t.bias.values()], t.random);
        own.write("y", t.y.out()).write("stash", t.log_sums.out()).flops(this.flops.forward).run(this.rows())
    }
    backward(this, t, wgpu) {
        let (tensors, means) = ([t.q.values(), t.k.values(), t.v.values(), t.mask.values(), t.bias.values()], t.scratch.out());
        let (dy, stash, [dq, dk, dv]) = (t.y.seeds(), t.log_sums.values(), [t.q.grad_out(), t.k.grad_out(), t.v.grad_out()]);
        let own = this.kernel(wgpu, "attention_means", [Bound::NONE; 5], t.random);
        own.read("y", t.y.values()).read("dy", dy).write("means", means).run(this.rows())?;
        let of = |name| this.kernel(wgpu, name, tensors, t.random).read("dy", dy).read("stash", stash).read("means", means).flops(this.flops.backward / 2);
        let (dbias, attention::Attention { batch, kv_heads, keys, .. }) = (wgpu.zeroed(t.bias.grad_out())?, this.attention);
        of("attention_queries").write("dqueries", dq).write("dbias", dbias).run(if dq.or(dbias).is_there() { this.rows() } else { 0 })?;
        of("attention_keys").write("dkeys", dk).write("dvalues", dv).run(if dk.or(dv).is_there() { batch * kv_heads * keys } else { 0 })
    }
    flops(this) { this.flops }
});
