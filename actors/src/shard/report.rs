//! What a shard says about itself: to its agent, for the heartbeat, and to tests.

use std::collections::BTreeMap;
use std::time::Duration;

use actix::Context;
use paramesh_messages::{DataGeneration, PartitionId, Rank, ShardId, ShardReport, Step};
use paramesh_protocol::LinkId;
use paramesh_protocol::shard::{Partition, Replica};
use tokio::sync::oneshot;

use super::ParameterShard;
use crate::Envelope;
use crate::agent::ReportToAgent;

/// The most late workers that a shard names, so that a heartbeat does not grow with their number (BOUND).
const NAMED_RANKS: usize = 8;

/// What the last report said, where a change cannot wait for the next.
#[derive(Default)]
pub struct Reported {
    at: Duration,
    trained: bool,
    rows: bool,
}

impl Reported {
    /// The scheduler must not take a cluster for empty, and load a checkpoint over it, when it has stopped being so.
    pub fn is_outdated_by(&self, partition: &Partition) -> bool {
        !self.trained
            && (partition.is_trained() || !self.rows && partition.tables().iter().any(|rows| !rows.is_empty()))
    }
}

/// Asks for a digest of each complete copy. The shard also looks at how much memory is left.
pub struct Inspect(pub oneshot::Sender<Vec<CopyDigest>>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CopyDigest {
    pub shard: ShardId,
    pub data_generation: DataGeneration,
    pub partition: PartitionId,
    pub applied: u64,
    /// Entries that it has but has not applied.
    pub pending: usize,
    pub digest: u64,
}

impl ParameterShard {
    /// The slowest ranks that parked requests wait for, with their clocks.
    pub(super) fn waiting_for(&self, link: Option<LinkId>) -> Vec<(Rank, Step)> {
        let awaited = self.primaries().filter_map(|(replica, primary)| Some((replica, primary.steps_awaited(link)?)));
        let mut behind: Vec<_> = awaited.flat_map(|(replica, steps)| replica.partition.behind(steps)).collect();
        behind.sort_unstable_by_key(|&(rank, step)| (step, rank));
        behind.dedup();
        behind.truncate(NAMED_RANKS);
        behind
    }

    pub(super) fn report_if_due(&mut self) {
        if self.base.now + self.base.limits.tick / 2 >= self.reported.at + self.view.settings.heartbeat_interval() {
            self.measure_memory();
            self.report(false);
        }
    }

    pub(super) fn report(&mut self, urgent: bool) {
        let mut report = ShardReport {
            shard: self.id,
            epoch: self.view.epoch,
            data_generation: self.view.data_generation,
            bytes: self.store.memory.used_bytes() as u64,
            room: self.store.memory.unreserved_room(),
            is_exhausted: self.store.memory.is_exhausted(),
            full: self.full_shards(),
            moved_bytes: self.out.moved_bytes,
            waiting_for: self.waiting_for(None),
            saving: self.save.as_ref().and_then(|save| save.begun()),
            saved: self.save.as_ref().and_then(|save| save.outcome()),
            loaded: self.load.as_ref().and_then(|load| load.outcome()),
            ..ShardReport::default()
        };
        let mut table_rows = BTreeMap::new();
        for ((id, placement), replica) in self.view.placements().zip(&self.replicas) {
            let holder = placement.holder(self.id);
            report.unfilled.extend(holder.filter(|_| !replica.as_ref().is_some_and(Replica::is_complete)).map(|_| id));
            let Some(replica) = replica else { continue };
            report.declined.extend(holder.filter(|_| replica.is_declined).map(|holder| (id, holder)));
            let tables = replica.partition.tables();
            report.rows += tables.iter().map(|rows| rows.len() as u64).sum::<u64>();
            report.trained |= replica.partition.is_trained();
            let Some(primary) = replica.primary() else { continue };
            tables.iter().for_each(|rows| *table_rows.entry(rows.def().id).or_default() += rows.len() as u64);
            report
                .partition_bytes
                .extend(Some((id, replica.partition.copy_bytes() as u64)).filter(|&(_, bytes)| bytes > 0));
            report.unapplied += replica.log.last() - replica.log.applied;
            report.skipped_rows += replica.partition.skipped_rows();
            report
                .filled
                .extend(placement.joining.filter(|&holder| primary.has_filled(holder)).map(|holder| (id, holder)));
        }
        report.table_rows = table_rows.into_iter().collect();
        let unreachable = self.peers.iter().filter(|(_, peer)| peer.silent > self.view.settings.heartbeat_timeout);
        report.unreachable = unreachable.map(|(shard, _)| shard).collect();

        self.reported = Reported { at: self.base.now, trained: report.trained, rows: report.rows > 0 };
        let (index, attempt) = (self.base.setup.index, self.base.attempt);
        self.base.setup.agent.do_send(Envelope(ReportToAgent { index, attempt, urgent, report }));
    }

    pub(super) fn on_inspect(&mut self, Inspect(reply): Inspect, _: &mut Context<Self>) {
        self.measure_memory();
        let copies = PartitionId::all(self.replicas.len()).zip(&self.replicas).filter_map(|(partition, replica)| {
            let replica = replica.as_ref().filter(|replica| replica.is_complete())?;
            let (applied, pending) = (replica.log.applied, replica.log.entries.len());
            let digest = replica.partition.digest(&self.store.arena);
            Some(CopyDigest {
                shard: self.id,
                data_generation: self.view.data_generation,
                partition,
                applied,
                pending,
                digest,
            })
        });
        let _ = reply.send(copies.collect());
    }
}
