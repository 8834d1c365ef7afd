//! Operations on a partition's share of a whole table: a tensor's blocks, or a table's stored rows.
//! A second table is read as a pull would read it.

use paramesh_messages::{Blob, Change, Command, Dtype, Error, Op, Reduction, Result, TableId, Verb, Write, sections};
use paramesh_tables::{Accumulator, ExactSum, Rows, nearest, widen};

use super::{Partition, ShardStore, SnapshotUse};

/// Goes over the keys that an operation is about, a frame's worth at a time.
struct Batches<'a> {
    /// A tensor's, which need not be stored.
    blocks: &'a [u64],
    /// In a table's index.
    position: Option<u64>,
}

impl<'a> Batches<'a> {
    fn new(blocks: &'a [u64]) -> Self {
        Batches { blocks, position: blocks.is_empty().then_some(0) }
    }

    fn next(&mut self, partition: &Partition, rows: &Rows, store: &mut ShardStore) -> Option<Vec<u64>> {
        let row_bytes = 16 + 4 * rows.layout().width;
        let count = store.limits.frame_bytes.div_ceil(row_bytes);
        let keys: Vec<_> = if let Some(position) = self.position {
            let mut slots;
            (slots, self.position) = rows.scan(&store.arena, position, count);
            rows.retain_live(&store.arena, &mut slots, partition.now());
            slots.iter().map(|slot| slot.key).collect()
        } else {
            self.blocks.split_off(..count.min(self.blocks.len())).filter(|blocks| !blocks.is_empty())?.into()
        };
        store.spent_bytes += keys.len() * row_bytes;
        Some(keys)
    }
}

/// Zeroes what a tensor's last block has past its end.
fn clear_padding(rows: &Rows, keys: &[u64], weights: &mut [f32]) {
    let (Some(len), width) = (rows.def().declared.tensor_len(), rows.layout().width) else { return };
    for (&key, block) in keys.iter().zip(weights.chunks_exact_mut(width)) {
        block[len.saturating_sub(key.saturating_mul(width as u64)).min(width as u64) as usize..].fill(0.0);
    }
}

impl Partition {
    /// Whether applying `command` may take an operation on a whole table.
    pub fn may_be_slow(&self, command: &Command) -> bool {
        let mut held = self.records.pending_steps.values().flat_map(|pending| pending.held());
        matches!(command, Command::Write(Write { op: Op::Rows(Verb::Whole(_), _), .. }))
            || held.any(|held| matches!(held.verb, Verb::Whole(_)))
    }

    /// The second table of an operation on `rows`.
    pub(super) fn partner(&self, rows: &Rows, other: TableId) -> Result<&Rows> {
        let other = self.rows(other)?;
        let fits = other.def().declared.shape == rows.def().declared.shape;
        if fits { Ok(other) } else { Err(Error::Refused("the two tables have different shapes".into())) }
    }

    fn weights(&self, rows: &Rows, keys: &[u64], store: &mut ShardStore) -> Vec<f32> {
        let layout = rows.layout();
        let mut weights = vec![0.0; keys.len() * layout.weight_words];
        rows.read(&store.arena, store.lookups.find_in(&store.arena, rows, keys), self.now(), false, &mut weights);
        if layout.dtype != Dtype::F32 {
            let stored = std::mem::replace(&mut weights, vec![0.0; keys.len() * layout.width]);
            let rows = stored.chunks_exact(layout.weight_words).zip(weights.chunks_exact_mut(layout.width));
            rows.for_each(|(words, weights)| widen(layout.dtype, words, weights));
        }
        clear_padding(rows, keys, &mut weights);
        weights
    }

    pub(super) fn reduce(&self, reduction: Reduction, blob: &Blob, store: &mut ShardStore) -> Result<ExactSum> {
        let section = sections(blob).next().ok_or_else(|| Error::Refused("the query is malformed".into()))?;
        let (rows, mut batches, mut sum) =
            (self.rows(section.table)?, Batches::new(section.keys), Accumulator::default());
        if reduction == Reduction::Rows && rows.layout().ttl.is_none() {
            sum.add_count(rows.len());
            return Ok(sum.finish());
        }
        while let Some(keys) = batches.next(self, rows, store) {
            let mut weights = |rows| self.weights(rows, &keys, store).into_iter();
            match reduction {
                Reduction::Rows => sum.add_count(keys.len()),
                Reduction::NonZero => sum.add_count(weights(rows).filter(|&weight| weight != 0.0).count()),
                Reduction::Sum => weights(rows).for_each(|weight| sum.add_product(weight, 1.0)),
                Reduction::Dot(other) if other == section.table => {
                    weights(rows).for_each(|weight| sum.add_product(weight, weight));
                }
                Reduction::Dot(other) => {
                    let pairs = weights(rows).zip(weights(self.partner(rows, other)?));
                    pairs.for_each(|(left, right)| sum.add_product(left, right));
                }
            }
        }
        Ok(sum.finish())
    }

    pub(super) fn change_whole(&mut self, position: usize, change: Change, blocks: &[u64], store: &mut ShardStore) {
        let other =
            if let Change::Axpy(_, other) = change { self.records.config.position(other) } else { Some(position) };
        // It may have been dropped while the write was held.
        let Some(other) = other else { return };
        self.tables[position].rewrites += 1;
        let mut batches = Batches::new(blocks);
        while let Some(keys) = batches.next(self, &self.tables[position], store) {
            let mut weights = self.weights(&self.tables[position], &keys, store);
            match change {
                Change::Scale(factor) => weights.iter_mut().for_each(|weight| *weight *= factor),
                Change::Axpy(factor, _) => {
                    // A new copy does the same arithmetic, so it needs these rows by then too.
                    let copies =
                        self.snapshots.iter_mut().filter(|snapshot| snapshot.reader != SnapshotUse::Checkpoint);
                    copies.for_each(|snapshot| snapshot.preserve(&self.tables[other], &keys, store));
                    let added = self.weights(&self.tables[other], &keys, store);
                    weights.iter_mut().zip(added).for_each(|(weight, added)| *weight += factor * added);
                }
                Change::Fill(value) => weights.fill(nearest(self.tables[position].layout().dtype, value)),
            }
            clear_padding(&self.tables[position], &keys, &mut weights);
            self.preserve(position, &keys, store);
            let writer = self.writer(0, store);
            self.records.skipped_rows += self.tables[position].rewrite(writer, &keys, &weights);
        }
    }
}
