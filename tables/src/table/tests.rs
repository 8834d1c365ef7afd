use std::collections::{BTreeMap, BTreeSet};

use paramesh_messages::{Adagrad, Adam, Declaration, Dtype, Init, Shape, Step, TableId};

use super::*;
use crate::{Lookups, Vectors, Wanted, widen};

const ONLY: PartitionId = PartitionId(0);

pub fn declaration(dim: usize) -> Declaration {
    Declaration { init: Init::Uniform { low: -1.0, high: 1.0 }, ..Declaration::new("t", Shape::Table { dim }) }
}

/// A table with all of `count` partitions.
fn spread(declared: Declaration, count: usize) -> Table {
    Table::new(Arc::new(TableDef { id: TableId(0), salt: 5, declared }), PartitionRange::all(count), count)
}

fn rows(declared: Declaration) -> Table {
    spread(declared, 1)
}

/// A table, with all that its methods need.
pub struct Bench {
    rows: Table,
    arena: Arena,
    lookups: Lookups,
    stamp: u32,
    now: Step,
}

impl Bench {
    pub fn new(declared: Declaration) -> Bench {
        Bench { rows: rows(declared), arena: Arena::default(), lookups: Lookups::default(), stamp: 0, now: 0 }
    }

    fn writer(&mut self) -> (&mut Table, Writer<'_>) {
        let partitions = self.rows.partitions;
        (
            &mut self.rows,
            Writer {
                arena: &mut self.arena,
                lookups: &mut self.lookups,
                partitions,
                stamp: self.stamp,
                now: self.now,
                step: self.now,
            },
        )
    }

    pub fn assign(&mut self, keys: &[u64], values: &[f32]) {
        let (rows, writer) = self.writer();
        rows.assign(writer, keys, values, values.len() / keys.len());
    }

    pub fn push_with(&mut self, vectors: Vectors, keys: &[u64], gradients: &[f32], lr: f32) -> u64 {
        let (rows, writer) = self.writer();

        rows.push_with(vectors, writer, keys, gradients, lr)
    }

    fn push(&mut self, keys: &[u64], gradient: f32) {
        self.push_with(Vectors::best(), keys, &vec![gradient; keys.len() * self.rows.layout().width], 1.0);
    }

    fn find(&mut self, keys: &[u64]) -> Vec<Slot> {
        self.lookups.find_in(&self.arena, &self.rows, keys).into()
    }

    pub fn stored(&mut self, key: u64) -> Vec<f32> {
        let slots = self.find(&[key]);
        self.rows.format.stored(&self.arena, &slots).flatten().copied().collect()
    }

    fn pull(&mut self, key: u64) -> Vec<f32> {
        let (slots, layout) = (self.find(&[key]), self.rows.layout());
        let (mut words, mut weights) = (vec![0.0; layout.weight_words], vec![0.0; layout.width]);
        self.rows.format.read(&self.arena, &slots, self.now, false, &mut words);
        widen(layout.dtype, &words, &mut weights);
        weights
    }
}

fn contents(rows: &Table, arena: &Arena, count: usize) -> Vec<(u64, f32)> {
    let (mut found, mut from) = (Vec::new(), Some(0));
    while let Some(position) = from {
        let slots;
        (slots, from) = rows.rows(ONLY).map(|rows| rows.scan(arena, position, count)).unwrap_or_default();
        found.extend(slots.iter().zip(rows.format.stored(arena, &slots)).map(|(slot, row)| (slot.key, row[0])));
    }
    found.sort_by_key(|(key, _)| *key);
    found
}

#[test]
fn rows_behave_as_a_map_through_growth_and_removal() {
    let mut random = fastrand::Rng::with_seed(2);
    let (mut arena, mut rows) = (Arena::default(), rows(declaration(3)));
    let mut model = BTreeMap::new();
    for round in 0..40_000u32 {
        let key = [0, u64::MAX, random.u64(..3000) << 32, random.u64(..3000)][random.usize(..4)];
        if random.u32(..40_000) < round {
            assert_eq!(rows.remove(&mut arena, key, 0), model.remove(&key).is_some());
        } else {
            rows.load(ONLY, &mut arena, &[key], &[round as f32; 3], 3, 0);
            model.insert(key, round as f32);
        }
        if round % 2000 == 0 {
            assert_eq!(contents(&rows, &arena, random.usize(1..500)), Vec::from_iter(model.clone()));
        }
    }
    assert_eq!(rows.len(), model.len());
    rows.release(&mut arena);
    assert_eq!(arena.used_bytes(), 0);
}

