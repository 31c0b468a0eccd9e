// `backward` on an evaluation step

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, logits, feed) = training()?;
    let step = session.forward(&feed)?;
    assert_eq!(step.get(logits)?.len(), 3);
    step.backward()?.update()?;
    Ok(())
}
