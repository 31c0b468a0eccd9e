//! Random graphs give the interpreter's unplanned results with every pass on, with each one off, recomputed,
//! partitioned and traced.

use slotgrad::Optimization;
use slotgrad::cost::CostModel;
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;
use slotgrad::session::phase::Gradient;

use crate::common::*;
use crate::costs::limited;
use crate::memory::assert_no_overlap;

type Image<'g> = Tensor<'g, (Batch, Channel, Height, Width)>;

struct Case {
    graph: Graph,
    input: Input,
    /// The elements of one sample.
    sample: usize,
    outputs: Vec<Output<(Batch, Channel, Height, Width)>>,
    loss: Output,
}

/// Values are reused, viewed, left unused and joined at random, around tied weights, constants and state.
fn random_case(seed: u64, with_marks: bool) -> Case {
    let (g, mut input) = (GraphBuilder::new(), None);
    let (x, outputs, loss) = random_model(seed, with_marks, drop, |(channels, height, width)| {
        input.insert(g.input("x", (Batch.up_to(3), channels, height, width))).1
    });
    let (sample, input) = (x.size(Channel) * x.size(Height) * x.size(Width), input.unwrap().0);
    let (loss, outputs) = (loss.output(), outputs.map(Tensor::output).to_vec());
    Case { graph: g.build().unwrap(), input, sample, outputs, loss }
}

/// The input, two results and the loss. `peek` sees each value as it is made.
fn random_model<'g>(
    seed: u64,
    with_marks: bool,
    mut peek: impl FnMut(Image<'g>),
    input: impl FnOnce((Dim<Channel>, Dim<Height>, Dim<Width>)) -> Image<'g>,
) -> (Image<'g>, [Image<'g>; 2], Tensor<'g, ()>) {
    let mut random = Random::new(seed);
    let (channels, side) = (2 + random.below(3), 2 + random.below(3));
    let sizes = (Channel.of(channels), Height.of(side), Width.of(side));
    let x = input(sizes);
    let g = x.graph();
    let constant = g.constant(sizes, &noise(seed, channels * side * side)).sin().broadcast_like(x);
    let mut pool = vec![constant, g.weight("start", sizes, Init::normal(0.0, 1.0)).broadcast_like(x), x];
    for block in 0..2 + random.below(5) {
        let (is_marked, length) = (random.below(3) == 0, 1 + random.below(6));
        let mut body = || {
            for index in 0..length {
                let (x, other) = (random.pick(&pool[pool.len() - 2..]), random.pick(&pool));
                pool.push(random_move(&mut random, &format!("layer{block}_{index}"), x, other));
                peek(pool[pool.len() - 1]);
            }
        };
        if is_marked && with_marks { g.recompute(body) } else { body() }
    }
    let chosen = [pool[pool.len() - 1], random.pick(&pool), pool[1]];
    (x, [chosen[0], chosen[1]], (chosen[0] * chosen[1] + chosen[2]).sin().mean_all())
}

fn random_move<'g>(random: &mut Random, name: &str, x: Image<'g>, other: Image<'g>) -> Image<'g> {
    let (g, channels, side) = (x.graph(), x.size(Channel), x.size(Width));
    let all = (x.dim(Batch), x.dim(Channel), x.dim(Height), x.dim(Width));
    let window = Window::new((Height, Width), 3).padding(1);
    let conv = || x.conv2d(format!("{name}.conv"), Channel.of(channels), window);
    match random.below(27) {
        0 => x.tanh(),
        1 => x.relu(),
        2 => x.gelu() * other.sigmoid(),
        3 => (x + x) * 0.5,
        4 => (x * x).sin() - other,
        5 => x + other,
        6 => other - x.silu() / (other * other + 1.0),
        7 => conv(),
        8 => (conv() + other).relu(),
        9 => conv().relu().max_pool2d(window.stride(1)),
        10 => random.pick(&[Image::relu, Image::tanh, Image::gelu])(x.linear(name, Width.of(side))),
        11 => other + g.shared(|| x.linear("tied", Width.of(side))),
        12 => x.batch_norm(name, Channel),
        13 => (conv().batch_norm(name, Channel) + other).relu(),
        14 => conv().batch_norm(name, Channel).relu(),
        15 => x.layer_norm(name, Width),
        16 => x.softmax(Channel) + x.softmax(Channel),
        17 => x.dropout(0.3),
        18 => x.permute((Batch, Channel, Width, Height)).with_axes((Batch, Channel, Height, Width)),
        19 => {
            // Under other names, the axes may be mixed.
            let renamed = x.permute((Batch, Width, Channel, Height)).with_axes((Batch, Hidden, Class, Seq));
            renamed.flatten((Hidden, Class), Feature).reshape(all)
        }
        20 => x - other.mean(Height).broadcast_like(x),
        21 => {
            let [first, rest] = x.split(Channel, [1, channels - 1]);
            rest.concat(Channel, [first])
        }
        22 => x.split(Width, [1, side - 1])[0].sum(Width).broadcast_like(x) * other.cos(),
        23 => x.slice(1, Height.of(side - 1)).slice(1, Channel.of(1)).mean((Channel, Height)).broadcast_like(x) + x,
        24 => x * other.detach().tanh(),
        25 => x.softmax(Height).log() * 0.1,
        _ => {
            let memory = g.state(name, (x.dim(Channel),), Init::constant(0.5));
            memory.assign(memory.read() * 0.5 + x.mean((Batch, Height, Width)).tanh());
            x * memory.read().broadcast_like(x)
        }
    }
}

