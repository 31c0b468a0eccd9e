//! Convolutions, pooling and resizing.

use super::translation::NodeContext;
use super::writer::{Attribute, Name, Size, Writer, int, ints};
use crate::ElementType;
use crate::ops::conv_transpose::ConvTranspose2d;
use crate::ops::pool::{AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, ResizeBilinear, ResizeNearest};
use crate::ops::{Conv2d, MaxPool2d};

impl NodeContext<'_> {
    /// `None` if it is none of these.
    pub fn spatial(self) -> Option<Name> {
        let w = self.w;
        let window = |stride: [usize; 2], padding: [usize; 2], dilation: [usize; 2], groups: usize| {
            let size = self.tensor("weight").sizes().split_off(2);
            let lists = [
                ("kernel_shape", ints(size)),
                ("strides", ints(stride)),
                ("pads", ints([padding; 2].concat())),
                ("dilations", ints(dilation)),
            ];
            lists.into_iter().chain([("group", int(groups))])
        };
        if let Some(&Conv2d { stride, padding, dilation, groups }) = self.get() {
            return Some(w.with("Conv", &self.reads(), window(stride, padding, dilation, groups)));
        }
        if let Some(&ConvTranspose2d { stride, padding, output_padding, dilation, groups }) = self.get() {
            // Runtimes want an output padding below the stride, where ours may be below the dilation.
            if (0..2).any(|side| output_padding[side] >= stride[side]) {
                let y = w.with("ConvTranspose", &self.reads()[..2], window(stride, [0; 2], dilation, groups));
                let amounts = [
                    [0; 2],
                    padding.map(|own| -(own as i64)),
                    [0; 2],
                    [0, 1].map(|side| output_padding[side] as i64 - padding[side] as i64),
                ];
                let y = w.op("Pad", &[y, w.integers(&amounts.concat())]);
                return Some(self.maybe("bias").map_or(y, |bias| w.op("Add", &[y, w.unsqueeze(bias, &[1, 2])])));
            }
            return Some(w.with(
                "ConvTranspose",
                &self.reads(),
                window(stride, padding, dilation, groups).chain([("output_padding", ints(output_padding))]),
            ));
        }
        let sliding = self
            .get::<MaxPool2d>()
            .map(|&own| self.max_pool(own))
            .or(self.get::<AvgPool2d>().map(|&own| self.average_pool(own)));
        let is_adaptive = self.is::<AdaptiveAvgPool2d>() || self.is::<AdaptiveMaxPool2d>();
        sliding.or(is_adaptive.then(|| self.adaptive_pool())).or_else(|| self.resize())
    }

    fn padded(self, x: Name, [before, after]: [[usize; 2]; 2], value: f32) -> Name {
        self.w.op("Pad", &[x, self.w.axes(&[[0; 2], before, [0; 2], after].concat()), self.w.scalar(value)])
    }

    fn max_pool(self, pool: MaxPool2d) -> Name {
        let (mut x, mut pads) = (self.input("x"), [pool.padding, padding_after(pool)]);
        // Runtimes want less padding than the window has positions.
        if (0..2).any(|side| pads[1][side] >= pool.size[side]) {
            x = self.padded(x, std::mem::take(&mut pads), f32::NEG_INFINITY);
        }
        let lists = [
            ("kernel_shape", pool.size.to_vec()),
            ("strides", pool.stride.to_vec()),
            ("pads", pads.concat()),
            ("dilations", pool.dilation.to_vec()),
        ];
        self.w.with("MaxPool", &[x], lists.map(|(name, list)| (name, ints(list))))
    }

    fn average_pool(self, pool: AvgPool2d) -> Name {
        let (mut x, mut pads) = (self.input("x"), [pool.padding, padding_after(pool.geometry())]);
        // What the last window has beyond the padding never counts.
        let is_mixed = pool.count_padding && pool.ceil_mode;
        if is_mixed {
            x = self.padded(x, [pool.padding; 2], 0.0);
            pads = [[0; 2], [0, 1].map(|side| pads[1][side] - pool.padding[side])];
        }
        let lists = [("kernel_shape", ints(pool.size)), ("strides", ints(pool.stride)), ("pads", ints(pads.concat()))];
        self.w.with(
            "AveragePool",
            &[x],
            lists.into_iter().chain([("count_include_pad", int(pool.count_padding && !is_mixed))]),
        )
    }

    /// Each side is pooled by a matrix that tells which positions each window has.
    fn adaptive_pool(self) -> Name {
        let (w, is_mean, [from, to]) = (self.w, self.is::<AdaptiveAvgPool2d>(), [self.sizes("x"), self.sizes("to")]);
        if to == [Size::Fixed(1); 2] {
            return w.op(if is_mean { "GlobalAveragePool" } else { "GlobalMaxPool" }, &[self.input("x")]);
        }
        let along_last = |x: Name, side: usize| {
            let ([old, new], one) = ([from[2 + side], to[side]].map(|size| w.number(size)), w.scalar(1i64));
            let (places, windows) = (w.range(from[2 + side]), w.unsqueeze(w.range(to[side]), &[1]));
            // Position `p` is in window `k` if the stretches `p..p + 1` and `k..k + 1` overlap, when both axes have one length.
            let ends_after = |a: Name, a_scale, b: Name, b_scale| {
                w.op("Greater", &[w.op("Mul", &[w.op("Add", &[a, one]), a_scale]), w.op("Mul", &[b, b_scale])])
            };
            let has = w.op("And", &[ends_after(places, new, windows, old), ends_after(windows, old, places, new)]);
            if !is_mean {
                let seen = w.op("Where", &[has, w.unsqueeze(x, &[3]), w.scalar(f32::NEG_INFINITY)]);
                return w.with("ReduceMax", &[seen, w.axes(&[4])], [("keepdims", int(0))]);
            }
            let ones = w.cast(has, ElementType::F32);
            w.op("MatMul", &[x, w.transpose(w.op("Div", &[ones, w.op("ReduceSum", &[ones, w.axes(&[1])])]), &[1, 0])])
        };
        [1, 0].into_iter().fold(self.input("x"), |x, side| w.transpose(along_last(x, side), &[0, 1, 3, 2]))
    }

    fn resize(self) -> Option<Name> {
        let (w, bilinear) = (self.w, self.get::<ResizeBilinear>());
        let (x, from, to) = (bilinear.is_some() || self.is::<ResizeNearest>())
            .then(|| (self.input("x"), self.sizes("x"), self.sizes("to")))?;
        let resize = |settings: &[(&'static str, &'static str)]| {
            let inputs = [x, Writer::ABSENT, Writer::ABSENT, w.shape(&[&from[..2], &to].concat())];
            w.with("Resize", &inputs, settings.iter().map(|&(name, word)| (name, Attribute::Text(word))))
        };
        let is_doubled = |side: usize| matches!((from[2 + side], to[side]), (Size::Fixed(old), Size::Fixed(new)) if new.is_multiple_of(old) && (new / old).is_power_of_two());
        Some(match bilinear {
            Some(own) => resize(&[
                ("mode", "linear"),
                ("coordinate_transformation_mode", if own.align_corners { "align_corners" } else { "half_pixel" }),
            ]),
            None if (0..2).all(is_doubled) => {
                resize(&[("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")])
            }
            // A runtime rounds in its own way, which would move some boundaries by a pixel.
            None => (0..2).fold(x, |x, side| {
                let [old, new, places] = [w.number(from[2 + side]), w.number(to[side]), w.range(to[side])]
                    .map(|own| w.cast(own, ElementType::F32));
                let nearest = w.op(
                    "Min",
                    &[w.op("Mul", &[places, w.op("Div", &[old, new])]), w.op("Sub", &[old, w.scalar(1f32)])],
                );
                w.with("Gather", &[x, w.cast(nearest, ElementType::I64)], [("axis", int(2 + side))])
            }),
        })
    }
}

/// The padding at the end with which whole windows are those of `pool`. ONNX's own ceiling mode has changed its meaning.
fn padding_after(pool: MaxPool2d) -> [usize; 2] {
    let longer =
        |side: usize| (pool.padding[side] + pool.stride[side] - 1).min((pool.size[side] - 1) * pool.dilation[side]);
    if pool.ceil_mode { [0, 1].map(longer) } else { pool.padding }
}
