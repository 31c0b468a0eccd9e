//! Tuned convolution.
//!
//! The forward pass and the input gradient are both [`Correlation`]s, which run [directly](direct) or by
//! [Winograd's method](winograd). The weight gradient sums over pixels: each thread sums its share into a partial
//! result, and those are added in a fixed order. A 1×1 convolution that skips no pixel is a linear layer.

mod correlation;
mod depthwise;
mod direct;
mod filters;
mod narrow;
mod window;
mod winograd;

use correlation::Correlation;
use direct::Direct;
use winograd::Winograd;

use super::{Conv, ConvAxis};
use crate::linear::{Linear, Weight};
use crate::matmul::tuned::pieces_for;
use crate::matmul::{Epilogue, Matmul};
use crate::product::{Finish, Output};
use crate::simd::dispatch;
use crate::threads::workspace::LINE;
use crate::{Engine, Floats, Packing, Store, Target};

/// Moving an element through memory takes about as long as this many multiply-adds.
const MOVE_WORK: usize = 16;

fn as_linear(conv: &Conv) -> Option<Linear> {
    let is_pointwise = |axis: ConvAxis| (axis.kernel, axis.stride, axis.padding, axis.input) == (1, 1, 0, axis.output);
    let linear = Linear { rows: pixels(conv), inputs: conv.in_channels, outputs: conv.out_channels };
    (conv.groups == 1 && is_pointwise(conv.height) && is_pointwise(conv.width)).then_some(linear)
}

fn pixels(conv: &Conv) -> usize {
    conv.batch * conv.height.output * conv.width.output
}

