//! The workloads in Burn, on wgpu or on Flex, which is the CPU back end that its makers measure as faster than `ndarray`.

use burn::module::Param;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::pool::MaxPool2dConfig;
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::optim::{AdamConfig, AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::{gelu_approximate, relu};
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;

use crate::{BATCHES, Result, Step};

#[derive(Module, Debug)]
struct Mlp {
    hidden: Vec<Linear>,
    head: Linear,
}

impl Mlp {
    fn new(widths: &[usize], device: &Device) -> Self {
        let hidden = widths.windows(2).map(|sizes| LinearConfig::new(sizes[0], sizes[1]).init(device)).collect();
        Self { hidden, head: LinearConfig::new(widths[widths.len() - 1], 10).init(device) }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.head.forward(self.hidden.iter().fold(x, |x, layer| relu(layer.forward(x))))
    }
}

#[derive(Module, Debug)]
struct Cnn {
    convolutions: Vec<Conv2d>,
    mlp: Mlp,
}

impl Cnn {
    fn new(device: &Device) -> Self {
        let conv = |channels| Conv2dConfig::new(channels, [3, 3]).with_padding(PaddingConfig2d::Same).init(device);
        Self { convolutions: vec![conv([1, 32]), conv([32, 64])], mlp: Mlp::new(&[3136, 128], device) }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<2> {
        let pool = MaxPool2dConfig::new([2, 2]).with_strides([2, 2]).init();
        self.mlp.forward(self.convolutions.iter().fold(x, |x, conv| pool.forward(relu(conv.forward(x)))).flatten(1, 3))
    }
}

#[derive(Module, Debug)]
struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    out: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(device: &Device) -> Self {
        let [qkv, out, up, down] = [(256, 768), (256, 256), (256, 1024), (1024, 256)]
            .map(|(from, to)| LinearConfig::new(from, to).init(device));
        Self { norms: [256; 2].map(|width| LayerNormConfig::new(width).init(device)), qkv, out, up, down }
    }

    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let qkv = self.qkv.forward(self.norms[0].forward(x.clone()));
        let [q, k, v] =
            [0, 256, 512].map(|first| qkv.clone().narrow(2, first, 256).reshape([16, 128, 4, 64]).swap_dims(1, 2));
        let mixed = attention(q, k, v, None, None, AttentionModuleOptions { is_causal: true, ..Default::default() });
        let x = x + self.out.forward(mixed.swap_dims(1, 2).reshape([16, 128, 256]));
        x.clone() + self.down.forward(gelu_approximate(self.up.forward(self.norms[1].forward(x))))
    }
}

#[derive(Module, Debug)]
struct Gpt {
    tokens: Embedding,
    positions: Param<Tensor<3>>,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

impl Gpt {
    fn new(device: &Device) -> Self {
        Self {
            tokens: EmbeddingConfig::new(256, 256).init(device),
            positions: Param::from_tensor(Tensor::random([1, 128, 256], Distribution::Normal(0.0, 0.02), device)),
            blocks: (0..4).map(|_| Block::new(device)).collect(),
            norm: LayerNormConfig::new(256).init(device),
            head: LinearConfig::new(256, 256).init(device),
        }
    }

    fn forward(&self, ids: Tensor<2, Int>) -> Tensor<2> {
        let x = self.blocks.iter().fold(self.tokens.forward(ids) + self.positions.val(), |x, block| block.forward(x));
        self.head.forward(self.norm.forward(x)).flatten(0, 1)
    }
}

pub fn step(workload: &str, flags: &[&str]) -> Result<Step> {
    let device = match flags {
        [] => Device::flex(),
        #[cfg(feature = "wgpu")]
        ["--device", "wgpu"] => Device::wgpu(Default::default()),
        _ => return Err("the only flag is `--device wgpu`, which needs a build with `--features wgpu`".into()),
    };
    let (device, normal, adam) = (&device.autodiff(), Distribution::Normal(0.0, 1.0), AdamConfig::new().init());
    let labels = |count: usize, classes| Tensor::random([count], Distribution::Uniform(0.0, classes), device);
    Ok(match workload {
        "mlp" => train(Mlp::new(&[784, 512, 256], device), Mlp::forward, adam, device, || {
            (Tensor::random([128, 784], normal, device), labels(128, 10.0))
        }),
        "cnn" => train(Cnn::new(device), Cnn::forward, adam, device, || {
            (Tensor::random([64, 1, 28, 28], normal, device), labels(64, 10.0))
        }),
        "gpt" => train(Gpt::new(device), Gpt::forward, AdamWConfig::new().init(), device, || {
            (labels(16 * 128, 256.0).reshape([16, 128]), labels(16 * 128, 256.0))
        }),
        _ => return Err(format!("unknown workload {workload}: choose mlp, cnn or gpt").into()),
    })
}

fn train<M: Module + 'static, X: Clone + 'static>(
    model: M,
    forward: fn(&M, X) -> Tensor<2>,
    mut optimizer: ModuleOptimizer,
    device: &Device,
    draw: impl Fn() -> (X, Tensor<1, Int>),
) -> Step {
    let (batches, criterion) = ([(); BATCHES].map(|()| draw()), CrossEntropyLossConfig::new().init(device));
    let mut kept = Some(model);
    Box::new(move |index| {
        let (model, (x, labels)) = (kept.take().expect("each step puts the model back"), batches[index].clone());
        let loss = criterion.forward(forward(&model, x), labels);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        kept = Some(optimizer.step(1e-3, model, gradients));
        Ok(loss.into_scalar())
    })
}
