//! Large pages, with which a large array costs few translations of addresses, and spreads evenly over the caches.

/// The size of a large page.
const HUGE_PAGE: usize = 2 << 20;

/// Asks the system for large pages wherever one fits whole into `memory`, which should not have been touched yet. It is only a
/// hint, and only Linux takes it.
pub fn prefer_huge_pages(memory: &mut [u8]) {
    let skip = memory.as_ptr().align_offset(HUGE_PAGE).min(memory.len());
    let whole = memory[skip..].as_chunks_mut::<HUGE_PAGE>().0.as_flattened_mut();
    if !whole.is_empty() {
        #[cfg(all(target_os = "linux", not(miri)))]
        // SAFETY: the pages lie in memory that is borrowed exclusively, and the advice changes none of its bytes.
        unsafe {
            libc::madvise(whole.as_mut_ptr().cast(), whole.len(), libc::MADV_HUGEPAGE);
        }
    }
}
