//! Kernels for other crates' operators.

use serde::{Deserialize, Serialize};
use slotgrad::check::{Checker, Operand};
use slotgrad::cuda::raw::{Pointer, Temporary, rows, transposed};
use slotgrad::cuda::{Cuda, Function, Grid, Options};
use slotgrad::prelude::*;
use slotgrad::task::{Backward, BackwardKernel, Forward, Kernel, Setup};
use slotgrad::{Define, Error, ErrorKind, Registry, Results, Slots, operator};
use slotgrad_kernels::cuda::sources::LINES;

use crate::common::*;
use crate::noisy::{Noise, losses};

struct NoiseCuda(Function);

impl Kernel for NoiseCuda {
    type Op = Noise;
    type Device = Cuda;

    fn init(op: &Noise, _: Setup<Self>, cuda: &Cuda) -> Result<Self> {
        cuda.compile(&op.source, "noise").map(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, cuda: &Cuda) -> Result<()> {
        let (x, y) = (t.x.read(), t.y.write());
        // SAFETY: the kernel touches `count` elements of each.
        unsafe { cuda.launch(self.0, cuda.grid(x.count()), &[&x, &y, &t.random, &t.step, &x.count()]) }
    }
}

impl BackwardKernel for NoiseCuda {
    fn backward(&mut self, mut t: Backward<Self>, cuda: &Cuda) -> Result<()> {
        let (dy, Some(dx)) = (t.y.grad(), t.x.grad_mut()) else { return Ok(()) };
        // SAFETY: the kernel touches `count` elements of each.
        unsafe { cuda.launch(self.0, cuda.grid(dy.count()), &[&dy, &dx, &t.random, &t.step, &dy.count()]) }
    }
}

const SOURCE: &str = r#"
extern "C" __global__ void noise(const float* x, float* y, Random random, const unsigned long long* step, long long count) {
    FOR_EACH(i, count) y[i] += x[i] * (0.5f + random.stream().uniform(i) * *step);
}"#;

fn device() -> Result<Device> {
    let mut registry = Registry::builtin();
    assert!(registry.register::<Noise>()?.without_kernel::<Cuda>().eq(["test.noise"]));
    assert_eq!(registry.register_kernel::<NoiseCuda>()?.without_kernel::<Cuda>().count(), 0);
    Device::builder().threads(1).build_cuda(Options::new(0).registry(registry))
}

#[test]
fn a_replayed_kernel_gets_each_steps_count_and_random_numbers() -> Result<()> {
    assert_close(&losses(SOURCE, device()?)?, &losses("", Device::interpreter())?, 1e-6, "the losses");
    Ok(())
}

#[test]
fn an_operator_without_a_kernel_is_refused_when_the_session_is_built() {
    assert_fails(
        losses(SOURCE, crate::device::gpu()),
        ErrorKind::Device,
        &["noisy.rs", "test.noise", "register_kernel"],
    );
}

#[test]
fn mistakes_in_a_kernel_are_errors_that_name_it() -> Result<()> {
    let mistakes: [(_, _, &[&str]); 5] = [
        ("x[i] *", "z[i] *", &["does not compile", "(3)", "\"z\" is undefined"]),
        ("extern \"C\"", "", &["no kernel `noise`"]),
        ("long long count", "int count", &["argument 4", "of 4 bytes, but is", "8 bytes"]),
        ("long long count", "double count", &["argument 4", "must be a float"]),
        ("long long count", "long long count, int more", &["takes 6 arguments, but was given 5"]),
    ];
    for (right, wrong, parts) in mistakes {
        assert_fails(
            losses(&SOURCE.replace(right, wrong), device()?),
            ErrorKind::Device,
            &[parts, &["test.noise"]].concat(),
        );
    }
    Ok(())
}

/// The softmax of the products of each row with each key. Only a GPU has a kernel for it.
#[derive(Serialize, Deserialize)]
struct Affinity;

#[operator(Affinity, name = "test.affinity", defined, no_grad)]
struct AffinityCall<Row: Axis, Key: Axis, Feature: Axis> {
    #[input]
    x: Tensor<(Row, Feature)>,
    #[input]
    keys: Tensor<(Key, Feature)>,
    #[output]
    y: Tensor<(Row, Key)>,
}

impl Define for Affinity {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x.linear_with(t.keys).softmax(Self::Key)
    }
}

/// The numbers of rows, features and keys.
struct AffinityCuda([usize; 3]);

impl Kernel for AffinityCuda {
    type Op = Affinity;
    type Device = Cuda;

    fn init(_: &Affinity, s: Setup<Self>, cuda: &Cuda) -> Result<Self> {
        // SAFETY: reserving touches no memory.
        unsafe { cuda.raw() }.reserve(Temporary::Kernel, s.y.count() * size_of::<f32>());
        Ok(Self([s.x.sizes()[0], s.x.sizes()[1], s.keys.sizes()[0]]))
    }

