//! One shard's memory. Rows and indexes take small pages from it, which lie together in huge ones.

use std::collections::BTreeMap;

use memmap2::MmapMut;

use crate::kernels;

pub const PAGE_BYTES: usize = 4096;
/// What an address counts in. With 32 bits it makes a shard's limit 64 GiB.
pub const UNIT_BYTES: usize = 16;
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Mapped at once but touched as needed. Mapping less at a time would run into the kernel's limit on mappings.
const REGION_BYTES: usize = 32 << 20;
const REGION_UNITS: usize = REGION_BYTES / UNIT_BYTES;

/// A place in the arena. The first page is never given out, so 0 can mean "nowhere".
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Address(u32);

impl Address {
    pub const NONE: Address = Address(0);

    #[inline(always)]
    pub(crate) fn offset(self, bytes: usize) -> Address {
        Address(self.0 + (bytes / UNIT_BYTES) as u32)
    }

    #[inline(always)]
    fn split(self) -> (usize, usize) {
        (self.0 as usize / REGION_UNITS, self.0 as usize % REGION_UNITS * UNIT_BYTES)
    }
}

struct Region {
    map: MmapMut,
    /// The first huge-page boundary in `map`.
    start: usize,
}

#[derive(Default)]
pub struct Arena {
    regions: Vec<Region>,
    /// Bytes of the last region that have been given out.
    top: usize,
    /// Returned runs of pages, by their length.
    free: BTreeMap<usize, Vec<Address>>,
    /// Returned runs whose memory has also gone back to the system.
    trimmed: BTreeMap<usize, Vec<Address>>,
    used_bytes: usize,
}

impl Arena {
    /// Past this, a shard refuses new rows. The margin is for entries that were accepted but are not yet applied.
    pub const LIMIT_BYTES: usize = 60 << 30;

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// Takes a run of pages, with arbitrary contents.
    pub(crate) fn allocate(&mut self, pages: usize) -> Address {
        let bytes = pages * PAGE_BYTES;
        self.used_bytes += bytes;
        if let Some(address) =
            [&mut self.free, &mut self.trimmed].into_iter().find_map(|runs| runs.get_mut(&pages)?.pop())
        {
            return address;
        }
        if self.regions.is_empty() || self.top + bytes > REGION_BYTES {
            self.grow();
        }
        let units = (self.regions.len() - 1) * REGION_UNITS + self.top / UNIT_BYTES;
        self.top += bytes;
        Address(units.try_into().expect("writes are refused before the arena is full"))
    }

    fn grow(&mut self) {
        let map = MmapMut::map_anon(REGION_BYTES + HUGE_PAGE_BYTES).expect("the system has no memory left");
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
        let first = self.regions.is_empty();
        #[cfg(target_os = "linux")]
        {
            // A shard that stays small never pays for a huge page. Without them the rows are only slower to reach.
            let small = if first { start + HUGE_PAGE_BYTES } else { 0 };
            let _ = map.advise_range(memmap2::Advice::HugePage, small, map.len() - small);
        }
        self.regions.push(Region { map, start });
        self.top = if first { PAGE_BYTES } else { 0 };
    }

    pub(crate) fn release(&mut self, address: Address, pages: usize) {
        self.used_bytes -= pages * PAGE_BYTES;
        self.free.entry(pages).or_default().push(address);
    }

    /// Gives the memory of up to `most` released runs back to the system, and returns whether any are left.
    pub fn trim(&mut self, most: usize) -> bool {
        let Some(mut entry) = self.free.first_entry() else { return false };
        let (pages, runs) = (*entry.key(), entry.get_mut());
        let mut taken = runs.split_off(runs.len().saturating_sub(most));
        if runs.is_empty() {
            entry.remove();
        }
        taken.sort_unstable();
        let bytes = pages * PAGE_BYTES;
        for span in taken.chunk_by(|low, high| low.offset(bytes) == *high && low.split().0 == high.split().0) {
            let (region, offset) = span[0].split();
            let Region { map, start } = &mut self.regions[region];
            kernels::discard(map, *start + offset, span.len() * bytes);
        }
        self.trimmed.entry(pages).or_default().append(&mut taken);
        !self.free.is_empty()
    }

    #[inline(always)]
    pub(crate) fn get<T: bytemuck::Pod>(&self, address: Address, len: usize) -> &[T] {
        let (region, offset) = address.split();
        let Region { map, start } = &self.regions[region];
        bytemuck::cast_slice(&map[start + offset..][..len * size_of::<T>()])
    }

    #[inline(always)]
    pub(crate) fn get_mut<T: bytemuck::Pod>(&mut self, address: Address, len: usize) -> &mut [T] {
        let (region, offset) = address.split();
        let Region { map, start } = &mut self.regions[region];
        bytemuck::cast_slice_mut(&mut map[*start + offset..][..len * size_of::<T>()])
    }

    /// Starts loading `bytes` at `address` into the cache.
    #[inline(always)]
    pub(crate) fn prefetch(&self, address: Address, bytes: usize) {
        /// The processor follows a longer row by itself.
        const MOST_BYTES: usize = 512;
        let (region, offset) = address.split();
        let Some(Region { map, start }) = self.regions.get(region) else { return };
        let (mut line, end) = (offset & !63, offset + bytes.min(MOST_BYTES));
        while line < end {
            kernels::prefetch(map.as_ptr().wrapping_add(start + line));
            line += 64;
        }
    }
}
