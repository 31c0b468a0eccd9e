//! Prints the GFLOP/s of the compute-bound kernels on the shapes of common models: `products [THREADS [FILTER [ISA]]]`.
//!
//! Each figure is the best run in `BENCH_SECONDS`, or 0.15 s, on warm caches. Convolutions count the operations of the
//! direct method, so Winograd's can exceed the processor's peak.

use std::error::Error;
use std::time::{Duration, Instant};

use slotgrad_kernels::attention::{self, Attention, Strided, StridedTarget};
use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::linear::{Linear, Weight};
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::recurrent::{self, Cell, Recurrent};
use slotgrad_kernels::{AnyTarget, BlockType, Engine, Floats, Isa, Precision, Store, Target};

/// Rows, inputs and outputs.
const LINEAR: [[usize; 3]; 17] = [
    [1024, 768, 3072],
    [1024, 3072, 768],
    [256, 768, 50257],
    [25088, 64, 256],
    [1024, 1024, 1024],
    [2048, 256, 1024],
    [2048, 1024, 256],
    [2048, 256, 256],
    [128, 784, 512],
    [128, 512, 256],
    [64, 3136, 128],
    [32, 784, 64],
    [128, 256, 10],
    [36864, 32, 64],
    [100, 300, 500],
    [8, 1024, 1024],
    [1, 1024, 1024],
];

/// Batch, side, inputs, outputs, kernel, stride and groups.
const CONV: [[usize; 7]; 25] = [
    [16, 56, 64, 64, 3, 1, 1],
    [16, 14, 256, 256, 3, 1, 1],
    [16, 56, 64, 128, 3, 2, 1],
    [16, 14, 256, 512, 3, 2, 1],
    [16, 28, 512, 1024, 1, 2, 1],
    [1, 56, 64, 64, 3, 1, 1],
    [1, 28, 128, 128, 3, 1, 1],
    [1, 14, 256, 256, 3, 1, 1],
    [1, 7, 512, 512, 3, 1, 1],
    [16, 80, 96, 96, 3, 2, 96],
    [16, 20, 240, 240, 5, 1, 240],
    [64, 28, 1, 32, 3, 1, 1],
    [64, 14, 32, 64, 3, 1, 1],
    [64, 32, 3, 16, 3, 1, 1],
    [64, 32, 16, 16, 3, 1, 1],
    [64, 16, 32, 32, 3, 1, 1],
    [64, 8, 64, 64, 3, 1, 1],
    [64, 32, 16, 32, 3, 2, 1],
    [64, 16, 32, 64, 3, 2, 1],
    [64, 32, 16, 32, 1, 2, 1],
    [8, 28, 128, 128, 3, 1, 1],
    [8, 7, 512, 512, 3, 1, 1],
    [8, 28, 128, 256, 1, 1, 1],
    [4, 224, 3, 64, 7, 2, 1],
    [16, 28, 128, 128, 3, 1, 128],
];

/// Batch, heads, positions and features, with a causal mask.
const ATTENTION: [[usize; 4]; 2] = [[16, 4, 128, 64], [1, 4, 2048, 64]];

/// Batch, steps and hidden units.
const LSTM: [[usize; 3]; 2] = [[32, 50, 256], [1, 200, 128]];

/// A buffer with some slack, and how many values it holds. They start on a cache line, as those of a plan do.
struct Array(Vec<f32>, usize);

impl Array {
    fn new(len: usize) -> Self {
        Self(Vec::from_iter((0..251).map(|index| index as f32 / 2510.0 - 0.05)).repeat((len + 16).div_ceil(251)), len)
    }

    fn values(&mut self) -> &mut [f32] {
        let skip = self.0.as_ptr().align_offset(64);
        &mut self.0[skip..][..self.1]
    }

    fn target(&mut self) -> Target<'_> {
        Target::overwrite(self.values())
    }
}

/// One kernel at one set of sizes.
struct Case<'a> {
    engine: &'a Engine,
    name: String,
    filter: &'a str,
    duration: Duration,
}

impl Case<'_> {
    fn measure(&self, pass: &str, multiply_adds: usize, mut run: impl FnMut()) {
        let name = format!("{} {pass}", self.name);
        if !name.contains(self.filter) {
            return;
        }
        let (start, mut best) = (Instant::now(), Duration::MAX);
        while best == Duration::MAX || start.elapsed() < self.duration {
            let before = Instant::now();
            self.engine.enter(&mut run);
            best = best.min(before.elapsed());
        }
        let seconds = best.as_secs_f64();
        println!("{name:44}{:7.1} GFLOP/s {:9.1} µs", 2e-9 * multiply_adds as f64 / seconds, 1e6 * seconds);
    }
}

