// Reading a gradient before `backward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?.backward()?;
    assert_eq!(step.gradient("fc.bias")?.len(), 3);
    Ok(())
}
