//! What a shard's partitions have to say, gathered so that it leaves in few frames.

use std::collections::{BTreeMap, BTreeSet};

use paramesh_messages::{Buffer, PartitionId, Query, Read, Replicated, Reply, Request, Result, ShardId, View, Written};

use super::replica::Replica;
use crate::Link;
use crate::partition::{Partition, Store};
use crate::peers::Peers;
use crate::probe::{Branch, reached};

#[derive(Default)]
pub struct Outgoing {
    pub written: Vec<(Link, Written)>,
    /// Reads that may be answered now.
    pub reads: Vec<(Link, Read)>,
    pub items: BTreeMap<ShardId, Vec<Replicated>>,
    /// Links whose requests were dropped.
    moved: BTreeMap<u64, Link>,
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
    pub fn moved(&mut self, link: &Link) {
        reached(Branch::RequestMoved);
        self.moved.entry(link.id()).or_insert_with(|| link.clone());
    }

    pub fn send_items(&mut self, view: &View, peers: &mut Peers, frame_bytes: usize) {
        for (shard, items) in std::mem::take(&mut self.items) {
            let (mut frame, mut bytes, mut items) = (Vec::new(), 0, items.into_iter().peekable());
            while let Some(mut item) = items.next() {
                bytes += item.item.weight();
                frame.push(item);
                if bytes >= 2 * frame_bytes || items.peek().is_none() {
                    let peer = peers.send(view, shard, Request::Replicate(std::mem::take(&mut frame)));
                    peer.unanswered.push_back(std::mem::take(&mut bytes));
                }
            }
        }
    }

    pub fn send_replies(&mut self, view: &View, replicas: &[Option<Replica>], store: &mut Store) {
        self.written.sort_by_key(|(link, _)| link.id());
        let mut written = self.written.drain(..).peekable();
        while let Some((link, first)) = written.next() {
            let rest = std::iter::from_fn(|| written.next_if(|(next, _)| *next == link).map(|(_, written)| written));
            link.send(Reply::Written(std::iter::once(first).chain(rest).collect()));
        }
        drop(written);

        let mut reads = std::mem::take(&mut self.reads);
        reads.sort_by_key(|(link, _)| link.id());
        for reads in reads.chunk_by(|left, right| left.0 == right.0) {
            let found = reads.iter().filter_map(|(link, read)| {
                let replica =
                    replicas.get(read.partition.index())?.as_ref().filter(|replica| replica.primary().is_some());
                if replica.is_none() {
                    self.moved(link);
                }
                Some((read, &replica?.partition))
            });
            serve(&reads[0].0, &found.collect::<Vec<_>>(), store);
        }
        reads.clear();
        self.reads = reads;
        std::mem::take(&mut self.moved).into_values().for_each(|link| link.send(Reply::Moved(view.epoch)));
    }
}

/// Answers reads in one prefetched pass. The weights of a frame share a buffer.
fn serve(link: &Link, mut reads: &[(&Read, &Partition)], store: &mut Store) {
    while !reads.is_empty() {
        let (mut lens, mut bytes) = (Vec::with_capacity(reads.len()), 0);
        for (read, partition) in reads {
            let len: Result<usize> = if let Query::Rows(keys) = &read.query { partition.read_len(keys) } else { Ok(0) };
            bytes += (4 * len.as_ref().unwrap_or(&0)).next_multiple_of(8);
            lens.push(len);
            if bytes >= 2 * store.limits.frame_bytes {
                break;
            }
        }
        let frame;
        (frame, reads) = reads.split_at(lens.len());

        let (mut buffer, mut offset) = (Buffer::new(bytes), 0);
        let mut ranges = Vec::with_capacity(frame.len());
        for (at, ((read, partition), len)) in frame.iter().zip(lens).enumerate() {
            if let Some((next, partition)) = frame.get(at + 1) {
                next.query.blob().inspect(|keys| partition.warm(&store.arena, keys));
            }
            ranges.push(len.and_then(|len| {
                let range = offset..offset + 4 * len;
                offset = range.end.next_multiple_of(8);
                if let Query::Rows(keys) = &read.query {
                    partition.read(keys, store, bytemuck::cast_slice_mut(&mut buffer[range.clone()]))?;
                }
                Ok(range)
            }));
        }
        let weights = buffer.freeze();
        let results = frame.iter().zip(ranges).map(|((read, partition), range)| match &read.query {
            Query::Rows(_) => (read.id, range.map(|range| weights.slice(range))),
            query => (read.id, partition.answer(query, store)),
        });
        link.send(Reply::Read(results.collect()));
    }
}
