// The first step should train only the head, and the second should train the body too.

use slotgrad::prelude::*;

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (body, head) = (g.weight("body", (), Init::constant(1.0)), g.weight("head", (), Init::constant(1.0)));
    let loss = (body * head - 3.0).square().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).freeze("body").build()?;
    session.forward(&Feed::new())?.backward()?.update()?;
    assert!(session.weights().get("body")? == [1.0], "the first step should leave the body as it was");

    // The second step
    session.forward(&Feed::new())?.backward()?.update()?;
    assert!(session.weights().get("body")? != [1.0], "the second step should train the body");
    Ok(())
}
