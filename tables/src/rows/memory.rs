//! How much of the arena a table's rows take, how much more a write would take, and giving back what removed rows leave.

use paramesh_messages::Layout;

use super::{Rows, stride};
use crate::arena::{Address, Arena, PAGE_BYTES};
use crate::index::Index;
use crate::lookups::Found;

impl Rows {
    /// The length of the runs of pages that hold rows of this layout: the shortest that wastes little.
    pub fn extent_pages(layout: &Layout) -> usize {
        let wastes_little = |pages: &usize| pages * PAGE_BYTES % stride(layout) * 32 <= pages * PAGE_BYTES;
        (1..).find(wastes_little).expect("a large enough extent wastes little")
    }

    fn rows_in_extent(&self) -> usize {
        self.extent_pages * PAGE_BYTES / stride(&self.layout)
    }

    /// What a new copy of the table takes if it has `len` rows.
    pub fn bytes_for(&self, len: usize) -> usize {
        if len == 0 {
            return 0;
        }
        (len.div_ceil(self.rows_in_extent()) * self.extent_pages + Index::pages_for(len)) * PAGE_BYTES
    }

    /// How many more bytes it takes to store `new_rows` further rows. It is 0 only if removed rows have left places for
    /// all of them, so that a full server refuses new rows alike in every partition.
    #[inline]
    pub fn growth_bytes(&self, new_rows: usize) -> usize {
        let (stride, extent_bytes) = (stride(&self.layout), self.extent_pages * PAGE_BYTES);
        let row_bytes = new_rows.saturating_sub(self.vacant.len()) * stride;
        let extents = match (self.extent_used_bytes + row_bytes).saturating_sub(extent_bytes) {
            0 => 0,
            beyond if beyond <= extent_bytes - stride => 1,
            beyond => beyond.div_ceil(stride).div_ceil(self.rows_in_extent()),
        };
        (extents * extent_bytes + self.index.growth_pages(new_rows) * PAGE_BYTES).max(row_bytes)
    }

    /// Gives back the pages that removed and expired rows have left, if at least one place in `one_in` is vacant. Rows
    /// move for that, which changes nothing that can be read. Returns how many places it went over.
    pub fn compact(&mut self, arena: &mut Arena, one_in: usize) -> usize {
        let places = self.len() + self.vacant.len();
        if self.vacant.is_empty() || self.vacant.len() * one_in < places {
            return 0;
        }
        let kept = self.len().div_ceil(self.rows_in_extent());
        if kept == self.extents.len() {
            return 0;
        }
        let (words, extent_bytes) = (self.layout.words, self.extent_pages * PAGE_BYTES);
        let mut emptied = self.extents.split_off(kept);
        emptied.sort_unstable();
        let is_emptied = |row: Address| {
            let after = emptied.partition_point(|&extent| extent <= row);
            after > 0 && row < emptied[after - 1].offset(extent_bytes)
        };
        self.vacant.retain(|&row| !is_emptied(row));
        let mut moved = vec![0f32; words];
        self.index.relocate_rows(arena, |arena, row| {
            if !is_emptied(row) {
                return row;
            }
            let place = self.vacant.pop().expect("the extents that are kept have a place for every row");
            moved.copy_from_slice(arena.get(row, words));
            arena.get_mut(place, words).copy_from_slice(&moved);
            place
        });
        emptied.into_iter().for_each(|extent| arena.release(extent, self.extent_pages));
        self.extent_used_bytes = extent_bytes;
        self.vacant.shrink_to_fit();
        self.index.shrink(arena);
        self.found.set(Found::default());
        places
    }
}
