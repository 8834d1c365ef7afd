//! A mapping of memory, seen as an array whose length the compiler knows.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapMut, UncheckedAdvice};

use super::provision::provide;

/// Aligned for all that is kept in a region.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(16))]
pub struct Unit([u64; 2]);

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Mapped at once but touched as needed. Each takes two of the 65,530 mappings that Linux allows a process by default.
pub const REGION_BYTES: usize = 64 << 20;
pub const REGION_UNITS: usize = REGION_BYTES / size_of::<Unit>();

pub struct Region {
    /// At a huge-page boundary, with some of `map` on each side. Those parts get no advice, so the kernel never joins a
    /// region to its neighbour, for which it would have to wait until no page of either is being provided.
    units: NonNull<[Unit; REGION_UNITS]>,
    /// It keeps the memory mapped, and no value is read or changed through it.
    map: Arc<MmapMut>,
}

impl Region {
    /// The address space that a region takes, with the padding that aligns it.
    pub const MAPPED_BYTES: usize = REGION_BYTES + 2 * HUGE_PAGE_BYTES;

    /// One that `starts_small` has small pages at first, so that a shard that stays small never pays for a huge one.
    pub fn new(starts_small: bool) -> std::io::Result<Region> {
        let mut map = MmapMut::map_anon(Region::MAPPED_BYTES)?;
        let start = HUGE_PAGE_BYTES - map.as_ptr().addr() % HUGE_PAGE_BYTES;
        let small = if starts_small { HUGE_PAGE_BYTES } else { 0 };
        // Without them the rows are only slower to reach.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start + small, REGION_BYTES - small);
        let _ = small;
        Ok(Region { units: NonNull::from(&mut map[start..start + REGION_BYTES]).cast(), map: Arc::new(map) })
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
        let (map, start) = (Arc::downgrade(&self.map), self.start());
        move || map.upgrade().into_iter().for_each(|map| provide(&map, start + bytes.start..start + bytes.end))
    }

    /// Whether such a job has yet to end.
    pub fn has_provider(&self) -> bool {
        Arc::weak_count(&self.map) > 0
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
        let _ = self.map.advise_range(memmap2::Advice::NoHugePage, self.start(), REGION_BYTES);
        // SAFETY: this only zeroes the range, and the exclusive borrow of `self` shows that nothing refers to it.
        let _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
    }
}
