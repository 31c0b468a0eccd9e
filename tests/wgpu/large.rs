//! Sizes that take several tiles, stages, runs and buffers give what the CPU gives.

use slotgrad::axis::AnyShape;
use slotgrad::lint::Lint;
use slotgrad::prelude::*;
use slotgrad::wgpu::Options;
use slotgrad::{Precision, Registry};

use crate::cases;
use crate::common::*;
use crate::device::gpu;

/// Lines as in `cases.rs`.
const PRODUCTS: &str = r#"
linear | null | x:3,47,131 weight:135,131 bias:135
linear | null | x:17,17000 weight:19,17000
matmul | null | a:3,77,130 b:3,130,75
conv2d | {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "groups": 2} | x:3,34,19,16 weight:38,17,3,2 bias:38
conv_transpose2d | {"stride": [2, 3], "padding": [1, 1]} | x:2,18,9,11 weight:18,20,3,4 bias:20
"#;

const OTHERS: &str = r#"
attention | {"causal": true, "dropout": 0.2} | q:2,4,70,19 k:2,2,90,19 v:2,2,90,24
attention | {} | q:1,2,9,140 k:1,2,33,140 v:1,2,33,3 mask:?1,2,9,33 bias:1,2,9,33
layer_norm | {} | x:5,4500 weight:4500 bias:4500
rms_norm | {} | x:700,40 weight:40
softmax | {"axis": 1} | x:3,9001
cross_entropy | {"smoothing": 0.1} | logits:5,5003 labels:#5 class_weights:+5003
cross_entropy | {"ignored": 1} | logits:4001,7 labels:#4001
batch_norm | {"axis": 1} | x:4,13,777 weight:13 bias:13 running_mean:13 running_variance:+13
max_pool2d | {"size": [3, 3], "stride": [2, 2], "padding": [1, 1]} | x:2,11,33,35
max | {"axes": [1]} | x:3,9001
sum | {"axes": [0, 2]} | x:70,3,301
cumulative_sum | {"axis": 1} | x:3,9001
relu | null | x:131,227
dropout | {"probability": 0.3} | x:131,227
concat | {"axis": 1} | parts:130,128 parts:130,131
embedding_bag | {"mean": true} | ids:#40,110 table:4,27
"#;

/// Each result, and each weight after a step.
fn step(line: &'static str, device: Device, precision: Precision) -> Result<Vec<Vec<f32>>> {
    let (g, case) = (GraphBuilder::new(), cases::parse(line).remove(0));
    let [_, results] = case.call(&g, case.load(&Registry::builtin())?, |_, tensor| tensor);
    let (y, sizes): (Tensor<'_, AnyShape>, _) =
        (results[0], results[0].erase().tensor_type().expect("the case is right").sizes());
    let (output, loss) =
        (y.output(), (y * g.constant(&sizes[..], &noise(3, sizes.iter().product()))).sum_all().output());
    let mut settings =
        Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(1.0).momentum(0.5)).seed(5).allow(Lint::InitScale);
    if line.contains("class_weights") {
        settings = settings.freeze("class_weights*");
    }
    let mut session = settings.device(device).precision(precision).optimizations(&[]).build()?;
    let (feed, before) = (Feed::new(), snapshot(session.weights()));
    let step = session.forward(&feed)?;
    let values = step.get(output)?.to_vec();
    let norm = step.backward()?.update()?.gradient_norm()?;
    Ok(vec![
        values,
        snapshot(session.weights()).iter().zip(before).map(|(after, before)| after - before).collect(),
        vec![norm],
    ])
}

fn compare(table: &'static str, device: &Device, precision: Precision) -> Result<()> {
    for line in table.trim().lines() {
        for (found, expected) in
            step(line, device.clone(), precision)?.iter().zip(step(line, Device::cpu()?, precision)?)
        {
            assert_close(found, &expected, 2e-5, line);
        }
    }
    Ok(())
}

/// `.ci/wgpu` runs this with each tile.
#[test]
fn products_follow_the_cpu() -> Result<()> {
    compare(PRODUCTS, &gpu(), Precision::F32)?;
    let linear = "linear | null | x:141,131 weight:135,131";
    compare(linear, &gpu(), Precision::Bf16)?;
    // The loss's scale would make the gradients overflow.
    let [found, expected] = [gpu(), Device::cpu()?].map(|device| step(linear, device, Precision::F16));
    assert_close(&found?[0], &expected?[0], 2e-5, "f16");
    Ok(())
}

#[test]
fn other_operators_follow_the_cpu() -> Result<()> {
    compare(OTHERS, &gpu(), Precision::F32)
}

#[test]
fn tensors_that_lie_in_several_buffers_give_the_same() -> Result<()> {
    let device = Device::builder().threads(1).build_wgpu(Options::new(0).binding_bytes(1 << 16))?;
    let table = "linear | null | x:3,47,131 weight:135,131 bias:135\nsoftmax | {\"axis\": 1} | x:3,9001\nconcat | {\"axis\": 1} | parts:130,128 parts:130,31";
    compare(table, &device, Precision::F32)
}

#[test]
fn a_weight_beyond_webgpus_largest_binding_trains() -> Result<()> {
    const ROWS: usize = (1 << 17) + 3;
    let g = GraphBuilder::new();
    let table = g.weight("table", (Class.of(ROWS), Feature.of(256)), Init::constant(1.0));
    let loss = g.constant((Batch.of(2),), &[1, ROWS as i64 - 1]).embedding_with(table).sum_all().output();
    let mut session =
        Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.25)).device(crate::device::plain_gpu()).build()?;
    let report = session.forward(&Feed::new())?.backward()?.update()?;
    assert_eq!((report.loss()?, report.gradient_norm()?), (512.0, 512f32.sqrt()));
    let rows = session.weights().get("table")?;
    assert!(
        rows.chunks(256).enumerate().all(|(at, row)| row == [if at == 1 || at == ROWS - 1 { 0.75 } else { 1.0 }; 256])
    );
    Ok(())
}
