//! A last layer of many classes with its cross-entropy, a chunk of rows at a time, so that not all logits exist at once.
//!
//! To compute the logits again in backward would cost a third more. So forward turns each chunk's logits into their gradient at
//! once, for a seed of 1, and stashes what that gives the input and the weights. Backward only scales those by its seed.
//!
//! A stash for the weight is as large as the logits of as many rows as the layer has inputs. With fewer rows, or with a seed for
//! each row, it is the logits' gradient that is stashed. Rows whose label is ignored are left out of all products.

#[cfg(feature = "cuda")]
mod cuda;

use std::ops::Range;

use slotgrad_kernels::linear::{self, Weight};
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::{Floats, loss};

use crate::ops::support::*;
use crate::ops::{CrossEntropy, Linear, Reduction};
use crate::task::Store;

/// With fewer classes, the logits are no larger than other activations.
const FEWEST_CLASSES: usize = 2048;
/// The logits of a chunk, and the fewest rows that repay packing the weight for it.
const CHUNK_LOGITS: usize = 1 << 23;
const FEWEST_CHUNK_ROWS: usize = 256;

pub(in crate::ops) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    let (first, second) = (pair.first(), pair.second());
    let (Linear, &loss) = (first.operator()?, second.operator::<CrossEntropy>()?);
    let (logits, x) = (pair.type_of(pair.link()), pair.type_of(first.value("x")?));
    let pays =
        logits.sizes().last() >= Some(&FEWEST_CLASSES) && x.count() > 0 && second.value("logits") == Some(pair.link());
    let fused = ["x", "weight", "bias"]
        .into_iter()
        .fold(Fused::new(Head(loss)), |fused, slot| fused.bind(slot, first.values(slot)));
    let slots = ["labels", "class_weights", "loss", "denominator"];
    pays.then(|| slots.into_iter().fold(fused, |fused, slot| fused.bind(slot, second.values(slot))))
}

#[derive(Serialize, Deserialize)]
struct Head(CrossEntropy);

#[operator(Head, name = "fused_linear_cross_entropy", kernel = HeadKernel, rules)]
struct HeadCall<L: Shape, M: Shape, T: Shape, In: Axis, C: Axis, E: Float, I: Integer> {
    #[input(saved(for = weight))]
    x: Tensor<(L, In), E>,
    #[weight]
    weight: Tensor<(C, In), E>,
    #[weight]
    bias: Option<Tensor<(C,), E>>,
    #[input(saved)]
    labels: Tensor<M, I>,
    #[input(no_grad)]
    class_weights: Option<Tensor<(C,)>>,
    #[output]
    loss: Tensor<T>,
    #[output(no_grad)]
    denominator: Tensor<()>,
    /// For a seed of 1: the gradient of `x`, those of the weight and the bias or else that of the logits, and the mean's factor.
    #[stash]
    unit_gradients: [f32],
    /// In forward a chunk's logits and each row's loss. In backward each row's seed, and `x` times that.
    #[scratch]
    scratch: [f32],
    #[scratch]
    needed: [u8],
}

impl Rules for Head {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.loss.set(if self.0.reduction == Reduction::None { s.labels.axes() } else { &[] });
        Ok(())
    }

    fn is_total(&self) -> bool {
        true
    }
}

struct HeadKernel {
    layer: linear::Linear,
    loss: loss::CrossEntropy,
    chunk_rows: usize,
    /// The lengths of the stashed gradients: of `x`, the weight, the bias and the logits.
    lens: [usize; 4],
    flops: Flops,
}

impl HeadKernel {
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.layer.rows).step_by(self.chunk_rows).map(|first| first..self.layer.rows.min(first + self.chunk_rows))
    }
}

/// Stores each row of `values` times its factor. A factor of 0 gives zeros, even for NaN.
fn store_scaled(
    cpu: &Cpu,
    values: &[f32],
    width: usize,
    factor: impl Fn(usize) -> f32 + Sync,
    Target { values: target, store }: Target<'_>,
) {
    let chunk_rows = (1usize << 15).div_ceil(width);
    cpu.parallel_chunks(target, chunk_rows * width, |chunk, target| {
        for (row, target) in (chunk * chunk_rows..).zip(target.chunks_exact_mut(width)) {
            let pairs = target.iter_mut().zip(&values[row * width..]);
            match (factor(row), store) {
                (0.0, Store::Add) => {}
                (0.0, Store::Overwrite) => target.fill(0.0),
                (factor, Store::Add) => pairs.for_each(|(target, value)| *target += factor * value),
                (factor, Store::Overwrite) => pairs.for_each(|(target, value)| *target = factor * value),
            }
        }
    });
}

