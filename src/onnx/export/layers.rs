//! Linear layers, norms, attention and recurrent layers, in the forms that runtimes have tuned code for.

use super::translation::NodeContext;
use super::writer::{Attribute, Name, Size, Writer, int};
use crate::ElementType;
use crate::ops::attention::Attention;
use crate::ops::extreme::TopK;
use crate::ops::fourier::Fourier;
use crate::ops::recurrent::{Gru, Lstm};
use crate::ops::{BatchNorm, GroupNorm, LayerNorm, Linear, RmsNorm};
use crate::task::Mode;

impl NodeContext<'_> {
    /// `None` if it is none of these.
    pub fn layer(self) -> Option<Vec<Name>> {
        let one = self.linear().or_else(|| self.norm()).or_else(|| self.attention());
        one.map(|y| vec![y]).or_else(|| self.recurrent()).or_else(|| self.ranking()).or_else(|| self.fourier())
    }

    fn linear(self) -> Option<Name> {
        let w = self.get::<Linear>().map(|_| self.w)?;
        if self.tensor("x").rank() == 2 {
            return Some(w.with("Gemm", &self.reads(), [("transB", int(1))]));
        }
        let y = w.op("MatMul", &[self.input("x"), w.transpose(self.input("weight"), &[1, 0])]);
        Some(self.maybe("bias").map_or(y, |bias| w.op("Add", &[y, bias])))
    }

    fn norm(self) -> Option<Name> {
        let w = self.w;
        let epsilon = |eps| [("epsilon", Attribute::Float(eps))];
        let or_all =
            |slot, value: f32, size: Size| self.maybe(slot).unwrap_or_else(|| w.expand(w.scalar(value), &[size]));
        if let Some(&LayerNorm { eps }) = self.get() {
            let weight = or_all("weight", 1.0, *self.sizes("x").last()?);
            return Some(w.with("LayerNormalization", &[self.input("x"), weight, self.input("bias")], epsilon(eps)));
        }
        if let Some(&RmsNorm { eps }) = self.get() {
            let mean = w.op("ReduceMean", &[w.op("Pow", &[self.input("x"), w.scalar(2f32)]), w.integers(&[-1])]);
            let y = w.op("Div", &[self.input("x"), w.op("Sqrt", &[w.op("Add", &[mean, w.scalar(eps)])])]);
            return Some(self.maybe("weight").map_or(y, |weight| w.op("Mul", &[y, weight])));
        }
        let batch = self.get::<BatchNorm>().filter(|own| own.mode != Some(Mode::Training));
        let (axis, eps) =
            batch.map(|own| (own.axis, own.eps)).or(self.get::<GroupNorm>().map(|own| (own.axis, own.eps)))?;
        // ONNX has the channels second.
        let (mut sizes, is_vector) = (self.sizes("x"), self.tensor("x").rank() == 1);
        let (channels, mut order) = (sizes[axis], Vec::from_iter(0..sizes.len()));
        order.swap(axis, usize::from(!is_vector));
        sizes.swap(axis, usize::from(!is_vector));
        let x = if is_vector { w.unsqueeze(self.input("x"), &[0]) } else { w.transpose(self.input("x"), &order) };
        let y = match self.get::<GroupNorm>() {
            None => {
                let inputs = [
                    x,
                    or_all("weight", 1.0, channels),
                    or_all("bias", 0.0, channels),
                    self.input("running_mean"),
                    self.input("running_variance"),
                ];
                w.with("BatchNormalization", &inputs, epsilon(eps))
            }
            Some(&GroupNorm { groups, .. }) => {
                let [ones, zeros] = [1f32, 0.0].map(|value| w.expand(w.scalar(value), &[Size::Fixed(groups)]));
                let grouped = w.op("Reshape", &[x, w.integers(&[0, groups as i64, -1])]);
                let y = w.reshape_to(w.with("InstanceNormalization", &[grouped, ones, zeros], epsilon(eps)), &sizes);
                let affine = |y, (slot, operator)| {
                    self.maybe(slot)
                        .map_or(y, |own| w.op(operator, &[y, w.unsqueeze(own, &Vec::from_iter(1..sizes.len() - 1))]))
                };
                [("weight", "Mul"), ("bias", "Add")].into_iter().fold(y, affine)
            }
        };
        Some(if is_vector { w.op("Squeeze", &[y, w.axes(&[0])]) } else { w.transpose(y, &order) })
    }

    fn attention(self) -> Option<Name> {
        let attention = self.get::<Attention>()?;
        let (w, q, hidden) = (self.w, self.sizes("q"), self.w.scalar(f32::NEG_INFINITY));
        let members = self.tensor("q").sizes()[1] / self.tensor("k").sizes()[1].max(1);
        if members != 1 && ["q", "k"].iter().any(|slot| self.of.varies(self.all(slot)[0], 1)) {
            return None;
        }
        let [k, v] = ["k", "v"].map(|slot| match (members, self.sizes(slot)) {
            (1, _) => self.input(slot),
            (_, own) => {
                let repeated = w.expand(
                    w.unsqueeze(self.input(slot), &[2]),
                    &[own[0], own[1], Size::Fixed(members), own[2], own[3]],
                );
                w.reshape_to(repeated, &[own[0], q[1], own[2], own[3]])
            }
        });
        let scale = match (attention.scale, q[3]) {
            (Some(scale), _) => w.scalar(scale),
            (None, Size::Fixed(depth)) => w.scalar(attention.scale_at(depth)),
            (None, depth) => w.op("Pow", &[w.cast(w.number(depth), ElementType::F32), w.scalar(-0.5f32)]),
        };
        let scores = w.op("Mul", &[w.op("MatMul", &[self.input("q"), w.transpose(k, &[0, 1, 3, 2])]), scale]);
        let earlier = attention
            .causal
            .then(|| w.op("LessOrEqual", &[w.range(self.sizes("k")[2]), w.unsqueeze(w.range(q[2]), &[1])]));
        let mask =
            self.maybe("mask").map(|own| w.compact(own)).into_iter().chain(earlier).reduce(|a, b| w.op("And", &[a, b]));
        let scores = mask.map_or(scores, |mask| w.op("Where", &[mask, scores, hidden]));
        let scores = self.maybe("bias").map_or(scores, |bias| w.op("Add", &[scores, w.compact(bias)]));
        let mut probabilities = w.with("Softmax", &[scores], [("axis", int(-1))]);
        if self.maybe("mask").or(self.maybe("bias")).is_some() {
            // A query that sees no key gives zeros.
            probabilities = w.op("Where", &[w.op("IsNaN", &[probabilities]), w.scalar(0f32), probabilities]);
        }
        Some(w.op("MatMul", &[probabilities, v]))
    }

    /// ONNX's layers have the linear layer of the inputs in them. Where the gates come from anything else, that is the identity.
    fn recurrent(self) -> Option<Vec<Name>> {
        let lstm = self
            .get::<Lstm>()
            .map(|own| ("LSTM", own.reverse, &[0, 3, 1, 2][..], &["initial_hidden", "initial_cell"][..]));
        let (operator, reverse, order, states) =
            lstm.or(self.get::<Gru>().map(|own| ("GRU", own.reverse, &[1, 0, 2][..], &["initial_hidden"][..])))?;
        let projection = self.of.graph.producer(self.all("gates")[0]).map(|node| NodeContext { node, ..self });
        let projection = projection.filter(|own| own.is::<Linear>());
        let (w, [Size::Fixed(gates), Size::Fixed(units)]) = (self.w, <[_; 2]>::try_from(self.sizes("weight")).ok()?)
        else {
            return None;
        };
        let identity = || {
            let range = w.range(Size::Fixed(gates));
            w.cast(w.op("Equal", &[range, w.unsqueeze(range, &[1])]), ElementType::F32)
        };
        let rows = w.integers(&Vec::from_iter(
            order.iter().flat_map(|gate| (0..units).map(move |unit| (gate * units + unit) as i64)),
        ));
        let theirs = |all: Name| w.unsqueeze(w.op("Gather", &[all, rows]), &[0]);
        let biases = [projection.and_then(|own| own.maybe("bias")), self.maybe("bias")]
            .map(|own| theirs(own.unwrap_or_else(|| w.expand(w.scalar(0f32), &[Size::Fixed(gates)]))));
        let mut inputs = vec![
            w.transpose(projection.map_or(self.input("gates"), |own| own.input("x")), &[1, 0, 2]),
            theirs(projection.map_or_else(identity, |own| own.input("weight"))),
            theirs(self.input("weight")),
            w.with("Concat", &biases, [("axis", int(1))]),
            self.maybe("lengths").map_or(Writer::ABSENT, |own| w.cast(own, ElementType::I32)),
        ];
        inputs.extend(states.iter().map(|slot| self.maybe(slot).map_or(Writer::ABSENT, |own| w.unsqueeze(own, &[0]))));
        let attributes =
            [("hidden_size", int(units)), ("direction", Attribute::Text(if reverse { "reverse" } else { "forward" }))];
        let attributes = attributes.into_iter().chain((operator == "GRU").then(|| ("linear_before_reset", int(1))));
        let results = w.several(operator, &inputs, attributes, 1 + states.len());
        let y = w.transpose(w.op("Squeeze", &[results[0], w.axes(&[1])]), &[1, 0, 2]);
        // For a sequence without steps, ONNX's layers lose the first state.
        let lasts = results[1..].iter().zip(states).map(|(&last, slot)| {
            let last = w.op("Squeeze", &[last, w.axes(&[0])]);
            self.maybe("lengths").zip(self.maybe(slot)).map_or(last, |(lengths, first)| {
                w.op("Where", &[w.unsqueeze(w.op("Equal", &[lengths, w.scalar(0i64)]), &[1]), first, last])
            })
        });
        Some([y].into_iter().chain(lasts).collect())
    }

    fn ranking(self) -> Option<Vec<Name>> {
        let &TopK { axis, smallest } = self.get()?;
        Some(self.w.several(
            "TopK",
            &[self.input("x"), self.w.shape(&self.sizes("k"))],
            [("axis", int(axis)), ("largest", int(!smallest))],
            2,
        ))
    }

    /// Few runtimes have ONNX's transform, so one of a fixed length is written as its definition.
    fn fourier(self) -> Option<Vec<Name>> {
        let (w, sizes) = self.get::<Fourier>().map(|_| (self.w, self.sizes("real")))?;
        let (length @ Size::Computed(_), others) = sizes.split_last()? else { return None };
        let parts = ["real", "imaginary"]
            .map(|slot| w.reshape_to(self.input(slot), &[w.product(others), *length, Size::Fixed(1)]));
        let spectrum = w.with("DFT", &[w.with("Concat", &parts, [("axis", int(2))])], [("axis", int(1))]);
        Some(Vec::from(
            [0i64, 1]
                .map(|part| w.reshape_to(w.with("Gather", &[spectrum, w.scalar(part)], [("axis", int(2))]), &sizes)),
        ))
    }
}
