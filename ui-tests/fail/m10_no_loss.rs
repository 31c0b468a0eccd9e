// A training session without a loss

include!("../setup.rs");

fn main() -> Result<()> {
    let (graph, _, _, _) = classifier()?;
    Session::builder(graph).optimizer(Sgd::new(0.1)).build()?; //~ a training session needs a loss
    Ok(())
}
