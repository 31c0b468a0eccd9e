//! Multiplies each channel of each image by a number of its own, as a squeeze-excite block does.

use crate::lengths::assert_lengths;
use crate::simd::dispatch;
use crate::simd::sweep::{column_sums, doubles, doubles_len, sweep};
use crate::split::{PerPiece, Pieces};
use crate::{Engine, Target};

/// `y = x · gates`, where `x` is `[images, pixels, channels]` and `gates` is `[images, channels]`. No size may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gate {
    /// The size of the batch.
    pub images: usize,
    /// Those of one image.
    pub pixels: usize,
    /// The innermost axis.
    pub channels: usize,
}

impl Gate {
    /// Stores `x · gates`. With the gradient of `y` as `x`, that is the gradient of `x`.
    pub fn apply(&self, engine: &Engine, x: &[f32], gates: &[f32], y: Target) {
        let Self { images, pixels, channels } = *self;
        assert_lengths!(images * pixels * channels => x, y.values);
        assert_lengths!(images * channels => gates);
        Pieces::new(engine, images * pixels, channels).run((x, y), |rows, (x, mut y)| {
            dispatch!(engine.isa(), |simd| for (index, row) in rows.enumerate() {
                let gates = &gates[row / pixels * channels..][..channels];
                sweep!(simd, channels, |at| {
                    let own = at.shifted(index * channels);
                    own.put(&mut y, own.load(x) * at.load(gates));
                });
            })
        });
    }

    fn pieces<'e>(&self, engine: &'e Engine) -> Pieces<'e> {
        Pieces::new(engine, self.images, self.pixels * self.channels)
    }

    /// The scratch that [`Self::gates_gradient`] needs.
    pub fn scratch(&self, engine: &Engine) -> usize {
        self.pieces(engine).count() * doubles_len(self.channels)
    }

    /// Sums `x · dy` over the pixels of each image.
    pub fn gates_gradient(&self, engine: &Engine, x: &[f32], dy: &[f32], dgates: Target, scratch: &mut [f32]) {
        let Self { images, pixels, channels } = *self;
        assert_lengths!(images * pixels * channels => x, dy);
        assert_lengths!(images * channels => dgates.values);
        let buffers = (x, dy, dgates, PerPiece(&mut scratch[..self.scratch(engine)]));
        self.pieces(engine).run(buffers, |_, (x, dy, mut dgates, scratch)| {
            let totals = doubles(scratch.0, channels);
            for (image, (x, dy)) in
                x.chunks_exact(pixels * channels).zip(dy.chunks_exact(pixels * channels)).enumerate()
            {
                totals.fill(0.0);
                dispatch!(engine.isa(), |simd| column_sums!(simd, [pixels, channels], totals, |row, at| {
                    at.expect(x);
                    at.expect(dy);
                    [at.shifted(row * channels).load(x) * at.shifted(row * channels).load(dy)]
                }));
                totals.iter().enumerate().for_each(|(channel, &total)| dgates.put(image * channels + channel, total));
            }
        });
    }
}
