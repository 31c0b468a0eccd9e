//! Layers that are run by name, tensors in the caller's memory, and one upload for several networks.

use slotgrad::ErrorKind;
use slotgrad::device::OwnMemory;
use slotgrad::manager::{DeviceManager, Request};
use slotgrad::prelude::*;
use slotgrad::session::{SessionBuilder, Stage};

use crate::common::*;

type Product = Output<(Batch, Hidden)>;

/// Two branches from one stem.
fn forked() -> Result<(SessionBuilder<Training>, Input, Product)> {
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (Batch.up_to(3), Feature.of(2)));
    let stem = x.linear("stem", Hidden.of(4));
    let [left, right] = ["left", "right"].map(|name| stem.linear(name, Hidden.of(4)));
    let product = left * right;
    let (loss, product) = (product.sum_all().output(), product.output_named("product"));
    Ok((Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.1)), input, product))
}

#[test]
fn layers_run_by_name_in_any_order_that_gives_each_what_it_needs() -> Result<()> {
    let ((settings, input, _), data) = (forked()?, noise(0, 6));
    let (feed, mut plain, mut session) = (Feed::new().with(input, &data), settings.clone().build()?, settings.build()?);
    let step = plain.forward(&feed)?.backward()?;
    let expected = step.gradient("stem.weight")?;
    step.update()?;

    let mut walk = session.walk(&feed)?;
    assert_fails(walk.run_layer("right"), ErrorKind::Graph, &["`right/linear` needs that of `stem/linear`"]);
    assert_fails(walk.run_layer("up"), ErrorKind::Name, &["`stem/linear`"]);
    assert_eq!([walk.run_layer("stem")?.stage, walk.run_layer("right/linear")?.stage], [Stage::Forward; 2]);
    assert_eq!(walk.value("right")?.sizes(), [3, 4]);
    assert_fails(walk.value("left"), ErrorKind::Graph, &["not complete"]);
    assert_fails(walk.run_layer("right"), ErrorKind::Graph, &["has run already"]);
    assert_eq!([walk.next_layer()?.unwrap().name, walk.next_layer()?.unwrap().name], ["left/linear", "mul"]);

    let mut walk = walk.backward()?;
    assert_fails(walk.run_layer("left"), ErrorKind::Graph, &["backward of `left/linear` needs that of `mul`"]);
    ["sum", "mul", "left"].into_iter().try_for_each(|name| walk.run_layer(name).map(drop))?;
    assert_fails(walk.run_layer("stem"), ErrorKind::Graph, &["`right/linear`"]);
    assert_fails(walk.gradient("stem"), ErrorKind::Graph, &["not complete"]);
    ["right", "stem"].into_iter().try_for_each(|name| walk.run_layer(name).map(drop))?;
    assert_close(&walk.gradient("stem.weight")?, &expected, 1e-6, "the stem's gradient");

    let mut update = walk.update()?;
    let before = update.value("stem.weight")?.to_vec();
    update.run_layer("right")?;
    assert_close(&update.value("right.weight")?, &plain.weights().get("right.weight")?, 1e-6, "one layer");
    assert_eq!(update.value("stem.weight")?.to_vec(), before);
    assert_fails(update.run_layer("right"), ErrorKind::Graph, &["already"]);
    assert_fails(update.run_layer("mul"), ErrorKind::Name, &["no weight"]);
    update.finish()?;
    assert_close(&snapshot(session.weights()), &snapshot(plain.weights()), 1e-6, "the weights");
    Ok(())
}

#[test]
fn a_weight_an_activation_and_an_output_lie_in_the_callers_memory() -> Result<()> {
    let ((settings, input, product), device) = (forked()?, || Device::builder().threads(1).build());
    let [weight, activation, output] = [16, 12, 20].map(|len| OwnMemory::new(vec![f32::NAN; len]));
    let lending =
        settings.clone().keep_in("left.weight", &weight).keep_in("stem", &activation).keep_in("product", &output);
    let (mut plain, mut session) =
        (settings.clone().device(device()?).build()?, lending.clone().device(device()?).build()?);
    assert!(session.device().memory().used + 16 * size_of::<f32>() <= plain.device().memory().used);
    assert_fails(lending.build(), ErrorKind::Setting, &["another session has it"]);
    for rows in [3, 2] {
        let data = noise(rows as u64, 2 * rows);
        let feed = Feed::new().with(input, &data);
        let stem = plain.walk(&feed)?.backward()?.value("stem")?.to_vec();
        plain.forward(&feed)?.backward()?.update()?;
        let step = session.forward(&feed)?;
        let address = step.get(product)?.as_ptr();
        step.backward()?.update()?;
        assert_eq!(session.read_own_memory("product", <[f32]>::as_ptr)?, address);
        session.read_own_memory("stem", |own| assert_close(&own[..4 * rows], &stem, 1e-6, "the activation"))?;
    }
    assert_close(&snapshot(session.weights()), &snapshot(plain.weights()), 1e-6, "the weights");
    assert_fails(session.read_own_memory("right.weight", |_| ()), ErrorKind::Name, &["`keep_in`"]);
    let trained = session.weights().get("left.weight")?;
    assert_eq!(weight.take(), None);
    drop(session);
    assert_eq!(weight.take(), Some(trained));

    for (name, values, kind, message) in [
        ("left.weight", vec![0.0; 17], ErrorKind::Size, "needs 16 floats"),
        ("left.weight", vec![f32::NAN; 16], ErrorKind::NonFinite, "NaN"),
        ("stem", vec![0.0; 11], ErrorKind::Size, "needs 12 floats"),
        ("x", vec![0.0; 6], ErrorKind::Setting, "name a weight"),
    ] {
        let memory = OwnMemory::with_values(values);
        assert_fails(settings.clone().keep_in(name, &memory).build(), kind, &[message]);
        assert!(memory.take().is_some(), "the memory for `{name}` has not come back");
    }
    Ok(())
}

#[test]
fn one_uploaded_tensor_serves_several_networks() -> Result<()> {
    let manager = DeviceManager::new(Device::builder().threads(1).build()?);
    let add = |name: &str, len: usize, factor: f32| {
        let g = GraphBuilder::new();
        let (input, x) = g.input("x", [len]);
        let sum = (x.sum_all() * factor).output();
        manager.add(name, Session::inference(g.build()?)).map(|()| (input, sum))
    };
    let (double, triple, short) = (add("double", 1000, 2.0)?, add("triple", 1000, 3.0)?, add("short", 9, 1.0)?);
    let (before, tensor) = (manager.device().memory().used, manager.upload_tensor(&[1f32; 1000])?);
    manager.bind("double", double.0, &tensor).and(manager.bind("triple", triple.0, &tensor))?;
    assert_fails(manager.bind("short", short.0, &tensor), ErrorKind::Feed, &["needs 9 values"]);
    assert_eq!(manager.device().memory().used - before, 4000);
    drop(tensor);
    assert_eq!(*manager.run("double", Request::new())?.wait()?.get(double.1)?, [2000.0]);
    manager.evict("double")?;
    assert_eq!(*manager.run("triple", Request::new())?.wait()?.get(triple.1)?, [3000.0]);
    manager.evict("triple").and(manager.evict("short"))?;
    assert_eq!(manager.device().memory().used, 0);
    Ok(())
}
