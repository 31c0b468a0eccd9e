//! The oracle's operators, as calls of the registry's.

use serde_json::{Value, json};
use slotgrad::axis::AnyShape;
use slotgrad::task::Role;
use slotgrad::{AnyTensor, ElementType, Init};

use crate::case::Node;
use crate::model::{Model, sizes};

const NONE: Value = Value::Null;

/// The sizes to which NumPy would broadcast `shapes`. Where they conflict, the library must refuse the broadcast.
fn common(shapes: &[Vec<usize>]) -> Vec<usize> {
    let rank = shapes.iter().map(Vec::len).max().unwrap_or(0);
    let size = |from_end: usize| {
        shapes.iter().filter_map(|shape| shape.iter().rev().nth(from_end)).copied().find(|&size| size != 1)
    };
    (0..rank).rev().map(|from_end| size(from_end).unwrap_or(1)).collect()
}

impl<'g> Model<'g> {
    /// Calls an operator with `inputs` in its slots, in their order, and with `to` in its size slot.
    fn call(
        &self,
        name: &str,
        attributes: Value,
        inputs: &[Option<AnyTensor<'g>>],
        to: &[usize],
    ) -> Vec<AnyTensor<'g>> {
        let operator =
            self.registry.operator(name, &attributes.to_string()).expect("the attributes are the operator's");
        let (slots, mut call, mut inputs) = (operator.signature().slots(), self.g.apply(operator), inputs.iter());
        for slot in slots {
            call = match slot.role() {
                Role::Size => call.bind_sizes(slot.name(), to),
                Role::Input if name == "concat" => call.bind_all(slot.name(), inputs.by_ref().flatten().copied()),
                Role::Input | Role::Weight | Role::State => {
                    call.bind_all(slot.name(), inputs.next().copied().flatten())
                }
                _ => call,
            };
        }
        assert!(inputs.all(Option::is_none), "`{name}` has too few slots");
        let results = call.finish();
        slots.iter().filter(|slot| slot.role() == Role::Output).flat_map(|slot| results.get_all(slot.name())).collect()
    }

