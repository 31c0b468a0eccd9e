// `backward` twice for one `forward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?.backward()?;
    step.backward()?.update()?; //~ `backward` runs once for each `forward`
    Ok(())
}