#[test]
fn one_lookup_finds_the_keys_of_many_tables_and_no_others() {
    let (mut random, mut arena, mut lookups) = (fastrand::Rng::with_seed(4), Arena::default(), Lookups::default());
    // Table `n` has the keys below its size, each with the value `n`. The sizes fill the indexes to every degree.
    let sizes = Vec::from_iter((0..60).map(|number| number * number));
    let mut tables = Vec::from_iter(sizes.iter().map(|_| rows(declaration(1))));
    for (number, (rows, &size)) in tables.iter_mut().zip(&sizes).enumerate() {
        (0..size).for_each(|key| rows.load(ONLY, &mut arena, &[key], &[number as f32], 1, 0));
    }
    for _ in 0..50 {
        let mut keys = |size| Vec::from_iter((0..random.usize(..3) * 60).map(|_| random.u64(..=2 * size)));
        let keys = Vec::from_iter(sizes.iter().map(|&size| keys(size)));
        let wanted = Vec::from_iter(tables.iter().zip(&keys).map(|(rows, keys)| Wanted { table: rows, keys, tag: () }));
        let mut slots = lookups.find(&arena, &wanted).iter();
        for (number, keys) in keys.iter().enumerate() {
            for (&key, slot) in keys.iter().zip(&mut slots) {
                let value = slot.has_row().then(|| arena.get::<f32>(slot.row, 1)[0]);
                assert_eq!((slot.key, value), (key, (key < sizes[number]).then_some(number as f32)));
            }
        }
    }
}

#[test]
fn a_lookup_is_remembered_for_a_while_after_its_list_is_full() {
    let mut bench = Bench::new(Declaration { init: Init::Zeros, ..declaration(1) });
    let (other, many) = (rows(declaration(1)), Vec::from_iter(0..100_000));
    bench.push(&[1, 2], -1.0);
    bench.find(&[1, 2]);
    for (is_known, expected) in [(true, 2.0), (true, 3.0), (false, 4.0)] {
        bench.lookups.find_in(&bench.arena, &other, &many);
        assert_eq!(bench.lookups.recall(&bench.rows, &[1, 2]).is_some(), is_known);
        bench.push(&[1, 2], -1.0);
        assert_eq!(contents(&bench.rows, &bench.arena, 64), [(1, expected), (2, expected)]);
    }
}

#[test]
fn a_scan_sees_each_old_row_once_while_the_index_grows() {
    let mut bench = Bench::new(declaration(1));
    bench.push(&Vec::from_iter(0..500), 1.0);
    let (mut seen, mut from, mut fresh) = (Vec::new(), Some(0), 1000);
    while let Some(position) = from {
        let slots;
        (slots, from) = bench.rows.rows[0].scan(&bench.arena, position, 200);
        seen.extend(slots.iter().map(|slot| slot.key).filter(|&key| key < 500));
        bench.push(&Vec::from_iter(fresh..fresh + 100), 1.0);
        fresh += 100;
    }
    seen.sort();
    assert_eq!(seen, Vec::from_iter(0..500));
}

#[test]
fn a_push_after_a_lookup_notices_what_has_changed_since() {
    let (mut bench, mut random) =
        (Bench::new(Declaration { init: Init::Zeros, ..declaration(1) }), fastrand::Rng::with_seed(3));
    let mut model = BTreeMap::new();
    for _ in 0..2000 {
        let mut keys = Vec::from_iter(0..30);
        random.shuffle(&mut keys);
        bench.find(&keys[..20]);
        match random.u32(..5) {
            0 => _ = (bench.rows.remove(&mut bench.arena, keys[3], 0), model.remove(&keys[3])),
            1 => bench.stamp += 1,
            2 => keys.swap(7, 25),
            3 => keys[1..20].reverse(),
            _ => {}
        }
        bench.push(&keys[..20], -1.0);
        keys[..20].iter().for_each(|&key| *model.entry(key).or_default() += 1.0);
        assert_eq!(contents(&bench.rows, &bench.arena, 64), Vec::from_iter(model.clone()));
        assert!(bench.find(&keys[..20]).iter().all(|slot| slot.stamp == bench.stamp));
    }
}

#[test]
fn trimming_leaves_other_rows_alone_and_its_pages_usable() {
    let mut arena = Arena::default();
    let [mut kept, mut dropped, mut later] = [100; 3].map(declaration).map(rows);
    for key in 0..2000 {
        kept.load(ONLY, &mut arena, &[key], &[key as f32; 100], 100, 0);
        dropped.load(ONLY, &mut arena, &[key], &[-1.0; 100], 100, 0);
    }
    dropped.release(&mut arena);
    while arena.trim(7) {}
    (0..2000).for_each(|key| later.load(ONLY, &mut arena, &[key], &[key as f32; 100], 100, 0));
    let expected = Vec::from_iter((0..2000).map(|key| (key, key as f32)));
    assert_eq!(contents(&kept, &arena, 64), expected);
    assert_eq!(contents(&later, &arena, 64), expected);
}

#[test]
fn an_expired_row_is_new_whether_or_not_it_was_swept() {
    let declared = Declaration { ttl: Some(2), optimizer: Adagrad::new(1.0).into(), ..declaration(2) };
    for is_swept in [false, true] {
        let mut bench = Bench::new(declared.clone());
        let first = bench.pull(7);
        bench.push(&[7], 3.0);
        let once = bench.pull(7);
        for (now, expected) in [(2, &once), (3, &first)] {
            bench.now = now;
            bench.rows.sweep(0, &mut bench.arena, now, if is_swept { 100 } else { 0 });
            assert_eq!(&bench.pull(7), expected);
        }
        assert_eq!(bench.rows.is_empty(), is_swept);
        bench.push(&[7], 3.0);
        assert_eq!(bench.pull(7), once, "the accumulator starts again");
    }
}

