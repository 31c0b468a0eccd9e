//! What is written beyond the built-in operators, which `tests/operators` covers.

use std::fs;

use slotgrad::onnx::Model;
use slotgrad::prelude::*;
use slotgrad::task::{Cpu, Forward, Kernel, Setup};
use slotgrad::{Define, ErrorKind, Results, Slots, operator};

use super::predict;
use crate::common::{Scratch, assert_fails, names_in};

axes!(Batch, Seq, Feature);

/// Divides each row by the number of rows, which it reads in one of two ways.
#[derive(serde::Serialize, serde::Deserialize)]
struct Share {
    reads_a_number: bool,
}

#[operator(Share, name = "acme.share", defined)]
struct ShareCall<A: Axis, B: Axis> {
    #[input]
    x: Tensor<(A, B)>,
    #[output]
    y: Tensor<(A, B)>,
}

impl Define for Share {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        match self.reads_a_number {
            true => t.x / t.x.size(Self::A),
            false => t.x / t.x.graph().count((t.x.dim(Self::A),)).to_f32().broadcast_like(t.x),
        }
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Opaque;

#[operator(Opaque, name = "acme.opaque")]
struct OpaqueCall<S: Shape> {
    #[input(no_grad)]
    x: Tensor<S>,
    #[output(no_grad)]
    y: Tensor<S>,
}

impl Kernel for Opaque {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.y.write().copy_from_slice(t.x.read());
        Ok(())
    }
}

type Rows<'g> = Tensor<'g, (Batch, Feature)>;

fn session(batch: Dim<Batch>, model: fn(Rows<'_>) -> Rows<'_>) -> Result<Session<Inference>> {
    let g = GraphBuilder::new();
    model(g.input("x", (batch, Feature.of(1))).1).output_named("y");
    Session::inference(g.build()?).seed(0).build()
}

/// What the export of a model gives for `x`, when it is imported with a larger limit.
fn exported(batch: Dim<Batch>, model: fn(Rows<'_>) -> Rows<'_>, x: &[f32]) -> Result<Vec<f32>> {
    let scratch = Scratch::new();
    session(batch, model)?.onnx().save(scratch.path("model.onnx"))?;
    predict(&Model::open(scratch.path("model.onnx"))?.default_limit(8).import()?, x)
}

#[test]
fn an_operator_of_a_user_is_written_as_its_definition() -> Result<()> {
    let by_count: fn(Rows<'_>) -> Rows<'_> = |x| Share { reads_a_number: false }.call(x.graph()).x(x).finish();
    let by_number: fn(Rows<'_>) -> Rows<'_> = |x| Share { reads_a_number: true }.call(x.graph()).x(x).finish();
    assert_eq!(exported(Batch.up_to(3), by_count, &[8.0; 4])?, [2.0; 4]);
    assert_eq!(exported(Batch.of(2), by_number, &[8.0; 2])?, [4.0; 2]);
    assert_fails(
        exported(Batch.up_to(3), by_number, &[]),
        ErrorKind::Unsupported,
        &["acme.share", "g.count", "exporting.rs"],
    );
    let opaque = exported(Batch.of(1), |x| Opaque.call(x.graph()).x(x).finish(), &[]);
    assert_fails(opaque, ErrorKind::Unsupported, &["acme.opaque", "only kernels"]);
    Ok(())
}

#[test]
fn a_scan_is_written_for_any_length() -> Result<()> {
    fn running_sums(x: Rows<'_>) -> Rows<'_> {
        let first = x.graph().constant((Feature.of(1),), &[0.0]);
        x.graph().scan(Batch, x, first, |sum, item| (sum + item, sum + item)).1
    }
    assert_eq!(exported(Batch.up_to(2), running_sums, &[1.0, 2.0, 3.0])?, [1.0, 3.0, 6.0]);
    Ok(())
}

#[test]
fn a_state_that_changes_has_its_next_value_as_an_output() -> Result<()> {
    let counting = session(Batch.of(1), |x| {
        let calls = x.graph().state("calls", (), Init::constant(5.0));
        calls.assign(calls.read() + 1.0);
        x * calls.read().broadcast_like(x)
    })?;
    let scratch = Scratch::new();
    counting.onnx().save(scratch.path("model.onnx"))?;
    let imported = Model::open(scratch.path("model.onnx"))?.import()?;
    assert_eq!(Vec::from_iter(imported.graph.outputs().map(|(name, _)| name)), ["y", "calls.next"]);
    assert_eq!(predict(&imported, &[2.0])?, [12.0]);
    Ok(())
}

#[test]
fn weights_can_go_into_a_file_of_their_own() -> Result<()> {
    let scratch = Scratch::new();
    let mut wide = session(Batch.up_to(2), |x| x.linear("up", Seq.of(900)).relu().linear("down", Feature.of(1)))?;
    wide.onnx().external_data().save(scratch.path("wide.onnx"))?;
    assert_eq!(names_in(&scratch.0).len(), 2);
    assert!(fs::metadata(scratch.path("wide.onnx"))?.len() < 900 * 4);
    let found = predict(&Model::open(scratch.path("wide.onnx"))?.import()?, &[0.5, -2.0])?;
    let (x, y) = (wide.graph().input("x")?, wide.graph().output::<f32>("y")?);
    assert_eq!(found, *wide.predict(&Feed::new().with(x, &[0.5, -2.0]), y)?);
    Ok(())
}

#[test]
fn a_failed_export_says_why_and_keeps_the_old_file() -> Result<()> {
    let scratch = Scratch::new();
    let (path, slope) =
        (scratch.write("old.onnx", "old"), session(Batch.of(1), |x| x.sin().sum_all().gradient(x).unwrap())?);
    assert_fails(slope.onnx().save(&path), ErrorKind::Unsupported, &["gradients"]);
    assert_fails(slope.onnx().outputs(["logits"]).save(&path), ErrorKind::Name, &["`logits`", "`y`"]);
    assert_eq!((fs::read_to_string(path)?, names_in(&scratch.0).len()), ("old".into(), 1));
    Ok(())
}
