//! The last layer with its cross-entropy on a GPU.
//!
//! All logits exist at once here, but only in the type of the products' operands, and they become their own gradient in place.
//! The classes are padded for the tensor cores, since a vocabulary often has an odd size.

use super::{Head, HeadKernel};
use crate::ops::CrossEntropy;
use crate::ops::cross_entropy::cuda::Classification;
use crate::ops::gpu::cuda::*;
use crate::ops::support::{Flops, Result, Setup, SlotSetup, rows_and_width};

/// Each row of logits then starts a line of the GPU's cache.
const CLASSES_MULTIPLE: usize = 64;

struct PaddedHead {
    loss: Classification,
    inputs: usize,
    /// Whether the gradients of `x`, and of the weight or the bias, are wanted.
    learns: [bool; 2],
    /// In the stash: the rows' sums, and the gradient of `x` for a seed of 1.
    sums: u64,
    unit_dx: u64,
    /// In the stash if backward needs them, and else in the scratch.
    logits: u64,
    /// In forward's scratch: the padded weight and bias.
    padded: [u64; 2],
    /// In backward's: the rows' seeds, `x` times those, and the padded gradient of the weight.
    backward: [u64; 3],
    flops: Flops,
}

impl PaddedHead {
    fn new(cuda: &Raw, loss: CrossEntropy, s: Setup<'_, HeadKernel>) -> Self {
        let ((count, inputs), classes, element) =
            (rows_and_width(s.x.sizes()), s.weight.sizes()[0], cuda.operand_type());
        let loss = Classification { rows: count, classes, stride: classes.next_multiple_of(CLASSES_MULTIPLE), loss };
        let learns = [s.x.needs_grad(), s.weight.needs_grad() || s.bias.as_ref().is_some_and(|bias| bias.needs_grad())];
        let all = Flops::of_product(&[count, inputs, classes], [s.x.needs_grad(), s.weight.needs_grad()]);
        let later = if s.weight.needs_grad() { all.forward } else { 0 };
        s.x.take_as(slot_type(element));
        s.x.accept_narrow_grad();
        [s.weight].into_iter().chain(s.bias).for_each(SlotSetup::take_as_stored);

        let ([mut stash, mut forward, mut backward], stride) = ([ScratchLayout::default(); 3], loss.stride);
        let wide = |count: usize, is_wanted: bool| if is_wanted { F32.bytes_of(count) } else { 0 };
        let own = Self {
            sums: stash.take(F32.bytes_of(loss.stash_len())),
            unit_dx: stash.take(wide(count * inputs, learns[0])),
            logits: if learns[1] { &mut stash } else { &mut forward }.take(element.bytes_of(count * stride)),
            padded: [stride * inputs, stride].map(|len| forward.take(element.bytes_of(len))),
            backward: [
                F32.bytes_of(count),
                element.bytes_of(count * inputs),
                wide(stride * inputs, later > 0 && stride > classes),
            ]
            .map(|bytes| backward.take(bytes)),
            flops: Flops { forward: all.forward.saturating_add(all.backward - later), backward: later },
            loss,
            inputs,
            learns,
        };
        s.unit_gradients.resize(stash.floats());
        s.scratch.resize_each(forward.floats(), backward.floats());
        let [x, logits] = [inputs, stride].map(|width| rows(Elements { address: 0, element }, width));
        cuda.reserve_product([1, count, inputs, stride], [x, transposed(x), logits]);
        own
    }

    fn operand(cuda: &Raw, address: u64) -> Elements {
        Elements { address, element: cuda.operand_type() }
    }

    /// A weight of so many rows, or a bias, in the type of an operand and with the classes padded.
    fn padded(cuda: &Raw, given: Elements, [from, to]: [[usize; 2]; 2], room: u64) -> Result<Elements> {
        let copy = Self::operand(cuda, room);
        if !given.is_there() || (from == to && given.element == copy.element) {
            return Ok(given);
        }
        let [from, to] = [from, to].map(|[count, width]| [count, width, width, 0]);
        cuda.copy_padded(1, (given, from), (Out::overwrite(copy), to)).map(|()| copy)
    }

