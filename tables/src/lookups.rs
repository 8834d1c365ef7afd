//! A shard's recent lookups, side by side.
//!
//! The keys of a whole frame are looked up in one pass, and each later pass over their rows reads ahead in this list, so
//! memory keeps coming however short the pieces are. A push usually names the keys that were just pulled, and then
//! needs no lookup of its own.

use std::cell::RefCell;
use std::collections::VecDeque;

use crate::arena::Arena;
use crate::index::{Index, Slot};
use crate::kernels::{AHEAD, upcoming};
use crate::table::Table;

/// Past this many, a new list is begun, and the one before the last is forgotten.
const KEPT_SLOTS: usize = 1 << 16;
/// How many lookups a table remembers. That covers the frames of a few calls.
const KEPT_LOOKUPS: usize = 64;

#[derive(Default)]
pub struct Lookups {
    slots: Vec<Slot>,
    /// The list before, which may have the start of the pull that the present one has the end of.
    earlier: Vec<Slot>,
    /// How many slots came before the present list.
    passed: u64,
}

/// Keys to look up, with whatever their asker needs next.
pub struct Wanted<'a, T> {
    pub table: &'a Table,
    pub keys: &'a [u64],
    pub tag: T,
}

/// Where a table's last lookups are, the newest first.
#[derive(Default)]
pub(crate) struct RecentLookups(RefCell<VecDeque<Found>>);

#[derive(Clone, Copy)]
struct Found {
    /// The first key and the number of keys, by which a lookup is recognized.
    label: (u64, usize),
    /// How many slots came before it.
    start: u64,
}

impl RecentLookups {
    /// It has to be called when one of the table's rows is removed or moved.
    pub fn forget(&self) {
        self.0.borrow_mut().clear();
    }

    fn note(&self, keys: &[u64], start: u64) {
        let Some(&first) = keys.first() else { return };
        let (mut recent, label) = (self.0.borrow_mut(), (first, keys.len()));
        // A tensor is looked up by the same keys every time.
        recent.pop_front_if(|newest| newest.label == label);
        recent.truncate(KEPT_LOOKUPS - 1);
        recent.push_front(Found { label, start });
    }

    fn start_of(&self, keys: &[u64]) -> Option<u64> {
        let label = (*keys.first()?, keys.len());
        self.0.borrow().iter().find(|found| found.label == label).map(|found| found.start)
    }
}

impl Lookups {
    /// Looks up each table's keys, and returns their slots in that order.
    pub fn find<T>(&mut self, arena: &Arena, wanted: &[Wanted<'_, T>]) -> &[Slot] {
        if self.slots.len() >= KEPT_SLOTS {
            self.passed += self.slots.len() as u64;
            std::mem::swap(&mut self.slots, &mut self.earlier);
            self.slots.clear();
            self.slots.shrink_to(2 * KEPT_SLOTS);
        }
        let first = self.slots.len();
        for &Wanted { table, keys, .. } in wanted {
            table.recent.note(keys, self.passed + self.slots.len() as u64);
            table.locate(keys, &mut self.slots);
        }
        let slots = &mut self.slots[first..];
        resolve(arena, wanted, slots);
        slots.iter().take(AHEAD).for_each(|slot| arena.prefetch(slot.row, 1));
        slots
    }

    /// The same, for one table.
    pub fn find_in(&mut self, arena: &Arena, table: &Table, keys: &[u64]) -> &[Slot] {
        self.find(arena, &[Wanted { table, keys, tag: () }])
    }

    /// Where a recent lookup in `table` is that was most likely of `keys`: whether in the earlier list, and how far in.
    #[inline]
    pub(crate) fn recall(&self, table: &Table, keys: &[u64]) -> Option<(bool, usize)> {
        let start = table.recent.start_of(keys)?;
        let is_earlier = start < self.passed;
        let list_start = self.passed - if is_earlier { self.earlier.len() as u64 } else { 0 };
        Some((is_earlier, start.checked_sub(list_start)? as usize))
    }

    #[inline]
    fn list(&self, is_earlier: bool) -> &[Slot] {
        if is_earlier { &self.earlier } else { &self.slots }
    }

    /// A slot for each of `keys`, and then those that were looked up next. They are from a recent lookup if there is one
    /// that `is_useful`, so a slot counts only if it has the right key, and a row.
    #[inline]
    pub(crate) fn hints(
        &mut self,
        arena: &Arena,
        table: &Table,
        keys: &[u64],
        is_useful: impl FnOnce(&[Slot]) -> bool,
    ) -> &mut [Slot] {
        let recalled = self
            .recall(table, keys)
            .filter(|&(is_earlier, first)| is_useful(&self.list(is_earlier)[first..][..keys.len()]));
        let (is_earlier, first) = recalled.unwrap_or_else(|| {
            self.find_in(arena, table, keys);
            (false, self.slots.len() - keys.len())
        });
        if is_earlier { &mut self.earlier[first..] } else { &mut self.slots[first..] }
    }
}

/// Gives each of the located `slots`, which are of `wanted`'s keys, its row.
#[inline]
fn resolve<T>(arena: &Arena, wanted: &[Wanted<'_, T>], slots: &mut [Slot]) {
    let (mut displaced, mut count) = (vec![0u32; slots.len()], 0);
    slots.iter().take(AHEAD).for_each(|slot| arena.prefetch(slot.row, 1));
    for at in 0..slots.len() {
        arena.read_ahead(slots, at, 1);
        displaced[count] = at as u32;
        count += usize::from(!Index::resolve_in_bucket(arena, &mut slots[at]));
    }
    // The few that are past their bucket get a pass of their own, so that their cache misses overlap too.
    let (displaced, mut table, mut start) = (&displaced[..count], 0, 0);
    displaced.iter().take(AHEAD / 2).for_each(|&at| arena.prefetch(slots[at as usize].row, 2));
    for (place, &at) in displaced.iter().enumerate() {
        upcoming(displaced, place, AHEAD / 2)
            .into_iter()
            .flatten()
            .for_each(|&at| arena.prefetch(slots[at as usize].row, 2));
        while start + wanted[table].keys.len() <= at as usize {
            (start, table) = (start + wanted[table].keys.len(), table + 1);
        }
        let (table, slot) = (wanted[table].table, &mut slots[at as usize]);
        table.rows(table.partitioner()(slot.key)).into_iter().for_each(|rows| rows.index.resolve(arena, slot));
    }
}
