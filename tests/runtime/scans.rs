//! A cell of one's own along an axis, and the gradient of each sample.

use slotgrad::prelude::*;
use slotgrad::{ErrorKind, Registry};

use crate::common::*;

const LONGEST: usize = 200;
const WEIGHTS: [&str; 5] = ["table.weight", "input.weight", "input.bias", "state.weight", "first"];

struct Recurrent {
    graph: Graph,
    tokens: Input<i64>,
    loss: Output,
}

/// A cell with two states, a gate and a lookup: scanned along a variable axis, or else written out for a `length`.
fn recurrent(length: Option<usize>) -> Result<Recurrent> {
    let g = GraphBuilder::new();
    let (tokens, x) =
        g.index_input("tokens", (Batch.up_to(3), length.map_or(Seq.up_to(LONGEST), |length| Seq.of(length))));
    let hidden = g.weight("first", (Hidden.of(4),), Init::normal(0.0, 1.0)).broadcast((x.dim(Batch), Hidden.of(4)));
    type State<'g> = (Tensor<'g, (Batch, Hidden)>, Tensor<'g, (Batch, Hidden)>);
    fn cell<'g>((hidden, memory): State<'g>, x: Tensor<'g, (Batch,), i64>) -> (State<'g>, Tensor<'g, (Batch,)>) {
        let x = x.embedding("table", Class.of(5), Feature.of(3)).linear("input", Hidden.of(4));
        let gate = (x + hidden.linear("state", Dense::new(Hidden.of(4)).bias(false))).sigmoid();
        let memory = memory * gate + x;
        ((memory.tanh(), memory), (memory * gate).sum(Hidden))
    }
    let ((last, _), total) = match length {
        None => {
            let (last, each) = g.scan(Seq, x, (hidden, hidden), cell);
            (last, each.sin().sum(Seq))
        }
        Some(length) => (0..length).fold(((hidden, hidden), hidden.sum(Hidden) * 0.0), |(state, total), at| {
            let (state, result) = g.shared(|| cell(state, x.slice(at, Seq.of(1)).reshape((x.dim(Batch),))));
            (state, total + result.sin())
        }),
    };
    let loss = (total + last.square().sum(Hidden)).mean_all().output_named("loss");
    Ok(Recurrent { graph: g.build()?, tokens, loss })
}

fn tokens(count: usize) -> Vec<i64> {
    let mut random = Random::new(count as u64);
    (0..count).map(|_| random.below(5) as i64).collect()
}

impl Recurrent {
    fn settings(&self) -> slotgrad::session::SessionBuilder<Training> {
        Session::builder(self.graph.clone()).loss(self.loss).optimizer(Sgd::new(0.1))
    }

    /// The loss and all gradients of one step on two sequences.
    fn step(&self, session: &mut Session, length: usize) -> Result<Vec<f32>> {
        let tokens = tokens(2 * length);
        let step = session.forward(&Feed::new().with(self.tokens, &tokens).size(Batch, 2))?.backward()?;
        let gradients = WEIGHTS.iter().map(|name| step.gradient(name)).collect::<Result<Vec<_>>>()?;
        Ok([vec![step.loss()?], gradients.concat()].concat())
    }
}

#[test]
fn a_scan_gives_what_its_rounds_give_when_they_are_written_out() -> Result<()> {
    let scanned = recurrent(None)?;
    for settings in each_way(|| scanned.settings()) {
        let mut session = settings.build()?;
        for length in [1, 2, 7] {
            let written = recurrent(Some(length))?;
            let expected = written.step(&mut written.settings().build()?, length)?;
            assert_close(&scanned.step(&mut session, length)?, &expected, 1e-5, &format!("{length} rounds"));
        }
        let (first, none) = (session.weights().get("first")?, scanned.step(&mut session, 0)?);
        let (of_cell, of_first) = none[1..].split_at(none.len() - 5);
        assert!(of_cell.iter().all(|&gradient| gradient == 0.0));
        assert_close(of_first, &Vec::from_iter(first.iter().map(|first| 2.0 * first)), 1e-6, "no rounds");
    }
    Ok(())
}

#[test]
fn the_plan_of_a_scan_has_the_same_size_at_every_length() -> Result<()> {
    let model = recurrent(None)?;
    let mut session = model.settings().build()?;
    let layers = [2, LONGEST].map(|length| {
        let tokens = tokens(3 * length);
        let feed = Feed::new().with(model.tokens, &tokens).size(Batch, 3);
        session.profile(&feed, slotgrad::session::Iterations::new(1)).unwrap().layers().len()
    });
    assert!(layers[0] == layers[1] && layers[0] < 40, "{layers:?}");
    Ok(())
}

#[test]
fn a_scan_accumulates_is_saved_and_names_the_layer_that_fails_in_it() -> Result<()> {
    let (model, all) = (recurrent(None)?, tokens(12));
    let feed = |tokens| Feed::new().with(model.tokens, tokens).size(Seq, 4);
    let mut session = model.settings().build()?;
    let whole = gradient_of(&mut session, &feed(&all), "state.weight")?;
    let step = session.forward(&feed(&all[..4]))?.backward()?.accumulate(&feed(&all[4..]))?.backward()?;
    assert_close(&step.gradient("state.weight")?, &whole, 1e-5, "two micro-batches");
    drop(step);
    assert_fails(session.forward(&feed(&[0, 1, 9, 2])), ErrorKind::Index, &["scans.rs", "[table]", "9"]);

    let graph = Graph::from_json(&model.graph.to_json()?, &Registry::builtin())?;
    let (input, loss) = (graph.input::<i64>("tokens")?, graph.output::<f32>("loss")?);
    let mut loaded = Session::builder(graph).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    assert_eq!(gradient_of(&mut loaded, &Feed::new().with(input, &all).size(Seq, 4), "state.weight")?, whole);
    Ok(())
}

