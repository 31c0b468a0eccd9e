//! Strided copies, which may convert, repeat and sum.

use slotgrad_kernels::copy::{Element, Transfer};

use super::Wgpu;
use super::bound::Bound;
use super::reduce::Total;
use crate::Result;

fn count(axes: &[[usize; 3]]) -> usize {
    axes.iter().map(|[size, ..]| size).product()
}

/// A function `converted`, from an element of one type to one of another.
fn conversion(from: Element, to: Element) -> String {
    let (kind, long) = match from {
        _ if from.is_float() => ("f32", ""),
        Element::I64 => ("vec2u", "value"),
        Element::I32 => ("u32", "long_of(value)"),
        _ => ("u32", "vec2u(value, 0u)"),
    };
    let (result, value) = match (from.is_float(), to) {
        (true, _) if to.is_float() => ("f32", "value".to_owned()),
        (true, Element::I64) => ("vec2u", "truncated(value)".to_owned()),
        (true, Element::I32) => ("u32", "truncated_between(value, -2147483648.0, 0x7fffffffu)".to_owned()),
        (true, Element::U8) => ("u32", "truncated_between(value, 0.0, 255u)".to_owned()),
        (true, _) => ("u32", "u32(is_nan(value) || value != 0.0)".to_owned()),
        (false, _) if to.is_float() => ("f32", format!("float_of({long})")),
        (false, Element::I64) => ("vec2u", long.to_owned()),
        (false, Element::Bool) => ("u32", format!("u32(any({long} != vec2u()))")),
        (false, _) => ("u32", format!("{long}.x")),
    };
    format!("fn converted(value: {kind}) -> {result} {{ return {value}; }}\n")
}

impl Wgpu {
    /// It does nothing for a target that nobody needs. Sums are divided by `divisor`.
    pub(crate) fn transfer(&self, transfer: &Transfer, x: Bound, y: Bound, divisor: f32) -> Result<()> {
        let ([from, to], mut kept, summed) = transfer.parts();
        let (results, terms) = (if y.is_there() { count(&kept) } else { 0 }, count(&summed));
        let describe = |name, kept: &[[usize; 3]]| {
            let own = self.kernel(name).with(&conversion(from, to)).read("x", x.of(from)).write("y", y.of(to));
            own.list("kept", kept).constant("KEPT", kept.len())
        };
        if summed.is_empty() && divisor == 1.0 {
            return describe("copy", &kept).run(results);
        }
        // Neighbouring threads then read neighbouring elements.
        kept.sort_by_key(|[_, from, _]| *from);
        let are_adjacent = summed.first().is_some_and(|[_, term, _]| kept.first().is_none_or(|[_, own, _]| term < own));
        let own =
            describe("sum", &kept).list("summed", &summed).constant("SUMMED", summed.len()).float("divisor", divisor);
        own.reduce("sum", Total::Sums, [results, terms], are_adjacent)
    }

    /// Copies the elements of a dense tensor, unless it is missing.
    pub(crate) fn copy(&self, x: Bound, y: Bound) -> Result<()> {
        self.transfer(&Transfer::new(&[x.count()], (x.element, &[1]), (y.element, &[1])), x, y, 1.0)
    }

    /// The sum of some dense rows that are as long as `y`.
    pub(crate) fn sum_rows(&self, x: Bound, rows: usize, y: Bound) -> Result<()> {
        let (width, float) = (y.count(), Element::F32);
        self.transfer(&Transfer::new(&[rows, width], (float, &[width, 1]), (float, &[0, 1])), x, y, 1.0)
    }

    pub(crate) fn fill_zeros(&self, y: Bound) -> Result<()> {
        let is_in_words = y.bytes.address.is_multiple_of(4) && y.bytes.len.is_multiple_of(4);
        let y = Bound::new(y.bytes, if is_in_words { Element::I32 } else { Element::U8 });
        self.kernel("fill_zeros").write("y", y).run(y.count())
    }

    /// A gradient that can be added to.
    pub(crate) fn zeroed(&self, y: Bound) -> Result<Bound> {
        if !y.adds {
            self.fill_zeros(y)?;
        }
        Ok(Bound { adds: true, ..y })
    }
}
