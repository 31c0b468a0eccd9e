// Clipping gradients before `backward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?;
    step.backward()?.clip_norm(1.0).update()?;
    Ok(())
}
