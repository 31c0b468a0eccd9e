//! Graphs go to JSON and back, and a file that is wrong is an error.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use slotgrad::prelude::*;
use slotgrad::task::{Cpu, Forward, Kernel, OldAttributes, Rules, Setup};
use slotgrad::{ErrorKind, Registry, operator};

use crate::{Dice, assert_fails};

axes!(Batch, Channel, Height, Width, Seq, Embed, Head, Depth, Vocab, Class);

/// Written by `model()` in version 1 of the format. It must load for ever, so it is never written again.
const FIXTURE: &str = include_str!("graph-format-1.json");

/// Has variable axes, weights, states, constants, size slots, scopes, random draws and a recomputed block.
fn model() -> Result<Graph> {
    let g = GraphBuilder::new();
    let (_, images) = g.input("images", (Batch.up_to(3), Channel.of(1), Height.of(4), Width.of(4)));
    let (_, ids) = g.index_input("ids", (Batch.up_to(3), Seq.up_to(4)));
    let seen = images.conv2d("conv", Channel.of(4), Window::new((Height, Width), 3).padding(1));
    let seen = seen.batch_norm("norm", Channel).relu().max_pool2d(Window::new((Height, Width), 2));
    let tokens = ids.embedding("tokens", Vocab.of(5), Embed.of(4));
    let x = tokens + seen.mean((Height, Width)).rename(Channel, Embed).broadcast_like(tokens);
    let heads = x.unflatten(Embed, Head.of(2), Depth).permute((Batch, Head, Seq, Depth));
    let mixed = g.recompute(|| heads.attention(heads, heads, Attend::over(Seq).causal(true)).dropout(0.25));
    let [first, second] = mixed.permute((Batch, Seq, Head, Depth)).flatten((Head, Depth), Embed).split(Embed, [1, 3]);
    let logits = second.concat(Embed, [first]).layer_norm("final", Embed).linear("head", Class.of(5));
    let offsets = g.constant((Class.of(5),), &[0.1, 0.2, 0.3, 0.4, 0.5]).broadcast_like(logits);
    (logits + offsets).clamp(f32::NEG_INFINITY, 9.0).cross_entropy(Class, ids).output_named("loss");
    g.build()
}

/// The losses of a few steps, at sizes below the largest.
fn losses(graph: Graph) -> Result<Vec<f32>> {
    let images = Vec::from_iter((0..32).map(|index| (index as f32).sin()));
    let feed = Feed::new().with(graph.input("images")?, &images);
    let (feed, loss) = (feed.with(graph.input::<i64>("ids")?, &[0, 1, 2, 4, 3, 3]), graph.output::<f32>("loss")?);
    let mut session =
        Session::builder(graph).loss(loss).optimizer(Sgd::new(0.1)).device(Device::interpreter()).build()?;
    (0..3).map(|_| session.forward(&feed)?.backward()?.update()?.loss()).collect()
}

fn load(text: &str) -> Result<Graph> {
    Graph::from_json(text, Registry::builtin().register::<Fill>()?)
}

/// Version 1 had a `percent`.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Fill {
    value: f32,
}

#[operator(Fill, name = "test.fill", version = 2, rules)]
struct FillCall {
    #[output]
    y: Tensor<()>,
}

impl Rules for Fill {
    fn upgrade(old: OldAttributes) -> Result<Self> {
        #[derive(Deserialize)]
        struct First {
            percent: f32,
        }
        Ok(Self { value: old.parse::<First>()?.percent / 100.0 })
    }
}

impl Kernel for Fill {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.y.overwrite()[0] = self.value;
        Ok(())
    }
}

fn saved_fill(value: f32) -> Result<Value> {
    let g = GraphBuilder::new();
    Fill { value }.call(&g).finish().output_named("y");
    g.constant((), &[value]).output_named("constant");
    Ok(serde_json::from_str(&g.build()?.to_json()?).unwrap())
}

fn computed(document: &Value, output: &str) -> Result<f32> {
    let graph = load(&document.to_string())?;
    let output = graph.output(output)?;
    Ok(Session::inference(graph).build()?.predict(&Feed::new(), output)?[0])
}

#[test]
fn a_loaded_graph_trains_alike_and_saves_the_same_text() -> Result<()> {
    let text = model()?.to_json()?;
    assert_eq!(load(&text)?.to_json()?, text);
    assert_eq!(losses(load(&text)?)?, losses(model()?)?);
    Ok(())
}

