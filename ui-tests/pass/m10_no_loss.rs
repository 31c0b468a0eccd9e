// A training session without a loss

include!("../setup.rs");

fn main() -> Result<()> {
    let (graph, _, loss, _) = classifier()?;
    Session::builder(graph).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    Ok(())
}
