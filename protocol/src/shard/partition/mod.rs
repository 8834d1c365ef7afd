//! A partition: the state machine that its log drives. Applying an entry is a pure function of the entries before it,
//! and never fails, so all copies stay the same (SAME).

mod clocks;
mod operations;
mod pending_step;
mod reads;
mod snapshot;
mod transfer;
mod writes;

use std::collections::BTreeMap;
use std::sync::Arc;

use clocks::Clocks;
use paramesh_formats::checkpoint::BlockKind;
use paramesh_messages::{
    Argument, Command, Config, Entry, Error, Op, PartitionId, Rank, SaveId, Step, TableDef, Write,
};
use paramesh_tables::{Arena, Lookups, Rows};
use pending_step::PendingStep;
pub use reads::Pulled;
use serde::{Deserialize, Serialize};
use snapshot::History;
pub use snapshot::{Snapshot, SnapshotUse};

use super::memory::{ServerMemory, ShardMemory};
use crate::Limits;
use crate::probe::{Branch, Bug, planted, reached};

pub struct Partition {
    id: PartitionId,
    records: Records,
    /// One for each table of the config, in its order.
    tables: Vec<Rows>,
    /// Whether any of them has a `ttl`.
    expires: bool,
    /// Those being read from this copy. They are no part of the replicated state.
    pub snapshots: Vec<Snapshot>,
    /// The save order that this copy has to write, if it is cut for it.
    pub saving: Option<SaveId>,
    /// The step at which it was cut for that order, and whether as a delta.
    pub saved_at: Option<(Step, bool)>,
}

/// All of a partition but its rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Records {
    config: Arc<Config>,
    clocks: Clocks,
    pending_steps: BTreeMap<Step, PendingStep>,
    /// The step at which its checkpoint was cut. A restore may start it at an earlier one, which brings no row back.
    saved_step: Step,
    history: History,
    skipped_rows: u64,
    trained: bool,
}

/// The memory that a shard's partitions share.
pub struct ShardStore {
    pub arena: Arena,
    pub memory: ShardMemory,
    pub limits: Limits,
    pub lookups: Lookups,
    /// The bytes that operations on whole tables have gone over, since the shard last let other work in.
    pub spent_bytes: usize,
}

impl ShardStore {
    pub fn new(limits: Limits, server: Arc<ServerMemory>) -> ShardStore {
        ShardStore {
            arena: Arena::default(),
            memory: ShardMemory::new(server),
            limits,
            lookups: Lookups::default(),
            spent_bytes: 0,
        }
    }

    /// Whether operations on whole tables have to wait their turn.
    pub fn is_spent(&self) -> bool {
        self.spent_bytes >= 16 * self.limits.frame_bytes
    }
}

/// What to tell the author of a write.
#[derive(Default)]
pub struct WriteOutcome {
    pub refusal: Option<Box<Error>>,
    /// The answer waits until this many steps are applied, which keeps a fast worker from piling up held pushes (BOUND).
    pub after: Step,
}

impl WriteOutcome {
    fn refused(error: Error) -> WriteOutcome {
        WriteOutcome { refusal: Some(Box::new(error)), after: 0 }
    }
}

impl Partition {
    pub fn new(id: PartitionId) -> Partition {
        let records = Records::default();
        Partition {
            id,
            records,
            tables: Vec::new(),
            expires: false,
            snapshots: Vec::new(),
            saving: None,
            saved_at: None,
        }
    }

    pub fn step(&self) -> Step {
        self.records.clocks.step
    }

    /// The step by which rows expire.
    #[inline]
    fn now(&self) -> Step {
        self.step().max(self.records.saved_step)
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

    /// What it takes outside the arena: held pushes, and the counts of keys that have no row yet.
    pub fn held_bytes(&self) -> usize {
        let counters = self.tables.iter().filter_map(|rows| rows.counter.as_ref()).map(|counter| counter.bytes());
        self.held_write_bytes() + counters.sum::<usize>()
    }

    pub fn held_write_bytes(&self) -> usize {
        self.records.pending_steps.values().map(|pending| pending.bytes).sum()
    }

    /// The memory that is reserved for its held writes.
    pub fn held_growth_bytes(&self) -> usize {
        self.records.pending_steps.values().map(|pending| pending.growth_bytes).sum()
    }

    /// What a new copy of it would take.
    pub fn copy_bytes(&self) -> usize {
        self.tables.iter().map(|rows| rows.bytes_for(rows.len())).sum::<usize>()
            + self.held_bytes()
            + self.held_growth_bytes()
    }

    /// Gives back the pages of tables in which at least one place in `one_in` is vacant. Returns how many rows it went over.
    pub fn compact(&mut self, arena: &mut Arena, one_in: usize) -> usize {
        let rows = self.tables.iter_mut().map(|rows| rows.compact(arena, one_in)).sum();
        if rows > 0 {
            reached(Branch::RowsCompacted);
        }
        rows
    }

    pub fn behind(&self, steps: Step) -> impl Iterator<Item = (Rank, Step)> {
        self.records.clocks.behind(steps)
    }

    pub fn apply(&mut self, entry: Entry, store: &mut ShardStore) -> WriteOutcome {
        match entry.command {
            Command::Write(write) => return self.write(write, entry.growth_bytes as usize, store),
            Command::Configure(config) if config.version > self.records.config.version => self.configure(config, store),
            Command::Configure(_) => {}
            Command::Mark => drop(self.records.history.close_generation()),
        }
        WriteOutcome::default()
    }

    fn configure(&mut self, config: Arc<Config>, store: &mut ShardStore) {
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
            let mut old: BTreeMap<_, _> = self.tables.drain(..).map(|rows| (rows.def().id, rows)).collect();
            let rows = |def: &Arc<TableDef>| old.remove(&def.id).unwrap_or_else(|| Rows::new(def.clone(), self.id.0));
            self.tables = config.tables.iter().map(rows).collect();
            self.expires = config.tables.iter().any(|def| def.declared.ttl.is_some());
            old.into_values().for_each(|rows| rows.release(arena));
        }
        self.records.config = config;
    }

