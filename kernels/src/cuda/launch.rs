//! Loaded kernels, and launches that are checked against their parameters.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::{fmt, ptr};

use cudarc::driver::sys;

use super::error::{call, require};
use super::gpu::Context;
use super::{Compiled, Failure, Parameter, Result, Stream};

/// The kernels of one source, which stay loaded for as long as the process lives.
pub struct Module(HashMap<String, Function>);

/// A loaded kernel.
pub struct Function {
    handle: sys::CUfunction,
    name: String,
    parameters: Vec<Parameter>,
}

// SAFETY: the driver lets any thread use a function.
unsafe impl Send for Function {}
// SAFETY: and several at once.
unsafe impl Sync for Function {}

/// The threads of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The blocks along x, y and z.
    pub blocks: [usize; 3],
    /// The threads of a block along x, y and z.
    pub threads: [usize; 3],
    /// The bytes of dynamic shared memory.
    pub shared: usize,
}

/// An argument of a kernel.
#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    /// `int` or `unsigned`
    Int(u32),
    /// `long long`, or a pointer
    Long(u64),
    /// `float`
    Float(f32),
    /// A struct of two 8-byte fields.
    Pair([u64; 2]),
    /// A struct of any number of them.
    Words(&'a [u64]),
}

impl Value<'_> {
    /// As the kernel gets it.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Int(value) => bytemuck::bytes_of(value),
            Self::Long(value) => bytemuck::bytes_of(value),
            Self::Float(value) => bytemuck::bytes_of(value),
            Self::Pair(words) => bytemuck::cast_slice(words),
            Self::Words(words) => bytemuck::cast_slice(words),
        }
    }
}

impl Module {
    pub(super) fn load(context: Context, compiled: Compiled) -> Result<Self> {
        let mut module = ptr::null_mut();
        context.enter()?;
        // SAFETY: the image is what NVRTC made, and is copied.
        unsafe { call!(sys::cuModuleLoadData(&mut module, compiled.cubin.as_ptr().cast()))? };
        let function = |(name, parameters): (String, _)| {
            let (mut handle, symbol) = (ptr::null_mut(), CString::new(&*name).unwrap_or_default());
            // SAFETY: the module is alive, and it writes one handle.
            unsafe { call!(sys::cuModuleGetFunction(&mut handle, module, symbol.as_ptr()))? };
            Ok((name.clone(), Function { handle, name, parameters }))
        };
        compiled.kernels().into_iter().map(function).collect::<Result<_>>().map(Self)
    }

    /// The kernel of this name.
    pub fn function(&self, name: &str) -> Result<&Function> {
        self.0.get(name).ok_or_else(|| {
            Failure(format!("the source has no kernel `{name}`: declare it `extern \"C\" __global__ void {name}(..)`"))
        })
    }
}

impl Function {
    /// Its name in the source.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Starts it, unless the grid is empty. The number, sizes and kinds of the arguments are checked against its PTX.
    ///
    /// # Safety
    /// With these arguments, the kernel must touch only allocated memory of the GPU that it has the right to.
    pub unsafe fn launch(&self, stream: Stream, grid: Grid, arguments: &[Value<'_>]) -> Result<()> {
        let (name, wanted, given) = (&self.name, self.parameters.len(), arguments.len());
        require!(wanted == given, "the kernel `{name}` takes {wanted} arguments, but was given {given}");
        for (position, (parameter, argument)) in self.parameters.iter().zip(arguments).enumerate() {
            let given =
                Parameter { bytes: argument.bytes().len(), is_float: Some(matches!(argument, Value::Float(_))) };
            require!(
                parameter.bytes == given.bytes
                    && (parameter.is_float.is_none() || parameter.is_float == given.is_float),
                "argument {position} of the kernel `{name}` must be {parameter}, but is {given}"
            );
        }
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        let narrow = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        let ([x, y, z], [width, height, depth]) = (grid.blocks.map(narrow), grid.threads.map(narrow));
        let mut pointers = Vec::from_iter(arguments.iter().map(|value| value.bytes().as_ptr() as *mut c_void));
        let (shared, list) = (narrow(grid.shared), pointers.as_mut_ptr());
        // SAFETY: the driver copies from each pointer as many bytes as have been checked, and writes none. The caller
        // vouches for the kernel.
        let launched = unsafe {
            call!(sys::cuLaunchKernel(
                self.handle,
                x,
                y,
                z,
                width,
                height,
                depth,
                shared,
                stream.enter()?,
                list,
                ptr::null_mut()
            ))
        };
        launched.map_err(|cause| Failure(format!("the kernel `{name}`, on {grid:?}: {cause}")))
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self
            .is_float
            .map_or("a value", |is_float| if is_float { "a float" } else { "an integer, pointer or struct" });
        write!(f, "{kind} of {} bytes", self.bytes)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
