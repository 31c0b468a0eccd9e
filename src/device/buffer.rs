//! A device's memory.

/// Every buffer starts on a cache line.
const ALIGNMENT: usize = 64;

/// A source of memory for a [`Device`](super::Device). A closure from a size to an `Option<Box<dyn Allocation>>` is one.
pub trait Allocator: Send + Sync + 'static {
    /// At least `bytes` bytes with any contents and any alignment, or `None` if there are not that many. Dropping the
    /// allocation gives them back.
    fn allocate(&self, bytes: usize) -> Option<Box<dyn Allocation>>;
}

impl<F: Fn(usize) -> Option<Box<dyn Allocation>> + Send + Sync + 'static> Allocator for F {
    fn allocate(&self, bytes: usize) -> Option<Box<dyn Allocation>> {
        self(bytes)
    }
}

/// Bytes that an [`Allocator`] lent: a `Vec<u8>`, a memory map, or anything else that holds a slice.
pub trait Allocation: AsRef<[u8]> + AsMut<[u8]> + Send + Sync {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + Sync> Allocation for T {}

#[derive(Default)]
pub(crate) struct Buffer {
    allocation: Option<Box<dyn Allocation>>,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize, allocator: Option<&dyn Allocator>) -> Option<Self> {
        if len == 0 {
            return Some(Self::default());
        }
        let padded = len.checked_add(ALIGNMENT - 1)?;
        let allocation = match allocator {
            Some(allocator) => allocator.allocate(padded).filter(|lent| (**lent).as_ref().len() >= padded)?,
            None => Box::new(bytemuck::allocation::try_zeroed_vec::<u8>(padded).ok()?),
        };
        Some(Self { allocation: Some(allocation), len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> &[u8] {
        let Some(allocation) = &self.allocation else { return bytemuck::cast_slice::<u64, u8>(&[]) };
        let all = (**allocation).as_ref();
        &all[all.as_ptr().align_offset(ALIGNMENT)..][..self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let Some(allocation) = &mut self.allocation else { return bytemuck::cast_slice_mut::<u64, u8>(&mut []) };
        let all = (**allocation).as_mut();
        let start = all.as_ptr().align_offset(ALIGNMENT);
        &mut all[start..][..self.len]
    }

    pub fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(self.bytes())
    }
}
