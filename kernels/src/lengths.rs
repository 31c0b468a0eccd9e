//! The check of slice lengths that opens a kernel.

use crate::Target;

/// A kernel's argument that has a length, unless it is absent.
pub(crate) trait Length {
    fn length(&self) -> Option<usize>;
}

impl<T> Length for &[T] {
    fn length(&self) -> Option<usize> {
        Some(self.len())
    }
}

impl<T> Length for &mut [T] {
    fn length(&self) -> Option<usize> {
        Some(self.len())
    }
}

impl Length for Target<'_> {
    fn length(&self) -> Option<usize> {
        Some(self.values.len())
    }
}

impl<L: Length> Length for Option<L> {
    fn length(&self) -> Option<usize> {
        self.as_ref()?.length()
    }
}

/// Asserts that each argument that is present has the given length.
macro_rules! assert_lengths {
    ($expected:expr => $($argument:expr),+) => {{
        let expected: usize = $expected;
        $(if let Some(length) = $crate::lengths::Length::length(&$argument) {
            assert_eq!(length, expected, concat!("the length of `", stringify!($argument), "`"));
        })+
    }};
}
pub(crate) use assert_lengths;
