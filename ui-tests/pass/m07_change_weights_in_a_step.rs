// Changing weights between `forward` and `backward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    session.set_weight("fc.bias", &[0.0; 3])?;
    let step = session.forward(&feed)?;
    step.backward()?.update()?;
    Ok(())
}
