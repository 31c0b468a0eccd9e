// The gradient of an integer tensor

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (Batch.of(1),));
    let y = x.to_f32().exp().output();
    let mut session = Session::gradient(g.build()?).build()?;
    let step = session.forward(&Feed::new().with(input, &[0.0]))?.backward_from(&Seeds::new().with(y, &[1.0]))?;
    assert_eq!(step.input_gradient(input)?, [1.0]);
    Ok(())
}
