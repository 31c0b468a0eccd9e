// Training with an inference session

include!("../setup.rs");

fn main() -> Result<()> {
    let (graph, _, _, feed) = classifier()?;
    let mut session = Session::inference(graph).build()?;
    session.forward(&feed)?.backward()?.update()?; //~ an inference session has no `forward` and `backward`
    Ok(())
}
