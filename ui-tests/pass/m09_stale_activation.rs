// Keeping a borrowed activation into the next step

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, logits, feed) = training()?;
    let before = session.predict(&feed, logits)?.to_vec();
    session.forward(&feed)?.backward()?.update()?;
    assert_eq!(before.len(), 3);
    Ok(())
}
