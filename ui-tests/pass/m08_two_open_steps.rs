// Starting a step while another is open

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    session.forward(&feed)?.backward()?.update()?;
    session.forward(&feed)?.backward()?.update()?;
    Ok(())
}
