//! Resizing, and reading at points between pixels.

use super::support::*;
use crate::onnx::import::number::Number;
use crate::ops::grid_sample::cubic_weights;
use crate::ops::pool::other_ranks::Pooling;
use crate::ops::pool::{ResizeBilinear, ResizeNearest};
use crate::ops::positional::Floats;
use crate::ops::rounding::Rounding;
use crate::ops::{Interpolation, Outside, Sampling};

pub(super) const RULES: Rules = &[
    ("Resize", One(resize)),
    ("Upsample", One(resize)),
    ("GridSample", One(grid_sample)),
    ("AffineGrid", One(affine_grid)),
];

const COORDINATES: [&str; 7] = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

/// The most pixels that one is made of along an axis.
const MOST_TAPS: i64 = 1024;

struct Resize {
    mode: &'static str,
    coordinates: &'static str,
    rounding: &'static str,
    cubic: f32,
    excludes_outside: bool,
    antialiases: bool,
    extrapolation: f32,
}

/// What becomes of one axis.
struct Side {
    axis: usize,
    size: Formula,
    /// As the node states it. Otherwise it is the ratio of the sizes.
    scale: Option<f32>,
    /// The part of the axis that is read, from 0 to 1.
    region: [f32; 2],
}

fn resize<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, is_old) = (n.input(0)?, n.opset < 11);
    let resize = Resize {
        mode: n.word("mode", &["nearest", "linear", "cubic", "bilinear"])?,
        coordinates: if is_old { "asymmetric" } else { n.word("coordinate_transformation_mode", &COORDINATES)? },
        rounding: if is_old {
            "floor"
        } else {
            n.word("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?
        },
        cubic: n.float("cubic_coeff_a", -0.75),
        excludes_outside: n.flag("exclude_outside"),
        antialiases: n.flag("antialias"),
        extrapolation: n.float("extrapolation_value", 0.0),
    };
    let mut sides = sides(n, x, resize.coordinates == "tf_crop_and_resize")?;
    sides.retain(|side| {
        side.size != x.size(side.axis) || side.scale.is_some_and(|own| own != 1.0) || side.region != [0.0, 1.0]
    });
    if let Some(y) = resize.by_operator(x, &sides) {
        return Ok(y);
    }
    let mut y = if resize.mode == "nearest" { x } else { x.map(|x| x) };
    let mut outside = Vec::new();
    for side in &sides {
        let at = resize.sources(x, side)?;
        y = resize.along(y, side, at)?;
        if resize.coordinates == "tf_crop_and_resize" {
            let last = n.context.integer(x.size(side.axis) - 1).cast(Kind::FLOAT);
            outside.push((side.axis, at.less(at.number(0.0)) | last.less(at)));
        }
    }
    let y =
        outside.into_iter().fold(y, |y, (axis, mask)| mask.along(axis, y).choose(y.number(resize.extrapolation), y));
    ensure!(x.is_float() || resize.mode == "nearest", Unsupported, "slotgrad interpolates only floats");
    Ok(y)
}

fn sides<'g>(n: &Node<'_, 'g>, x: Value<'g>, is_cropped: bool) -> Result<Vec<Side>> {
    let given = |slot| Ok::<_, crate::Error>(n.optional(slot)?.filter(|own| product(&own.shape()).number() != Some(0)));
    let axes = n.axes(4, x.rank())?.unwrap_or((0..x.rank()).collect());
    let region = given(1)?
        .filter(|_| is_cropped)
        .map(Value::known_floats)
        .transpose()?
        .unwrap_or([vec![0.0; axes.len()], vec![1.0; axes.len()]].concat());
    let stated = n.attribute("scales").map(|own| n.context.floats(&[own.floats.len()], &own.floats));
    let policy = n.word("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    let (scales, mut sizes) = match (stated.or(given(if n.opset < 11 { 1 } else { 2 })?), given(3)?) {
        (_, Some(sizes)) => (None, sizes.formulas()?),
        (Some(scales), None) => {
            let scales = scales.must_be_known()?;
            let scaled = |(scale, &axis): (&Number, &usize)| {
                let size = Number::Whole(x.size(axis)).convert(crate::ElementType::F32)?.mul(scale)?;
                size.round(Rounding::Floor)?.convert(crate::ElementType::I64)?.whole().cloned()
            };
            let Some(sizes) = scales.iter().zip(&axes).map(scaled).collect() else {
                bail!(
                    Unsupported,
                    "a scale is no simple fraction, so the size must be fixed: give that dimension a `size`"
                )
            };
            (Some(Vec::from_iter(scales.iter().map(Number::real))), sizes)
        }
        _ => bail!(Format, "it has neither scales nor sizes"),
    };
    let mut scales = scales.unwrap_or(vec![None; sizes.len()]);
    ensure!(
        scales.len() == axes.len() && region.len() == 2 * axes.len(),
        Size,
        "its lists do not fit its {} axes",
        axes.len()
    );
    if policy != "stretch" && given(3)?.is_some() {
        let (wanted, own) =
            (n.input(3)?.known_floats()?, axes.iter().map(|&axis| x.fixed(axis)).collect::<Result<Vec<_>>>()?);
        let ratios = wanted.iter().zip(&own).map(|(&wanted, &own)| f64::from(wanted) / own as f64);
        let scale = ratios.reduce(if policy == "not_larger" { f64::min } else { f64::max }).unwrap_or(1.0);
        sizes = own.iter().map(|&own| ((own as f64 * scale + 0.5) as i64).into()).collect();
        scales.fill(Some(scale as f32));
    }
    let side =
        |(at, size)| Side { axis: axes[at], size, scale: scales[at], region: [region[at], region[axes.len() + at]] };
    Ok(sizes.into_iter().enumerate().map(side).collect())
}

