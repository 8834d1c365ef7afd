//! When a worker's call has waited too long, and whom it waited for (LIVE).

use std::collections::BTreeSet;

use paramesh_messages::{Error, Health, Op, PartitionId, list};
use paramesh_protocol::probe::{Branch, reached};

use super::{SentChunk, WorkerClient};

/// A primary that says nothing for this many heartbeat timeouts is not going to be replaced.
const PATIENCE: u32 = 5;

impl WorkerClient {
    pub(super) fn check_deadlines(&mut self) {
        let failed: Vec<_> =
            self.sent.iter().filter_map(|(&number, sent)| Some((number, self.failure(sent)?))).collect();
        for (number, error) in failed {
            let sent = self.sent.remove(&number).expect("it was just seen");
            if sent.changes_rows {
                // Its sequence numbers must still be used, or the partition would wait for them for ever.
                reached(Branch::WriteAbandoned);
                for id in sent.open() {
                    let writes = self.write_queues[id.index()].writes.iter_mut().flatten();
                    let abandoned = || Op::Refuse(Box::new(Error::Refused("abandoned".into())));
                    writes.filter(|(_, of)| *of == number).for_each(|(op, _)| *op = abandoned());
                }
            }
            sent.call.fail(match error {
                Error::Timeout(reason) if sent.changes_rows => Error::OutcomeUnknown(reason),
                error => error,
            });
        }
    }

    fn failure(&self, sent: &SentChunk) -> Option<Error> {
        let view = &self.view;
        let primary = |id: PartitionId| view.partitions[id.index()].primary();
        if sent.open().any(|id| view.is_lost(&view.partitions[id.index()])) {
            return Some(view.loss());
        }
        let (waited, patience) =
            (self.base.now.saturating_sub(sent.started), PATIENCE * view.settings.heartbeat_timeout);
        if waited <= patience.min(sent.timeout) {
            return None;
        }
        let shards: BTreeSet<_> = sent.open().map(primary).collect();
        let peers = || shards.iter().filter_map(|&shard| Some((shard, self.peers.get(shard)?)));
        if let Some((shard, peer)) = peers().find(|(_, peer)| peer.silent > patience) {
            let cause = match (view.health(shard), &peer.closure) {
                (Health::Up, Some(closure)) => {
                    format!("the scheduler hears it, but this worker's link to it failed: {closure}")
                }
                (Health::Up, None) => "the scheduler last saw it alive, but this worker cannot reach it".into(),
                _ => "it has gone silent, and there is no other copy".into(),
            };
            let partitions = list(sent.open().filter(|&id| primary(id) == shard));
            let server = view.describe(shard);
            return Some(Error::Timeout(format!(
                "waited {waited:.1?} for {server}, which holds partitions {partitions}: {cause}"
            )));
        }
        if waited <= sent.timeout {
            return None;
        }
        let ranks: BTreeSet<_> = peers().flat_map(|(_, peer)| &peer.waiting_for).collect();
        Some(Error::Timeout(if ranks.is_empty() {
            format!("waited {waited:.1?} for {}", list(shards.iter().map(|&shard| view.describe(shard))))
        } else {
            format!("waited {waited:.1?} for worker {} to finish its step", list(ranks))
        }))
    }
}
