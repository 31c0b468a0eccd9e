// An image with its channels last

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(2), Height.of(8), Width.of(8), Channel.of(8)));
    x.conv2d("conv", Channel.of(4), Window::new((Height, Width), 3)).relu().output(); //~ a window over `(Height, Width)` needs a tensor with the four axes
    g.build().map(drop)
}