/// The outputs, gradients and states of a full and a short step, then the results of an evaluation.
fn results(case: &Case, device: &Device, optimizations: &[Optimization], nudge: f32) -> Vec<Vec<f32>> {
    results_of(case, Session::gradient(case.graph.clone()).device(device.clone()).optimizations(optimizations), nudge)
}

fn results_of(case: &Case, settings: SessionBuilder<Gradient>, nudge: f32) -> Vec<Vec<f32>> {
    let (mut session, mut results) = (settings.build().unwrap(), Vec::new());
    assert_no_overlap(session.memory_report());
    let nudged = |values: Vec<f32>| {
        Vec::from_iter(
            values
                .iter()
                .zip(noise(nudge.to_bits().into(), values.len()))
                .map(|(value, by)| value * (1.0 + by * nudge)),
        )
    };
    for (name, _) in case.graph.weights() {
        session.set_weight(name, &nudged(session.weights().get(name).unwrap())).unwrap();
    }
    for rows in [3, 2] {
        let [data, first, second] = [1, 2, 3].map(|seed| nudged(noise(seed, rows * case.sample)));
        let feed = Feed::new().with(case.input, &data);
        let seeds = Seeds::new().with(case.loss, &[1.5]).with(case.outputs[0], &first).with(case.outputs[1], &second);
        let step = session.forward(&feed).unwrap().backward_from(&seeds).unwrap();
        results.extend(case.outputs.iter().map(|&output| step.get(output).unwrap().to_vec()));
        results.extend(case.graph.weights().map(|(name, _)| step.gradient(name).unwrap()));
        results.push(step.input_gradient(case.input).unwrap());
        results.push(snapshot(session.weights()));
        results.push(session.predict(&feed, case.outputs[0]).unwrap().to_vec());
    }
    results
}

/// `.ci/release` and the scripts for the GPUs ask for more.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("RANDOM_GRAPHS").map_or(20, |count| count.parse().unwrap())
}

/// How far each result moves, as a share of its size, when data, weights or sums move in their last bits. A norm of
/// nearly constant values, for one, magnifies rounding a thousandfold, and no pass is to blame for that.
fn sensitivities(case: &Case, expected: &[Vec<f32>]) -> Vec<f32> {
    let devices = [
        (Device::interpreter(), 2.0),
        (Device::interpreter(), 3.0),
        (Device::cpu().unwrap(), 0.0),
        (Device::cpu().unwrap(), 2.0),
    ];
    let nudged = devices.map(|(device, bits)| results(case, &device, &[], bits * f32::EPSILON));
    let sensitivity = |(index, expected): (usize, &Vec<f32>)| {
        let moves =
            nudged.iter().flat_map(|other| other[index].iter().zip(expected).map(|(other, own)| (other - own).abs()));
        moves.fold(0.0, f32::max) / expected.iter().fold(1f32, |largest, value| largest.max(value.abs()))
    };
    expected.iter().enumerate().map(sensitivity).collect()
}

#[test]
fn no_pass_changes_the_results() {
    let (interpreter, cpu) = (Device::interpreter(), Device::cpu().unwrap());
    for seed in seeds() {
        let (case, unmarked) = (random_case(seed, true), random_case(seed, false));
        let expected = results(&unmarked, &interpreter, &[], 0.0);
        let sensitivities = sensitivities(&unmarked, &expected);
        let without = Optimization::ALL.iter().map(|off| (&interpreter, Some(*off)));
        for (device, off) in without.chain([(&interpreter, None), (&cpu, None)]) {
            let passes = Vec::from_iter(Optimization::ALL.iter().copied().filter(|pass| Some(*pass) != off));
            for (index, (found, expected)) in results(&case, device, &passes, 0.0).iter().zip(&expected).enumerate() {
                let context = format!("result {index} of seed {seed} on {device:?} without {off:?}");
                assert_close(found, expected, (16.0 * sensitivities[index]).max(2e-4), &context);
            }
        }
    }
}

