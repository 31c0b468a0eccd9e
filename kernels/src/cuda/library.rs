//! Finds NVIDIA's libraries, and their functions.
//!
//! Each is asked for by the name that has its major version, and all but the driver by that of one CUDA. NVIDIA's wheels have
//! only those names, and the libraries load each other by them. A toolkit also has names without a version, which would
//! find its library even where a wheel's comes first on the path.

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::OnceLock;

use cudarc::driver::sys;

use super::error::{call, require};
use super::{Failure, Result, blas, compile};

/// The first driver with the stream-ordered allocator, graphs, and the launch of any 12.x compiler's code.
const OLDEST_DRIVER: i32 = 12_000;
/// The major versions of CUDA whose libraries are known to fit, the newest first.
const MAJORS: [i32; 2] = [13, 12];
const GET_DRIVER: &str = "install a current one from https://www.nvidia.com/drivers";

/// A library that has been loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Library {
    /// Such as `cuDNN`.
    pub name: &'static str,
    /// Such as `9.19.0`.
    pub version: String,
    /// Its file, where the system tells.
    pub path: Option<PathBuf>,
}

impl Library {
    /// `function` is any of the library's.
    pub(super) fn new(name: &'static str, version: &[impl ToString], function: *const c_void) -> Self {
        Self {
            name,
            version: Vec::from_iter(version.iter().map(ToString::to_string)).join("."),
            path: path_of(function),
        }
    }
}

#[cfg(target_os = "linux")]
fn path_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: the struct holds only pointers, for which null is valid. `dladdr` fills it, with a C string for the file.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut found) != 0).then(|| super::error::text(found.dli_fname).into())
    }
}

#[cfg(not(target_os = "linux"))]
fn path_of(_: *const c_void) -> Option<PathBuf> {
    None
}

/// Declares a struct with some functions of a library, which stays loaded for as long as the process lives.
macro_rules! functions {
    ($visibility:vis struct $name:ident { $(fn $function:ident($($parameter:ty),* $(,)?) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        $visibility struct $name {
            $($visibility $function: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $name {
            /// From the file that has the first name on Linux, and the second on Windows.
            $visibility fn load(names: [&str; 2]) -> $crate::cuda::Result<Self> {
                let file = names[usize::from(cfg!(windows))];
                let failed = |cause: libloading::Error| {
                    let details = std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
                    $crate::cuda::Failure(format!("{file} cannot be loaded ({details})"))
                };
                // SAFETY: NVIDIA's libraries may be loaded at any time, and each type here is that of their headers.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(file).map_err(failed)?));
                    Ok(Self { $($function: *library.get(stringify!($function).as_bytes()).map_err(failed)?,)* })
                }
            }
        }
    };
}

pub(super) use functions;

/// The libraries without which nothing runs.
pub struct Installation {
    /// The major version of CUDA that they are of.
    pub(super) major: i32,
    pub(super) nvrtc: compile::Functions,
    pub(super) blas: blas::Functions,
    /// The first version of the call, which every driver has. The second came with CUDA 12.8.
    pub(super) elapsed_time: unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult,
    driver: [i32; 2],
}

impl Installation {
    /// Starts the driver and loads the libraries, unless that has been tried.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Installation>> = OnceLock::new();
        FOUND.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        let mut version = 0;
        // SAFETY: the first call only tries to load the library, the others write one integer at most, and the type of the
        // function is that of the header.
        let elapsed_time = unsafe {
            require!(sys::is_culib_present(), "NVIDIA's driver (libcuda) was not found: {GET_DRIVER}");
            let started = call!(sys::cuInit(0));
            started.map_err(|cause| Failure(format!("NVIDIA's driver does not start: {cause}; try `nvidia-smi`")))?;
            call!(sys::cuDriverGetVersion(&mut version))?;
            *sys::culib().get(b"cuEventElapsedTime").map_err(|cause| Failure(format!("{cause}: {GET_DRIVER}")))?
        };
        let driver @ [newest, minor] = [version / 1000, version % 1000 / 10];
        require!(version >= OLDEST_DRIVER, "the driver is for CUDA {newest}.{minor}, but 12.0 is needed: {GET_DRIVER}");
        // Within a major version, a driver loads the machine code of any compiler.
        let mut causes = Vec::new();
        for major in MAJORS.into_iter().filter(|&major| major <= newest) {
            let nvrtc = compile::Functions::load([&format!("libnvrtc.so.{major}"), &format!("nvrtc64_{major}0_0.dll")]);
            let both = nvrtc.and_then(|nvrtc| {
                let names = [format!("libcublasLt.so.{major}"), format!("cublasLt64_{major}.dll")];
                Ok((nvrtc, blas::Functions::load([&names[0], &names[1]])?))
            });
            match both {
                Ok((nvrtc, blas)) => return Ok(Self { major, nvrtc, blas, elapsed_time, driver }),
                Err(cause) => causes.push(cause.0),
            }
        }
        let suffix = if newest == 12 { "-cu12" } else { "" };
        Err(Failure(format!(
            "the driver is for CUDA {newest}.{minor}, and needs NVRTC and cuBLAS of one CUDA up to {newest}, but {}: install \
             that CUDA toolkit, or `pip install nvidia-cuda-nvrtc{suffix} nvidia-cublas{suffix}` and put their lib folders on \
             LD_LIBRARY_PATH",
            causes.join(", and ")
        )))
    }

    /// The driver, NVRTC and cuBLAS.
    pub fn libraries(&self) -> Result<[Library; 3]> {
        // SAFETY: it takes nothing and returns a number.
        let blas = unsafe { (self.blas.cublasLtGetVersion)() };
        Ok([
            Library::new("driver for CUDA", &self.driver, self.elapsed_time as _),
            Library::new("NVRTC", &compile::version()?, self.nvrtc.nvrtcVersion as _),
            Library::new("cuBLAS", &[blas / 10_000, blas / 100 % 100, blas % 100], self.blas.cublasLtGetVersion as _),
        ])
    }
}
