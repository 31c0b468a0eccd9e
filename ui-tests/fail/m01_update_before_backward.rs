// `update` before `backward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    session.forward(&feed)?.update()?; //~ `update` needs gradients: call `backward` first
    Ok(())
}
