//! Every kernel computes what its operator's definition does, also when a task wants only some of the gradients.

use std::collections::BTreeSet;

use slotgrad::check::Checker;
use slotgrad::device::InstructionSet;
use slotgrad::prelude::*;
use slotgrad::task::{DynOperator, Mode};
use slotgrad::{ErrorKind, Registry};

use crate::cases::{self, Case};
use crate::support::{assert_close, backends, on_each_backend};

/// The tuned CPU with each instruction set, and the GPU if it is tested.
fn devices() -> Result<Vec<Device>> {
    let tuned =
        InstructionSet::available().into_iter().map(|set| Device::builder().threads(2).instruction_set(set).build());
    tuned.chain(backends()?.into_iter().skip(2).take(1).map(|(gpu, _)| Ok(gpu))).collect()
}

#[test]
fn every_kernel_agrees_with_its_definition() -> Result<()> {
    let (registry, devices, mut compared) = (Registry::builtin(), devices()?, BTreeSet::new());
    let compare = |checker: Checker, case: &Case, is_coarse: bool| {
        let operands = case.arguments.iter().enumerate().map(|(position, argument)| {
            (argument.slot, if is_coarse { argument.coarse_operand(position) } else { argument.operand() })
        });
        checker.definition(case.load(&registry)?, &Vec::from_iter(operands))
    };
    // Each registered operator has a case, so none can be left out.
    for case in cases::all().into_iter().chain(cases::updates()) {
        if compare(Checker::new(), &case, false).is_err_and(|error| error.to_string().contains("nothing to compare")) {
            continue;
        }
        compared.insert(case.operator);
        // On a GPU the cache's operators have only their definitions, which the tests of element types compare with these kernels.
        let is_for_cpus = ["cached_attention", "remember_tokens"].contains(&case.operator);
        // Through wgpu, so do most operators that have one.
        let lacks_kernel = |gpu: &Device| {
            compare(Checker::new().device(gpu.clone()), &case, false)
                .is_err_and(|error| error.to_string().contains("has no kernel"))
        };
        let is_for_cpus = is_for_cpus || (crate::test_gpu::is_wgpu() && devices.last().is_some_and(lacks_kernel));
        let own = &devices[..if is_for_cpus { InstructionSet::available().len() } else { devices.len() }];
        for checker in own.iter().map(|device| Checker::new().device(device.clone())) {
            for (mode, is_coarse) in [(Mode::Training, false), (Mode::Training, true), (Mode::Evaluation, false)] {
                compare(checker.clone().mode(mode), &case, is_coarse)
                    .unwrap_or_else(|error| panic!("{case:?}: {error}"));
            }
            // The last size crosses the vectors and the tiles into which kernels cut their work.
            for resized in case.resized(&[0, 1, 70]).iter().filter(|own| own.arguments.iter().all(|own| own.is_small()))
            {
                match compare(checker.clone(), resized, false) {
                    Err(error) if !matches!(error.kind(), ErrorKind::Size | ErrorKind::Index) => {
                        panic!("{resized:?}: {error}")
                    }
                    _ => {}
                }
            }
        }
    }
    assert!(2 * compared.len() > registry.signatures().count(), "most operators have both, but only {compared:?} do");
    Ok(())
}

/// Asks for the gradient by each weight with a seed of its own, so that each has a backward task of its own, and expects
/// what the one task that computes them all gives.
fn assert_gradients_come_apart(case: &Case, operator: DynOperator) -> Result<()> {
    let g = GraphBuilder::new();
    let [weights, outputs] = case.declare(&g, operator, |tensor| tensor);
    let total =
        outputs.into_iter().map(|y| y.sin().sum_all()).reduce(|sum, term| sum + term).expect("there is an output");
    let mut pairs = Vec::new();
    for (weight, factor) in weights.into_iter().zip((1..).map(|power| 2f32.powi(power))) {
        let (Ok(together), Ok(apart)) = (total.gradient(weight), (total * factor).gradient(weight)) else { continue };
        pairs.push([together, apart / factor].map(Tensor::output));
    }
    on_each_backend(&g.build()?, |session| {
        let step = session.forward(&Feed::new())?;
        for &[together, apart] in &pairs {
            assert_close(&step.get(apart)?, &step.get(together)?, 1e-5);
        }
        Ok(())
    })
}

#[test]
fn a_backward_task_may_want_only_some_gradients() -> Result<()> {
    let registry = Registry::builtin();
    // A gradient inside a model needs whole tensors.
    for case in cases::all().iter().filter(|case| !["repartition", "replicate"].contains(&case.operator)) {
        // Shown only if the test fails.
        println!("taking apart the gradients of `{}`", case.operator);
        assert_gradients_come_apart(case, case.load(&registry)?)?;
    }
    Ok(())
}

#[test]
fn the_page_for_contributors_shows_the_whole_of_erf() {
    let [page, source] = [include_str!("../../docs/contributing.md"), include_str!("../../src/ops/erf.rs")];
    assert!(page.contains(source), "copy src/ops/erf.rs into docs/contributing.md");
}
