//! The linear layer with narrow tensors, packed weights and rows that nobody needs, against the plain layer on the same numbers.

use half::{bf16, f16};
use slotgrad_kernels::linear::{Linear, Weight};
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::{AnyTarget, BlockType, Engine, Floats, Precision, Store, Target};

use crate::support::{Buffer, Random, assert_close, stale, tuned_engines};

const KINDS: [BlockType; 12] = {
    use BlockType::*;
    [Q8_0, Q5_0, Q5_1, Q4_0, Q4_1, Q6_K, Q5_K, Q4_K, Q3_K, Q2_K, IQ4_NL, IQ4_XS]
};

enum Stored {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
    Blocks(BlockType, Vec<u8>),
}

impl Stored {
    fn activations(random: &mut Random, len: usize) -> Self {
        let values = random.values(len);
        if random.flip() { Self::F32(values) } else { Self::Bf16(values.into_iter().map(bf16::from_f32).collect()) }
    }

    /// Any bytes are a block, but only some have scales near 1/256.
    fn blocks(random: &mut Random, kind: BlockType, len: usize) -> Self {
        let mut bytes = Vec::new();
        while bytes.len() < kind.bytes_of(len) {
            let (block, mut values) =
                (Vec::from_iter((0..kind.bytes()).map(|_| random.below(256) as u8)), stale(kind.count()));
            Floats::Blocks(kind, &block).widen(0, &mut values);
            bytes.extend(block.iter().filter(|_| values.iter().all(|value| value.abs() < 2.0)));
        }
        Self::Blocks(kind, bytes)
    }

    fn floats(&self) -> Floats<'_> {
        match self {
            Self::F32(values) => Floats::F32(values),
            Self::Bf16(values) => Floats::Bf16(values),
            Self::F16(values) => Floats::F16(values),
            Self::Blocks(kind, bytes) => Floats::Blocks(*kind, bytes),
        }
    }

    /// With zeros in the rows that are not `needed`.
    fn wide(&self, needed: &[u8]) -> Vec<f32> {
        let mut values = stale(self.floats().count());
        self.floats().widen(0, &mut values);
        clear(&mut values, needed);
        values
    }
}

fn clear(values: &mut [f32], needed: &[u8]) {
    let width = (values.len() / needed.len().max(1)).max(1);
    values.chunks_mut(width).zip(needed).filter(|(_, needed)| **needed == 0).for_each(|(row, _)| row.fill(0.0));
}

/// Has `run` store into a `buffer` of either type, and checks the result against the `expected` one before it was stored.
fn check_result(buffer: &Buffer, is_narrow: bool, expected: &[f32], what: &str, run: impl FnOnce(AnyTarget)) {
    let mut narrow = Vec::from_iter(buffer.values.iter().copied().map(bf16::from_f32));
    let mut wide = Vec::from_iter(narrow.iter().map(|value| value.to_f32()));
    let before = |at: usize| if buffer.store == Store::Add { wide[at] } else { 0.0 };
    let expected = Vec::from_iter(expected.iter().enumerate().map(|(at, value)| value + before(at)));
    if is_narrow {
        run(AnyTarget::Bf16(&mut narrow, buffer.store));
        // What is left beyond half a unit of the last place must be as small as any other error.
        let nearest = |(own, exact): (&bf16, &f32)| {
            own.to_f32() - (own.to_f32() - exact).clamp(-exact.abs() / 256.0, exact.abs() / 256.0)
        };
        wide = narrow.iter().zip(&expected).map(nearest).collect();
    } else {
        run(Target { values: &mut wide, store: buffer.store }.into());
    }
    assert_close(&wide, &expected, what);
}

fn check(engines: &[Engine], random: &mut Random, layer: Linear, weight: &Stored) {
    let Linear { rows, inputs, outputs } = layer;
    let precision = random.pick(&[Precision::F32, Precision::F32, Precision::Bf16, Precision::F16]);
    let (run, share) = (random.pick(&[1, 7, 40]), if rows > 8 { random.pick(&[0, 1, 1, 2, 4]) } else { 0 });
    let needed =
        Vec::from_iter((0..rows).step_by(run).flat_map(|_| vec![u8::from(random.below(4) >= share); run]).take(rows));
    let [x, dy] = [inputs, outputs].map(|width| Stored::activations(random, rows * width));
    let [is_y_narrow, is_dx_narrow] =
        [inputs, outputs].map(|terms| random.flip() && terms <= Linear::MOST_NARROW_TERMS);
    let residual = if is_y_narrow {
        Stored::activations(random, rows * outputs)
    } else {
        Stored::F32(random.values(rows * outputs))
    };
    let (bias, relu, has_residual) = (random.maybe_values(outputs), random.flip(), random.flip());

    let (reference, wide) = (Engine::reference().with_precision(precision), weight.wide(&[]));
    let [wide_x, wide_dy, wide_residual] = [&x, &dy, &residual].map(|own| own.wide(&needed));
    let [mut y, mut dx, mut dweight, mut dbias] = [rows * outputs, rows * inputs, outputs * inputs, outputs].map(stale);
    let epilogue = Epilogue { bias: bias.as_deref(), residual: has_residual.then_some(&wide_residual[..]), relu };
    layer.forward(&reference, &wide_x, &wide, epilogue, &mut y);
    clear(&mut y, &needed);
    layer.input_gradient(&reference, &wide_dy, &wide, Target::overwrite(&mut dx));
    layer.weight_gradient(
        &reference,
        &wide_x,
        &wide_dy,
        Some(Target::overwrite(&mut dweight)),
        Some(Target::overwrite(&mut dbias)),
    );

    let (own, buffers) = (layer.rows(Some(&needed)), [&dx, &dweight, &dbias].map(|own| random.buffer(own.len())));
    let epilogue = Epilogue { bias: bias.as_deref(), residual: has_residual.then(|| residual.floats()), relu };
    for engine in engines.iter().map(|engine| engine.with_precision(precision)) {
        let what = |result: &str| {
            format!("{result} of {layer:?} with {:.12} on {engine:?}", format!("{:?}", weight.floats().part(0, 0)))
        };
        let mut packed = layer.packing(&engine).map(|packing| stale(packing.len));
        packed.iter_mut().for_each(|packed| layer.pack(&engine, weight.floats(), packed));
        for weight in [Weight::Stored(weight.floats())].into_iter().chain(packed.as_deref().map(Weight::Packed)) {
            check_result(&Buffer::stale(y.len()), is_y_narrow, &y, &what("y"), |y| {
                own.forward(&engine, x.floats(), weight, epilogue, y)
            });
        }
        check_result(&buffers[0], is_dx_narrow, &dx, &what("dx"), |dx| {
            own.input_gradient(&engine, dy.floats(), weight.floats(), dx)
        });
        check_result(&buffers[1], false, &dweight, &what("dweight"), |sums| {
            own.weight_gradient(&engine, x.floats(), dy.floats(), sums.wide(), None)
        });
        check_result(&buffers[2], false, &dbias, &what("dbias"), |sums| {
            own.weight_gradient(&engine, x.floats(), dy.floats(), None, sums.wide())
        });
    }
}

