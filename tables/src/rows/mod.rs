//! The rows of one table in one partition.

mod expiry;
mod memory;
#[cfg(test)]
pub(crate) mod tests;
mod writes;

use std::cell::Cell;
use std::sync::Arc;

use expiry::Sweep;
use paramesh_messages::{Dtype, Layout, Step, TableDef};
pub use writes::Writer;

use crate::arena::{self, Address, Arena, PAGE_BYTES, UNIT_BYTES};
use crate::counter::Counter;
use crate::index::{Index, Slot};
use crate::init::Initializer;
use crate::kernels::{self, AHEAD, bf16, unrolled};
use crate::lookups::Found;

/// Reading and writing take two passes, so that the memory of many rows is on its way at once: [`crate::Lookups`]
/// turns keys into slots, and the second pass uses them.
///
/// A row that has outlived its `ttl` is no row to any method that is told the step `now`, whether or not it has been swept.
#[repr(C, align(64))] // What every lookup needs comes first, in few cache lines.
pub struct Rows {
    pub(crate) index: Index,
    pub(crate) found: Cell<Found>,
    def: Arc<TableDef>,
    /// How many updates the table has had in this partition.
    pub updates: u64,
    layout: Layout,
    /// The cache lines of a row's weights, and of all of it.
    lines: (u8, u8),
    /// Only with a `min_count`.
    pub counter: Option<Box<Counter>>,
    /// How many operations on the whole table it has had.
    pub rewrites: u64,
    initializer: Initializer,
    /// Runs of pages that hold rows. The last is filled from its start.
    extents: Vec<Address>,
    extent_pages: usize,
    extent_used_bytes: usize,
    vacant: Vec<Address>,
    sweep: Sweep,
}

fn stride(layout: &Layout) -> usize {
    (layout.words * 4).next_multiple_of(UNIT_BYTES)
}

/// Fills `weights` from the start of a stored row.
#[inline(always)]
pub fn widen(dtype: Dtype, words: &[f32], weights: &mut [f32]) {
    match dtype {
        Dtype::Bf16 => bf16::widen(words, weights),
        _ => kernels::copy_row(weights, &words[..weights.len()]),
    }
}

/// The weight that is stored for an assigned `value`.
pub fn nearest(dtype: Dtype, mut value: f32) -> f32 {
    if dtype == Dtype::Bf16 {
        let mut word = [0.0];
        bf16::store_nearest(&[value], &mut word);
        bf16::widen(&word, std::slice::from_mut(&mut value));
    }
    value
}

impl Rows {
    /// `stagger` should differ between partitions: it varies when their indexes grow.
    pub fn new(def: Arc<TableDef>, stagger: u32) -> Rows {
        let layout = def.declared.layout();
        let stride = stride(&layout);
        let extent_pages = Rows::extent_pages(&layout);
        let lines = |words| arena::lines(4 * words, stride) as u8;
        Rows {
            index: Index::new(def.salt, stagger),
            found: Cell::default(),
            updates: 0,
            layout,
            lines: (lines(layout.weight_words), lines(layout.words)),
            counter: (def.declared.min_count > 1).then(Box::default),
            rewrites: 0,
            initializer: Initializer::new(&def.declared),
            extents: Vec::new(),
            extent_pages,
            extent_used_bytes: extent_pages * PAGE_BYTES,
            vacant: Vec::new(),
            sweep: Sweep::default(),
            def,
        }
    }

    /// Starts loading the fields that reads and writes need.
    #[inline(always)]
    pub fn prefetch(&self) {
        let start = std::ptr::from_ref(self).cast::<u8>();
        (0..3).for_each(|line| kernels::prefetch(start.wrapping_add(64 * line)));
    }

    #[inline]
    pub fn def(&self) -> &Arc<TableDef> {
        &self.def
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The rows in memory, which include expired ones that have not been swept.
    #[inline]
    pub fn len(&self) -> usize {
        self.index.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where `key` comes in the order of [`Rows::scan`].
    #[inline]
    pub fn position(&self, key: u64) -> u64 {
        self.index.hash(key)
    }

    /// Whether a slot that was just found has a row.
    #[inline]
    pub fn contains(&self, arena: &Arena, slot: Slot, now: Step) -> bool {
        slot.has_row() && !self.layout.is_expired(arena.get(slot.row, self.layout.words), now)
    }

    /// Fills `out` with weights as they are stored, from slots that were just found; those after them are wanted next.
    /// A missing row reads as its first value, or as zeros.
    pub fn read(&self, arena: &Arena, slots: &[Slot], now: Step, zeros: bool, out: &mut [f32]) {
        let (layout, lines) = (self.layout, self.lines.0.into());
        unrolled(
            layout.weight_words,
            #[inline(always)]
            |weight_words| {
                for (at, (slot, out)) in slots.iter().zip(out.chunks_exact_mut(weight_words)).enumerate() {
                    arena.read_ahead(slots, at, lines);
                    if layout.ttl.is_some() {
                        arena.read_ahead_at(slots, at, 4 * layout.words - 1);
                    }
                    if slot.has_row() && (layout.ttl.is_none() || self.contains(arena, *slot, now)) {
                        kernels::copy_row(out, arena.get(slot.row, weight_words));
                    } else {
                        self.read_missing(slot.key, zeros, out);
                    }
                }
            },
        );
    }

    #[inline(never)]
    fn read_missing(&self, key: u64, zeros: bool, out: &mut [f32]) {
        if zeros { out.fill(0.0) } else { self.initializer.store(key, out) }
    }

    /// About `count` slots from position `from` on, and the position to go on from, if there are more.
    pub fn scan(&self, arena: &Arena, from: u64, count: usize) -> (Vec<Slot>, Option<u64>) {
        let mut slots =
            Vec::with_capacity(self.len().min(count.saturating_add(count / 4)) + PAGE_BYTES / size_of::<Slot>());
        let next = self.index.scan(arena, from, count, &mut slots);
        (slots, next)
    }

    /// Leaves out those of `slots`, which all have a row in memory, whose row has expired.
    pub fn retain_live(&self, arena: &Arena, slots: &mut Vec<Slot>, now: Step) {
        if self.layout.ttl.is_some() {
            let rows = slots.iter().zip(self.stored(arena, slots));
            *slots = rows.filter(|(_, row)| !self.layout.is_expired(row, now)).map(|(slot, _)| *slot).collect();
        }
    }

    /// The rows of `slots`, as their [`Layout`] says.
    pub fn stored<'a>(&'a self, arena: &'a Arena, slots: &'a [Slot]) -> impl Iterator<Item = &'a [f32]> {
        let (lines, words) = (self.lines.1.into(), self.layout.words);
        slots.iter().take(AHEAD).for_each(|slot| arena.prefetch(slot.row, lines));
        slots.iter().enumerate().map(move |(at, slot)| {
            arena.read_ahead(slots, at, lines);
            arena.get(slot.row, words)
        })
    }

    /// Makes room for `len` rows in all. Loading rows in index order without it takes quadratic time.
    pub fn reserve(&mut self, arena: &mut Arena, len: usize) {
        self.index.reserve(arena, len);
    }

    /// Gives all its pages back.
    pub fn release(self, arena: &mut Arena) {
        self.extents.into_iter().for_each(|extent| arena.release(extent, self.extent_pages));
        self.index.release(arena);
    }
}
