//! At full size each model has its published number of parameters, and a small one learns a batch by heart.

#[path = "onnx/round_trip.rs"]
mod round_trip;

use std::time::Duration;

use slotgrad::metrics::{Classification, Mean, Regression, Throughput};
use slotgrad::models::axes::*;
use slotgrad::models::{self, Bert, CandleUno, Dlrm, Gpt2, InceptionV3, Mlp, ResNet, Transformer};
use slotgrad::prelude::*;
use slotgrad::{AnyTensor, ErrorKind};

const SAMPLES: usize = 4;
const BATCH: Dim<Batch> = Batch.up_to(SAMPLES);

/// A graph under construction, with seeded data for each of its inputs.
#[derive(Default)]
struct Data {
    floats: Vec<(Input, Vec<f32>)>,
    indices: Vec<(Input<i64>, Vec<i64>)>,
    masks: Vec<(Input<bool>, Vec<bool>)>,
    state: u64,
}

impl Data {
    /// A number below `bound` for each element of `tensor`.
    fn draw(&mut self, tensor: AnyTensor<'_>, bound: u64) -> impl Iterator<Item = u64> {
        (0..tensor.tensor_type().unwrap().count()).map(move |_| {
            self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (self.state >> 33) % bound
        })
    }

    fn floats<'g, D: slotgrad::Dims>(&mut self, g: &'g GraphBuilder, dims: D) -> Tensor<'g, D::Shape> {
        let (input, x) = g.input(format!("floats{}", self.floats.len()), dims);
        let values = self.draw(x.erase(), 2001).map(|number| number as f32 / 1000.0 - 1.0).collect();
        self.floats.push((input, values));
        x
    }

    fn indices<'g, D: slotgrad::Dims>(
        &mut self,
        g: &'g GraphBuilder,
        dims: D,
        bound: u64,
    ) -> Tensor<'g, D::Shape, i64> {
        let (input, x) = g.index_input(format!("indices{}", self.indices.len()), dims);
        let values = self.draw(x.erase(), bound).map(|number| number as i64).collect();
        self.indices.push((input, values));
        x
    }

    /// True but for every fifth element.
    fn mask<'g, D: slotgrad::Dims>(&mut self, g: &'g GraphBuilder, dims: D) -> Tensor<'g, D::Shape, bool> {
        let (input, x) = g.mask_input("mask", dims);
        let values = self.draw(x.erase(), 1).enumerate().map(|(position, _)| position % 5 != 4).collect();
        self.masks.push((input, values));
        x
    }

    fn feed(&self) -> Feed<'_> {
        let feed = self.floats.iter().fold(Feed::new(), |feed, (input, values)| feed.with(*input, values));
        let feed = self.indices.iter().fold(feed, |feed, (input, values)| feed.with(*input, values));
        self.masks.iter().fold(feed, |feed, (input, values)| feed.with(*input, values))
    }
}

fn labels(g: &GraphBuilder) -> Tensor<'_, (Batch,), i64> {
    g.arange(Batch.of(SAMPLES))
}

/// Asserts that a diagnosis finds nothing, and trains until the loss is a fiftieth of the first.
fn assert_overfits(loss: impl for<'g> FnOnce(&'g GraphBuilder, &mut Data) -> Tensor<'g, ()>) -> Result<()> {
    let (g, mut data) = (GraphBuilder::new(), Data::default());
    let loss = loss(&g, &mut data).output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(5e-3)).deny_warnings().build()?;
    let diagnosis = session.diagnose(&data.feed())?;
    assert!(diagnosis.findings().is_empty(), "{diagnosis}");
    let mut step = || session.forward(&data.feed())?.backward()?.update()?.loss();
    let first = step()?;
    for _ in 0..400 {
        if step()? < first / 50.0 {
            return Ok(());
        }
    }
    panic!("the loss went from {first} to {}", step()?);
}

fn graph(model: impl FnOnce(&GraphBuilder, &mut Data)) -> Result<Graph> {
    let g = GraphBuilder::new();
    model(&g, &mut Data::default());
    g.build()
}

fn sizes_of(graph: &Graph, weight: &str) -> Vec<usize> {
    graph.weights().find(|(name, _)| *name == weight).unwrap_or_else(|| panic!("no weight `{weight}`")).1.sizes()
}

fn images<'g>(g: &'g GraphBuilder, data: &mut Data, size: usize) -> Tensor<'g, (Batch, Channel, Height, Width)> {
    data.floats(g, (Batch.of(SAMPLES), Channel.of(3), Height.of(size), Width.of(size)))
}

