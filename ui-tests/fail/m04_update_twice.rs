// `update` twice for one `backward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?.backward()?;
    step.update()?.update()?; //~ `update` runs once for each `backward`
    Ok(())
}
