//! The linear layer with operands of any type, with a weight that may be packed already, and on only some of its rows.

use std::ops::Range;

use super::{Linear, few};
use crate::matmul::blocked::{Blocked, Sink};
use crate::matmul::tuned::{fine_pieces_for, grid, is_skinny, pieces_for};
use crate::matmul::words::{MOST_LANES, MOST_STEPS, Operand, Steps};
use crate::matmul::{Epilogue, Strides};
use crate::product::{Finish, lanes, panel_width};
use crate::simd::dispatch;
use crate::simd::sweep::TERMS;
use crate::split::{even_blocks, even_part};
use crate::threads::disjoint::Disjoint;
use crate::{AnyTarget, Engine, Floats, Packing, Precision, Store, Target};

/// The rows of a [`Linear`] whose results anybody needs. The others get zeros, and count as zeros in the gradients.
///
/// The reference engine takes only plain `f32` tensors, and computes all rows.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    layer: Linear,
    needed: Option<&'a [u8]>,
}

/// The weight of a forward pass.
#[derive(Clone, Copy, Debug)]
pub enum Weight<'a> {
    /// As it is stored.
    Stored(Floats<'a>),
    /// What [`Linear::pack`] has made of it, on the same engine.
    Packed(&'a [f32]),
}

impl Linear {
    /// The longest sum that can be stored as `bf16`: that over the inputs for `y`, and over the outputs for `dx`.
    pub const MOST_NARROW_TERMS: usize = MOST_STEPS;

    /// The layer on the rows where `needed` is not 0, or on all.
    pub fn rows(self, needed: Option<&[u8]>) -> Rows<'_> {
        assert!(needed.is_none_or(|needed| needed.len() == self.rows), "the mask does not fit {self:?}");
        Rows { layer: self, needed: needed.filter(|needed| needed.contains(&0)) }
    }

    /// What [`Self::pack`] makes of the weight. `None` if forward is no faster for it.
    pub fn packing(&self, engine: &Engine) -> Option<Packing> {
        self.is_blocked(engine).then(|| Packing { form: 0, len: self.packed_len(engine) })
    }

    /// Whether forward always takes the blocked product. No other reads a packed weight, and each sums in an order of
    /// its own, so only here does packing leave the bits of the result as they are.
    fn is_blocked(&self, engine: &Engine) -> bool {
        let Self { rows, inputs, outputs } = *self;
        !engine.is_reference()
            && rows > few::MOST_ROWS
            && inputs > 0
            && !is_skinny(engine.isa(), [rows, inputs, outputs])
    }

    fn packed_len(&self, engine: &Engine) -> usize {
        engine.multiplier().words(self.inputs) * self.outputs.next_multiple_of(panel_width(engine.isa()))
    }

    /// Puts the weight into the order in which forward reads it, whatever the number of rows.
    pub fn pack(&self, engine: &Engine, weight: Floats, packed: &mut [f32]) {
        assert!(weight.count() == self.inputs * self.outputs && packed.len() == self.packed_len(engine));
        let (multiplier, width) = (engine.multiplier(), panel_width(engine.isa()));
        let (weight, panel_len) =
            (Operand::new(weight, Strides::row_major(self.inputs)), multiplier.words(self.inputs) * width);
        let (panels, packed) = (self.outputs.div_ceil(width), Disjoint::new(packed));
        engine.parallel_with_workspace(panels, |panel, workspace| {
            // SAFETY: each piece has its own panel.
            let (mut lines, mut stage) =
                (unsafe { packed.chunk(panel, panel_len) }.chunks_exact_mut(width), [[0f32; MOST_LANES]; 3]);
            let (columns, (block, spare)) =
                (width.min(self.outputs - panel * width), workspace.split_at_mut(257 * width));
            for steps in even_blocks(self.inputs, 32, 256) {
                let own = (Steps::Run(steps.start, steps.len()), columns);
                let right = weight.starting_at(panel * width).pack_right(multiplier, own, block, (spare, &mut stage));
                for (words, line) in
                    right.values.chunks(right.depth.step).take(multiplier.words(steps.len())).zip(&mut lines)
                {
                    line[..columns].copy_from_slice(&words[..columns]);
                    line[columns..].fill(0.0);
                }
            }
        });
    }
}

