//! The writes that synchronous tables hold for one step.

use paramesh_messages::{Blob, Pushed, Rank, SaveId, Section, TableId, Verb, inline, sections};
use paramesh_tables::merge;
use serde::{Deserialize, Serialize};

use crate::probe::{Branch, Bug, planted, reached};

/// Fewer pushes than this from a rank are not worth merging before the step ends.
const COMPACT_AFTER: usize = 8;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PendingStep {
    /// In order of arrival, which for one rank is the order of its sequence numbers.
    held: Vec<HeldWrite>,
    /// The tables pushed to in this step in any partition, each with the lowest rank that did and its learning rate.
    named: Vec<(TableId, Rank, f32)>,
    /// The checkpoint to cut after this step.
    pub cut: Option<SaveId>,
    pub bytes: usize,
    /// The most memory that applying its writes adds.
    pub growth_bytes: usize,
    compacted_bytes: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HeldWrite {
    table: TableId,
    rank: Rank,
    pub verb: Verb,
    /// One section.
    #[serde(with = "inline")]
    pub blob: Blob,
}

/// One table's update for a step. It has no gradient if no row of this partition was pushed to.
pub struct Gradient {
    pub table: TableId,
    pub lr: f32,
    pub sum: Option<Blob>,
}

fn section(blob: &Blob) -> Section<'_> {
    sections(blob).next().expect("held sections were checked on arrival")
}

fn sum<'a>(mut blobs: impl ExactSizeIterator<Item = &'a Blob>, divisor: u32) -> Blob {
    match blobs.len() {
        1 if divisor <= 1 => blobs.next().expect("there is one").clone(),
        _ => merge(&blobs.map(section).collect::<Vec<_>>(), divisor),
    }
}

impl PendingStep {
    pub fn hold(&mut self, table: TableId, rank: Rank, verb: Verb, blob: Blob) {
        self.bytes += blob.len();
        self.held.push(HeldWrite { table, rank, verb, blob });
        // Merging is a fold from the left, so when it happens does not change the bits.
        if self.held.len() >= COMPACT_AFTER && self.bytes > 2 * self.compacted_bytes {
            let before = self.held.len();
            self.compact();
            if self.held.len() < before {
                reached(Branch::HeldCompacted);
            }
        }
    }

    /// Leaves the other writes in rank order, and then one push for each table and rank.
    fn compact(&mut self) {
        let order = |held: &HeldWrite| match held.verb {
            Verb::Push if planted(Bug::SumInArrivalOrder) => (Some(held.table), Rank(0)),
            Verb::Push => (Some(held.table), held.rank),
            _ => (None, held.rank),
        };
        self.held.sort_by_key(order);
        let same_sum = |left: &HeldWrite, right: &HeldWrite| left.verb == Verb::Push && order(left) == order(right);
        if self.held.windows(2).any(|pair| same_sum(&pair[0], &pair[1])) {
            let merged =
                |run: &[HeldWrite]| HeldWrite { blob: sum(run.iter().map(|held| &held.blob), 1), ..run[0].clone() };
            self.held = self.held.chunk_by(same_sum).map(merged).collect();
            self.bytes = self.held.iter().map(|held| held.blob.len()).sum();
        }
        self.compacted_bytes = self.bytes;
    }

    pub fn held(&self) -> &[HeldWrite] {
        &self.held
    }

    pub fn name(&mut self, rank: Rank, pushed: &[Pushed]) {
        for &Pushed { table, lr } in pushed {
            let named = (TableId(table), rank, lr);
            match self.named.binary_search_by_key(&named.0, |(table, ..)| *table) {
                Ok(position) if self.named[position].1 > rank => self.named[position] = named,
                Ok(_) => {}
                Err(position) => self.named.insert(position, named),
            }
        }
    }

    /// Ends the step. The writes apply first, in the order given, and then the gradients.
    pub fn finish(mut self, divisor: impl Fn(TableId) -> u32) -> (Vec<HeldWrite>, Vec<Gradient>) {
        self.compact();
        let writes = self.held.partition_point(|held| held.verb != Verb::Push);
        let mut gradients: Vec<_> =
            self.named.iter().map(|&(table, _, lr)| Gradient { table, lr, sum: None }).collect();
        for ranks in self.held[writes..].chunk_by(|left, right| left.table == right.table) {
            let table = ranks[0].table;
            let sum = Some(sum(ranks.iter().map(|held| &held.blob), divisor(table)));
            match gradients.binary_search_by_key(&table, |gradient| gradient.table) {
                Ok(position) => gradients[position].sum = sum,
                // Only workers that died before they finished the step pushed to it.
                Err(position) => {
                    let lr = section(&ranks[0].blob).argument.learning_rate();
                    gradients.insert(position, Gradient { table, lr, sum });
                }
            }
        }
        self.held.truncate(writes);
        (self.held, gradients)
    }
}
