//! The last heartbeat of each node, and the totals that are summed from heartbeats.

use std::collections::BTreeMap;
use std::time::Duration;

use paramesh_messages::{Heartbeat, Traffic};

#[derive(Default)]
pub struct Heartbeats {
    /// By node id, each with the time at which it came.
    last: BTreeMap<String, (Heartbeat, Duration)>,
    /// The pulls and pushes of the workers that are gone.
    departed_traffic: [Traffic; 2],
    /// What the shards have sent to new copies since the scheduler started.
    moved_bytes: u64,
}

fn add_traffic(sums: &mut [Traffic; 2], heartbeat: &Heartbeat) {
    sums.iter_mut().zip(&heartbeat.traffic).for_each(|(sum, traffic)| sum.add(traffic));
}

impl Heartbeats {
    pub fn record(&mut self, now: Duration, node: String, heartbeat: Heartbeat) {
        let earlier = self.last.get(&node).into_iter().flat_map(|(earlier, _)| &earlier.reports);
        for (earlier, later) in earlier.zip(&heartbeat.reports).filter(|(one, other)| one.shard == other.shard) {
            self.moved_bytes += later.moved_bytes.saturating_sub(earlier.moved_bytes);
        }
        self.last.insert(node, (heartbeat, now));
    }

    /// Drops the heartbeat of a process that is gone. Its traffic stays in the totals.
    pub fn forget(&mut self, node: &str) {
        if let Some((last, _)) = self.last.remove(node) {
            add_traffic(&mut self.departed_traffic, &last);
        }
    }

    pub fn of(&self, node: &str) -> Option<&Heartbeat> {
        self.last.get(node).map(|(heartbeat, _)| heartbeat)
    }

    pub fn heard_at(&self, node: &str) -> Option<Duration> {
        self.last.get(node).map(|&(_, at)| at)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Heartbeat> {
        self.last.values().map(|(heartbeat, _)| heartbeat)
    }

    /// The pulls and the pushes of all workers, past and present.
    pub fn traffic(&self) -> [Traffic; 2] {
        let mut sums = self.departed_traffic.clone();
        self.iter().for_each(|heartbeat| add_traffic(&mut sums, heartbeat));
        sums
    }

    pub fn moved_bytes(&self) -> u64 {
        self.moved_bytes
    }
}

#[cfg(test)]
mod tests {
    use paramesh_messages::{ShardId, ShardReport};

    use super::*;

    #[test]
    fn traffic_stays_in_the_totals_when_its_worker_is_gone() {
        let (mut heartbeats, mut heartbeat) = (Heartbeats::default(), Heartbeat::default());
        heartbeat.traffic[0].record(5, Duration::ZERO);
        for _ in 0..2 {
            heartbeats.forget("worker");
            heartbeats.record(Duration::ZERO, "worker".into(), heartbeat.clone());
        }
        assert_eq!(heartbeats.traffic().map(|traffic| traffic.rows), [10, 0]);
    }

    #[test]
    fn a_restarted_shard_counts_its_moved_bytes_from_its_first_report() {
        let mut heartbeats = Heartbeats::default();
        for (shard, moved_bytes) in [(1, 0), (1, 70), (2, 0), (2, 5)] {
            let reports = vec![ShardReport { shard: ShardId(shard), moved_bytes, ..ShardReport::default() }];
            heartbeats.record(Duration::ZERO, "server".into(), Heartbeat { reports, ..Heartbeat::default() });
        }
        assert_eq!(heartbeats.moved_bytes(), 75);
    }
}
