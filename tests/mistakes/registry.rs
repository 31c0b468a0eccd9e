//! The registry lists each operator's tasks, and keeps names apart.

use slotgrad::ops::Linear;
use slotgrad::task::Signature;
use slotgrad::{ErrorKind, Registry, Result};

use crate::assert_fails;

#[test]
fn the_listing_has_each_task_of_each_operator() {
    let registry = Registry::builtin();
    let listing = registry.to_string();
    let linear = [
        "    linear.init(x: sizes, weight: sizes, bias: sizes, y: sizes)",
        "    linear.forward(x: read, weight: read, bias: read, y: write)",
        "    linear.backward(x: read, weight: read, x.grad: add, weight.grad: add, bias.grad: add, y.grad: read)",
    ];
    assert!(listing.contains(&linear.join("\n")), "{listing}");
    for signature in registry.signatures() {
        let has = |task| listing.contains(&format!("    {}.{task}(", signature.name()));
        assert_eq!(["init", "forward", "backward"].map(has), [true, true, signature.is_differentiable()]);
    }
    assert!(registry.signatures().map(Signature::name).is_sorted());
    assert!(registry.signatures().any(|signature| !signature.is_differentiable()));
}

#[test]
fn a_name_is_registered_once() {
    assert_fails(Registry::builtin().register::<Linear>(), ErrorKind::Name, &["`linear` is already registered"]);
}

#[test]
fn unknown_names_and_attributes_are_named() {
    let registry = Registry::builtin();
    assert_fails(registry.signature("lineal"), ErrorKind::Name, &["no operator `lineal`"]);
    assert_fails(registry.operator("linear", "{"), ErrorKind::Format, &["`linear`", "not JSON"]);
    assert_fails(
        registry.operator("cross_entropy", r#"{"smooth": 1}"#),
        ErrorKind::Format,
        &["unknown field `smooth`"],
    );
}

#[test]
fn signatures_survive_serde() -> Result<(), serde_json::Error> {
    for signature in Registry::builtin().signatures() {
        assert_eq!(serde_json::from_str::<Signature>(&serde_json::to_string(signature)?)?, *signature);
    }
    Ok(())
}
