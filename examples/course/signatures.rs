//! Lesson 13: reads the signatures of some operators, and the backward that is inferred from each.

use slotgrad::Registry;
use slotgrad::ops::Linear;
use slotgrad::prelude::*;
use slotgrad::task::Signature;

use crate::claim;
use crate::plot::{self, Panel};

axes!(Batch, Feature, Class);

pub fn run() -> Result<String> {
    let registry = Registry::builtin();
    for name in ["linear", "tanh", "relu", "argmax"] {
        let signature = registry.signature(name)?;
        signature.slots().iter().for_each(|slot| println!("{slot}"));
        println!("  {}", signature.forward());
        println!("  {}\n", signature.backward().map_or("no backward".to_owned(), |task| task.to_string()));
    }

    let g = GraphBuilder::new();
    let x = g.constant((Batch.of(1), Feature.of(2)), &[3f32, 4.0]);
    let weight = g.weight("w", (Class.of(1), Feature.of(2)), Init::constant(1.0));
    let y = Linear.call(&g).x(x).weight(weight).finish();
    let loss = y.sum_all().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let gradient = session.forward(&Feed::new())?.backward()?.gradient("w")?;
    println!("the gradient of w is {gradient:?}");

    claim(gradient == [3.0, 4.0], "the gradient of the weight is the saved x");
    Ok(plot::picture([permissions(registry.signature("linear")?), permissions(registry.signature("tanh")?)]))
}

/// A table of what forward and backward may do with each tensor.
fn permissions(signature: &Signature) -> Panel {
    let tasks = Vec::from_iter([signature.forward()].into_iter().chain(signature.backward()));
    let mut rows = Vec::from_iter(signature.slots().iter().map(|slot| slot.name().to_owned()));
    rows.extend(signature.slots().iter().map(|slot| format!("{}.grad", slot.name())));
    plot::table(signature.name(), &rows, &["forward".to_owned(), "backward".to_owned()], |row, task| {
        let entry = tasks[task].entries().find(|(name, _)| *name == rows[row]);
        entry.map_or((0.0, String::new()), |(_, permission)| (0.5, permission.to_string()))
    })
}
