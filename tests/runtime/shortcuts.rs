//! What the planner leaves out of large models: rows that nobody reads, whole logits, and passes between neighbours.

use slotgrad::models::axes::{Embed, Vocab};
use slotgrad::models::{self, Llama};
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;
use slotgrad::{Optimization, Precision};

use crate::common::*;

axes!(Key);

/// The loss, and the gradient of each weight that learns.
fn results(builder: SessionBuilder<Training>, feed: &Feed<'_>) -> Result<Vec<(String, Vec<f32>)>> {
    let mut session = builder.build()?;
    let (names, step) = (session.weights().names(), session.forward(feed)?);
    let loss = ("loss".to_owned(), vec![step.loss()?]);
    let step = step.backward()?;
    Ok(names.into_iter().filter_map(|name| step.gradient(&name).ok().map(|own| (name, own))).chain([loss]).collect())
}

/// The plan has a tensor with `mark` in its name, and gives what one without any optimization does.
#[track_caller]
fn assert_shortcut(builder: SessionBuilder<Training>, feed: &Feed<'_>, mark: &str) -> Result<()> {
    let report = builder.clone().memory_report()?;
    let names = Vec::from_iter(report.tensors.iter().map(|tensor| &tensor.name));
    assert!(names.iter().any(|name| name.contains(mark)), "no `{mark}` in {names:?}");
    let (found, expected) = (results(builder.clone(), feed)?, results(builder.optimizations(&[]), feed)?);
    assert!(found.len() == expected.len() && found.len() > 1);
    for ((name, found), (_, expected)) in found.iter().zip(&expected) {
        // Small gradients are compared by their own size.
        let scale = expected.iter().fold(1e-3f32, |most, value| most.max(value.abs())).recip();
        let [found, expected] = [found, expected].map(|own| Vec::from_iter(own.iter().map(|value| value * scale)));
        assert_close(&found, &expected, 1e-4, &format!("{name} with {mark}"));
    }
    Ok(())
}

fn training(g: GraphBuilder, loss: Output) -> SessionBuilder<Training> {
    Session::builder(g.build().unwrap()).loss(loss).optimizer(Sgd::new(0.1))
}

fn labels(seed: u64, count: usize, classes: usize) -> Vec<i64> {
    let mut random = Random::new(seed);
    (0..count).map(|_| random.below(classes) as i64).collect()
}

#[test]
fn padding_is_left_out_whatever_reads_the_tokens() -> Result<()> {
    const LENGTH: usize = 24;
    for (case, lengths) in [[24, 1, 7, 0], [3, 3, 20, 9], [24; 4]].into_iter().enumerate() {
        for reading in ["mean", "select", "last", "tokens"] {
            let (g, sizes) = (GraphBuilder::new(), (Batch.up_to(5), Seq.of(LENGTH)));
            let (inputs, x) = g.input("x", (sizes.0, sizes.1, Embed.of(96)));
            let ((mask, is_token), (targets, y)) = (g.mask_input("mask", sizes), g.index_input("y", sizes));
            let over = MultiHead::new(Channel.of(4), Attend::over(Key).mask(is_token.rename(Seq, Key)));
            let x = x.linear("in", x.dim(Embed));
            let x = (x + x.multi_head_attention("attention", x.rename(Seq, Key), x.rename(Seq, Key), over))
                .layer_norm("norm", Embed);
            let x = x + x.linear("up", Feature.of(200)).gelu().dropout(0.2).linear("down", x.dim(Embed));
            let loss = match reading {
                "mean" => (x * is_token.to_f32().broadcast_like(x)).sum(Seq).tanh().mean_all(),
                "select" => is_token.broadcast_like(x).select(x, 0.0).square().mean_all(),
                "last" => x.last(Seq).square().mean_all(),
                _ => x.linear("head", Class.of(120)).cross_entropy(Classes::new(Class).ignore(-100), y),
            };
            let flags = Vec::from_iter((0..4 * LENGTH).map(|at| at % LENGTH < lengths[at / LENGTH]));
            let classes = Vec::from_iter(
                labels(1, flags.len(), 120)
                    .into_iter()
                    .zip(&flags)
                    .map(|(own, &is_token)| if is_token { own } else { -100 }),
            );
            let (values, loss) = (noise(case as u64, flags.len() * 96), loss.output());
            let feed = Feed::new().with(inputs, &values).with(mask, &flags).with(targets, &classes);
            assert_shortcut(training(g, loss), &feed, ".needed_rows")?;
        }
    }
    Ok(())
}

#[test]
fn a_row_that_anything_reads_is_computed() -> Result<()> {
    let (g, sizes) = (GraphBuilder::new(), (Batch.of(40), Feature.of(200)));
    let ((inputs, x), (mask, is_kept)) = (g.input("x", sizes), g.mask_input("mask", (sizes.0,)));
    let masked = |x| is_kept.broadcast(sizes).select(x, 0.0).square().mean_all();
    let [alone, mixed, logged] = ["alone", "mixed", "logged"].map(|name| x.linear(name, sizes.1));
    let mixed = mixed.permute((Feature, Batch)).layer_norm("norm", Batch).permute((Batch, Feature));
    let loss = (masked(alone) + masked(mixed.tanh()) + masked((logged.square() + 0.1).log())).output();
    let (values, flags) = (noise(0, 40 * 200), Vec::from_iter((0..40).map(|row| row % 3 == 0)));
    assert_shortcut(
        training(g, loss),
        &Feed::new().with(inputs, &values).with(mask, &flags),
        "alone/linear.y.needed_rows",
    )
}