/// How a correlation is computed.
enum Method<'a> {
    Direct(Direct<'a>),
    Winograd(Winograd<'a>),
    /// Winograd's method with so many filters that they are transformed as they are needed.
    Wide(Winograd<'a>),
}

impl<'a> Method<'a> {
    fn new(engine: &'a Engine, correlation: &'a Correlation) -> Self {
        match Winograd::new(engine, correlation) {
            Some(winograd) if winograd.is_wide() => Self::Wide(winograd),
            Some(winograd) => Self::Winograd(winograd),
            None => Self::Direct(Direct::new(engine, correlation)),
        }
    }

    fn packing(&self) -> Option<Packing> {
        match self {
            Self::Direct(direct) => Some(Packing { form: 1, len: direct.filters_len() }),
            Self::Winograd(winograd) => Some(Packing { form: 2, len: winograd.filters_len() }),
            Self::Wide(_) => None,
        }
    }

    fn pack(&self, weight: &[f32], filters: &mut [f32]) {
        match self {
            Self::Direct(direct) => direct.pack_filters(weight, filters),
            Self::Winograd(winograd) => winograd.transform_filters(weight, filters),
            Self::Wide(_) => {}
        }
    }

    fn filters_len(&self) -> usize {
        self.packing().map_or(0, |packing| packing.len)
    }

    fn scratch(&self) -> usize {
        self.filters_len()
            + match self {
                Self::Direct(direct) => direct.correlate_scratch(),
                Self::Winograd(winograd) => winograd.correlate_scratch(),
                Self::Wide(winograd) => winograd.wide_scratch(),
            }
    }

    /// `filters` is what [`Self::pack`] has made, or the weight if it makes nothing.
    fn run_packed(&self, source: &[f32], filters: &[f32], finish: Finish, target: &mut [f32], scratch: &mut [f32]) {
        match self {
            Self::Direct(direct) => direct.correlate(source, filters, finish, target, scratch),
            Self::Winograd(winograd) => winograd.correlate(source, filters, finish, target, scratch),
            Self::Wide(winograd) => winograd.correlate_wide(source, filters, finish, target, scratch),
        }
    }

    fn run(&self, source: &[f32], weight: &[f32], finish: Finish, target: &mut [f32], scratch: &mut [f32]) {
        let (filters, scratch) = scratch.split_at_mut(self.filters_len());
        self.pack(weight, filters);
        self.run_packed(source, if self.packing().is_some() { filters } else { weight }, finish, target, scratch);
    }
}

fn correlate_scratch(engine: &Engine, correlation: &Correlation) -> usize {
    if correlation.is_empty() { 0 } else { Method::new(engine, correlation).scratch() }
}

pub fn forward_scratch(engine: &Engine, conv: &Conv) -> usize {
    match as_linear(conv) {
        Some(_) => 0,
        None if depthwise::applies(conv) => depthwise::filters_len(conv),
        None => correlate_scratch(engine, &Correlation::forward(conv)),
    }
}

pub fn packing(engine: &Engine, conv: &Conv) -> Option<Packing> {
    let correlation = Correlation::forward(conv);
    match as_linear(conv) {
        Some(linear) => linear.packing(engine),
        None if depthwise::applies(conv) => Some(Packing { form: 3, len: depthwise::filters_len(conv) }),
        None if correlation.is_empty() => None,
        None => Method::new(engine, &correlation).packing(),
    }
}

pub fn pack(engine: &Engine, conv: &Conv, weight: &[f32], packed: &mut [f32]) {
    match as_linear(conv) {
        Some(linear) => linear.pack(engine, Floats::F32(weight), packed),
        None if depthwise::applies(conv) => depthwise::pack_filters(engine, conv, weight, packed),
        None => Method::new(engine, &Correlation::forward(conv)).pack(weight, packed),
    }
}

pub fn forward_packed(
    engine: &Engine,
    conv: &Conv,
    [x, packed]: [&[f32]; 2],
    epilogue: Epilogue,
    y: Target,
    scratch: &mut [f32],
) {
    let finish = Finish { alpha: 1.0, store: y.store, epilogue };
    match as_linear(conv) {
        Some(linear) => {
            linear.rows(None).forward(engine, Floats::F32(x), Weight::Packed(packed), epilogue.into(), y.into())
        }
        None if depthwise::applies(conv) => depthwise::correlate(engine, conv, true, [x, packed], finish, y.values),
        None => Method::new(engine, &Correlation::forward(conv)).run_packed(x, packed, finish, y.values, scratch),
    }
}

pub fn forward(
    engine: &Engine,
    conv: &Conv,
    x: &[f32],
    weight: &[f32],
    epilogue: Epilogue,
    y: Target,
    scratch: &mut [f32],
) {
    let (correlation, finish) = (Correlation::forward(conv), Finish { alpha: 1.0, store: y.store, epilogue });
    if let Some(linear) = as_linear(conv) {
        let (x, weight) = (Floats::F32(x), Weight::Stored(Floats::F32(weight)));
        linear.rows(None).forward(engine, x, weight, epilogue.into(), y.into());
    } else if depthwise::applies(conv) {
        depthwise::pack_filters(engine, conv, weight, &mut scratch[..depthwise::filters_len(conv)]);
        depthwise::correlate(engine, conv, true, [x, scratch], finish, y.values);
    } else if !correlation.is_empty() {
        Method::new(engine, &correlation).run(x, weight, finish, y.values, scratch);
    }
}

pub fn input_gradient_scratch(engine: &Engine, conv: &Conv) -> usize {
    match as_linear(conv) {
        Some(_) => 0,
        None if depthwise::applies(conv) => depthwise::filters_len(conv),
        None => Correlation::input_gradient(conv).map(|phase| correlate_scratch(engine, &phase)).max().unwrap_or(0),
    }
}

pub fn input_gradient(
    engine: &Engine,
    conv: &Conv,
    dy: &[f32],
    weight: &[f32],
    epilogue: Epilogue,
    dx: Target,
    scratch: &mut [f32],
) {
    if let Some(Linear { rows, inputs, outputs }) = as_linear(conv) {
        return Matmul::new(rows, outputs, inputs).run(engine, dy, weight, epilogue, dx);
    }
    let finish = Finish { alpha: 1.0, store: dx.store, epilogue };
    if depthwise::applies(conv) {
        depthwise::pack_filters(engine, conv, weight, &mut scratch[..depthwise::filters_len(conv)]);
        return depthwise::correlate(engine, conv, false, [dy, scratch], finish, dx.values);
    }
    let only_adds = dx.store == Store::Add && epilogue.bias.is_none() && epilogue.residual.is_none() && !epilogue.relu;
    for phase in
        Correlation::input_gradient(conv).filter(|phase| !phase.is_empty() && (phase.depth() > 0 || !only_adds))
    {
        Method::new(engine, &phase).run(dy, weight, finish, dx.values, scratch);
    }
}

/// How a weight gradient uses its scratch: `count` partial results of `[taps, inputs, channels of y]`, `len` apart,
/// and then what the threads need for themselves.
#[derive(Clone, Copy, Default)]
struct Partials {
    count: usize,
    len: usize,
    rest: usize,
}

impl Partials {
    fn new(correlation: &Correlation, count: usize, rest: usize) -> Self {
        Self { count, len: (correlation.depth() * correlation.target_channels).next_multiple_of(LINE), rest }
    }
}

pub fn weight_gradient_scratch(engine: &Engine, conv: &Conv) -> usize {
    let correlation = Correlation::forward(conv);
    if as_linear(conv).is_some() || correlation.is_empty() {
        return 0;
    }
    let partials = match Winograd::new(engine, &correlation) {
        Some(winograd) if winograd.has_wide_gradient() => return winograd.wide_gradient_scratch(),
        Some(winograd) => winograd.partials(),
        None if depthwise::applies(conv) => depthwise::partials(engine, conv),
        None => Direct::new(engine, &correlation).partials(),
    };
    partials.count * partials.len + partials.rest
}

pub fn weight_gradient(engine: &Engine, conv: &Conv, x: &[f32], dy: &[f32], dweight: Target, scratch: &mut [f32]) {
    let correlation = Correlation::forward(conv);
    if let Some(linear) = as_linear(conv) {
        return linear.weight_gradient(engine, x, dy, Some(dweight), None);
    }
    if correlation.is_empty() || correlation.depth() == 0 {
        dweight.into_sum();
        return;
    }
    let partials = match Winograd::new(engine, &correlation) {
        Some(winograd) if winograd.has_wide_gradient() => return winograd.wide_gradient(x, dy, dweight, scratch),
        Some(winograd) => winograd.weight_gradient(x, dy, scratch),
        None if depthwise::applies(conv) => depthwise::weight_gradient(engine, conv, x, dy, scratch),
        None => Direct::new(engine, &correlation).weight_gradient(x, dy, scratch),
    };
    let total = add_partials(engine, scratch, partials);

    let (channels, depth, inputs) = (conv.out_channels, correlation.depth(), correlation.inputs);
    let chunk_channels =
        channels.div_ceil(pieces_for(engine, MOVE_WORK * dweight.values.len())).next_multiple_of(LINE).min(4 * LINE);
    engine.parallel_chunks(dweight.values, chunk_channels * depth, |chunk, values| {
        let (sums, rows) = (&total[chunk * chunk_channels..], values.len() / depth);
        let target = Output::new(values, rows, depth, depth);
        dispatch!(engine.isa(), |simd| filters::write_taps(
            simd,
            sums,
            [depth / inputs, inputs, channels],
            dweight.store,
            target
        ));
    });
}

/// Adds all partial results to the first, and returns that.
fn add_partials<'a>(engine: &Engine, scratch: &'a mut [f32], Partials { count, len, .. }: Partials) -> &'a [f32] {
    let (total, others) = scratch[..count * len].split_at_mut(len);
    let chunk_len = len.div_ceil(pieces_for(engine, MOVE_WORK * others.len())).next_multiple_of(LINE);
    engine.parallel_chunks(total, chunk_len, |chunk, total| {
        for other in others.chunks_exact(len) {
            total.iter_mut().zip(&other[chunk * chunk_len..]).for_each(|(total, other)| *total += other);
        }
    });
    total
}
