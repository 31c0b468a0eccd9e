// `update` on the session

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    session.update()?; //~ `update` needs gradients: call `forward` and `backward` first
    Ok(())
}
