//! A softmax that the next operator would undo, or do again.

use super::offer;
use crate::ops::{CrossEntropy, Log, LogSoftmax, Softmax};
use crate::task::{Fused, Pair};

pub(in crate::ops) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    let (first, second) = (pair.first(), pair.second());
    if let (Some(softmax), Some(Log)) = (first.operator::<Softmax>(), second.operator()) {
        return Some(offer(LogSoftmax::new(softmax.axis), pair, &["x"]));
    }
    // Cross-entropy takes the log-softmax of its last axis itself, and a second one changes nothing.
    let (softmax, loss) = (first.operator::<LogSoftmax>()?, second.operator::<CrossEntropy>()?);
    let is_redundant =
        second.value("logits") == Some(pair.link()) && softmax.axis + 1 == pair.type_of(pair.link()).rank();
    let fused = Fused::new(*loss).bind("logits", first.values("x"));
    let slots = ["labels", "class_weights", "loss", "denominator"];
    is_redundant.then(|| slots.into_iter().fold(fused, |fused, slot| fused.bind(slot, second.values(slot))))
}
