//! A partition leaving as a snapshot, and arriving from one or from a checkpoint.

use std::sync::Arc;

use paramesh_formats::checkpoint::BlockKind;
use paramesh_messages::{
    Blob, Change, Config, PartitionId, Section, ShardId, Step, TableDef, TableId, Verb, mix, sections, wire,
};
use paramesh_tables::{Arena, Rows};
use serde::{Deserialize, Serialize};

use super::clocks::Clocks;
use super::pending_step::{HeldWrite, PendingStep};
use super::{Partition, Records, ShardStore, Snapshot, SnapshotUse};
use crate::probe::{Bug, planted};

/// All of a table but its rows.
#[derive(Serialize, Deserialize)]
struct TableCounts {
    updates: u64,
    rewrites: u64,
    counts: [Vec<u64>; 2],
}

impl TableCounts {
    fn of(rows: &Rows) -> TableCounts {
        let counts = rows.counter.as_ref().map(|counter| counter.periods()).unwrap_or_default();
        TableCounts { updates: rows.updates, rewrites: rows.rewrites, counts }
    }
}

impl Partition {
    /// Starts a snapshot for a new copy, just after a `Mark` was applied. Returns the records that go before its rows.
    pub fn begin_copy(&mut self, to: ShardId) -> Vec<u8> {
        let stamps = 0..=self.records.history.generation - 1;
        self.snapshots.push(Snapshot::new(SnapshotUse::Copy(to), stamps, self.now(), &self.tables));
        let mut records = self.records.clone();
        if planted(Bug::MoveWithoutMemberRecords) {
            records.clocks.forget_sequences();
        }
        let mut bytes = Vec::new();
        wire::encode(
            &(records, self.tables.iter().map(|rows| (rows.len(), TableCounts::of(rows))).collect::<Vec<_>>()),
            &mut bytes,
        );
        bytes
    }

    /// The partition that [`Partition::begin_copy`] described, as yet without rows, and the memory that those will take.
    /// It fails if the records cannot be read, or if `reserve` refuses that much memory.
    pub fn from_records(
        id: PartitionId,
        bytes: &[u8],
        store: &mut ShardStore,
        reserve: impl FnOnce(&mut ShardStore, usize) -> Result<(), String>,
    ) -> Result<(Partition, usize), String> {
        let (records, tables): (Records, Vec<(usize, TableCounts)>) =
            wire::decode::<_, { 1 << 36 }>(bytes).map_err(|error| error.to_string())?;
        records.config.check().map_err(|error| error.to_string())?;
        let mut partition = Partition::new(id);
        partition.set_tables(records.config.clone(), &mut store.arena);
        partition.records = records;
        let mut held = partition.records.pending_steps.values().flat_map(PendingStep::held);
        if !held.all(|held| partition.can_hold(held)) || tables.iter().any(|(len, _)| *len > u32::MAX as usize) {
            return Err("its records are out of range".into());
        }
        let sizes = partition.tables.iter().zip(&tables).map(|(rows, (len, _))| rows.bytes_for(*len));
        let needed = sizes.sum::<usize>();
        reserve(store, needed.saturating_add(partition.held_growth_bytes()))?;
        let (before, arena) = (store.arena.used_bytes(), &mut store.arena);
        for (rows, (len, TableCounts { updates, rewrites, counts })) in partition.tables.iter_mut().zip(tables) {
            rows.reserve(arena, len);
            (rows.updates, rows.rewrites) = (updates, rewrites);
            if let Some(counter) = &mut rows.counter {
                counts.iter().enumerate().for_each(|(period, counts)| counter.load(period, counts));
            }
        }
        Ok((partition, needed.saturating_sub(arena.used_bytes() - before)))
    }

    /// Whether a held write from a primary's records is one sound section, or is for a table that has since been dropped.
    fn can_hold(&self, held: &HeldWrite) -> bool {
        let Some(section) = sections(&held.blob).next() else { return false };
        let is_dropped = |table| self.rows(table).is_err();
        is_dropped(section.table)
            || matches!(held.verb, Verb::Whole(Change::Axpy(_, other)) if is_dropped(other))
            || self.check(held.verb, &held.blob).is_ok()
    }