#[test]
fn mlp() -> Result<()> {
    let lenet = graph(|g, data| _ = models::mlp(data.floats(g, (BATCH, Feature.of(784))), &Mlp::new([300, 100], 10)))?;
    assert_eq!(lenet.parameter_count(), 266_610);
    assert_overfits(|g, data| {
        let x = data.floats(g, (Batch.of(SAMPLES), Feature.of(6)));
        models::mlp(x, &Mlp::new([16, 16], 4)).cross_entropy(Class, labels(g))
    })
}

#[test]
fn resnet() -> Result<()> {
    let full = |config, size| graph(|g, data| _ = models::resnet(images(g, data, size), &config));
    assert_eq!(full(ResNet::resnet18(), 224)?.parameter_count(), 11_689_512);
    assert_eq!(full(ResNet::resnet20(), 32)?.parameter_count(), 272_474);
    let deep = full(ResNet::resnet50(), 224)?;
    assert_eq!(deep.parameter_count(), 25_557_032);
    assert_eq!(sizes_of(&deep, "layer1.0.downsample.0.weight"), [256, 64, 1, 1]);
    assert_eq!(sizes_of(&deep, "layer4.2.bn3.bias"), [2048]);
    [ResNet::resnet20(), ResNet::resnet50()].into_iter().try_for_each(|mut config| {
        (config.blocks, config.width, config.classes) = (vec![1, 2], 8, 4);
        assert_overfits(|g, data| models::resnet(images(g, data, 16), &config).cross_entropy(Class, labels(g)))
    })
}

#[test]
fn inception_v3() -> Result<()> {
    let mut config = InceptionV3::imagenet();
    let full = graph(|g, data| _ = models::inception_v3(images(g, data, 299), &config))?;
    assert_eq!(full.parameter_count(), 27_161_264);
    assert_eq!(sizes_of(&full, "Mixed_7c.branch3x3dbl_3b.conv.weight"), [384, 384, 3, 1]);
    (config.width, config.auxiliary, config.dropout, config.classes) = (1.0 / 32.0, false, 0.0, 4);
    assert_overfits(|g, data| models::inception_v3(images(g, data, 75), &config).0.cross_entropy(Class, labels(g)))
}

fn tiny_gpt2() -> Gpt2 {
    let mut config = Gpt2::small();
    (config.vocabulary, config.context, config.width, config.layers, config.heads) = (50, 8, 32, 2, 2);
    config
}

#[test]
fn gpt2() -> Result<()> {
    let full = graph(|g, data| _ = models::gpt2(data.indices(g, (BATCH, Seq.up_to(1024)), 1), &Gpt2::small()))?;
    assert_eq!(full.parameter_count(), 124_439_808);
    assert_overfits(|g, data| {
        let [tokens, next] = [(); 2].map(|()| data.indices(g, (BATCH, Seq.up_to(6)), 50));
        models::gpt2(tokens, &tiny_gpt2()).cross_entropy(Vocab, next)
    })
}

#[test]
fn gpt2_sees_only_earlier_tokens_at_any_length() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, tokens) = g.index_input("tokens", (Batch.of(1), Seq.up_to(8)));
    let logits = models::gpt2(tokens, &tiny_gpt2()).output();
    let mut session = Session::inference(g.build()?).seed(0).build()?;
    let long = session.predict(&Feed::new().with(input, &[3i64, 1, 4, 1, 5]), logits)?.to_vec();
    let short = session.predict(&Feed::new().with(input, &[3i64, 1, 4]), logits)?;
    assert_eq!(short.sizes(), [1, 3, 50]);
    assert!(short.iter().zip(long).all(|(short, long)| (short - long).abs() < 1e-5));
    Ok(())
}

#[test]
fn bert() -> Result<()> {
    fn pooled<'g>(g: &'g GraphBuilder, data: &mut Data, config: &Bert) -> Tensor<'g, (Batch, Embed)> {
        let sizes = (Batch.of(SAMPLES), Seq.up_to(6));
        models::bert(data.indices(g, sizes, 20), data.indices(g, sizes, 2), Some(data.mask(g, sizes)), config).1
    }
    let mut config = Bert::base();
    assert_eq!(graph(|g, data| _ = pooled(g, data, &config))?.parameter_count(), 109_482_240);
    (config.vocabulary, config.context, config.width, config.hidden, config.layers, config.heads) =
        (20, 8, 16, 32, 2, 2);
    assert_overfits(|g, data| pooled(g, data, &config).linear("head", Class.of(4)).cross_entropy(Class, labels(g)))
}

