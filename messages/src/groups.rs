//! Groups: runs of consecutive partitions that have the same copies, and so share one log and one set of clocks.
//!
//! A step then costs a worker one message for each group, however many partitions there are. When some of a group's
//! partitions have to move, the scheduler splits the group, and every node that gets the view splits what it holds for
//! the group in the same way. Groups are never joined, but a restore begins with new ones.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{GroupId, PartitionId, Placement};

/// Consecutive partitions, from `start` up to but not including `end`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PartitionRange {
    pub start: u32,
    pub end: u32,
}

impl PartitionRange {
    pub fn all(count: usize) -> PartitionRange {
        PartitionRange { start: 0, end: count as u32 }
    }

    pub fn single(partition: PartitionId) -> PartitionRange {
        PartitionRange { start: partition.0, end: partition.0 + 1 }
    }

    pub fn first(self) -> PartitionId {
        PartitionId(self.start)
    }

    /// The id of the group that has exactly these partitions.
    pub fn group(self) -> GroupId {
        GroupId(self.start)
    }

    #[inline]
    pub fn len(self) -> usize {
        self.end.saturating_sub(self.start) as usize
    }

    pub fn is_empty(self) -> bool {
        self.start >= self.end
    }

    #[inline]
    pub fn contains(self, partition: PartitionId) -> bool {
        (self.start..self.end).contains(&partition.0)
    }

    /// The partitions that are in both. If there are none, it is always the same empty range.
    #[must_use]
    pub fn intersect(self, other: PartitionRange) -> PartitionRange {
        let both = PartitionRange { start: self.start.max(other.start), end: self.end.min(other.end) };
        if both.is_empty() { PartitionRange::default() } else { both }
    }

    pub fn covers(self, other: PartitionRange) -> bool {
        self.intersect(other) == other
    }

    pub fn iter(self) -> impl Iterator<Item = PartitionId> + Clone {
        (self.start..self.end).map(PartitionId)
    }
}

impl fmt::Display for PartitionRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.len() {
            1 => write!(f, "partition {}", self.start),
            _ => write!(f, "partitions {} to {}", self.start, self.end.saturating_sub(1)),
        }
    }
}

/// The groups of `partitions` in order, each with the placement that its partitions share.
pub fn groups_of(partitions: &[Placement]) -> impl Iterator<Item = (PartitionRange, &Placement)> {
    partitions.chunk_by(|_, next| next.continues_group).scan(0, |end, group| {
        let start = std::mem::replace(end, *end + group.len() as u32);
        Some((PartitionRange { start, end: *end }, &group[0]))
    })
}

/// The groups of a view, for finding a partition's group quickly.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Groups {
    ranges: Vec<PartitionRange>,
    /// For each partition, the position of its group in `ranges`.
    positions: Vec<u16>,
}

impl Groups {
    pub fn new(ranges: impl IntoIterator<Item = PartitionRange>) -> Groups {
        let ranges = Vec::from_iter(ranges);
        let positions = ranges.iter().enumerate().flat_map(|(at, range)| range.iter().map(move |_| at as u16));
        Groups { positions: positions.collect(), ranges }
    }

    pub fn ranges(&self) -> &[PartitionRange] {
        &self.ranges
    }

    pub fn partition_count(&self) -> usize {
        self.positions.len()
    }

    #[inline]
    pub fn position(&self, partition: PartitionId) -> u16 {
        self.positions[partition.index()]
    }

    /// The groups that have any of `partitions`.
    pub fn overlapping(&self, partitions: PartitionRange) -> &[PartitionRange] {
        match partitions.intersect(PartitionRange::all(self.partition_count())) {
            range if range.is_empty() => &[],
            range => {
                &self.ranges[self.position(range.first()).into()..=self.position(PartitionId(range.end - 1)).into()]
            }
        }
    }
}
