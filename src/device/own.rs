//! Memory that a caller lends to a session, and gets back when the session is done with it.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::Buffer;
use crate::error::lock;

/// Floats that stay yours while a session keeps a tensor in them: a `Vec`, a memory map, or anything else that holds a slice.
/// Give it to the session builder's [`keep_in`](crate::session::SessionBuilder::keep_in). Clones are handles of the same memory.
///
/// ```
/// use slotgrad::device::OwnMemory;
/// use slotgrad::prelude::*;
///
/// let g = GraphBuilder::new();
/// let loss = g.weight("w", [2], Init::zeros()).square().sum_all().output();
/// let memory = OwnMemory::with_values(vec![1.0, 2.0]);
/// let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.25)).keep_in("w", &memory).build()?;
/// session.forward(&Feed::new())?.backward()?.update()?;
/// drop(session);
/// assert_eq!(memory.take(), Some(vec![0.5, 1.0]));
/// # Result::<()>::Ok(())
/// ```
pub struct OwnMemory<T> {
    /// `None` while a session has it.
    home: Arc<Mutex<Option<T>>>,
    has_values: bool,
}

impl<T: AsRef<[f32]> + AsMut<[f32]> + Send + Sync + 'static> OwnMemory<T> {
    /// Memory whose contents do not matter. A weight that is kept in it is drawn or loaded like any other.
    pub fn new(memory: T) -> Self {
        Self { home: Arc::new(Mutex::new(Some(memory))), has_values: false }
    }

    /// Memory that holds the first values of the weight that is kept in it.
    pub fn with_values(memory: T) -> Self {
        Self { has_values: true, ..Self::new(memory) }
    }

    /// Takes the memory back. `None` while a session, or a handle of its weights, still has it.
    pub fn take(&self) -> Option<T> {
        lock(&self.home).take()
    }
}

impl<T> Clone for OwnMemory<T> {
    fn clone(&self) -> Self {
        Self { home: self.home.clone(), has_values: self.has_values }
    }
}

impl<T> fmt::Debug for OwnMemory<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnMemory").field("is_lent", &lock(&self.home).is_none()).finish()
    }
}

/// An [`OwnMemory`] of any type.
pub(crate) trait AnyOwnMemory: Send + Sync {
    /// Lends the memory, and says whether it holds a weight's initial values. `None` if it is already lent or was taken
    /// back.
    fn lend(&self) -> Option<(Buffer, bool)>;
}

impl<T: AsRef<[f32]> + AsMut<[f32]> + Send + Sync + 'static> AnyOwnMemory for OwnMemory<T> {
    fn lend(&self) -> Option<(Buffer, bool)> {
        let loan = Loan { memory: Some(self.take()?), home: self.home.clone() };
        Some((Buffer::lent(Box::new(loan)), self.has_values))
    }
}

/// Lent memory, which goes back to `home` when this is dropped.
struct Loan<T> {
    /// It is there until the loan ends.
    memory: Option<T>,
    home: Arc<Mutex<Option<T>>>,
}

impl<T: AsRef<[f32]>> AsRef<[u8]> for Loan<T> {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |own| bytemuck::cast_slice(own.as_ref()))
    }
}

impl<T: AsMut<[f32]>> AsMut<[u8]> for Loan<T> {
    fn as_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], |own| bytemuck::cast_slice_mut(own.as_mut()))
    }
}

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        *lock(&self.home) = self.memory.take();
    }
}
