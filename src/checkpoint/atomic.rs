//! Replacing a file so that a crash or a full disk leaves either the old one or the new one, whole.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf, is_separator};

use crate::data::file::about;
use crate::error::{bail, ensure};
use crate::{Error, ErrorKind, Result};

/// Ends the name of a file that is being written.
pub(super) const PARTIAL: &str = ".partial";

pub(crate) fn unwritable(cause: io::Error) -> Error {
    let fix = match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space",
        _ => "choose another place",
    };
    Error::new(ErrorKind::Io, format!("it cannot be written ({cause}): {fix}"))
}

/// Fails now if a file could not be saved as `path`, so that a long training does not end with a mistyped one.
/// It makes the folders that are missing, and leaves a file that is there alone.
pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
    about(path.as_ref(), || Partial::open(path.as_ref()).map(drop))
}

/// Has `fill` write a file beside `path`, syncs it, and renames it. Folders that are missing are made.
pub(crate) fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    about(path, || {
        let mut partial = Partial::open(path)?;
        let mut writer = BufWriter::new(&partial.file);
        fill(&mut writer)?;
        writer.flush().map_err(unwritable)?;
        drop(writer);
        partial.finish().map_err(unwritable)
    })
}

/// A file that is being written. It is removed unless it is finished.
struct Partial {
    file: File,
    path: PathBuf,
    target: PathBuf,
    is_finished: bool,
}

impl Partial {
    fn open(target: &Path) -> Result<Self> {
        // If the target is a symbolic link, the file that it points to is replaced, and the link stays.
        let target =
            if target.is_symlink() { fs::canonicalize(target).unwrap_or(target.into()) } else { target.into() };
        let is_file = target.is_file() || !(target.exists() || target.to_string_lossy().ends_with(is_separator));
        let Some(name) = target.file_name().filter(|_| is_file) else {
            bail!(Io, "this is a folder or a device: name a file")
        };
        fs::create_dir_all(folder_of(&target)).map_err(unwritable)?;
        // The name is always the same, so what a killed program leaves behind is taken over by the next.
        let path = target.with_file_name(OsString::from_iter([".".as_ref(), name, PARTIAL.as_ref()]));
        let file = File::options().write(true).create(true).truncate(false).open(&path).map_err(unwritable)?;
        ensure!(lock(&file) && path.exists(), Io, "another program is writing it: choose another name");
        file.set_len(0).map_err(unwritable)?;
        Ok(Self { file, path, target, is_finished: false })
    }

    fn finish(&mut self) -> io::Result<()> {
        sync(&self.file)?;
        fs::rename(&self.path, &self.target)?;
        self.is_finished = true;
        // Syncing the folder makes the rename durable. Not every system can open a folder, and the file is whole either
        // way.
        File::open(folder_of(&self.target)).map_or(Ok(()), |folder| sync(&folder))
    }
}

/// Waits until `file` is stored, as far as its file system can tell.
#[cfg(unix)]
pub(crate) fn sync(file: &File) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    // On macOS, `sync_all` asks the drive to empty its cache, which a network share cannot do. It can do `fsync`.
    sync_by_either(
        || file.sync_all(),
        // SAFETY: `fsync` touches no memory of this process, and the descriptor is open for as long as `file` is.
        || if unsafe { libc::fsync(file.as_raw_fd()) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) },
    )
}

#[cfg(not(unix))]
pub(crate) fn sync(file: &File) -> io::Result<()> {
    file.sync_all()
}

/// Syncs with `thorough`, or with `plain` if the file system does not support that. It is no error if it supports
/// neither, but any other failure is.
#[cfg(unix)]
fn sync_by_either(thorough: impl FnOnce() -> io::Result<()>, plain: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    // Some systems answer `EBADF` for a folder.
    let lacking = [libc::ENOTSUP, libc::EOPNOTSUPP, libc::ENOSYS, libc::ENOTTY, libc::EINVAL, libc::EBADF];
    let is_lacking = |cause: &io::Error| cause.raw_os_error().is_some_and(|code| lacking.contains(&code));
    thorough()
        .or_else(|cause| if is_lacking(&cause) { plain() } else { Err(cause) })
        .or_else(|cause| if is_lacking(&cause) { Ok(()) } else { Err(cause) })
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.is_finished {
            fs::remove_file(&self.path).ok();
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Locks `file` until it is closed. Returns `false` only if another holds the lock, so it succeeds on a file system
/// without locks.
pub(super) fn lock(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

#[cfg(all(test, unix))]
mod tests {
    use libc::{EINVAL, EIO, ENOSPC, ENOTSUP};

    use super::*;

    #[test]
    fn a_sync_that_is_lacking_is_passed_over_and_one_that_fails_is_an_error() {
        let answer = |code: Option<i32>| move || code.map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(code)));
        for (thorough, plain, expected) in [
            (None, Some(EIO), None),
            (Some(ENOTSUP), None, None),
            (Some(ENOTSUP), Some(EINVAL), None),
            (Some(ENOTSUP), Some(ENOSPC), Some(ENOSPC)),
            (Some(EIO), None, Some(EIO)),
        ] {
            let found = sync_by_either(answer(thorough), answer(plain)).err().and_then(|cause| cause.raw_os_error());
            assert_eq!(found, expected, "{thorough:?}, then {plain:?}");
        }
    }
}
