//! Cross-entropy through wgpu.

use super::*;
use crate::ops::gpu::wgpu::*;

struct Classification {
    rows: usize,
    classes: usize,
    loss: CrossEntropy,
}

impl Classification {
    fn kernel<'a>(&self, wgpu: &'a Wgpu, name: &'static str, [labels, weights]: [Bound; 2]) -> Dispatch<'a> {
        let CrossEntropy { ignored, smoothing, reduction } = self.loss;
        wgpu.kernel(name)
            .sizes(
                ["rows", "width", "has_ignored", "reduction"],
                [self.rows, self.classes, ignored.is_some().into(), reduction.code() as usize],
            )
            .long("ignored", ignored.unwrap_or(0) as u64)
            .float("smoothing", smoothing)
            .read("labels", labels.of(Stored::I64))
            .read("class_weights", weights)
    }
}

wgpu_kernel!([CrossEntropy] {
    init(&loss, s, _) -> Classification {
        let (rows, classes) = rows_and_width(s.logits.sizes());
        s.log_sums.resize(4 * rows + 1);
        Classification { rows, classes, loss }
    }
    forward(this, t, wgpu) {
        let (given @ [labels, weights], stash, loss) = ([t.labels.values(), t.class_weights.values()], t.log_sums.out(), t.loss.out());
        Domain::ClassWeight.guard(wgpu, weights)?;
        Index::Label.guard(wgpu, labels, this.classes, this.loss.ignored)?;
        let of = |name| this.kernel(wgpu, name, given).write("stash", stash).write("loss", loss);
        of("cross_entropy").read("x", t.logits.values()).run_lines(this.rows, this.classes)?;
        of("total_loss").write("denominator", t.denominator.out()).reduce("total_loss", Total::Sums, [1, this.rows], true)
    }
    backward(this, t, wgpu) {
        let (own, dx) = (this.kernel(wgpu, "cross_entropy_backward", [t.labels.values(), t.class_weights.values()]), t.logits.grad_out());
        own.read("x", t.logits.values()).read("stash", t.log_sums.values()).read("dloss", t.loss.seeds()).write("dx", dx).run(dx.count())
    }
});
