//! The oracle's operators that are compositions here, as calls of the typed layers.

use slotgrad::ops::{Activation, MultiHead, Recurrence};
use slotgrad::prelude::*;
use slotgrad::{AnyTensor, Element, Shape};

use crate::case::Node;
use crate::model::Model;

axes!(Batch, Head, Query, Key, Seq, Channel, Embed, Hidden);

impl<'g> Model<'g> {
    pub fn optional<S: Shape, E: Element>(&mut self, node: &Node, position: usize) -> Option<Tensor<'g, S, E>> {
        node.input(position).map(|name| self.value(name).typed())
    }

    fn tensor<S: Shape>(&mut self, node: &Node, position: usize, _axes: S) -> Tensor<'g, S> {
        self.optional(node, position).expect("the input is given")
    }

    /// Notes that the node's layer holds the inputs from `first` on in the weights listed for each.
    pub fn hold(&mut self, node: &Node, first: usize, weights: &[&[&str]]) {
        for (position, names) in (first..).zip(weights) {
            let names = names.iter().map(|name| format!("{}.{name}", node.out[0])).collect();
            self.holders.extend(node.input(position).map(|value| (value.to_owned(), names)));
        }
    }

    pub fn given_sizes(&self, node: &Node, position: usize) -> &'g [usize] {
        &self.case.given(node.input(position).expect("the input is given")).sizes
    }

    /// `None` if the node is no layer.
    pub fn layer(&mut self, node: &Node) -> Option<Vec<AnyTensor<'g>>> {
        Some(match node.op.as_str() {
            "dense" => self.dense(node),
            "conv1d" => vec![self.conv1d(node)],
            "lstm" | "gru" => self.recurrent(node),
            "multi_head_attention" | "grouped_attention" => vec![self.multi_head(node)],
            "rotary" => {
                let positions: Tensor<(Batch, Seq), i64> = self.optional(node, 1).expect("the positions are given");
                vec![self.tensor(node, 0, (Batch, Head, Seq, Embed)).rotary(positions, node.attrs.get("base")).erase()]
            }
            "layer_norm_over" => {
                self.hold(node, 1, &[&["weight"], &["bias"]]);
                let x = self.tensor(node, 0, (Batch, Channel, Seq, Embed));
                vec![x.layer_norm(&node.out[0], Norm::new((Seq, Channel))).erase()]
            }
            _ => return self.method(node),
        })
    }

    fn dense(&mut self, node: &Node) -> Vec<AnyTensor<'g>> {
        self.hold(node, 1, &[&["weight"], &["bias"]]);
        let activation = match node.attrs.get::<String>("activation").as_str() {
            "relu" => Activation::Relu,
            "sigmoid" => Activation::Sigmoid,
            "tanh" => Activation::Tanh,
            "gelu" => Activation::Gelu,
            "silu" => Activation::Silu,
            other => panic!("there is no activation `{other}`"),
        };
        let dense = Dense::new(Hidden.of(self.given_sizes(node, 1)[0])).activation(activation);
        let dense = dense.l1_penalty(node.attrs.get("l1")).l2_penalty(node.attrs.get("l2"));
        vec![self.tensor(node, 0, (Batch, Embed)).linear(&node.out[0], dense).erase(), self.g.penalty().erase()]
    }

    fn conv1d(&mut self, node: &Node) -> AnyTensor<'g> {
        self.hold(node, 1, &[&["weight"], &["bias"]]);
        let (weight, setting) = (self.given_sizes(node, 1), |key| node.attrs.get::<usize>(key));
        let filters = Filters::new(Channel.of(weight[0])).groups(setting("groups")).bias(node.input(2).is_some());
        let window = Window::new((Seq,), weight[2])
            .stride(setting("stride"))
            .padding(setting("padding"))
            .dilation(setting("dilation"));
        self.tensor(node, 0, (Batch, Channel, Seq)).conv1d(&node.out[0], filters, window).erase()
    }

    fn recurrent(&mut self, node: &Node) -> Vec<AnyTensor<'g>> {
        let suffix = if node.attrs.get("reverse") { "_l0_reverse" } else { "_l0" };
        for (position, stem) in (1..).zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"]) {
            self.hold(node, position, &[&[&format!("{stem}{suffix}")]]);
        }
        let (x, units) = (self.tensor(node, 0, (Batch, Seq, Embed)), Hidden.of(self.given_sizes(node, 2)[1]));
        let mut options = Recurrence::new(units).bias(node.input(3).is_some()).reverse(node.attrs.get("reverse"));
        options = self.optional::<_, i64>(node, 5).map_or(options, |lengths| options.lengths(lengths));
        options = self.optional(node, 6).map_or(options, |hidden| options.initial_hidden(hidden));
        options = self.optional(node, 7).map_or(options, |cell| options.initial_cell(cell));
        if node.op == "gru" {
            let (y, hidden) = x.gru(&node.out[0], Seq, options);
            return vec![y.erase(), hidden.erase()];
        }
        let (y, hidden, cell) = x.lstm(&node.out[0], Seq, options);
        vec![y.erase(), hidden.erase(), cell.erase()]
    }

    fn multi_head(&mut self, node: &Node) -> AnyTensor<'g> {
        self.hold(node, 3, &[&["query.weight"], &["key.weight"], &["value.weight"], &["output.weight"]]);
        self.hold(
            node,
            7,
            &[&["query.bias", "key.bias", "value.bias"], &["output.bias"], &["key_bias"], &["value_bias"]],
        );
        let (a, x) = (&node.attrs, self.tensor(node, 0, (Batch, Query, Embed)));
        let [keys, values] = [1, 2].map(|position| self.tensor(node, position, (Batch, Key, Hidden)));
        macro_rules! attend {
            ($over:expr) => {{
                let over = $over.causal(a.or("causal", false));
                let mut options = MultiHead::new(Head.of(a.get("heads")), over).bias(node.input(7).is_some());
                options = options.key_value_bias(node.input(9).is_some()).zero_attention(a.or("add_zero_attn", false));
                options = a.maybe("kv_heads").map_or(options, |heads| options.key_value_heads(heads));
                options = a.maybe("base").map_or(options, |base| options.rotary(base));
                x.multi_head_attention(&node.out[0], keys, values, options).erase()
            }};
        }
        match (self.optional::<(Batch, Key), bool>(node, 11), self.optional::<(Query, Key), f32>(node, 12)) {
            (None, None) => attend!(Attend::over(Key)),
            (Some(mask), None) => attend!(Attend::over(Key).mask(mask)),
            (None, Some(bias)) => attend!(Attend::over(Key).bias(bias)),
            // The layer matches axes by name, whatever their order.
            (Some(mask), Some(bias)) => attend!(Attend::over(Key).mask(mask).bias(bias.permute((Key, Query)))),
        }
    }
}
