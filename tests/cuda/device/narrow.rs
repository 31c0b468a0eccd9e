//! With activations that are large enough to be stored as `bf16`, the GPU gives what the CPU gives in `f32`.

use std::collections::BTreeSet;

use slotgrad::axis::AnyShape;
use slotgrad::cost::{Forecast, Rates};
use slotgrad::lint::Lint;
use slotgrad::models::axes::{Batch, Channel, Class, Height, Seq, Vocab, Width};
use slotgrad::models::{self, Gpt2, Llama};
use slotgrad::prelude::*;
use slotgrad::{AnyTensor, Dim, ElementType, Precision, Registry};

use crate::cases::{self, cast};
use crate::common::{assert_close, noise};
use crate::device::gpu;

axes!(Head, Key, Depth);

/// Lines as in `cases.rs`, each with something that it must run. Most come with sizes that are multiples of 8, and with others.
const CASES: &str = r#"
linear | null | x:4,64,72 weight:80,72 bias:80 -> cuBLASLt with a bias or residual
linear | null | x:3,87,67 weight:75,67 bias:75 -> copy_padded
matmul | null | a:3,72,80 b:3,80,88 -> cuBLASLt
matmul | null | a:3,77,73 b:3,73,75 -> copy_padded
conv2d | {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]} | x:4,16,18,16 weight:32,16,3,3 bias:32 -> cuDNN convolution
conv2d | {"padding": [1, 1], "groups": 2} | x:3,6,31,33 weight:10,3,3,3 -> cuDNN convolution
conv2d | {} | x:2,64,12,12 weight:72,64,1,1 -> cuBLASLt
conv_transpose2d | {"stride": [2, 2], "padding": [1, 1]} | x:4,16,16,16 weight:16,8,3,3 bias:8 -> cuDNN convolution
attention | {"causal": true} | q:2,4,128,16 k:2,4,128,16 v:2,4,128,16 -> cuDNN attention
attention | {"scale": 0.2} | q:3,6,40,24 k:3,2,72,24 v:3,2,72,32 -> cuDNN attention
attention | {"causal": true} | q:1,4,64,64 k:1,2,48,64 v:1,2,48,64 mask:?1,4,64,48 bias:1,4,64,48 -> cuDNN attention
attention | {"causal": true, "dropout": 0.2} | q:2,4,110,19 k:2,4,110,19 v:2,4,110,19 -> attention_keys
layer_norm | {} | x:4,64,72 weight:72 bias:72 -> layer_norm_backward
layer_norm | {} | x:5,3331 weight:3331 bias:3331 -> layer_norm_backward
rms_norm | {} | x:8,2304 weight:2304 -> layer_norm_backward
group_norm | {"axis": 1, "groups": 4} | x:3,24,250 weight:24 bias:24 -> channel_norm_backward
batch_norm | {"axis": 1} | x:700,24 weight:24 bias:24 running_mean:24 running_variance:+24 -> channel_norm_backward
batch_norm | {"axis": 1} | x:4,13,333 weight:13 bias:13 running_mean:13 running_variance:+13 -> channel_norm_backward
max_pool2d | {"size": [3, 3], "stride": [2, 2], "padding": [1, 1]} | x:4,16,32,32 -> pool_backward
avg_pool2d | {"size": [3, 2], "stride": [2, 1], "padding": [1, 0], "count_padding": false} | x:3,11,33,35 -> pool_backward
relu | null | x:130,128 -> relu_backward
relu | null | x:131,127 -> relu_backward
gelu | null | x:130,128 -> map_backward
mul | null | a:131,127 b:131,127 -> map_backward
dropout | {"probability": 0.3} | x:130,128 -> dropout
rotate | null | x:8,70,32 cosines:8,70,16 sines:8,70,16 -> rotate
rotate | null | x:8,70,30 cosines:8,70,15 sines:8,70,15 -> rotate
concat | {"axis": 1} | parts:130,128 parts:130,131 -> copy_rows
mean | {"axes": [1]} | x:8,40,64 -> sum
embedding | null | ids:#4,150 table:4,40 -> sum_segments
embedding | null | ids:#3,211 table:4,27 -> sum_segments
"#;

/// Under `REFUSED`, the libraries refuse things, so nothing is expected of the methods.
fn expects_methods() -> bool {
    std::env::var_os("REFUSED").is_none()
}

/// A sum in which each element has a weight of its own.
fn weighed<'g>(y: Tensor<'g, AnyShape>) -> Tensor<'g, ()> {
    let sizes = y.erase().tensor_type().expect("the model is right").sizes();
    (y * y.graph().constant(&sizes[..], &noise(3, sizes.iter().product()))).sum_all()
}

