//! A partition: the state machine that its log drives. Applying an entry is a pure function of the entries before it,
//! and never fails, so all copies stay the same (SAME).

mod clocks;
mod reads;
mod round;
mod snapshot;
mod transfer;

use std::collections::BTreeMap;
use std::sync::Arc;

use clocks::Clocks;
use paramesh_messages::{
    Blob, Command, Config, Epoch, Error, Op, PartitionId, Rank, Reduce, Section, Step, Verb, Write, sections,
};
use paramesh_tables::{Address, Arena, Rows};
use round::Round;
use serde::{Deserialize, Serialize};
use snapshot::{Gathered, History};
pub use snapshot::{Reader, Snapshot};

use crate::Limits;
use crate::checkpoint::BlockKind;
use crate::probe::{Branch, Bug, planted, reached};

pub struct Partition {
    id: PartitionId,
    records: Records,
    /// One for each table of the config, in its order.
    tables: Vec<Rows>,
    /// Those being read from this copy. They are no part of the replicated state.
    pub snapshots: Vec<Snapshot>,
    /// The save order that this copy has to write, if it is cut for it.
    pub saving: Option<Epoch>,
    /// The step at which it was cut for that order, and whether as a delta.
    pub saved_at: Option<(Step, bool)>,
}

/// All of a partition but its rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Records {
    config: Arc<Config>,
    clocks: Clocks,
    rounds: BTreeMap<Step, Round>,
    /// How many updates each table of the config has had.
    updates: Vec<u64>,
    history: History,
    skipped_rows: u64,
    trained: bool,
}

/// The memory that a shard's partitions share.
#[derive(Default)]
pub struct Store {
    pub arena: Arena,
    pub limits: Limits,
    addresses: Vec<Address>,
    gathered: Gathered,
}

impl Store {
    pub fn new(limits: Limits) -> Store {
        Store { limits, ..Store::default() }
    }
}

/// What to tell the author of a write.
#[derive(Default)]
pub struct Outcome {
    pub refusal: Option<Box<Error>>,
    /// The answer waits until this many steps are applied, which keeps a fast worker from piling up held pushes (BOUND).
    pub after: Step,
}

impl Outcome {
    fn refused(error: Error) -> Outcome {
        Outcome { refusal: Some(Box::new(error)), after: 0 }
    }
}

impl Partition {
    pub fn new(id: PartitionId) -> Partition {
        let records = Records::default();
        Partition { id, records, tables: Vec::new(), snapshots: Vec::new(), saving: None, saved_at: None }
    }

    pub fn step(&self) -> Step {
        self.records.clocks.step
    }

    pub fn tables(&self) -> &[Rows] {
        &self.tables
    }

    pub fn is_trained(&self) -> bool {
        self.records.trained
    }

    pub fn skipped_rows(&self) -> u64 {
        self.records.skipped_rows
    }

    pub fn held_bytes(&self) -> usize {
        self.records.rounds.values().map(|round| round.bytes).sum()
    }

    pub fn behind(&self, steps: Step) -> impl Iterator<Item = (Rank, Step)> {
        self.records.clocks.behind(steps)
    }

    pub fn apply(&mut self, command: Command, store: &mut Store) -> Outcome {
        match command {
            Command::Write(write) => return self.write(write, store),
            Command::Configure(config) if config.version > self.records.config.version => self.configure(config, store),
            Command::Configure(_) => {}
            Command::Mark => drop(self.records.history.close_generation()),
        }
        Outcome::default()
    }

    fn configure(&mut self, config: Arc<Config>, store: &mut Store) {
        self.set_tables(config, &mut store.arena);
        self.records.clocks.configure(&self.records.config.seats);
        self.advance(store);
        if let Some(order) = self.records.config.save.as_ref().filter(|order| !order.at_tick) {
            self.cut(order.id);
        }
    }

    fn set_tables(&mut self, config: Arc<Config>, arena: &mut Arena) {
        let ids = self.tables.iter().map(|rows| rows.def().id);
        if !ids.eq(config.tables.iter().map(|def| def.id)) {
            let old = self.tables.drain(..).zip(self.records.updates.drain(..));
            let mut old: BTreeMap<_, _> = old.map(|table| (table.0.def().id, table)).collect();
            let tables = config.tables.iter();
            let tables =
                tables.map(|def| old.remove(&def.id).unwrap_or_else(|| (Rows::new(def.clone(), self.id.0), 0)));
            (self.tables, self.records.updates) = tables.unzip();
            old.into_values().for_each(|(rows, _)| rows.release(arena));
        }
        self.records.config = config;
    }

