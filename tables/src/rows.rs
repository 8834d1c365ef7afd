//! The rows of one table in one partition.

use std::cell::RefCell;
use std::sync::Arc;

use paramesh_messages::{Optimizer, TableDef};

use crate::arena::{Address, Arena, PAGE_BYTES, UNIT_BYTES};
use crate::index::{Index, Slot};
use crate::init::Initializer;
use crate::kernels::{self, AHEAD, Update, Vectors};

/// Reading and writing take two passes, so that the memory of many rows is on its way at once: [`Rows::find`] or
/// [`Rows::claim`] turns keys into addresses, which hold until a row is removed, and the second pass uses them.
pub struct Rows {
    def: Arc<TableDef>,
    width: usize,
    row_len: usize,
    initializer: Initializer,
    index: Index,
    /// Runs of pages that hold rows. The last is filled from its start.
    extents: Vec<Address>,
    extent_pages: usize,
    extent_used_bytes: usize,
    vacant: Vec<Address>,
    found: RefCell<Found>,
}

/// The last lookup. A push usually names the keys that were just pulled, and then needs no lookup of its own.
#[derive(Default)]
struct Found {
    keys: Vec<u64>,
    stamp: u32,
    /// The rows that had that stamp already, and `Address::NONE` for the others.
    claimed: Vec<Address>,
}

impl Found {
    /// Fewer are as quickly looked up again, and more would take too much memory.
    const KEYS: std::ops::Range<usize> = 8..1024;

    fn begin(&mut self, keys: &[u64], stamp: u32) {
        keys.clone_into(&mut self.keys);
        self.stamp = stamp;
        self.claimed.clear();
    }

    #[inline]
    fn recall(&self, keys: &[u64], stamp: u32) -> Option<&[Address]> {
        (Found::KEYS.contains(&keys.len()) && self.stamp == stamp && self.keys == keys).then_some(&self.claimed)
    }
}

/// A stored row.
pub struct Row<'a> {
    pub key: u64,
    pub stamp: u32,
    /// The weights, then the optimizer's state.
    pub values: &'a [f32],
}

impl Rows {
    /// `stagger` should differ between partitions: it varies when their indexes grow.
    pub fn new(def: Arc<TableDef>, stagger: u32) -> Rows {
        let (width, row_len) = (def.declared.width(), def.declared.row_len());
        let stride = (row_len * 4).next_multiple_of(UNIT_BYTES);
        let wastes_little = |pages: &usize| pages * PAGE_BYTES % stride * 32 <= pages * PAGE_BYTES;
        let extent_pages = (1..).find(wastes_little).expect("a large enough extent wastes little");
        Rows {
            width,
            row_len,
            initializer: Initializer::new(&def.declared),
            index: Index::new(def.salt, stagger),
            extents: Vec::new(),
            extent_pages,
            extent_used_bytes: extent_pages * PAGE_BYTES,
            vacant: Vec::new(),
            found: RefCell::default(),
            def,
        }
    }

    #[inline]
    pub fn def(&self) -> &Arc<TableDef> {
        &self.def
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.width
    }

    #[inline]
    pub fn row_len(&self) -> usize {
        self.row_len
    }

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

    /// Starts loading the index slots that a lookup of `keys` begins with.
    #[inline]
    pub fn warm(&self, arena: &Arena, keys: &[u64]) {
        keys.iter().take(2 * AHEAD).for_each(|&key| self.index.prefetch(arena, key));
    }

    /// The same before a [`Rows::claim`], which may need no lookup.
    #[inline]
    pub fn warm_for_claim(&self, arena: &Arena, keys: &[u64], stamp: u32) {
        match self.found.borrow().recall(keys, stamp) {
            None => self.warm(arena, keys),
            Some(known) => {
                let unknown = keys.iter().zip(known).take(2 * AHEAD).filter(|(_, row)| **row == Address::NONE);
                unknown.for_each(|(&key, _)| self.index.prefetch(arena, key));
            }
        }
    }

    #[inline(always)]
    fn probe_ahead(&self, arena: &Arena, keys: &[u64], at: usize) -> (usize, Slot) {
        if let Some(&later) = keys.get(at + 2 * AHEAD) {
            self.index.prefetch(arena, later);
        }
        self.index.probe(arena, keys[at])
    }

