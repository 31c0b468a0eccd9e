//! Prints the GFLOP/s of the compute-bound kernels on the shapes of common models: `products [THREADS [FILTER [ISA]]]`.
//!
//! Each figure is the best of many runs on warm caches. Convolutions count the operations of the direct method, so
//! Winograd's can exceed the processor's peak.

use std::error::Error;
use std::time::{Duration, Instant};

use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::linear::Linear;
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::{Engine, Isa, Target};

/// Rows, inputs and outputs.
const LINEAR: [[usize; 3]; 12] = [
    [1024, 1024, 1024],
    [2048, 256, 1024],
    [2048, 1024, 256],
    [2048, 256, 256],
    [128, 784, 512],
    [128, 512, 256],
    [64, 3136, 128],
    [32, 784, 64],
    [128, 256, 10],
    [100, 300, 500],
    [8, 1024, 1024],
    [1, 1024, 1024],
];

/// Batch, side, inputs, outputs, kernel, stride and groups.
const CONV: [[usize; 7]; 14] = [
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

/// A buffer with some slack, and how many values it holds. They start on a cache line, as those of a plan do.
struct Array(Vec<f32>, usize);

impl Array {
    fn new(len: usize) -> Self {
        Self((0..len + 16).map(|index| (index % 251) as f32 / 2510.0 - 0.05).collect(), len)
    }

    fn values(&mut self) -> &mut [f32] {
        let skip = self.0.as_ptr().align_offset(64);
        &mut self.0[skip..][..self.1]
    }

    fn target(&mut self) -> Target<'_> {
        Target::overwrite(self.values())
    }
}

fn measure(name: &str, multiply_adds: usize, mut run: impl FnMut()) {
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < Duration::from_millis(120) {
        let before = Instant::now();
        run();
        best = best.min(before.elapsed());
    }
    let seconds = best.as_secs_f64();
    print!("  {name} {:4.0} ({:7.1} µs)", 2e-9 * multiply_adds as f64 / seconds, 1e6 * seconds);
}

fn linear(engine: &Engine, [rows, inputs, outputs]: [usize; 3]) {
    let (layer, work) = (Linear { rows, inputs, outputs }, rows * inputs * outputs);
    let [mut x, mut weight, mut y] = [rows * inputs, outputs * inputs, rows * outputs].map(Array::new);
    let [mut dx, mut dweight] = [x.1, weight.1].map(Array::new);
    measure("y", work, || layer.forward(engine, x.values(), weight.values(), Epilogue::default(), y.values()));
    measure("dx", work, || layer.input_gradient(engine, y.values(), weight.values(), dx.target()));
    measure("dweight", work, || layer.weight_gradient(engine, x.values(), y.values(), Some(dweight.target()), None));
}

fn conv(engine: &Engine, [batch, side, in_channels, out_channels, kernel, stride, groups]: [usize; 7]) {
    let axis = ConvAxis::new(side, kernel, stride, kernel / 2, 1).expect("the kernel fits");
    let conv = Conv { batch, height: axis, width: axis, in_channels, out_channels, groups };
    let (pixels, filters) = (batch * axis.output * axis.output, out_channels * in_channels / groups * kernel * kernel);
    let [mut x, mut weight, mut y] =
        [batch * side * side * in_channels, filters, pixels * out_channels].map(Array::new);
    let lens =
        [conv.forward_scratch(engine), conv.input_gradient_scratch(engine), conv.weight_gradient_scratch(engine)];
    let [mut dx, mut dweight, mut scratch] = [x.1, weight.1, lens.into_iter().fold(0, usize::max)].map(Array::new);
    let (work, none, scratch) = (pixels * filters, Epilogue::default(), scratch.values());
    measure("y", work, || conv.forward(engine, x.values(), weight.values(), none, y.target(), scratch));
    measure("dx", work, || conv.input_gradient(engine, y.values(), weight.values(), none, dx.target(), scratch));
    measure("dweight", work, || {
        conv.weight_gradient(engine, x.values(), y.values(), Some(dweight.target()), None, scratch);
    });
    print!("  scratch {} KiB", size_of_val(scratch) / 1024);
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let threads = arguments.next().map_or(Ok(1), |threads| threads.parse())?;
    let filter = arguments.next().unwrap_or_default();
    let engine = Engine::tuned(threads, arguments.next().map_or(Ok(Isa::detect()), |isa| isa.parse())?)?;
    let line = |name: String, run: &dyn Fn()| {
        if name.contains(&filter) {
            print!("{name:36}");
            engine.enter(run);
            println!();
        }
    };
    LINEAR.into_iter().for_each(|sizes| line(format!("linear {sizes:?}"), &|| linear(&engine, sizes)));
    CONV.into_iter().for_each(|sizes| line(format!("conv {sizes:?}"), &|| conv(&engine, sizes)));
    Ok(())
}
