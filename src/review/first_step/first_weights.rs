//! First weights from which a layer cannot learn: all equal, far too large, or far too small.

use crate::graph::SourceKind;
use crate::lint::Lint;
use crate::review::facts::Facts;
use crate::review::layers::Layer;
use crate::review::log::Log;
use crate::review::probe::{Probe, typical};
use crate::task::Mixing;

/// The factors by which a new layer may multiply the size of its input. The usual rules give between 0.5 and 1.5.
const GAINS: std::ops::Range<f32> = 2e-3..5.0;

pub(super) fn check(facts: &Facts<'_>, probe: &Probe<'_>, log: &mut Log) {
    let mut seen = foldhash::HashSet::default();
    for layer in facts.layers().filter(|layer| facts.learns[layer.weight.value] && seen.insert(layer.weight.value)) {
        let SourceKind::Weight(init) = layer.weight.kind else { continue };
        let gain = |size: f32| size * (layer.fan_in as f32).sqrt();
        let declared = gain(init.typical(&facts.graph.type_of(layer.weight).sizes()));
        let (places, name) = ([&layer.weight.origin, &layer.node.origin], &layer.weight.name);
        if init.is_random() && GAINS.contains(&declared) {
            continue;
        }
        // Weights that have been loaded or trained no longer follow from their initialiser, so the real values are
        // checked too.
        let Some(values) = probe.weight(layer.weight) else { continue };
        let (actual, is_hidden) = (gain(typical(values.iter().copied())), is_hidden(facts, &layer));
        let is_normalised =
            facts.after(&layer).is_some_and(|(node, x)| facts.axes_where(node, x, Mixing::Normalised).count() > 0);
        if values.iter().all(|value| *value == values[0]) {
            if is_hidden && layer.units > 1 {
                let message = format_args!(
                    "all of `{name}` starts as {}, so its {} units compute the same and get no gradients that tell them \
                     apart: use a random `Init`, as the default is",
                    values[0], layer.units
                );
                log.warn(Lint::EqualUnits, &places, message);
            }
        } else if (0.5..2.0).contains(&(actual / declared)) && !is_normalised && (is_hidden || declared > 1.0) {
            let message = format_args!(
                "with the first values of `{name}`, this layer multiplies the size of its input by about {declared:.2e}: \
                 use an `Init` that follows the layer's width, such as `Init::kaiming_normal()`"
            );
            log.warn(Lint::InitScale, &places, message);
        }
    }
}

/// Whether all that a layer computes goes on to another layer, with nothing else joining it on the way. The end of a
/// residual branch or of an adapter may well start at 0.
fn is_hidden(facts: &Facts<'_>, layer: &Layer<'_>) -> bool {
    let Some((first, _)) = facts.after(layer) else { return false };
    let path = std::iter::successors(Some(first), |node| facts.only_reader(node.outputs().next()?));
    let mut alone =
        path.take_while(|node| node.reads().filter(|&value| facts.weight_behind(value).is_none()).count() == 1);
    alone.any(|node| facts.layer(node).is_some())
}
