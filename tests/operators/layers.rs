//! The typed layers: variable sizes, and the mistakes that `build()` reports.

use slotgrad::ErrorKind;
use slotgrad::ops::{MultiHead, Padding, Recurrence, RunningNorm};
use slotgrad::prelude::*;

use crate::support::{assert_close, on_each_backend, refusal};

axes!(Batch, Seq, Key, Embed, Head, Channel, Height, Width);

type Stream<'g> = Tensor<'g, (Batch, Seq, Embed)>;
type Image<'g> = Tensor<'g, (Batch, Channel, Height, Width)>;

/// Norms need no more than the one bound.
fn normalised<S: EndsWith<Embed>>(x: Tensor<'_, S>) -> Tensor<'_, S> {
    x.layer_norm("layer", Norm::new(Embed).bias(false)).rms_norm("rms", Embed)
}

/// A layer of each kind that computes with the length of a sequence.
fn sequence_model(x: Stream<'_>) -> Stream<'_> {
    let g = x.graph();
    let x = x + g.arange(x.dim(Seq)).embedding("positions", Key.of(9), x.dim(Embed)).broadcast_like(x);
    let (keys, is_seen) = (x.rename(Seq, Key), g.arange(x.dim(Seq).rename(Key)).not_equal(1));
    let heads = MultiHead::new(Head.of(2), Attend::over(Key).causal(true).mask(is_seen));
    let x =
        x.multi_head_attention("attention", keys, keys, heads.rotary(100.0).key_value_bias(true).zero_attention(true));
    let x = normalised(x).lstm("lstm", Seq, Embed.of(4)).0;
    let x = x.gru("gru", Seq, Recurrence::new(Embed.of(4)).reverse(true)).0.permute((Batch, Embed, Seq));
    let x = x
        .pad(Seq, [2, 0], Padding::Replicate)
        .conv1d("conv", Embed.of(4), Window::new((Seq,), 3))
        .permute((Batch, Seq, Embed));
    x / g.count((x.dim(Seq),)).to_f32().broadcast_like(x)
}

#[test]
fn variable_sizes_give_what_fixed_ones_give() -> Result<()> {
    let run = |batch: Dim<Batch>, steps: Dim<Seq>, sizes: [usize; 2], length: Option<usize>| {
        let (g, mut results) = (GraphBuilder::new(), Vec::new());
        let (input, x) = g.input("x", (batch, steps, Embed.of(4)));
        let (y, data) =
            (sequence_model(x).output(), Vec::from_iter((0..sizes[0] * sizes[1] * 4).map(|at| (at as f32).sin())));
        let feed = length.map_or_else(Feed::new, |length| Feed::new().size(Seq, length)).with(input, &data);
        on_each_backend(&g.build()?, |session| session.predict(&feed, y).map(|y| results.extend_from_slice(&y)))?;
        Result::<_>::Ok(results)
    };
    for sizes in [[3, 9], [2, 5], [1, 1]] {
        let fixed = run(Batch.of(sizes[0]), Seq.of(sizes[1]), sizes, None)?;
        assert_close(&run(Batch.up_to(3), Seq.up_to(9), sizes, Some(sizes[1]))?, &fixed, 1e-6);
    }
    Ok(())
}

#[test]
fn a_product_takes_one_matrix_or_a_transposed_batch() -> Result<()> {
    let products = crate::support::evaluate(|g| {
        let a = g.constant((Batch.of(2), Seq.of(1), Embed.of(2)), &[1f32, 2., 3., 4.]);
        let shared = a.matmul(g.constant((Embed.of(2), Key.of(3)), &[1f32, 10., 0., 100., 0., 1.]));
        shared.concat(Key, [a.matmul(a.rename(Seq, Key).permute((Batch, Embed, Key)))])
    })?;
    assert_eq!(products, [201., 10., 2., 5., 403., 30., 4., 25.]);
    Ok(())
}

/// Each mistake must give one error, with the line of the call and the words given.
macro_rules! assert_refused {
    ($dims:expr, $($kind:ident $words:literal: |$x:ident: $type:ty| $mistake:expr;)*) => {$({
        let error = refusal(|g| {
            let $x: $type = g.input("x", $dims).1;
            let _ = $mistake;
        });
        let text = error.to_string();
        assert!(text.contains($words) && text.starts_with(file!()) && text.lines().count() == 1, "{text}");
        assert_eq!(error.kind(), ErrorKind::$kind, "{text}");
    })*};
}

#[test]
fn impossible_sequence_layers_are_errors_at_build() {
    let heads = |count| MultiHead::new(Head.of(count), Seq);
    assert_refused! {
        (Batch.up_to(4), Seq.up_to(5), Embed.of(6)),
        Size "cannot be divided among Head.of(4)": |x: Stream| x.multi_head_attention("a", x, x, heads(4));
        Size "cannot be divided among Head.of(0)": |x: Stream| x.multi_head_attention("a", x, x, heads(0));
        Size "must be a multiple": |x: Stream| x.multi_head_attention("a", x, x, heads(3).key_value_heads(2));
        Size "too large": |x: Stream| x.multi_head_attention("a", x, x, heads(3).key_value_heads(usize::MAX).key_value_bias(true));
        Size "even size": |x: Stream| x.multi_head_attention("a", x, x, heads(2).rotary(100.0));
        Setting "must be positive": |x: Stream| x.rotary(x.graph().arange(x.dim(Seq)), -1.0);
        Size "too large": |x: Stream| x.lstm("lstm", Seq, Key.of(usize::MAX));
        Binding "no slot `initial_cell`": |x: Stream| x.gru("gru", Seq, Recurrence::new(Embed.of(6)).initial_cell(x.sum(Seq)));
        Size "Seq is variable": |x: Stream| x.layer_norm("norm", Seq);
        Size "has no axes": |x: Stream| x.layer_norm("norm", Norm::new(()));
        Setting "eps is -1": |x: Stream| x.rms_norm("norm", Norm::new(Embed).eps(-1.0));
        Setting "probability is 1.5": |x: Stream| x.dropout(1.5);
        Setting "penalties are": |x: Stream| x.linear("dense", Dense::new(Key.of(2)).l1_penalty(-1.0));
        Size "cannot be taken from Embed=6": |x: Stream| x.top_k(Embed, Key.of(7));
        Size "too short": |x: Stream| x.pad(Embed, [6, 0], Padding::Reflect);
        Size "too large": |x: Stream| x.pad(Embed, [usize::MAX; 2], Padding::Constant(0.0));
        Setting "no label to ignore": |x: Stream| x.soft_cross_entropy(Classes::new(Embed).ignore(0), x);
        Binding "takes logits": |x: Stream| x.sigmoid().binary_cross_entropy_with_logits(x);
        Binding "takes logits": |x: Stream| x.softmax(Embed).sample(Embed);
    }
}

#[test]
fn impossible_image_layers_are_errors_at_build() {
    let window = |size: usize| Window::new((Height, Width), size);
    assert_refused! {
        (Batch.up_to(4), Channel.of(6), Height.of(5), Width.of(5)),
        Setting "no `ceil_mode`": |x: Image| x.conv2d("conv", Channel.of(2), window(3).ceil_mode(true));
        Setting "no `dilation`": |x: Image| x.avg_pool2d(window(2).dilation(2));
        Setting "no `count_padding`": |x: Image| x.max_pool2d(window(2).count_padding(false));
        Size "less than the stride": |x: Image| x.conv_transpose2d("up", Channel.of(2), window(3).output_padding(1));
        Size "leaves nothing": |x: Image| x.conv_transpose2d("up", Channel.of(2), window(3).padding(4));
        Size "do not divide the filters": |x: Image| x.conv_transpose2d("up", Filters::new(Channel.of(4)).groups(3), window(3));
        Size "0 groups": |x: Image| x.conv_transpose2d("up", Filters::new(Channel.of(4)).groups(0), window(3));
        Size "larger than Width=5": |x: Image| x.sum(Height).conv1d("conv", Channel.of(2), Window::new((Width,), 6));
        Size "too large": |x: Image| x.resize_nearest((Height.of(1 << 20), Width.of(1 << 20)));
        Size "4 groups do not divide Channel=6": |x: Image| x.group_norm("norm", Channel, 4);
        Setting "momentum is 2": |x: Image| x.batch_norm("norm", RunningNorm::new(Channel).momentum(2.0));
    }
}
