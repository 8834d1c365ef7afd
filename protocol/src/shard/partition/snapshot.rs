//! Snapshots: a partition's rows as of one log position, read out in slices while writes go on.
//! They serve repair, scaling and checkpoints alike.
//!
//! Taking one starts a new generation of stamps. A row with a later stamp has changed since, and its old value, if the
//! snapshot still needed it, was copied out first.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use paramesh_formats::checkpoint::BlockKind;
use paramesh_messages::{Argument, Blob, Layout, SaveId, Section, SectionWriter, ShardId, Step, TableId};
use paramesh_tables::{Arena, Counter, Rows, Slot, copy_row};
use serde::{Deserialize, Serialize};

use super::ShardStore;
use crate::probe::{Branch, Bug, planted, reached};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SnapshotUse {
    Copy(ShardId),
    Checkpoint,
}

pub struct Snapshot {
    pub reader: SnapshotUse,
    /// The stamps of the rows that belong in it. A delta leaves out the old ones.
    stamps: RangeInclusive<u32>,
    /// Rows that had expired by this step are left out.
    pub now: Step,
    /// As they were, and not yet written.
    counters: Vec<(TableId, Box<Counter>)>,
    /// Those not yet scanned to their end, in order.
    tables: VecDeque<TableId>,
    /// How far the first of them is scanned.
    position: u64,
    ready: Vec<(BlockKind, Blob)>,
    ready_bytes: usize,
}

impl Snapshot {
    pub fn new(reader: SnapshotUse, stamps: RangeInclusive<u32>, now: Step, tables: &[Rows]) -> Snapshot {
        // A new copy needs its counters before its first entry, so they travel with its records.
        let counters = tables.iter().filter(|_| reader == SnapshotUse::Checkpoint);
        let counters = counters.filter_map(|rows| Some((rows.def().id, rows.counter.clone()?))).collect();
        let tables = tables.iter().filter(|rows| !rows.is_empty()).map(|rows| rows.def().id).collect();
        Snapshot { reader, stamps, now, counters, tables, position: 0, ready: Vec::new(), ready_bytes: 0 }
    }

    pub fn is_scanned(&self) -> bool {
        self.counters.is_empty() && self.tables.is_empty()
    }

    pub fn ready_bytes(&self) -> usize {
        self.ready_bytes
    }

    pub fn take_ready(&mut self) -> Vec<(BlockKind, Blob)> {
        self.ready_bytes = 0;
        std::mem::take(&mut self.ready)
    }

    /// Adds a block that has only keys.
    pub fn add(&mut self, kind: BlockKind, table: TableId, argument: Argument, keys: &[u64]) {
        self.add_blob(kind, Section { table, width: 0, argument, keys, values: &[] }.to_blob());
    }

    fn add_blob(&mut self, kind: BlockKind, blob: Blob) {
        self.ready_bytes += blob.len();
        self.ready.push((kind, blob));
    }

    /// Adds those of `slots` that belong in it. Returns whether there were any.
    fn add_rows(&mut self, rows: &Rows, arena: &Arena, mut slots: Vec<Slot>) -> bool {
        slots.retain(|slot| self.stamps.contains(&slot.stamp));
        rows.retain_live(arena, &mut slots, self.now);
        if slots.is_empty() {
            return false;
        }
        let (Layout { weight_words, state_words, words, .. }, stamped) =
            (*rows.layout(), self.reader != SnapshotUse::Checkpoint);
        let width = words + usize::from(stamped);
        let mut writer = SectionWriter::new(Section::size(slots.len(), width));
        let (keys, values) = writer.add_empty(rows.def().id, Argument::NONE, slots.len(), width);
        let places = keys.iter_mut().zip(values.chunks_exact_mut(width));
        for ((key, values), (slot, row)) in places.zip(slots.iter().zip(rows.stored(arena, &slots))) {
            *key = slot.key;
            copy_row(&mut values[..words], row);
            if stamped {
                values[words] = f32::from_bits(slot.stamp);
            }
            if stamped && planted(Bug::MoveWithoutOptimizerState) {
                values[weight_words..][..state_words].fill(0.0);
            }
        }
        self.add_blob(BlockKind::Rows, writer.finish());
        true
    }

