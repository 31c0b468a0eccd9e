//! What an imported model is made of, and how it is trained.

use std::collections::BTreeMap;

use rten_onnx::onnx::DataType;
use slotgrad::onnx::{Dimension, Imported, Model};
use slotgrad::prelude::*;
use slotgrad::{ErrorKind, bf16, f16};

use super::files::{fixture, input, model, tensor};
use super::predict;
use crate::common::{Scratch, assert_fails};

axes!(Batch, Seq, Feature, Class);

fn import(name: &str) -> Result<Imported> {
    Model::open(fixture(name))?.default_limit(12).import()
}

fn operator_counts(graph: &Graph) -> Result<BTreeMap<String, usize>> {
    let (saved, mut counts) = (serde_json::from_str::<serde_json::Value>(&graph.to_json()?).unwrap(), BTreeMap::new());
    for node in saved["nodes"].as_array().unwrap() {
        *counts.entry(node["operator"].as_str().unwrap().to_owned()).or_default() += 1;
    }
    Ok(counts)
}

#[test]
fn decomposed_layers_become_the_fused_operators() -> Result<()> {
    for (name, wanted) in [
        ("bert_eager_script", [("layer_norm", 5), ("gelu", 2), ("attention", 2), ("linear", 12)]),
        ("gpt2_dynamo", [("layer_norm", 5), ("gelu_tanh", 2), ("attention", 2), ("linear", 9)]),
        ("llama_dynamo", [("rms_norm", 5), ("silu", 2), ("attention", 2), ("linear", 15)]),
    ] {
        let counts = operator_counts(&import(name)?.graph)?;
        assert_eq!(
            wanted.map(|(operator, _)| (operator, counts.get(operator).copied().unwrap_or(0))),
            wanted,
            "{name}"
        );
        assert!(["softmax", "erf", "tanh", "mean"].iter().all(|own| !counts.contains_key(*own)), "{name}: {counts:?}");
    }
    assert_eq!(operator_counts(&import("lstm_script")?.graph)?["lstm"], 4);
    Ok(())
}

#[test]
fn one_error_lists_all_unknown_operators_unless_they_are_cut_off() -> Result<()> {
    let (scratch, x) = (Scratch::new(), input("x", DataType::FLOAT, &["2"]));
    let lines = ["y = Neg x", "a = NonZero y", "b = com.acme.Twist a", "c = Unique b", "d = NonZero c"];
    let open = || Model::open(scratch.path("odd.onnx"));
    scratch.write("odd.onnx", model(vec![x], Vec::new(), &lines));
    assert_fails(open()?.import(), ErrorKind::Unsupported, &["odd.onnx", "`NonZero`, `Unique`, `com.acme.Twist`;"]);
    assert_eq!(predict(&open()?.outputs(["y"]).import()?, &[1.0, -2.0])?, [-1.0, 2.0]);
    Ok(())
}

#[test]
fn each_open_dimension_needs_a_limit_or_a_size() -> Result<()> {
    let open = || Model::open(fixture("bert_eager_script"));
    let named = ["batch", "length"].map(|name| Dimension::Named(name.into())).to_vec();
    assert_eq!(Vec::from_iter(open()?.inputs()), [("input_ids", named.clone()), ("attention_mask", named)]);
    assert_fails(open()?.limit("batch", 2).import(), ErrorKind::Size, &["`length`", "limit("]);
    assert_fails(open()?.default_limit(65).import(), ErrorKind::Size, &["`length` up to 65"]);
    assert_fails(open()?.default_limit(2).limit("lenght", 2).import(), ErrorKind::Name, &["`lenght`", "`length`"]);
    assert_fails(open()?.default_limit(2).outputs(["absent"]).import(), ErrorKind::Name, &["`absent`"]);

    let Imported { graph, weights, .. } = open()?.size("batch", 2).axis("length", Seq.up_to(3)).import()?;
    let [ids, mask] = [graph.input::<i64>("input_ids")?, graph.input("attention_mask")?];
    let output = graph.output::<f32>(graph.outputs().next().unwrap().0)?;
    let mut session = Session::inference(graph).load(&weights).build()?;
    let feed = |values: &'static [i64]| Feed::new().with(ids, values).with(mask, values);
    assert_eq!(session.predict(&feed(&[1; 4]).size(Seq, 2), output)?.sizes(), [2, 2, 32]);
    assert_fails(session.predict(&feed(&[1; 8]), output), ErrorKind::Feed, &["Seq", "3"]);
    assert_fails(
        session.predict(&feed(&[1; 3]).sizes(ids, &[1, 3]), output),
        ErrorKind::Feed,
        &["`input_ids`", "axis 0"],
    );
    assert_fails(
        session.predict(&feed(&[1; 4]).sizes(ids, &[4]), output),
        ErrorKind::Feed,
        &["`input_ids`", "1 sizes"],
    );
    Ok(())
}

