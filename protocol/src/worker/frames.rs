//! Cuts a call into frames.

use std::collections::BTreeMap;

use paramesh_messages::{PartitionId, View};

/// Groups a call's pieces by shard into frames, each with its bytes, in the order in which they fill.
pub fn into_frames(
    view: &View,
    pieces: Vec<(PartitionId, usize)>,
    least_bytes: usize,
) -> Vec<(Vec<PartitionId>, usize)> {
    /// Enough for both ends to work at once. With more for a shard than fills these, frames grow, and cost fewer wake-ups.
    const FRAMES: usize = 16;
    let primary = |partition: PartitionId| view.partitions[partition.index()].primary();
    let (mut shards, mut frames) = (BTreeMap::<_, (usize, (Vec<_>, usize))>::new(), Vec::new());
    pieces.iter().for_each(|&(partition, bytes)| shards.entry(primary(partition)).or_default().0 += bytes);
    for (partition, bytes) in pieces {
        let (total, frame) = shards.entry(primary(partition)).or_default();
        frame.0.push(partition);
        frame.1 += bytes;
        if frame.1 >= (*total / FRAMES).clamp(least_bytes, 4 * least_bytes) {
            frames.push(std::mem::take(frame));
        }
    }
    frames.extend(shards.into_values().map(|(_, frame)| frame).filter(|(partitions, _)| !partitions.is_empty()));
    frames
}
