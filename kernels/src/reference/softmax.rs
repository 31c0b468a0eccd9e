//! Softmax, one line at a time.

use crate::Target;
use crate::softmax::Softmax;

pub(crate) fn forward(&Softmax { axis, log }: &Softmax, x: &[f32], y: &mut [f32]) {
    for line in (0..axis.lines()).map(|line| axis.line(line)) {
        let max = line.clone().map(|index| f64::from(x[index])).fold(f64::NEG_INFINITY, f64::max);
        let log_sum = line.clone().map(|index| (f64::from(x[index]) - max).exp()).sum::<f64>().ln();
        for index in line {
            let log_probability = f64::from(x[index]) - max - log_sum;
            y[index] = if log { log_probability } else { log_probability.exp() } as f32;
        }
    }
}

pub(crate) fn backward(&Softmax { axis, log }: &Softmax, y: &[f32], dy: &[f32], mut dx: Target) {
    let at = |index: usize| (f64::from(y[index]), f64::from(dy[index]));
    for line in (0..axis.lines()).map(|line| axis.line(line)) {
        let sum: f64 = line.clone().map(at).map(|(y, dy)| if log { dy } else { dy * y }).sum();
        for index in line {
            let (y, dy) = at(index);
            dx.put(index, if log { dy - y.exp() * sum } else { y * (dy - sum) });
        }
    }
}
