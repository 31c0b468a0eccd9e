// A convolution of a tensor with too few axes

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Channel.of(1), Height.of(8), Width.of(8)));
    x.conv2d("conv", Channel.of(4), Window::new((Height, Width), 3)).relu().output();
    g.build().map(drop)
}
