// `backward` before `forward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    session.backward()?.update()?; //~ `backward` needs a forward pass: call `forward` first
    Ok(())
}
