//! What a partition answers without changing.

use paramesh_messages::wire::MAX_PIECE_BYTES;
use paramesh_messages::{Blob, Error, Query, Result, Section, SectionWriter, TableId, sections};
use paramesh_tables::{Address, Arena, Rows};

use super::{Partition, Store};

impl Partition {
    pub(super) fn rows(&self, table: TableId) -> Result<&Rows> {
        let position = self.records.config.position(table);
        position
            .map(|position| &self.tables[position])
            .ok_or_else(|| Error::Refused("the table has been dropped".into()))
    }

    /// Starts loading the index slots for the keys in `blob`.
    pub fn warm(&self, arena: &Arena, blob: &Blob) {
        for section in sections(blob) {
            match self.records.config.position(section.table).map(|position| &self.tables[position]) {
                Some(rows) if section.width == 0 => rows.warm(arena, section.keys),
                Some(rows) if !rows.def().declared.is_sync() => {
                    rows.warm_for_claim(arena, section.keys, self.records.history.generation);
                }
                _ => {}
            }
        }
    }

    fn find(&self, blob: &Blob, store: &mut Store) -> Result<()> {
        store.addresses.clear();
        for section in sections(blob) {
            self.rows(section.table)?.find(
                &store.arena,
                section.keys,
                self.records.history.generation,
                &mut store.addresses,
            );
        }
        Ok(())
    }

    /// How many of the keys in `blob` have no row.
    pub fn missing(&self, blob: &Blob, store: &mut Store) -> usize {
        let found = self.find(blob, store).map(|()| &store.addresses);
        found.map_or(0, |addresses| addresses.iter().filter(|&&address| address == Address::NONE).count())
    }

    /// The floats that [`Partition::read`] gives for `blob`.
    pub fn read_len(&self, blob: &Blob) -> Result<usize> {
        let lens = sections(blob).map(|section| Ok(section.keys.len() * self.rows(section.table)?.width()));
        match lens.sum::<Result<usize>>()? {
            len if 4 * len > MAX_PIECE_BYTES => Err(Error::Refused("the answer would be too large".into())),
            len => Ok(len),
        }
    }

    /// Copies the weights of the keys in `blob` to `out`, whose length is from [`Partition::read_len`].
    pub fn read(&self, blob: &Blob, store: &mut Store, mut out: &mut [f32]) -> Result<()> {
        self.find(blob, store)?;
        let mut addresses = &store.addresses[..];
        for Section { table, keys, argument, .. } in sections(blob) {
            let rows = self.rows(table)?;
            let (found, weights);
            (found, addresses) = addresses.split_at(keys.len());
            (weights, out) = out.split_at_mut(keys.len() * rows.width());
            rows.read(&store.arena, keys, found, argument == 1, weights);
        }
        Ok(())
    }

    /// Answers a query other than for rows, whose answers share a buffer.
    pub fn answer(&self, query: &Query, store: &mut Store) -> Result<Blob> {
        match query {
            Query::Rows(_) => unreachable!("rows are answered by `read`"),
            Query::Contains(blob) => {
                self.find(blob, store)?;
                Ok(Blob::copy_of(&store.addresses.iter().map(|&address| address != Address::NONE).collect::<Vec<_>>()))
            }
            Query::Count(table) => Ok(Blob::copy_of(&[self.rows(*table)?.len() as u64])),
            Query::Clock(rank) => Ok(Blob::copy_of(&[self.records.clocks.clock(*rank)])),
            &Query::Scan { table, from } => {
                let rows = self.rows(table)?;
                let (width, mut keys, mut weights) = (rows.width(), Vec::new(), Vec::new());
                let count = store.limits.frame_bytes.div_ceil(8 + 4 * width);
                let next = rows.scan(
                    &store.arena,
                    from,
                    count,
                    |_| true,
                    |row| {
                        keys.push(row.key);
                        weights.extend_from_slice(&row.values[..width]);
                    },
                );
                let mut writer = SectionWriter::new(Section::size(keys.len(), width) + Section::size(1, 0));
                writer.add(table, 0, &keys, width).copy_from_slice(&weights);
                writer.add(table, 0, next.as_slice(), 0);
                Ok(writer.finish())
            }
        }
    }
}
