//! The planner's copies on a GPU.

use slotgrad_kernels::copy::{Element, Transfer};

use super::Raw;
use super::launcher::{BLOCK, Grid, Out, Pointer, Temporary, joined, launch};
use crate::Result;

/// An axis's size, and its strides in the source and in the destination.
type Axis = [usize; 3];

/// The kernels' `Axes`.
fn packed(axes: &[Axis]) -> [u64; 25] {
    joined([axes.len()].iter().chain(axes.as_flattened()).map(|&word| word as u64))
}

/// The kernels' number for a type.
pub(super) fn number(element: Element) -> u32 {
    let all = [Element::F32, Element::Bf16, Element::F16, Element::I64, Element::I32, Element::U8, Element::Bool];
    all.iter().position(|&own| own == element).expect("no session holds blocks on a GPU") as u32
}

fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|[size, ..]| size).product()
}

impl Raw {
    /// A strided copy, which may convert, repeat and sum. It does nothing for a target that nobody needs.
    pub fn transfer(&self, transfer: &Transfer, source: impl Pointer, to: Out) -> Result<()> {
        if !to.is_wanted() {
            return Ok(());
        }
        let ((elements, kept, summed), source) = (transfer.parts(), source.at());
        let ([from, into], count) = (elements.map(number), count(&kept));
        if count == 0 || !summed.is_empty() {
            return self.sum(transfer, source, to, 1.0);
        }
        match (elements, &kept[..]) {
            ([Element::F32, Element::F32], &[[width, 1, 1], ref outer @ ..]) => {
                let rows = count / width;
                launch!(self, COPY.copy_rows, self.grid(rows * width.div_ceil(4)); source, to, packed(outer), rows, width)
            }
            ([Element::F32, Element::F32], &[[columns, column_from, 1], [rows, 1, row_to], ref outer @ ..])
                if rows.min(columns) >= 8 =>
            {
                let matrices = count / rows / columns;
                let blocks = self.grid(BLOCK * matrices * rows.div_ceil(32) * columns.div_ceil(32)).count(0);
                let grid = Grid::new([blocks, 1, 1], [32, BLOCK / 32, 1]);
                launch!(self, COPY.copy_transposed, grid; source, to, packed(outer), matrices, rows, row_to, columns, column_from)
            }
            _ => {
                launch!(self, COPY.copy_any, self.grid(count); from, source, into, to.address, to.adds, packed(&kept), count)
            }
        }
    }

    /// A transfer into floats, whose sums are divided by `divisor`.
    pub fn sum(&self, transfer: &Transfer, source: impl Pointer, to: Out, divisor: f32) -> Result<()> {
        let ((elements, mut kept, summed), source) = (transfer.parts(), source.at());
        let [from, into] = elements.map(number);
        // Neighbouring threads then read neighbouring elements.
        kept.sort_by_key(|[_, from, _]| *from);
        let (results, terms) = (count(&kept), count(&summed));
        let along_lines =
            terms >= 32 && summed.first().is_some_and(|[_, term, _]| kept.first().is_none_or(|[_, own, _]| term < own));
        let grid = match along_lines {
            true => {
                let lanes = (terms / 16).next_power_of_two().clamp(32, BLOCK);
                let blocks = results.div_ceil(BLOCK / lanes);
                Grid::new([blocks, self.shares(blocks, terms / lanes), 1], [lanes, BLOCK / lanes, 1])
            }
            false => self.columns(1, terms, results),
        };
        let (parts, float) = (grid.count(1), number(Element::F32));
        let first =
            if parts == 1 { to.address } else { self.temporary(Temporary::Sums, parts * results * size_of::<f32>())? };
        launch!(self, COPY.sum, grid; from, source, into, first, to.adds, packed(&kept), results, packed(&summed), terms, divisor, along_lines)?;
        if parts == 1 {
            return Ok(());
        }
        let mut stride = 1;
        for [size, from, _] in &mut kept {
            (*from, stride) = (stride, stride * *size);
        }
        let (grid, summed) = (self.columns(1, 0, results), packed(&[[parts, results, 0]]));
        launch!(self, COPY.sum, grid; float, first, into, to.address, to.adds, packed(&kept), results, summed, parts, divisor, false)
    }
}
