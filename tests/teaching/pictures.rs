//! What the pictures say. The tests also leave them in `target/tmp/pictures`, where `.ci/pictures` has Graphviz, Mermaid
//! and a browser read them.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use slotgrad::prelude::*;
use slotgrad::{ErrorKind, Registry};

axes!(Batch, Feature, Hidden, Class);

const NAMES: [&str; 9] = [
    r#"a "quoted" 'name'"#,
    r"back\slash \N \G \l\",
    "two\nlines\r\t\0",
    "<script>window.ran = 1</script>",
    "</script><!--<img src=x onerror='window.ran = 1'>",
    "&amp; &lt; &#65; #35; #quot; ]]> -->",
    "**bold** _slanted_ `code` $$x^2$$ fa:fa-user www.example.com",
    "{a|b} [c] %%{init}%% end",
    "Größe 层",
];

fn keep(file: &str, text: &str) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pictures");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(file), text).unwrap();
}

fn keep_diagram(name: &str, diagram: &slotgrad::Diagram) {
    keep(&format!("{name}.dot"), &diagram.to_dot());
    keep(&format!("{name}.mmd"), &diagram.to_mermaid());
}

/// A classifier with `body` before its last layer, and the keys of its inputs.
fn classifier(body: impl Fn(Tensor<(Batch, Feature)>) -> Tensor<(Batch, Feature)>) -> (Session, Input, Input<i64>) {
    let g = GraphBuilder::new();
    let (features, x) = g.input("features", (Batch.up_to(32), Feature.of(16)));
    let (labels, y) = g.index_input("labels", (Batch.up_to(32),));
    let loss = body(x).linear("out", Class.of(4)).cross_entropy(Class, y).output_named("loss");
    (Session::builder(g.build().unwrap()).loss(loss).optimizer(Adam::new(0.01)).build().unwrap(), features, labels)
}

fn small() -> (Session, Input, Input<i64>) {
    classifier(|x| x.linear("fc", Feature.of(32)).tanh())
}

fn batch() -> (Vec<f32>, Vec<i64>) {
    ((0..32 * 16).map(|index| (index as f32 * 0.7).sin()).collect(), (0..32).map(|index| index % 4).collect())
}

