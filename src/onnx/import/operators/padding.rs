//! Longer and shorter axes.

use super::support::*;
use crate::ops::{Pad, Padding};

pub(super) const RULES: Rules = &[("Pad", One(pad)), ("CenterCropPad", One(center))];

/// What stands beyond the edge.
#[derive(Clone, Copy)]
pub(super) enum PadValue<'g> {
    /// A scalar.
    Constant(Value<'g>),
    Reflect,
    Edge,
    Wrap,
}

impl<'g> Value<'g> {
    /// Adds positions before and after `axis`. A negative number takes some away.
    pub(super) fn pad(self, axis: usize, [before, after]: [Formula; 2], filler: PadValue<'g>) -> Self {
        let (size, context) = (self.size(axis), self.context);
        let length = &size + &before + &after;
        if let Some([before, after]) = before.number().zip(after.number()).map(<[i64; 2]>::from) {
            let cut = [before, after].map(|amount| amount.saturating_neg().max(0));
            let added = [before, after].map(|amount| amount.max(0) as usize);
            // What is taken from one end may reach into the constant that is added at the other.
            if matches!(filler, PadValue::Constant(_)) && cut != [0, 0] && added != [0, 0] {
                return self
                    .pad(axis, added.map(|amount| (amount as i64).into()), filler)
                    .slice(axis, cut[0], length, 1);
            }
            let x = self.slice(axis, cut[0], &size - cut[0] - cut[1], 1);
            let mirrors = x.size(axis).number().is_none_or(|own| added.iter().all(|&amount| (amount as i64) < own));
            let padding = match filler {
                _ if added == [0, 0] => return x,
                PadValue::Constant(value) => value.exact_float().map(Padding::Constant),
                PadValue::Reflect if mirrors => Some(Padding::Reflect),
                PadValue::Edge => Some(Padding::Replicate),
                _ => None,
            };
            if let Some(padding) = padding {
                let amounts = (0..x.rank()).map(|own| if own == axis { added } else { [0, 0] }).collect();
                return x.shaped(
                    x.tensor().apply(Pad::new(amounts, padding)).first(),
                    x.shape_with(axis..axis + 1, [length]),
                );
            } else if cut != [0, 0] {
                return x.pad(axis, added.map(|amount| (amount as i64).into()), filler);
            }
        }
        let (places, zero) = (context.range(&length) - context.integer(before), context.integer(0));
        let last = context.integer(&size - 1);
        match filler {
            PadValue::Constant(value) => {
                let extended = Value::concat(&[self, value.expand(self.shape_with(axis..axis + 1, [1.into()]))], axis);
                extended.select(axis, (places.less(zero) | last.less(places)).choose(context.integer(size), places))
            }
            PadValue::Edge => self.select(axis, places.clamp(zero, last)),
            PadValue::Wrap => self.select(axis, places.modulo(context.integer(size))),
            PadValue::Reflect => {
                let period = context.integer(((size - 1) * 2).at_least(1));
                let within = places.modulo(period);
                self.select(axis, last.less(within).choose(period - within, within))
            }
        }
    }

    /// The one element, if it is known and an `f32` has it exactly.
    fn exact_float(self) -> Option<f32> {
        let number = self.known()?.first()?.clone();
        number
            .real()
            .or_else(|| number.whole()?.number().filter(|own| own.unsigned_abs() <= 1 << 24).map(|own| own as f32))
    }
}

fn pad<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let amounts: Shape = match n.attribute("pads") {
        Some(own) => own.ints.iter().map(|&amount| amount.into()).collect(),
        None => n.input(1)?.formulas()?,
    };
    let axes = n.axes(3, x.rank())?.unwrap_or((0..x.rank()).collect());
    ensure!(amounts.len() == 2 * axes.len(), Size, "it has {} amounts for {} axes", amounts.len(), axes.len());
    let given = n.optional(2)?.filter(|own| product(&own.shape()).number() != Some(0));
    let value = given.map_or(Ok(x.number(n.float("value", 0.0))), Value::scalar)?;
    let filler = match n.word("mode", &["constant", "reflect", "edge", "wrap"])? {
        "constant" => PadValue::Constant(value),
        "reflect" => PadValue::Reflect,
        "edge" => PadValue::Edge,
        _ => PadValue::Wrap,
    };
    Ok(axes
        .iter()
        .enumerate()
        .fold(x, |x, (at, &axis)| x.pad(axis, [at, axes.len() + at].map(|own| amounts[own].clone()), filler)))
}

fn center<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, sizes) = (n.input(0)?, n.input(1)?.formulas()?);
    let axes = n.axes(2, x.rank())?.unwrap_or((0..x.rank()).collect());
    ensure!(sizes.len() == axes.len(), Size, "it has {} sizes for {} axes", sizes.len(), axes.len());
    Ok(axes.into_iter().zip(sizes).fold(x, |x, (axis, size)| {
        let more = size - x.size(axis);
        let before = more.at_least(0).over(2) - (-more.clone()).at_least(0).over(2);
        x.pad(axis, [before.clone(), more - before], PadValue::Constant(x.number(0.0)))
    }))
}
