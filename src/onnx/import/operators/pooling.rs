//! Pooling along any number of axes.

use super::convolution::{Slide, plane};
use super::padding::PadValue;
use super::reductions::first_extreme;
use super::support::*;
use crate::ops::pool::other_ranks::Pooling;
use crate::ops::window::Plane;

pub(super) const RULES: Rules = &[
    ("MaxPool", Many(max_pool)),
    ("AveragePool", One(average_pool)),
    ("LpPool", One(lp_pool)),
    ("MaxUnpool", One(unpool)),
    ("GlobalAveragePool", One(|n| whole(n).map(|(x, axes)| x.mean(&axes)))),
    ("GlobalMaxPool", One(|n| whole(n).map(|(x, axes)| x.fold(&axes, Merge::Max)))),
    (
        "GlobalLpPool",
        One(|n| whole(n).map(|(x, axes)| x.reduced(&axes, x.floats().norm_over(&axes, n.int("p", 2) as f32)))),
    ),
];

fn whole<'g>(n: &Node<'_, 'g>) -> Result<(Value<'g>, Vec<usize>)> {
    n.ranked(0, 2..).map(|x| (x, (2..x.rank()).collect()))
}

/// The windows of a pooling.
struct Windows {
    slides: Vec<Slide>,
    is_ceil: bool,
    /// The shape of the result.
    shape: Shape,
}

impl Windows {
    fn of<'g>(n: &Node<'_, 'g>, x: Value<'g>) -> Result<Self> {
        let (slides, is_ceil) = (Slide::all_of(n, x, n.counts("kernel_shape", x.rank() - 2, 1)?)?, n.flag("ceil_mode"));
        let count = |(slide, axis): (&Slide, usize)| {
            let (size, stride) = (x.size(axis), slide.stride as i64);
            // The last window may stick out, but starts before the padding at the end does.
            if is_ceil {
                slide.count(&size + (stride - 1)).at_most((size + &slide.padding[0]).over_up(stride))
            } else {
                slide.count(size)
            }
        };
        Ok(Self { shape: x.shape_with(2..x.rank(), slides.iter().zip(2..).map(count)), slides, is_ceil })
    }

    /// Whether our operators can pad for these windows themselves.
    fn are_plain(&self) -> bool {
        let is_plain = |slide: &Slide| {
            slide.padding.iter().all(|own| own.number() == Some(slide.shared_padding().min(slide.size / 2) as i64))
        };
        self.slides.len() <= 3 && self.slides.iter().all(is_plain)
    }

    fn are_dense(&self) -> bool {
        self.slides.iter().all(|slide| slide.dilation == 1)
    }

    /// Pools with one of our operators, which `operator` makes from the settings along one or two axes.
    fn pool<'g>(&self, x: Value<'g>, operator: impl Fn(Plane) -> crate::task::DynOperator) -> AnyTensor<'g> {
        let (x, part) = (x.floats().erase(), |slides: &[Slide]| Pooling(operator(plane(slides)), None));
        match self.slides.len() {
            1 => part(&self.slides).over_signals(x),
            2 => part(&self.slides).over_images(x),
            _ => part(&self.slides[1..]).over_volumes(part(&self.slides[..1]), x),
        }
    }

    /// `x` with the first filler in its padding, and the second where the last window sticks out of that.
    fn padded<'g>(&self, x: Value<'g>, fillers: [f32; 2]) -> Value<'g> {
        let [within, beyond] = fillers.map(|value| PadValue::Constant(x.number(value)));
        let padded = self.slides.iter().zip(2..).fold(x, |x, (slide, axis)| x.pad(axis, slide.padding.clone(), within));
        let more = |slide: &Slide| [0, if self.is_ceil { slide.stride as i64 - 1 } else { 0 }].map(Formula::from);
        self.slides.iter().zip(2..).fold(padded, |x, (slide, axis)| x.pad(axis, more(slide), beyond))
    }

    /// The windows of a padded tensor along one axis, with their positions in the next.
    fn unfolded<'g>(&self, x: Value<'g>, axis: usize) -> Value<'g> {
        let (Slide { size, stride, dilation, .. }, count) = (&self.slides[axis - 2], &self.shape[axis]);
        let windows = x.tensor().windows(axis, x.context.dim(count), [*size, *stride, *dilation]);
        x.shaped(windows, x.shape_with(axis..axis + 1, [count.clone(), (*size as i64).into()]))
    }

    /// The mean or the largest value of each window of a tensor that has been [`padded`](Self::padded).
    fn reduce<'g>(&self, x: Value<'g>, is_mean: bool) -> Value<'g> {
        if self.slides.len() > 3 || (is_mean && !self.are_dense()) {
            let merged = |windows: Value<'g>, axis| {
                if is_mean { windows.mean(&[axis]) } else { windows.fold(&[axis], Merge::Max) }
            };
            return (2..x.rank()).fold(x, |x, axis| merged(self.unfolded(x, axis), axis + 1).without_axis(axis + 1));
        }
        let unpadded = |own: Plane| Plane { padding: [0; 2], ..own };
        let y =
            self.pool(x, |own| if is_mean { unpadded(own).avg_pool().into() } else { unpadded(own).max_pool().into() });
        x.shaped(
            (2..x.rank()).fold(y, |y, axis| y.sliced(axis, 0, x.context.dim(&self.shape[axis]))),
            self.shape.clone(),
        )
    }
}