#[test]
fn any_types_and_rows_agree_with_the_plain_layer() {
    let (engines, mut random) = (tuned_engines(), Random(31));
    let large = [[1, 1100, 90], [5, 700, 67], [75, 1024, 70], [60, 1301, 33], [1200, 20, 37], [30, 19, 1500]];
    let small = Vec::from_iter(
        (0..150).map(|turn| [random.size(if turn % 3 == 0 { 8 } else { 90 }), random.size(150), random.size(150)]),
    );
    for [rows, inputs, outputs] in small.into_iter().chain(large).chain(large) {
        let weight = match Stored::activations(&mut random, inputs * outputs) {
            Stored::F32(values) if random.flip() => Stored::F16(values.into_iter().map(f16::from_f32).collect()),
            other => other,
        };
        check(&engines, &mut random, Linear { rows, inputs, outputs }, &weight);
    }
}

#[test]
fn every_type_of_block_agrees_with_its_widened_weights() {
    let (engines, mut random) = (tuned_engines(), Random(32));
    for (kind, rows) in KINDS.into_iter().flat_map(|kind| [1, 1, 1, 3, 20].map(|rows| (kind, rows))) {
        let (inputs, outputs) = (kind.count() * (1 + random.below(3)), 1 + random.below(20));
        let weight = Stored::blocks(&mut random, kind, inputs * outputs);
        check(&engines, &mut random, Linear { rows, inputs, outputs }, &weight);
    }
}

#[test]
fn rounding_to_blocks_errs_by_less_than_a_level() {
    let values = Random(33).values(32 * 50);
    for (kind, level) in [(BlockType::Q8_0, 1.0 / 127.0), (BlockType::Q4_0, 1.0 / 7.0)] {
        let (mut bytes, mut rounded) = (vec![0; kind.bytes_of(values.len())], stale(values.len()));
        kind.quantize(&values, &mut bytes);
        Floats::Blocks(kind, &bytes).widen(0, &mut rounded);
        let errors = Vec::from_iter(values.iter().zip(rounded).map(|(exact, rounded)| (exact - rounded).abs()));
        let mean = errors.iter().sum::<f32>() / errors.len() as f32;
        assert!(errors.iter().all(|&error| error < 1.5 * level) && mean < 0.26 * level, "{kind} errs by {mean}");
    }
}

/// A model that is loaded for inference packs its weights, and must predict what it did while it was trained.
#[test]
fn a_packed_weight_gives_the_same_bits() {
    let (engines, mut random) = (tuned_engines(), Random(32));
    let shapes = [[32, 24, 2], [32, 64, 5], [9, 1100, 40], [13, 1100, 9], [20, 9000, 12], [40, 1, 30], [99, 700, 17]];
    let drawn = Vec::from_iter((0..40).map(|_| [random.size(90), random.size(300), random.size(40)]));
    let mut compared = 0;
    for [rows, inputs, outputs] in shapes.into_iter().chain(drawn) {
        let (layer, bias) = (Linear { rows, inputs, outputs }, random.values(outputs));
        let [x, weight] = [rows * inputs, outputs * inputs].map(|len| random.values(len));
        for engine in &engines {
            let Some(packing) = layer.packing(engine) else { continue };
            let mut packed = stale(packing.len);
            layer.pack(engine, Floats::F32(&weight), &mut packed);
            let [stored, packed] = [Weight::Stored(Floats::F32(&weight)), Weight::Packed(&packed)].map(|weight| {
                let (mut y, epilogue) =
                    (stale(rows * outputs), Epilogue { bias: Some(&bias), residual: None, relu: false });
                layer.rows(None).forward(engine, Floats::F32(&x), weight, epilogue, Target::overwrite(&mut y).into());
                y
            });
            assert!(stored == packed, "{layer:?} on {engine:?}");
            compared += 1;
        }
    }
    assert!(compared >= 10 * engines.len(), "only {compared} were packed");
}
