// Changing weights between `forward` and `backward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?;
    session.set_weight("fc.bias", &[0.0; 3])?; //~ cannot borrow `session` as mutable more than once
    step.backward()?.update()?;
    Ok(())
}
