// Apply the three rules of the lesson. List what the backward of `sigmoid` touches, and what it may do with each.

use slotgrad::Registry;
use slotgrad::prelude::*;

fn main() -> Result<()> {
    // The slots are an input `x`, and an output `y` that is saved.
    let mut yours = vec!["x: read", "y.grad: read"];

    let registry = Registry::builtin();
    let backward = registry.signature("sigmoid")?.backward().expect("a sigmoid has a derivative");
    let mut right = Vec::from_iter(backward.entries().map(|(tensor, permission)| format!("{tensor}: {permission}")));
    yours.sort();
    right.sort();
    assert!(yours == right, "that is not what the rules give: there are {} entries", right.len());
    Ok(())
}