#[test]
fn transformer() -> Result<()> {
    fn loss<'g>(g: &'g GraphBuilder, data: &mut Data, config: &Transformer) -> Tensor<'g, ()> {
        let (source, target) = ((Batch.of(SAMPLES), Source.up_to(6)), (Batch.of(SAMPLES), Seq.up_to(4)));
        let (from, mask) = (data.indices(g, source, 20), data.mask(g, source));
        // Every target starts alike, so the answers can only come from the source.
        models::transformer(from, data.indices(g, target, 1), Some(mask), config)
            .cross_entropy(Vocab, data.indices(g, target, 20))
    }
    let mut config = Transformer::base();
    // `torch.nn.Transformer()`, and the embedding.
    assert_eq!(graph(|g, data| _ = loss(g, data, &config))?.parameter_count(), 44_140_544 + 37_000 * 512);
    (config.vocabulary, config.width, config.hidden, config.heads, config.dropout) = (20, 32, 32, 2, 0.0);
    (config.encoder_layers, config.decoder_layers) = (1, 1);
    assert_overfits(|g, data| loss(g, data, &config))
}

#[test]
fn dlrm() -> Result<()> {
    fn logits<'g>(g: &'g GraphBuilder, data: &mut Data, fields: usize, config: &Dlrm) -> Tensor<'g, (Batch,)> {
        let fields = Vec::from_iter((0..fields).map(|_| data.indices(g, (Batch.of(SAMPLES), Bag.of(2)), 3)));
        models::dlrm(data.floats(g, (Batch.of(SAMPLES), Feature.of(13))), &fields, config)
    }
    let mut config = Dlrm::criteo_kaggle();
    // The data has 33,762,577 categories, of 16 numbers each. The rest is the two perceptrons.
    assert_eq!(graph(|g, data| _ = logits(g, data, 26, &config))?.parameter_count(), 33_762_577 * 16 + 475_985);
    let error = graph(|g, data| _ = logits(g, data, 2, &config)).unwrap_err();
    assert!(error.to_string().ends_with("the configuration has 26 fields, but 2 are given"), "{error}");
    (config.categories, config.bottom, config.top) = (vec![5, 3, 7], vec![16, 4], vec![16]);
    assert_overfits(|g, data| {
        let clicks = g.constant((Batch.of(SAMPLES),), &[0.0, 1.0, 1.0, 0.0]);
        logits(g, data, 3, &config).binary_cross_entropy_with_logits(clicks)
    })
}

#[test]
fn candle_uno() -> Result<()> {
    fn growth<'g>(g: &'g GraphBuilder, data: &mut Data, drugs: usize, config: &CandleUno) -> Tensor<'g, (Batch,)> {
        let mut input = |width| data.floats(g, (BATCH, Feature.of(width)));
        let kinds = [("descriptors", 5270), ("fingerprints", 2048)].repeat(drugs);
        let features = Vec::from_iter(kinds.into_iter().map(|(kind, width)| (kind, input(width))));
        let doses = Vec::from_iter((0..drugs).filter(|_| drugs > 1).map(|_| input(1)));
        models::candle_uno(input(942), &features, &doses, config)
    }
    let mut config = CandleUno::benchmark();
    assert_eq!(graph(|g, data| _ = growth(g, data, 1, &config))?.parameter_count(), 19_273_001);
    assert_eq!(graph(|g, data| _ = growth(g, data, 2, &config))?.parameter_count(), 21_275_001);
    (config.encoder, config.top) = (vec![8], vec![16]);
    assert_overfits(|g, data| growth(g, data, 2, &config).mse_loss(data.floats(g, (BATCH,))))
}

fn assert_exports(name: &str, model: impl for<'g> FnOnce(&'g GraphBuilder, &mut Data) -> AnyTensor<'g>) -> Result<()> {
    let graph = graph(|g, data| _ = model(g, data).typed::<slotgrad::axis::AnyShape, f32>().output())?;
    assert_eq!(round_trip::assert_round_trip(name, &graph)?, 2, "{name} runs at two sizes");
    Ok(())
}