    fn write(&mut self, Write { author, sequence, settled, op }: Write, store: &mut Store) -> Outcome {
        let step = self.step();
        let verdict = match &op {
            Op::Rows(verb, blob) => self.check(*verb, blob),
            Op::Refuse(error) => Err((**error).clone()),
            _ => Ok(()),
        };
        let Some(seat) = self.records.clocks.seat(author) else {
            reached(Branch::EndedMemberWrote);
            return Outcome::refused(Error::Evicted(format!(
                "worker {} is no longer a member of the job",
                author.rank
            )));
        };
        seat.refusals.retain(|&(refused, _)| refused >= settled);
        if sequence < seat.next_sequence && !planted(Bug::NoDuplicateCheck) {
            reached(Branch::DuplicateWrite);
            let refusal = seat.refusals.iter().find(|(refused, _)| *refused == sequence);
            return refusal.map_or_else(Outcome::default, |(_, error)| Outcome::refused(error.clone()));
        }
        if sequence > seat.next_sequence {
            let (id, next) = (self.id, seat.next_sequence);
            return Outcome::refused(Error::Failed(format!("partition {id} expected write {next}, not {sequence}")));
        }
        seat.next_sequence = seat.next_sequence.max(sequence + 1);
        if let Err(error) = verdict {
            reached(Branch::WriteRefused);
            seat.refusals.push((sequence, error.clone()));
            return Outcome::refused(error);
        }

        let clock = seat.clock.max(step);
        match op {
            Op::Rows(verb, blob) => {
                let held = self.write_or_hold(author.rank, clock, verb, &blob, store);
                return Outcome { refusal: None, after: if held { clock } else { 0 } };
            }
            Op::Tick { pushed, cut } => {
                seat.clock = clock + 1;
                self.records.trained = true;
                if !pushed.is_empty() || cut.is_some() {
                    let round = self.records.rounds.entry(clock).or_default();
                    round.name(author.rank, pushed.items());
                    round.cut = round.cut.max(cut);
                }
            }
            Op::Skip(to) => seat.skip_to(to),
            Op::Leave => seat.leave(),
            Op::Join => seat.join(step),
            Op::Refuse(_) => unreachable!("it was refused above"),
        }
        self.advance(store);
        Outcome::default()
    }

    fn check(&self, verb: Verb, blob: &Blob) -> Result<(), Error> {
        let mut all = sections(blob);
        for section in &mut all {
            let rows = self.rows(section.table)?;
            let fits = match verb {
                Verb::Remove => section.width == 0,
                Verb::Load if section.width == rows.row_len() => true,
                _ => section.width == rows.width(),
            };
            if !fits {
                let (name, expected, actual) = (&rows.def().declared.name, rows.width(), section.width);
                return Err(Error::Refused(format!("table {name:?} has rows of {expected} values, not {actual}")));
            }
        }
        if all.is_exhausted() { Ok(()) } else { Err(Error::Refused("the write is malformed".into())) }
    }

    fn position(&self, section: &Section<'_>) -> usize {
        self.records.config.position(section.table).expect("the write was checked")
    }

    /// Returns whether any of it was held.
    fn write_or_hold(&mut self, rank: Rank, clock: Step, verb: Verb, blob: &Blob, store: &mut Store) -> bool {
        self.records.trained |= verb == Verb::Push;
        let is_held = |rows: &Rows| verb != Verb::Load && rows.def().declared.is_sync();
        let mut held = false;
        // Every table's rows are asked for before any is touched.
        store.addresses.clear();
        let mut all = sections(blob);
        while let Some(section) = all.next() {
            let position = self.position(&section);
            if is_held(&self.tables[position]) {
                let round = self.records.rounds.entry(clock).or_default();
                round.hold(section.table, rank, verb, blob.slice(all.last_range()));
                held = true;
            } else {
                self.prepare(position, verb, section.keys, store);
            }
        }
        let mut next_address = 0;
        for section in sections(blob) {
            let position = self.position(&section);
            if !is_held(&self.tables[position]) && verb != Verb::Remove {
                match verb {
                    Verb::Push => self.records.updates[position] += 1,
                    Verb::Load if section.argument != 0 => self.records.updates[position] = section.argument.into(),
                    _ => {}
                }
                self.change(position, verb, &section, next_address, store);
                next_address += section.keys.len();
            }
        }
        held
    }

