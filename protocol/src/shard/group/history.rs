//! What a group remembers so that its next checkpoint can be a delta.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use paramesh_messages::{PartitionId, SaveId, TableId};
use serde::{Deserialize, Serialize};

use crate::probe::{Branch, reached};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct History {
    /// The stamp of rows that change now. Rows loaded from a checkpoint have 0, and so does all before the first snapshot.
    pub generation: u32,
    /// The last save order that it was cut for.
    pub last_order: SaveId,
    /// The orders that a delta may build on, each with the last generation in it.
    bases: Vec<(SaveId, u32)>,
    /// Keys removed since the oldest base, each with the generation in which it was. Copies that were split at different
    /// entries may differ in whether they have given these and the bases up.
    removed: Vec<(PartitionId, TableId, u64, u32)>,
}

impl History {
    /// Ends the present generation, and returns it.
    pub fn close_generation(&mut self) -> u32 {
        self.generation += 1;
        self.generation - 1
    }

    pub fn note_removed(&mut self, partition: PartitionId, table: TableId, key: u64, limit: usize) {
        if self.removed.len() >= limit {
            reached(Branch::RemovedKeysForgotten);
            (self.bases, self.removed) = (Vec::new(), Vec::new());
        } else if !self.bases.is_empty() {
            self.removed.push((partition, table, key, self.generation));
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

    /// The removed keys, by partition and table.
    pub fn removed(&self) -> BTreeMap<(PartitionId, TableId), Vec<u64>> {
        let mut keys = BTreeMap::<_, Vec<_>>::new();
        self.removed
            .iter()
            .for_each(|&(partition, table, key, _)| keys.entry((partition, table)).or_default().push(key));
        keys
    }

    /// Keeps the history of the partitions before `at`, and returns that of the others.
    pub fn split_off(&mut self, at: PartitionId) -> History {
        let removed = self.removed.extract_if(.., |&mut (partition, ..)| partition >= at).collect();
        History { removed, bases: self.bases.clone(), ..*self }
    }
}
