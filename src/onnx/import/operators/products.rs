//! Products of matrices.

use super::support::*;
use crate::ops::contract::Labelled;

pub(super) const RULES: Rules = &[
    ("MatMul", One(|n| Ok(n.ranked(0, 1..)?.matmul(n.ranked(1, 1..)?).wrapped()))),
    ("Gemm", One(gemm)),
    ("GroupedMatMul", One(grouped)),
    ("Einsum", One(einsum)),
];

fn gemm<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let turned = |own: Value<'g>, name| if n.flag(name) && own.rank() > 1 { own.transposed() } else { own };
    let (a, b) = (turned(n.ranked(0, 1..)?, "transA"), turned(n.ranked(1, 2..=2)?, "transB"));
    let scaled = |x: Value<'g>, factor: f32| if factor == 1.0 { x } else { x.scaled(factor).cast(x.kind()) };
    let (y, beta) = (scaled(a.matmul(b), n.float("alpha", 1.0)), n.float("beta", 1.0));
    Ok(n.optional(2)?.filter(|_| beta != 0.0).map_or(y, |bias| y + scaled(bias, beta)).wrapped())
}

/// It copies a matrix for each choice, which suits a few tokens.
fn grouped<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, weights, choices) = (n.ranked(0, 2..=2)?, n.ranked(1, 3..=3)?, n.ranked(2, 2..=2)?);
    let matrices = if n.flag("transB") { weights.transposed() } else { weights }.select(0, choices);
    let y = x.with_axis(1).with_axis(1).matmul(matrices).without_axis(2);
    Ok(if n.optional(3)?.is_some() { y + n.ranked(3, 2..=2)?.select(0, choices) } else { y })
}

/// A letter, or an axis of an ellipsis by its distance from the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Dot(std::cmp::Reverse<usize>),
    Letter(char),
}

/// The labels of a term, whose ellipsis stands for as many axes as `dots` makes of the number of its letters.
fn labels(term: &str, dots: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    ensure!(
        before.chars().chain(after.chars()).all(|own| own.is_ascii_alphabetic()),
        Format,
        "`{term}` is no term of an equation"
    );
    let dots = if term.contains("...") { dots(before.len() + after.len()) } else { 0 };
    let dots = (0..dots).rev().map(|distance| Label::Dot(std::cmp::Reverse(distance)));
    Ok(before.chars().map(Label::Letter).chain(dots).chain(after.chars().map(Label::Letter)).collect())
}

fn einsum<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let equation = n.attribute("equation").and_then(|own| own.s.as_deref()).unwrap_or_default().replace(' ', "");
    let (terms, result) = equation.split_once("->").map_or((&*equation, None), |(terms, result)| (terms, Some(result)));
    let (values, mut operands, mut all) = (n.all()?, Vec::new(), Vec::new());
    ensure!(
        terms.split(',').count() == values.len(),
        Format,
        "`{equation}` does not have a term for each of its inputs"
    );
    for (term, &x) in terms.split(',').zip(&values) {
        let own = labels(term, |letters| x.rank().saturating_sub(letters))?;
        ensure!(own.len() == x.rank(), Size, "the term `{term}` does not fit {:?}", x.tensor());
        all.extend(own.iter().copied().zip(x.shape()));
        operands.push((x, own));
    }
    let sizes = |label: &Label| Vec::from_iter(all.iter().filter(|own| own.0 == *label).map(|own| vec![own.1.clone()]));
    let shape = |labels: &[Label]| Vec::from_iter(labels.iter().flat_map(|label| Context::common(&sizes(label))));
    let mut distinct = Vec::from_iter(all.iter().map(|own| own.0));
    distinct.sort();
    distinct.dedup();
    let is_dot = |label: &&Label| matches!(label, Label::Dot(_));
    let result = match result {
        Some(term) => labels(term, |_| distinct.iter().filter(is_dot).count())?,
        None => distinct.iter().filter(|label| is_dot(label) || sizes(label).len() == 1).copied().collect(),
    };
    let is_valid = |(at, label): (usize, &Label)| distinct.contains(label) && !result[..at].contains(label);
    ensure!(
        result.iter().enumerate().all(is_valid),
        Format,
        "the result of `{equation}` has a letter twice, or one that no input has"
    );

    let mut tensors = Vec::from_iter(
        operands.into_iter().map(|(x, own)| without_repeats(Labelled(x.expand(shape(&own)).tensor(), own))),
    );
    let mut product = tensors.remove(0);
    for (done, next) in tensors.iter().enumerate() {
        let is_needed =
            |label: &&Label| result.contains(label) || tensors[done + 1..].iter().any(|later| later.1.contains(label));
        let kept = Vec::from_iter(distinct.iter().filter(is_needed).copied());
        product = product.times(next, if done + 1 == tensors.len() { &result } else { &kept });
    }
    Ok(values[0].shaped(product.reduced(&result).0, shape(&result)).wrapped())
}

/// Takes the diagonal along each label that stands twice.
fn without_repeats(Labelled(mut x, mut labels): Labelled<'_, Label>) -> Labelled<'_, Label> {
    let repeat = |labels: &[Label]| {
        (0..labels.len()).find_map(|later| Some([labels[..later].iter().position(|own| *own == labels[later])?, later]))
    };
    while let Some(axes) = repeat(&labels) {
        x = x.diagonal_of(axes, 0);
        labels.remove(axes[1]);
    }
    Labelled(x, labels)
}
