//! The mistakes that are found after compiling, and the checks that find them. `docs/mistakes.md` lists them by number.

mod checker;

use std::fmt::Debug;

use slotgrad::{Error, ErrorKind, Result};

/// Asserts that `result` is an error of this kind whose message has each of `parts`.
#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, parts: &[&str]) -> Error {
    let error = result.expect_err("the mistake is reported");
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "`{part}` is missing from: {error}");
    }
    error
}
