// A squared error of `(Batch, One)` against `(Batch,)`

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(4), Pixel.of(8)));
    let (_, target) = g.input("target", (Batch.of(4),));
    x.linear("fc", One.of(1)).mse_loss(target).output(); //~ this tensor needs the axes `(Batch, One)`, but has `(Batch,)`
    g.build().map(drop)
}
