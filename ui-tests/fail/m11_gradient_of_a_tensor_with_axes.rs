// The gradient of a tensor that is not a scalar

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.weight("x", (Batch.of(4),), Init::zeros());
    let slope = (x * x).gradient(x)?; //~ only a scalar has a gradient
    let _ = slope.output();
    g.build().map(drop)
}
