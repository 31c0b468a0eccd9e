// Make it compile. The network should give ten logits for each picture.

use slotgrad::prelude::*;

axes!(Batch, Channel, Height, Width, Feature, Class);

fn model(images: Tensor<(Batch, Channel, Height, Width)>) -> Tensor<(Batch, Class)> {
    let maps = images.conv2d("conv", Channel.of(4), Window::new((Height, Width), 3)).relu();
    maps.linear("out", Class.of(10))
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    model(g.input("images", (Batch.up_to(4), Channel.of(1), Height.of(28), Width.of(28))).1).output();
    g.build().map(drop)
}
