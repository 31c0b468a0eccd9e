// Make it compile. The block should widen its input to 32 features, and add a correction to it. Name the new layer
// "down".

use slotgrad::prelude::*;

axes!(Batch, Embed, Hidden);

fn block(x: Tensor<(Batch, Embed)>) -> Tensor<(Batch, Embed)> {
    let wide = x.layer_norm("norm", Embed).linear("up", Hidden.of(32)).relu();
    x + wide
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    block(g.input("x", (Batch.up_to(4), Embed.of(8))).1).output();
    assert!(g.build()?.weights().any(|(name, _)| name == "down.weight"), "there should be a layer named `down`");
    Ok(())
}