#[test]
fn memory_stops_growing_when_old_keys_expire_as_fast_as_new_ones_come() {
    let (mut bench, mut used) = (Bench::new(Declaration { ttl: Some(20), ..declaration(8) }), Vec::new());
    for step in 0..400 {
        bench.now = step;
        bench.push(&Vec::from_iter(step * 500..(step + 1) * 500), 1.0);
        bench.rows.sweep_for_new_rows(&mut bench.arena, step);
        used.push(bench.arena.used_bytes());
    }
    assert!(used[399] <= used[100] * 21 / 20 && bench.rows.len() < 21 * 500 * 4 / 3, "{used:?}");
}

#[test]
fn bf16_keeps_updates_that_are_far_below_its_precision() {
    let mut bench = Bench::new(Declaration { dtype: Dtype::Bf16, ..declaration(501) });
    bench.assign(&[1], &[1.0; 501]);
    (0..5000).for_each(|_| bench.push(&[1], -1e-4));
    let weights = bench.pull(1);
    let mean = weights.iter().sum::<f32>() / 501.0;
    assert!((mean - 1.5).abs() < 0.01 && weights.iter().all(|weight| (weight - 1.5).abs() < 0.3), "{weights:?}");
    assert_eq!(bench.stored(1).len(), 251);
}

#[test]
fn growth_is_never_underestimated_and_compaction_gives_back_all_that_removed_rows_took() {
    let mut random = fastrand::Rng::with_seed(6);
    for dim in [1, 7, 64, 530, 3000] {
        let (mut bench, mut stored, mut next) = (Bench::new(declaration(dim)), Vec::new(), 0);
        for _ in 0..30 {
            let keys = Vec::from_iter(next..next + random.u64(1..300));
            let expected = bench.arena.used_bytes()
                + bench
                    .rows
                    .growth_bytes(&bench.arena, &mut bench.lookups, &keys)
                    .into_iter()
                    .map(|(_, bytes)| bytes)
                    .sum::<usize>();
            bench.assign(&keys, &Vec::from_iter(keys.iter().flat_map(|&key| vec![key as f32; dim])));
            assert!(bench.arena.used_bytes() <= expected, "dim {dim}");
            next += keys.len() as u64;
            stored.extend(keys);
            random.shuffle(&mut stored);
            stored
                .drain(..random.usize(..stored.len()))
                .for_each(|key| assert!(bench.rows.remove(&mut bench.arena, key, 0)));
            bench.rows.compact(0, &mut bench.arena, 4);
            assert!(stored.iter().all(|&key| bench.pull(key) == vec![key as f32; dim]), "dim {dim}");
        }
        stored.into_iter().for_each(|key| assert!(bench.rows.remove(&mut bench.arena, key, 0)));
        bench.rows.compact(0, &mut bench.arena, 4);
        assert_eq!(bench.arena.used_bytes(), 0);
    }
}

#[test]
fn a_group_gives_the_bits_of_its_partitions_on_their_own_even_if_it_is_split_halfway() {
    const COUNT: usize = 7;
    let mut random = fastrand::Rng::with_seed(8);
    for (dtype, min_count) in [(Dtype::F32, 1), (Dtype::Bf16, 1), (Dtype::F32, 2)] {
        let declared = Declaration { optimizer: Adam::new(0.1).into(), dtype, min_count, ..declaration(3) };
        let (home, mut apart) = (declared.partitioner(COUNT), [(); COUNT].map(|()| Bench::new(declared.clone())));
        let mut group = Bench { rows: spread(declared.clone(), COUNT), ..Bench::new(declared.clone()) };
        let mut other_half = None;
        for round in 0..200 {
            if round == 100 {
                let (before, after) = group.rows.split(PartitionId(3));
                (group.rows, other_half) = (before, Some(after));
            }
            let keys = Vec::from_iter(BTreeSet::from_iter((0..random.usize(1..9)).map(|_| random.u64(..60))));
            let gradient = random.f32() - 0.5;
            // Each half passes over the other's keys.
            group.push(&keys, gradient);
            if let Some(other) = &mut other_half {
                std::mem::swap(&mut group.rows, other);
                group.push(&keys, gradient);
                std::mem::swap(&mut group.rows, other);
            }
            for (partition, bench) in PartitionId::all(COUNT).zip(&mut apart) {
                bench.push(&Vec::from_iter(keys.iter().copied().filter(|&key| home(key) == partition)), gradient);
            }
        }
        for half in [None, other_half] {
            group.rows = half.unwrap_or(group.rows);
            let partitions = group.rows.partitions;
            for key in (0..60).filter(|&key| partitions.contains(home(key))) {
                assert_eq!(group.pull(key), apart[home(key).index()].pull(key), "{dtype:?}, key {key}");
            }
            assert_eq!(group.rows.len(), partitions.iter().map(|partition| apart[partition.index()].rows.len()).sum());
        }
    }
}
