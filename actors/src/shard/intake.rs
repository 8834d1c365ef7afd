//! What a shard lets in: only the writes that it and its backups have memory for (ROOM), and only so many waiting
//! requests from each worker (BOUND).

use std::collections::BTreeMap;

use paramesh_messages::{Blob, Error, MemoryBound, PartitionId, Request, Result, Room, ShardId};
use paramesh_protocol::LinkId;
use paramesh_protocol::probe::{Branch, Bug, Queue, planted, reached};
use paramesh_protocol::shard::Reserved;
use paramesh_tables::Rows;

use super::ParameterShard;

/// A server that is short of memory compacts a table as soon as one place in this many is vacant.
pub const VACANCIES_WHEN_FULL: usize = 16;

#[derive(Default)]
pub struct Intake {
    /// For each link: at most how many bytes of its requests are waiting. It is counted exactly only when it grows large.
    waiting_bytes: BTreeMap<LinkId, usize>,
    /// What has been received since the system's limits were last measured.
    received_bytes: usize,
    /// Whether the process is about to run out of memory, and this shard has much waiting in its logs and steps.
    is_overloaded: bool,
    /// The shards for whose sake a write was refused, each with the memory that all waiting writes needed then.
    refusals: BTreeMap<ShardId, u64>,
    /// Whether the tables have been compacted for a write in this tick.
    has_compacted: bool,
}

impl Intake {
    pub fn forget(&mut self, link: LinkId) {
        self.waiting_bytes.remove(&link);
    }
}

/// The sum of `sizes` without the largest.
fn but_largest(sizes: impl Iterator<Item = usize>) -> usize {
    let (sum, largest) = sizes.fold((0, 0), |(sum, largest), size| (sum + size, size.max(largest)));
    sum - largest
}

impl ParameterShard {
    /// The sizes of the writes and reads that came on `link` and are waiting.
    fn waiting(&self, link: LinkId) -> impl Iterator<Item = usize> {
        self.primaries().flat_map(move |(replica, primary)| {
            let writes = replica
                .log
                .entries
                .iter()
                .filter(move |(_, origin)| *origin == Some(link))
                .map(|(entry, _)| entry.command.blob());
            let reads =
                primary.parked_reads().filter(move |(from, _)| *from == link).map(|(_, read)| read.query.blob());
            writes.chain(reads).flatten().map(|blob| blob.len())
        })
    }

