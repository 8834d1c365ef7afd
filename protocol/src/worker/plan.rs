//! The plan of a call: its keys cut into pieces, with repeats merged. It is a pure function of the keys and the groups.

use std::cell::RefCell;
use std::ops::Range;

use paramesh_messages::{Declaration, Groups, PartitionId, PartitionRange};
use paramesh_tables::{copy_row, prefetch_row, unrolled};

/// How many rows ahead a copy asks for memory.
const AHEAD: usize = 12;

/// Enough pieces for both ends to work at once. With more keys than fill these, pieces grow, and cost fewer wake-ups.
const PIECES: usize = 16;

/// A call has parts, one for each table that it names. It travels as pieces of about a frame, each of which has all the
/// call's keys in some consecutive partitions of one group. A segment is one part's keys in one piece.
#[derive(Debug, Default)]
pub struct Plan {
    /// Without repeats, by piece and then by part.
    keys: Vec<u64>,
    /// Where in its part each key first comes.
    firsts: Vec<u32>,
    /// Each key's part.
    parts: Vec<u32>,
    /// A later position of a key, and that key's place in its segment, in input order.
    repeats: Vec<(u32, u32)>,
    segments: Vec<Span>,
    /// In order. None is without keys.
    pieces: Vec<PartitionRange>,
    /// The first segment of each piece, and then how many there are.
    starts: Vec<u32>,
}

#[derive(Debug)]
struct Span {
    part: u32,
    keys: Range<u32>,
    repeats: Range<u32>,
}

pub struct Segment<'a> {
    pub part: usize,
    pub keys: &'a [u64],
    /// These go on past the segment, to the rows that are wanted next.
    firsts: &'a [u32],
    parts: &'a [u32],
    repeats: &'a [(u32, u32)],
}

/// Where a part's rows are in the caller's memory. It serves only to ask for them early.
#[derive(Clone, Copy)]
pub struct PrefetchBase {
    address: usize,
    row_bytes: usize,
}

impl PrefetchBase {
    pub fn of<T>(rows: &[T], width: usize) -> PrefetchBase {
        PrefetchBase { address: rows.as_ptr().addr(), row_bytes: width * size_of::<T>() }
    }
}

#[derive(Default)]
struct Scratch {
    homes: Vec<u16>,
    /// A hash table of places in the plan's keys, plus one. Places before the present segment count as empty, which
    /// saves clearing it.
    seen: Vec<u32>,
}