    /// The first pass of a write: removes the rows, or adds their addresses to the store's.
    fn prepare(&mut self, position: usize, verb: Verb, keys: &[u64], store: &mut Store) {
        let (rows, history) = (&mut self.tables[position], &mut self.records.history);
        for snapshot in &mut self.snapshots {
            snapshot.preserve(rows, &store.arena, keys, &mut store.gathered);
        }
        if verb != Verb::Remove {
            return rows.claim(&mut store.arena, keys, history.generation, &mut store.addresses);
        }
        for &key in keys {
            if rows.remove(&mut store.arena, key) {
                history.note_removed(rows.def().id, key, store.limits.removed_keys);
            }
        }
    }

    /// The second pass, over the store's addresses from `first` on.
    fn change(&mut self, position: usize, verb: Verb, section: &Section<'_>, first: usize, store: &mut Store) {
        let (rows, addresses) = (&self.tables[position], &store.addresses[first..][..section.keys.len()]);
        if verb == Verb::Push {
            let (lr, count) = (f32::from_bits(section.argument), self.records.updates[position]);
            self.records.skipped_rows += rows.update(&mut store.arena, addresses, section.values, lr, count);
        } else {
            rows.assign(&mut store.arena, addresses, section.values, section.width);
        }
    }

    /// Applies the steps that everyone has finished.
    fn advance(&mut self, store: &mut Store) {
        let (finished, deserted) = (self.records.clocks.finished(), self.records.clocks.is_deserted());
        while let Some(entry) = self.records.rounds.first_entry().filter(|entry| *entry.key() < finished || deserted) {
            let (step, round) = entry.remove_entry();
            let cut = round.cut;
            self.apply_round(step, round, store);
            self.records.clocks.step = finished.min(step + 1);
            if let Some(order) = cut {
                self.cut(order);
            }
        }
        self.records.clocks.step = finished;
    }

    fn apply_round(&mut self, step: Step, round: Round, store: &mut Store) {
        let config = self.records.config.clone();
        let (writes, gradients) = round.finish(|table| {
            let mean = config.position(table).is_some_and(|at| config.tables[at].declared.reduce == Reduce::Mean);
            if mean { self.records.clocks.members_in(step) } else { 1 }
        });
        let write = |partition: &mut Partition, verb, section: Section<'_>, store: &mut Store| {
            // A table may have been dropped since.
            let Some(position) = config.position(section.table) else { return };
            store.addresses.clear();
            partition.tables[position].warm_for_claim(&store.arena, section.keys, partition.records.history.generation);
            partition.prepare(position, verb, section.keys, store);
            if verb != Verb::Remove {
                partition.change(position, verb, &section, 0, store);
            }
        };
        for held in &writes {
            sections(&held.blob).for_each(|section| write(self, held.verb, section, store));
        }
        for gradient in &gradients {
            if let Some(position) = config.position(gradient.table) {
                self.records.updates[position] += 1;
            }
            for section in gradient.sum.iter().flat_map(sections) {
                write(self, Verb::Push, Section { argument: gradient.lr.to_bits(), ..section }, store);
            }
        }
    }

    /// Cuts the checkpoint of save order `id`, if that is the present one and has not been cut.
    fn cut(&mut self, id: Epoch) {
        let Records { config, history, updates, .. } = &mut self.records;
        let Some(order) = config.save.as_ref().filter(|order| order.id == id && history.last_order < id) else {
            return;
        };
        let stamps = history.cut(id, order.base);
        if self.saving != Some(id) {
            return;
        }
        if order.at_tick {
            reached(Branch::CheckpointCutAtTick);
        }
        let delta = *stamps.start() > 0;
        let mut snapshot = Snapshot::new(Reader::Checkpoint, stamps, &self.tables);
        snapshot.add(if delta { BlockKind::Delta } else { BlockKind::Full }, Default::default(), &[], &[]);
        for (def, &count) in config.tables.iter().zip(&*updates) {
            snapshot.add(BlockKind::Updates, def.id, &[count], &[]);
            for keys in history.removed_from(def.id).chunks(1 << 16) {
                snapshot.add(BlockKind::Removed, def.id, keys, &[]);
            }
        }
        self.snapshots.push(snapshot);
        self.saved_at = Some((self.step(), delta));
    }

    /// Gives all its memory back.
    pub fn release(self, arena: &mut Arena) {
        self.tables.into_iter().for_each(|rows| rows.release(arena));
    }
}
