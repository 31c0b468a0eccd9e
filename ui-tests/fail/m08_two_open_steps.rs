// Starting a step while another is open

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let _first = session.forward(&feed)?.backward()?;
    session.forward(&feed)?.backward()?.update()?; //~ cannot borrow `session` as mutable more than once
    Ok(())
}
