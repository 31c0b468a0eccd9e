//! The copies that kernels keep of weights that do not learn.

use slotgrad::Optimization;
use slotgrad::prelude::*;

use crate::common::*;

fn network() -> (Graph, Input, Output<(Batch, Class)>, Output) {
    let g = GraphBuilder::new();
    let (images, x) = g.input("x", (Batch.up_to(40), Channel.of(32), Height.of(8), Width.of(8)));
    let y = x.scope("body", |x| {
        let x = x
            .conv2d("wide", Channel.of(64), Window::new((Height, Width), 3).padding(1))
            .batch_norm("norm", Channel)
            .relu();
        let x = x.conv2d("point", Channel.of(48), Window::new((Height, Width), 1)).batch_norm("last", Channel).silu();
        x.flatten((Channel, Height, Width), Feature).linear("fc", Hidden.of(70)).tanh()
    });
    let logits = y.linear("head", Class.of(3));
    let (loss, logits) = (logits.square().mean_all().output(), logits.output());
    (g.build().unwrap(), images, logits, loss)
}

fn unpacked() -> Vec<Optimization> {
    Vec::from_iter(Optimization::ALL.iter().copied().filter(|&own| own != Optimization::Packing))
}

#[test]
fn a_packed_copy_follows_every_change_of_its_weights() -> Result<()> {
    let ((graph, images, logits, loss), values) = (network(), noise(0, 40 * 32 * 64));
    let mut training = Session::builder(graph.clone()).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let serving = Session::inference(graph).weights(training.weights());
    let (mut packed, mut plain) = (serving.clone().build()?, serving.optimizations(&unpacked()).build()?);
    assert!(packed.memory_report().packed_weights > 0 && plain.memory_report().packed_weights == 0);
    assert!(packed.memory_report().to_string().contains("packed weights"));

    let (all, first) = (Feed::new().with(images, &values), training.weights().snapshot(training.device())?);
    let mut earlier = Vec::new();
    for change in 0..6 {
        match change {
            0 => {}
            1 => drop(training.forward(&all)?.backward()?.update()?),
            2 => training.set_weight("body.norm.running_var", &[3.0; 64])?,
            3 => packed.set_weight("body.point.weight", &noise(1, 48 * 64))?,
            4 => packed
                .set_weight("body.fc.weight", &Vec::from_iter(noise(2, 70 * 48 * 64).iter().map(|own| own / 99.0)))?,
            _ => training.weights().copy_from(&first)?,
        }
        for batch in [40, 1, 17] {
            let feed = Feed::new().with(images, &values[..batch * 32 * 64]);
            let expected = training.predict(&feed, logits)?.to_vec();
            for session in [&mut packed, &mut plain] {
                assert_eq!(session.predict(&feed, logits)?.to_vec(), expected, "change {change}, batch {batch}");
            }
        }
        assert_ne!(std::mem::replace(&mut earlier, packed.predict(&all, logits)?.to_vec()), earlier);
    }
    Ok(())
}

#[test]
fn nothing_is_packed_where_the_user_has_limited_memory() -> Result<()> {
    let builder = Session::inference(network().0).seed(0);
    let plain = builder.clone().optimizations(&unpacked()).memory_report()?;
    let tight = Device::builder().memory_limit(9 * plain.by_device[0]).build()?;
    assert_eq!(builder.clone().device(tight).build()?.memory_report().packed_weights, 0);
    assert_eq!(builder.memory_budget(2 * plain.transient).memory_report()?.packed_weights, 0);
    Ok(())
}

#[test]
fn a_weight_that_is_unfrozen_is_no_longer_read_from_its_copy() -> Result<()> {
    let ((graph, images, _, loss), values) = (network(), noise(0, 40 * 32 * 64));
    let builder = Session::builder(graph).loss(loss).optimizer(Sgd::new(0.05)).freeze("body");
    assert!(builder.clone().memory_report()?.packed_weights > 0);
    let [packed, plain] = [builder.clone(), builder.optimizations(&unpacked())].map(|builder| {
        let (mut session, feed) = (builder.build().unwrap(), Feed::new().with(images, &values));
        let losses = (0..6).map(|step| {
            match step {
                2 => session.unfreeze("body")?,
                4 => session.freeze("body")?,
                _ => {}
            }
            session.forward(&feed)?.backward()?.update()?.loss()
        });
        losses.collect::<Result<Vec<_>>>().unwrap()
    });
    assert_eq!(packed, plain);
    Ok(())
}