impl Resize {
    /// The result of one of our operators, if one does the same.
    fn by_operator<'g>(&self, x: Value<'g>, sides: &[Side]) -> Option<Value<'g>> {
        let is_whole = |side: &Side| side.scale.is_none_or(|scale| scale.fract() == 0.0);
        let is_multiple = |side: &Side| {
            side.size.over(x.size(side.axis)).number().is_some_and(|times| x.size(side.axis) * times == side.size)
        };
        let is_plain = !sides.is_empty()
            && x.rank() == 4
            && x.is_float()
            && sides.iter().all(|side| side.axis > 1 && is_whole(side));
        let operator = match (self.mode, self.coordinates) {
            _ if !is_plain || self.antialiases => return None,
            ("nearest", "asymmetric") if self.rounding == "floor" && sides.iter().all(is_multiple) => {
                ResizeNearest.into()
            }
            ("linear", "align_corners") => ResizeBilinear { align_corners: true }.into(),
            ("linear", "half_pixel") => ResizeBilinear { align_corners: false }.into(),
            ("linear", "pytorch_half_pixel") if sides.iter().all(is_multiple) => {
                ResizeBilinear { align_corners: false }.into()
            }
            _ => return None,
        };
        let mut shape = x.shape();
        sides.iter().for_each(|side| shape[side.axis] = side.size.clone());
        Some(x.shaped(
            Pooling(operator, Some([2, 3].map(|axis| x.context.dim(&shape[axis])))).over_images(x.tensor()),
            shape,
        ))
    }

    /// For each position of the result along a side, where it lies in `x`.
    fn sources<'g>(&self, x: Value<'g>, side: &Side) -> Result<Value<'g>> {
        let places = x.context.range(&side.size).cast(Kind::FLOAT);
        let [old, new] = [x.size(side.axis), side.size.clone()]
            .map(|size| x.context.integer(size).cast(Kind::FLOAT).expand(places.shape()).floats());
        let (at, [start, end]) = (places.floats(), side.region);
        let unscaled = |at: Floats<'g>| side.scale.map_or_else(|| at * old / new, |scale| at / scale);
        let exact = x.size(side.axis).number().zip(side.scale).map(|(size, scale)| size as f32 * scale);
        let counts_corners = ["align_corners", "tf_crop_and_resize"].contains(&self.coordinates);
        let fix = "runtimes disagree on where its corners lie then, so export it with sizes in place of scales";
        ensure!(
            !counts_corners || exact.is_none_or(|own| own.fract() == 0.0),
            Unsupported,
            "its scale gives no whole size: {fix}"
        );
        let (centre, has_several) = (unscaled(at + 0.5) - 0.5, new.greater(1.0));
        Ok(places.like(match self.coordinates {
            "half_pixel" => centre,
            "half_pixel_symmetric" => centre + (old - unscaled(new)) * 0.5,
            "pytorch_half_pixel" => has_several.select(centre, 0.0),
            "align_corners" => has_several.select(at * (old - 1.0) / (new - 1.0), 0.0),
            "asymmetric" => unscaled(at),
            "tf_half_pixel_for_nn" => unscaled(at + 0.5),
            _ => has_several.select(
                (old - 1.0) * start + at * (end - start) * (old - 1.0) / (new - 1.0),
                (old - 1.0) * (0.5 * (start + end)),
            ),
        }))
    }

    /// `x` resized along one side, whose positions lie `at` these places.
    fn along<'g>(&self, x: Value<'g>, side: &Side, at: Value<'g>) -> Result<Value<'g>> {
        let (axis, zero) = (side.axis, at.number(0.0));
        let last = x.context.integer(x.size(axis) - 1).cast(Kind::FLOAT);
        let read = |places: Value<'g>| x.select(axis, places.clamp(zero, last).cast(Kind::INT64));
        if self.mode == "nearest" {
            return Ok(read(at.map(|at| match self.rounding {
                "round_prefer_floor" => (at - 0.5).ceil(),
                "round_prefer_ceil" => (at + 0.5).floor(),
                "floor" => at.floor(),
                _ => at.ceil(),
            })));
        }
        // Against aliasing, the filter is as much wider as the result is smaller.
        let sharpness = match (self.antialiases, side.scale, side.size.number()) {
            (false, ..) => 1.0,
            (_, Some(scale), _) => scale.min(1.0),
            (_, None, Some(size)) => (size as f32 / x.fixed(axis)? as f32).min(1.0),
            _ => bail!(Unsupported, "it is antialiased, so its sizes must be fixed: give those dimensions a `size`"),
        };
        let reach = (if self.mode == "cubic" { 2.0 } else { 1.0 } / sharpness).ceil() as i64;
        ensure!(
            (1..=MOST_TAPS / 2).contains(&reach),
            Unsupported,
            "it reads more than {MOST_TAPS} pixels for one, which is the limit"
        );
        let taps = Vec::from_iter((1 - reach..=reach).map(|offset| {
            let place = at.map(|at| at.floor() + offset);
            let weight = (place - at).map(|distance| self.filter(distance.abs() * sharpness));
            (
                place,
                if self.excludes_outside { (place.less(zero) | last.less(place)).choose(zero, weight) } else { weight },
            )
        }));
        let total = taps.iter().map(|tap| tap.1).reduce(|a, b| a + b).expect("there is a tap");
        let terms = taps
            .into_iter()
            .map(|(place, weight)| (read(place), weight / total))
            .map(|(own, weight)| own * weight.along(axis, own));
        Ok(terms.reduce(|a, b| a + b).expect("there is a tap"))
    }

    /// The weight of a pixel at this distance.
    fn filter<'g>(&self, distance: Floats<'g>) -> Floats<'g> {
        if self.mode != "cubic" {
            return (1.0 - distance).relu();
        }
        let [near, far] = [cubic_weights(distance, self.cubic)[1], cubic_weights(distance - 1.0, self.cubic)[0]];
        distance.less_or_equal(1.0).select(near, distance.less(2.0).select(far, 0.0))
    }
}

