// A loss that is not a scalar

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let error = g.weight("error", (Batch.of(4),), Init::zeros());
    let loss = (error * error).mean_all().output();
    Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    Ok(())
}
