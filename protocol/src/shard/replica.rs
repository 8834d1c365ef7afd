//! One copy of a partition: its log, and its part in replicating it.
//!
//! An entry is applied, by the primary too, only once every copy has it. So no copy ever has to undo anything: a new
//! primary has all that was acknowledged, and overwrites whatever else the others hold.

use std::collections::VecDeque;

use paramesh_messages::{
    Command, Entry, MemoryBound, PartitionId, ReplicaId, ReplicationItem, SnapshotPart, Term, Write, WriteAck,
};
use paramesh_tables::{Lookups, Wanted};

use super::outgoing::Outgoing;
use super::partition::{Partition, ShardStore};
use super::primary::Primary;
use crate::LinkId;
use crate::probe::{Branch, Bug, planted, reached};

pub struct Replica {
    pub replica_id: ReplicaId,
    pub partition: Partition,
    pub log: Log,
    pub role: ReplicaRole,
    /// The entry at which its snapshot was taken, or 0 if it was born with the partition.
    mark: u64,
    /// The memory that is reserved for the rest of its snapshot.
    pub awaited_bytes: usize,
    /// Whether it has had no memory for an entry or its snapshot, and takes no more. It still has all that was
    /// acknowledged, so it can become the primary. Otherwise the scheduler drops it.
    pub is_declined: bool,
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
    pub fn append(&mut self, term: Term, command: Command) -> u64 {
        self.entries.push_back((Entry { term, command, growth_bytes: 0 }, None));
        self.last()
    }

    /// If `write` is in the log already, because its author has sent it again, its outcome goes to `link` from now on.
    /// Returns whether it is. So the log holds no write twice, however often links break (BOUND).
    pub fn redirect(&mut self, write: &Write, link: LinkId) -> bool {
        for (entry, origin) in self.entries.iter_mut().rev() {
            match &entry.command {
                Command::Write(logged) if logged.author != write.author => {}
                Command::Write(logged) if logged.sequence == write.sequence => {
                    *origin = Some(link);
                    return true;
                }
                Command::Write(logged) if logged.sequence < write.settled => break,
                // Writes are logged in order, so a new one need not be compared with all that are waiting.
                Command::Write(logged) if logged.sequence + 1 == write.sequence => break,
                _ => {}
            }
        }
        false
    }

    pub fn get(&self, number: u64) -> &Entry {
        &self.entries[(number - self.applied - 1) as usize].0
    }

    /// Takes the next committed entry, unless it has to wait for the shard's next turn at slow work.
    pub fn next_to_apply(
        &mut self,
        id: PartitionId,
        partition: &Partition,
        store: &mut ShardStore,
        out: &mut Outgoing,
    ) -> Option<(Entry, Option<LinkId>)> {
        let (entry, _) = self.entries.front().filter(|_| self.applied < self.committed)?;
        if store.is_spent() && partition.may_be_slow(&entry.command) {
            reached(Branch::OperationWaited);
            out.slow_writes.insert(id);
            return None;
        }
        let reserved = &mut store.memory.reserved;
        reserved.logged_bytes = reserved.logged_bytes.saturating_sub(entry.growth_bytes as usize);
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
        Replica {
            replica_id,
            partition,
            log: Log::default(),
            role: ReplicaRole::Backup,
            mark: 0,
            awaited_bytes: 0,
            is_declined: false,
        }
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
    /// `is_last_copy` says whether all the other copies are leaving, so that this one may pass the server's flag.
    pub fn receive(
        &mut self,
        id: PartitionId,
        item: ReplicationItem,
        is_last_copy: bool,
        store: &mut ShardStore,
        out: &mut Outgoing,
    ) -> Option<u64> {
        match item {
            _ if self.is_declined => {}
            ReplicationItem::Entry { number, entry, committed } => {
                let growth = entry.growth_bytes as usize;
                if growth > 0 && number > self.log.last() {
                    // The primary knew of this server's room only as of its last answer.
                    if (growth > store.memory.last_resort_bytes() || !store.memory.map(&mut store.arena, growth))
                        && !planted(Bug::BackupTakesAnything)
                    {
                        reached(Branch::BackupDeclined);
                        self.decline(id, &format!("this server is at {}", store.memory.room().system_bound), out);
                        return None;
                    }
                    store.memory.reserved.logged_bytes += growth;
                }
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
                            let records = std::mem::take(records);
                            self.begin_filling(id, &records, is_last_copy, store, out);
                        }
                    }
                    // Something else may have taken the memory that was there when the copy began.
                    SnapshotPart::Rows(_) if store.memory.last_resort_bytes() == 0 => {
                        self.decline(id, &format!("this server is at {}", store.memory.room().system_bound), out);
                    }
                    SnapshotPart::Rows(blob) => {
                        let before = store.arena.used_bytes();
                        self.partition.receive_rows(&blob, &mut store.arena);
                        self.release(store.arena.used_bytes().saturating_sub(before), store);
                        store.memory.publish(&store.arena);
                    }
                    SnapshotPart::End => {
                        self.release(self.awaited_bytes, store);
                        self.role = ReplicaRole::Backup;
                        return Some(mark);
                    }
                }
            }
        }
        None
    }

    fn begin_filling(
        &mut self,
        id: PartitionId,
        records: &[u8],
        is_last_copy: bool,
        store: &mut ShardStore,
        out: &mut Outgoing,
    ) {
        let reserve = |store: &mut ShardStore, bytes: usize| {
            let room = store.memory.room();
            let mut fits = room.check_copy(bytes as u64, is_last_copy || planted(Bug::CopyPassesTheFlag));
            if fits.is_ok() && bytes as u64 > room.flag_bytes {
                reached(Branch::LastCopyPassedTheFlag);
                tracing::warn!(
                    "going past the memory limit to take partition {id}, whose last copy would otherwise be lost; add a server"
                );
            }
            fits = fits.and_then(|()| {
                store.memory.map(&mut store.arena, bytes).then_some(()).ok_or(MemoryBound::AddressSpace)
            });
            fits.map_err(|bound| format!("its {bytes} bytes would take this server past {bound}"))
        };
        match Partition::from_records(id, records, store, reserve) {
            Ok((partition, awaited_bytes)) => {
                store.memory.reserved.copy_bytes += awaited_bytes;
                store.memory.reserved.held_bytes += partition.held_growth_bytes();
                store.memory.publish(&store.arena);
                (self.partition, self.awaited_bytes) = (partition, awaited_bytes);
            }
            Err(reason) => {
                reached(Branch::CopyDeclined);
                self.decline(id, &reason, out);
            }
        }
    }

    /// Takes up to `bytes` off what is reserved for its snapshot.
    pub fn release(&mut self, bytes: usize, store: &mut ShardStore) {
        let (bytes, reserved) = (bytes.min(self.awaited_bytes), &mut store.memory.reserved);
        self.awaited_bytes -= bytes;
        reserved.copy_bytes = reserved.copy_bytes.saturating_sub(bytes);
    }

    fn decline(&mut self, id: PartitionId, reason: &str, out: &mut Outgoing) {
        tracing::warn!("cannot hold a copy of partition {id}: {reason}");
        (self.is_declined, out.urgent) = (true, true);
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
                self.partition.apply(entry, store);
            }
        }
        self.partition.sweep(&mut store.arena, 0);
    }
}
