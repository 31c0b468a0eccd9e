// A training session without an optimizer

include!("../setup.rs");

fn main() -> Result<()> {
    let (graph, _, loss, _) = classifier()?;
    Session::builder(graph).loss(loss).build()?; //~ a training session needs an optimizer
    Ok(())
}
