//! Recurrent layers. The usual LSTM and GRU run on our kernels, and any other runs as a scan.

use super::control::scan;
use super::reductions::reversed;
use super::support::*;
use crate::ops::recurrent::{Gru, Lstm};

pub(super) const RULES: Rules = &[
    ("LSTM", Many(|n| layer(n, Cell::Lstm))),
    ("GRU", Many(|n| layer(n, Cell::Gru))),
    ("RNN", Many(|n| layer(n, Cell::Plain))),
];

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Lstm,
    Gru,
    Plain,
}

/// One direction of a layer, with the batch first.
struct Direction<'g> {
    cell: Cell,
    x: Value<'g>,
    weights: [Value<'g>; 2],
    biases: Option<[Value<'g>; 2]>,
    lengths: Option<Value<'g>>,
    /// The hidden state, and an LSTM's cell state.
    first: Vec<Option<Value<'g>>>,
    peepholes: Option<Value<'g>>,
    activations: Vec<String>,
    clip: Option<f32>,
    /// For a GRU: whether the reset gate acts after the state's linear layer.
    resets_last: bool,
    is_reversed: bool,
}

fn layer<'g>(n: &Node<'_, 'g>, cell: Cell) -> Result<Vec<Value<'g>>> {
    n.ignore(&["hidden_size"]);
    ensure!(!n.flag("input_forget"), Unsupported, "it couples its input and forget gates");
    let is_batch_first = n.flag("layout");
    let usual: &[_] = match cell {
        Cell::Lstm => &["Sigmoid", "Tanh", "Tanh"],
        Cell::Gru => &["Sigmoid", "Tanh"],
        Cell::Plain => &["Tanh"],
    };
    let batch_first = |x: Value<'g>| if is_batch_first { x } else { x.moved(1, 0) };
    let reversals: &[bool] = match n.word("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let named = n.attribute("activations").map(|own| &own.strings[..]).unwrap_or_default();
    let mut results = Vec::new();
    for (index, &is_reversed) in reversals.iter().enumerate() {
        let part = |slot, rank| Ok::<_, crate::Error>(n.ranked(slot, rank..=rank)?.at(0, index as i64));
        let state =
            |slot| n.optional(slot)?.map(|_| Ok(batch_first(n.ranked(slot, 3..=3)?).at(1, index as i64))).transpose();
        let given = named.chunks_exact(usual.len()).nth(index).map(<[_]>::to_vec);
        let direction = Direction {
            cell,
            x: batch_first(n.ranked(0, 3..=3)?),
            weights: [part(1, 3)?, part(2, 3)?],
            biases: n
                .optional(3)?
                .map(|_| part(3, 2))
                .transpose()?
                .map(|both| [0, 1].map(|half| both.divide(0, 2).at(0, half))),
            lengths: n.optional(4)?.map(|_| n.ranked(4, 1..=1)).transpose()?,
            first: (5..if cell == Cell::Lstm { 7 } else { 6 }).map(state).collect::<Result<_>>()?,
            peepholes: n.optional(7)?.map(|_| part(7, 2)).transpose()?,
            activations: given.unwrap_or(usual.iter().map(|&own| own.to_owned()).collect()),
            clip: n.maybe_float("clip"),
            resets_last: n.flag("linear_before_reset"),
            is_reversed,
        };
        let is_usual = direction.activations == usual && direction.clip.is_none() && direction.peepholes.is_none();
        let has_kernel = is_usual && (cell == Cell::Lstm || (cell == Cell::Gru && direction.resets_last));
        results.push(if has_kernel { direction.by_kernel() } else { direction.by_scan()? });
    }
    let joined = |output: usize, axis| {
        Value::concat(&Vec::from_iter(results.iter().map(|own| own[output].with_axis(axis))), axis)
    };
    let y = if is_batch_first { joined(0, 2) } else { joined(0, 2).moved(0, 2) };
    Ok([y].into_iter().chain((1..results[0].len()).map(|output| joined(output, usize::from(is_batch_first)))).collect())
}

impl<'g> Direction<'g> {
    fn state_shape(&self) -> Shape {
        vec![self.x.size(0), self.weights[1].size(1)]
    }

    /// The hidden state after each step, and then the last states.
    fn by_kernel(&self) -> Vec<Value<'g>> {
        // ONNX has the gates input, output, forget, cell, and update, reset, new.
        let order: &[i64] = if self.cell == Cell::Lstm { &[0, 2, 3, 1] } else { &[1, 0, 2] };
        let ours = |all: Value<'g>| {
            Value::concat(&Vec::from_iter(order.iter().map(|&gate| all.divide(0, order.len()).at(0, gate))), 0)
        };
        let (gates, reverse) =
            (self.x.linear(ours(self.weights[0]), self.biases.map(|own| ours(own[0]))).tensor(), self.is_reversed);
        let (call, states): (_, &[_]) = match self.cell {
            Cell::Lstm => (gates.apply(Lstm { reverse }), &["hidden", "cell"]),
            _ => (gates.apply(Gru { reverse }), &["hidden"]),
        };
        let call = call
            .bind("weight", ours(self.weights[1]).tensor())
            .bind_all("bias", self.biases.map(|own| ours(own[1]).tensor()));
        let call = states
            .iter()
            .zip(&self.first)
            .fold(call, |call, (state, first)| call.bind_all(&format!("initial_{state}"), first.map(Value::tensor)));
        let results = call.bind_all("lengths", self.lengths.map(Value::tensor)).finish();
        let y = self.x.shaped(results.get("y"), self.x.shape_with(2..3, [self.weights[1].size(1)]));
        [y].into_iter()
            .chain(states.iter().map(|state| self.x.shaped(results.get(state), self.state_shape())))
            .collect()
    }

    fn by_scan(&self) -> Result<Vec<Value<'g>>> {
        let (context, gates) = (self.x.context, self.x.linear(self.weights[0], self.biases.map(|own| own[0])));
        let lengths = self.lengths.unwrap_or_else(|| context.integer(gates.size(1)).expand(vec![gates.size(0)]));
        let is_step = context.range(&gates.size(1)).less(lengths.with_axis(1));
        let turned = |x: Value<'g>, axis| if self.is_reversed { reversed(x, axis) } else { x };
        let firsts =
            self.first.iter().map(|first| first.unwrap_or_else(|| gates.number(0.0).expand(self.state_shape())));
        let (lasts, stacked) =
            scan(&[(turned(gates, 1), 1), (turned(is_step, 1), 1)], firsts.collect(), |states, items| {
                let (is_step, next) = (items[1].with_axis(1), self.step(items[0], &states)?);
                let kept = next.iter().zip(&states).map(|(&new, &old)| is_step.choose(new, old));
                Ok((kept.collect(), vec![is_step.choose(next[0], gates.number(0.0))]))
            })?;
        Ok([turned(stacked[0], 0).moved(0, 1)].into_iter().chain(lasts).collect())
    }

    fn activate(&self, which: usize, x: Value<'g>) -> Result<Value<'g>> {
        let x = self.clip.map_or(x, |limit| x.map(|x| x.clamp(-limit, limit)));
        Ok(match &*self.activations[which].to_ascii_lowercase() {
            "sigmoid" => x.map(|x| x.sigmoid()),
            "tanh" => x.map(|x| x.tanh()),
            "relu" => x.map(|x| x.relu()),
            _ => bail!(
                Unsupported,
                "its activation is `{}`, and slotgrad has Sigmoid, Tanh and Relu there",
                self.activations[which]
            ),
        })
    }

    /// The next states, from the inputs' share of the gates.
    fn step(&self, gates: Value<'g>, states: &[Value<'g>]) -> Result<Vec<Value<'g>>> {
        let recurrent = |hidden: Value<'g>| hidden.linear(self.weights[1], self.biases.map(|own| own[1]));
        let (hidden, gate) = (states[0], |all: Value<'g>, count, which: i64| all.divide(1, count).at(1, which));
        Ok(match self.cell {
            Cell::Plain => vec![self.activate(0, gates + recurrent(hidden))?],
            Cell::Gru => {
                let both = gates + recurrent(hidden);
                let (update, reset) = (self.activate(0, gate(both, 3, 0))?, self.activate(0, gate(both, 3, 1))?);
                let of_state = if self.resets_last {
                    reset * gate(recurrent(hidden), 3, 2)
                } else {
                    gate(recurrent(reset * hidden), 3, 2)
                };
                let candidate = self.activate(1, gate(gates, 3, 2) + of_state)?;
                vec![candidate + update * (hidden - candidate)]
            }
            Cell::Lstm => {
                let both = gates + recurrent(hidden);
                let open = |which, cell: Value<'g>| {
                    self.activate(
                        0,
                        self.peepholes
                            .into_iter()
                            .fold(gate(both, 4, which), |own, all| own + cell * all.divide(0, 3).at(0, which)),
                    )
                };
                let cell =
                    open(2, states[1])? * states[1] + open(0, states[1])? * self.activate(1, gate(both, 4, 3))?;
                vec![open(1, cell)? * self.activate(2, cell)?, cell]
            }
        })
    }
}
