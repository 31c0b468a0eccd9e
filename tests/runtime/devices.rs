//! The tuned CPU against the interpreter, and both against finite differences.

use slotgrad::device::InstructionSet;
use slotgrad::prelude::*;
use slotgrad::{ErrorKind, Optimization};

use crate::common::*;

struct Network {
    graph: Graph,
    images: (Input, Vec<f32>),
    labels: (Input<i64>, Vec<i64>),
    loss: Output,
}

impl Network {
    /// A convolutional classifier whose sizes are drawn up to `largest`.
    fn random(seed: u64, largest: usize) -> Self {
        let mut random = Random::new(seed);
        let mut size = || if random.below(5) == 0 { 1 } else { 1 + random.below(largest) };
        let [batch, channels, height, width, filters, hidden, classes] = [(); 7].map(|()| size());
        let (kernel, stride) = ([1 + size() % 3, 1 + size() % 3], 1 + size() % 2);
        let g = GraphBuilder::new();
        let (images, x) =
            g.input("images", (Batch.of(batch), Channel.of(channels), Height.of(height), Width.of(width)));
        let (labels, y) = g.index_input("labels", (Batch.of(batch),));
        let x = x
            .conv2d("first", Channel.of(filters), Window::new((Height, Width), kernel).stride(stride).padding(1))
            .relu();
        let x = x + x.conv2d("second", Channel.of(filters), Window::new((Height, Width), 3).padding(1));
        let x = x.max_pool2d(Window::new((Height, Width), 2).padding(1)).flatten((Channel, Height, Width), Feature);
        let logits = x.linear("body", Hidden.of(hidden)).relu().linear("head", Class.of(classes + 1));
        // One rounded mean is too coarse for finite differences to see the small gradients in it.
        logits.output();
        let loss = logits.cross_entropy(Class, y).output();
        let images = (images, noise(seed, batch * channels * height * width));
        Self {
            graph: g.build().unwrap(),
            images,
            labels: (labels, (0..batch).map(|row| (row % (classes + 1)) as i64).collect()),
            loss,
        }
    }

    fn feed(&self) -> Feed<'_> {
        Feed::new().with(self.images.0, &self.images.1).with(self.labels.0, &self.labels.1)
    }

    /// The losses of two steps, and the weights after them.
    fn train(&self, device: Device) -> Vec<f32> {
        let settings = Session::builder(self.graph.clone()).loss(self.loss).optimizer(Sgd::new(0.1).momentum(0.9));
        let mut session = settings.device(device).build().unwrap();
        let losses = [(); 2]
            .map(|()| session.forward(&self.feed()).unwrap().backward().unwrap().update().unwrap().loss().unwrap());
        [losses.to_vec(), snapshot(session.weights())].concat()
    }
}

fn tuned_devices() -> Vec<Device> {
    let settings = InstructionSet::available().into_iter().flat_map(|set| [1, 2, 5].map(|threads| (set, threads)));
    settings.map(|(set, threads)| Device::builder().instruction_set(set).threads(threads).build().unwrap()).collect()
}

#[test]
fn every_instruction_set_and_thread_count_agrees_with_the_interpreter_and_repeats_its_bits() {
    let devices = tuned_devices();
    for seed in 0..24 {
        let network = Network::random(seed, if seed < 20 { 9 } else { 24 });
        let expected = network.train(Device::interpreter());
        for device in &devices {
            let found = network.train(device.clone());
            assert_close(&found, &expected, 1e-5, &format!("seed {seed} on {device:?}"));
            assert_eq!(found, network.train(device.clone()), "seed {seed} on {device:?}");
        }
    }
}

#[test]
fn both_devices_agree_with_finite_differences() {
    for (seed, device) in
        (0..6).flat_map(|seed| [Device::interpreter(), Device::cpu().unwrap()].map(|device| (seed, device)))
    {
        let network = Network::random(seed, 4);
        let coverage = slotgrad::check::Checker::new().device(device).graph(&network.graph, &network.feed()).unwrap();
        assert!(coverage.agreed > 4 * coverage.undecided, "seed {seed}: {coverage:?}");
    }
}

#[test]
fn impossible_devices_are_refused() {
    assert_fails(Device::builder().threads(0).build(), ErrorKind::Device, &["thread"]);
    let foreign = [InstructionSet::Neon, InstructionSet::Avx2].into_iter().find(|set| !set.is_available()).unwrap();
    assert_fails(Device::builder().instruction_set(foreign).build(), ErrorKind::Device, &[&foreign.to_string()]);
}

#[test]
fn a_large_batch_that_is_convolved_in_groups_agrees_with_the_unfused_operators() {
    let g = GraphBuilder::new();
    let (images, x) = g.input("images", (Batch.of(23), Channel.of(2), Height.of(40), Width.of(41)));
    let (window, pool) = (Window::new((Height, Width), 3).padding(1), Window::new((Height, Width), 2));
    let wide = x.conv2d("wide", Channel.of(17), window).tanh();
    let x = (wide.conv2d("first", Channel.of(17), window) + wide).relu();
    let loss = x
        .conv2d("second", Channel.of(18), window)
        .relu()
        .max_pool2d(pool)
        .linear("rows", Hidden.of(70))
        .tanh()
        .sin()
        .mean_all()
        .output();
    let (graph, data) = (g.build().unwrap(), noise(0, 23 * 2 * 40 * 41));
    let others = Vec::from_iter(Optimization::ALL.iter().copied().filter(|pass| *pass != Optimization::Fusion));
    let [found, expected] = [Optimization::ALL, &others].map(|passes| {
        let device = Device::builder().threads(2).build().unwrap();
        let mut session = Session::gradient(graph.clone()).device(device).optimizations(passes).build().unwrap();
        let step = session.forward(&Feed::new().with(images, &data)).unwrap();
        let step = step.backward_from(&Seeds::new().with(loss, &[100.0])).unwrap();
        Vec::from_iter(graph.weights().flat_map(|(name, _)| step.gradient(name).unwrap()))
    });
    assert_close(&found, &expected, 1e-4, "fused against unfused");
}
