//! Matrix products, by cuBLASLt. Its matrices are column-major, so it is asked for the transpose of each product, which is
//! the product of the transposes the other way round.

use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtEpilogue_t as Epilogue, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDescAttributes_t as ProductSetting, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutSetting, cublasLtReductionScheme_t as Reduction, cudaDataType as Data,
};

use super::error::{Status, call, require, text};
use super::library::functions;
use super::{Failure, Gpu, Installation, Memory, Result, Stream};
use crate::copy::Element;

/// What NVIDIA recommends for Hopper, the most of any architecture.
const WORKSPACE: usize = 32 << 20;

type Handle = *mut c_void;

/// What each of the library's functions returns.
#[repr(transparent)]
pub(super) struct StatusCode(c_int);

/// `cublasLtMatmulHeuristicResult_t`, with a status that may be any number.
#[repr(C)]
pub(super) struct Suggestion {
    algorithm: Algorithm,
    workspace: usize,
    status: StatusCode,
    waves_and_reserved: [u32; 5],
}

functions! {
    pub(super) struct Functions {
        fn cublasLtGetVersion() -> usize;
        fn cublasLtGetStatusName(c_int) -> *const c_char;
        fn cublasLtCreate(*mut Handle) -> StatusCode;
        fn cublasLtDestroy(Handle) -> StatusCode;
        fn cublasLtMatmulDescCreate(*mut Handle, Compute, Data) -> StatusCode;
        fn cublasLtMatmulDescSetAttribute(Handle, ProductSetting, *const c_void, usize) -> StatusCode;
        fn cublasLtMatmulDescDestroy(Handle) -> StatusCode;
        fn cublasLtMatrixLayoutCreate(*mut Handle, Data, u64, u64, i64) -> StatusCode;
        fn cublasLtMatrixLayoutSetAttribute(Handle, LayoutSetting, *const c_void, usize) -> StatusCode;
        fn cublasLtMatrixLayoutDestroy(Handle) -> StatusCode;
        fn cublasLtMatmulPreferenceCreate(*mut Handle) -> StatusCode;
        fn cublasLtMatmulPreferenceSetAttribute(Handle, Preference, *const c_void, usize) -> StatusCode;
        fn cublasLtMatmulPreferenceDestroy(Handle) -> StatusCode;
        fn cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Suggestion, *mut c_int) -> StatusCode;
        fn cublasLtMatmul(
            Handle, Handle, *const f32, u64, Handle, u64, Handle, *const f32, u64, Handle, u64, Handle, *const Algorithm, u64, usize, Handle,
        ) -> StatusCode;
    }
}

impl Status for StatusCode {
    fn failure(self) -> Option<String> {
        let name = Installation::get().ok().filter(|_| self.0 != 0)?.blas.cublasLtGetStatusName;
        // SAFETY: it returns a static string.
        Some(unsafe { text(name(self.0)) })
    }
}

/// A batch of matrices of floats. The distances are in elements, and one of `row` and `column` is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// Of the first element.
    pub address: u64,
    /// How the elements are stored.
    pub element: Element,
    /// From one row to the next.
    pub row: usize,
    /// From one column to the next.
    pub column: usize,
    /// From one matrix to the next.
    pub batch: usize,
}

impl Matrix {
    /// With these sizes: whether it lies row by row, and else column by column, and the distance between those.
    pub fn lines(self, rows: usize, columns: usize) -> (bool, usize) {
        // Along an axis of one element the distance is arbitrary, but cuBLAS checks it.
        let leading = |distance: usize, count: usize, least: usize| if count == 1 { least } else { distance };
        match (self.column == 1 || columns == 1) && (rows == 1 || self.row >= columns) {
            true => (true, leading(self.row, rows, columns)),
            false => (false, leading(self.column, columns, rows)),
        }
    }

    /// The largest power of two, up to 16, by which the addresses of its first `count` matrices can be divided.
    fn alignment(self, count: usize) -> u64 {
        let apart = if count > 1 { self.element.bytes_of(self.batch) as u64 } else { 0 };
        1 << (self.address | apart | 16).trailing_zeros()
    }
}