    pub fn snapshot(&mut self, reader: SnapshotUse) -> Option<&mut Snapshot> {
        self.snapshots.iter_mut().find(|snapshot| snapshot.reader == reader)
    }

    pub fn end_snapshot(&mut self, reader: SnapshotUse) {
        self.snapshots.retain(|snapshot| snapshot.reader != reader);
    }

    /// Scans one more slice for `reader`.
    pub fn scan(&mut self, reader: SnapshotUse, bytes: usize, store: &mut ShardStore) {
        if let Some(snapshot) = self.snapshots.iter_mut().find(|snapshot| snapshot.reader == reader) {
            snapshot.scan(&self.tables, &store.arena, bytes);
        }
    }

    /// Takes in rows from a primary's snapshot.
    pub fn receive_rows(&mut self, blob: &Blob, arena: &mut Arena) {
        sections(blob).for_each(|section| self.load_block(BlockKind::Rows, &section, arena));
    }

    /// An empty partition at `step`, for a checkpoint's blocks to go into.
    pub fn for_checkpoint(id: PartitionId, step: Step, tables: Vec<Arc<TableDef>>, arena: &mut Arena) -> Partition {
        let mut partition = Partition::new(id);
        partition.records.clocks = Clocks::starting_at(step);
        partition.set_tables(Arc::new(Config { tables, ..Config::default() }), arena);
        partition
    }

    /// The memory that `more` further rows of a table would take.
    pub fn bytes_for(&self, table: TableId, more: usize) -> usize {
        self.rows(table).map_or(0, |rows| rows.bytes_for(more))
    }

    pub fn reserve(&mut self, table: TableId, more: usize, arena: &mut Arena) {
        if let Some(position) = self.records.config.position(table) {
            let rows = &mut self.tables[position];
            rows.reserve(arena, rows.len() + more);
        }
    }

    /// Blocks of tables that the partition does not have are passed over.
    pub fn load_block(&mut self, kind: BlockKind, section: &Section<'_>, arena: &mut Arena) {
        let Some(position) = self.records.config.position(section.table) else { return };
        let (now, rows) = (self.now(), &mut self.tables[position]);
        match (kind, section.keys) {
            (BlockKind::Rows, keys) if section.width >= rows.layout().words => {
                rows.load(arena, keys, section.values, section.width, now);
            }
            (BlockKind::Removed, keys) => keys.iter().for_each(|&key| _ = rows.remove(arena, key, 0)),
            (BlockKind::Progress, &[updates, rewrites, step, ..]) => {
                (rows.updates, rows.rewrites, self.records.saved_step) = (updates, rewrites, step);
            }
            (BlockKind::Counts, counts) if section.argument.period() < 2 => {
                rows.counter.iter_mut().for_each(|counter| counter.load(section.argument.period(), counts));
            }
            _ => {}
        }
    }

    /// A hash of the replicated state, which depends neither on where rows lie in memory nor on sweeps.
    pub fn digest(&self, arena: &Arena) -> u64 {
        let mut tallies: Vec<_> = self.tables.iter().map(TableCounts::of).collect();
        tallies.iter_mut().flat_map(|tallies| &mut tallies.counts).for_each(|counts| counts.sort_unstable());
        let mut bytes = Vec::new();
        wire::encode(&(&self.records, tallies), &mut bytes);
        let mut digest = u64::from(crc32fast::hash(&bytes));
        for rows in &self.tables {
            let (mut slots, _) = rows.scan(arena, 0, rows.len());
            rows.retain_live(arena, &mut slots, self.now());
            for (slot, row) in slots.iter().zip(rows.stored(arena, &slots)) {
                let start = mix(rows.position(slot.key) ^ u64::from(slot.stamp));
                digest =
                    digest.wrapping_add(row.iter().fold(start, |hash, word| mix(hash ^ u64::from(word.to_bits()))));
            }
        }
        digest
    }
}
