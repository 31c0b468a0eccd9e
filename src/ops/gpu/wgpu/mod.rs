//! What the operators' WGSL kernels have in common. They dispatch what is in `src/wgpu/shaders`.

mod layer;
mod map;
mod norm;
mod sorting;

pub(in crate::ops) use layer::{Layer, Pooling, layer_backward};
pub(in crate::ops) use map::Map;
pub(in crate::ops) use norm::{Channels, row_norm, row_norm_backward};
use slotgrad_kernels::binary::Integer;
pub(crate) use slotgrad_kernels::copy::Element as Stored;
pub(in crate::ops) use sorting::{SegmentSums, Sorting};

pub(crate) use super::{Lines, host};
use crate::Result;
pub(crate) use crate::wgpu::parts::*;
pub(crate) use crate::wgpu::{Dispatch, Wgpu, Wgpu as Device};

pub(crate) fn seen(wgpu: &Wgpu) -> &Wgpu {
    wgpu
}

/// `y = formula`, which is written with `left` and `right`.
pub(in crate::ops) fn of_two(wgpu: &Wgpu, formula: &str, [a, b, y]: [Bound; 3]) -> Result<()> {
    wgpu.kernel("of_two").define("FORMULA", formula).read("a", a).read("b", b).write("y", y).run(y.count())
}

pub(in crate::ops) fn integer_formula(function: Integer) -> &'static str {
    match function {
        Integer::Add => "long_sum(left, right)",
        Integer::Sub => "long_difference(left, right)",
        Integer::Mul => "long_product(left, right)",
        Integer::Remainder => "long_division(left, right).zw",
        Integer::Quotient => "long_division(left, right).xy",
        Integer::And => "left & right",
        Integer::Or => "left | right",
        Integer::Xor => "left ^ right",
    }
}

/// Raises a fault at the first of `indices` that is neither below `bound` nor `exempt`. Its details are the position, the index and
/// the bound.
pub(in crate::ops) fn check_indices(
    wgpu: &Wgpu,
    indices: Bound,
    bound: usize,
    exempt: Option<i64>,
    describe: crate::gpu::faults::Describe,
) -> Result<()> {
    let own = wgpu
        .kernel("check_indices")
        .read("indices", indices)
        .sizes(["bound", "has_exempt"], [bound, exempt.is_some().into()]);
    own.long("exempt", exempt.unwrap_or(0) as u64).fault(describe).reduce(
        "check_indices",
        Total::Least,
        [indices.count().min(1), indices.count()],
        true,
    )
}

impl Lines {
    /// The first of each line's largest or smallest elements, and its position. Either may be missing.
    pub fn find_extremes(self, wgpu: &Wgpu, largest: bool, x: Bound, [values, positions]: [Bound; 2]) -> Result<()> {
        let own =
            wgpu.kernel("extreme").read("x", x).write("values", values).write("positions", positions.of(Stored::I64));
        own.sizes(["width", "is_descending"], [self.width, largest.into()]).reduce(
            "extreme",
            Total::Least,
            [self.count, self.width],
            true,
        )
    }

    /// Runs a kernel on each line, unless nobody needs its `result`.
    pub fn run(self, kernel: Dispatch<'_>, (name, result): (&'static str, Bound)) -> Result<()> {
        kernel
            .size("width", self.width)
            .write(name, result)
            .run_lines(if result.is_there() { self.count } else { 0 }, self.width)
    }

    /// The elements of each run of a running sum, and the runs of a line.
    fn runs(self) -> [usize; 2] {
        let span = self.width.isqrt().max(64);
        [span, self.width.div_ceil(span)]
    }

    pub fn reserve_running_sum(self, wgpu: &Wgpu) -> Self {
        wgpu.reserve(
            Temporary::Kernel,
            if self.runs()[1] > 1 { Stored::F32.bytes_of(self.count * self.runs()[1]) } else { 0 },
        );
        self
    }

    pub fn running_sum(self, wgpu: &Wgpu, is_reversed: bool, x: Bound, y: Bound) -> Result<()> {
        let [span, runs] = self.runs();
        let count = if y.is_there() { self.count * runs } else { 0 };
        let totals = wgpu.temporary(Temporary::Kernel, Stored::F32, if runs > 1 { count } else { 0 })?;
        let of = |name| {
            wgpu.kernel(name)
                .read("x", x)
                .sizes(["width", "span", "runs", "is_reversed"], [self.width, span, runs, is_reversed.into()])
        };
        of("run_total").write("totals", totals).loops_long().run(totals.count())?;
        of("running_sum").read("totals", totals).write("y", y).loops_long().run(count)
    }
}
