//! The loss of connectionist temporal classification (CTC), for sequences whose labels are not aligned with their steps.

use super::softmax::LogSoftmax;
use super::support::*;
use super::{Pad, Padding, Sequences};

crate::axes!(Sample, Step, State);

/// The logarithm of a probability of 0. Minus infinity would make the gradients NaN.
const NEVER: f32 = -1e30;

/// `log Σ exp` of some tensors, element by element.
fn either<'g, const N: usize>(terms: [Floats<'g>; N]) -> Floats<'g> {
    let largest = terms.into_iter().map(Tensor::detach).reduce(Tensor::maximum).expect("there is a term");
    terms.map(|term| (term - largest).exp()).into_iter().reduce(|sum, term| sum + term).expect("there is a term").log()
        + largest
}

/// The loss of each sample. An alignment goes through states: a blank, the first label, a blank, and so on to a last blank.
fn losses<'g>(logits: Floats<'g>, targets: Integers<'g>, [steps, labels]: [Integers<'g>; 2], blank: i64) -> Floats<'g> {
    let (g, x, y) = (logits.graph(), logits.erase(), targets.erase());
    let per_sample = |values: Integers<'g>, like: AnyTensor<'g>| values.spread(vec![0], like.dims_with(0..0, []));
    let checked = |lengths: Integers<'g>, of: AnyTensor<'g>, kind: Index| {
        let most = of.count_over(&[1]).broadcast_like(lengths);
        lengths + (lengths.less(0i64) | lengths.greater(most)).refused(kind)
    };
    let (steps, labels) = (checked(steps, x, Index::Steps), checked(labels, y, Index::Targets));
    let is_label = y.positions(1).less(per_sample(labels, y));
    let targets = is_label.select(targets, blank) + (is_label & targets.equal(blank)).refused(Index::Blank);
    let pairs = y.number(blank).merged(2..2).joined(2, [targets.erase().merged(2..2)]).merged(1..3);
    let last = g.constant((), &[blank]).spread(Vec::new(), y.dims_with(1..2, [1.into()]));
    let classes =
        pairs.joined(1, [last.erase()]).integers().below(x.sizes().get(2).copied().unwrap_or(0), Index::Label);

    let earlier = |x: AnyTensor<'g>, distance: usize, filler: f32| {
        x.apply(Pad::new(vec![[0, 0], [distance, 0]], Padding::Constant(filler))).first().sliced(1, 0, x.dim_at(1))
    };
    // A blank between two labels can be skipped, unless they are the same.
    let may_skip = classes.not_equal(blank) & classes.not_equal(earlier(classes.erase(), 2, -1.0).integers());
    let is_step = x.positions(1).less(per_sample(steps, x));
    let logs = is_step.select(logits, 0.0).apply(LogSoftmax::new(2)).first();
    let logs = logs.gathered(2, classes.spread(vec![0, 2], x.dims_with(2..3, [classes.erase().dim_at(1)]))).floats();
    let sequences = (
        logs.clamp(NEVER, 0.0).with_axes((Sample, Step, State)),
        is_step.erase().at(2, 0).flags().with_axes((Sample, Step)),
    );
    let first = classes.erase().positions(1).equal(0i64).select(0.0, NEVER);
    let (reached, ()) = g.scan(Step, sequences, first, |reached: Floats<'g>, (logs, is_step)| {
        let [previous, skipping] = [1, 2].map(|distance| earlier(reached.erase(), distance, NEVER).floats());
        let next = either([reached, previous, may_skip.select(skipping, NEVER)]) + logs.with_axes(AnyShape);
        (is_step.spread(vec![0], reached.dims()).select(next.clamp(NEVER, f32::INFINITY), reached), ())
    });

    let state =
        |place: Integers<'g>| reached.erase().gathered(1, place.erase().merged(1..1).integers()).merged(0..2).floats();
    let total = either([state(labels * 2), labels.greater(0i64).select(state((labels * 2 - 1).maximum(0)), NEVER)]);
    total.less(NEVER / 2.0).select(f32::INFINITY, -total)
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The CTC loss of each sample, for logits with the axes (batch, `steps`, classes): minus the logarithm of the probability of
    /// all ways to spell its `targets`, with repeats and with the class `blank` between them.
    ///
    /// `lengths` are each sample's number of steps, and its number of targets. What lies beyond them has no effect. A sample
    /// whose steps are too few for its targets has an infinite loss.
    #[doc = listing!(Batch Step Class Label; "let logits = g.constant((Batch.of(1), Step.of(2), Class.of(2)), &[0f32; 4]);"
        "let (targets, lengths) = (g.constant((Batch.of(1), Label.of(1)), &[1]), [2, 1].map(|own| g.constant((Batch.of(1),), &[own])));"
        "let y = logits.ctc_loss_each(Step, targets, lengths, 0);" => "[-0.75f32.ln()]")]
    #[track_caller]
    pub fn ctc_loss_each<T: Axis, B: Axis, U: Axis, I: Integer, J: Integer>(
        self,
        _steps: T,
        targets: Tensor<'g, (B, U), I>,
        lengths: [Tensor<'g, (B,), J>; 2],
        blank: usize,
    ) -> Tensor<'g, (B,)>
    where
        S: Sequences<T>,
        (B, U): SameAxes<(S::Batch, U)>,
        E: Float,
    {
        self.composed(|logits| {
            let others = [targets.erase(), lengths[0].erase(), lengths[1].erase()];
            if let Some(other) =
                others.iter().find(|own| own.sizes().first().is_some_and(|batch| Some(batch) != logits.sizes().first()))
            {
                return logits
                    .fail(ErrorKind::Size, format!("ctc_loss: {other:?} needs the batch of the logits, {self:?}"));
            }
            if let Some(classes) = logits.sizes().last().filter(|&&classes| blank >= classes) {
                let message =
                    format!("ctc_loss: the blank is {blank}, but there are {classes} classes, counted from 0");
                return logits.fail(ErrorKind::Setting, message);
            }
            let [targets, steps, labels] = others.map(|own| own.unnamed().integers());
            losses(logits.floats().as_logits("ctc_loss"), targets, [steps, labels], blank as i64).erase()
        })
    }

    /// The mean over the batch of each sample's [`ctc_loss_each`](Self::ctc_loss_each) divided by its number of targets.
    #[track_caller]
    pub fn ctc_loss<T: Axis, B: Axis, U: Axis, I: Integer, J: Integer>(
        self,
        steps: T,
        targets: Tensor<'g, (B, U), I>,
        lengths: [Tensor<'g, (B,), J>; 2],
        blank: usize,
    ) -> Tensor<'g, ()>
    where
        S: Sequences<T>,
        (B, U): SameAxes<(S::Batch, U)>,
        E: Float,
    {
        (self.ctc_loss_each(steps, targets, lengths, blank) / lengths[1].to_f32().maximum(1.0)).mean_all()
    }
}
