// Reading a gradient before `backward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?;
    assert_eq!(step.gradient("fc.bias")?.len(), 3); //~ there are no gradients to read yet: call `backward` first
    Ok(())
}
