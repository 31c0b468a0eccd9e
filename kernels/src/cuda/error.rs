//! What goes wrong on a GPU.

use std::ffi::{CStr, c_char};
use std::{fmt, ptr};

use cudarc::driver::sys::{self, CUresult};

/// A missing library, a kernel that does not compile, or a call that failed, with the name and text of its status.
#[derive(Clone, Debug)]
pub struct Failure(pub(super) String);

/// The result of a call to the GPU.
pub type Result<T> = std::result::Result<T, Failure>;

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failure {}

/// Turns what a library's function returns into a result.
pub(super) trait Status: Sized {
    /// The name and the text, unless it is success.
    fn failure(self) -> Option<String>;

    fn of(self, call: &str) -> Result<()> {
        self.failure().map_or(Ok(()), |cause| Err(Failure(format!("{call} failed with {cause}"))))
    }
}

impl Status for CUresult {
    fn failure(self) -> Option<String> {
        (self != Self::CUDA_SUCCESS).then(|| {
            let mut about = ptr::null();
            // SAFETY: the driver writes a pointer to a static string, or null.
            let about = unsafe {
                sys::cuGetErrorString(self, &mut about);
                text(about)
            };
            format!("{self:?} ({about})")
        })
    }
}

/// # Safety
/// `pointer` is null or points to a C string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return "no description".to_owned();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// Calls a library's function, and names it in the error.
macro_rules! call {
    ($library:ident::$function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::error::Status::of($library::$function($($argument),*), stringify!($function))
    };
    ($functions:ident.$function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::error::Status::of(($functions.$function)($($argument),*), stringify!($function))
    };
}

/// Returns a failure unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::cuda::Failure(format!($($message)+)));
        }
    };
}

pub(super) use {call, require};
