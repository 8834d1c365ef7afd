//! One copy of a partition: its log, and its part in replicating it.
//!
//! An entry is applied, by the primary too, only once every copy has it. So no copy ever has to undo anything: a new
//! primary has all that was acknowledged, and overwrites whatever else the others hold.

use std::collections::VecDeque;

use paramesh_messages::{Command, Entry, PartitionId, ReplicaId, ReplicationItem, SnapshotPart, Term, WriteAck};
use paramesh_tables::{Arena, Lookups, Wanted};

use super::outgoing::Outgoing;
use super::partition::{Partition, ShardStore};
use super::primary::Primary;
use crate::LinkId;
use crate::probe::{Branch, reached};

pub struct Replica {
    pub replica_id: ReplicaId,
    pub partition: Partition,
    pub log: Log,
    pub role: ReplicaRole,
    /// The entry at which its snapshot was taken, or 0 if it was born with the partition.
    mark: u64,
}

pub enum ReplicaRole {
    Primary(Primary),
    Backup,
    /// A backup whose snapshot has not ended, with what it has of the records.
    Filling(Vec<u8>),
}

/// The entries that are not yet applied. It is bounded by what the workers may have unanswered.
#[derive(Default)]
pub struct Log {
    pub applied: u64,
    /// All copies have the entries up to this number.
    pub committed: u64,
    /// Each with the link that awaits its outcome.
    pub entries: VecDeque<(Entry, Option<LinkId>)>,
}

impl Log {
    pub fn last(&self) -> u64 {
        self.applied + self.entries.len() as u64
    }

    /// Returns the entry's number.
    pub fn append(&mut self, term: Term, command: Command, origin: Option<LinkId>) -> u64 {
        self.entries.push_back((Entry { term, command }, origin));
        self.last()
    }

    pub fn get(&self, number: u64) -> &Entry {
        &self.entries[(number - self.applied - 1) as usize].0
    }

    /// Takes the next committed entry, unless it has to wait for the shard's next turn at slow work.
    pub fn next_to_apply(
        &mut self,
        id: PartitionId,
        partition: &Partition,
        store: &ShardStore,
        out: &mut Outgoing,
    ) -> Option<(Entry, Option<LinkId>)> {
        let (entry, _) = self.entries.front().filter(|_| self.applied < self.committed)?;
        if store.is_spent() && partition.may_be_slow(&entry.command) {
            reached(Branch::OperationWaited);
            out.slow_writes.insert(id);
            return None;
        }
        self.applied += 1;
        self.entries.pop_front()
    }

    /// Takes a primary's entry. Returns false if it does not follow on.
    fn accept(&mut self, number: u64, entry: Entry) -> bool {
        if number > self.last() + 1 {
            return false;
        }
        if number > self.applied && (number > self.last() || self.get(number).term != entry.term) {
            if number <= self.last() {
                reached(Branch::EntryReplaced);
            }
            self.entries.truncate((number - self.applied - 1) as usize);
            self.entries.push_back((entry, None));
        }
        true
    }
}

impl Replica {
    pub fn new(replica_id: ReplicaId, partition: Partition) -> Replica {
        Replica { replica_id, partition, log: Log::default(), role: ReplicaRole::Backup, mark: 0 }
    }

    pub fn primary(&self) -> Option<&Primary> {
        if let ReplicaRole::Primary(primary) = &self.role { Some(primary) } else { None }
    }

    pub fn is_complete(&self) -> bool {
        !matches!(self.role, ReplicaRole::Filling(_))
    }

    /// Stops being the primary, if it is, and tells those who wait for it to look elsewhere.
    pub fn demote(&mut self, out: &mut Outgoing) {
        if let ReplicaRole::Primary(primary) = &mut self.role {
            primary.waiters().for_each(|link| out.moved(link));
            self.log.entries.iter_mut().filter_map(|(_, origin)| origin.take()).for_each(|link| out.moved(link));
            self.partition.snapshots.clear();
            self.role = ReplicaRole::Backup;
        }
    }

    /// Whether `item` starts a later snapshot than the one that `held` was filled from.
    pub fn is_superseded(held: Option<&Replica>, item: &ReplicationItem) -> bool {
        let starts = |mark| held.is_none_or(|held| held.mark < mark);
        matches!(item, &ReplicationItem::Snapshot { mark, part: SnapshotPart::Records { .. } } if starts(mark))
    }

    /// Takes an item from the primary. Returns the number up to which it now has the primary's entries, if that is news.
    pub fn receive(&mut self, id: PartitionId, item: ReplicationItem, arena: &mut Arena) -> Option<u64> {
        match item {
            ReplicationItem::Entry { number, entry, committed } => {
                let accepted = self.log.accept(number, entry);
                self.log.committed = self.log.committed.max(committed);
                return accepted.then_some(number);
            }
            ReplicationItem::Committed(committed) => self.log.committed = self.log.committed.max(committed),
            ReplicationItem::Snapshot { mark, part } => {
                if mark > self.mark && matches!(part, SnapshotPart::Records { .. }) {
                    (self.mark, self.role) = (mark, ReplicaRole::Filling(Vec::new()));
                    self.log = Log { applied: mark, committed: mark, entries: VecDeque::new() };
                }
                let ReplicaRole::Filling(records) = &mut self.role else { return None };
                match part {
                    _ if mark != self.mark => {}
                    SnapshotPart::Records { slice, last } => {
                        records.extend_from_slice(&slice);
                        if last {
                            let arrived = Partition::from_records(id, &std::mem::take(records), arena);
                            self.partition = arrived.expect("a primary sends well-formed records");
                        }
                    }
                    SnapshotPart::Rows(blob) => self.partition.receive_rows(&blob, arena),
                    SnapshotPart::End => {
                        self.role = ReplicaRole::Backup;
                        return Some(mark);
                    }
                }
            }
        }
        None
    }

    /// Acknowledges a lone push that all copies have, before it is applied, and returns its size. The worker goes on
    /// meanwhile. Whatever reaches the partition next has it applied first (FRESH).
    pub fn acknowledge_early(&mut self, id: PartitionId, out: &mut Outgoing) -> Option<usize> {
        self.primary()
            .filter(|primary| self.log.entries.len() == 1 && primary.committed(&self.log) == self.log.last())?;
        let (Entry { command: Command::Write(write), .. }, origin @ Some(_)) = &mut self.log.entries[0] else {
            return None;
        };
        let bytes = self.partition.can_ack_early(write)?;
        out.written.push((origin.take()?, WriteAck { partition: id, sequence: write.sequence, refusal: None }));
        Some(bytes)
    }

    /// Adds the keys that the next entry will write, if it can be applied and they have to be looked up.
    pub fn collect_lookups<'a>(&'a self, lookups: &Lookups, wanted: &mut Vec<Wanted<'a, ()>>) {
        let committed = self.primary().map_or(self.log.committed, |primary| primary.committed(&self.log));
        if committed > self.log.applied
            && let Some((Entry { command: Command::Write(write), .. }, _)) = self.log.entries.front()
        {
            self.partition.collect_lookups(write, lookups, wanted);
        }
    }

    /// Does all that the log allows.
    pub fn pump(&mut self, id: PartitionId, store: &mut ShardStore, out: &mut Outgoing) {
        if let ReplicaRole::Primary(primary) = &mut self.role {
            primary.pump(&mut self.log, &mut self.partition, store, out);
        } else {
            while let Some((entry, _)) = self.log.next_to_apply(id, &self.partition, store, out) {
                self.partition.apply(entry.command, store);
            }
        }
        self.partition.sweep(&mut store.arena, 0);
    }
}