    fn forward(&mut self, mut t: Forward<Self>, cuda: &Cuda) -> Result<()> {
        // SAFETY: all sizes are those of the slots, and the temporary is as large as `y`.
        let (raw, [count, features, keys], y) = (unsafe { cuda.raw() }, self.0, t.y.overwrite());
        let products = raw.temporary(Temporary::Kernel, y.count() * size_of::<f32>())?;
        let (left, right) = (rows(t.x.read(), features), transposed(rows(t.keys.read(), features)));
        raw.multiply([1, count, features, keys], left, right, rows(products, keys), false)?;
        raw.launch(
            raw.builtin(&LINES, "softmax")?,
            Grid::lines(count, keys),
            &[&false, &products, &y.at(), &count, &keys],
        )
    }
}

#[test]
fn a_kernel_of_the_librarys_parts_agrees_with_its_definition() -> Result<()> {
    let operands = [("x", Operand::normal([37, 5])), ("keys", Operand::normal([19, 5]))];
    let mut registry = Registry::builtin();
    let check = |registry: &Registry| {
        let device = Device::builder().threads(1).build_cuda(Options::new(0).registry(registry.clone()))?;
        Checker::new().device(device).definition(Affinity, &operands)
    };
    assert_fails(check(&registry), ErrorKind::Graph, &["test.affinity", "no kernel"]);
    check(registry.register_forward_kernel::<AffinityCuda>()?)
}

/// The products of each row with each key. On a GPU it refuses a negative element.
#[derive(Serialize, Deserialize)]
struct Scores;

#[operator(Scores, name = "test.scores", defined)]
struct ScoresCall<Row: Axis, Key: Axis, Feature: Axis> {
    #[input(saved)]
    x: Tensor<(Row, Feature)>,
    #[input(saved)]
    keys: Tensor<(Key, Feature)>,
    #[output]
    y: Tensor<(Row, Key)>,
}

impl Define for Scores {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x.linear_with(t.keys)
    }
}

/// With the numbers of rows, features and keys.
struct ScoresCuda(Function, [usize; 3]);

impl Kernel for ScoresCuda {
    type Op = Scores;
    type Device = Cuda;

    fn init(_: &Scores, s: Setup<Self>, cuda: &Cuda) -> Result<Self> {
        let source = r#"extern "C" __global__ void check(const float* x, long long count, Fault fault) {
            FOR_EACH(i, count) if (x[i] < 0) fault.raise(i, 0, 0);
        }"#;
        Ok(Self(cuda.compile(source, "check")?, [s.x.sizes()[0], s.x.sizes()[1], s.keys.sizes()[0]]))
    }

    fn forward(&mut self, mut t: Forward<Self>, cuda: &Cuda) -> Result<()> {
        let (x, [count, features, keys]) = (t.x.read(), self.1);
        let fault = cuda.fault(|[at, ..]| Error::new(ErrorKind::Index, format!("element {at} is negative")))?;
        // SAFETY: the kernel reads the elements of `x`.
        unsafe { cuda.launch(self.0, cuda.grid(x.count()), &[&x, &x.count(), &fault]) }?;
        let (x, all_keys) = (x.matrices(count, features), t.keys.read());
        let wrong = cuda.multiply(x, all_keys.matrices(features, keys + 1), t.y.overwrite());
        assert_fails(wrong, ErrorKind::Size, &["check the sizes"]);
        cuda.multiply(x, all_keys.matrices(keys, features).transposed(), t.y.overwrite())
    }
}

impl BackwardKernel for ScoresCuda {
    fn backward(&mut self, mut t: Backward<Self>, cuda: &Cuda) -> Result<()> {
        let [count, features, keys] = self.1;
        let (x, all_keys) = (t.x.read().matrices(count, features), t.keys.read().matrices(keys, features));
        let dy = t.y.grad().matrices(count, keys);
        t.x.grad_target().map_or(Ok(()), |dx| cuda.multiply(dy, all_keys, dx))?;
        t.keys.grad_target().map_or(Ok(()), |dkeys| cuda.multiply(dy.transposed(), x, dkeys))
    }
}

#[test]
fn a_kernel_multiplies_by_cublas_and_its_fault_stops_the_update() -> Result<()> {
    let mut registry = Registry::builtin();
    registry.register_kernel::<ScoresCuda>()?;
    let device = Device::builder().threads(1).build_cuda(Options::new(0).registry(registry))?;
    let operands = [("x", Operand::uniform([37, 5], 0.1, 1.0)), ("keys", Operand::normal([19, 5]))];
    Checker::new().device(device.clone()).definition(Scores, &operands)?;

    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (Batch.of(2), Feature.of(3)));
    let loss = Scores
        .call(&g)
        .x(x)
        .keys(g.weight("keys", (Class.of(4), Feature.of(3)), Init::constant(1.0)))
        .finish()
        .sum_all()
        .output();
    let settings =
        Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.25)).precision(slotgrad::Precision::Bf16);
    let mut session = settings.device(device).build()?;
    let mut step = |x: [f32; 6]| session.forward(&Feed::new().with(input, &x))?.backward()?.update()?.loss();
    assert_eq!([step([1.0; 6])?, step([1.0; 6])?, step([1.0; 6])?], [24.0, 12.0, 0.0]);
    assert_fails(step([1.0, 1.0, 1.0, 1.0, -1.0, 1.0]), ErrorKind::Index, &["element 4 is negative", "test.scores"]);
    assert_eq!(snapshot(session.weights()), [-0.5; 12]);
    Ok(())
}
