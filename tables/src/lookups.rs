//! A shard's recent lookups, side by side.
//!
//! The keys of a whole frame are looked up in one pass, and each later pass over their rows reads ahead in this list, so
//! memory keeps coming however short the pieces are. A push usually names the keys that were just pulled, and then
//! needs no lookup of its own.

use crate::arena::Arena;
use crate::index::{Index, Slot};
use crate::kernels::{AHEAD, upcoming};
use crate::rows::Rows;

/// Past this many, a new list is begun, and the one before the last is forgotten.
const KEPT_SLOTS: usize = 1 << 16;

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
    pub rows: &'a Rows,
    pub keys: &'a [u64],
    pub tag: T,
}

/// Where a table's last lookup is. It has to be reset when one of the table's rows is removed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Found {
    first: u64,
    len: usize,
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
        wanted.iter().take(AHEAD / 4).for_each(|first| first.rows.index.prefetch());
        for (at, &Wanted { rows, keys, .. }) in wanted.iter().enumerate() {
            // With many tables there are few keys for each, and its own fields are as far away as its rows.
            wanted.get(at + AHEAD / 2).inspect(|later| later.rows.prefetch());
            wanted.get(at + AHEAD / 4).inspect(|later| later.rows.index.prefetch());
            rows.found.set(Found { first: self.passed + self.slots.len() as u64, len: keys.len() });
            rows.index.locate(keys, &mut self.slots);
        }
        let slots = &mut self.slots[first..];
        resolve(arena, wanted, slots);
        slots.iter().take(AHEAD).for_each(|slot| arena.prefetch(slot.row, 1));
        slots
    }

    /// The same, for one table.
    pub fn find_in(&mut self, arena: &Arena, rows: &Rows, keys: &[u64]) -> &[Slot] {
        self.find(arena, &[Wanted { rows, keys, tag: () }])
    }

    /// Where the last lookup in `rows` is, if it was most likely of `keys`: whether in the earlier list, and how far in.
    #[inline]
    fn recall(&self, rows: &Rows, keys: &[u64]) -> Option<(bool, usize)> {
        let Found { first, len } = rows.found.get();
        let is_earlier = first < self.passed;
        let start = self.passed - if is_earlier { self.earlier.len() as u64 } else { 0 };
        let first = first.checked_sub(start).filter(|_| len == keys.len())? as usize;
        (self.list(is_earlier).get(first)?.key == *keys.first()?).then_some((is_earlier, first))
    }

    #[inline]
    fn list(&self, is_earlier: bool) -> &[Slot] {
        if is_earlier { &self.earlier } else { &self.slots }
    }

    /// Whether a write of `keys` will seldom need the index, to store a row or to give one `stamp`.
    #[inline]
    pub fn knows(&self, rows: &Rows, keys: &[u64], stamp: u32) -> bool {
        self.recall(rows, keys).is_some_and(|(is_earlier, first)| {
            let slots = self.list(is_earlier)[first..][..keys.len()].iter();
            8 * slots.filter(|slot| !slot.has_row() | (slot.stamp != stamp)).count() < keys.len()
        })
    }

    /// A slot for each of `keys`, and then those that were looked up next. They may be old: one counts only if it has
    /// the right key, and a row.
    #[inline]
    pub(crate) fn hints(&mut self, arena: &Arena, rows: &Rows, keys: &[u64]) -> &mut [Slot] {
        let (is_earlier, first) = self.recall(rows, keys).unwrap_or_else(|| {
            self.find_in(arena, rows, keys);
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
        wanted[table].rows.index.resolve(arena, &mut slots[at as usize]);
    }
}