#[test]
fn a_size_that_depends_on_data_names_the_input_to_make_a_constant() -> Result<()> {
    let scratch = Scratch::new();
    let inputs = vec![input("x", DataType::FLOAT, &["1"]), input("times", DataType::INT64, &["1"])];
    let path = scratch.write("tile.onnx", model(inputs, Vec::new(), &["y = Tile x times"]));
    assert_fails(Model::open(&path)?.import(), ErrorKind::Unsupported, &["Tile", "`times`", "constant"]);
    assert_eq!(predict(&Model::open(&path)?.constant("times", &[1], &[3i64]).import()?, &[7.0])?, [7.0; 3]);
    Ok(())
}

#[test]
fn narrow_initializers_become_weights_under_their_own_names() -> Result<()> {
    let (scratch, values) = (Scratch::new(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    for weight in [
        tensor("fc/w", DataType::FLOAT16, &[2, 3], &values.map(f16::from_f32)),
        tensor("fc/w", DataType::BFLOAT16, &[2, 3], &values.map(bf16::from_f32)),
    ] {
        let x = input("x", DataType::FLOAT, &["1", "2"]);
        let path =
            scratch.write("narrow.onnx", model(vec![x], vec![weight], &["w = CastLike fc/w x", "y = MatMul x w"]));
        let imported = Model::open(path)?.import()?;
        assert_eq!(Vec::from_iter(imported.graph.weights().map(|(name, _)| name)), ["fc/w"]);
        assert_eq!(predict(&imported, &[1.0, 10.0])?, [41.0, 52.0, 63.0]);
    }
    Ok(())
}

#[test]
fn an_imported_model_is_saved_and_loaded_like_any_other() -> Result<()> {
    let (scratch, Imported { graph, weights, .. }) = (Scratch::new(), import("llama_dynamo")?);
    let first = Session::inference(graph).load(&weights).build()?;
    first.save(scratch.path("llama.safetensors"))?;
    let second = Session::load(scratch.path("llama.safetensors"))?;
    let [first, second] = [first, second].map(|mut session| {
        let graph = session.graph().clone();
        let [ids, mask] = [graph.input::<i64>("input_ids")?, graph.input("attention_mask")?];
        let feed = Feed::new().with(ids, &[3, 1, 4]).with(mask, &[1; 3]).sizes(ids, &[1, 3]);
        Result::<_>::Ok(session.predict(&feed, graph.output::<f32>(graph.outputs().next().unwrap().0)?)?.to_vec())
    });
    assert_eq!(first?, second?);
    Ok(())
}

#[test]
fn a_model_gets_a_new_head_learns_in_part_and_is_written_back() -> Result<()> {
    for name in ["bert_eager_script", "encoder_dynamo", "gpt2_dynamo", "llama_dynamo"] {
        let (scratch, model) = (Scratch::new(), Model::open(fixture(name))?.default_limit(3));
        let features =
            if name.starts_with("bert") { model.values().last().unwrap().0.into() } else { model.features()? };
        let body = model.outputs([&features]).import()?;

        // The limits here are beyond those of the import.
        let g = GraphBuilder::new();
        let (tokens, ids) = g.index_input("tokens", (Batch.up_to(4), Seq.up_to(5)));
        let (labels, y) = g.index_input("labels", (Batch.up_to(4),));
        let call = body.graph.call(&g).bind("input_ids", ids).bind("attention_mask", ids.not_equal(0).to_i64());
        let logits =
            call.finish().get(&features).with_axes((Batch, Seq, Feature)).mean(Seq).linear("head", Class.of(4));
        let (loss, logits) = (logits.cross_entropy(Class, y).output(), logits.output_named("logits"));
        let frozen = body.graph.weights().find(|(_, own)| own.sizes() == [100, 32]).unwrap().0;
        let training = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(3e-3)).deny_warnings();
        let mut session = training.load(&body.weights.clone().without("head")).freeze(frozen).build()?;

        let (texts, classes) = (Vec::from_iter((1..=20).map(|at| at * 7 % 20)), [0, 1, 2, 3]);
        let feed = |rows: std::ops::Range<usize>| {
            Feed::new().with(tokens, &texts[5 * rows.start..5 * rows.end]).with(labels, &classes[rows])
        };
        let mut step =
            || session.forward(&feed(0..1))?.backward()?.accumulate(&feed(1..4))?.backward()?.update()?.loss();
        let losses = (0..25).map(|_| step()).collect::<Result<Vec<_>>>()?;
        assert!(losses[24] < losses[0] / 10.0, "{name}: {losses:?}");
        for (weight, _) in body.graph.weights() {
            let has_moved = session.weights().get(weight)? != body.weights.get(weight)?;
            assert_eq!(has_moved, weight != frozen, "{name}: {weight}");
        }

        session.onnx().outputs(["logits"]).save(scratch.path("tuned.onnx"))?;
        let Imported { graph, weights, .. } = Model::open(scratch.path("tuned.onnx"))?.import()?;
        assert_eq!(Vec::from_iter(graph.inputs().map(|(name, _)| name)), ["tokens"]);
        let (again, output) =
            (Feed::new().with(graph.input("tokens")?, &texts).size(Seq, 5), graph.output::<f32>("logits")?);
        let found = Session::inference(graph).load(&weights).build()?.predict(&again, output)?.to_vec();
        let wanted = session.predict(&feed(0..4), logits)?;
        assert!(found.len() == 16 && found.iter().zip(wanted.iter()).all(|(a, b)| (a - b).abs() < 1e-4), "{name}");
    }
    Ok(())
}

#[test]
fn a_call_of_a_graph_says_which_input_or_output_is_wrong() -> Result<()> {
    let body = import("lstm_script")?.graph;
    let call = |input: &str, output: &str, is_float: bool| {
        let g = GraphBuilder::new();
        let ids = g.index_input("ids", (Batch.up_to(2), Seq.up_to(3))).1;
        let given = if is_float { ids.to_f32().erase() } else { ids.erase() };
        let call = if input.is_empty() { body.call(&g) } else { body.call(&g).bind(input, given) };
        _ = call.finish().get(output);
        g.build()
    };
    assert_fails(call("tokens", "", false), ErrorKind::Name, &["`tokens`", "`input_ids`", "importing.rs"]);
    assert_fails(call("", "", false), ErrorKind::Binding, &["`input_ids`", "`bind`"]);
    assert_fails(call("input_ids", "", true), ErrorKind::Size, &["`input_ids`", "i64"]);
    assert_fails(call("input_ids", "logits", false), ErrorKind::Name, &["no output `logits`"]);
    Ok(())
}

#[test]
fn only_indices_that_count_in_order_become_a_reshape() -> Result<()> {
    let (scratch, x) = (Scratch::new(), [10.0, 11.0, 12.0, 13.0, 14.0, 15.0]);
    for (steps, wanted, is_reshape) in [
        (["three", "one"], x, true),
        (["one", "two"], [10.0, 12.0, 14.0, 11.0, 13.0, 15.0], false),
        (["two", "one"], [10.0, 11.0, 12.0, 12.0, 13.0, 14.0], false),
        (["zero", "one"], [10.0, 11.0, 12.0, 10.0, 11.0, 12.0], false),
    ] {
        let numbers = ["zero", "one", "two", "three"].iter().zip(0i64..);
        let mut numbers = Vec::from_iter(numbers.map(|(name, value)| tensor(name, DataType::INT64, &[], &[value])));
        numbers.push(tensor("last", DataType::INT64, &[1], &[-1i64]));
        let [down, along] = [format!("down = Mul rows {}", steps[0]), format!("along = Mul {} columns", steps[1])];
        let ranges = ["r = Range zero two one", "rows = Unsqueeze r last", "columns = Range zero three one"];
        let lines = [&ranges[..], &[&down, &along, "at = Add down along", "y = Gather x at"]].concat();
        let path = scratch.write("gather.onnx", model(vec![input("x", DataType::FLOAT, &["6"])], numbers, &lines));
        let imported = Model::open(path)?.import()?;
        assert_eq!(predict(&imported, &x)?, wanted);
        assert_eq!(operator_counts(&imported.graph)?.contains_key("arange"), !is_reshape, "{steps:?}");
    }
    Ok(())
}

#[test]
fn a_matrix_gets_an_adapter_whatever_its_name() -> Result<()> {
    let (scratch, weight) = (Scratch::new(), tensor("val_3", DataType::FLOAT, &[2, 1], &[1f32, 2.0]));
    let bytes = model(vec![input("x", DataType::FLOAT, &["1", "2"])], vec![weight], &["y = MatMul x val_3"]);
    let (body, g) = (Model::open(scratch.write("linear.onnx", bytes))?.import()?, GraphBuilder::new());
    let (x, given) = g.input("x", (Batch.of(1), Feature.of(2)));
    let y = body.graph.call(&g).bind("x", given).finish().get("y").with_axes((Batch, Class));
    let (loss, y) = (y.square().mean_all().output(), y.output_named("y"));
    let training = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).load(&body.weights);
    let (mut session, feed) = (training.lora(&Lora::new("val_3", 1)).build()?, Feed::new().with(x, &[1.0, 1.0]));
    session.forward(&feed)?.backward()?.update()?;
    let adapted = session.predict(&feed, y)?[0];
    assert!(adapted < 2.999, "{adapted}");

    session.onnx().outputs(["y"]).save(scratch.path("adapted.onnx"))?;
    assert!((predict(&Model::open(scratch.path("adapted.onnx"))?.import()?, &[1.0, 1.0])?[0] - adapted).abs() < 1e-6);
    session.export().merged().save(scratch.path("merged.safetensors"))?;
    let merged = slotgrad::checkpoint::WeightFile::open(scratch.path("merged.safetensors"))?.get("val_3")?;
    assert!((merged[0] + merged[1] - adapted).abs() < 1e-6, "{merged:?}");
    Ok(())
}

#[test]
fn a_dropout_in_training_mode_drops_only_in_training() -> Result<()> {
    let (scratch, ones) = (Scratch::new(), [1.0; 64]);
    let settings = vec![tensor("ratio", DataType::FLOAT, &[], &[0.5f32]), tensor("mode", DataType::BOOL, &[], &[1u8])];
    let lines = ["kept,mask = Dropout x ratio mode", "seen = CastLike mask x", "y = Add kept seen"];
    let bytes = model(vec![input("x", DataType::FLOAT, &["64"])], settings, &lines);
    let imported = Model::open(scratch.write("dropout.onnx", bytes))?.import()?;
    assert_eq!(predict(&imported, &ones)?, [2.0; 64]);
    let (x, y) = (imported.graph.input("x")?, imported.graph.output::<f32>("y")?);
    let mut session = Session::gradient(imported.graph).build()?;
    let dropped = session.forward(&Feed::new().with(x, &ones))?.get(y)?.to_vec();
    assert!([0.0, 3.0].iter().all(|own| dropped.contains(own)) && dropped.iter().all(|own| [0.0, 3.0].contains(own)));
    Ok(())
}
