// `update` on a step that is finished

include!("../setup.rs");

fn main() -> Result<()> {
    let (mut session, _, feed) = training()?;
    let step = session.forward(&feed)?.backward()?;
    step.update()?;
    step.update()?; //~ use of moved value: `step`
    Ok(())
}