    fn reshape(&self, x: AnyTensor<'g>, to: &[usize]) -> AnyTensor<'g> {
        if sizes(x) == to { x } else { self.call("reshape", NONE, &[Some(x)], to)[0] }
    }

    fn broadcast(&self, x: AnyTensor<'g>, to: &[usize]) -> AnyTensor<'g> {
        let axes = Vec::from_iter(to.len().saturating_sub(sizes(x).len())..to.len());
        if sizes(x) == to { x } else { self.call("broadcast", json!({ "axes": axes }), &[Some(x)], to)[0] }
    }

    /// Broadcasts all but the last `kept` axes of `inputs` against each other.
    fn aligned(&self, inputs: &[Option<AnyTensor<'g>>], kept: usize) -> Vec<Option<AnyTensor<'g>>> {
        let cut = |x: &AnyTensor| sizes(*x).len().saturating_sub(kept);
        let leading = common(&Vec::from_iter(inputs.iter().flatten().map(|x| sizes(*x)[..cut(x)].to_vec())));
        inputs.iter().map(|x| x.map(|x| self.broadcast(x, &[&leading, &sizes(x)[cut(&x)..]].concat()))).collect()
    }

    pub fn operator(&mut self, node: &Node) -> Vec<AnyTensor<'g>> {
        let inputs = Vec::from_iter(node.inputs.iter().map(|name| name.as_ref().map(|name| self.value(name))));
        let (op, a, x) = (node.op.as_str(), &node.attrs, inputs.first().copied().flatten());
        let shape = x.map(sizes).unwrap_or_default();
        let sized = |name, attributes, to: &[usize]| self.call(name, attributes, &inputs, to);
        let plain = |name, attributes| sized(name, attributes, &[]);
        let elementwise = |name| self.call(name, NONE, &self.aligned(&inputs, 0), &[]);
        let pair = |key, default: usize| a.or(key, [default; 2]);
        let (along, list) = (|| json!({ "axis": a.get::<usize>("dim") }), |key| a.get::<Vec<usize>>(key));
        let reduction = a.or("reduction", "mean".to_owned());
        match op {
            "relu" | "sigmoid" | "tanh" | "exp" | "log" | "sqrt" | "rsqrt" | "sin" | "cos" | "abs" | "neg" | "silu"
            | "erf" | "detach" | "linear" | "embedding" | "combine" | "replicate" | "reduction" => plain(op, NONE),
            "identity" => plain("rename", NONE),
            "dropout" => plain(op, json!({ "probability": 0.0 })),
            "gelu" => plain(
                if a.maybe::<String>("approximate").is_some_and(|kind| kind == "tanh") { "gelu_tanh" } else { op },
                NONE,
            ),
            "elu" => plain(op, json!({ "alpha": a.or("alpha", 1.0) })),
            "leaky_relu" => plain(op, json!({ "slope": a.or("negative_slope", 0.01) })),
            "softplus" => plain(op, json!({ "beta": a.or("beta", 1.0) })),
            "clamp" => plain(
                op,
                json!({ "min": a.or("min", json!({ "$float": "-inf" })), "max": a.or("max", json!({ "$float": "inf" })) }),
            ),
            "add_scalar" | "sub_scalar" | "mul_scalar" | "div_scalar" | "pow_scalar" => {
                plain(op, json!({ "value": a.get::<f64>("value") }))
            }
            "add" | "sub" | "mul" | "div" | "maximum" | "minimum" | "pow" => elementwise(op),
            "gt" => elementwise("greater"),
            "lt" => elementwise("less"),
            "ge" => elementwise("greater_or_equal"),
            "le" => elementwise("less_or_equal"),
            "eq" => elementwise("equal"),
            "ne" => elementwise("not_equal"),
            "logical_and" | "logical_or" | "logical_not" => elementwise(&op["logical_".len()..]),
            "where" => elementwise("select"),
            "cast" => self.call(
                op,
                json!({ "to": "f32" }),
                &[Some(plain(op, json!({ "to": a.get::<String>("through") }))[0])],
                &[],
            ),

            "matmul" => self.call(op, NONE, &self.aligned(&inputs, 2), &[]),
            "conv2d" | "conv_transpose2d" => {
                let mut attributes = json!({ "stride": pair("stride", 1), "padding": pair("padding", 0), "dilation": pair("dilation", 1), "groups": a.or("groups", 1) });
                if op == "conv_transpose2d" {
                    attributes["output_padding"] = json!(pair("output_padding", 0));
                }
                plain(op, attributes)
            }
            "max_pool2d" | "avg_pool2d" => {
                let size: [usize; 2] = a.get("kernel_size");
                let mut attributes = json!({ "size": size, "stride": a.or("stride", size), "padding": pair("padding", 0), "ceil_mode": a.or("ceil_mode", false) });
                match op {
                    "max_pool2d" => attributes["dilation"] = json!(pair("dilation", 1)),
                    _ => attributes["count_padding"] = json!(a.or("count_include_pad", true)),
                }
                plain(op, attributes)
            }
            "adaptive_max_pool2d" | "adaptive_avg_pool2d" => sized(op, NONE, &list("output_size")),
            "upsample_nearest2d" => sized("resize_nearest", NONE, &[0, 1].map(|at| shape[2 + at] * list("scale")[at])),
            "interpolate" if a.get::<String>("mode") == "nearest" => sized("resize_nearest", NONE, &list("size")),
            "interpolate" => {
                sized("resize_bilinear", json!({ "align_corners": a.or("align_corners", false) }), &list("size"))
            }

            "softmax" | "log_softmax" | "argmax" | "argmin" | "concat" | "gather" | "scatter_add" | "repartition" => {
                plain(op, along())
            }
            "cumsum" => plain("cumulative_sum", along()),
            "layer_norm" => {
                let (leading, normalised) = shape.split_at(shape.len() - a.or("axes", 1));
                let width = [normalised.iter().product()];
                let mut flat =
                    Vec::from_iter(inputs[1..].iter().map(|weight| weight.map(|weight| self.reshape(weight, &width))));
                flat.insert(0, x.map(|x| self.reshape(x, &[leading, &width].concat())));
                vec![self.reshape(self.call(op, json!({ "eps": a.or("eps", 1e-5) }), &flat, &[])[0], &shape)]
            }
            "rms_norm" => plain(op, json!({ "eps": a.or("eps", 1e-6) })),
            "group_norm" => plain(op, json!({ "groups": a.get::<usize>("groups"), "eps": a.or("eps", 1e-5) })),
            "batch_norm" => {
                let mode = (!a.get::<bool>("training")).then_some("evaluation");
                plain(op, json!({ "momentum": a.or("momentum", 0.1), "eps": a.or("eps", 1e-5), "mode": mode }))
            }

            "reshape" => sized(op, NONE, &list("shape")),
            "flatten" => plain(op, json!({ "first": a.get::<usize>("start"), "last": a.get::<usize>("end") })),
            "unflatten" => sized(op, along(), &[a.get("outer")]),
            "permute" => plain(op, json!({ "order": list("dims") })),
            "flip" => plain("reverse", json!({ "axes": list("dims") })),
            "narrow" => sized(
                "slice",
                json!({ "axis": a.get::<usize>("dim"), "start": a.get::<usize>("start") }),
                &[a.get("length")],
            ),
            "trim" => plain(
                op,
                json!({ "axis": a.get::<usize>("dim"), "start": a.get::<i64>("start"), "end": a.get::<usize>("end") }),
            ),
            "split" => plain(op, json!({ "axis": a.get::<usize>("dim"), "sizes": list("sizes") })),
            "broadcast_to" => Vec::from_iter(x.map(|x| self.broadcast(x, &list("shape")))),
            "pad" => {
                // PyTorch lists the amounts from the last axis on.
                let mut amounts = Vec::from_iter(list("pad").chunks(2).map(<[_]>::to_vec));
                amounts.resize(shape.len(), vec![0, 0]);
                amounts.reverse();
                let padding = a.maybe("mode").unwrap_or_else(|| json!({ "constant": a.or("value", 0.0) }));
                plain(op, json!({ "amounts": amounts, "padding": padding }))
            }
            "topk" => sized(
                "top_k",
                json!({ "axis": a.get::<usize>("dim"), "smallest": !a.or("largest", true) }),
                &[a.get("k")],
            ),
            "sum" | "mean" | "amax" | "amin" => {
                let y = plain(op.trim_start_matches('a'), json!({ "axes": list("dims") }))[0];
                let kept = Vec::from_iter(
                    (0..shape.len()).map(|axis| if list("dims").contains(&axis) { 1 } else { shape[axis] }),
                );
                vec![if a.or("keepdim", false) { self.reshape(y, &kept) } else { y }]
            }
            "embedding_bag" => plain(op, json!({ "mean": a.get::<String>("mode") == "mean" })),
            "one_hot" => sized(op, NONE, &[a.get("classes")]),
            "arange" => sized(op, NONE, &[a.get("end")]),
            "numel" => self.call("count", NONE, &[], &shape),

            "attention" => {
                let keys = inputs[1].map(sizes).unwrap_or_default();
                let extra = inputs
                    .get(3)
                    .copied()
                    .flatten()
                    .map(|extra| self.broadcast(extra, &[&shape[..3], &keys[2..3]].concat()));
                let slots =
                    [inputs[0], inputs[1], inputs[2], extra.filter(|extra| !is_float(extra)), extra.filter(is_float)];
                self.call(op, json!({ "causal": a.or("causal", false), "scale": a.maybe::<f64>("scale") }), &slots, &[])
            }
            "cached_attention" => {
                let [keys, values] = [1, 2].map(|at| inputs[at].map(sizes).unwrap_or_default());
                let state = |name: &str, sizes: &[usize]| Some(self.g.state(name, sizes, Init::constant(1.0)).into());
                let room = keys[2] + 2;
                let [all_keys, all_values] = [("keys", &keys), ("values", &values)]
                    .map(|(name, own)| state(name, &[own[0], own[1], room, own[3]]));
                let (first, held) = (Some(self.g.constant((), &[0i64]).erase()), state("held", &[keys[0], room]));
                self.call(op, json!({}), &[inputs[0], inputs[1], inputs[2], first, all_keys, all_values, held], &[])
            }
            "cross_entropy" => {
                let mut attributes = json!({ "smoothing": a.or("label_smoothing", 0.0), "reduction": reduction });
                if inputs[1].as_ref().is_some_and(is_float) {
                    return plain("soft_cross_entropy", attributes);
                }
                attributes["ignored"] = json!(a.or("ignore_index", -100));
                plain(op, attributes)
            }
            "mse_loss" | "l1_loss" | "binary_cross_entropy" | "binary_cross_entropy_with_logits" => {
                plain(op, json!({ "reduction": reduction }))
            }
            "huber_loss" => plain(op, json!({ "delta": a.or("delta", 1.0), "reduction": reduction })),
            "kl_div" => plain("kl_divergence", json!({ "reduction": reduction })),
            "lstm_recurrence" | "gru_recurrence" => {
                plain(op.trim_end_matches("_recurrence"), json!({ "reverse": a.get::<bool>("reverse") }))
            }
            "gradients" => {
                let (count, tensor) =
                    (a.get("outputs"), |at: usize| inputs[at].expect("it is given").with_axes(AnyShape));
                let terms = (0..count).map(|at| (tensor(at) * tensor(count + at)).sum_all());
                let total = terms.reduce(|sum, term| sum + term).expect("there is an output");
                // Declaring a weight again gives the weight itself, where `with_axes` would give a view of it.
                let weight = |name: &String| {
                    self.g.shared(|| self.g.weight(name, &self.case.given(name).sizes[..], Init::zeros()))
                };
                let xs = node.inputs[2 * count..].iter().flatten().map(weight);
                xs.map(|x| total.gradient(x).expect("the outputs depend on it").erase()).collect()
            }
            _ => panic!("`{op}` has no translation"),
        }
    }
}

fn is_float(tensor: &AnyTensor<'_>) -> bool {
    tensor.tensor_type().is_some_and(|own| own.element() == ElementType::F32)
}
