//! What a shard's partitions have to say, gathered so that it leaves in few frames.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use paramesh_messages::{PartitionId, Query, Read, Replicated, Reply, Request, ShardId, View, WriteAck};

use super::partition::{Pulled, ShardStore};
use super::replica::{Replica, ReplicaRole};
use crate::LinkId;
use crate::probe::{Branch, reached};

#[derive(Default)]
pub struct Outgoing {
    pub written: Vec<(LinkId, WriteAck)>,
    /// Reads that may be answered now.
    pub reads: Vec<(LinkId, Read)>,
    /// Those of them that go over a whole table, and wait for the shard's next turn at slow work.
    slow_reads: VecDeque<(LinkId, Read)>,
    /// Partitions whose next entry waits for that turn.
    pub slow_writes: BTreeSet<PartitionId>,
    pub items: BTreeMap<ShardId, Vec<Replicated>>,
    /// Links whose requests were dropped.
    moved: BTreeSet<LinkId>,
    /// There is something to report that the scheduler is waiting for.
    pub urgent: bool,
    /// Partitions that have a snapshot to scan for a new copy.
    pub filling: BTreeSet<PartitionId>,
    pub moved_bytes: u64,
    /// Old rows that wait to be written to a checkpoint.
    pub backlog_bytes: usize,
    /// Partitions whose writes wait for that backlog to shrink.
    pub stalled: BTreeSet<PartitionId>,
}

impl Outgoing {
    pub fn moved(&mut self, link: LinkId) {
        reached(Branch::RequestMoved);
        self.moved.insert(link);
    }

    /// Cuts what the other copies are to be sent into frames, and calls `send` with each frame and its size.
    pub fn send_items(&mut self, frame_bytes: usize, mut send: impl FnMut(ShardId, Request, usize)) {
        for (shard, items) in std::mem::take(&mut self.items) {
            let (mut frame, mut bytes, mut items) = (Vec::new(), 0, items.into_iter().peekable());
            while let Some(mut item) = items.next() {
                bytes += item.item.weight();
                frame.push(item);
                if bytes >= 2 * frame_bytes || items.peek().is_none() {
                    send(shard, Request::Replicate(std::mem::take(&mut frame)), std::mem::take(&mut bytes));
                }
            }
        }
    }

    pub fn send_replies(
        &mut self,
        view: &View,
        replicas: &[Option<Replica>],
        store: &mut ShardStore,
        send: &mut impl FnMut(LinkId, Reply),
    ) {
        self.written.sort_by_key(|(link, _)| *link);
        let mut written = self.written.drain(..).peekable();
        while let Some((link, first)) = written.next() {
            let rest = std::iter::from_fn(|| written.next_if(|(next, _)| *next == link).map(|(_, written)| written));
            send(link, Reply::Written(std::iter::once(first).chain(rest).collect()));
        }
        drop(written);

        let mut reads = std::mem::take(&mut self.reads);
        self.slow_reads.extend(reads.extract_if(.., |(_, read)| matches!(read.query, Query::Reduce(..))));
        reads.sort_by_key(|(link, _)| *link);
        for reads in reads.chunk_by(|left, right| left.0 == right.0) {
            self.serve(reads, replicas, store, send);
        }
        reads.clear();
        self.reads = reads;
        while !store.is_spent()
            && let Some(read) = self.slow_reads.pop_front()
        {
            self.serve(&[read], replicas, store, send);
        }
        std::mem::take(&mut self.moved).into_iter().for_each(|link| send(link, Reply::Moved(view.epoch)));
    }

    /// Answers one link's reads. The weights of a frame are fetched in one pass, and share a buffer.
    fn serve(
        &mut self,
        reads: &[(LinkId, Read)],
        replicas: &[Option<Replica>],
        store: &mut ShardStore,
        send: &mut impl FnMut(LinkId, Reply),
    ) {
        let link = reads[0].0;
        // An answer of ordinary size fits in the margin that a full server keeps.
        let most_bytes = store.memory.last_resort_bytes().max(store.limits.budget_bytes.max(1 << 20));
        let (mut pulled, mut answers) = (Pulled::default(), Vec::with_capacity(reads.len()));
        for (at, (_, read)) in reads.iter().enumerate() {
            match (replicas.get(read.partition.index()), &read.query) {
                (Some(Some(Replica { role: ReplicaRole::Primary(_), partition, .. })), Query::Rows(keys)) => {
                    answers.extend(
                        pulled.add(read.id, partition, keys, most_bytes).err().map(|error| (read.id, Err(error))),
                    );
                }
                (Some(Some(Replica { role: ReplicaRole::Primary(_), partition, .. })), query) => {
                    answers.push((read.id, partition.answer(query, store)));
                }
                _ => self.moved(link),
            }
            if at + 1 == reads.len() || pulled.bytes() >= 2 * store.limits.frame_bytes {
                std::mem::take(&mut pulled).fetch(store, &mut answers);
                if !answers.is_empty() {
                    send(link, Reply::Read(std::mem::take(&mut answers)));
                }
            }
        }
    }
}
