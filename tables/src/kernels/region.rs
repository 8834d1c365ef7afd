//! A mapping of memory, seen as an array whose length the compiler knows.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapMut, UncheckedAdvice};

/// Aligned for all that is kept in a region.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(16))]
pub struct Unit([u64; 2]);

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Mapped at once but touched as needed. Mapping less at a time would run into the kernel's limit on mappings.
pub const REGION_BYTES: usize = 32 << 20;
pub const REGION_UNITS: usize = REGION_BYTES / size_of::<Unit>();

pub struct Region {
    /// The first huge-page boundary in `map`.
    units: NonNull<[Unit; REGION_UNITS]>,
    /// It only keeps the memory mapped, and is never read or written through.
    map: Arc<MmapMut>,
}

impl Region {
    /// One that `starts_small` has small pages at first, so that a shard that stays small never pays for a huge one.
    pub fn new(starts_small: bool) -> Region {
        let mut map = MmapMut::map_anon(REGION_BYTES + HUGE_PAGE_BYTES).expect("the system has no memory left");
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
        let small = if starts_small { start + HUGE_PAGE_BYTES } else { 0 };
        // Without them the rows are only slower to reach.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, small, map.len() - small);
        let _ = small;
        Region { units: NonNull::from(&mut map[start..start + REGION_BYTES]).cast(), map: Arc::new(map) }
    }

    #[inline(always)]
    pub fn units(&self) -> &[Unit; REGION_UNITS] {
        // SAFETY: `units` is aligned, and has `REGION_BYTES` of a mapping that lives as long as `self` and that nothing
        // else refers to. Any bytes are valid units.
        unsafe { self.units.as_ref() }
    }

    #[inline(always)]
    pub fn units_mut(&mut self) -> &mut [Unit; REGION_UNITS] {
        // SAFETY: as in `units`, and `self` is borrowed exclusively.
        unsafe { self.units.as_mut() }
    }

    fn start(&self) -> usize {
        self.units.addr().get() - self.map.as_ptr().addr()
    }

    /// A job for any thread, which has the system provide the pages of `bytes`. It changes none of their contents.
    pub fn provider(&self, bytes: Range<usize>) -> impl FnOnce() + Send + use<> {
        let (map, start) = (self.map.clone(), self.start());
        move || {
            // A page at a time, since each call keeps the process from mapping memory.
            for offset in bytes.step_by(HUGE_PAGE_BYTES) {
                #[cfg(target_os = "linux")]
                let _ = map.advise_range(memmap2::Advice::PopulateWrite, start + offset, HUGE_PAGE_BYTES);
                let _ = (&map, start, offset);
            }
        }
    }

    /// Returns whole pages to the system. Failing to is harmless.
    pub fn discard(&mut self, offset: usize, bytes: usize) {
        // Where the system's pages are larger than the arena's, a partly used one must stay.
        let (page, offset) = (rustix::param::page_size(), offset + self.start());
        let (start, end) = (offset.next_multiple_of(page), (offset + bytes) / page * page);
        if start >= end {
            return;
        }
        // Or the kernel would fill the holes again, to make huge pages.
        #[cfg(target_os = "linux")]
        let _ = self.map.advise(memmap2::Advice::NoHugePage);
        // SAFETY: this only zeroes the range, and the exclusive borrow of `self` shows that nothing refers to it.
        let _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
    }
}
