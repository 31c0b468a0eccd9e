//! The operators of `methods.py`, as calls of the typed methods.

use slotgrad::ops::{Combine, Interpolation, Outside, Sampling};
use slotgrad::prelude::*;
use slotgrad::{AnyTensor, Element, Shape};

use crate::case::Node;
use crate::model::Model;

axes!(A, B, C, D, H, W);

type Cube<'g, E = f32> = Tensor<'g, (A, B, C), E>;

/// A window with the settings of a node, where `$list` makes a setting of its list of numbers.
macro_rules! window {
    ($node:ident, $axes:expr, $size:expr, $list:expr) => {{
        let (a, list) = (&$node.attrs, $list);
        let setting = |key, default: usize| list(a.or(key, vec![default; 3]));
        Window::new($axes, list($size))
            .stride(setting("stride", 1))
            .padding(setting("padding", 0))
            .dilation(setting("dilation", 1))
            .output_padding(setting("output_padding", 0))
            .ceil_mode(a.or("ceil_mode", false))
            .count_padding(a.or("count_include_pad", true))
    }};
}

impl<'g> Model<'g> {
    fn typed<S: Shape, E: Element>(&mut self, node: &Node, position: usize) -> Tensor<'g, S, E> {
        self.optional(node, position).expect("the input is given")
    }

    /// `None` if the node is none of these.
    pub fn method(&mut self, node: &Node) -> Option<Vec<AnyTensor<'g>>> {
        let one = self.function(node).or_else(|| self.along_axes(node)).or_else(|| self.spatial(node));
        one.or_else(|| self.loss(node)).map(|y| vec![y]).or_else(|| self.several(node))
    }

    fn function(&mut self, node: &Node) -> Option<AnyTensor<'g>> {
        let setting = |key| node.attrs.get::<f32>(key);
        let mut x = |position| -> Cube<'g> { self.typed(node, position) };
        let y = match node.op.as_str() {
            "log1p" => x(0).log1p(),
            "expm1" => x(0).expm1(),
            "tan" => x(0).tan(),
            "asin" => x(0).asin(),
            "acos" => x(0).acos(),
            "atan" => x(0).atan(),
            "sinh" => x(0).sinh(),
            "cosh" => x(0).cosh(),
            "asinh" => x(0).asinh(),
            "acosh" => x(0).acosh(),
            "atanh" => x(0).atanh(),
            "atan2" => x(0).atan2(x(1)),
            "log2" => x(0).log2(),
            "log10" => x(0).log10(),
            "remainder" => x(0).remainder(x(1)),
            "fmod" => x(0).fmod(x(1)),
            "floor_divide" => x(0).floor_divide(x(1)) * x(0),
            "floor" => x(0).floor() * x(0),
            "ceil" => x(0).ceil() * x(0),
            "round" => x(0).round() * x(0),
            "trunc" => x(0).trunc() * x(0),
            "sign" => x(0).sign() * x(0),
            "selu" => x(0).selu(),
            "celu" => x(0).celu(setting("alpha")),
            "mish" => x(0).mish(),
            "hardsigmoid" => x(0).hard_sigmoid(),
            "hardswish" => x(0).hard_swish(),
            "softsign" => x(0).softsign(),
            "logsigmoid" => x(0).log_sigmoid(),
            "hardshrink" => x(0).hard_shrink(setting("lambd")),
            "softshrink" => x(0).soft_shrink(setting("lambd")),
            "threshold" => x(0).threshold(setting("threshold"), setting("value")),
            "glu" => x(0).glu(B),
            "cumprod" => x(0).cumulative_prod(B),
            "normalize" => x(0).normalize(B),
            "tile" => x(0).tile(B, node.attrs.get("times")),
            "repeat_each" => x(0).repeat_each(B, node.attrs.get("times")),
            "assume" => {
                // Only the import of ONNX makes this operator.
                let (x, always) = (x(0), slotgrad::Registry::builtin().operator("assume", r#"{"formula": [[[], 1]]}"#));
                x.graph().apply(always.unwrap()).bind("x", x).bind_sizes("sizes", ()).finish().get("y").typed()
            }
            "roll" => x(0).roll(B, node.attrs.get("shift")),
            "step_by" => x(0).skip(B, 1).step_by(B, node.attrs.get("step")),
            "tril" => x(0).lower_triangle((A, C), node.attrs.get("offset")),
            "triu" => x(0).upper_triangle((B, C), node.attrs.get("offset")),
            "cholesky" => x(0).cholesky(),
            _ => return None,
        };
        Some(y.erase())
    }

    fn along_axes(&mut self, node: &Node) -> Option<AnyTensor<'g>> {
        let (a, mut x) = (&node.attrs, |position| -> Cube<'g> { self.typed(node, position) });
        Some(match node.op.as_str() {
            "prod" => x(0).prod((A, C)).erase(),
            "var" => x(0).var((A, C), a.get("correction")).erase(),
            "std" => x(0).std(B, a.get("correction")).erase(),
            "logsumexp" => x(0).logsumexp((A, C)).erase(),
            "norm" => x(0).norm(B, a.get::<String>("p").parse().expect("a number")).erase(),
            "cosine_similarity" => x(0).cosine_similarity(B, x(1)).erase(),
            "stack" => x(0).stack(D, [x(1), x(2)]).erase(),
            "diagonal" => x(0).diagonal((C, A), a.get("offset")).erase(),
            "diag_embed" => x(0).diagonal_matrix(B, D).erase(),
            "index_select" => x(0).index_select(B, self.typed::<(D,), i64>(node, 1)).erase(),
            "irfft" => x(0).irfft(x(1), B, D.of(a.get("n"))).erase(),
            "solve_triangular" if a.get("upper") => x(0).solve_upper_triangular(x(1).rename(C, D)).erase(),
            "solve_triangular" => x(0).solve_lower_triangular(x(1).rename(C, D)).erase(),
            "scatter" | "scatter_reduce" => {
                let (own, values, indices): (_, _, Cube<i64>) = (x(0), x(2), self.typed(node, 1));
                let combine = match a.maybe::<String>("reduce").as_deref() {
                    None => return Some(own.scatter(B, indices, values).erase()),
                    Some("sum") => Combine::Sum,
                    Some("mean") => Combine::Mean,
                    Some("prod") => Combine::Product,
                    Some("amax") => Combine::Max,
                    Some(_) => Combine::Min,
                };
                own.scatter_reduce(B, indices, values, combine).erase()
            }
            "contract" => {
                let (left, right) = (x(0), x(1).with_axes((D, C, A)));
                match a.get::<String>("result").as_str() {
                    "abd" => left.contract(right, (A, B, D)).erase(),
                    "db" => left.contract(right, (D, B)).erase(),
                    "cb" => left.contract(right, (C, B)).erase(),
                    "dcba" => left.contract(right, (D, C, B, A)).erase(),
                    _ => left.contract(right, ()).erase(),
                }
            }
            _ => return None,
        })
    }

    fn spatial(&mut self, node: &Node) -> Option<AnyTensor<'g>> {
        let (a, op, name) = (&node.attrs, node.op.as_str(), &node.out[0]);
        let is_layer = ["prelu", "instance_norm", "conv3d", "conv_transpose1d", "conv_transpose3d"].contains(&op);
        if is_layer {
            self.hold(node, 1, &[&["weight"], &["bias"]]);
        }
        let weight = if is_layer { self.given_sizes(node, 1) } else { &[] };
        let size = || a.or("kernel_size", weight.get(2..).unwrap_or_default().to_vec());
        let (groups, to) = (a.or("groups", 1), |axis: usize| a.get::<Vec<usize>>("output_size")[axis]);
        let filters = |count| Filters::new(B.of(count)).groups(groups).bias(node.input(2).is_some());
        let line = || window!(node, (C,), size(), |all: Vec<usize>| all[0]);
        let block = || window!(node, (D, H, W), size(), |all: Vec<usize>| [all[0], all[1], all[2]]);
        let volume = |model: &mut Self| model.typed::<(A, B, D, H, W), f32>(node, 0);
        let image = |model: &mut Self| model.typed::<(A, B, H, W), f32>(node, 0);
        let signal = |model: &mut Self| -> Cube<'g> { model.typed(node, 0) };
        Some(match op {
            "prelu" => signal(self).prelu(name, B).erase(),
            "instance_norm" => signal(self).instance_norm(name, B).erase(),
            "conv3d" => volume(self).conv3d(name, filters(weight[0]), block()).erase(),
            "conv_transpose1d" => signal(self).conv_transpose1d(name, filters(weight[1] * groups), line()).erase(),
            "conv_transpose3d" => volume(self).conv_transpose3d(name, filters(weight[1] * groups), block()).erase(),
            "max_pool1d" => signal(self).max_pool1d(line()).erase(),
            "avg_pool1d" => signal(self).avg_pool1d(line()).erase(),
            "max_pool3d" => volume(self).max_pool3d(block()).erase(),
            "avg_pool3d" => volume(self).avg_pool3d(block()).erase(),
            "adaptive_max_pool1d" => signal(self).adaptive_max_pool1d(C.of(to(0))).erase(),
            "adaptive_avg_pool1d" => signal(self).adaptive_avg_pool1d(C.of(to(0))).erase(),
            "adaptive_max_pool3d" => volume(self).adaptive_max_pool3d((D.of(to(0)), H.of(to(1)), W.of(to(2)))).erase(),
            "adaptive_avg_pool3d" => volume(self).adaptive_avg_pool3d((D.of(to(0)), H.of(to(1)), W.of(to(2)))).erase(),
            "pixel_shuffle" => image(self).pixel_shuffle((H, W), a.get("upscale_factor")).erase(),
            "pixel_unshuffle" => image(self).pixel_unshuffle((H, W), a.get("downscale_factor")).erase(),
            "grid_sample" => {
                let interpolation = match a.get::<String>("mode").as_str() {
                    "nearest" => Interpolation::Nearest,
                    "bilinear" => Interpolation::Linear,
                    _ => Interpolation::Cubic,
                };
                let outside = match a.get::<String>("padding_mode").as_str() {
                    "zeros" => Outside::Zeros,
                    "border" => Outside::Border,
                    _ => Outside::Reflection,
                };
                let sampling = Sampling::new((H, W)).interpolation(interpolation).outside(outside);
                let grid = self.typed::<(A, H, W, C), f32>(node, 1);
                image(self).grid_sample(sampling.align_corners(a.get("align_corners")), grid).erase()
            }
            _ => return None,
        })
    }

    fn loss(&mut self, node: &Node) -> Option<AnyTensor<'g>> {
        let (a, is_mean) = (&node.attrs, node.attrs.or("mean", true));
        Some(match node.op.as_str() {
            "nll" | "focal" => {
                let (x, labels) = (self.typed::<(A, B), f32>(node, 0), self.typed::<(A,), i64>(node, 1));
                let classes = Classes::new(B).ignore(1).weights(self.typed(node, 2));
                match (a.maybe("gamma"), is_mean) {
                    (None, true) => x.nll_loss(classes, labels).erase(),
                    (None, false) => x.nll_loss_each(classes, labels).erase(),
                    (Some(gamma), true) => x.focal_loss(classes, labels, gamma).erase(),
                    (Some(gamma), false) => x.focal_loss_each(classes, labels, gamma).erase(),
                }
            }
            "binary_focal" => {
                let [x, target]: [Cube; 2] = [0, 1].map(|position| self.typed(node, position));
                x.binary_focal_loss(target, a.get("alpha"), a.get("gamma")).erase()
            }
            "ctc" => {
                let (x, targets): (Cube, Tensor<(A, D), i64>) = (self.typed(node, 0), self.typed(node, 1));
                let lengths = [2, 3].map(|position| self.typed::<(A,), i64>(node, position));
                match is_mean {
                    true => x.ctc_loss(B, targets, lengths, a.get("blank")).erase(),
                    false => x.ctc_loss_each(B, targets, lengths, a.get("blank")).erase(),
                }
            }
            _ => return None,
        })
    }

    fn several(&mut self, node: &Node) -> Option<Vec<AnyTensor<'g>>> {
        fn both<'g>((a, b): (impl Into<AnyTensor<'g>>, impl Into<AnyTensor<'g>>)) -> Vec<AnyTensor<'g>> {
            vec![a.into(), b.into()]
        }
        Some(match node.op.as_str() {
            "sort" if node.attrs.get("descending") => both(self.typed::<(A, B, C), f32>(node, 0).sort_descending(B)),
            "sort" => both(self.typed::<(A, B, C), f32>(node, 0).sort(B)),
            "rfft" => both(self.typed::<(A, B, C), f32>(node, 0).rfft(B, D)),
            "stft" => {
                let (x, window) = (self.typed::<(A, B), f32>(node, 0), self.typed::<(W,), f32>(node, 1));
                both(x.stft(B, window, node.attrs.get("hop"), (C, D)))
            }
            "integers" => {
                let [a, b]: [Cube<i64>; 2] = [0, 1].map(|position| self.typed(node, position));
                let divided = [a.floor_divide(b), a.remainder(b), a.fmod(b)];
                let others = [
                    a.bitwise_and(b),
                    a.bitwise_or(b),
                    a.bitwise_xor(b),
                    a.maximum(b),
                    a.minimum(b),
                    a.abs(),
                    -a,
                    a.sign(),
                ];
                let pairs = [
                    both((a.sum((A, C)), a.prod(B))),
                    both((a.max(B), a.min((A, B)))),
                    both((a.cumulative_sum(B), a.cumulative_prod(B))),
                    both((a.argmax(B), a.argmin(C))),
                    both(a.sort(B)),
                    both(a.sort_descending(C)),
                    both((a.greater(b).any(B), a.greater(b).all(C))),
                ];
                divided.into_iter().chain(others).map(Tensor::erase).chain(pairs.concat()).collect()
            }
            _ => return None,
        })
    }
}
