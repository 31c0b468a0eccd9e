// This residual block uses filters of 5 × 5. Keep that size, and make the result as large as the picture.

use slotgrad::prelude::*;

axes!(Batch, Channel, Height, Width);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("images", (Batch.of(4), Channel.of(3), Height.of(28), Width.of(28)));
    let window = Window::new((Height, Width), 5);
    (x + x.conv2d("conv", Channel.of(3), window).relu()).output();
    assert!(g.build()?.parameter_count() == 3 * 3 * 5 * 5 + 3, "the filters should still be 5 × 5");
    Ok(())
}