#[test]
fn the_last_layer_and_its_loss_need_no_logits() -> Result<()> {
    const CLASSES: usize = 2100;
    for case in 0..5 {
        let g = GraphBuilder::new();
        let ((inputs, x), (targets, y)) =
            (g.input("x", (Batch.of(3), Seq.of(7), Feature.of(9))), g.index_input("y", (Batch.of(3), Seq.of(7))));
        let logits =
            x.linear("body", Hidden.of(12)).tanh().linear("head", Dense::new(Class.of(CLASSES)).bias(case % 2 == 0));
        let weights = g.constant((Class.of(CLASSES),), &Vec::from_iter(noise(2, CLASSES).iter().map(|own| own + 1.5)));
        let classes = Classes::new(Class).ignore(5);
        let loss = match case {
            0 | 1 => logits.cross_entropy(classes, y) * 3.0,
            2 => logits.cross_entropy(classes.smoothing(0.2).weights(weights), y),
            3 => logits.cross_entropy_each(classes, y).square().mean_all(),
            _ => logits.flatten((Batch, Seq), Batch).cross_entropy(classes, y.flatten((Batch, Seq), Batch)),
        };
        let (values, mut classes, loss) = (noise(0, 21 * 9), labels(1, 21, CLASSES), loss.output());
        classes[4..9].fill(5);
        let (builder, feed) = (training(g, loss), Feed::new().with(inputs, &values).with(targets, &classes));
        let builder = if case == 1 { builder.freeze("head") } else { builder };
        assert_shortcut(builder.clone(), &feed, "fused_linear_cross_entropy")?;
        let wrong = [CLASSES as i64; 21];
        let feed = Feed::new().with(inputs, &values).with(targets, &wrong);
        assert_fails(builder.build()?.forward(&feed).map(drop), slotgrad::ErrorKind::Index, &["2100"]);
    }
    Ok(())
}

#[test]
fn many_logits_are_taken_in_chunks() -> Result<()> {
    const ROWS: usize = 1100;
    const CLASSES: usize = 30_000;
    let g = GraphBuilder::new();
    let ((inputs, x), (targets, y)) =
        (g.input("x", (Batch.of(ROWS), Feature.of(4))), g.index_input("y", (Batch.of(ROWS),)));
    let loss = x.linear("body", Hidden.of(8)).linear("head", Class.of(CLASSES)).cross_entropy(Class, y).output();
    let (builder, values, classes) = (training(g, loss), noise(0, ROWS * 4), labels(1, ROWS, CLASSES));
    assert!(builder.clone().memory_report()?.arena < ROWS * CLASSES * size_of::<f32>() / 3);
    assert_shortcut(builder, &Feed::new().with(inputs, &values).with(targets, &classes), "fused_linear_cross_entropy")
}

#[test]
fn squeeze_and_excite_blocks_are_fused() -> Result<()> {
    let g = GraphBuilder::new();
    let (images, x) = g.input("x", (Batch.of(3), Channel.of(5), Height.of(9), Width.of(7)));
    let window = Window::new((Height, Width), 3).padding(1);
    let wide = x.conv2d("conv", Filters::new(Channel.of(20)).bias(false), window).batch_norm("norm", Channel).silu();
    let gates = wide.mean((Height, Width)).linear("excite", wide.dim(Channel)).sigmoid();
    let loss = (wide * gates.broadcast_like(wide)).square().mean_all().output();
    let (builder, values) = (training(g, loss), noise(0, 3 * 5 * 9 * 7));
    let feed = Feed::new().with(images, &values);
    ["fused_gate", "fused_batch_norm_silu"]
        .into_iter()
        .try_for_each(|mark| assert_shortcut(builder.clone(), &feed, mark))
}

#[test]
fn bf16_halves_the_activations_and_keeps_the_gradients_near() -> Result<()> {
    let (g, mut config, sizes) =
        (GraphBuilder::new(), Llama::smol(), (models::axes::Batch.of(16), models::axes::Seq.of(128)));
    (config.vocabulary, config.layers, config.width, config.hidden) = (50, 3, 64, 160);
    (config.heads, config.key_value_heads, config.depth) = (4, 2, 16);
    let ((tokens, x), (targets, y)) = (g.index_input("x", sizes), g.index_input("y", sizes));
    let loss = models::llama(x, &config).cross_entropy(Vocab, y).output();
    let wide = training(g, loss).device(Device::builder().threads(1).build()?);
    let narrow = wide.clone().precision(Precision::Bf16);
    let unpacked = Vec::from_iter(Optimization::ALL.iter().copied().filter(|&own| own != Optimization::NarrowStorage));
    let [whole, half, rounded] = [wide.clone(), narrow.clone(), narrow.clone().optimizations(&unpacked)]
        .map(|own| own.memory_report().unwrap().transient);
    assert!(10 * half <= 6 * whole && rounded >= whole, "{half} and {rounded} of {whole} bytes");

    let text = labels(0, 16 * 128 + 1, 50);
    let feed = Feed::new().with(tokens, &text[..16 * 128]).with(targets, &text[1..]);
    for ((name, found), (_, expected)) in results(narrow, &feed)?.into_iter().zip(results(wide, &feed)?) {
        let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|own| own * own).sum::<f32>().sqrt();
        let error = norm(&mut found.iter().zip(&expected).map(|(found, expected)| found - expected))
            / norm(&mut expected.into_iter());
        assert!(error < 0.03, "{name} is off by {error}");
    }
    Ok(())
}
