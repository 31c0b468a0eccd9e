//! The dispatches of `sort.wgsl`: sorting lines, and adding up the rows that have the same place.

use super::*;

/// The keys of a first run, and the shader's `PIECE`.
const FIRST_RUN: usize = 64;
const PIECE: usize = 128;

#[derive(Clone, Copy)]
pub(in crate::ops) struct Sorting {
    pub lines: usize,
    pub width: usize,
}

impl Sorting {
    /// The keys of both sides of a merge.
    pub fn keys(self) -> usize {
        2 * self.lines * self.width
    }

    /// `first` is a kernel with a `KEY`, and `room` has so many `i64`. It gives the sorted keys.
    pub fn sort(self, first: Dispatch<'_>, wgpu: &Wgpu, room: Bound) -> Result<Bound> {
        let (count, room) = (self.lines * self.width, room.of(Stored::I64));
        let (mut sorted, mut spare, mut run) = (room.take(count), room.skip(count).take(count), FIRST_RUN);
        first.sizes(["width", "run"], [self.width, run]).write("sorted", sorted).run(count)?;
        while run < self.width {
            wgpu.kernel("merge_runs")
                .sizes(["width", "run"], [self.width, run])
                .read("keys", sorted)
                .write("sorted", spare)
                .run(count)?;
            (sorted, spare, run) = (spare, sorted, 4 * run);
        }
        Ok(sorted)
    }
}

/// Adds rows of `width` to those that `count` places name. Each row serves `bag_len` places.
#[derive(Clone, Copy)]
pub(in crate::ops) struct SegmentSums {
    pub count: usize,
    pub bag_len: usize,
    pub width: usize,
}

impl SegmentSums {
    fn sorting(self) -> Sorting {
        Sorting { lines: 1, width: self.count }
    }

    fn pieces(self) -> usize {
        if self.count > PIECE { self.count.div_ceil(PIECE) * self.width } else { 0 }
    }

    /// The elements of `f32` that it works in: the keys, the places, and the pieces' sums.
    pub fn scratch(self) -> usize {
        2 * self.sorting().keys() + self.count + self.pieces()
    }

    /// `placing` is a kernel that writes the `places`.
    pub fn add(
        self,
        wgpu: &Wgpu,
        placing: Dispatch<'_>,
        (values, factor): (Bound, f32),
        sums: Bound,
        scratch: Bound,
    ) -> Result<()> {
        if !sums.is_there() {
            return Ok(());
        }
        let rest = scratch.skip(2 * self.sorting().keys());
        let (places, pieces) = (rest.take(self.count).of(Stored::I32), rest.skip(self.count).take(self.pieces()));
        placing.write("places", places).run(self.count)?;
        let keys = self.sorting().sort(
            wgpu.kernel("sort_runs").define("KEY", "place_key").read("places", places),
            wgpu,
            scratch,
        )?;
        let of = |name| {
            wgpu.kernel(name)
                .read("keys", keys)
                .read("values", values)
                .sizes(["width", "bag_len"], [self.width, self.bag_len])
        };
        of("sum_pieces").write("pieces", pieces).run(pieces.count())?;
        let own = of("sum_segments").read("pieces", pieces).write("sums", wgpu.zeroed(sums)?).float("factor", factor);
        own.loops_long().run(self.count * self.width)
    }
}