/// Gives the names of what the GPU runs. Each gradient may be off by so much of its norm, and each of its elements by twice that of
/// the largest.
fn compare(
    name: &str,
    tolerance: f32,
    model: impl for<'g> FnOnce(&'g GraphBuilder) -> Tensor<'g, ()>,
) -> Result<BTreeSet<&'static str>> {
    let g = GraphBuilder::new();
    let loss = model(&g).output();
    let settings = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.0)).seed(5).allow(Lint::InitScale);
    // Angles have no gradient, and cuDNN gives none to attention's bias.
    let fixed = ["cosines", "sines", "bias"]
        .into_iter()
        .filter(|slot| name.contains(slot) && (*slot != "bias" || name.starts_with("attention")));
    let settings = fixed.fold(settings, |settings, slot| settings.freeze(format!("{slot}*")));
    let narrow = settings.clone().device(gpu()).precision(Precision::Bf16);
    let (mut found, mut expected) = (narrow.clone().build()?, settings.build()?);
    let (weights, feed) = (found.weights().names(), Feed::new());
    let (found, expected) = (found.forward(&feed)?.backward()?, expected.forward(&feed)?.backward()?);
    let norm = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    let mut compared = 0;
    for (weight, expected) in weights.iter().filter_map(|weight| Some((weight, expected.gradient(weight).ok()?))) {
        let (found, largest) =
            (found.gradient(weight)?, expected.iter().fold(0f32, |most, value| most.max(value.abs())));
        let errors = Vec::from_iter(found.iter().zip(&expected).map(|(found, expected)| found - expected));
        assert!(
            norm(&errors) <= tolerance * norm(&expected),
            "{name}: `{weight}` is off by {}",
            norm(&errors) / norm(&expected)
        );
        assert!(
            errors.iter().all(|error| error.abs() <= 2.0 * tolerance * largest),
            "{name}: an element of `{weight}` is far off"
        );
        compared += usize::from(largest > 0.0);
    }
    assert!(compared > 0, "{name} has no gradient");
    let methods = BTreeSet::from_iter(Forecast::of(&narrow, Rates::H100)?.methods().iter().map(|(method, _)| *method));
    println!("{name} runs {methods:?}");
    Ok(methods)
}

/// Numbers that `bf16` holds exactly, so that both devices see the same ties and signs.
fn activation(weight: AnyTensor<'_>) -> Tensor<'_, AnyShape> {
    cast(cast(weight, ElementType::Bf16), ElementType::F32).typed() * 2.0
}

#[test]
fn operators_follow_the_cpu() -> Result<()> {
    for (line, method) in CASES.trim().lines().map(|line| line.split_once(" -> ").unwrap()) {
        let case = cases::parse(line).remove(0);
        let operator = case.load(&Registry::builtin())?;
        let methods = compare(line, 0.015, |g| {
            let [_, results] = case.call(g, operator, |slot, tensor| match slot {
                "x" | "a" | "b" | "q" | "k" | "v" | "parts" => activation(tensor).erase(),
                _ => tensor,
            });
            // The square brings the results into the gradients.
            weighed(results[0] * results[0] + results[0])
        })?;
        assert!(methods.contains(method) || !expects_methods(), "{line} does not run {method}");
    }
    Ok(())
}

fn next_tokens<'g>(
    g: &'g GraphBuilder,
    words: usize,
    model: impl Fn(Tensor<'g, (Batch, Seq), i64>) -> Tensor<'g, (Batch, Seq, Vocab)>,
) -> Tensor<'g, ()> {
    let ids = |step: usize| {
        g.constant((Batch.of(2), Seq.of(128)), &Vec::from_iter((0..256).map(|at| (at * at * step % words) as i64)))
    };
    model(ids(7)).cross_entropy(Classes::new(Vocab).ignore(0), ids(11)) * 3.0
}

#[test]
fn decoders_follow_the_cpu() -> Result<()> {
    let (mut gpt2, mut llama) = (Gpt2::small(), Llama::smol());
    (gpt2.vocabulary, gpt2.layers, gpt2.width, gpt2.heads, gpt2.context, gpt2.dropout) = (2051, 2, 64, 2, 128, 0.0);
    (llama.vocabulary, llama.layers, llama.width, llama.hidden, llama.heads, llama.key_value_heads) =
        (2048, 1, 128, 136, 4, 2);
    llama.depth = 32;
    let both = [
        compare("GPT-2", 0.03, |g| next_tokens(g, 2051, |ids| models::gpt2(ids, &gpt2)))?,
        compare("Llama", 0.03, |g| next_tokens(g, 2048, |ids| models::llama(ids, &llama)))?,
    ];
    assert!(
        both.iter().all(|methods| methods.contains("cuDNN attention") && methods.contains("row_seeds"))
            || !expects_methods()
    );
    Ok(())
}

