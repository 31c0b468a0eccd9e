// Softmax with cross-entropy, of the logits `x`. The stash has each row's largest logit, its logarithm of the sum, its mass and its
// loss, and after those the denominator. `reduction` is 0 for none, 1 for the sum and 2 for the mean.

// A label out of range has been reported, and counts for nothing.
fn label_counts(row: u32) -> bool {
    return is_within(labels(row), given.width) && !(given.has_ignored != 0u && all(labels(row) == given.ignored[0].xy));
}

fn class_weight(label: u32) -> f32 { return select(1.0, class_weights(label), has_class_weights); }

fn class_mass(truth: u32, label: u32) -> f32 {
    return class_weight(label) * ((1.0 - given.smoothing) * f32(truth == label) + given.smoothing / f32(given.width));
}

fn loss_factor(count: f32) -> f32 { return select(1.0, select(1.0 / count, 0.0, count == 0.0), given.reduction == 2u); }

fn cross_entropy(row: u32) {
    let total = log_sum_exp(row * given.width);
    let truth = labels(row).x;
    let range = select(vec2u(), select(vec2u(0u, given.width), vec2u(truth, truth + 1u), given.smoothing == 0.0), label_counts(row));
    var own = vec4f();
    for (var label = range.x + lane; label < range.y; label += LANES) {
        let mass = class_mass(truth, label);
        own += vec4f(mass, select(mass * (total.x - x(row * given.width + label) + total.y), 0.0, mass == 0.0), 0.0, 0.0);
    }
    let figures = vec4f(total, line_sums(own).xy);
    if lane != 0u { return; }
    @each(n, 4) set_stash(4u * row + $nu, figures[$n]);
    if given.reduction == 0u { set_loss(row, figures.w); }
}

fn total_loss_term(result: u32, row: u32) -> vec2f {
    if !label_counts(row) { return vec2f(); }
    return vec2f(stash(4u * row + 3u), class_weight(labels(row).x));
}

fn total_loss_finish(result: u32, total: vec2f) {
    set_denominator(0u, total.y);
    set_stash(4u * given.rows, total.y);
    if given.reduction != 0u { set_loss(0u, total.x * loss_factor(total.y)); }
}

// A seed of 0 gives zeros, even for NaN.
fn cross_entropy_backward(i: u32) {
    let row = i / given.width;
    let seed = dloss(select(0u, row, given.reduction == 0u)) * loss_factor(stash(4u * given.rows));
    let probability = exponential(x(i) - stash(4u * row) - stash(4u * row + 1u));
    let slope = stash(4u * row + 2u) * probability - class_mass(labels(row).x, i - row * given.width);
    set_dx(i, select(0.0, seed * slope, label_counts(row) && !is_equal(seed, 0.0)));
}