fn max_pool<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let (given, is_column_major) = (n.ranked(0, 3..)?, n.flag("storage_order"));
    let (x, windows) = (given.map(|x| x), Windows::of(n, given)?);
    let padded = || windows.padded(x, [f32::NEG_INFINITY; 2]);
    let y = match windows.are_plain() {
        true => x.shaped(
            windows.pool(x, |own| Plane { ceil_mode: windows.is_ceil, ..own }.max_pool().into()),
            windows.shape.clone(),
        ),
        false => windows.reduce(padded(), false),
    };
    if !n.wants(1) {
        return Ok(vec![y.cast(given.kind())]);
    }
    // Each element's flat position goes through the pooling with it.
    let mut order = Vec::from_iter(0..x.rank());
    order[2..if is_column_major { x.rank() } else { 2 }].reverse();
    let places = n.context.range(&product(&x.shape())).reshape(x.permute(&order).shape()).permute(&order);
    let (_, places) = (2..x.rank()).rev().fold((padded(), windows.padded(places, [-1.0; 2])), |(x, places), axis| {
        let [x, places] = [x, places].map(|own| windows.unfolded(own, axis));
        let winners = first_extreme(x, axis + 1, Merge::Max);
        [x, places].map(|own| own.gather(axis + 1, winners).without_axis(axis + 1)).into()
    });
    Ok(vec![y.cast(given.kind()), places])
}

fn average_pool<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, count_padding) = (n.ranked(0, 3..)?, n.flag("count_include_pad"));
    let windows = Windows::of(n, x)?;
    if windows.are_plain() && windows.are_dense() {
        let y = windows.pool(x, |own| Plane { ceil_mode: windows.is_ceil, count_padding, ..own }.avg_pool().into());
        return Ok(x.shaped(y, windows.shape));
    }
    // ONNX's reference and ONNX Runtime divide such a window by different counts.
    let sticks_out = |(slide, axis): (&Slide, usize)| slide.count(x.size(axis)) != windows.shape[axis];
    ensure!(
        !count_padding || windows.are_dense() || !windows.slides.iter().zip(2..).any(sticks_out),
        Unsupported,
        "runtimes disagree on `count_include_pad` for a dilated window that sticks out: export it without `ceil_mode`"
    );
    let ones = x.number(1.0).expand(x.shape_with(0..2, [1.into(), 1.into()]));
    let of_one = Windows {
        shape: [&ones.shape()[..2], &windows.shape[2..]].concat(),
        slides: windows.slides.clone(),
        ..windows
    };
    let shares = of_one.reduce(windows.padded(ones, [if count_padding { 1.0 } else { 0.0 }, 0.0]), true);
    Ok(windows.reduce(windows.padded(x, [0.0; 2]), true) / shares)
}

fn lp_pool<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, p) = (n.ranked(0, 3..)?, n.count("p", Some(2))? as f32);
    let windows = Windows::of(n, x)?;
    let means = windows.reduce(windows.padded(x.map(|x| x.abs()).power(p), [0.0; 2]), true);
    Ok(means.scaled(windows.slides.iter().map(|slide| slide.size as f32).product()).power(p.recip()))
}

fn unpool<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, places) = (n.ranked(0, 3..)?, n.input(1)?);
    let slides = Slide::all_of(n, x, n.counts("kernel_shape", x.rank() - 2, 1)?)?;
    let side = |(slide, axis): (&Slide, usize)| {
        (x.size(axis) - 1) * slide.stride as i64 + slide.span() - &slide.padding[0] - &slide.padding[1]
    };
    let shape = x.shape_with(2..x.rank(), slides.iter().zip(2..).map(side));
    // Runtimes disagree on whether the positions count in a stated shape that differs from this one.
    let is_same = n.optional(2)?.map(Value::formulas).transpose()?.is_none_or(|stated| stated == shape);
    ensure!(is_same, Unsupported, "its `output_shape` is not the one that its windows give");
    let (zeros, [places, values]) =
        (x.number(0.0).expand(vec![product(&shape)]), [places, x].map(|own| own.merge(0..own.rank())));
    Ok(zeros.like(zeros.tensor().scattered(0, places.integers(), values.tensor(), Merge::Last)).reshape(shape))
}