    fn forward(
        &self,
        cuda: &Raw,
        [x, weight, bias]: [Elements; 3],
        truth: [u64; 3],
        [loss, denominator, stash, scratch]: [u64; 4],
    ) -> Result<()> {
        let (Classification { rows: count, classes, stride, .. }, inputs) = (self.loss, self.inputs);
        let weight =
            rows(Self::padded(cuda, weight, [[classes, inputs], [stride, inputs]], scratch + self.padded[0])?, inputs);
        let bias = Self::padded(cuda, bias, [[1, classes], [1, stride]], scratch + self.padded[1])?;
        let logits = Self::operand(cuda, self.logits + if self.learns[1] { stash } else { scratch });
        let matrices = [rows(x, inputs), transposed(weight), rows(logits, stride)];
        let left =
            cuda.multiply_with([1, count, inputs, stride], matrices, false, Epilogue { bias, ..Epilogue::default() })?;
        if left.bias.is_there() {
            Map::identity(count * stride).after_product(cuda, left, stride, Out::overwrite(logits))?;
        }
        self.loss.forward(
            cuda,
            (logits, truth),
            [stash + self.sums, loss, denominator],
            self.learns.contains(&true),
        )?;
        if !self.learns[0] {
            return Ok(());
        }
        cuda.multiply(
            [1, count, stride, inputs],
            rows(logits, stride),
            weight,
            rows(stash + self.unit_dx, inputs),
            false,
        )
    }

    fn backward(
        &self,
        cuda: &Raw,
        x: Elements,
        [labels, dloss, stash, scratch]: [u64; 4],
        [dx, dweight, dbias]: [Out; 3],
    ) -> Result<()> {
        let (Classification { rows: count, classes, stride, .. }, inputs) = (self.loss, self.inputs);
        let ([seeds, scaled, padded], dlogits) =
            (self.backward.map(|offset| scratch + offset), Self::operand(cuda, stash + self.logits));
        launch!(cuda, LOSS.row_seeds, cuda.grid(count); self.loss.of_labels([0, 0, labels]), stash + self.sums, dloss, seeds)?;
        let scale = |from: Elements, to: Out| launch!(cuda, LOSS.scale_rows, cuda.grid(count * inputs.div_ceil(8)); from, seeds, to, count, inputs);
        if dx.is_wanted() {
            scale(Elements::of(stash + self.unit_dx), dx)?;
        }
        if dweight.is_wanted() {
            let (scaled, to) =
                (Self::operand(cuda, scaled), if stride > classes { Out::overwrite(padded) } else { dweight });
            scale(x, Out::overwrite(scaled))?;
            cuda.multiply(
                [1, stride, count, inputs],
                transposed(rows(dlogits, stride)),
                rows(scaled, inputs),
                rows(to, inputs),
                to.adds,
            )?;
            if stride > classes {
                cuda.transfer(&Transfer::new(&[classes * inputs], (F32, &[1]), (F32, &[1])), padded, dweight)?;
            }
        }
        cuda.sum_rows(dlogits, seeds, [count, classes, stride], 1.0, dbias)
    }
}

cuda_kernel!([Head] {
    init(op, s, cuda) -> PaddedHead { PaddedHead::new(cuda, op.0, s) }
    forward(this, t, cuda) {
        this.loss.watch(cuda, t.labels.read(), t.class_weights.read())?;
        let written = [t.loss.overwrite(), t.denominator.overwrite(), t.unit_gradients.overwrite(), t.scratch.overwrite()];
        let truth = [0, t.class_weights.read().at(), t.labels.read().at()];
        this.forward(cuda, [t.x.floats(), t.weight.floats(), t.bias.floats()], truth, written.map(|slot| slot.at()))
    }
    backward(this, t, cuda) {
        let saved = [t.labels.read().at(), t.loss.grad().at(), t.unit_gradients.read().at(), t.scratch.overwrite().at()];
        this.backward(cuda, t.x.floats(), saved, [t.x.grad_out(), t.weight.grad_out(), t.bias.grad_out()])
    }
    flops(this) { this.flops }
});
