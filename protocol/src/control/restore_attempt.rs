//! One order to the shards to load a checkpoint: which tables the cluster has afterwards, and when all have loaded.

use std::collections::BTreeSet;
use std::sync::Arc;

use paramesh_formats::checkpoint::Manifest;
use paramesh_messages::{Declaration, Error, Health, RestoreOrder, Result, TableDef, TableId, TableList};

use super::facts::Facts;
use super::operation::Attempt;

/// The tables after a restore of the checkpoint at `url`, each with the id that it has in the checkpoint, if it is there.
///
/// A table that exists keeps its id, so that the workers' handles stay valid. One that does not match the checkpoint is
/// an error or, with `force`, is dropped. `define` gives an id to each table that only the checkpoint has.
pub fn tables_after(
    present: &TableList,
    manifest: &Manifest,
    url: &str,
    force: bool,
    mut define: impl FnMut(Declaration) -> Arc<TableDef>,
) -> Result<Vec<(Arc<TableDef>, Option<TableId>)>> {
    let mut tables = Vec::new();
    for def in present.iter() {
        let stored = manifest.tables.iter().find(|stored| stored.declared.name == def.declared.name);
        let problem = match stored {
            Some(stored) => stored.declared.conflict(&def.declared).map(|conflict| format!("there {conflict}")),
            None => def.declared.first_values.then(|| "it is not there, and its first values would be lost".into()),
        };
        match problem {
            None => tables.push((def.clone(), stored)),
            Some(_) if force => {}
            Some(problem) => {
                let table = &def.declared.name;
                return Err(Error::Refused(format!(
                    "table {table:?} does not match {url}: {problem}; restoring chosen tables, or only weights, warm-starts a changed model"
                )));
            }
        }
    }
    let matched: BTreeSet<_> = tables.iter().filter_map(|&(_, stored)| Some(stored?.id)).collect();
    let unmatched = manifest.tables.iter().filter(|stored| !matched.contains(&stored.id));
    tables.extend(unmatched.map(|stored| (define(stored.declared.clone()), Some(stored))));
    let tables = tables.into_iter().map(|(def, stored)| match stored {
        Some(stored) => (Arc::new(TableDef { salt: stored.salt, ..(*def).clone() }), Some(stored.id)),
        None => (def, None),
    });
    Ok(tables.collect())
}

/// `None` while the shards are loading. The order has to be given again if one of them has failed meanwhile.
pub fn outcome(facts: Facts<'_>, order: &RestoreOrder) -> Option<Attempt<()>> {
    let holders = order.partitions.iter().flat_map(|placement| placement.holders());
    let loaders: BTreeSet<_> = holders.map(|holder| holder.shard).collect();
    if loaders.iter().any(|&shard| facts.view.health(shard) != Health::Up) {
        return Some(Ok(None));
    }
    let loaded = facts
        .gather(&loaders, |report| report.loaded.as_ref().filter(|(id, _)| *id == order.id).map(|(_, result)| result));
    loaded.transpose().map(|loaded| loaded.map(|_| Some(())))
}

#[cfg(test)]
mod tests {
    use paramesh_formats::checkpoint::StoredTable;
    use paramesh_messages::Shape;

    use super::super::testing::manifest;
    use super::*;

    fn def(id: u32, name: &str, dim: usize) -> Arc<TableDef> {
        Arc::new(TableDef { id: TableId(id), salt: 0, declared: Declaration::new(name, Shape::Table { dim }) })
    }

    /// The checkpoint has tables 1 and 2. Returns each table's id afterwards, and the id that it has in the checkpoint.
    fn restore(present: &[Arc<TableDef>], force: bool) -> Result<Vec<(u32, Option<u32>)>> {
        let stored = |def: Arc<TableDef>| StoredTable { id: def.id, salt: 5, declared: def.declared.clone() };
        let manifest = Manifest { tables: [def(1, "users", 4), def(2, "items", 4)].map(stored).into(), ..manifest() };
        let mut new_ids = 20..;
        let define = |declared: Declaration| def(new_ids.next().unwrap(), &declared.name, 4);
        let tables = tables_after(&present.iter().cloned().collect(), &manifest, "url", force, define)?;
        Ok(tables.iter().map(|(def, stored)| (def.id.0, stored.map(|id| id.0))).collect())
    }

    #[test]
    fn tables_are_matched_by_name_and_keep_their_ids() {
        assert_eq!(
            restore(&[def(7, "items", 4), def(8, "new", 4)], false),
            Ok(vec![(7, Some(2)), (8, None), (20, Some(1))])
        );
    }

    #[test]
    fn a_table_that_does_not_match_is_refused_unless_the_restore_is_forced() {
        assert!(matches!(restore(&[def(7, "items", 8)], false), Err(Error::Refused(_))));
        assert_eq!(restore(&[def(7, "items", 8)], true), Ok(vec![(20, Some(1)), (21, Some(2))]));
    }
}