fn grid_sample<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.ranked(0, 3..=5)?;
    let grid = n.ranked(1, x.rank()..=x.rank())?;
    let interpolation = match n.word("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])? {
        "nearest" => Interpolation::Nearest,
        "linear" | "bilinear" => Interpolation::Linear,
        _ => Interpolation::Cubic,
    };
    let outside = match n.word("padding_mode", &["zeros", "border", "reflection"])? {
        "zeros" => Outside::Zeros,
        "border" => Outside::Border,
        _ => Outside::Reflection,
    };
    let sampling =
        Sampling::new(()).interpolation(interpolation).outside(outside).align_corners(n.flag("align_corners"));
    let shape = x.shape_with(2..x.rank(), grid.shape()[1..x.rank() - 1].to_vec());
    Ok(x.shaped(sampling.sample(x.floats(), grid.floats()), shape).cast(x.kind()))
}

fn affine_grid<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (theta, shape, is_aligned) = (n.ranked(0, 3..=3)?, n.input(1)?.shape_in()?, n.flag("align_corners"));
    ensure!(shape.len() > 2, Size, "its `size` has no axes after the channels");
    let ones = n.context.float(1.0).expand(shape[2..].to_vec());
    let coordinate = |axis: usize| {
        let [at, size] = [ones.positions(axis), n.context.integer(ones.size(axis))].map(|own| own.cast(Kind::FLOAT));
        let share =
            if is_aligned { at / size.shifted(-1.0).map(|own| own.maximum(1.0)) } else { at.shifted(0.5) / size };
        share.scaled(2.0).shifted(-1.0).expand(ones.shape())
    };
    let columns = Vec::from_iter(
        (0..ones.rank()).rev().map(coordinate).chain([ones]).map(|own| own.merge(0..own.rank()).with_axis(1)),
    );
    let points = Value::concat(&columns, 1).of_kind(theta.kind()).matmul(theta.transposed());
    Ok(points.reshape(points.shape_with(1..2, ones.shape())))
}