#[inline]
fn wide(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

/// Halves `range` until each part has at most `most_bytes` or is one partition. `bytes_before` has the bytes in all the
/// partitions before each. Every cut is at the roundest number within its range, so that the pieces of different calls
/// nest, and a server that adds up a step's gradients can do so piece by piece.
fn cut(range: PartitionRange, bytes_before: &[usize], most_bytes: usize, pieces: &mut Vec<PartitionRange>) {
    match bytes_before[range.end as usize] - bytes_before[range.start as usize] {
        0 => {}
        bytes if bytes <= most_bytes || range.len() == 1 => pieces.push(range),
        _ => {
            let shift = (range.start ^ (range.end - 1)).ilog2();
            let middle = (range.end - 1) >> shift << shift;
            cut(PartitionRange { end: middle, ..range }, bytes_before, most_bytes, pieces);
            cut(PartitionRange { start: middle, ..range }, bytes_before, most_bytes, pieces);
        }
    }
}

impl Plan {
    /// The most keys in one call.
    pub const MAX_KEYS: usize = 1 << 31;
    /// A thread keeps the scratch memory of calls with up to this many keys.
    const KEPT_KEYS: usize = 1 << 20;

    pub fn new(parts: &[(&Declaration, &[u64])], groups: &Groups, frame_bytes: usize) -> Plan {
        thread_local! {
            static SCRATCH: RefCell<Scratch> = RefCell::default();
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let pieces = Plan::choose_pieces(parts, groups, frame_bytes, &mut scratch.homes);
            let mut plan = Plan::sorted(parts, pieces, &scratch.homes);
            plan.merge_repeats(parts, &mut scratch.seen);
            if scratch.homes.len() > Plan::KEPT_KEYS {
                *scratch = Scratch::default();
            }
            plan
        })
    }

    /// Returns the pieces, some of which may have no keys, and leaves the number of each key's piece in `homes`.
    fn choose_pieces(
        parts: &[(&Declaration, &[u64])],
        groups: &Groups,
        frame_bytes: usize,
        homes: &mut Vec<u16>,
    ) -> Vec<PartitionRange> {
        homes.clear();
        for (table, keys) in parts {
            let partition = table.partitioner(groups.partition_count());
            homes.extend(keys.iter().map(|&key| partition(key).0 as u16));
        }
        let key_bytes = |table: &Declaration| 8 + 4 * table.width();
        let total_bytes = parts.iter().map(|(table, keys)| key_bytes(table) * keys.len()).sum::<usize>();
        // Halving leaves pieces between half of this size and all of it.
        let most_bytes = (total_bytes / PIECES).clamp(frame_bytes, 4 * frame_bytes) * 3 / 2;
        if total_bytes <= most_bytes {
            homes.iter_mut().for_each(|home| *home = groups.position(PartitionId((*home).into())));
            return groups.ranges().into();
        }

        let (mut bytes_before, mut rest) = (vec![0; groups.partition_count() + 1], &homes[..]);
        for (table, keys) in parts {
            let (bytes, part) = (key_bytes(table), rest.split_off(..keys.len()).unwrap_or_default());
            part.iter().for_each(|&home| bytes_before[usize::from(home)] += bytes);
        }
        bytes_before.iter_mut().fold(0, |sum, bytes| sum + std::mem::replace(bytes, sum));
        let (mut pieces, mut piece_of) = (Vec::new(), vec![0; groups.partition_count()]);
        groups.ranges().iter().for_each(|&group| cut(group, &bytes_before, most_bytes, &mut pieces));
        pieces
            .iter()
            .enumerate()
            .for_each(|(piece, range)| piece_of[range.start as usize..range.end as usize].fill(piece as u16));
        homes.iter_mut().for_each(|home| *home = piece_of[usize::from(*home)]);
        pieces
    }

    /// A counting sort, which is stable: within a piece, parts and positions stay in order. It leaves `firsts` counting
    /// through all parts, and `starts` with where each piece's keys end.
    fn sorted(parts: &[(&Declaration, &[u64])], pieces: Vec<PartitionRange>, homes: &[u16]) -> Plan {
        let mut ends = vec![0u32; pieces.len()];
        homes.iter().for_each(|&home| ends[usize::from(home)] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let (mut keys, mut firsts, mut position) = (vec![0; homes.len()], vec![0; homes.len()], 0);
        for (_, part) in parts {
            for (&key, &home) in part.iter().zip(&homes[position as usize..]) {
                let end = &mut ends[usize::from(home)];
                (keys[*end as usize], firsts[*end as usize]) = (key, position);
                (*end, position) = (*end + 1, position + 1);
            }
        }
        Plan { keys, firsts, pieces, starts: ends, ..Plan::default() }
    }

    /// Cuts the sorted keys into segments, and moves them together as it takes the repeats out.
    fn merge_repeats(&mut self, parts: &[(&Declaration, &[u64])], seen: &mut Vec<u32>) {
        let part_ends: Vec<_> = parts
            .iter()
            .scan(0, |end, (_, keys)| Some(*end + keys.len() as u32).inspect(|&next| *end = next))
            .collect();
        self.parts = vec![0; self.keys.len()];
        let (keys, firsts, owners) = (&mut self.keys[..], &mut self.firsts[..], &mut self.parts[..]);
        let (mut at, mut kept) = (0, 0);
        seen.clear();
        for (piece, end) in std::mem::take(&mut self.pieces).into_iter().zip(std::mem::take(&mut self.starts)) {
            let end = end as usize;
            if at == end {
                continue;
            }
            self.pieces.push(piece);
            self.starts.push(self.segments.len() as u32);
            // Sparse, so that the first probe nearly always settles it, unless that would take it out of the cache.
            let size = (16 * (end - at)).min(32_768).max(2 * (end - at)).next_power_of_two();
            seen.resize(size.max(seen.len()), 0);
            let (seen, shift, mut part) = (&mut seen[..size], 64 - size.ilog2(), 0);
            while at < end {
                while part_ends[part] <= firsts[at] {
                    part += 1;
                }
                let (part_end, first, first_repeat) = (part_ends[part], kept as u32, self.repeats.len() as u32);
                let offset = part_end - parts[part].1.len() as u32;
                while at < end && firsts[at] < part_end {
                    let (key, position) = (keys[at], firsts[at] - offset);
                    let mut slot = ((key ^ key >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift) as usize;
                    while seen[slot] > first && keys[seen[slot] as usize - 1] != key {
                        slot = (slot + 1) & (size - 1);
                    }
                    if seen[slot] > first {
                        self.repeats.push((position, seen[slot] - 1 - first));
                    } else {
                        (keys[kept], firsts[kept], owners[kept]) = (key, position, part as u32);
                        kept += 1;
                        seen[slot] = kept as u32;
                    }
                    at += 1;
                }
                let repeats = first_repeat..self.repeats.len() as u32;
                self.segments.push(Span { part: part as u32, keys: first..kept as u32, repeats });
            }
        }
        self.starts.push(self.segments.len() as u32);
        self.keys.truncate(kept);
        self.firsts.truncate(kept);
    }

    pub fn pieces(&self) -> &[PartitionRange] {
        &self.pieces
    }

    /// The segments of one of its pieces.
    #[inline]
    pub fn segments(&self, piece: PartitionRange) -> impl Iterator<Item = Segment<'_>> {
        let segments = self.pieces.binary_search(&piece).map_or(0..0, |at| self.starts[at]..self.starts[at + 1]);
        self.segments[wide(&segments)].iter().map(|span| Segment {
            part: span.part as usize,
            keys: &self.keys[wide(&span.keys)],
            firsts: &self.firsts[span.keys.start as usize..],
            parts: &self.parts[span.keys.start as usize..],
            repeats: &self.repeats[wide(&span.repeats)],
        })
    }
}

/// The row at `position`. A tensor's last block may be short.
#[inline]
fn row(len: usize, position: u32, width: usize) -> Range<usize> {
    position as usize * width..len.min((position as usize + 1) * width)
}

impl Segment<'_> {
    #[inline(always)]
    fn look_ahead(&self, place: usize, all: &[PrefetchBase]) {
        if let Some(&later) = self.firsts.get(place + AHEAD) {
            let PrefetchBase { address, row_bytes } = all[self.parts[place + AHEAD] as usize];
            prefetch_row(std::ptr::without_provenance(address), later as usize, row_bytes);
        }
    }

    /// Copies the segment's rows of `input` to `out`. A repeated key's rows are added up in input order or, without
    /// `sum`, its last one stands.
    pub fn gather(&self, input: &[f32], width: usize, sum: bool, out: &mut [f32], all: &[PrefetchBase]) {
        unrolled(
            width,
            #[inline(always)]
            |width| {
                for (place, (out, &first)) in out.chunks_exact_mut(width.max(1)).zip(self.firsts).enumerate() {
                    self.look_ahead(place, all);
                    match input[first as usize * width..].split_at_checked(width) {
                        Some((values, _)) => copy_row(out, values),
                        None => {
                            let values = &input[first as usize * width..];
                            out[..values.len()].copy_from_slice(values);
                            out[values.len()..].fill(0.0);
                        }
                    }
                }
            },
        );
        for &(position, place) in self.repeats {
            let (values, out) =
                (&input[row(input.len(), position, width)], &mut out[place as usize * width..][..width]);
            if sum {
                out.iter_mut().zip(values).for_each(|(out, value)| *out += value);
            } else {
                out.copy_from_slice(values);
            }
        }
    }

    /// Has `copy` bring each of the segment's `rows`, which are `stride` apart, to every position of `out` that asked
    /// for it.
    #[inline(always)]
    pub fn scatter<T>(
        &self,
        rows: &[T],
        stride: usize,
        out: &mut [T],
        width: usize,
        all: &[PrefetchBase],
        copy: impl Fn(&[T], &mut [T]),
    ) {
        let len = out.len();
        for (place, (values, &first)) in rows.chunks_exact(stride).zip(self.firsts).enumerate() {
            self.look_ahead(place, all);
            match out[first as usize * width..].split_at_mut_checked(width) {
                Some((out, _)) => copy(values, out),
                None => copy(values, &mut out[first as usize * width..]),
            }
        }
        for &(position, place) in self.repeats {
            copy(&rows[place as usize * stride..][..stride], &mut out[row(len, position, width)]);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use paramesh_messages::Shape;

    use super::*;

    #[test]
    fn each_key_travels_once_with_its_gradients_summed_in_input_order() {
        let (mut random, table) = (fastrand::Rng::with_seed(5), Declaration::new("t", Shape::Table { dim: 1 }));
        for _ in 0..200 {
            let (partitions, range) = (random.usize(1..20), random.u64(1..300));
            let mut part = || Vec::from_iter((0..random.usize(..200)).map(|_| random.u64(..range) << 32));
            let keys = [part(), part()];
            let inputs = keys.each_ref().map(|keys| Vec::from_iter(keys.iter().map(|_| random.f32() * 1e4)));
            let (middle, end) = (random.u32(..partitions as u32), partitions as u32);
            let groups = [PartitionRange { start: 0, end: middle }, PartitionRange { start: middle, end }];
            let groups = Groups::new(groups.into_iter().filter(|group| !group.is_empty()));
            let plan = Plan::new(&[(&table, &keys[0]), (&table, &keys[1])], &groups, 16 << random.u32(..10));
            assert!(plan.pieces().is_sorted_by(|left, right| left.end <= right.start));
            let all = inputs.each_ref().map(|input| PrefetchBase::of(input, 1));

            let (mut sent, mut echoed) = (Vec::new(), keys.each_ref().map(|keys| vec![u64::MAX; keys.len()]));
            for &piece in plan.pieces() {
                assert_eq!(groups.overlapping(piece).len(), 1);
                for segment in plan.segments(piece) {
                    assert!(segment.keys.iter().all(|&key| piece.contains(table.partitioner(partitions)(key))));
                    let mut sums = vec![0.0; segment.keys.len()];
                    segment.gather(&inputs[segment.part], 1, true, &mut sums, &all);
                    sent.extend(segment.keys.iter().map(|&key| (segment.part, key)).zip(sums));
                    segment.scatter(segment.keys, 1, &mut echoed[segment.part], 1, &all, |key, out| out[0] = key[0]);
                }
            }
            let mut expected = BTreeMap::new();
            for part in 0..2 {
                keys[part]
                    .iter()
                    .zip(&inputs[part])
                    .for_each(|(&key, value)| *expected.entry((part, key)).or_insert(0.0) += value);
            }
            sent.sort_by_key(|(key, _)| *key);
            assert_eq!(sent, Vec::from_iter(expected));
            assert_eq!(echoed, keys);
        }
    }
}
