// Training with an inference session

include!("../setup.rs");

fn main() -> Result<()> {
    let (graph, _, loss, feed) = classifier()?;
    let mut session = Session::builder(graph).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    session.forward(&feed)?.backward()?.update()?;
    Ok(())
}