/// Fewer seeds, since each chain of elementwise operators is compiled.
#[test]
#[ignore = "needs a GPU, or what `.ci/cuda` or `.ci/wgpu` sets up"]
fn the_results_are_the_same_on_a_gpu() -> Result<()> {
    for seed in seeds().step_by(6) {
        let case = random_case(seed, true);
        let expected = results(&case, &Device::interpreter(), &[], 0.0);
        let found = results(&case, &crate::test_gpu::gpu(), Optimization::ALL, 0.0);
        for ((found, expected), sensitivity) in found.iter().zip(&expected).zip(sensitivities(&case, &expected)) {
            assert_close(found, expected, (16.0 * sensitivity).max(2e-4), &format!("seed {seed}"));
        }
    }
    Ok(())
}

#[test]
fn no_partition_changes_the_results() -> Result<()> {
    let (mut costs, mut partitioned) = (CostModel::new(), 0);
    for seed in seeds().step_by(3) {
        let case = random_case(seed, true);
        let (expected, settings) =
            (results(&case, &Device::interpreter(), &[], 0.0), Session::gradient(case.graph.clone()));
        let limit = settings.clone().device(limited("one", 0)).memory_report()?.by_device[0] * 4 / 5;
        let devices = ["a", "b", "c"].map(|name| limited(name, 8 * limit));
        // It fills the devices only while the graph is partitioned, which leaves room for the other batches' plans.
        let ballast = devices.each_ref().map(|device| {
            let g = GraphBuilder::new();
            g.weight("ballast", (Feature.of(7 * limit / 4),), Init::zeros()).slice(0, Feature.of(0)).output();
            Session::inference(g.build().unwrap()).device(device.clone()).build().unwrap()
        });
        let Ok(settings) = costs.partition(settings, &devices) else { continue };
        drop(ballast);
        partitioned += usize::from(settings.clone().memory_report()?.by_device.len() > 1);
        for ((found, expected), sensitivity) in
            results_of(&case, settings, 0.0).iter().zip(&expected).zip(sensitivities(&case, &expected))
        {
            assert_close(found, expected, (16.0 * sensitivity).max(2e-4), &format!("seed {seed}"));
        }
    }
    assert!(partitioned * 6 > seeds().count(), "only {partitioned} graphs were partitioned");
    Ok(())
}

#[test]
fn a_trace_gives_the_results_of_its_graph_whatever_is_read_on_the_way() -> Result<()> {
    for seed in seeds() {
        let (case, mut dice) = (random_case(seed, true), Random::new(!seed));
        let expected = results(&case, &Device::interpreter(), &[], 0.0);
        let [data, first, second] = [1, 2, 3].map(|seed| noise(seed, 3 * case.sample));
        let mut session = Session::traced().build()?;
        let step = session.trace()?;
        let peek = |x: Image<'_>| assert!(dice.below(3) > 0 || x.value().is_ok());
        let (x, outputs, loss) =
            random_model(seed, true, peek, |sizes| step.data((Batch.of(3), sizes.0, sizes.1, sizes.2), &data));
        let seeded = |output: usize, seed| {
            (outputs[output] * step.data((x.dim(Batch), x.dim(Channel), x.dim(Height), x.dim(Width)), seed)).sum_all()
        };
        let total = loss * 1.5 + seeded(0, &first[..]) + seeded(1, &second[..]);
        let mut found = vec![outputs[0].value()?.into_vec(), outputs[1].value()?.into_vec()];
        let input_gradient =
            total.gradient(x).map_or(vec![0.0; data.len()], |gradient| gradient.value().unwrap().into_vec());
        let step = step.backward(total)?;
        for (name, tensor) in case.graph.weights() {
            found.push(step.gradient(name)?.unwrap_or(vec![0.0; tensor.count()]));
        }
        found.push(input_gradient);
        for ((found, expected), sensitivity) in found.iter().zip(&expected).zip(sensitivities(&case, &expected)) {
            assert_close(found, expected, (16.0 * sensitivity).max(2e-4), &format!("seed {seed}"));
        }
    }
    Ok(())
}
