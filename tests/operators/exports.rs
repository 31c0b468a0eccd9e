//! Each operator is written as ONNX, and means there what it means here.

use std::collections::BTreeSet;

use slotgrad::prelude::*;
use slotgrad::{AnyTensor, ErrorKind, Registry};

use crate::cases::{self, Case};
use crate::round_trip::assert_round_trip;

axes!(Varied);

/// A graph of one call, in whose operands each axis of the size `varied` is variable.
fn graph(case: &Case, varied: Option<usize>) -> Result<Graph> {
    let (g, registry) = (GraphBuilder::new(), Registry::builtin());
    let length = varied.map(|size| g.input("length", (Varied.up_to(size),)).1.dim(Varied));
    fn shortened(x: AnyTensor<'_>, axis: usize, length: Dim<Varied>) -> AnyTensor<'_> {
        let slice = Registry::builtin().operator("slice", &format!(r#"{{"axis": {axis}, "start": 0}}"#)).unwrap();
        x.graph().apply(slice).bind("x", x).bind_sizes("length", (length,)).finish().get("y")
    }
    case.declare(&g, case.load(&registry)?, |x| {
        let sizes = x.tensor_type().map(|own| own.sizes()).unwrap_or_default();
        let axes = (0..sizes.len()).filter(|&axis| Some(sizes[axis]) == varied);
        axes.zip(length.into_iter().cycle()).fold(x, |x, (axis, length)| shortened(x, axis, length))
    });
    g.build()
}

/// Another runtime draws other numbers.
fn repeatable() -> impl Iterator<Item = (usize, Case)> {
    cases::all().into_iter().filter(|case| !["draw", "sample"].contains(&case.operator)).enumerate()
}

#[test]
fn every_operator_is_exported() -> Result<()> {
    for (index, case) in repeatable() {
        let compared = assert_round_trip(&format!("{}_{index}", case.operator), &graph(&case, None)?);
        assert_eq!(compared.unwrap_or_else(|error| panic!("{case:?}: {error}")), 1, "{case:?}");
    }
    Ok(())
}

#[test]
fn an_export_follows_a_variable_axis_or_says_that_it_cannot() {
    let (mut followed, mut refused) = (0, BTreeSet::new());
    for (index, case) in repeatable() {
        for size in BTreeSet::from_iter(case.arguments.iter().flat_map(|own| own.sizes.clone()).filter(|&own| own > 1))
        {
            let Ok(graph) = graph(&case, Some(size)) else { continue };
            match assert_round_trip(&format!("{}_{index}_varied_{size}", case.operator), &graph) {
                Ok(compared) => followed += usize::from(compared == 2),
                Err(error) if error.kind() == ErrorKind::Unsupported => _ = refused.insert((case.operator, size)),
                Err(error) => panic!("{case:?}, with {size} variable: {error}"),
            }
        }
    }
    assert!(followed > 290, "only {followed} calls ran at two sizes");
    // These axes are those of weights, states, grouped heads, classes and parts, or the definition has a step for each of their positions.
    let fixed = [
        ("attention", &[2, 4][..]),
        ("cached_attention", &[2, 3, 4]),
        ("conv2d", &[2, 3]),
        ("conv_transpose2d", &[2, 3]),
        ("cross_entropy", &[4]),
        ("gru", &[3, 9]),
        ("lstm", &[3, 12]),
        ("rotate", &[4, 8]),
        ("running_fold", &[5]),
        ("soft_cross_entropy", &[4]),
        ("solve_triangular", &[3]),
        ("split", &[5]),
    ];
    assert_eq!(
        refused,
        BTreeSet::from_iter(fixed.iter().flat_map(|(name, sizes)| sizes.iter().map(|&size| (*name, size))))
    );
}