    /// Appends each key's address, or `Address::NONE`, to `addresses`. `stamp` is the one that a claim would have now.
    pub fn find(&self, arena: &Arena, keys: &[u64], stamp: u32, addresses: &mut Vec<Address>) {
        let mut found = self.found.borrow_mut();
        let remember = Found::KEYS.contains(&keys.len());
        if remember {
            found.begin(keys, stamp);
        }
        for at in 0..keys.len() {
            let (_, slot) = self.probe_ahead(arena, keys, at);
            if at < AHEAD {
                arena.prefetch(slot.row, self.width * 4);
            }
            if remember {
                found.claimed.push(if slot.stamp == stamp { slot.row } else { Address::NONE });
            }
            addresses.push(slot.row);
        }
    }

    /// Like [`Rows::find`], for rows about to change: it stores the missing ones and stamps all.
    pub fn claim(&mut self, arena: &mut Arena, keys: &[u64], stamp: u32, addresses: &mut Vec<Address>) {
        let first = addresses.len();
        match self.found.get_mut().recall(keys, stamp) {
            Some(known) => addresses.extend_from_slice(known),
            None => addresses.resize(first + keys.len(), Address::NONE),
        }
        let addresses = &mut addresses[first..];
        for (at, &key) in keys.iter().enumerate() {
            if addresses.get(at + 2 * AHEAD) == Some(&Address::NONE) {
                self.index.prefetch(arena, keys[at + 2 * AHEAD]);
            }
            if addresses[at] == Address::NONE {
                let (position, slot) = self.index.probe(arena, key);
                addresses[at] = slot.row;
                if slot.row == Address::NONE {
                    addresses[at] = self.insert(arena, key, stamp);
                    self.initialize(key, arena.get_mut(addresses[at], self.row_len));
                } else if slot.stamp != stamp {
                    self.index.slot_mut(arena, position).stamp = stamp;
                }
            }
            if at < AHEAD {
                arena.prefetch(addresses[at], self.row_len * 4);
            }
        }
    }

    fn insert(&mut self, arena: &mut Arena, key: u64, stamp: u32) -> Address {
        let row = self.vacant.pop().unwrap_or_else(|| {
            let stride = (self.row_len * 4).next_multiple_of(UNIT_BYTES);
            if self.extent_used_bytes + stride > self.extent_pages * PAGE_BYTES {
                self.extents.push(arena.allocate(self.extent_pages));
                self.extent_used_bytes = 0;
            }
            self.extent_used_bytes += stride;
            self.extents[self.extents.len() - 1].offset(self.extent_used_bytes - stride)
        });
        self.index.insert(arena, Slot { key, row, stamp });
        row
    }

    fn initialize(&self, key: u64, row: &mut [f32]) {
        let (weights, state) = row.split_at_mut(self.width);
        self.initializer.fill(key, weights);
        state.fill(match self.def.declared.optimizer {
            Optimizer::Adagrad(adagrad) => adagrad.initial_accumulator_value as f32,
            Optimizer::RowwiseAdagrad(adagrad) => adagrad.initial_accumulator_value as f32,
            _ => 0.0,
        });
    }

    /// Copies out the weights of found rows. A missing row reads as its first value, or as zeros.
    pub fn read(&self, arena: &Arena, keys: &[u64], addresses: &[Address], zeros: bool, out: &mut [f32]) {
        for (at, (&address, out)) in addresses.iter().zip(out.chunks_exact_mut(self.width)).enumerate() {
            if let Some(&later) = addresses.get(at + AHEAD) {
                arena.prefetch(later, self.width * 4);
            }
            match address {
                Address::NONE if zeros => out.fill(0.0),
                Address::NONE => self.initializer.fill(keys[at], out),
                _ => kernels::copy_row(out, arena.get(address, self.width)),
            }
        }
    }

    /// Applies the table's `count`th update to claimed rows. Returns how many it left as they were, because their
    /// result would not have been finite.
    pub fn update(&self, arena: &mut Arena, addresses: &[Address], gradients: &[f32], lr: f32, count: u64) -> u64 {
        self.update_with(Vectors::best(), arena, Update { addresses, gradients, lr, count })
    }

