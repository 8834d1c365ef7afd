//! The plan of a call: its keys grouped by partition, with repeats merged. It is a pure function of the keys.

use std::cell::RefCell;
use std::ops::Range;

use paramesh_messages::{Declaration, PartitionId, mix};
use paramesh_tables::{copy_row, prefetch_row};

/// How many rows ahead a copy asks for memory.
const AHEAD: usize = 12;

/// A call has parts, one for each table that it names. A segment is one part's keys in one partition.
#[derive(Debug, Default)]
pub struct Plan {
    /// Without repeats, by partition and then by part.
    keys: Vec<u64>,
    /// Where in its part each key first comes.
    firsts: Vec<u32>,
    /// A later position of a key, and that key's place in its segment, in input order.
    repeats: Vec<(u32, u32)>,
    segments: Vec<Span>,
    /// Those with any keys, in order, each with its segments.
    partitions: Vec<(PartitionId, Range<u32>)>,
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
    repeats: &'a [(u32, u32)],
}

#[derive(Default)]
struct Scratch {
    homes: Vec<u16>,
    /// Positions among all the call's keys. They are all that is sorted, so that the sort stays in the cache.
    items: Vec<u32>,
    seen: Vec<u32>,
}

#[inline]
fn wide(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl Plan {
    /// The most keys in one call.
    pub const MAX_KEYS: usize = 1 << 31;
    /// A thread keeps the scratch memory of calls with up to this many keys.
    const KEPT_KEYS: usize = 1 << 20;

    pub fn new(parts: &[(&Declaration, &[u64])], partitions: usize) -> Plan {
        thread_local! {
            static SCRATCH: RefCell<Scratch> = RefCell::default();
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let plan = Plan::build(parts, partitions, scratch);
            if scratch.items.len() > Plan::KEPT_KEYS {
                *scratch = Scratch::default();
            }
            plan
        })
    }

    fn build(
        parts: &[(&Declaration, &[u64])],
        partitions: usize,
        Scratch { homes, items, seen }: &mut Scratch,
    ) -> Plan {
        // A counting sort, which is stable: within a partition, parts and positions stay in order.
        homes.clear();
        for (table, keys) in parts {
            let partition = table.partitioner(partitions);
            homes.extend(keys.iter().map(|&key| partition(key).0 as u16));
        }
        let mut ends = vec![0u32; partitions];
        homes.iter().for_each(|&home| ends[usize::from(home)] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        items.resize(homes.len().max(items.len()), 0);
        for (&home, position) in homes.iter().zip(0..) {
            let end = &mut ends[usize::from(home)];
            items[*end as usize] = position;
            *end += 1;
        }
        let part_ends: Vec<_> = parts
            .iter()
            .scan(0, |end, (_, keys)| Some(*end + keys.len() as u32).inspect(|&next| *end = next))
            .collect();

        let mut plan =
            Plan { keys: Vec::with_capacity(homes.len()), firsts: Vec::with_capacity(homes.len()), ..Plan::default() };
        let mut start = 0;
        seen.clear();
        for (partition, end) in PartitionId::all(partitions).zip(ends) {
            if end > start {
                let first = plan.segments.len() as u32;
                let (mut items, mut part) = (&items[wide(&(start..end))], 0);
                while let Some(&next) = items.first() {
                    while part_ends[part] <= next {
                        part += 1;
                    }
                    let keys = parts[part].1;
                    let segment;
                    (segment, items) = items.split_at(items.iter().take_while(|&&item| item < part_ends[part]).count());
                    plan.add_segment(part, keys, part_ends[part] - keys.len() as u32, segment, seen);
                }
                plan.partitions.push((partition, first..plan.segments.len() as u32));
            }
            start = end;
        }
        plan
    }

    /// `seen` is a hash table of places in `keys`, plus one. Places before this segment count as empty, which saves
    /// clearing it.
    fn add_segment(&mut self, part: usize, keys: &[u64], offset: u32, items: &[u32], seen: &mut Vec<u32>) {
        // Sparse, so that the first probe nearly always settles it, unless that would take it out of the cache.
        let size = (16 * items.len()).min(4096).max(2 * items.len()).next_power_of_two();
        if seen.len() < size {
            seen.resize(size, 0);
        }
        let (first, first_repeat) = (self.keys.len() as u32, self.repeats.len() as u32);
        for &item in items {
            let (position, key) = (item - offset, keys[(item - offset) as usize]);
            // The high bits of this hash chose the partition, and its low bits are still random.
            let mut slot = mix(key) as usize & (size - 1);
            while seen[slot] > first && self.keys[seen[slot] as usize - 1] != key {
                slot = (slot + 1) & (size - 1);
            }
            if seen[slot] > first {
                self.repeats.push((position, seen[slot] - 1 - first));
            } else {
                self.keys.push(key);
                self.firsts.push(position);
                seen[slot] = self.keys.len() as u32;
            }
        }
        let (keys, repeats) = (first..self.keys.len() as u32, first_repeat..self.repeats.len() as u32);
        self.segments.push(Span { part: part as u32, keys, repeats });
    }

    /// The partitions that have any keys.
    pub fn partitions(&self) -> impl ExactSizeIterator<Item = PartitionId> {
        self.partitions.iter().map(|(partition, _)| *partition)
    }

    #[inline]
    pub fn segments(&self, partition: PartitionId) -> impl Iterator<Item = Segment<'_>> {
        let found = self.partitions.binary_search_by_key(&partition, |(partition, _)| *partition);
        self.segments[found.map_or(0..0, |at| wide(&self.partitions[at].1))].iter().map(|span| Segment {
            part: span.part as usize,
            keys: &self.keys[wide(&span.keys)],
            firsts: &self.firsts[span.keys.start as usize..],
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
    fn look_ahead<T>(&self, place: usize, rows: &[T], width: usize) {
        if let Some(&later) = self.firsts.get(place + AHEAD) {
            prefetch_row(rows, later as usize, width);
        }
    }

    /// Copies the segment's rows of `input` to `out`. A repeated key's rows are added up in input order or, without
    /// `sum`, its last one stands.
    pub fn gather(&self, input: &[f32], width: usize, sum: bool, out: &mut [f32]) {
        for (place, out) in out.chunks_exact_mut(width.max(1)).enumerate() {
            self.look_ahead(place, input, width);
            let values = &input[row(input.len(), self.firsts[place], width)];
            copy_row(&mut out[..values.len()], values);
            if values.len() < width {
                out[values.len()..].fill(0.0);
            }
        }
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

    /// Copies each of the segment's `rows` to every position of `out` that asked for it.
    pub fn scatter<T: Copy>(&self, rows: &[T], width: usize, out: &mut [T]) {
        let copy = |out: &mut [T], position, place: usize| {
            let range = row(out.len(), position, width);
            copy_row(&mut out[range.clone()], &rows[place * width..][..range.len()]);
        };
        for place in 0..self.keys.len() {
            self.look_ahead(place, out, width);
            copy(out, self.firsts[place], place);
        }
        self.repeats.iter().for_each(|&(position, place)| copy(out, position, place as usize));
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
            let plan = Plan::new(&[(&table, &keys[0]), (&table, &keys[1])], partitions);

            let (mut sent, mut echoed) = (Vec::new(), keys.each_ref().map(|keys| vec![u64::MAX; keys.len()]));
            for partition in plan.partitions() {
                for segment in plan.segments(partition) {
                    assert!(segment.keys.iter().all(|&key| table.partitioner(partitions)(key) == partition));
                    let mut sums = vec![0.0; segment.keys.len()];
                    segment.gather(&inputs[segment.part], 1, true, &mut sums);
                    sent.extend(segment.keys.iter().map(|&key| (segment.part, key)).zip(sums));
                    segment.scatter(segment.keys, 1, &mut echoed[segment.part]);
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