/// A function that cuBLAS can apply to a product's results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `max(x, 0)`
    Relu,
    /// GELU by its approximation with `tanh`.
    GeluTanh,
}

/// `c = activation(a · b + addend + bias)` for each of a batch, summed in `f32`. No size is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// The matrices, the rows, the terms of each sum, and the columns.
    pub sizes: [usize; 4],
    /// `a` and `b`, which hold the same type, and `c`, which holds that or `f32` and lies row by row.
    pub matrices: [Matrix; 3],
    /// The address of matrices that are just like `c`, and may be `c`, or else 0.
    pub addend: u64,
    /// The address of a row like those of `c`, which is a multiple of 16, or else 0.
    pub bias: u64,
    /// What is applied last.
    pub activation: Option<Activation>,
    /// Whether operands of `f32` are rounded to 10 bits for the tensor cores.
    pub tf32: bool,
}

impl Gemm {
    /// The same with each address replaced by its alignment, which is all that the choice of an algorithm depends on.
    fn kind(&self) -> Self {
        let plain = |matrix: Matrix| Matrix { address: matrix.alignment(self.sizes[0]), ..matrix };
        let addend = plain(Matrix {
            address: if self.addend == 0 { self.matrices[2].address } else { self.addend },
            ..self.matrices[2]
        });
        Self { matrices: self.matrices.map(plain), addend: addend.address, bias: self.bias.min(1), ..*self }
    }

    /// The rows and columns of each of the three matrices.
    pub fn shapes(&self) -> [[usize; 2]; 3] {
        let [_, rows, depth, columns] = self.sizes;
        [[rows, depth], [depth, columns], [rows, columns]]
    }
}

/// One of cuBLASLt's descriptors, and the function that destroys it.
struct Descriptor(Handle, unsafe extern "C" fn(Handle) -> StatusCode);

impl Descriptor {
    fn new(
        create: impl FnOnce(*mut Handle) -> Result<()>,
        destroy: unsafe extern "C" fn(Handle) -> StatusCode,
    ) -> Result<Self> {
        let mut handle = ptr::null_mut();
        create(&mut handle).map(|()| Self(handle, destroy))
    }

    /// # Safety
    /// `set` must be the function for this kind of descriptor.
    unsafe fn set<A, T>(
        &self,
        set: unsafe extern "C" fn(Handle, A, *const c_void, usize) -> StatusCode,
        name: A,
        value: T,
    ) -> Result<()> {
        // SAFETY: it reads as many bytes as it is told there are.
        unsafe { set(self.0, name, (&raw const value).cast(), size_of::<T>()) }.of("setting an attribute of cuBLASLt")
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { self.1(self.0) };
    }
}

/// A kind of product, with the algorithm for it.
struct Plan {
    product: Descriptor,
    layouts: [Descriptor; 3],
    algorithm: Algorithm,
}

/// A handle of cuBLASLt, with its workspace and what its heuristic has chosen.
pub struct Blas {
    functions: &'static Functions,
    handle: Descriptor,
    workspace: Memory,
    plans: HashMap<Gemm, Result<Plan>>,
}

// SAFETY: any thread may use a handle or a descriptor, and `&mut` lets only one at a time.
unsafe impl Send for Blas {}

fn data_type(element: Element) -> Data {
    match element {
        Element::Bf16 => Data::CUDA_R_16BF,
        Element::F16 => Data::CUDA_R_16F,
        _ => Data::CUDA_R_32F,
    }
}

fn allocate(gpu: &'static Gpu, bytes: usize) -> Result<Memory> {
    Memory::new(gpu, bytes)?.ok_or_else(|| Failure(format!("the GPU has no room for {bytes} bytes that cuBLAS needs")))
}

