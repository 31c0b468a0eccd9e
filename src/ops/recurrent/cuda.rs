//! LSTM and GRU on a GPU: a product and a launch for each step.

use super::{Gru, Lstm};
use crate::ops::gpu::cuda::*;
use crate::ops::support::{Flops, Index, Result, SlotSetup, sizes_of};

#[derive(Clone, Copy)]
struct Recurrence {
    batch: usize,
    steps: usize,
    hidden: usize,
    /// Of all gates together.
    width: usize,
    has_cells: bool,
    is_reversed: bool,
    flops: Flops,
}

impl Recurrence {
    fn new(
        cuda: &Raw,
        [y, weight]: [&SlotSetup; 2],
        hidden_slots: [&mut HiddenSetup; 2],
        has_cells: bool,
        is_reversed: bool,
    ) -> Self {
        let ([batch, steps, hidden], width, [stash, scratch]) = (sizes_of(y.sizes()), weight.sizes()[0], hidden_slots);
        let flops = Flops::of_product(&[batch, steps, weight.count()], [true, weight.needs_grad()]);
        let own = Self { batch, steps, hidden, width, has_cells, is_reversed, flops };
        stash.resize(own.history() * (1 + usize::from(has_cells)) + 4 * steps * own.states());
        scratch.resize_each(batch * width, steps * batch * width + 2 * own.states());
        let (states, products) = (rows(0, hidden), rows(0, width));
        cuda.reserve_product([1, batch, hidden, width], [states, transposed(states), products]);
        if y.needs_grad() {
            cuda.reserve_product([1, batch, width, hidden], [products, states, states]);
            cuda.reserve_product([1, width, steps * batch, hidden], [transposed(products), states, states]);
        }
        own
    }

    fn states(&self) -> usize {
        self.batch * self.hidden
    }

    /// The elements of a state before each step and after the last.
    fn history(&self) -> usize {
        (self.steps + 1) * self.states()
    }

    /// The kernels' `Layer`.
    fn packed(&self, stash: u64, lengths: u64) -> [u64; 8] {
        let (cells, gates) =
            (offset(stash, self.history()), offset(stash, self.history() * (1 + usize::from(self.has_cells))));
        let tensors = [stash, if self.has_cells { cells } else { 0 }, gates, lengths];
        joined(tensors.into_iter().chain(words([self.batch, self.steps, self.hidden, self.is_reversed.into()])))
    }

    /// Copies a state, for which a missing one has zeros.
    fn move_state(&self, cuda: &Raw, from: u64, to: Out) -> Result<()> {
        match from {
            0 if to.is_wanted() => cuda.fill_zeros(to.at(), self.states() * size_of::<f32>()),
            _ => cuda.transfer(&Transfer::new(&[self.states()], (F32, &[1]), (F32, &[1])), from, to),
        }
    }

    fn forward(&self, cuda: &Raw, read: [u64; 5], lengths: Option<Slice<'_, i64>>, written: [u64; 5]) -> Result<()> {
        let ([gates, weight, bias, first_hidden, first_cell], [y, last_hidden, last_cell, stash, product]) =
            (read, written);
        lengths.iter().try_for_each(|&all| Index::Length.watch(cuda, all, self.steps + 1, None))?;
        let (layer @ [hiddens, cells, ..], Self { batch, hidden, width, .. }) =
            (self.packed(stash, lengths.at()), *self);
        self.move_state(cuda, first_hidden, Out::overwrite(hiddens))?;
        self.move_state(cuda, first_cell, Out::overwrite(cells))?;
        for turn in 0..self.steps {
            let state = rows(offset(hiddens, turn * self.states()), hidden);
            cuda.multiply(
                [1, batch, hidden, width],
                state,
                transposed(rows(weight, hidden)),
                rows(product, width),
                false,
            )?;
            launch!(cuda, RECURRENT.recurrent_step, cuda.grid(self.states()); layer, turn, gates, product, bias, y)?;
        }
        self.move_state(cuda, offset(hiddens, self.steps * self.states()), Out::overwrite(last_hidden))?;
        self.move_state(cuda, offset(cells, self.steps * self.states()), Out::overwrite(last_cell))
    }

