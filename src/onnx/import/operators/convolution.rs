//! Convolutions along one to three axes.

use super::padding::PadValue;
use super::support::*;
use crate::ops::conv_other_ranks::Operands;
use crate::ops::window::Plane;

pub(super) const RULES: Rules = &[
    ("Conv", One(|n| convolve(n, n.ranked(0, 3..=5)?, n.input(1)?, n.optional(2)?))),
    ("ConvTranspose", One(transposed)),
    ("CausalConvWithState", Many(causal)),
];

/// How a window moves along one axis.
#[derive(Clone)]
pub(super) struct Slide {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Before and after the axis.
    pub padding: [Formula; 2],
}

impl Slide {
    pub fn span(&self) -> i64 {
        ((self.size - 1) * self.dilation + 1) as i64
    }

    /// How many whole windows an axis of this `size` has.
    pub fn count(&self, size: Formula) -> Formula {
        (size + &self.padding[0] + &self.padding[1] - self.span()).over(self.stride as i64) + 1
    }

    /// The padding that both ends have, as far as it is a fixed number. Our operators pad both ends alike.
    pub fn shared_padding(&self) -> usize {
        self.padding[0]
            .number()
            .zip(self.padding[1].number())
            .map_or(0, |(before, after)| before.min(after).max(0) as usize)
    }

    /// The slide along each axis of `x` after its channels.
    pub fn all_of(n: &Node<'_, '_>, x: Value<'_>, sizes: Vec<usize>) -> Result<Vec<Self>> {
        let rank = sizes.len();
        let (strides, dilations, pads) =
            (n.counts("strides", rank, 1)?, n.counts("dilations", rank, 1)?, n.counts("pads", 2 * rank, 0)?);
        let automatic = auto_pad(n)?;
        let slide = |(axis, size): (usize, usize)| {
            let padding =
                [axis, rank + axis].map(|end| Formula::from(if automatic == "VALID" { 0 } else { pads[end] as i64 }));
            let own = Self {
                size: bounded("kernel_shape", size as i64, 1)?,
                stride: strides[axis],
                dilation: dilations[axis],
                padding,
            };
            let (length, stride) = (x.size(2 + axis), own.stride as i64);
            let total = ((length.over_up(stride) - 1) * stride + own.span() - length).at_least(0);
            Ok(if automatic.starts_with("SAME") { Self { padding: halves(total, automatic), ..own } } else { own })
        };
        sizes.into_iter().enumerate().map(slide).collect()
    }
}

fn auto_pad(n: &Node<'_, '_>) -> Result<&'static str> {
    n.word("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])
}

/// A padding for both ends. The odd position comes last only for `SAME_UPPER`.
fn halves(total: Formula, automatic: &str) -> [Formula; 2] {
    let (smaller, larger) = (total.over(2), total.over_up(2));
    if automatic == "SAME_UPPER" { [smaller, larger] } else { [larger, smaller] }
}

/// The settings of our operators for one or two `slides`, with their shared padding.
pub(super) fn plane(slides: &[Slide]) -> Plane {
    let pair = |of: fn(&Slide) -> usize, neutral| {
        [if slides.len() > 1 { of(&slides[0]) } else { neutral }, of(&slides[slides.len() - 1])]
    };
    Plane {
        size: pair(|own| own.size, 1),
        stride: Some(pair(|own| own.stride, 1)),
        padding: pair(Slide::shared_padding, 0),
        dilation: pair(|own| own.dilation, 1),
        ceil_mode: false,
        count_padding: true,
        output_padding: [0; 2],
    }
}

fn slides<'g>(n: &Node<'_, 'g>, x: Value<'g>, weight: Value<'g>) -> Result<Vec<Slide>> {
    n.ignore(&["kernel_shape"]);
    ensure!(weight.rank() == x.rank(), Size, "its filters {:?} do not fit {:?}", weight.tensor(), x.tensor());
    Slide::all_of(n, x, (2..x.rank()).map(|axis| weight.fixed(axis)).collect::<Result<_>>()?)
}

pub(super) fn convolve<'g>(
    n: &Node<'_, 'g>,
    x: Value<'g>,
    weight: Value<'g>,
    bias: Option<Value<'g>>,
) -> Result<Value<'g>> {
    let (slides, groups) = (slides(n, x, weight)?, n.count("group", Some(1))?);
    n.context.require(&x.size(1), &(weight.size(1) * groups as i64));
    Ok(convolution(x, weight, bias, &slides, groups))
}