impl Blas {
    /// A handle for this GPU.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (functions, workspace) = (&Installation::get()?.blas, allocate(gpu, WORKSPACE)?);
        // SAFETY: it writes one handle, for the context that allocating has made current.
        let handle = Descriptor::new(|to| unsafe { call!(functions.cublasLtCreate(to)) }, functions.cublasLtDestroy)?;
        Ok(Self { functions, handle, workspace, plans: HashMap::new() })
    }

    /// The size of the workspace.
    pub const fn workspace_bytes() -> usize {
        WORKSPACE
    }

    /// Whether it has an algorithm for the product, or else why not. The first call for a kind of product asks the heuristic,
    /// and may wait for the GPU.
    pub fn accepts(&mut self, gemm: &Gemm) -> Result<()> {
        let kind = gemm.kind();
        if !self.plans.contains_key(&kind) {
            let plan = self.choose(&kind).and_then(|plan| self.check_nan(&plan, &kind).map(|()| plan));
            self.plans.insert(kind, plan);
        }
        self.plans[&kind].as_ref().map(drop).map_err(Clone::clone)
    }

    fn choose(&self, kind: &Gemm) -> Result<Plan> {
        use Preference::*;
        let (lt, count, shapes) = (self.functions, kind.sizes[0], kind.shapes());
        require!(kind.sizes.iter().all(|&size| i32::try_from(size).is_ok()), "a size is 2^31 or more");
        let compute = if kind.tf32 { Compute::CUBLAS_COMPUTE_32F_FAST_TF32 } else { Compute::CUBLAS_COMPUTE_32F };
        let epilogue = match (kind.activation, kind.bias != 0) {
            (None, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (None, true) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
            (Some(Activation::Relu), false) => Epilogue::CUBLASLT_EPILOGUE_RELU,
            (Some(Activation::Relu), true) => Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
            (Some(Activation::GeluTanh), false) => Epilogue::CUBLASLT_EPILOGUE_GELU,
            (Some(Activation::GeluTanh), true) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        let lines: [_; 3] = std::array::from_fn(|at| kind.matrices[at].lines(shapes[at][0], shapes[at][1]));
        self.workspace.gpu().enter()?;
        // SAFETY: each descriptor is set and destroyed by the functions of its own kind. The heuristic fills at most the one
        // suggestion that there is room for, of which zeros are a valid value.
        unsafe {
            let layout = |at: usize| {
                let (Matrix { element, batch, .. }, [rows, columns], (by_rows, leading)) =
                    (kind.matrices[at], shapes[at], lines[at]);
                let [inner, outer] = if by_rows { [columns, rows] } else { [rows, columns] }.map(|size| size as u64);
                let create =
                    |to| call!(lt.cublasLtMatrixLayoutCreate(to, data_type(element), inner, outer, leading as i64));
                let (own, set) =
                    (Descriptor::new(create, lt.cublasLtMatrixLayoutDestroy)?, lt.cublasLtMatrixLayoutSetAttribute);
                if count > 1 {
                    own.set(set, LayoutSetting::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count as i32)?;
                    own.set(set, LayoutSetting::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch as i64)?;
                }
                Result::Ok(own)
            };
            let [a, b, c] = [layout(0)?, layout(1)?, layout(2)?];
            let create = |to| call!(lt.cublasLtMatmulDescCreate(to, compute, Data::CUDA_R_32F));
            let (product, set) =
                (Descriptor::new(create, lt.cublasLtMatmulDescDestroy)?, lt.cublasLtMatmulDescSetAttribute);
            product.set(set, ProductSetting::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(!lines[1].0))?;
            product.set(set, ProductSetting::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(!lines[0].0))?;
            product.set(set, ProductSetting::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
            // The heuristic looks at the alignment of the bias, and reads nothing there.
            product.set(
                set,
                ProductSetting::CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                kind.bias * (self.workspace.address() + 16),
            )?;

            let create = |to| call!(lt.cublasLtMatmulPreferenceCreate(to));
            let (wishes, set) =
                (Descriptor::new(create, lt.cublasLtMatmulPreferenceDestroy)?, lt.cublasLtMatmulPreferenceSetAttribute);
            wishes.set(set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE as u64)?;
            // The other schemes add the parts of a long sum in the type of the result.
            wishes.set(
                set,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                Reduction::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
            )?;
            wishes.set(set, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, kind.matrices[1].address as u32)?;
            wishes.set(set, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, kind.matrices[0].address as u32)?;
            wishes.set(set, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, kind.addend as u32)?;
            wishes.set(set, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, kind.matrices[2].address as u32)?;
            let (mut best, mut found): (Suggestion, _) = (std::mem::zeroed(), 0);
            call!(lt.cublasLtMatmulAlgoGetHeuristic(
                self.handle.0,
                product.0,
                b.0,
                a.0,
                c.0,
                c.0,
                wishes.0,
                1,
                &mut best,
                &mut found
            ))?;
            require!(found > 0 && best.status.0 == 0, "cuBLASLt has no algorithm for it");
            Ok(Plan { product, layouts: [a, b, c], algorithm: best.algorithm })
        }
    }

    /// cuBLAS does not say what an activation makes of NaN, and a ReLU that made it 0 would hide a fault. So the algorithm is
    /// tried once, on operands that are all NaN.
    fn check_nan(&self, plan: &Plan, kind: &Gemm) -> Result<()> {
        if kind.activation.is_none() {
            return Ok(());
        }
        let (gpu, shapes, mut first) = (self.workspace.gpu(), kind.shapes(), [0; 4]);
        let bytes: [usize; 3] = std::array::from_fn(|at| {
            let (Matrix { element, row, column, batch, .. }, [rows, columns]) = (kind.matrices[at], shapes[at]);
            element.bytes_of((kind.sizes[0] - 1) * batch + (rows - 1) * row + (columns - 1) * column + 1)
        });
        // The operands are also the bias, which is no longer than a row of `f32`.
        let (operands, results) =
            (allocate(gpu, bytes[0].max(bytes[1]).max(4 * kind.sizes[3]))?, allocate(gpu, bytes[2])?);
        let (from, to) = (operands.address(), results.address());
        // SAFETY: both allocations are large enough for what they stand for.
        unsafe {
            gpu.stream.fill(from, operands.bytes(), 0xff)?;
            self.start(gpu.stream, plan, [from, from, to], 0, kind.bias * from)?;
        }
        let first = &mut first[..kind.matrices[2].element.bytes()];
        results.download(0, first)?;
        let is_nan = match (kind.matrices[2].element, &*first) {
            (Element::Bf16, &[low, high]) => half::bf16::from_le_bytes([low, high]).is_nan(),
            (Element::F16, &[low, high]) => half::f16::from_le_bytes([low, high]).is_nan(),
            (_, bytes) => bytemuck::pod_read_unaligned::<f32>(bytes).is_nan(),
        };
        require!(is_nan, "its activation turns NaN into a number");
        Ok(())
    }

    /// Starts a product that it [accepts](Self::accepts).
    ///
    /// # Safety
    /// All that `gemm` names must lie in allocated memory, with `c` apart from `a`, `b` and the bias.
    pub unsafe fn multiply(&mut self, stream: Stream, gemm: &Gemm) -> Result<()> {
        self.accepts(gemm)?;
        let plan = self.plans[&gemm.kind()].as_ref().map_err(Clone::clone)?;
        // SAFETY: the caller vouches for the memory, and the plan is for these sizes and alignments.
        unsafe { self.start(stream, plan, gemm.matrices.map(|matrix| matrix.address), gemm.addend, gemm.bias) }
    }

    /// # Safety
    /// The addresses must be those of a product of the plan's kind.
    unsafe fn start(&self, stream: Stream, plan: &Plan, [a, b, c]: [u64; 3], addend: u64, bias: u64) -> Result<()> {
        let (lt, [of_a, of_b, of_c]) = (self.functions, plan.layouts.each_ref().map(|layout| layout.0));
        let (beta, addend) = if addend == 0 { (0.0, c) } else { (1.0, addend) };
        let (workspace, stream) = (self.workspace.address(), stream.enter()?.cast());
        // SAFETY: the caller vouches for the memory. The two factors and the bias's address are read during the call.
        unsafe {
            plan.product.set(
                lt.cublasLtMatmulDescSetAttribute,
                ProductSetting::CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                bias,
            )?;
            call!(lt.cublasLtMatmul(
                self.handle.0,
                plan.product.0,
                &1.0,
                b,
                of_b,
                a,
                of_a,
                &beta,
                addend,
                of_c,
                c,
                of_c,
                &plan.algorithm,
                workspace,
                WORKSPACE,
                stream
            ))
        }
    }
}
