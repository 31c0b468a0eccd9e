//! What the real compiler makes of the kernels.

use slotgrad::Registry;
use slotgrad::cuda::Cuda;
use slotgrad_kernels::cuda::{compile, sources};

#[test]
fn no_built_in_operator_lacks_a_kernel() {
    assert_eq!(Vec::from_iter(Registry::builtin().without_kernel::<Cuda>()), [""; 0]);
}

fn check_spills(architecture: u32) {
    let (mut kernels, own_text) = (0, |source: &sources::Source| source.text.rsplit("#line 1\n").next().unwrap());
    // Each file is compiled as it is, and for tensors that are all `bf16` if it has kernels that take those.
    let variants = sources::ALL.iter().flat_map(|source| [(source, ""), (source, "#define PACKED\n")]);
    for (source, definitions) in
        variants.filter(|(source, definitions)| definitions.is_empty() || own_text(source).contains("_pack("))
    {
        let compiled = compile(source.name, &[definitions, source.text].concat(), architecture).unwrap();
        let reports = Vec::from_iter(compiled.log.lines().filter(|line| line.contains("bytes spill stores")));
        assert!(
            reports.len() >= compiled.kernels().len().max(1),
            "{} has too few reports:\n{}",
            source.name,
            compiled.log
        );
        let is_clean = |report: &&str| report.contains(" 0 bytes spill stores, 0 bytes spill loads");
        assert!(
            reports.iter().all(is_clean) && !compiled.log.contains("warning"),
            "{}:\n{}",
            source.name,
            compiled.log
        );
        kernels += compiled.kernels().len();
    }
    println!("{kernels} kernels compile for sm_{architecture} without spills");
}

#[test]
fn all_compile_for_sm_80_without_spills() {
    check_spills(80);
}

#[test]
fn all_compile_for_sm_90_without_spills() {
    check_spills(90);
}