    fn backward(&self, cuda: &Raw, read: [u64; 6], targets: [Out; 5], scratch: u64) -> Result<()> {
        let ([weight, lengths, stash, dy, dlast_hidden, dlast_cell], [dgates, dweight, dbias, dhidden, dcell]) =
            (read, targets);
        let (layer, Self { batch, steps, hidden, width, .. }) = (self.packed(stash, lengths), *self);
        let [dh, dc, dproducts] = [0, 1, 2].map(|place| offset(scratch, place * self.states()));
        self.move_state(cuda, dlast_hidden, Out::overwrite(dh))?;
        self.move_state(cuda, dlast_cell, Out::overwrite(dc))?;
        for turn in (0..steps).rev() {
            launch!(cuda, RECURRENT.recurrent_step_backward, cuda.grid(self.states()); layer, turn, dy, dh, dc, dgates, dproducts)?;
            let dproduct = rows(offset(dproducts, turn * batch * width), width);
            cuda.multiply([1, batch, width, hidden], dproduct, rows(weight, hidden), rows(dh, hidden), true)?;
        }
        if dweight.is_wanted() {
            let (all, to) = (transposed(rows(dproducts, width)), rows(dweight, hidden));
            cuda.multiply([1, width, steps * batch, hidden], all, rows(stash, hidden), to, dweight.adds)?;
        }
        cuda.transfer(&Transfer::new(&[steps * batch, width], (F32, &[width, 1]), (F32, &[0, 1])), dproducts, dbias)?;
        self.move_state(cuda, dh, dhidden).and_then(|()| self.move_state(cuda, dc, dcell))
    }
}

cuda_kernel!([Lstm] {
    init(op, s, cuda) -> Recurrence { Recurrence::new(cuda, [s.y, s.weight], [s.steps, s.scratch], true, op.reverse) }
    forward(this, t, cuda) {
        let states = [t.initial_hidden.read().at(), t.initial_cell.read().at()];
        let read = [t.gates.read().at(), t.weight.read().at(), t.bias.read().at(), states[0], states[1]];
        let written = [t.y.overwrite(), t.hidden.overwrite(), t.cell.overwrite(), t.steps.overwrite(), t.scratch.overwrite()];
        this.forward(cuda, read, t.lengths.read(), written.map(|slot| slot.at()))
    }
    backward(this, t, cuda) {
        let [dy, dhidden, dcell] = [t.y.grad(), t.hidden.grad(), t.cell.grad()].map(|slot| slot.at());
        let read = [t.weight.read().at(), t.lengths.read().at(), t.steps.read().at(), dy, dhidden, dcell];
        let (first_hidden, first_cell) = (t.initial_hidden.grad_target(), t.initial_cell.grad_target());
        let targets = [t.gates.grad_target(), t.weight.grad_target(), t.bias.grad_target(), first_hidden, first_cell];
        this.backward(cuda, read, targets.map(Out::from), t.scratch.overwrite().at())
    }
    flops(this) { this.flops }
});

cuda_kernel!([Gru] {
    init(op, s, cuda) -> Recurrence { Recurrence::new(cuda, [s.y, s.weight], [s.steps, s.scratch], false, op.reverse) }
    forward(this, t, cuda) {
        let read = [t.gates.read().at(), t.weight.read().at(), t.bias.read().at(), t.initial_hidden.read().at(), 0];
        let written = [t.y.overwrite().at(), t.hidden.overwrite().at(), 0, t.steps.overwrite().at(), t.scratch.overwrite().at()];
        this.forward(cuda, read, t.lengths.read(), written)
    }
    backward(this, t, cuda) {
        let read = [t.weight.read().at(), t.lengths.read().at(), t.steps.read().at(), t.y.grad().at(), t.hidden.grad().at(), 0];
        let targets = [t.gates.grad_target(), t.weight.grad_target(), t.bias.grad_target(), t.initial_hidden.grad_target(), None];
        this.backward(cuda, read, targets.map(Out::from), t.scratch.overwrite().at())
    }
    flops(this) { this.flops }
});