fn linear(case @ Case { engine, .. }: &Case, [rows, inputs, outputs]: [usize; 3]) {
    let (layer, work) = (Linear { rows, inputs, outputs }, rows * inputs * outputs);
    let [mut x, mut weight, mut y] = [rows * inputs, outputs * inputs, rows * outputs].map(Array::new);
    let [mut dx, mut dweight] = [x.1, weight.1].map(Array::new);
    case.measure("y", work, || layer.forward(engine, x.values(), weight.values(), Epilogue::default(), y.values()));
    case.measure("dx", work, || layer.input_gradient(engine, y.values(), weight.values(), dx.target()));
    case.measure("dweight", work, || {
        layer.weight_gradient(engine, x.values(), y.values(), Some(dweight.target()), None)
    });
}

/// The layer with `bf16` tensors throughout.
fn narrow(case @ Case { engine, .. }: &Case, [rows, inputs, outputs]: [usize; 3]) {
    let (engine, layer) = (&engine.with_precision(Precision::Bf16), Linear { rows, inputs, outputs }.rows(None));
    let [mut x, mut weight, mut y, mut dweight] =
        [rows * inputs / 2, outputs * inputs, rows * outputs / 2, outputs * inputs].map(Array::new);
    let ([x, y], work) = ([x.values(), y.values()].map(bytemuck::cast_slice_mut), rows * inputs * outputs);
    let (values, none) = (Floats::F32(weight.values()), Epilogue::default());
    let weight = Weight::Stored(values);
    case.measure("y", work, || {
        layer.forward(engine, Floats::Bf16(x), weight, none, AnyTarget::Bf16(y, Store::Overwrite))
    });
    case.measure("dweight", work, || {
        layer.weight_gradient(engine, Floats::Bf16(x), Floats::Bf16(y), Some(dweight.target()), None)
    });
}

/// One row against a weight of blocks.
fn blocks(case @ Case { engine, .. }: &Case, kind: BlockType) {
    let (inputs, outputs) = (2048, 4096);
    let (bytes, [mut x, mut y]) = (vec![0x21; kind.bytes_of(inputs * outputs)], [inputs, outputs].map(Array::new));
    let (layer, weight) =
        (Linear { rows: 1, inputs, outputs }.rows(None), Weight::Stored(Floats::Blocks(kind, &bytes)));
    case.measure("y", inputs * outputs, || {
        layer.forward(engine, Floats::F32(x.values()), weight, Epilogue::default(), y.target().into())
    });
}

fn conv(
    case @ Case { engine, .. }: &Case,
    [batch, side, in_channels, out_channels, kernel, stride, groups]: [usize; 7],
) {
    let axis = ConvAxis::new(side, kernel, stride, kernel / 2, 1).expect("the kernel fits");
    let conv = Conv { batch, height: axis, width: axis, in_channels, out_channels, groups };
    let (pixels, filters) = (batch * axis.output * axis.output, out_channels * in_channels / groups * kernel * kernel);
    let [mut x, mut weight, mut y] =
        [batch * side * side * in_channels, filters, pixels * out_channels].map(Array::new);
    let lens =
        [conv.forward_scratch(engine), conv.input_gradient_scratch(engine), conv.weight_gradient_scratch(engine)];
    let [mut dx, mut dweight, mut scratch] = [x.1, weight.1, lens.into_iter().fold(0, usize::max)].map(Array::new);
    let (work, none, scratch) = (pixels * filters, Epilogue::default(), scratch.values());
    case.measure("y", work, || conv.forward(engine, x.values(), weight.values(), none, y.target(), scratch));
    case.measure("dx", work, || conv.input_gradient(engine, y.values(), weight.values(), none, dx.target(), scratch));
    case.measure("dweight", work, || {
        conv.weight_gradient(engine, x.values(), y.values(), Some(dweight.target()), None, scratch);
    });
}