#[test]
fn a_file_of_the_first_format_still_loads() -> Result<()> {
    assert_eq!(losses(load(FIXTURE)?)?, losses(model()?)?);
    Ok(())
}

#[test]
fn every_kind_of_float_survives() -> Result<()> {
    for value in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -0.0, 0.1, f32::MAX, 1e-45, 7.038531e-26] {
        for output in ["y", "constant"] {
            let loaded = computed(&saved_fill(value)?, output)?;
            assert!(loaded.to_bits() == value.to_bits() || (loaded.is_nan() && value.is_nan()), "{value}: {loaded}");
        }
    }
    Ok(())
}

#[test]
fn an_older_operator_is_upgraded() -> Result<()> {
    let mut document = saved_fill(1.0)?;
    document["nodes"][0]["version"] = json!(1);
    assert_fails(computed(&document, "y"), ErrorKind::Format, &["`test.fill`", "missing field `percent`"]);
    document["nodes"][0]["attributes"] = json!({ "percent": 25 });
    assert_eq!(computed(&document, "y")?, 0.25);
    Ok(())
}

#[test]
fn what_is_unknown_is_named() -> Result<()> {
    for (place, value, kind, message) in [
        ("/nodes/0/operator", json!("acme.warp"), ErrorKind::Name, "no operator `acme.warp`"),
        ("/nodes/0/version", json!(3), ErrorKind::Format, "`test.fill` was saved as version 3"),
        ("/nodes/0/slots", json!({ "x": [0] }), ErrorKind::Binding, "has no slot `x`"),
        ("/outputs/0/1", json!(77), ErrorKind::Format, "the value 77"),
        ("/version", json!(2), ErrorKind::Format, "format version 2"),
        ("/format", json!("onnx"), ErrorKind::Format, "its format is `onnx`"),
    ] {
        let mut document = saved_fill(1.0)?;
        *document.pointer_mut(place).unwrap() = value;
        assert_fails(load(&document.to_string()), kind, &[message]);
    }
    Ok(())
}

/// The JSON pointer of every value inside `value`.
fn places(value: &Value, own: &str, all: &mut Vec<String>) {
    let inner: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, field)| (key.clone(), field)).collect(),
        _ => Vec::new(),
    };
    for (key, inner) in inner {
        all.push(format!("{own}/{key}"));
        places(inner, &format!("{own}/{key}"), all);
    }
}

#[test]
fn no_change_to_a_file_causes_a_panic() {
    let (original, mut all) = (serde_json::from_str::<Value>(FIXTURE).unwrap(), Vec::new());
    places(&original, "", &mut all);
    let numbers = [0, 1, 2, 3, 5, 9, 20, 1 << 31, 1 << 41, u64::MAX].map(Value::from);
    let oddities = [json!(null), json!(-1), json!(1e300), json!(""), json!([]), json!({}), json!({ "$float": "NaN" })];
    let (registry, mut dice, mut loaded) = (Registry::builtin(), Dice(3), 0);
    for _ in 0..2000 {
        let (mut document, place) = (original.clone(), dice.pick(&all));
        let value = document.pointer_mut(&place).unwrap();
        match (value, dice.below(4)) {
            (value, 0) => *value = original.pointer(&dice.pick(&all)).unwrap().clone(),
            (value @ Value::Number(_), 1 | 2) => *value = dice.pick(&numbers),
            (Value::Array(items), 1) if !items.is_empty() => drop(items.remove(dice.below(items.len()))),
            (Value::Array(items), 2) if !items.is_empty() => items.push(dice.pick(items)),
            (value, _) => *value = dice.pick(&oddities),
        }
        // What loads must also plan and run, or be refused, without a panic. Planning alone allocates nothing.
        if let Ok(graph) = Graph::from_json(&document.to_string(), &registry) {
            loaded += 1;
            if Session::gradient(graph.clone()).memory_report().is_ok_and(|report| report.total < 1 << 26) {
                losses(graph).ok();
            }
        }
    }
    assert!((100..1500).contains(&loaded), "{loaded}");
    for length in (0..FIXTURE.trim_end().len()).step_by(97) {
        assert_fails(Graph::from_json(&FIXTURE[..length], &registry), ErrorKind::Format, &["not valid"]);
    }
}
