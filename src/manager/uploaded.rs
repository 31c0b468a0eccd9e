//! Data that stays on a device, for any number of networks.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::device::Buffer;

/// Elements that [`DeviceManager::upload_tensor`](super::DeviceManager::upload_tensor) has put on a device. Clones are handles of the
/// same memory, which is freed when the last handle and the last network that is bound to it are gone.
pub struct Uploaded<E>(pub(super) Arc<Buffer>, pub(super) PhantomData<E>);

impl<E> Clone for Uploaded<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<E> fmt::Debug for Uploaded<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Uploaded").field("bytes", &self.0.len()).finish()
    }
}