#[test]
fn each_model_is_exported_as_onnx_with_its_variable_axes() -> Result<()> {
    let (features, text) = (|width| (BATCH, Feature.of(width)), (BATCH, Seq.up_to(6)));
    assert_exports("mlp", |g, data| models::mlp(data.floats(g, features(6)), &Mlp::new([16, 16], 4)).erase())?;
    for (name, mut config) in
        [("resnet18", ResNet::resnet18()), ("resnet20", ResNet::resnet20()), ("resnet50", ResNet::resnet50())]
    {
        (config.blocks, config.width, config.classes) = (vec![1, 2], 8, 4);
        let sizes = (BATCH, Channel.of(3), Height.up_to(33), Width.up_to(24));
        assert_exports(name, |g, data| models::resnet(data.floats(g, sizes), &config).erase())?;
    }
    let mut config = InceptionV3::imagenet();
    (config.width, config.auxiliary, config.classes) = (1.0 / 32.0, false, 4);
    let sizes = (BATCH, Channel.of(3), Height.of(75), Width.of(75));
    assert_exports("inception", |g, data| models::inception_v3(data.floats(g, sizes), &config).0.erase())?;
    assert_exports("gpt2", |g, data| models::gpt2(data.indices(g, text, 1), &tiny_gpt2()).erase())?;
    let mut config = models::Llama::smol();
    (config.vocabulary, config.width, config.hidden, config.layers) = (11, 16, 12, 2);
    (config.heads, config.key_value_heads, config.depth) = (4, 2, 4);
    assert_exports("llama", |g, data| models::llama(data.indices(g, text, 1), &config).erase())?;
    let mut config = Bert::base();
    (config.vocabulary, config.width, config.hidden, config.layers, config.heads) = (20, 16, 32, 2, 2);
    assert_exports("bert", |g, data| {
        models::bert(data.indices(g, text, 1), data.indices(g, text, 1), Some(data.mask(g, text)), &config).0.erase()
    })?;
    let (mut config, source) = (Transformer::base(), (BATCH, Source.up_to(5)));
    (config.vocabulary, config.width, config.hidden, config.encoder_layers, config.decoder_layers) = (20, 32, 32, 1, 1);
    assert_exports("transformer", |g, data| {
        let (from, mask) = (data.indices(g, source, 1), data.mask(g, source));
        models::transformer(from, data.indices(g, text, 1), Some(mask), &config).erase()
    })?;
    let mut config = Dlrm::criteo_kaggle();
    (config.categories, config.bottom, config.top) = (vec![5, 3, 7], vec![16, 4], vec![16]);
    assert_exports("dlrm", |g, data| {
        let fields = [(); 3].map(|()| data.indices(g, (BATCH, Bag.of(2)), 1));
        models::dlrm(data.floats(g, features(13)), &fields, &config).erase()
    })?;
    let mut config = CandleUno::benchmark();
    (config.encoder, config.top) = (vec![8], vec![16]);
    assert_exports("candle_uno", |g, data| {
        let [cell, drug, dose] = [9, 7, 1].map(|width| data.floats(g, features(width)));
        models::candle_uno(cell, &[("descriptors", drug)], &[dose], &config).erase()
    })
}

#[test]
fn classification_metrics_count_samples_not_batches() -> Result<()> {
    let mut metrics = Classification::new(3).ignore(-1);
    assert!(metrics.accuracy().is_nan());
    metrics.add(&[1e4, 0.0, -1e4].repeat(8), &[1; 8])?;
    metrics.add(&[0.0; 6], &[0, -1])?;
    metrics.add(&[], &[])?;
    assert_eq!(metrics.add(&[0.0; 6], &[0, 3]).unwrap_err().kind(), ErrorKind::Index);
    assert_eq!(metrics.add(&[0.0; 12], &[0, 1]).unwrap_err().kind(), ErrorKind::Size);
    assert_eq!(metrics.add(&[0.0; 5], &[0, 1]).unwrap_err().kind(), ErrorKind::Size);
    assert_eq!((metrics.samples(), metrics.accuracy(), metrics.top_k(2)), (9, 1.0 / 9.0, 1.0));
    assert!((metrics.cross_entropy() - (8e4 + 3f64.ln()) / 9.0).abs() < 1e-9);
    metrics.add(&[1.0, f32::NAN, 0.0], &[0])?;
    assert_eq!(metrics.top_k(3), 0.9);
    assert!(metrics.cross_entropy().is_nan());
    Ok(())
}

#[test]
fn other_metrics_count_samples_not_batches() -> Result<()> {
    let (mut errors, mut mean, mut speed) = (Regression::new(), Mean::new(), Throughput::new());
    errors.add(&[1.0, 2.0, 3.0], &[1.0, 2.0, 3.0])?;
    errors.add(&[0.0], &[6.0])?;
    assert_eq!(errors.add(&[0.0], &[]).unwrap_err().kind(), ErrorKind::Size);
    assert_eq!((errors.samples(), errors.mse(), errors.rmse(), errors.mae()), (4, 9.0, 3.0, 1.5));
    for (value, samples, seconds) in [(1.0, 3, 1), (f32::NAN, 0, 0), (5.0, 1, 7)] {
        mean.add(value, samples);
        speed.add(samples, Duration::from_secs(seconds));
    }
    assert_eq!((mean.value(), speed.per_second()), (2.0, 0.5));
    Ok(())
}
