//! The ways in which rows change.

use paramesh_messages::{Dtype, Layout, Optimizer, Step};

use super::{Rows, stride};
use crate::arena::{Address, Arena, PAGE_BYTES};
use crate::index::Slot;
use crate::kernels::{self, AHEAD, Update, Vectors, bf16};
use crate::lookups::{Found, Lookups};

/// What a write needs besides its rows.
pub struct Writer<'a> {
    pub arena: &'a mut Arena,
    pub lookups: &'a mut Lookups,
    /// The snapshot generation that changed rows get.
    pub stamp: u32,
    /// How many steps are finished.
    pub now: Step,
    /// The step that the write is part of, from which a `ttl` counts. It is at least `now`.
    pub step: Step,
}

#[derive(Clone, Copy, PartialEq)]
enum Claim {
    /// A missing row has to be admitted first.
    Push,
    Assign,
    /// It does not renew a row's `ttl`.
    Rewrite,
}

impl Rows {
    /// Stores the missing rows of `keys`, and stamps all. Returns their slots, and then those that are wanted next.
    #[inline]
    fn claim<'a>(&mut self, writer: Writer<'a>, keys: &[u64], claim: Claim) -> (&'a mut Arena, &'a [Slot]) {
        let Writer { arena, lookups, stamp, now, step } = writer;
        let (slots, layout) = (lookups.hints(arena, self, keys), self.layout);
        let renews = layout.ttl.is_some() && claim != Claim::Rewrite;
        // One loop, so that keys are admitted in the same order whether or not their expired rows have been swept (SAME).
        for (at, &key) in keys.iter().enumerate() {
            if slots[at].key != key || slots[at].stamp != stamp || !slots[at].has_row() {
                slots[at] = Slot { key, row: self.claim_one(arena, key, stamp, step, claim), stamp };
            }
            if !renews || !slots[at].has_row() {
                continue;
            }
            arena.read_ahead(slots, at, self.lines.1.into());
            let words = arena.get_mut(slots[at].row, layout.words);
            if !layout.is_expired(words, now) {
                layout.set_written(words, step.max(layout.written(words)));
            } else if self.admit(key, claim) {
                self.initialize(key, step, words);
            } else {
                slots[at].row = Address::NONE;
            }
        }
        (arena, slots)
    }

    #[inline(never)]
    fn claim_one(&mut self, arena: &mut Arena, key: u64, stamp: u32, step: Step, claim: Claim) -> Address {
        let (position, slot) = self.index.probe(arena, key);
        if slot.row != Address::NONE {
            self.index.slot_mut(arena, position).stamp = stamp;
            return slot.row;
        }
        if !self.admit(key, claim) {
            return Address::NONE;
        }
        let row = self.allocate(arena);
        let later = self.vacant.iter().nth_back(AHEAD / 8).copied();
        arena.prefetch(later.unwrap_or(row.offset(AHEAD / 8 * stride(&self.layout))), self.lines.1.into());
        self.index.insert(arena, position, Slot { key, row, stamp });
        self.initialize(key, step, arena.get_mut(row, self.layout.words));
        row
    }

    fn admit(&mut self, key: u64, claim: Claim) -> bool {
        match &mut self.counter {
            Some(counter) if claim == Claim::Push => return counter.admit(key, self.def.declared.min_count),
            Some(counter) => counter.forget(key),
            None => {}
        }
        true
    }

    /// Takes room for a row.
    #[inline(always)]
    fn allocate(&mut self, arena: &mut Arena) -> Address {
        self.sweep.note_new_row();
        self.vacant.pop().unwrap_or_else(|| {
            let stride = stride(&self.layout);
            if self.extent_used_bytes + stride > self.extent_pages * PAGE_BYTES {
                self.extents.push(arena.allocate(self.extent_pages));
                self.extent_used_bytes = 0;
            }
            self.extent_used_bytes += stride;
            self.extents[self.extents.len() - 1].offset(self.extent_used_bytes - stride)
        })
    }

    fn initialize(&self, key: u64, step: Step, row: &mut [f32]) {
        let (weights, state) = row.split_at_mut(self.layout.weight_words);
        self.initializer.store(key, weights);
        state.fill(match self.def.declared.optimizer {
            Optimizer::Adagrad(adagrad) => adagrad.initial_accumulator_value as f32,
            Optimizer::RowwiseAdagrad(adagrad) => adagrad.initial_accumulator_value as f32,
            _ => 0.0,
        });
        if self.layout.ttl.is_some() {
            self.layout.set_written(row, step);
        }
    }

    /// Applies update number [`Rows::updates`]. Returns how many rows it left as they were, because their result would
    /// not have been finite.
    #[inline]
    pub fn push(&mut self, writer: Writer<'_>, keys: &[u64], gradients: &[f32], lr: f32) -> u64 {
        self.push_with(Vectors::best(), writer, keys, gradients, lr)
    }

    pub(crate) fn push_with(
        &mut self,
        vectors: Vectors,
        writer: Writer<'_>,
        keys: &[u64],
        gradients: &[f32],
        lr: f32,
    ) -> u64 {
        self.counter.iter_mut().for_each(|counter| counter.begin_push());
        let (arena, slots) = self.claim(writer, keys, Claim::Push);
        let (layout, lines, count) = (&self.layout, self.lines.1.into(), self.updates);
        kernels::update(vectors, &self.def.declared, arena, Update { layout, slots, lines, gradients, lr, count })
    }

    /// Overwrites the weights of `keys` and, if each has `floats` that are more than those, the optimizer's state.
    pub fn assign(&mut self, writer: Writer<'_>, keys: &[u64], values: &[f32], floats: usize) {
        let (arena, slots) = self.claim(writer, keys, Claim::Assign);
        let Layout { width, weight_words, dtype, .. } = self.layout;
        for (at, values) in values.chunks_exact(floats).enumerate() {
            arena.read_ahead(slots, at, self.lines.0.into());
            let (weights, state) =
                arena.get_mut(slots[at].row, weight_words + floats - width).split_at_mut(weight_words);
            match dtype {
                Dtype::Bf16 => bf16::store_nearest(&values[..width], weights),
                _ => weights.copy_from_slice(&values[..width]),
            }
            state.copy_from_slice(&values[width..]);
        }
    }

    /// Stores the results of operation number [`Rows::rewrites`], in rows that have not expired. Returns how many rows
    /// it left as they were, because their result is not finite.
    pub fn rewrite(&mut self, writer: Writer<'_>, keys: &[u64], weights: &[f32]) -> u64 {
        let (arena, slots) = self.claim(writer, keys, Claim::Rewrite);
        let (Layout { width, weight_words, dtype, .. }, mut skipped) = (self.layout, 0);
        for (slot, weights) in slots.iter().zip(weights.chunks_exact(width)) {
            let stored = arena.get_mut(slot.row, weight_words);
            match dtype {
                _ if !weights.iter().fold(true, |finite, weight| finite & weight.is_finite()) => skipped += 1,
                // Updates count upwards, so these never have their draws.
                Dtype::Bf16 => bf16::store_stochastic(weights, slot.key, !self.rewrites, stored),
                _ => stored.copy_from_slice(weights),
            }
        }
        skipped
    }

    /// Stores whole rows from a snapshot, unless they have expired. If each has one word more than a row, that is its stamp.
    pub fn load(&mut self, arena: &mut Arena, keys: &[u64], values: &[f32], words: usize, now: Step) {
        self.found.set(Found::default());
        self.sweep.note_loaded_rows();
        let layout = self.layout;
        if layout.ttl.is_some() {
            let expired = keys.iter().zip(values.chunks_exact(words)).filter(|(_, row)| layout.is_expired(row, now));
            expired.for_each(|(&key, _)| _ = self.remove(arena, key, now));
        }
        // The index keeps its size from here on, so that the keys stay where they were located.
        self.index.reserve(arena, self.len() + keys.len());
        let mut slots = Vec::with_capacity(keys.len());
        self.index.locate(keys, &mut slots);
        slots.iter().take(AHEAD).for_each(|slot| arena.prefetch(slot.row, 1));
        // A batch's rows are on their way while the index is worked on.
        for (batch, values) in values.chunks(AHEAD * words).enumerate() {
            let mut places = [Address::NONE; AHEAD];
            for ((at, row), place) in (batch * AHEAD..).zip(values.chunks_exact(words)).zip(&mut places) {
                arena.read_ahead(&slots, at, 1);
                if !layout.is_expired(row, now) {
                    *place = self.store(arena, slots[at], row.get(layout.words).map_or(0, |stamp| stamp.to_bits()));
                    arena.prefetch(*place, self.lines.1.into());
                    kernels::prefetch_row(row.as_ptr().cast(), 0, size_of_val(row));
                }
            }
            for (row, &place) in values.chunks_exact(words).zip(&places).filter(|(_, place)| **place != Address::NONE) {
                kernels::copy_row(arena.get_mut(place, layout.words), &row[..layout.words]);
            }
        }
    }

    /// Stamps a located key and returns its row, which has arbitrary contents if it is new.
    #[inline(always)]
    fn store(&mut self, arena: &mut Arena, located: Slot, stamp: u32) -> Address {
        let (place, mut row) = self.index.place_of(arena, located);
        if row == Address::NONE {
            row = self.allocate(arena);
        }
        self.index.put(arena, place, Slot { key: located.key, row, stamp });
        row
    }

    /// Returns whether the row was there.
    pub fn remove(&mut self, arena: &mut Arena, key: u64, now: Step) -> bool {
        self.found.set(Found::default());
        let Some(row) = self.index.remove(arena, key) else { return false };
        self.vacant.push(row);
        !self.layout.is_expired(arena.get(row, self.layout.words), now)
    }
}