    pub(crate) fn update_with(&self, vectors: Vectors, arena: &mut Arena, update: Update<'_>) -> u64 {
        kernels::update(vectors, &self.def.declared, self.width, arena, update)
    }

    /// Overwrites the first `width` floats of each claimed row.
    pub fn assign(&self, arena: &mut Arena, addresses: &[Address], values: &[f32], width: usize) {
        assert!(width <= self.row_len);
        for (&address, values) in addresses.iter().zip(values.chunks_exact(width)) {
            arena.get_mut(address, width).copy_from_slice(values);
        }
    }

    /// Stores whole rows from a snapshot. If `width` is one more than a row's length, each is followed by its stamp.
    pub fn load(&mut self, arena: &mut Arena, keys: &[u64], values: &[f32], width: usize) {
        self.found.get_mut().keys.clear();
        for (at, values) in values.chunks_exact(width).enumerate() {
            let stamp = values.get(self.row_len).map_or(0, |stamp| stamp.to_bits());
            let (position, mut slot) = self.probe_ahead(arena, keys, at);
            match slot.row {
                Address::NONE => slot.row = self.insert(arena, keys[at], stamp),
                _ => self.index.slot_mut(arena, position).stamp = stamp,
            }
            arena.get_mut(slot.row, self.row_len).copy_from_slice(&values[..self.row_len]);
        }
    }

    /// Makes room for `len` rows in all. Loading rows in index order without it takes quadratic time.
    pub fn reserve(&mut self, arena: &mut Arena, len: usize) {
        self.index.reserve(arena, len);
    }

    /// Returns whether the row was there.
    pub fn remove(&mut self, arena: &mut Arena, key: u64) -> bool {
        self.found.get_mut().keys.clear();
        self.index.remove(arena, key).map(|row| self.vacant.push(row)).is_some()
    }

