//! Where what has been compiled or measured for a GPU is kept.

use std::env;
use std::path::PathBuf;

/// `SLOTGRAD_KERNEL_CACHE`, or else a folder in the user's cache. It may not exist yet.
pub fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let users = || variable("XDG_CACHE_HOME").or(variable("LOCALAPPDATA")).or(Some(variable("HOME")?.join(".cache")));
    variable("SLOTGRAD_KERNEL_CACHE").or_else(|| Some(users()?.join("slotgrad").join("kernels")))
}
