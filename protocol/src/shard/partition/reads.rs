//! What a partition answers without changing.

use std::ops::Range;

use paramesh_messages::wire::MAX_PIECE_BYTES;
use paramesh_messages::{
    Argument, Blob, Buffer, Declaration, Error, Query, ReadId, Result, Section, SectionWriter, Step, TableId, sections,
};
use paramesh_tables::{Rows, Wanted, widen};

use super::{Partition, ShardStore};

/// The pulls of one frame, from any partitions.
#[derive(Default)]
pub struct Pulled<'a> {
    wanted: Vec<Wanted<'a, RowsOut>>,
    /// The bytes of each answer.
    answers: Vec<(ReadId, Range<usize>)>,
    words: usize,
}

struct RowsOut {
    words: Range<usize>,
    now: Step,
    zeros: bool,
}

impl<'a> Pulled<'a> {
    pub fn bytes(&self) -> usize {
        4 * self.words
    }

    /// Refuses a pull whose answer would have more than `most_bytes`.
    pub fn add(&mut self, id: ReadId, partition: &'a Partition, blob: &'a Blob, most_bytes: usize) -> Result<()> {
        let (before, mut end) = (self.wanted.len(), self.words);
        let added = sections(blob).try_for_each(|Section { table, keys, argument, .. }| {
            let ((declared, rows), start) = (partition.table(table)?, end);
            end += keys.len() * declared.weight_words();
            self.wanted.push(Wanted {
                rows,
                keys,
                tag: RowsOut { words: start..end, now: partition.now(), zeros: argument.zeros_if_missing() },
            });
            match 4 * (end - self.words) {
                bytes if bytes > MAX_PIECE_BYTES => Err(Error::Refused("the answer would be too large".into())),
                bytes if bytes > most_bytes => Err(Error::Refused(format!(
                    "the server has no memory left for an answer of {bytes} bytes; pull fewer rows at a time"
                ))),
                _ => Ok(()),
            }
        });
        added.inspect_err(|_| self.wanted.truncate(before))?;
        self.answers.push((id, 4 * self.words..4 * end));
        self.words = end.next_multiple_of(2);
        Ok(())
    }

    pub fn fetch(self, store: &mut ShardStore, answers: &mut Vec<(ReadId, Result<Blob>)>) {
        if self.answers.is_empty() {
            return;
        }
        let (mut slots, mut buffer) = (store.lookups.find(&store.arena, &self.wanted), Buffer::new(self.bytes()));
        let out: &mut [f32] = bytemuck::cast_slice_mut(&mut buffer);
        for Wanted { rows, keys, tag: RowsOut { words, now, zeros } } in self.wanted {
            rows.read(&store.arena, slots, now, zeros, &mut out[words]);
            slots = &slots[keys.len()..];
        }
        let weights = buffer.freeze();
        answers.extend(self.answers.into_iter().map(|(id, bytes)| (id, Ok(weights.slice(bytes)))));
    }
}

impl Partition {
    #[inline]
    pub(super) fn rows(&self, table: TableId) -> Result<&Rows> {
        self.table(table).map(|(_, rows)| rows)
    }

    /// All partitions share the declaration, so it is in the cache when the rows' own fields are not.
    #[inline(always)]
    pub(super) fn table(&self, table: TableId) -> Result<(&Declaration, &Rows)> {
        match self.records.config.position(table) {
            Some(position) => Ok((&self.records.config.tables[position].declared, &self.tables[position])),
            None => Err(Error::Refused("the table has been dropped".into())),
        }
    }

    /// The most memory that writing the keys in `blob` adds, if all are new. It needs no lookup.
    #[inline]
    pub fn most_growth_bytes(&self, blob: &Blob) -> usize {
        sections(blob)
            .map(|section| self.rows(section.table).map_or(0, |rows| rows.growth_bytes(section.keys.len())))
            .sum()
    }

    /// The same, for those of the keys that are new.
    pub fn growth_bytes(&self, blob: &Blob, store: &mut ShardStore) -> usize {
        let growth = |Section { table, keys, .. }| {
            let Ok(rows) = self.rows(table) else { return 0 };
            let slots = store.lookups.find_in(&store.arena, rows, keys);
            rows.growth_bytes(slots.iter().filter(|slot| !slot.has_row()).count())
        };
        sections(blob).map(growth).sum()
    }

    /// Answers a query other than for rows.
    pub fn answer(&self, query: &Query, store: &mut ShardStore) -> Result<Blob> {
        match query {
            Query::Rows(_) => unreachable!("rows are answered by `Pulled`"),
            Query::Contains(blob) => {
                let mut found = Vec::new();
                for Section { table, keys, .. } in sections(blob) {
                    let rows = self.rows(table)?;
                    let slots = store.lookups.find_in(&store.arena, rows, keys);
                    found.extend(slots.iter().map(|&slot| rows.contains(&store.arena, slot, self.now())));
                }
                Ok(Blob::copy_of(&found))
            }
            Query::Reduce(reduction, blob) => Ok(Blob::copy_of(&[self.reduce(*reduction, blob, store)?])),
            Query::Refuse(error) => Err((**error).clone()),
            Query::Clock(rank) => Ok(Blob::copy_of(&[self.records.clocks.clock(*rank)])),
            &Query::Scan { table, from } => {
                let rows = self.rows(table)?;
                let (width, dtype) = (rows.layout().width, rows.layout().dtype);
                let (mut slots, next) = rows.scan(&store.arena, from, store.limits.frame_bytes.div_ceil(8 + 4 * width));
                rows.retain_live(&store.arena, &mut slots, self.now());
                let mut writer = SectionWriter::new(Section::size(slots.len(), width) + Section::size(1, 0));
                let (keys, weights) = writer.add_empty(table, Argument::NONE, slots.len(), width);
                keys.iter_mut().zip(&slots).for_each(|(key, slot)| *key = slot.key);
                let stored = rows.stored(&store.arena, &slots);
                weights.chunks_exact_mut(width).zip(stored).for_each(|(weights, row)| widen(dtype, row, weights));
                writer.add(table, Argument::NONE, next.as_slice(), 0);
                Ok(writer.finish())
            }
        }
    }
}
