//! The list of a cluster's tables. A model may declare thousands, one after another, and each declaration makes a new
//! version of the list on every node. So versions share their memory, and only their differences travel.

use std::sync::Arc;

use serde::ser::SerializeSeq;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{TableDef, TableId};

const CHUNK_TABLES: usize = 64;

/// Tables in the order of their ids. It is sent and stored as a plain sequence.
#[derive(Debug, Clone, Default)]
pub struct TableList {
    /// None is empty.
    chunks: Vec<Arc<Vec<Arc<TableDef>>>>,
}

/// What turns one list into another.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TableChanges {
    pub removed: Vec<TableId>,
    pub added: Vec<Arc<TableDef>>,
}

impl TableList {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<TableDef>> + Clone {
        self.chunks.iter().flat_map(|chunk| chunk.iter())
    }

    pub fn len(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The chunk that has `id` or would get it, and the table's position in that chunk. There is none if `id` is the highest.
    fn find(&self, id: TableId) -> Option<(usize, Result<usize, usize>)> {
        let at = self.chunks.partition_point(|chunk| chunk[chunk.len() - 1].id < id);
        Some((at, self.chunks.get(at)?.binary_search_by_key(&id, |def| def.id)))
    }

    pub fn get(&self, id: TableId) -> Option<&Arc<TableDef>> {
        self.find(id).and_then(|(chunk, position)| Some(&self.chunks[chunk][position.ok()?]))
    }

    /// Adds a table, unless there is one with its id.
    pub fn insert(&mut self, def: Arc<TableDef>) {
        match (self.find(def.id), self.chunks.last_mut()) {
            (Some((_, Ok(_))), _) => {}
            (Some((chunk, Err(position))), _) => Arc::make_mut(&mut self.chunks[chunk]).insert(position, def),
            (None, Some(last)) if last.len() < CHUNK_TABLES => Arc::make_mut(last).push(def),
            (None, _) => self.chunks.push(Arc::new(vec![def])),
        }
    }

    pub fn remove(&mut self, id: TableId) {
        if let Some((chunk, Ok(position))) = self.find(id) {
            Arc::make_mut(&mut self.chunks[chunk]).remove(position);
            self.chunks.retain(|chunk| !chunk.is_empty());
        }
    }

    pub fn changes_since<'a>(&'a self, old: &'a TableList) -> TableChanges {
        let shared = self.chunks.iter().zip(&old.chunks).take_while(|(new, old)| Arc::ptr_eq(new, old)).count();
        let rest = |list: &'a TableList| list.chunks[shared..].iter().flat_map(|chunk| chunk.iter());
        let same = rest(self).zip(rest(old)).take_while(|(new, old)| Arc::ptr_eq(new, old)).count();
        let only_in = |list, other: &TableList| {
            let is_in_other =
                |def: &Arc<TableDef>| other.get(def.id).is_some_and(|known| Arc::ptr_eq(known, def) || known == def);
            Vec::from_iter(rest(list).skip(same).filter(|def| !is_in_other(def)).cloned())
        };
        TableChanges { removed: only_in(old, self).iter().map(|def| def.id).collect(), added: only_in(self, old) }
    }

    pub fn apply(&mut self, changes: &TableChanges) {
        changes.removed.iter().for_each(|&id| self.remove(id));
        changes.added.iter().for_each(|def| self.insert(def.clone()));
    }
}

impl PartialEq for TableList {
    fn eq(&self, other: &TableList) -> bool {
        let TableChanges { removed, added } = self.changes_since(other);
        removed.is_empty() && added.is_empty()
    }
}

impl FromIterator<Arc<TableDef>> for TableList {
    fn from_iter<I: IntoIterator<Item = Arc<TableDef>>>(defs: I) -> TableList {
        let mut list = TableList::default();
        defs.into_iter().for_each(|def| list.insert(def));
        list
    }
}

impl Serialize for TableList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut sequence = serializer.serialize_seq(Some(self.len()))?;
        self.iter().try_for_each(|def| sequence.serialize_element(def))?;
        sequence.end()
    }
}

impl<'de> Deserialize<'de> for TableList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<TableList, D::Error> {
        Vec::deserialize(deserializer).map(TableList::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::{Declaration, Shape};

    #[test]
    fn the_changes_between_two_versions_name_only_what_differs_and_turn_one_into_the_other() {
        let (mut random, mut list, mut ids) = (fastrand::Rng::with_seed(1), TableList::default(), BTreeSet::new());
        for round in 0..300 {
            let (mut old, old_ids) = (list.clone(), ids.clone());
            for _ in 0..random.usize(..6) {
                let id = TableId(random.u32(round..2 * round + 9));
                if random.u8(..3) == 0 {
                    list.remove(id);
                    ids.remove(&id);
                } else {
                    list.insert(Arc::new(TableDef {
                        id,
                        salt: 0,
                        declared: Declaration::new("t", Shape::Table { dim: 1 }),
                    }));
                    ids.insert(id);
                }
            }
            assert!(list.iter().map(|def| &def.id).eq(&ids) && ids.iter().all(|&id| list.get(id).is_some()));
            let changes = list.changes_since(&old);
            assert!(changes.removed.iter().eq(old_ids.difference(&ids)));
            assert!(changes.added.iter().map(|def| &def.id).eq(ids.difference(&old_ids)));
            old.apply(&changes);
            assert!(old.iter().eq(list.iter()));
        }
    }
}
