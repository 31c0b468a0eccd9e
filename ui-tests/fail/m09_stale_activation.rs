// Keeping a borrowed activation into the next step

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, logits, feed) = training()?;
    let before = session.predict(&feed, logits)?;
    session.forward(&feed)?.backward()?.update()?; //~ cannot borrow `session` as mutable more than once
    assert_eq!(before.len(), 3);
    Ok(())
}
