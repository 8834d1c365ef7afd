//! Snapshots: a partition's rows as of one log position, read out in slices while writes go on.
//! They serve repair, scaling and checkpoints alike.
//!
//! Taking one starts a new generation of stamps. A row with a later stamp has changed since, and its old value, if the
//! snapshot still needed it, was copied out first.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use paramesh_messages::{Blob, Epoch, Section, ShardId, TableId};
use paramesh_tables::{Arena, Row, Rows};
use serde::{Deserialize, Serialize};

use crate::checkpoint::BlockKind;
use crate::probe::{Branch, Bug, planted, reached};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Copy(ShardId),
    Checkpoint,
}

pub struct Snapshot {
    pub reader: Reader,
    /// The stamps of the rows that belong in it. A delta leaves out the old ones.
    stamps: RangeInclusive<u32>,
    /// Those not yet scanned to their end, in order.
    tables: VecDeque<TableId>,
    /// How far the first of them is scanned.
    position: u64,
    ready: Vec<(BlockKind, Blob)>,
    ready_bytes: usize,
}

/// Rows on their way into a section.
#[derive(Default)]
pub struct Gathered {
    keys: Vec<u64>,
    values: Vec<f32>,
}

impl Gathered {
    fn add(&mut self, reader: Reader, rows: &Rows, row: &Row<'_>) {
        self.keys.push(row.key);
        self.values.extend_from_slice(row.values);
        if let Reader::Copy(_) = reader {
            if planted(Bug::MoveWithoutOptimizerState) {
                let state = self.values.len() - (rows.row_len() - rows.width());
                self.values[state..].fill(0.0);
            }
            self.values.push(f32::from_bits(row.stamp));
        }
    }
}

impl Snapshot {
    pub fn new(reader: Reader, stamps: RangeInclusive<u32>, tables: &[Rows]) -> Snapshot {
        let tables = tables.iter().filter(|rows| !rows.is_empty()).map(|rows| rows.def().id).collect();
        Snapshot { reader, stamps, tables, position: 0, ready: Vec::new(), ready_bytes: 0 }
    }

    pub fn is_scanned(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn ready_bytes(&self) -> usize {
        self.ready_bytes
    }

    pub fn take_ready(&mut self) -> Vec<(BlockKind, Blob)> {
        self.ready_bytes = 0;
        std::mem::take(&mut self.ready)
    }

    pub fn add(&mut self, kind: BlockKind, table: TableId, keys: &[u64], values: &[f32]) {
        let width = values.len().checked_div(keys.len()).unwrap_or(0);
        let blob = Section { table, width, argument: 0, keys, values }.to_blob();
        self.ready_bytes += blob.len();
        self.ready.push((kind, blob));
    }

    fn add_rows(&mut self, table: TableId, gathered: &mut Gathered) {
        if !gathered.keys.is_empty() {
            self.add(BlockKind::Rows, table, &gathered.keys, &gathered.values);
            gathered.keys.clear();
            gathered.values.clear();
        }
    }

    /// Copies out those of `keys` that the snapshot still needs. They are about to change.
    pub fn preserve(&mut self, rows: &Rows, arena: &Arena, keys: &[u64], gathered: &mut Gathered) {
        let Ok(place) = self.tables.binary_search(&rows.def().id) else { return };
        if planted(Bug::NoCopyBeforeWrite) {
            return;
        }
        let from = if place == 0 { self.position } else { 0 };
        let needed = |key, stamp| self.stamps.contains(&stamp) && rows.position(key) >= from;
        rows.select(arena, keys, needed, |row| gathered.add(self.reader, rows, &row));
        if !gathered.keys.is_empty() {
            reached(Branch::CopyBeforeWrite);
        }
        self.add_rows(rows.def().id, gathered);
    }

    /// Goes over about `bytes` of rows.
    pub fn scan(&mut self, tables: &[Rows], arena: &Arena, mut bytes: usize, gathered: &mut Gathered) {
        while bytes > 0
            && let Some(&table) = self.tables.front()
        {
            let mut next = None;
            if let Ok(position) = tables.binary_search_by_key(&table, |rows| rows.def().id) {
                let rows = &tables[position];
                let row_bytes = 8 + 4 * rows.row_len();
                let count = bytes.div_ceil(row_bytes);
                let wanted = |stamp| self.stamps.contains(&stamp);
                next = rows.scan(arena, self.position, count, wanted, |row| gathered.add(self.reader, rows, &row));
                bytes = bytes.saturating_sub(count.min(rows.len() + 1) * row_bytes);
                self.add_rows(table, gathered);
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
    pub last_order: Epoch,
    /// The orders that a delta may build on, each with the last generation in it.
    bases: Vec<(Epoch, u32)>,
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
    pub fn cut(&mut self, order: Epoch, base: Option<Epoch>) -> RangeInclusive<u32> {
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