impl Kernel for HeadKernel {
    type Op = Head;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(&Head(op): &Head, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        let ((rows, inputs), classes) = (rows_and_width(s.x.sizes()), s.weight.sizes()[0]);
        let loss = loss::CrossEntropy {
            rows,
            classes,
            ignored: op.ignored,
            smoothing: op.smoothing,
            reduction: op.reduction.into(),
        };
        let lens = [Some(&*s.x), Some(&*s.weight), s.bias.as_deref()]
            .map(|own| own.filter(|own| own.needs_grad()).map_or(0, SlotSetup::count));
        let (most_rows, learned) = ((CHUNK_LOGITS / classes).max(FEWEST_CHUNK_ROWS), lens[1] + lens[2]);
        let stashes_logits =
            learned > 0 && (op.reduction == Reduction::None || rows.saturating_sub(most_rows) * classes <= learned);
        let (chunk_rows, lens) = match stashes_logits {
            true => (rows, [lens[0], 0, 0, rows * classes]),
            false => (rows.min(most_rows), [lens[0], lens[1], lens[2], 0]),
        };
        s.unit_gradients.resize(lens.iter().sum::<usize>() + 1);
        let [forward, backward] = if stashes_logits { [0, rows * inputs] } else { [chunk_rows * classes, 0] };
        s.scratch.resize_each(forward + rows, backward + rows);
        s.needed.resize(rows);
        s.weight.accept_narrow();
        let all = Flops::of_product(&[rows, inputs, classes], [s.x.needs_grad(), s.weight.needs_grad()]);
        let backward = if stashes_logits && s.weight.needs_grad() { all.forward } else { 0 };
        let flops = Flops { forward: all.forward.saturating_add(all.backward - backward), backward };
        Ok(Self { layer: linear::Linear { rows, inputs, outputs: classes }, loss, chunk_rows, lens, flops })
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (engine, linear::Linear { rows, inputs, outputs: classes }) = (cpu.engine(), self.layer);
        let (labels, class_weights, weight) = (t.labels.read(), t.class_weights.read(), t.weight.read_narrow());
        Domain::ClassWeight.check(cpu, class_weights.unwrap_or_default())?;
        let denominator = self.loss.total_weight(labels, class_weights).map_err(|error| Index::Label.error(error))?;
        let needed = t.needed.overwrite();
        needed.iter_mut().zip(labels).for_each(|(own, &label)| *own = (Some(label) != self.loss.ignored).into());

        let (mut stash, scratch) = (t.unit_gradients.overwrite(), t.scratch.overwrite());
        let [dx, dweight, dbias, dlogits] =
            self.lens.map(|len| stash.split_off_mut(..len).expect("the stash has these lengths"));
        let (room, each) = scratch.split_at_mut(scratch.len() - rows);
        let (room, mut total) = (if dlogits.is_empty() { room } else { dlogits }, 0.0);
        for chunk in self.chunks() {
            let layer = linear::Linear { rows: chunk.len(), ..self.layer }.rows(Some(&needed[chunk.clone()]));
            let (x, logits) = (
                Floats::F32(&t.x.read()[chunk.start * inputs..chunk.end * inputs]),
                &mut room[..chunk.len() * classes],
            );
            let epilogue = Epilogue { bias: t.bias.read(), ..Epilogue::default() };
            layer.forward(engine, x, Weight::Stored(weight), epilogue, Target::overwrite(logits).into());
            let (loss, truth) =
                (loss::CrossEntropy { rows: chunk.len(), ..self.loss }, (&labels[chunk.clone()], class_weights));
            total += loss.in_place(engine, logits, truth, self.lens != [0; 4], &mut each[chunk.clone()]);
            if let Some(dx) = dx.get_mut(chunk.start * inputs..chunk.end * inputs) {
                layer.input_gradient(engine, Floats::F32(logits), weight, Target::overwrite(dx).into());
            }
            let store = if chunk.start == 0 { Store::Overwrite } else { Store::Add };
            let [dweight, dbias] = [&mut *dweight, &mut *dbias]
                .map(|values| Some(Target { values, store }).filter(|own| !own.values.is_empty()));
            layer.weight_gradient(engine, x, Floats::F32(logits), dweight, dbias);
        }
        let factor = self.loss.reduction.factor(denominator);
        (stash[0], t.denominator.overwrite()[0]) = (factor as f32, denominator as f32);
        match self.loss.reduction {
            loss::Reduction::None => t.loss.overwrite().copy_from_slice(each),
            _ => t.loss.overwrite()[0] = (total * factor) as f32,
        }
        Ok(())
    }

    fn flops(&self) -> u64 {
        self.flops.forward
    }
}

impl BackwardKernel for HeadKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (linear::Linear { rows, inputs, outputs: classes }, mut stash) = (self.layer, t.unit_gradients.read());
        let [dx, dweight, dbias, dlogits] =
            self.lens.map(|len| stash.split_off(..len).expect("the stash has these lengths"));
        let seed =
            |row: usize| stash[0] * t.loss.grad()[if self.loss.reduction == loss::Reduction::None { row } else { 0 }];
        let ((seeds, scaled), needed) = (t.scratch.overwrite().split_at_mut(rows), t.needed.overwrite());
        for (row, &label) in t.labels.read().iter().enumerate() {
            seeds[row] = if Some(label) == self.loss.ignored { 0.0 } else { seed(row) };
            needed[row] = (seeds[row] != 0.0).into();
        }
        let (x, common) = (t.x.read(), seed(0));
        t.x.grad_target().into_iter().for_each(|target| store_scaled(cpu, dx, inputs, |row| seeds[row], target));
        if dlogits.is_empty() {
            t.weight
                .grad_target()
                .into_iter()
                .for_each(|target| store_scaled(cpu, dweight, inputs, |_| common, target));
            t.bias.grad_target().into_iter().for_each(|target| store_scaled(cpu, dbias, classes, |_| common, target));
            return Ok(());
        }
        x.into_iter().for_each(|x| store_scaled(cpu, x, inputs, |row| seeds[row], Target::overwrite(scaled)));
        // The bias is the weight of an input that is always 1.
        for (x, inputs, target) in [(&*scaled, inputs, t.weight.grad_target()), (&*seeds, 1, t.bias.grad_target())] {
            let layer = linear::Linear { inputs, ..self.layer }.rows(Some(needed));
            layer.weight_gradient(cpu.engine(), Floats::F32(x), Floats::F32(dlogits), target, None);
        }
        Ok(())
    }

    fn backward_flops(&self) -> u64 {
        self.flops.backward
    }
}
