// `update` on the step that `backward` has used up

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?;
    let step = step.backward()?;
    step.update()?;
    Ok(())
}