impl Rows<'_> {
    fn is_plain(&self, engine: &Engine) -> bool {
        self.needed.is_none() || engine.is_reference()
    }

    /// Fills `y`. A residual that is not `f32` needs a `y` that is not.
    pub fn forward(&self, engine: &Engine, x: Floats, weight: Weight, epilogue: Epilogue<Floats>, y: AnyTarget) {
        let Linear { rows, inputs, outputs } = self.layer;
        let (values, packed) = match weight {
            Weight::Stored(values) => (values, None),
            Weight::Packed(packed) => (Floats::F32(&[]), Some(packed)),
        };
        let fits =
            packed.map_or(values.count() == outputs * inputs, |packed| packed.len() == self.layer.packed_len(engine));
        assert!(
            fits && x.count() == rows * inputs && y.count() == rows * outputs,
            "a slice does not fit {:?}",
            self.layer
        );
        let is_few = (1..=few::MOST_ROWS).contains(&rows) && (1..=few::MOST_INPUTS).contains(&inputs);
        let is_few = is_few && engine.precision() == Precision::F32 && !engine.is_reference() && packed.is_none();
        let is_plain = self.is_plain(engine) && !self.layer.is_blocked(engine) && packed.is_none();
        match (x, values, y) {
            (Floats::F32(x), values, AnyTarget::F32(y))
                if is_few && y.store == Store::Overwrite && (rows == 1 || values.wide().is_none()) =>
            {
                few::forward(engine, self.layer, x, values, wide(epilogue), y.values)
            }
            (Floats::F32(x), Floats::F32(values), AnyTarget::F32(y)) if is_plain => {
                self.layer.product().run(engine, x, values, wide(epilogue), y)
            }
            (_, values, y) => {
                let [left, right] = [x, values].map(|values| Operand::new(values, Strides::row_major(inputs)));
                let product = Blocked { packed, needed_rows: self.needed, ..blocked(engine, left, right, inputs) };
                run(engine, product, [rows, outputs], epilogue, y);
            }
        }
    }

    /// `dx = dy · weight`
    pub fn input_gradient(&self, engine: &Engine, dy: Floats, weight: Floats, dx: AnyTarget) {
        let Linear { rows, inputs, outputs } = self.layer;
        assert!(dy.count() == rows * outputs && weight.count() == outputs * inputs && dx.count() == rows * inputs);
        match (dy, weight, dx) {
            (Floats::F32(dy), Floats::F32(weight), AnyTarget::F32(dx)) if self.is_plain(engine) => {
                self.layer.input_gradient(engine, dy, weight, dx)
            }
            (_, _, dx) => {
                let left = Operand::new(dy, Strides::row_major(outputs));
                let right = Operand::new(weight, Strides::row_major(inputs).transposed());
                let product = Blocked { needed_rows: self.needed, ..blocked(engine, left, right, outputs) };
                run(engine, product, [rows, inputs], Epilogue::default(), dx);
            }
        }
    }

    /// `dweight = dyᵀ · x`, and `dbias` is the sum of the rows of `dy`. Only `dweight` reads `x`.
    pub fn weight_gradient(
        &self,
        engine: &Engine,
        x: Floats,
        dy: Floats,
        dweight: Option<Target>,
        dbias: Option<Target>,
    ) {
        let Linear { rows, inputs, outputs } = self.layer;
        if let (Floats::F32(x), Floats::F32(dy), true) = (x, dy, self.is_plain(engine)) {
            return self.layer.weight_gradient(engine, x, dy, dweight, dbias);
        }
        assert!(dy.count() == rows * outputs);
        if let Some(dweight) = dweight {
            assert!(x.count() == rows * inputs && dweight.values.len() == outputs * inputs);
            let [left, right] = [(dy, outputs), (x, inputs)]
                .map(|(values, width)| Operand::new(values, Strides::row_major(width).transposed()));
            let product = Blocked { needed_steps: self.needed, ..blocked(engine, left, right, rows) };
            run(engine, product, [outputs, inputs], Epilogue::default(), dweight.into());
        }
        dbias.into_iter().for_each(|dbias| self.sum_rows(engine, dy, dbias));
    }

    fn sum_rows(&self, engine: &Engine, dy: Floats, sums: Target) {
        let (Linear { rows, outputs, .. }, store) = (self.layer, sums.store);
        assert_eq!(sums.values.len(), outputs, "the bias does not fit");
        let band = outputs.div_ceil(pieces_for(engine, 16 * dy.count())).next_multiple_of(32).clamp(32, MOST_LANES);
        engine.parallel_chunks(sums.values, band, |index, values| {
            let ([mut line, mut partial], mut totals) = ([[0.0; MOST_LANES]; 2], [0f64; MOST_LANES]);
            let (line, partial) = (&mut line[..values.len()], &mut partial[..values.len()]);
            dispatch!(engine.isa(), |_simd| for group in even_blocks(rows, 1, TERMS) {
                for row in group.filter(|&row| self.needed.is_none_or(|needed| needed[row] != 0)) {
                    dy.widen_on(engine.isa(), row * outputs + index * band, line);
                    partial.iter_mut().zip(&*line).for_each(|(sum, term)| *sum += term);
                }
                totals.iter_mut().zip(&mut *partial).for_each(|(total, sum)| *total += f64::from(std::mem::take(sum)));
            });
            let mut target = Target { values, store };
            (0..line.len()).for_each(|column| target.put(column, totals[column]));
        });
    }
}

