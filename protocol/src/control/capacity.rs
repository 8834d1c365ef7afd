//! Which shards have the memory for a new copy of a partition, counting the copies that are already on their way (ROOM).

use std::collections::BTreeMap;

use paramesh_messages::{Holder, MemoryBound, PartitionId, Placement, ShardId, ShardReport};

use super::facts::Facts;

pub struct Capacity<'a> {
    /// What a new copy of each partition takes.
    partition_bytes: Vec<u64>,
    /// Each shard's last report, with the id of its server.
    shards: BTreeMap<ShardId, (&'a str, &'a ShardReport)>,
    /// By server: the bytes of the copies that it has been given, and that its reports do not show whole yet.
    incoming_bytes: BTreeMap<&'a str, u64>,
}

/// What a new copy of each partition takes, as its primary has last reported.
pub fn partition_bytes(facts: Facts<'_>) -> Vec<u64> {
    let mut partition_bytes = vec![0; facts.view.partitions.len()];
    for &(id, bytes) in facts.reports().flat_map(|report| &report.partition_bytes) {
        partition_bytes.get_mut(id.index()).into_iter().for_each(|most| *most = bytes.max(*most));
    }
    partition_bytes
}

impl<'a> Capacity<'a> {
    pub fn new(facts: Facts<'a>, partitions: &[Placement]) -> Capacity<'a> {
        let with_server =
            |report: &'a ShardReport| Some((report.shard, (facts.view.shard(report.shard)?.node.as_str(), report)));
        let shards = facts.reports().filter_map(with_server).collect();
        let mut capacity =
            Capacity { partition_bytes: partition_bytes(facts), shards, incoming_bytes: BTreeMap::new() };
        for (id, placement) in PartitionId::all(partitions.len()).zip(partitions) {
            for Holder { shard, replica_id } in placement.holders() {
                let is_awaited = |(_, report): &(_, &ShardReport)| {
                    replica_id.epoch() > report.epoch || report.unfilled.binary_search(&id).is_ok()
                };
                if capacity.shards.get(&shard).is_some_and(is_awaited) {
                    capacity.take(shard, id);
                }
            }
        }
        capacity
    }

    /// Fails with the limit that a copy of partition `id` would take `shard` past. A shard that has not reported yet is
    /// tried, since it declines a copy that it has no room for.
    pub fn check(&self, shard: ShardId, id: PartitionId, is_last_copy: bool) -> Result<(), MemoryBound> {
        let room = |&(server, report): &(&str, &ShardReport)| {
            report.room.less(self.incoming_bytes.get(server).copied().unwrap_or(0))
        };
        let room = self.shards.get(&shard).map(room).unwrap_or_default();
        room.check_copy(self.partition_bytes[id.index()], is_last_copy)
    }

    /// Counts a copy of partition `id` as being on its way to `shard`.
    pub fn take(&mut self, shard: ShardId, id: PartitionId) {
        if let Some(&(server, _)) = self.shards.get(&shard) {
            *self.incoming_bytes.entry(server).or_default() += self.partition_bytes[id.index()];
        }
    }
}