    /// Visits those of `keys` that are stored and whose key and stamp are `wanted`.
    pub fn select(&self, arena: &Arena, keys: &[u64], wanted: impl Fn(u64, u32) -> bool, visit: impl FnMut(Row<'_>)) {
        let slots = (0..keys.len()).map(|at| self.probe_ahead(arena, keys, at).1);
        let slots: Vec<_> = slots.filter(|slot| slot.row != Address::NONE && wanted(slot.key, slot.stamp)).collect();
        self.visit(arena, &slots, visit);
    }

    /// Looks at about `count` rows from position `from` on, and visits those whose stamp is `wanted`.
    /// Returns the position to go on from, if there are more.
    pub fn scan(
        &self,
        arena: &Arena,
        from: u64,
        count: usize,
        wanted: impl Fn(u32) -> bool,
        visit: impl FnMut(Row<'_>),
    ) -> Option<u64> {
        let mut slots = Vec::new();
        let next = self.index.scan(arena, from, count, &mut slots);
        slots.retain(|slot| wanted(slot.stamp));
        self.visit(arena, &slots, visit);
        next
    }

    fn visit(&self, arena: &Arena, slots: &[Slot], mut visit: impl FnMut(Row<'_>)) {
        slots.iter().take(AHEAD).for_each(|slot| arena.prefetch(slot.row, self.row_len * 4));
        for (at, slot) in slots.iter().enumerate() {
            if let Some(later) = slots.get(at + AHEAD) {
                arena.prefetch(later.row, self.row_len * 4);
            }
            visit(Row { key: slot.key, stamp: slot.stamp, values: arena.get(slot.row, self.row_len) });
        }
    }

    /// Gives all its pages back.
    pub fn release(self, arena: &mut Arena) {
        self.extents.into_iter().for_each(|extent| arena.release(extent, self.extent_pages));
        self.index.release(arena);
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::collections::BTreeMap;

    use paramesh_messages::{Declaration, Init, Shape, TableId};

    use super::*;

    pub fn rows(dim: usize, optimizer: impl Into<Optimizer>) -> Rows {
        let declared = Declaration {
            optimizer: optimizer.into(),
            init: Init::Uniform { low: -1.0, high: 1.0 },
            ..Declaration::new("t", Shape::Table { dim })
        };
        Rows::new(Arc::new(TableDef { id: TableId(0), salt: 5, declared }), 0)
    }

    fn contents(rows: &Rows, arena: &Arena, count: usize) -> Vec<(u64, f32)> {
        let (mut found, mut from) = (Vec::new(), Some(0));
        while let Some(position) = from {
            from = rows.scan(arena, position, count, |_| true, |row| found.push((row.key, row.values[0])));
        }
        found.sort_by_key(|(key, _)| *key);
        found
    }

    #[test]
    fn rows_behave_as_a_map_through_growth_and_removal() {
        let mut random = fastrand::Rng::with_seed(2);
        let (mut arena, mut rows) = (Arena::default(), rows(3, Optimizer::default()));
        let mut model = BTreeMap::new();
        for round in 0..40_000u32 {
            let key = [0, u64::MAX, random.u64(..3000) << 32, random.u64(..3000)][random.usize(..4)];
            if random.u32(..40_000) < round {
                assert_eq!(rows.remove(&mut arena, key), model.remove(&key).is_some());
            } else {
                rows.load(&mut arena, &[key], &[round as f32; 3], 3);
                model.insert(key, round as f32);
            }
            if round % 2000 == 0 {
                assert_eq!(contents(&rows, &arena, random.usize(1..500)), Vec::from_iter(model.clone()));
            }
        }
        assert_eq!(rows.len(), model.len());
        rows.release(&mut arena);
        assert_eq!(arena.used_bytes(), 0);
    }

    #[test]
    fn a_scan_sees_each_old_row_once_while_the_index_grows() {
        let (mut arena, mut rows) = (Arena::default(), rows(1, Optimizer::default()));
        rows.claim(&mut arena, &Vec::from_iter(0..500), 0, &mut Vec::new());
        let (mut seen, mut from, mut fresh) = (Vec::new(), Some(0), 1000);
        while let Some(position) = from {
            from = rows.scan(&arena, position, 200, |stamp| stamp == 0, |row| seen.push(row.key));
            rows.claim(&mut arena, &Vec::from_iter(fresh..fresh + 100), 1, &mut Vec::new());
            fresh += 100;
        }
        seen.sort();
        assert_eq!(seen, Vec::from_iter(0..500));
    }

    #[test]
    fn a_claim_after_a_lookup_of_the_same_keys_notices_what_has_changed_since() {
        let (mut arena, mut rows, keys) = (Arena::default(), rows(1, Optimizer::default()), Vec::from_iter(0..20));
        rows.claim(&mut arena, &keys[..15], 0, &mut Vec::new());
        for (removed, looked_up_at, claimed_at) in [(None, 0, 0), (Some(3), 0, 0), (None, 0, 1), (None, 2, 2)] {
            rows.find(&arena, &keys, looked_up_at, &mut Vec::new());
            removed.map(|key| rows.remove(&mut arena, key));
            rows.claim(&mut arena, &keys, claimed_at, &mut Vec::new());
            let mut stamps = Vec::new();
            rows.select(&arena, &keys, |_, _| true, |row| stamps.push(row.stamp));
            assert_eq!(stamps, [claimed_at; 20]);
        }
    }

    #[test]
    fn trimming_leaves_other_rows_alone_and_its_pages_usable() {
        let mut arena = Arena::default();
        let [mut kept, mut dropped, mut later] = [100; 3].map(|dim| rows(dim, Optimizer::default()));
        for key in 0..2000 {
            kept.load(&mut arena, &[key], &[key as f32; 100], 100);
            dropped.load(&mut arena, &[key], &[-1.0; 100], 100);
        }
        dropped.release(&mut arena);
        while arena.trim(7) {}
        (0..2000).for_each(|key| later.load(&mut arena, &[key], &[key as f32; 100], 100));
        let expected = Vec::from_iter((0..2000).map(|key| (key, key as f32)));
        assert_eq!(contents(&kept, &arena, 64), expected);
        assert_eq!(contents(&later, &arena, 64), expected);
    }
}
