// `backward` on an evaluation step

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, logits, feed) = training()?;
    let step = session.evaluate(&feed, logits)?;
    assert_eq!(step.get(logits)?.len(), 3);
    step.backward()?.update()?; //~ an evaluation or inference step has no `backward`
    Ok(())
}