fn data_of(page: &str) -> Value {
    let (_, rest) = page.split_once(r#"type="application/json">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

/// A card of a Mermaid chart, as its lines of text. A saved one starts with `*`.
fn card(chart: &str, id: &str) -> Option<Vec<String>> {
    let label = chart.lines().find_map(|line| line.strip_prefix(&format!("  {id}[\""))?.strip_suffix("\"]"))?;
    let plain =
        ["<b>", "</b>", "</mark>", " ·"].iter().fold(label.replace("<mark>", "*"), |text, tag| text.replace(tag, ""));
    Some(plain.split("<br/>").map(|line| line.split(" f32").next().unwrap().to_owned()).collect())
}

#[test]
fn a_diagram_saves_only_what_the_needed_gradients_read() {
    let (mut session, ..) = small();
    keep_diagram("small", &session.diagram());
    let chart = session.diagram().to_mermaid();
    let forward = ["fc/linear", "*x read", "weight read fc.weight", "bias read fc.bias", "y write"];
    assert_eq!(card(&chart, "f0").unwrap(), forward);
    let backward = ["*x read", "weight.grad add fc.weight", "bias.grad add fc.bias", "y.grad read"];
    assert_eq!(card(&chart, "b0").unwrap()[1..], backward);
    assert!(card(&chart, "b2").unwrap().contains(&"*weight read out.weight".to_owned()));
    let dot = session.diagram().to_dot();
    for arrow in [
        "f0 -> f1 [label=<&nbsp;x>",
        "b0 -> b1 [dir=back, label=<&nbsp;x.grad>",
        "f1 -> b1 [style=dashed, label=<saved: y>",
    ] {
        assert!(dot.contains(arrow), "{arrow} is missing from\n{dot}");
    }

    session.freeze("fc").unwrap();
    let chart = session.diagram().to_mermaid();
    assert_eq!((card(&chart, "b0"), card(&chart, "b1")), (None, None));
    assert!(card(&chart, "b2").unwrap().iter().all(|row| !row.contains("x.grad") && !row.starts_with("*weight")));
    let inference = Session::inference(session.graph().clone()).build().unwrap().diagram().to_dot();
    assert!(inference.contains("fc/linear") && !inference.contains("backward") && !inference.contains("saved"));
}

#[test]
fn a_deep_model_is_folded_or_shown_in_part() {
    fn block(x: Tensor<(Batch, Feature)>) -> Tensor<(Batch, Feature)> {
        x + x.layer_norm("norm", Feature).linear("up", Hidden.of(64)).gelu().linear("down", x.dim(Feature))
    }
    let (mut session, features, labels) = classifier(|x| (0..100).fold(x, |x, at| x.scope(format!("h{at}"), block)));
    let (folded, part) = (session.diagram().fold(1), session.diagram().scope("h5").unwrap());
    keep_diagram("folded", &folded);
    keep_diagram("part", &part);
    keep("deep.svg", &session.memory_report().to_svg());
    let (x, y) = batch();
    keep("deep.html", &session.html_report(&Feed::new().with(features, &x).with(labels, &y)).unwrap());

    let parameters = 2 * 16 + (16 * 64 + 64) + (64 * 16 + 16);
    assert_eq!(
        card(&folded.to_mermaid(), "f25").unwrap()[..2],
        ["h5", &format!("5 operators, {parameters} parameters")]
    );
    let (chart, cards) = (part.to_mermaid(), 24..=34);
    let titles = Vec::from_iter((0..502).filter(|node| card(&chart, &format!("f{node}")).is_some()));
    assert_eq!(titles, Vec::from_iter(cards.filter(|node| !(31..34).contains(node))), "h5, and what it touches");
    let error = session.diagram().scope("h").unwrap_err();
    assert!(error.kind() == ErrorKind::Name && error.to_string().contains("h0"), "{error}");
}

#[test]
fn the_arena_has_each_tensor_once_and_none_overlap() {
    let (session, ..) = classifier(|x| (0..4).fold(x, |x, at| x.linear(format!("h{at}"), Feature.of(32)).tanh()));
    let (report, svg) = (session.memory_report(), session.memory_report().to_svg());
    keep("arena.svg", &svg);
    let rectangles = Vec::from_iter(svg.lines().filter(|line| line.contains("data-tensor")).map(|line| {
        let attribute = |name| line.split_once(&format!(" {name}=\"")).unwrap().1.split('"').next().unwrap().to_owned();
        ["x", "y", "width", "height"].map(|name| attribute(name).parse::<f64>().unwrap())
    }));
    assert_eq!(rectangles.len(), report.tensors.len());
    for (at, (own, tensor)) in rectangles.iter().zip(&report.tensors).enumerate() {
        let share = tensor.bytes as f64 / report.tensors[0].bytes as f64;
        assert!((own[3] - share * rectangles[0][3]).abs() < 0.02, "{} is not as high as its bytes", tensor.name);
        let overlap = |other: &[f64; 4], axis: usize| {
            (own[axis] + own[axis + 2]).min(other[axis] + other[axis + 2]) - own[axis].max(other[axis]) > 0.02
        };
        assert!(!rectangles[..at].iter().any(|other| overlap(other, 0) && overlap(other, 1)), "{}", tensor.name);
    }
    assert!(svg.matches(", kept for backward,").count() >= 4 && svg.contains(", gradient,"));

    let g = GraphBuilder::new();
    g.input("x", (Batch.of(0),)).1.output();
    let mut empty = Session::inference(g.build().unwrap()).memory_report().unwrap();
    empty.tensors.clear();
    assert!(empty.to_svg().contains("0 B for 0 tensors") && !empty.to_svg().contains("NaN"));
}

#[test]
fn a_report_has_the_steps_numbers_and_changes_nothing() {
    let model = || classifier(|x| x.linear("fc", Feature.of(32)).relu().batch_norm("norm", Feature).dropout(0.25));
    let ((mut session, features, labels), (mut twin, twin_features, twin_labels), (x, y)) = (model(), model(), batch());
    let feed = Feed::new().with(features, &x[..24 * 16]).with(labels, &y[..24]);
    let twin_feed = Feed::new().with(twin_features, &x[..24 * 16]).with(twin_labels, &y[..24]);
    let page = session.html_report(&feed).unwrap();
    keep("step.html", &page);

    let step = twin.forward(&twin_feed).unwrap().backward().unwrap();
    let (loss, gradient) = (step.loss().unwrap(), step.gradient("fc.weight").unwrap());
    step.update().unwrap();
    session.forward(&feed).unwrap().backward().unwrap().update().unwrap();
    for name in twin.weights().names() {
        assert_eq!(session.weights().get(&name).unwrap(), twin.weights().get(&name).unwrap(), "{name}");
    }

    let data = data_of(&page);
    let is_near = |shown: &Value, wanted: f32| (shown.as_f64().unwrap() - f64::from(wanted)).abs() < 1e-5;
    let tensor = |name: &str| data["tensors"].as_array().unwrap().iter().find(|own| own["name"] == name).unwrap();
    let rms = (gradient.iter().map(|value| value * value).sum::<f32>() / gradient.len() as f32).sqrt();
    assert!(is_near(&tensor("cross_entropy")["value"]["mean"], loss));
    assert!(is_near(&tensor("fc.weight")["gradient"]["rms"], rms));
    assert!(is_near(&tensor("fc.weight")["gradient"]["corner"][1][2], gradient[16 + 2]));
    assert_eq!(tensor("fc/linear")["sizes"], "f32 (Batch=24, Feature=32)");
    assert_eq!(data["layers"][0]["host"], data["layers"][1]["host"], "the linear layer and the ReLU are fused");
    assert_eq!(data["layers"][4]["host"], 4);
    keep("step.json", &json!({ "rms": rms }).to_string());
    assert_eq!(session.html_report(&Feed::new()).unwrap_err().kind(), ErrorKind::Feed);
}

#[test]
fn a_report_shows_where_a_step_stopped_being_finite() {
    let ((mut session, features, labels), (x, y)) = (classifier(|x| x.linear("fc", Feature.of(8)).log()), batch());
    let page = session.html_report(&Feed::new().with(features, &x).with(labels, &y)).unwrap();
    keep("broken.html", &page);
    let data = data_of(&page);
    let first = data["tensors"].as_array().unwrap().iter().find(|own| own["value"]["not_finite"].as_u64() > Some(0));
    assert_eq!(first.unwrap()["name"], "log");
    assert!(data["failure"].as_str().unwrap().contains("NaN"), "{}", data["failure"]);
}

#[test]
fn a_report_keeps_the_layers_before_the_one_that_is_stopped_for_its_nan() -> Result<()> {
    let g = GraphBuilder::new();
    let loss = g.weight("w", (), Init::constant(-1.0)).tanh().sqrt().exp().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).locate_nan().build()?;
    let data = data_of(&session.html_report(&Feed::new())?);
    let read = data["tensors"].as_array().unwrap().iter().filter(|tensor| tensor["value"].is_object());
    assert_eq!(Vec::from_iter(read.map(|tensor| &tensor["name"])), ["w", "tanh"]);
    assert!(data["failure"].as_str().unwrap().contains("first NaN"), "{}", data["failure"]);
    Ok(())
}

#[test]
fn a_report_reads_each_layer_of_a_varied_model() {
    axes!(Channel, Height, Width, Seq, Token, Head);
    let g = GraphBuilder::new();
    let (images, x) = g.input("images", (Batch.up_to(4), Channel.of(2), Height.of(6), Width.of(6)));
    let (words, ids) = g.index_input("words", (Batch.up_to(4), Seq.of(3)));
    g.input("unfed", (Class.of(2),)).1.exp().output();
    let x = x.conv2d("conv", Channel.of(8), Window::new((Height, Width), 3)).batch_norm("norm", Channel).relu();
    let x = x.max_pool2d(Window::new((Height, Width), 2)).mean((Height, Width)).rename(Channel, Hidden);
    let h = ids.embedding("table", Token.of(5), Feature.of(4));
    let h = h.multi_head_attention("heads", h, h, MultiHead::new(Head.of(2), Seq));
    let [left, right] = h.lstm("rnn", Seq, Hidden.of(16)).1.split(Hidden, [8, 8]);
    let joined = (x + left * right).to_bf16().tanh().to_f32();
    let loss = (joined.exp().with_gradient(joined, |dy| dy * 2.0) + joined.exp().detach()).mean_all().output();
    let mut session = Session::builder(g.build().unwrap()).loss(loss).optimizer(Sgd::new(0.1)).build().unwrap();
    let pixels = batch().0;
    let page = session.html_report(&Feed::new().with(images, &pixels[..144]).with(words, &[0, 1, 2, 3, 4, 0])).unwrap();
    keep("varied.html", &page);
    keep_diagram("varied", &session.diagram());

    let data = data_of(&page);
    let tensor = |name: &str| data["tensors"].as_array().unwrap().iter().find(|own| own["name"] == name).unwrap();
    for name in session.graph().weights().map(|(name, _)| name).chain(["conv/conv2d", "heads/attention", "tanh"]) {
        assert!(tensor(name)["value"].is_object() && tensor(name)["gradient"].is_object(), "{name}");
    }
    assert!(data["failure"].is_null() && tensor("unfed")["value"].is_null() && data["layers"][0]["host"].is_null());
}

#[test]
fn names_stay_text() {
    let (mut session, features, labels) =
        classifier(|x| NAMES.iter().fold(x, |x, name| x.linear(name, Feature.of(16))));
    let (x, y) = batch();
    let page = session.html_report(&Feed::new().with(features, &x).with(labels, &y)).unwrap();
    let (diagram, svg) = (session.diagram(), session.memory_report().to_svg());
    keep_diagram("names", &diagram);
    keep("names.svg", &svg);
    keep("names.html", &page);
    keep("names.json", &json!(NAMES.map(|name| name.replace("\n", r"\n").replace("\r\t\0", r"\r\t\u{0}"))).to_string());

    assert_eq!((page.matches("<script").count(), page.matches("</script").count()), (2, 2));
    for picture in [&diagram.to_dot(), &diagram.to_mermaid(), &svg] {
        assert!(!picture.contains("<script") && !picture.contains("</script"));
    }
    for picture in [diagram.to_dot(), diagram.to_mermaid(), svg, page.clone()] {
        assert!(!picture.contains("<img") && !picture.contains("two\nlines") && !picture.contains('\0'));
    }
    assert_eq!(data_of(&page)["layers"][4]["name"], format!("{}/linear", NAMES[4]));
}

/// `.ci/pictures` compares these with the pages that rustdoc writes.
#[test]
fn the_registry_gives_the_tasks_that_rustdoc_must_show() {
    let tasks = Vec::from_iter(Registry::builtin().signatures().map(|signature| {
        Vec::from_iter([signature.forward()].into_iter().chain(signature.backward()).map(|task| task.to_string()))
    }));
    assert!(tasks.iter().any(|own| own[0].starts_with("linear.forward(") && own[1].starts_with("linear.backward(")));
    keep("signatures.json", &json!(tasks).to_string());
}
