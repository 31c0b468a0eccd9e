//! The planner's copies on a GPU.

use slotgrad_kernels::copy::{Element, Transfer};

use super::launcher::{BLOCK, Grid, Out, Pointer, Temporary, joined, launch};
use super::{Elements, Raw};
use crate::Result;

/// An axis's size, and its strides in the source and in the destination.
type Axis = [usize; 3];

/// The kernels' `Axes`, from the innermost axis on.
pub fn axes(axes: &[Axis]) -> [u64; 25] {
    joined([axes.len()].iter().chain(axes.as_flattened()).map(|&word| word as u64))
}

fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|[size, ..]| size).product()
}

/// The types that a transfer really has. One that was made for `f32` also serves floats that are stored narrow.
fn types([from, into]: [Element; 2], source: &impl Pointer, to: Out) -> [Element; 2] {
    [(from, source.stored()), (into, to.stored())].map(|(own, stored)| if own == Element::F32 { stored } else { own })
}

fn is_float(element: Element) -> bool {
    matches!(element, Element::F32 | Element::Bf16 | Element::F16)
}

impl Raw {
    /// A strided copy, which may convert, repeat and sum. It does nothing for a target that nobody needs.
    pub fn transfer(&self, transfer: &Transfer, source: impl Pointer, to: Out) -> Result<()> {
        let (elements, kept, summed) = transfer.parts();
        let ([from, into], count) = (types(elements, &source, to), count(&kept));
        if !to.is_wanted() {
            return Ok(());
        }
        if count == 0 || !summed.is_empty() {
            return self.sum(transfer, source, to, 1.0);
        }
        let (source, to) = (
            Elements { address: source.at(), element: from },
            Out { values: Elements { element: into, ..to.values }, ..to },
        );
        match (is_float(from) && is_float(into), &kept[..]) {
            (true, &[[width, 1, 1], ref outer @ ..]) => {
                let (rows, distances) =
                    (count / width, Vec::from_iter(outer.iter().flat_map(|&[_, from, to]| [from, to]).chain([width])));
                launch!(self, COPY.copy_rows, self.grid(rows * width.div_ceil(8)), packed [source, to] distances; source, to, axes(outer), rows, width)
            }
            (true, &[[columns, column_from, 1], [rows, 1, row_to], ref outer @ ..]) if rows.min(columns) >= 8 => {
                let matrices = count / rows / columns;
                let blocks = self.grid(BLOCK * matrices * rows.div_ceil(32) * columns.div_ceil(32)).count(0);
                let grid = Grid::new([blocks, 1, 1], [32, BLOCK / 32, 1]);
                launch!(self, COPY.copy_transposed, grid; source, to, axes(outer), matrices, rows, row_to, columns, column_from)
            }
            _ => {
                let [from, into] = [from, into].map(|element| element.number() as u32);
                launch!(self, COPY.copy_any, self.grid(count); from, source.address, into, to.at(), to.adds, axes(&kept), count)
            }
        }
    }

    /// A transfer into floats, whose sums are divided by `divisor`.
    pub fn sum(&self, transfer: &Transfer, source: impl Pointer, to: Out, divisor: f32) -> Result<()> {
        let (elements, mut kept, summed) = transfer.parts();
        let [from, into] = types(elements, &source, to);
        let (source, to) = (
            Elements { address: source.at(), element: from },
            Out { values: Elements { element: into, ..to.values }, ..to },
        );
        if let (&[[width @ (8..), 1, 1]], &[[rows, stride, _]], true) = (&kept[..], &summed[..], is_float(from)) {
            return self.sum_rows(source, 0, [rows, width, stride], divisor, to);
        }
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
        let (parts, [from, float]) = (grid.count(1), [from, Element::F32].map(|element| element.number() as u32));
        let first = self.partial_sums(parts, results, to)?;
        launch!(self, COPY.sum, grid; from, source.address, first, axes(&kept), results, axes(&summed), terms, divisor, along_lines)?;
        if parts == 1 {
            return Ok(());
        }
        let mut stride = 1;
        for [size, from, _] in &mut kept {
            (*from, stride) = (stride, stride * *size);
        }
        let (grid, summed) = (self.columns(1, 0, results), axes(&[[parts, results, 0]]));
        launch!(self, COPY.sum, grid; float, first.at(), to, axes(&kept), results, summed, parts, divisor, false)
    }

    /// The sum of some rows over `divisor`, given their count, their width and their stride. Unless `factors` is 0, it is the
    /// address of an `f32` for each row, by which that is multiplied.
    pub fn sum_rows(
        &self,
        source: Elements,
        factors: u64,
        [rows, width, stride]: [usize; 3],
        divisor: f32,
        to: Out,
    ) -> Result<()> {
        if !to.is_wanted() {
            return Ok(());
        }
        let grid = self.columns(1, rows, width.div_ceil(8));
        let (parts, first) = (grid.count(1), self.partial_sums(grid.count(1), width, to)?);
        let early = if parts == 1 { divisor } else { 1.0 };
        launch!(self, COPY.sum_rows, grid, packed [source] [stride, width]; source, factors, rows, width, stride, early, first)?;
        if parts == 1 {
            return Ok(());
        }
        launch!(self, COPY.sum_rows, self.columns(1, 0, width.div_ceil(8)); first, 0u64, parts, width, width, divisor, to)
    }

    /// Where the blocks that share a sum write their `parts`.
    fn partial_sums(&self, parts: usize, results: usize, whole: Out) -> Result<Out> {
        if parts == 1 {
            Ok(whole)
        } else {
            self.temporary(Temporary::Sums, parts * results * size_of::<f32>()).map(Out::overwrite)
        }
    }
}