/// What is rounded near a ReLU's kink may fall on its other side, so these differ more.
#[test]
fn layers_with_relus_follow_the_cpu() -> Result<()> {
    compare("a residual block", 0.1, |g| {
        let (dims, window) =
            ((Batch.of(4), Channel.of(16), Height.of(16), Width.of(16)), Window::new((Height, Width), 3).padding(1));
        let x = g.constant(dims, &noise(1, 1 << 14));
        let filters = Filters::new(Channel.of(16)).bias(false);
        let x = x.conv2d("first", filters, window).batch_norm("norm1", Channel).relu();
        weighed((x.conv2d("second", filters, window).batch_norm("norm2", Channel) + x).relu().erase().typed())
    })?;
    let methods = compare("a perceptron", 0.1, |g| {
        let x = g.constant((Batch.of(256), Channel.of(24)), &noise(1, 256 * 24));
        weighed(x.linear("first", Width.of(64)).relu().linear("second", Class.of(8)).erase().typed())
    })?;
    assert!(methods.contains("cuBLASLt with an activation") || !expects_methods());
    Ok(())
}

#[test]
fn a_relu_after_a_product_keeps_a_nan() -> Result<()> {
    let (g, mut values) = (GraphBuilder::new(), noise(1, 64));
    let (input, x) = g.input("x", (Batch.of(8), Channel.of(8)));
    let y = x.linear("fc", Width.of(8)).relu().output();
    values[0] = f32::NAN;
    let mut session = Session::inference(g.build()?).seed(0).device(gpu()).build()?;
    let found = session.predict(&Feed::new().with(input, &values), y)?;
    assert!(found.iter().enumerate().all(|(at, value)| value.is_nan() == (at < 8)), "{found:?}");
    Ok(())
}

fn heads_dims() -> (Dim<Batch>, Dim<Head>, Dim<Seq>, Dim<Depth>) {
    (Batch.of(2), Head.of(2), Seq.of(128), Depth.of(32))
}

fn heads<'g>(g: &'g GraphBuilder, name: &str) -> Tensor<'g, (Batch, Head, Seq, Depth)> {
    g.weight(name, heads_dims(), Init::normal(0.0, 0.5)) * 2.0
}

#[test]
fn hidden_nans_and_queries_without_keys_spoil_nothing() -> Result<()> {
    for (poison, blind) in [(f32::NAN, 128), (0.0, 3)] {
        let methods = compare("masked attention", 0.015, |g| {
            let [q, k, v] = ["q", "k", "v"].map(|name| heads(g, name));
            let spoilt =
                g.constant((Seq.of(128),), &Vec::from_iter((0..128).map(|key| if key == 5 { poison } else { 0.0 })));
            let [k, v] = [k, v].map(|own| (own + spoilt.broadcast_like(own)).rename(Seq, Key));
            let seen = Vec::from_iter((0..128 * 128).map(|at| at % 128 != 5 && at / 128 != blind));
            let y = q.attention(k, v, Attend::over(Key).mask(g.constant((Seq.of(128), Key.of(128)), &seen)));
            weighed((y * y).erase().typed())
        })?;
        assert!(methods.contains("cuDNN attention") || !expects_methods());
    }
    Ok(())
}

/// cuDNN draws its own numbers, so this cannot be compared with the CPU. The loss is linear in the values, and they are all 1.
#[test]
fn attention_drops_the_same_in_both_passes_and_anew_in_each_step() -> Result<()> {
    let g = GraphBuilder::new();
    let (q, k) = (heads(&g, "q"), heads(&g, "k"));
    let v = g.weight("v", heads_dims(), Init::constant(0.5)) * 2.0;
    let y = q.attention(k, v, Attend::over(Seq).dropout(0.25)) * 1.5;
    let (signs, mean) = (
        g.constant(heads_dims(), &Vec::from_iter((0..1 << 14).map(|at| [1f32, -1.0][at / 32 % 2]))),
        y.mean_all().output(),
    );
    let loss = (y * signs).sum_all().output();
    let settings = Session::builder(g.build()?)
        .loss(loss)
        .optimizer(Sgd::new(0.0))
        .device(gpu())
        .precision(Precision::Bf16)
        .seed(1);
    let run = || {
        let mut session = settings.clone().build()?;
        let step = |_| {
            let step = session.forward(&Feed::new())?;
            assert_close(&[step.scalar(mean)?], &[1.5], 0.02, "what is kept is scaled up");
            let (loss, step) = (step.loss()?, step.backward()?);
            let from_backward = step.gradient("v")?.iter().sum::<f32>() / 2.0;
            assert!((loss - from_backward).abs() < 4.0, "the loss is {loss}, but {from_backward} by its gradient");
            step.update().map(|_| loss)
        };
        (0..4).map(step).collect::<Result<Vec<_>>>()
    };
    let losses = run()?;
    assert!(
        losses.windows(2).all(|pair| pair[0] != pair[1]) && losses.iter().any(|loss| loss.abs() > 20.0),
        "{losses:?}"
    );
    assert_eq!(losses, run()?);
    Ok(())
}