    /// Notes a worker's frame. Returns the error for its writes of rows and for its reads that would wait, if the shard
    /// cannot let them. A worker that keeps to its budget gets one only from a server that is out of memory.
    pub(super) fn admit_frame<'a>(&mut self, link: LinkId, blobs: impl Iterator<Item = &'a Blob>) -> Option<Error> {
        let (bytes, limits) = (blobs.map(|blob| blob.len()).sum::<usize>(), self.base.limits);
        self.note_received(bytes);
        let most_bytes = 4 * limits.budget_bytes + 16 * limits.frame_bytes;
        let mut waiting = self.intake.waiting_bytes.get(&link).copied().unwrap_or(0);
        if waiting > most_bytes {
            waiting = but_largest(self.waiting(link));
        }
        self.intake.waiting_bytes.insert(link, waiting + bytes);
        let refusal = if waiting > most_bytes {
            format!("has no memory for more than {most_bytes} bytes of one worker's waiting requests")
        } else if self.intake.is_overloaded {
            format!("is at {}, and has too many writes waiting", self.store.memory.room().system_bound)
        } else {
            return None;
        };
        Some(Error::Refused(format!("{} {refusal}", self.view.describe(self.id))))
    }

    /// The less memory is left, the more often the system is asked how much.
    pub(super) fn note_received(&mut self, bytes: usize) {
        self.intake.received_bytes += bytes;
        if self.intake.received_bytes
            > (self.store.memory.last_resort_bytes() / 16).max(4 * self.base.limits.frame_bytes)
        {
            self.measure_memory();
        }
    }

    pub(super) fn measure_memory(&mut self) {
        let extent_pages = self.view.config.tables.iter().map(|def| Rows::extent_pages(&def.declared.layout())).max();
        self.store.memory.measure(&self.store.arena, extent_pages.unwrap_or(1), &self.base.world.headrooms());
        let waiting_bytes = || {
            let replicas = self.replicas.iter().flatten();
            let logged =
                replicas.clone().flat_map(|replica| &replica.log.entries).filter_map(|(entry, _)| entry.command.blob());
            logged.map(|blob| blob.len()).sum::<usize>()
                + replicas.map(|replica| replica.partition.held_write_bytes()).sum::<usize>()
        };
        self.intake.is_overloaded = self.store.memory.is_exhausted() && waiting_bytes() > self.base.limits.budget_bytes;
        self.intake.received_bytes = 0;
    }

    /// Counts exactly what the partitions take and have reserved. Between ticks, that is only adjusted.
    pub(super) fn recount_memory(&mut self) {
        let (mut reserved, mut heap_bytes) = (Reserved::default(), 0);
        for replica in self.replicas.iter().flatten() {
            reserved.logged_bytes +=
                replica.log.entries.iter().map(|(entry, _)| entry.growth_bytes as usize).sum::<usize>();
            reserved.held_bytes += replica.partition.held_growth_bytes();
            reserved.copy_bytes += replica.awaited_bytes;
            heap_bytes += replica.partition.held_bytes();
        }
        (self.store.memory.reserved, self.store.memory.heap_bytes) = (reserved, heap_bytes);
        self.store.memory.publish(&self.store.arena);
        self.intake.has_compacted = false;
        let mut refusals = std::mem::take(&mut self.intake.refusals);
        refusals.retain(|&shard, &mut bytes| self.room_of(shard).check_write(bytes).is_err());
        self.intake.refusals = refusals;
    }

    fn room_of(&self, shard: ShardId) -> Room {
        if shard == self.id {
            self.store.memory.room()
        } else {
            self.peers.get(shard).map(|peer| peer.room).unwrap_or_default()
        }
    }

    /// The shards, this one or its backups, that have no room for the writes that it is being sent.
    pub(super) fn full_shards(&self) -> Vec<(ShardId, MemoryBound)> {
        let refusals = self.intake.refusals.iter().map(|(&shard, &bytes)| (shard, bytes));
        let full = |(shard, bytes)| Some((shard, self.room_of(shard).check_write(bytes).err()?));
        refusals.chain([(self.id, 1)]).filter_map(full).collect()
    }

    /// Whether rows that were removed should give their pages back as soon as they can.
    pub(super) fn is_short_of_memory(&self) -> bool {
        self.store.memory.room().bytes() < self.store.memory.used_bytes() as u64 / 4
            || self.intake.refusals.contains_key(&self.id)
    }

    /// A backup tells of its room only when it answers. Without this, one that has made room would stay full for good.
    pub(super) fn ask_full_backups_for_room(&mut self) {
        let is_low = |shard, room: Room| {
            room.bytes() < self.base.limits.budget_bytes as u64 || self.intake.refusals.contains_key(&shard)
        };
        let low = self.peers.iter().filter(|(shard, peer)| peer.unanswered.is_empty() && is_low(*shard, peer.room));
        for shard in Vec::from_iter(low.map(|(shard, _)| shard)) {
            self.peers.send(&self.view, shard, Request::Replicate(Vec::new())).unanswered.push_back(0);
        }
    }

    /// Reserves the memory that writing the keys of `blob` adds to partition `id`, of which this shard is the primary.
    /// `room` is what the shard has left, and is kept current.
    pub(super) fn reserve(&mut self, id: PartitionId, blob: &Blob, room: &mut Room) -> Result<u64> {
        let Some(replica) = &self.replicas[id.index()] else { return Ok(0) };
        // A backup has yet to hear of some entries, from this shard and from other primaries. All that is in this
        // shard's logs stands in for those.
        let logged_bytes = self.store.memory.reserved.logged_bytes as u64;
        let backups = || {
            replica
                .primary()
                .into_iter()
                .flat_map(|primary| primary.followers())
                .filter_map(|shard| Some((shard, self.peers.get(shard)?.room.less(logged_bytes))))
        };
        let least_bytes = backups().fold(room.bytes(), |least, (_, room)| least.min(room.bytes()));
        let mut bytes = replica.partition.most_growth_bytes(blob) as u64;
        // With ample room, it is not worth looking up which of the keys are new.
        let mut full = None;
        if bytes > 0 && logged_bytes + bytes > least_bytes / 2 {
            bytes = replica.partition.growth_bytes(blob, &mut self.store) as u64;
            full = [(self.id, *room)]
                .into_iter()
                .chain(backups())
                .find_map(|(shard, room)| Some((shard, room.check_write(bytes).err()?)));
        }
        if planted(Bug::NoReservation) {
            return Ok(0);
        }
        if full.is_none() && !self.store.memory.map(&mut self.store.arena, bytes as usize) {
            full = Some((self.id, MemoryBound::AddressSpace));
        }
        let Some((shard, bound)) = full else {
            self.store.memory.reserved.logged_bytes += bytes as usize;
            *room = room.less(bytes);
            return Ok(bytes);
        };
        if shard == self.id && !std::mem::replace(&mut self.intake.has_compacted, true) {
            let replicas = self.replicas.iter_mut().flatten();
            self.background.trimming |= replicas
                .map(|replica| replica.partition.compact(&mut self.store.arena, VACANCIES_WHEN_FULL))
                .sum::<usize>()
                > 0;
            self.measure_memory();
            *room = self.store.memory.room();
            return self.reserve(id, blob, room);
        }
        reached(Branch::WriteRefusedForMemory);
        self.out.urgent |= self.intake.refusals.insert(shard, bytes + logged_bytes).is_none();
        let server = self.view.describe(shard);
        Err(Error::Refused(format!("{server} is at {bound} and takes no new rows; add a server, or remove rows")))
    }

    pub(super) fn queue_sizes(&self) -> Vec<(Queue, usize)> {
        let mut sizes = vec![
            (Queue::CheckpointBacklog, self.out.backlog_bytes),
            (Queue::EarlyAcknowledged, but_largest(self.background.push_sizes())),
        ];
        for &link in self.links.keys() {
            let held =
                self.held.iter().filter(|(from, ..)| from.id() == link).flat_map(|(.., request)| match request {
                    Request::Write(writes) => Vec::from_iter(writes.iter().filter_map(|(_, write)| write.op.blob())),
                    Request::Read(reads) => Vec::from_iter(reads.iter().filter_map(|read| read.query.blob())),
                    _ => Vec::new(),
                });
            sizes.extend([
                (Queue::WorkerRequests, but_largest(self.waiting(link))),
                (Queue::HeldForView, but_largest(held.map(|blob| blob.len()))),
            ]);
        }
        sizes.extend(
            self.peers.iter().map(|(_, peer)| (Queue::Unconfirmed, but_largest(peer.unanswered.iter().copied()))),
        );
        sizes
    }
}