    fn write(
        &mut self,
        Write { author, sequence, settled, op }: Write,
        growth_bytes: usize,
        store: &mut ShardStore,
    ) -> WriteOutcome {
        let step = self.step();
        let verdict = match &op {
            Op::Rows(verb, blob) => self.check(*verb, blob).map(drop),
            Op::Refuse(error) => Err((**error).clone()),
            _ => Ok(()),
        };
        let Some(seat) = self.records.clocks.seat(author) else {
            reached(Branch::EndedMemberWrote);
            return WriteOutcome::refused(Error::Evicted(format!(
                "worker {} is no longer a member of the job",
                author.rank
            )));
        };
        seat.refusals.retain(|&(refused, _)| refused >= settled);
        if sequence < seat.next_sequence && !planted(Bug::NoDuplicateCheck) {
            reached(Branch::DuplicateWrite);
            let refusal = seat.refusals.iter().find(|(refused, _)| *refused == sequence);
            return refusal.map_or_else(WriteOutcome::default, |(_, error)| WriteOutcome::refused(error.clone()));
        }
        if sequence > seat.next_sequence {
            let (id, next) = (self.id, seat.next_sequence);
            return WriteOutcome::refused(Error::Failed(format!(
                "partition {id} expected write {next}, not {sequence}"
            )));
        }
        seat.next_sequence = seat.next_sequence.max(sequence + 1);
        if let Err(error) = verdict {
            reached(Branch::WriteRefused);
            seat.refusals.push((sequence, error.clone()));
            return WriteOutcome::refused(error);
        }

        let clock = seat.clock.max(step);
        match op {
            Op::Rows(verb, blob) => {
                let held = self.write_or_hold(author.rank, clock, verb, &blob, store);
                if let Some(pending) = self.records.pending_steps.get_mut(&clock).filter(|_| held) {
                    pending.growth_bytes += growth_bytes;
                    store.memory.reserved.held_bytes += growth_bytes;
                }
                return WriteOutcome { refusal: None, after: if held { clock } else { 0 } };
            }
            Op::Tick { pushed, cut } => {
                seat.clock = clock + 1;
                self.records.trained = true;
                if !pushed.is_empty() || cut.is_some() {
                    let pending = self.records.pending_steps.entry(clock).or_default();
                    pending.name(author.rank, pushed.items());
                    pending.cut = pending.cut.max(cut);
                }
            }
            Op::Skip(to) => seat.skip_to(to),
            Op::Leave => seat.leave(),
            Op::Join => seat.join(step),
            Op::Refuse(_) => unreachable!("it was refused above"),
        }
        self.advance(store);
        WriteOutcome::default()
    }

    /// Applies the steps that everyone has finished.
    fn advance(&mut self, store: &mut ShardStore) {
        let (finished, deserted) = (self.records.clocks.finished(), self.records.clocks.is_deserted());
        while let Some(entry) =
            self.records.pending_steps.first_entry().filter(|entry| *entry.key() < finished || deserted)
        {
            let (step, pending) = entry.remove_entry();
            let (cut, reserved) = (pending.cut, &mut store.memory.reserved);
            reserved.held_bytes = reserved.held_bytes.saturating_sub(pending.growth_bytes);
            self.records.clocks.step = finished.min(step);
            self.apply_step(step, pending, store);
            self.records.clocks.step = finished.min(step + 1);
            if let Some(order) = cut {
                self.cut(order);
            }
        }
        self.records.clocks.step = finished;
    }

    /// Cuts the checkpoint of save order `id`, if that is the present one and has not been cut.
    fn cut(&mut self, id: SaveId) {
        let now = self.now();
        let Records { config, history, .. } = &mut self.records;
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
        let mut snapshot = Snapshot::new(SnapshotUse::Checkpoint, stamps, now, &self.tables);
        snapshot.add(if delta { BlockKind::Delta } else { BlockKind::Full }, Default::default(), Argument::NONE, &[]);
        for rows in &self.tables {
            snapshot.add(BlockKind::Progress, rows.def().id, Argument::NONE, &[rows.updates, rows.rewrites, now]);
            for keys in history.removed_from(rows.def().id).chunks(1 << 16) {
                snapshot.add(BlockKind::Removed, rows.def().id, Argument::NONE, keys);
            }
        }
        self.snapshots.push(snapshot);
        self.saved_at = Some((self.step(), delta));
    }

    /// Takes back the memory of expired rows: as far as new rows call for, and `more` rows further in each table.
    /// Returns how many it looked at.
    #[inline]
    pub fn sweep(&mut self, arena: &mut Arena, more: usize) -> usize {
        if !self.expires {
            return 0;
        }
        // A snapshot still needs the rows that had not expired when it was taken.
        let now = self.snapshots.iter().map(|snapshot| snapshot.now).fold(self.now(), Step::min);
        let rows = self.tables.iter_mut().map(|rows| rows.sweep(arena, now, more)).sum();
        if rows > 0 {
            reached(Branch::RowsSwept);
        }
        rows
    }

    /// Gives all its memory back.
    pub fn release(self, arena: &mut Arena) {
        self.tables.into_iter().for_each(|rows| rows.release(arena));
    }
}