fn convolution<'g>(
    x: Value<'g>,
    weight: Value<'g>,
    bias: Option<Value<'g>>,
    slides: &[Slide],
    groups: usize,
) -> Value<'g> {
    let padded = slides.iter().zip(2..).fold(x, |x, (slide, axis)| {
        x.pad(
            axis,
            slide.padding.clone().map(|amount| amount - slide.shared_padding() as i64),
            PadValue::Constant(x.number(0.0)),
        )
    });
    let operands = Operands(padded.tensor(), weight.tensor(), bias.map(Value::tensor));
    let y = match slides.len() {
        1 => operands.over_signals(plane(slides).conv(groups)),
        2 => operands.over_images(plane(slides).conv(groups)),
        _ => operands.over_volumes(plane(&slides[..1]), plane(&slides[1..]), groups),
    };
    let sides = slides.iter().zip(2..).map(|(slide, axis)| slide.count(x.size(axis)));
    x.shaped(y, [x.size(0), weight.size(0)].into_iter().chain(sides).collect())
}

fn transposed<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, weight, bias, groups) = (n.ranked(0, 3..=5)?, n.input(1)?, n.optional(2)?, n.count("group", Some(1))?);
    let (mut slides, rank, automatic) = (slides(n, x, weight)?, x.rank() - 2, auto_pad(n)?);
    let (extras, wanted) = (
        n.counts("output_padding", rank, 0)?,
        n.attribute("output_shape").map(|own| &own.ints[..]).unwrap_or_default(),
    );
    ensure!(wanted.is_empty() || wanted.len() >= rank, Format, "its `output_shape` lacks an axis");
    n.context.require(&x.size(1), &weight.size(0));
    let full = |axis: usize, slide: &Slide| (x.size(2 + axis) - 1) * slide.stride as i64 + slide.span();
    for (axis, slide) in slides.iter_mut().enumerate() {
        let size = match wanted.len().checked_sub(rank) {
            Some(first) => Some(wanted[first + axis].into()),
            None => automatic.starts_with("SAME").then(|| x.size(2 + axis) * slide.stride as i64),
        };
        if let Some(size) = size {
            let total = full(axis, slide) + extras[axis] as i64 - size;
            // An output that is longer than the windows reach gains positions at its end.
            let [before, _] = halves(total.at_least(0), automatic);
            slide.padding = [before.clone(), total - before];
        }
    }
    let fits = |(slide, extra): (&Slide, &usize)| {
        slide.padding.iter().all(|own| own.number() == Some(slide.shared_padding() as i64))
            && *extra < slide.stride.max(slide.dilation)
    };
    let is_direct = slides.iter().zip(&extras).all(fits);
    let part = |axes: std::ops::Range<usize>| match is_direct {
        true => Plane {
            output_padding: [if axes.len() > 1 { extras[axes.start] } else { 0 }, extras[axes.end - 1]],
            ..plane(&slides[axes])
        },
        false => Plane { padding: [0; 2], ..plane(&slides[axes]) },
    };
    let operands = Operands(x.tensor(), weight.tensor(), bias.filter(|_| is_direct).map(Value::tensor));
    let y = match rank {
        1 => operands.over_signals(part(0..1).conv_transpose(groups)),
        2 => operands.over_images(part(0..2).conv_transpose(groups)),
        _ => operands.transposed_over_volumes(part(0..1), part(1..3), groups),
    };
    let change =
        |axis: usize| [-slides[axis].padding[0].clone(), Formula::from(extras[axis] as i64) - &slides[axis].padding[1]];
    let sides = (0..rank).map(|axis| {
        change(axis).into_iter().filter(|_| is_direct).fold(full(axis, &slides[axis]), |side, own| side + own)
    });
    let y = x.shaped(y, [x.size(0), weight.size(1) * groups as i64].into_iter().chain(sides).collect());
    if is_direct {
        return Ok(y);
    }
    let y = (0..rank).fold(y, |y, axis| y.pad(2 + axis, change(axis), PadValue::Constant(y.number(0.0))));
    Ok(bias.map_or(y, |bias| y + bias.along(1, y)))
}

fn causal<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let (x, weight, bias) = (n.ranked(0, 3..=3)?, n.ranked(1, 3..=3)?, n.optional(2)?);
    let (size, dilation) = (bounded("weight", weight.fixed(2)? as i64, 1)?, n.count("dilation", Some(1))?);
    let slide = Slide { size, stride: 1, dilation, padding: Default::default() };
    let kept = Formula::from(slide.span() - 1);
    let past = n.optional(3)?.unwrap_or_else(|| x.number(0.0).expand(x.shape_with(2..3, [kept.clone()])));
    let (all, is_plain) = (Value::concat(&[past, x], 2), n.word("activation", &["none", "silu", "swish"])? == "none");
    let y =
        if product(&x.shape()).number() == Some(0) { x } else { convolution(all, weight, bias, &[slide], x.fixed(1)?) };
    Ok(vec![if is_plain { y } else { y.map(|y| y.silu()) }, all.slice(2, x.size(2), kept, 1)])
}
