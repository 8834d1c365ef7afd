//! Gathers a call's pieces into frames.

use std::collections::BTreeMap;

use paramesh_messages::{PartitionRange, View};

/// Groups pieces by their primary into frames of at least `least_bytes` where there are that many, and returns each frame
/// with its bytes. The primaries take turns, so that all of them have work early.
pub fn into_frames(
    view: &View,
    pieces: Vec<(PartitionRange, usize)>,
    least_bytes: usize,
) -> Vec<(Vec<PartitionRange>, usize)> {
    let mut shards = BTreeMap::<_, Vec<(Vec<_>, usize)>>::new();
    for (partitions, bytes) in pieces {
        let frames = shards.entry(view.placement(partitions).primary()).or_default();
        match frames.last_mut().filter(|(_, total)| *total < least_bytes) {
            Some((frame, total)) => {
                frame.push(partitions);
                *total += bytes;
            }
            None => frames.push((vec![partitions], bytes)),
        }
    }
    let mut frames = Vec::from_iter(shards.into_values().flat_map(|frames| frames.into_iter().enumerate()));
    frames.sort_by_key(|&(turn, _)| turn);
    frames.into_iter().map(|(_, frame)| frame).collect()
}
