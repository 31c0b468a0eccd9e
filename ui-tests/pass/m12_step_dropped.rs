// `backward` whose step is dropped without `update` (a warning, denied here)

include!("../setup.rs");

#[deny(unused_must_use)]
fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    session.forward(&feed)?.backward()?.update()?;
    Ok(())
}