    /// Copies out those of `keys` that the snapshot still needs. They are about to change.
    pub fn preserve(&mut self, rows: &Rows, keys: &[u64], store: &mut ShardStore) {
        let Ok(place) = self.tables.binary_search(&rows.def().id) else { return };
        if planted(Bug::NoCopyBeforeWrite) {
            return;
        }
        let from = if place == 0 { self.position } else { 0 };
        let slots = store.lookups.find_in(&store.arena, rows, keys).iter().copied();
        let slots = slots.filter(|slot| slot.has_row() && rows.position(slot.key) >= from).collect();
        if self.add_rows(rows, &store.arena, slots) {
            reached(Branch::CopyBeforeWrite);
        }
    }

    /// Goes over about `bytes` of rows, or one table's counter.
    pub fn scan(&mut self, tables: &[Rows], arena: &Arena, mut bytes: usize) {
        if let Some((table, counter)) = self.counters.pop() {
            return counter
                .periods()
                .iter()
                .zip(0..)
                .for_each(|(counts, at)| self.add(BlockKind::Counts, table, Argument::from_period(at), counts));
        }
        while bytes > 0
            && let Some(&table) = self.tables.front()
        {
            let mut next = None;
            if let Ok(position) = tables.binary_search_by_key(&table, |rows| rows.def().id) {
                let rows = &tables[position];
                let row_bytes = 12 + 4 * rows.layout().words;
                // A little less than asked for, so that a slice seldom needs the next size of buffer.
                let count = (bytes - bytes / 8).div_ceil(row_bytes);
                let slots;
                (slots, next) = rows.scan(arena, self.position, count);
                self.add_rows(rows, arena, slots);
                bytes = if next.is_some() { 0 } else { bytes.saturating_sub((rows.len() + 1) * row_bytes) };
            }
            self.position = next.unwrap_or(0);
            if next.is_none() {
                self.tables.pop_front();
            }
        }
    }
}

/// What a partition remembers so that its next checkpoint can be a delta.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct History {
    /// The stamp of rows that change now. Rows loaded from a checkpoint have 0, and so does all before the first snapshot.
    pub generation: u32,
    /// The last save order that it was cut for.
    pub last_order: SaveId,
    /// The orders that a delta may build on, each with the last generation in it.
    bases: Vec<(SaveId, u32)>,
    /// Keys removed since the oldest base.
    removed: Vec<(TableId, u64, u32)>,
}

impl History {
    /// Ends the present generation, and returns it.
    pub fn close_generation(&mut self) -> u32 {
        self.generation += 1;
        self.generation - 1
    }

    pub fn note_removed(&mut self, table: TableId, key: u64, limit: usize) {
        if self.removed.len() >= limit {
            reached(Branch::RemovedKeysForgotten);
            (self.bases, self.removed) = (Vec::new(), Vec::new());
        } else if !self.bases.is_empty() {
            self.removed.push((table, key, self.generation));
        }
    }

    /// Cuts a checkpoint. Returns the stamps of its rows, which start above 0 in a delta.
    pub fn cut(&mut self, order: SaveId, base: Option<SaveId>) -> RangeInclusive<u32> {
        self.bases.retain(|&(id, _)| Some(id) == base);
        let first = self.bases.first().map_or(0, |&(_, generation)| generation + 1);
        self.removed.retain(|&(.., generation)| first > 0 && generation >= first);
        let last = self.close_generation();
        self.bases.push((order, last));
        self.last_order = order;
        first..=last
    }

    pub fn removed_from(&self, table: TableId) -> Vec<u64> {
        self.removed.iter().filter(|removed| removed.0 == table).map(|removed| removed.1).collect()
    }
}
