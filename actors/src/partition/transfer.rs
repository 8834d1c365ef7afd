//! A partition leaving as a snapshot, and arriving from one or from a checkpoint.

use std::sync::Arc;

use paramesh_messages::{Blob, Config, PartitionId, Section, ShardId, Step, TableDef, TableId, mix, sections, wire};
use paramesh_tables::Arena;

use super::clocks::Clocks;
use super::{Partition, Reader, Records, Snapshot, Store};
use crate::checkpoint::BlockKind;
use crate::probe::{Bug, planted};

impl Partition {
    /// Starts a snapshot for a new copy, just after a `Mark` was applied. Returns the records that go before its rows.
    pub fn begin_copy(&mut self, to: ShardId) -> Vec<u8> {
        self.snapshots.push(Snapshot::new(Reader::Copy(to), 0..=self.records.history.generation - 1, &self.tables));
        let mut records = self.records.clone();
        if planted(Bug::MoveWithoutMemberRecords) {
            records.clocks.forget_sequences();
        }
        let mut bytes = Vec::new();
        wire::encode(&(records, self.tables.iter().map(|rows| rows.len()).collect::<Vec<_>>()), &mut bytes);
        bytes
    }

    /// The partition that [`Partition::begin_copy`] described, as yet without rows.
    pub fn from_records(id: PartitionId, bytes: &[u8], arena: &mut Arena) -> Result<Partition, wire::WireError> {
        let (records, lens): (Records, Vec<usize>) = wire::decode::<_, { 1 << 36 }>(bytes)?;
        let mut partition = Partition::new(id);
        partition.set_tables(records.config.clone(), arena);
        partition.records = records;
        partition.tables.iter_mut().zip(lens).for_each(|(rows, len)| rows.reserve(arena, len));
        Ok(partition)
    }

    pub fn snapshot(&mut self, reader: Reader) -> Option<&mut Snapshot> {
        self.snapshots.iter_mut().find(|snapshot| snapshot.reader == reader)
    }

    pub fn end_snapshot(&mut self, reader: Reader) {
        self.snapshots.retain(|snapshot| snapshot.reader != reader);
    }

    /// Scans one more slice for `reader`.
    pub fn scan(&mut self, reader: Reader, bytes: usize, store: &mut Store) {
        if let Some(snapshot) = self.snapshots.iter_mut().find(|snapshot| snapshot.reader == reader) {
            snapshot.scan(&self.tables, &store.arena, bytes, &mut store.gathered);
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

    pub fn reserve(&mut self, table: TableId, len: usize, arena: &mut Arena) {
        if let Some(position) = self.records.config.position(table) {
            self.tables[position].reserve(arena, len);
        }
    }

    /// Blocks of tables that the partition does not have are passed over.
    pub fn load_block(&mut self, kind: BlockKind, section: &Section<'_>, arena: &mut Arena) {
        let Some(position) = self.records.config.position(section.table) else { return };
        let rows = &mut self.tables[position];
        match kind {
            BlockKind::Rows if section.width >= rows.row_len() => {
                rows.warm(arena, section.keys);
                rows.load(arena, section.keys, section.values, section.width);
            }
            BlockKind::Removed => section.keys.iter().for_each(|&key| _ = rows.remove(arena, key)),
            BlockKind::Updates => self.records.updates[position] = section.keys.first().copied().unwrap_or(0),
            _ => {}
        }
    }

    /// A hash of the replicated state, which does not depend on where rows lie in memory.
    pub fn digest(&self, arena: &Arena) -> u64 {
        let mut bytes = Vec::new();
        wire::encode(&self.records, &mut bytes);
        let mut digest = u64::from(crc32fast::hash(&bytes));
        for rows in &self.tables {
            rows.scan(
                arena,
                0,
                rows.len(),
                |_| true,
                |row| {
                    let start = mix(rows.position(row.key) ^ u64::from(row.stamp));
                    let hash = row.values.iter().fold(start, |hash, value| mix(hash ^ u64::from(value.to_bits())));
                    digest = digest.wrapping_add(hash);
                },
            );
        }
        digest
    }
}