fn wide<'a>(Epilogue { bias, residual, relu }: Epilogue<'a, Floats<'a>>) -> Epilogue<'a> {
    Epilogue { bias, residual: residual.map(|own| own.wide().expect("the residual is as wide as the result")), relu }
}

fn blocked<'a>(engine: &Engine, left: Operand<'a>, right: Operand<'a>, depth: usize) -> Blocked<'a> {
    assert!(!engine.is_reference(), "the reference takes only f32");
    Blocked { multiplier: engine.multiplier(), left, right, packed: None, depth, needed_rows: None, needed_steps: None }
}

/// Shares a product out, so that each thread has equally many of the rows that are needed.
fn run(engine: &Engine, product: Blocked, [rows, columns]: [usize; 2], epilogue: Epilogue<Floats>, result: AnyTarget) {
    if rows == 0 || columns == 0 {
        return;
    }
    let needed = || (0..rows).filter(|&row| product.needed_rows.is_none_or(|needed| needed[row] != 0));
    let (isa, count) = (engine.isa(), product.needed_rows.map_or(rows, |_| needed().count()));
    let work = [count.max(16), columns, product.depth].into_iter().fold(1, usize::saturating_mul);
    let (row_parts, column_parts) = grid(isa, [count.max(1), columns], fine_pieces_for(engine, work));
    let share = |piece: usize| -> [Range<usize>; 2] {
        let (part, own) = (piece / column_parts, even_part(count, 2, row_parts, piece / column_parts));
        let row = |index: usize| product.needed_rows.map_or(index, |_| needed().nth(index).unwrap_or(rows));
        let unit = if product.packed.is_some() { panel_width(isa) } else { lanes(isa) };
        [
            if part == 0 { 0 } else { row(own.start) }..row(own.end),
            even_part(columns, unit, column_parts, piece % column_parts),
        ]
    };
    let (wide_values, narrow_values);
    let sink = match result {
        AnyTarget::F32(Target { values, store }) => {
            wide_values = Disjoint::new(values);
            Sink::Wide(&wide_values, 0, columns, Finish { alpha: 1.0, store, epilogue: wide(epilogue) })
        }
        AnyTarget::Bf16(values, store) => {
            narrow_values = Disjoint::new(values);
            Sink::Narrow(&narrow_values, columns, store, epilogue)
        }
    };
    engine.parallel_with_workspace(row_parts * column_parts, |piece, workspace| {
        let [rows, columns] = share(piece);
        // SAFETY: the shares do not overlap.
        unsafe { product.run(rows, columns, &sink, workspace) };
    });
}
