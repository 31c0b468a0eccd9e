//! From source to machine code, by NVRTC.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use super::error::{Status, call, text};
use super::library::functions;
use super::{Failure, Installation, Result};

/// What each of the library's functions returns.
#[repr(transparent)]
pub(super) struct StatusCode(c_int);

functions! {
    pub(super) struct Functions {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> StatusCode;
        fn nvrtcGetErrorString(c_int) -> *const c_char;
        fn nvrtcCreateProgram(*mut *mut c_void, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> StatusCode;
        fn nvrtcCompileProgram(*mut c_void, c_int, *const *const c_char) -> StatusCode;
        fn nvrtcDestroyProgram(*mut *mut c_void) -> StatusCode;
        fn nvrtcGetProgramLogSize(*mut c_void, *mut usize) -> StatusCode;
        fn nvrtcGetProgramLog(*mut c_void, *mut c_char) -> StatusCode;
        fn nvrtcGetPTXSize(*mut c_void, *mut usize) -> StatusCode;
        fn nvrtcGetPTX(*mut c_void, *mut c_char) -> StatusCode;
        fn nvrtcGetCUBINSize(*mut c_void, *mut usize) -> StatusCode;
        fn nvrtcGetCUBIN(*mut c_void, *mut c_char) -> StatusCode;
    }
}

/// What the compiler makes of a source.
#[derive(Debug)]
pub struct Compiled {
    /// The machine code.
    pub cubin: Vec<u8>,
    /// The same kernels for the virtual machine.
    pub ptx: String,
    /// The warnings, and each kernel's registers and spills.
    pub log: String,
}

/// A kernel's parameter, as its PTX declares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Its size.
    pub bytes: usize,
    /// `None` if the PTX says only that it is bits.
    pub is_float: Option<bool>,
}

impl Status for StatusCode {
    fn failure(self) -> Option<String> {
        let describe = Installation::get().ok().filter(|_| self.0 != 0)?.nvrtc.nvrtcGetErrorString;
        // SAFETY: it returns a static string.
        Some(unsafe { text(describe(self.0)) })
    }
}

/// NVRTC's major and minor version.
pub(super) fn version() -> Result<[i32; 2]> {
    let (nvrtc, mut major, mut minor) = (&Installation::get()?.nvrtc, 0, 0);
    // SAFETY: it writes two integers.
    unsafe { call!(nvrtc.nvrtcVersion(&mut major, &mut minor)) }.map(|()| [major, minor])
}

struct Program(*mut c_void, &'static Functions);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { (self.1.nvrtcDestroyProgram)(&mut self.0) };
    }
}

impl Program {
    fn output(
        &self,
        size: unsafe extern "C" fn(*mut c_void, *mut usize) -> StatusCode,
        get: unsafe extern "C" fn(*mut c_void, *mut c_char) -> StatusCode,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the first call writes how many bytes the second does.
        unsafe {
            size(self.0, &mut len).of("reading NVRTC's output")?;
            let mut bytes = vec![0u8; len];
            get(self.0, bytes.as_mut_ptr().cast()).of("reading NVRTC's output").map(|()| bytes)
        }
    }
}

/// Compiles a source without includes for `sm_{architecture}`. It needs no GPU.
pub fn compile(name: &str, source: &str, architecture: u32) -> Result<Compiled> {
    let nvrtc = &Installation::get()?.nvrtc;
    let c_text = |text: &str| CString::new(text).map_err(|_| Failure(format!("`{name}` has a zero byte: remove it")));
    let options = [&format!("--gpu-architecture=sm_{architecture}"), "--std=c++17", "--ptxas-options=-v"].map(c_text);
    let (options, source, file) = (options.into_iter().collect::<Result<Vec<_>>>()?, c_text(source)?, c_text(name)?);
    let (pointers, mut handle) = (Vec::from_iter(options.iter().map(|option| option.as_ptr())), ptr::null_mut());
    // SAFETY: the strings outlive the calls, and there are no headers.
    let (program, compiled) = unsafe {
        call!(nvrtc.nvrtcCreateProgram(&mut handle, source.as_ptr(), file.as_ptr(), 0, ptr::null(), ptr::null()))?;
        (Program(handle, nvrtc), call!(nvrtc.nvrtcCompileProgram(handle, pointers.len() as i32, pointers.as_ptr())))
    };
    let as_text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned();
    let log = as_text(program.output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?);
    compiled.map_err(|cause| Failure(format!("`{name}` does not compile for sm_{architecture}: {cause}\n{log}")))?;
    let ptx = as_text(program.output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)?);
    Ok(Compiled { cubin: program.output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)?, ptx, log })
}

impl Compiled {
    /// The parameters of each kernel that is `extern "C"`.
    pub fn kernels(&self) -> HashMap<String, Vec<Parameter>> {
        let entry = |text: &str| {
            let (name, rest) = text.split_once('(')?;
            let list = rest.split_once(')')?.0.split(',').filter(|declaration| !declaration.trim().is_empty());
            Some((name.trim().to_owned(), list.map(parameter).collect::<Option<_>>()?))
        };
        self.ptx.split(".entry ").skip(1).filter(|text| !text.starts_with("_Z")).filter_map(entry).collect()
    }
}

/// Reads a declaration such as `.param .u64 .ptr .align 1 x` or `.param .align 8 .b8 x[16]`.
fn parameter(declaration: &str) -> Option<Parameter> {
    let (kind, bits) = declaration.split_whitespace().find_map(|word| {
        let (kind, bits) = word.strip_prefix('.')?.split_at_checked(1)?;
        Some((kind, bits.parse::<usize>().ok()?))
    })?;
    let count = match declaration.trim().strip_suffix(']') {
        Some(array) => array.rsplit_once('[')?.1.parse().ok()?,
        None => 1,
    };
    Some(Parameter { bytes: bits / 8 * count, is_float: (kind != "b").then_some(kind == "f") })
}
