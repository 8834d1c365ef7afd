//! The plans of a worker's last few calls, because a push usually names the keys that were just pulled.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use paramesh_messages::{Groups, TableDef, TableId};

use super::Plan;

const KEPT_PLANS: usize = 4;
/// A smaller call is quick to plan, and a larger one would take much memory to remember.
const KEPT_KEYS: std::ops::Range<usize> = 32..1 << 20;

#[derive(Default)]
pub struct PlanCache(Mutex<VecDeque<Remembered>>);

struct Remembered {
    groups: Arc<Groups>,
    parts: Vec<(TableId, Vec<u64>)>,
    plan: Arc<Plan>,
}

impl PlanCache {
    /// The plan of a call for these keys of these tables.
    pub fn get(&self, parts: &[(&TableDef, &[u64])], groups: &Arc<Groups>, frame_bytes: usize) -> Arc<Plan> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = || parts.iter().map(|&(def, keys)| (def.id, keys));
        let matches = |known: &&Remembered| {
            Arc::ptr_eq(&known.groups, groups)
                && known.parts.len() == parts.len()
                && known
                    .parts
                    .iter()
                    .zip(wanted())
                    .all(|((table, keys), wanted)| *table == wanted.0 && keys == wanted.1)
        };
        if let Some(known) = lock().iter().find(matches) {
            return known.plan.clone();
        }
        let tables: Vec<_> = parts.iter().map(|&(def, keys)| (&def.declared, keys)).collect();
        let plan = Arc::new(Plan::new(&tables, groups, frame_bytes));
        if KEPT_KEYS.contains(&wanted().map(|(_, keys)| keys.len()).sum()) {
            let parts = wanted().map(|(table, keys)| (table, keys.to_vec())).collect();
            let mut known = lock();
            known.truncate(KEPT_PLANS - 1);
            known.push_front(Remembered { groups: groups.clone(), parts, plan: plan.clone() });
        }
        plan
    }
}
