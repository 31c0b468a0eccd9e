// The weights of this model take 4 MiB. Work out how many MiB each optimizer keeps beside them.

use slotgrad::optim::Optimizer;
use slotgrad::prelude::*;

/// For plain descent, for descent with momentum, and for Adam.
const YOURS: [usize; 3] = [0, 0, 0];

fn state(optimizer: impl Optimizer) -> Result<usize> {
    let g = GraphBuilder::new();
    let loss = g.weight("w", [1 << 20], Init::constant(1.0)).square().mean_all().output();
    Ok(Session::builder(g.build()?).loss(loss).optimizer(optimizer).memory_report()?.optimizer_state >> 20)
}

fn main() -> Result<()> {
    let right = [state(Sgd::new(0.1))?, state(Sgd::new(0.1).momentum(0.9))?, state(Adam::new(0.1))?];
    assert!(YOURS == right, "{YOURS:?} is not right: what does each optimizer remember from step to step?");
    Ok(())
}
