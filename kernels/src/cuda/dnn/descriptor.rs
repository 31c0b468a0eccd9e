//! cuDNN's functions, and the descriptors that its graph interface is made of.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

pub(super) use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Attribute, cudnnBackendAttributeType_t as Type, cudnnBackendDescriptorType_t as Kind,
};

use crate::cuda::Result;
use crate::cuda::error::{Status, call, text};
use crate::cuda::library::functions;

pub(super) type Handle = *mut c_void;

/// What each of the library's functions returns.
#[repr(transparent)]
pub(super) struct StatusCode(c_int);

functions! {
    pub(super) struct Functions {
        fn cudnnGetVersion() -> usize;
        fn cudnnGetCudartVersion() -> usize;
        fn cudnnGetErrorString(c_int) -> *const c_char;
        fn cudnnGetLastErrorString(*mut c_char, usize) -> ();
        fn cudnnCreate(*mut Handle) -> StatusCode;
        fn cudnnDestroy(Handle) -> StatusCode;
        fn cudnnSetStream(Handle, Handle) -> StatusCode;
        fn cudnnBackendCreateDescriptor(Kind, *mut Handle) -> StatusCode;
        fn cudnnBackendDestroyDescriptor(Handle) -> StatusCode;
        fn cudnnBackendSetAttribute(Handle, Attribute, Type, i64, *const c_void) -> StatusCode;
        fn cudnnBackendGetAttribute(Handle, Attribute, Type, i64, *mut i64, *mut c_void) -> StatusCode;
        fn cudnnBackendFinalize(Handle) -> StatusCode;
        fn cudnnBackendExecute(Handle, Handle, Handle) -> StatusCode;
    }
}

pub(super) fn functions() -> Result<&'static Functions> {
    static LOADED: OnceLock<Result<Functions>> = OnceLock::new();
    LOADED.get_or_init(|| Functions::load(["libcudnn.so.9", "cudnn64_9.dll"])).as_ref().map_err(Clone::clone)
}

impl Status for StatusCode {
    fn failure(self) -> Option<String> {
        let (dnn, mut reason) = (functions().ok().filter(|_| self.0 != 0)?, [0; 512]);
        // SAFETY: the first call writes fewer bytes than there are, so that the last stays 0. The second returns a static string.
        unsafe {
            (dnn.cudnnGetLastErrorString)(reason.as_mut_ptr(), reason.len() - 1);
            Some(format!("{} ({})", text((dnn.cudnnGetErrorString)(self.0)), text(reason.as_ptr())))
        }
    }
}

/// The value of an attribute.
#[derive(Clone, Copy)]
pub(super) enum Setting<'a> {
    Integers(&'a [i64]),
    Flag(bool),
    Float(f32),
    Double(f64),
    /// A value of one of cuDNN's enums.
    Code(Type, c_int),
    Part(Handle),
    Parts(&'a [Handle]),
    Addresses(&'a [u64]),
    Library(Handle),
}

pub(super) struct Descriptor(pub Handle, &'static Functions);

impl Descriptor {
    /// One that cuDNN is to fill.
    pub fn blank(kind: Kind) -> Result<Self> {
        let (dnn, mut handle) = (functions()?, ptr::null_mut());
        // SAFETY: it writes one handle.
        unsafe { call!(dnn.cudnnBackendCreateDescriptor(kind, &mut handle)) }.map(|()| Self(handle, dnn))
    }

    /// A finished one.
    ///
    /// # Safety
    /// The handles among the settings must stay alive for as long as it is used.
    pub unsafe fn new(kind: Kind, settings: &[(Attribute, Setting<'_>)]) -> Result<Self> {
        fn one<T>(value: &T) -> (usize, *const c_void) {
            (1, ptr::from_ref(value).cast())
        }
        let own @ Self(handle, dnn) = Self::blank(kind)?;
        for (attribute, setting) in settings {
            let (of, (count, values)) = match setting {
                Setting::Integers(values) => (Type::CUDNN_TYPE_INT64, (values.len(), values.as_ptr().cast())),
                Setting::Flag(value) => (Type::CUDNN_TYPE_BOOLEAN, one(value)),
                Setting::Float(value) => (Type::CUDNN_TYPE_FLOAT, one(value)),
                Setting::Double(value) => (Type::CUDNN_TYPE_DOUBLE, one(value)),
                Setting::Code(of, value) => (*of, one(value)),
                Setting::Part(value) => (Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, one(value)),
                Setting::Parts(values) => (Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, (values.len(), values.as_ptr().cast())),
                Setting::Addresses(values) => (Type::CUDNN_TYPE_VOID_PTR, (values.len(), values.as_ptr().cast())),
                Setting::Library(value) => (Type::CUDNN_TYPE_HANDLE, one(value)),
            };
            // SAFETY: it reads so many values of that type, and the caller vouches for those that are handles.
            unsafe { (dnn.cudnnBackendSetAttribute)(handle, *attribute, of, count as i64, values) }
                .of(&format!("setting {attribute:?}"))?;
        }
        // SAFETY: as above.
        unsafe { (dnn.cudnnBackendFinalize)(handle) }.of(&format!("finishing {kind:?}")).map(|()| own)
    }

    /// Fills `values` from an attribute, and says how many it has filled. Without room for any, it says how many there are.
    ///
    /// # Safety
    /// `T` must be what cuDNN stores for `of`. Handles must be those of blank descriptors of the attribute's kind.
    pub unsafe fn get<T>(&self, attribute: Attribute, of: Type, values: &mut [T]) -> Result<usize> {
        let (dnn, mut count, room) = (self.1, 0, values.len());
        let to = if room == 0 { ptr::null_mut() } else { values.as_mut_ptr().cast() };
        // SAFETY: it writes one count, and no more values than there is room for.
        unsafe { call!(dnn.cudnnBackendGetAttribute(self.0, attribute, of, room as i64, &mut count, to))? };
        Ok(if room == 0 { count as usize } else { room.min(count as usize) })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { (self.1.cudnnBackendDestroyDescriptor)(self.0) };
    }
}