#[test]
fn each_round_draws_anew_and_backward_sees_the_same_draws() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.weight("x", (Seq.of(3), Batch.of(2), Feature.of(64)), Init::constant(1.0));
    let ((), y) = g.scan(Seq, x, (), |(), x| g.scan(Batch, x, (), |(), x| ((), x.dropout(0.5))));
    let (loss, y) = (y.sum_all().output(), y.output());
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let step = session.forward(&Feed::new())?.backward()?;
    assert_eq!(step.gradient("x")?, *step.get(y)?);
    let masks = Vec::from_iter(step.get(y)?.chunks(64).map(|mask| format!("{mask:?}")));
    assert_eq!(std::collections::BTreeSet::from_iter(masks).len(), 6);
    Ok(())
}

#[test]
fn what_a_cell_cannot_do_is_an_error() -> Result<()> {
    type Carry<'g> = Tensor<'g, (Batch, Channel)>;
    let build = |cell: &mut dyn for<'g> FnMut(Carry<'g>) -> [Carry<'g>; 2]| {
        let (g, mut leaked) = (GraphBuilder::new(), None);
        let x = g.input("x", (Seq.of(3), Batch.of(2), Channel.of(2))).1;
        let (last, ()) = g.scan(Seq, x, x.sum(Seq), |state, x| {
            let [next, other] = cell(state + x);
            leaked = Some(other);
            (next, ())
        });
        last.output();
        leaked.map(|leaked| (leaked + leaked).output());
        Session::inference(g.build()?).build()
    };
    assert_fails(build(&mut |x| [x, x.sin()]), ErrorKind::Graph, &["scans.rs", "only inside"]);
    assert_fails(build(&mut |x| [x.batch_norm("norm", Channel), x]), ErrorKind::Graph, &["[norm]", "state"]);
    assert_fails(build(&mut |x| [x.slice(0, Batch.of(1)), x]), ErrorKind::Size, &["scans.rs", "next value"]);
    Ok(())
}

#[test]
fn the_gradients_per_sample_are_those_of_batches_of_one() -> Result<()> {
    fn loss<'g>(x: Tensor<'g, (Batch, Feature)>, y: Tensor<'g, (Batch,), i64>) -> Tensor<'g, ()> {
        x.linear("body", Hidden.of(7)).tanh().linear("head", Class.of(3)).cross_entropy(Class, y)
    }
    let (model, features, labels) = (Classifier::new(), noise(0, 4 * FEATURES), [2, 0, 1, 1]);
    let mut alone = model.training(Sgd::new(0.1)).build()?;

    let g = GraphBuilder::new();
    let ((x_key, x), (y_key, y)) =
        (g.input("x", (Batch.up_to(9), Feature.of(FEATURES))), g.index_input("y", (Batch.up_to(9),)));
    let gradients = g.gradients_per_sample(Batch, (x, y), |(x, y)| loss(x, y));
    let outputs = Vec::from_iter(gradients.into_iter().map(|(name, gradient)| (name, gradient.output())));
    let mut session = Session::inference(g.build()?).weights(alone.weights()).build()?;
    assert_eq!(outputs.len(), 4);
    for (name, output) in outputs {
        let each = (0..4).map(|at| {
            gradient_of(&mut alone, &model.feed(&features[at * FEATURES..][..FEATURES], &labels[at..=at]), &name)
        });
        let found = session.predict(&Feed::new().with(x_key, &features).with(y_key, &labels), output)?;
        assert_close(&found, &each.collect::<Result<Vec<_>>>()?.concat(), 1e-6, &name);
    }
    Ok(())
}

#[test]
fn a_gradient_in_a_cell_flows_through_what_was_computed_before_it() -> Result<()> {
    let g = GraphBuilder::new();
    let w = g.weight("w", (), Init::constant(3.0));
    let (x, square) = (g.constant((Batch.of(2),), &[1.0, 10.0]), w * w);
    let each = g.gradients_per_sample(Batch, x, |x| x.sum_all() * square)["w"];
    let (loss, each) = (each.square().sum_all().output(), each.output());
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let step = session.forward(&Feed::new())?.backward()?;
    assert_eq!((&*step.get(each)?, step.gradient("w")?), (&[6.0, 60.0][..], vec![8.0 * 3.0 * 101.0]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU, or what `.ci/cuda` or `.ci/wgpu` sets up"]
fn a_scan_gives_the_same_on_a_gpu() -> Result<()> {
    let model = recurrent(None)?;
    let (mut gpu, mut cpu) = (model.settings().device(crate::test_gpu::gpu()).build()?, model.settings().build()?);
    // The third step of a length replays a captured graph.
    for length in [0, 1, 5, 5, 5] {
        assert_close(&model.step(&mut gpu, length)?, &model.step(&mut cpu, length)?, 1e-5, &format!("{length} rounds"));
    }
    let refused = gpu.forward(&Feed::new().with(model.tokens, &[0, 9]).size(Seq, 2)).and_then(|step| step.loss());
    assert_fails(refused, ErrorKind::Index, &["scans.rs", "9"]);
    Ok(())
}
