// What the cases have in common. Each includes this file.

use slotgrad::prelude::*;
#[allow(unused_imports)]
use slotgrad::{
    operator,
    ops::Linear,
    task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Setup},
};

axes!(Batch, Pixel, Hidden, Class, Query, Key, Height, Width, Channel, One);

/// A classifier's graph, with its logits, its loss and a batch.
#[allow(dead_code, clippy::type_complexity)]
fn classifier() -> Result<(Graph, Output<(Batch, Class)>, Output, Feed<'static>)> {
    let g = GraphBuilder::new();
    let (images, x) = g.input("images", (Batch.of(1), Pixel.of(2)));
    let (labels, y) = g.index_input("labels", (Batch.of(1),));
    let logits = x.linear("fc", Class.of(3));
    let (logits, loss) = (logits.output(), logits.cross_entropy(Class, y).output());
    Ok((g.build()?, logits, loss, Feed::new().with(images, &[0.5, 1.0]).with(labels, &[2])))
}

/// A session that trains the classifier, with its logits and a batch.
#[allow(dead_code, clippy::type_complexity)]
fn training() -> Result<(Session, Output<(Batch, Class)>, Feed<'static>)> {
    let (graph, logits, loss, feed) = classifier()?;
    Ok((Session::builder(graph).loss(loss).optimizer(Sgd::new(0.1)).build()?, logits, feed))
}
