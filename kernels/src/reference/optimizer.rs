//! The optimizers' formulas, one weight at a time.

use super::special::clamp;
use crate::optimizer::{Adagrad, Adam, RmsProp, Sgd, Step};

/// The gradient that an optimizer sees: scaled, clamped, and with the weight's decay added.
fn prepared(step: Step, gradient: f32, weight: f32, decay: f32) -> f64 {
    let limit = f64::from(step.limit);
    clamp(f64::from(gradient) * f64::from(step.scale), -limit, limit) + f64::from(decay) * f64::from(weight)
}

/// `state = keep state + addend`. Returns the new state.
fn blend(state: &mut f32, keep: f64, addend: f64) -> f64 {
    let blended = keep * f64::from(*state) + addend;
    *state = blended as f32;
    blended
}

pub(crate) fn sgd(sgd: &Sgd, step: Step, weights: &mut [f32], gradient: &[f32], mut velocity: Option<&mut [f32]>) {
    let momentum = f64::from(sgd.momentum);
    let uptake = if step.number == 1 { 1.0 } else { 1.0 - f64::from(sgd.dampening) };
    for (index, weight) in weights.iter_mut().enumerate() {
        let mut direction = prepared(step, gradient[index], *weight, sgd.weight_decay);
        if let Some(velocity) = &mut velocity {
            let velocity = blend(&mut velocity[index], momentum, uptake * direction);
            direction = if sgd.nesterov { direction + momentum * velocity } else { velocity };
        }
        blend(weight, 1.0, -f64::from(step.rate) * direction);
    }
}

pub(crate) fn adam(
    adam: &Adam,
    step: Step,
    weights: &mut [f32],
    gradient: &[f32],
    mean: &mut [f32],
    square: &mut [f32],
) {
    let [beta1, beta2, eps, rate] = [adam.beta1, adam.beta2, adam.eps, step.rate].map(f64::from);
    let [first, second] = adam.corrections(step);
    let (decay, shrink) = if adam.decoupled { (0.0, adam.weight_decay) } else { (adam.weight_decay, 0.0) };
    for (index, weight) in weights.iter_mut().enumerate() {
        let gradient = prepared(step, gradient[index], *weight, decay);
        let mean = blend(&mut mean[index], beta1, (1.0 - beta1) * gradient) / first;
        let square = blend(&mut square[index], beta2, (1.0 - beta2) * gradient * gradient) / second;
        blend(weight, 1.0 - rate * f64::from(shrink), -rate * mean / (square.sqrt() + eps));
    }
}

pub(crate) fn rms_prop(
    settings: &RmsProp,
    step: Step,
    weights: &mut [f32],
    gradient: &[f32],
    square: &mut [f32],
    [mut mean, mut velocity]: [Option<&mut [f32]>; 2],
) {
    let [alpha, eps, momentum] = [settings.alpha, settings.eps, settings.momentum].map(f64::from);
    for (index, weight) in weights.iter_mut().enumerate() {
        let gradient = prepared(step, gradient[index], *weight, settings.weight_decay);
        let mut variance = blend(&mut square[index], alpha, (1.0 - alpha) * gradient * gradient);
        if let Some(mean) = &mut mean {
            variance -= blend(&mut mean[index], alpha, (1.0 - alpha) * gradient).powi(2);
        }
        // Rounding can push the variance of a steady gradient below zero.
        let mut direction = gradient / (clamp(variance, 0.0, f64::INFINITY).sqrt() + eps);
        if let Some(velocity) = &mut velocity {
            direction = blend(&mut velocity[index], momentum, direction);
        }
        blend(weight, 1.0, -f64::from(step.rate) * direction);
    }
}

pub(crate) fn adagrad(adagrad: &Adagrad, step: Step, weights: &mut [f32], gradient: &[f32], sum: &mut [f32]) {
    for (index, weight) in weights.iter_mut().enumerate() {
        let gradient = prepared(step, gradient[index], *weight, adagrad.weight_decay);
        let sum = blend(&mut sum[index], 1.0, gradient * gradient);
        blend(weight, 1.0, -adagrad.rate(step) * gradient / (sum.sqrt() + f64::from(adagrad.eps)));
    }
}

pub(crate) fn sum_of_squares(values: &[f32]) -> f64 {
    values.iter().fold(0.0, |sum, &value| sum + f64::from(value).powi(2))
}
