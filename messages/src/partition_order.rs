//! The order in which a running cluster numbers its partitions.
//!
//! Checkpoints fix which keys share a partition, and deal a tensor's blocks to consecutive partitions. But in a cluster
//! consecutive partitions form a group on one shard, which would then get whole tensors. So the cluster's number of a
//! partition is its stored number times a stride, modulo the number of partitions. The stride is near the golden section,
//! which spreads any run of stored numbers evenly.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{MAX_PARTITIONS, PartitionId, scale_hash};

#[derive(Debug, Clone, Copy)]
pub struct PartitionOrder {
    count: usize,
    /// The stride as a fraction of `count`, in 64 bits and rounded up. With it the remainder needs no division.
    fraction: u64,
}

fn fraction(count: usize) -> u64 {
    let is_coprime =
        |&stride: &usize| (2..=stride).all(|factor| !stride.is_multiple_of(factor) || !count.is_multiple_of(factor));
    let stride = (count * 618 / 1000..count).find(is_coprime).unwrap_or(0);
    ((stride as u128) << 64).div_ceil(count.max(1) as u128) as u64
}

impl PartitionOrder {
    #[inline]
    pub fn new(count: usize) -> PartitionOrder {
        // Every call asks for this once for each of its tables.
        static KNOWN: [AtomicU64; MAX_PARTITIONS + 1] = [const { AtomicU64::new(0) }; _];
        let known = &KNOWN[count];
        if known.load(Relaxed) == 0 {
            known.store(fraction(count), Relaxed);
        }
        PartitionOrder { count, fraction: known.load(Relaxed) }
    }

    /// The cluster's number for the partition that a checkpoint calls `stored`.
    #[inline(always)]
    pub fn running(self, stored: PartitionId) -> PartitionId {
        PartitionId(scale_hash(u64::from(stored.0).wrapping_mul(self.fraction), self.count) as u32)
    }

    /// What a checkpoint calls each of the cluster's partitions.
    pub fn stored(self) -> Vec<PartitionId> {
        let mut numbers = vec![PartitionId(0); self.count];
        PartitionId::all(self.count).for_each(|stored| numbers[self.running(stored).index()] = stored);
        numbers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_partition_has_one_number_in_each_order() {
        for count in (1..600).chain([4096, 15_015, MAX_PARTITIONS]) {
            let order = PartitionOrder::new(count);
            assert!(
                order.stored().into_iter().map(|stored| order.running(stored)).eq(PartitionId::all(count)),
                "{count}"
            );
        }
    }

    #[test]
    fn the_blocks_of_a_tensor_are_spread_over_all_the_shards() {
        for count in [256, 1000, 4096] {
            let mut quarters = [0; 4];
            PartitionId::all(64)
                .for_each(|block| quarters[4 * PartitionOrder::new(count).running(block).index() / count] += 1);
            assert!(quarters.iter().all(|blocks| (13..=19).contains(blocks)), "{quarters:?} of {count}");
        }
    }
}