fn attention(case @ Case { engine, .. }: &Case, [batch, heads, positions, depth]: [usize; 4]) {
    let (queries, keys, value_depth, kv_heads) = (positions, positions, depth, heads);
    let layer = Attention {
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        depth,
        value_depth,
        scale: 0.1,
        causal: true,
        dropout: None,
    };
    let (len, strides) = (batch * positions * heads * depth, [positions * heads * depth, depth, heads * depth]);
    let (mut inputs, mut gradients) = ([len; 4].map(Array::new), [len; 3].map(Array::new));
    let [q, k, v, doutput] = inputs.each_mut().map(|array| Strided { values: array.values(), strides });
    let inputs = attention::Inputs { q, k, v, mask: None, bias: None };
    let scratch_len = layer.forward_scratch(engine).max(layer.backward_scratch(engine));
    let mut arrays = [len, layer.stash_len(), scratch_len].map(Array::new);
    let [output, stash, scratch] = arrays.each_mut().map(Array::values);
    // Each product covers half of the square of positions.
    let product = len * positions / 2;
    case.measure("y", 2 * product, || layer.forward(engine, inputs, output, strides, stash, scratch));
    let saved = attention::Saved { output: Strided { values: output, strides }, doutput, stash };
    case.measure("backward", 5 * product, || {
        let [dq, dk, dv] = gradients.each_mut().map(|array| Some(StridedTarget { target: array.target(), strides }));
        layer.backward(engine, inputs, saved, attention::Gradients { dq, dk, dv, dbias: None }, scratch);
    });
}

fn lstm(case @ Case { engine, .. }: &Case, [batch, steps, hidden]: [usize; 3]) {
    let layer = Recurrent { cell: Cell::Lstm, batch, steps, hidden, reverse: false };
    let (state, weight_len) = (batch * hidden, 4 * hidden * hidden);
    let scratch_len = layer.forward_scratch(engine).max(layer.backward_scratch(engine));
    let lens = [4 * steps * state, weight_len, weight_len, steps * state, state, state, layer.stash_len(), scratch_len];
    let mut arrays = lens.map(Array::new);
    let [gates, weight, dweight, y, final_hidden, final_cell, stash, scratch] = arrays.each_mut().map(Array::values);
    let inputs =
        recurrent::Inputs { gates, weight, bias: None, initial_hidden: None, initial_cell: None, lengths: None };
    case.measure("y", batch * steps * weight_len, || {
        let outputs = recurrent::Outputs { y, final_hidden, final_cell, stash };
        layer.forward(engine, inputs, outputs, scratch).expect("there are no lengths");
    });
    let saved = recurrent::Saved { weight, lengths: None, stash, dy: Some(y), dfinal_hidden: None, dfinal_cell: None };
    case.measure("backward", 2 * batch * steps * weight_len, || {
        let (dgates, dweight) = (Some(Target::overwrite(gates)), Some(Target::overwrite(dweight)));
        let gradients = recurrent::Gradients { dgates, dweight, ..Default::default() };
        layer.backward(engine, saved, gradients, scratch).expect("there are no lengths");
    });
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let threads = arguments.next().map_or(Ok(1), |threads| threads.parse())?;
    let filter = arguments.next().unwrap_or_default();
    let engine = Engine::tuned(threads, arguments.next().map_or(Ok(Isa::detect()), |isa| isa.parse())?)?;
    println!("{:44}{:7.1} GFLOP/s", "ceiling", engine.measure_peak() / 1e9);
    let seconds = std::env::var("BENCH_SECONDS").map_or(Ok(0.15), |seconds| seconds.parse())?;
    let duration = Duration::try_from_secs_f64(seconds)?;
    let case = |name| Case { engine: &engine, name, filter: &filter, duration };
    LINEAR.into_iter().for_each(|sizes| linear(&case(format!("linear {sizes:?}")), sizes));
    [[1024, 768, 3072], [2048, 256, 1024]]
        .into_iter()
        .for_each(|sizes| narrow(&case(format!("bf16 {sizes:?}")), sizes));
    let kinds = [BlockType::Q8_0, BlockType::Q6_K, BlockType::Q5_0, BlockType::Q4_K, BlockType::Q4_0];
    kinds.into_iter().for_each(|kind| blocks(&case(format!("blocks {kind}")), kind));
    CONV.into_iter().for_each(|sizes| conv(&case(format!("conv {sizes:?}")), sizes));
    ATTENTION.into_iter().for_each(|sizes| attention(&case(format!("attention {sizes:?}")), sizes));
    LSTM.into_iter().for_each(|sizes| lstm(&case(format!("lstm {sizes:?}")), sizes));
    Ok(())
}
