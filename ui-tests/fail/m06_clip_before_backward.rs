// Clipping gradients before `backward`

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?;
    step.clip_norm(1.0).backward()?.update()?; //~ there are no gradients to clip yet: call `backward` first
    Ok(())
}
