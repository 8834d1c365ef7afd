//! The cluster's side of saving and restoring: when to start, what to order of the shards, and what their reports mean.
//! One operation runs at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use paramesh_formats::checkpoint::{Manifest, StoredTable};
use paramesh_messages::{
    CheckpointInfo, Epoch, Error, Health, Member, Purpose, Rank, RestoreOrder, Result, SaveOrder, ShardId, ShardReport,
};
use paramesh_protocol::probe::{Branch, reached};
use tokio::sync::oneshot;

use super::cluster::{Cluster, Effect};
use super::operations::{Attempt, Errand, Mode, Operation, Origin, Written};

/// The results that are kept for callers who may ask again.
const KEPT_TICKETS: usize = 8;

pub struct Checkpoints {
    /// Whether the partitions wait to be born from a checkpoint, if there is one.
    resuming: bool,
    origin: Option<Origin>,
    /// The workers of the barrier that the operation is for, each with the number of its call.
    pub party: BTreeMap<Member, u64>,
    order: Option<Order>,
    /// When the last timed checkpoint began, or the last operation of another kind ended.
    last_at: Duration,
    pub error: Option<String>,
}

enum Order {
    Write { since: Duration, manifest: Manifest, reply: oneshot::Sender<Attempt<Written>> },
    Load { manifest: Manifest, reply: oneshot::Sender<Attempt<bool>> },
}

impl Checkpoints {
    pub fn new(resuming: bool) -> Checkpoints {
        Checkpoints {
            resuming,
            origin: None,
            party: BTreeMap::new(),
            order: None,
            last_at: Duration::ZERO,
            error: None,
        }
    }

    pub fn is_resuming(&self) -> bool {
        self.resuming
    }

    pub fn origin(&self) -> Option<Origin> {
        self.origin
    }
}

impl Cluster {
    /// Starts an operation, unless one is running.
    pub(super) fn operate(&mut self, origin: Origin, purpose: Purpose, states: BTreeMap<Rank, String>) {
        let operation = match purpose {
            Purpose::Meet(_) => return self.conclude(origin, Ok(None)),
            _ if self.checkpoints.origin.is_some() => return,
            Purpose::Save { url, .. } => {
                let keep = self
                    .state
                    .schedule
                    .as_ref()
                    .filter(|schedule| schedule.url == url)
                    .map(|schedule| schedule.keep as usize);
                Operation::Save { origin, url, states, chain: self.state.chain.clone(), keep }
            }
            Purpose::Resume { url } => Operation::Restore { origin, url, mode: Mode::Resume },
            Purpose::Restore { url, force } => {
                Operation::Restore { origin, url, mode: if force { Mode::Force } else { Mode::Restore } }
            }
        };
        self.checkpoints.origin = Some(origin);
        self.effects.push(Effect::Operate(operation));
    }

    /// Records what came of a barrier or an operation, where those who asked will find it.
    pub(super) fn conclude(&mut self, origin: Origin, result: Result<Option<CheckpointInfo>>) {
        self.checkpoints.origin.take_if(|running| *running == origin);
        match origin {
            Origin::Timer => {}
            Origin::Start => {
                self.checkpoints.resuming = false;
                result.err().into_iter().for_each(|error| self.end(Err(error)));
            }
            Origin::Barrier => {
                (self.state.passed, self.state.last_barrier) =
                    (std::mem::take(&mut self.checkpoints.party), Some(result))
            }
            Origin::Ticket(ticket) => {
                let earlier = self.state.tickets.iter_mut().filter_map(|(_, result)| result.as_mut().ok()?.as_mut());
                earlier.for_each(|info| info.states.clear());
                self.state.tickets.push_front((ticket, result));
                self.state.tickets.truncate(KEPT_TICKETS);
            }
        }
    }

    pub fn on_errand(&mut self, errand: Errand) {
        match errand {
            Errand::Found { link, id, found } => {
                if let Some(pending) =
                    self.pending.iter_mut().find(|pending| (pending.link.id(), pending.id) == (link, id))
                {
                    pending.found = Some(found);
                }
            }
            Errand::Write { url, name, base, at_once, reply } => self.order_write(url, name, base, at_once, reply),
            Errand::Load { url, name, manifest, mode, reply } => match self.order_load(url, name, &manifest, mode) {
                Ok(Some(true)) if self.state.view.restore.is_some() => {
                    self.checkpoints.order = Some(Order::Load { manifest: *manifest, reply });
                }
                outcome => _ = reply.send(outcome),
            },
            Errand::Saved { origin, result: Ok((mut info, chain)) } => {
                tracing::info!("saved {} at step {}", info.url, info.step);
                (self.state.view.newest_checkpoint, self.state.chain) = (Some(info.url.clone()), Some(chain));
                self.checkpoints.error = None;
                self.tally.checkpoints_saved += 1;
                // The savers know their states.
                info.states.clear();
                self.end_operation(origin, Ok(Some(info)));
            }
            Errand::Saved { origin, result: Err(error) } => {
                reached(Branch::CheckpointFailed);
                tracing::error!("a checkpoint failed: {error}");
                self.checkpoints.error = Some(error.to_string());
                self.tally.checkpoints_failed += 1;
                self.end_operation(origin, Err(error));
            }
            Errand::Restored { origin, result } => {
                self.end_operation(origin, result.inspect_err(|error| tracing::error!("a restore failed: {error}")));
            }
        }
    }

    fn end_operation(&mut self, origin: Origin, result: Result<Option<CheckpointInfo>>) {
        self.withdraw_order();
        if origin != Origin::Timer {
            self.checkpoints.last_at = self.now;
        }
        self.conclude(origin, result);
    }

    fn withdraw_order(&mut self) -> Option<Order> {
        self.state.view.restore = None;
        if self.state.view.config.save.is_some() {
            self.config().save = None;
        }
        self.checkpoints.order.take()
    }

    fn order_write(
        &mut self,
        url: String,
        name: String,
        base: Option<Epoch>,
        at_once: bool,
        reply: oneshot::Sender<Attempt<Written>>,
    ) {
        if !self.state.filling.is_empty() {
            return drop(reply.send(Ok(None)));
        }
        let config = &self.state.view.config;
        let stepping = config.has_sync_tables() && config.seats.iter().any(|seat| seat.member.is_some());
        // The pieces that are done by now were acknowledged before the cut. The others are to be done again.
        let leases = self.state.leases.to_stored();
        let manifest = Manifest {
            step: 0,
            partitions: self.state.view.partitions.len() as u32,
            bases: Vec::new(),
            tables: config
                .tables
                .iter()
                .map(|def| StoredTable { id: def.id, salt: def.salt, declared: def.declared.clone() })
                .collect(),
            files: Vec::new(),
            states: BTreeMap::new(),
            leases,
        };
        self.config().save = Some(SaveOrder { id: self.epoch(), url, name, base, at_tick: stepping && !at_once });
        self.checkpoints.order = Some(Order::Write { since: self.now, manifest, reply });
    }

    /// `Ok(None)` while the shards are writing, and `Ok(Some(None))` if they have to start again.
    fn check_write(&self, since: Duration, manifest: &Manifest) -> Result<Option<Option<Written>>> {
        let view = &self.state.view;
        let Some(order) = &view.config.save else { return Ok(Some(None)) };
        if view.partitions.iter().any(|placement| view.is_lost(placement)) {
            return Err(view.loss());
        }
        let same_tables = manifest.tables.iter().map(|table| table.id).eq(view.config.tables.iter().map(|def| def.id));
        if !same_tables || view.partitions.iter().any(|placement| placement.term > order.id) {
            return Ok(Some(None));
        }
        let writers: BTreeSet<_> = view.partitions.iter().map(|placement| placement.primary()).collect();
        let Some(saved) = self.gather(&writers, order.id, |report| &report.saved)? else {
            let silent = writers.iter().find(|&&shard| view.health(shard) != Health::Up);
            if let Some(&shard) = silent.filter(|_| self.now > since + 3 * self.options.heartbeat_timeout) {
                return Err(Error::Timeout(format!(
                    "{} has gone silent, and has partitions with no other copy",
                    view.describe(shard)
                )));
            }
            // No tick may be coming, or a worker may have died between telling one partition and the next.
            let cut = self.reports().filter(|report| report.saving == Some(order.id)).count();
            let patience = self.options.heartbeat_timeout / 3;
            return Ok((order.at_tick && cut < writers.len() && self.now > since + patience).then_some(None));
        };
        let (low, high) =
            saved.iter().fold((u64::MAX, 0), |(low, high), file| (low.min(file.steps.0), high.max(file.steps.1)));
        // A piece of data that counts as done must not have pushes that were still held.
        if (low != high || manifest.leases.iter().any(|set| set.clock > low)) && view.config.has_sync_tables() {
            return Ok(Some(None));
        }
        let manifest =
            Manifest { step: low, files: saved.iter().map(|saved| saved.file.clone()).collect(), ..manifest.clone() };
        Ok(Some(Some(Written { order: order.id, manifest, delta: saved.iter().any(|saved| saved.delta) })))
    }

    /// What `shards` report of order `id`, once all have.
    fn gather<'a, T>(
        &'a self,
        shards: &BTreeSet<ShardId>,
        id: Epoch,
        outcome: impl Fn(&'a ShardReport) -> &'a Option<(Epoch, Result<T>)>,
    ) -> Result<Option<Vec<&'a T>>> {
        let reports = self.reports().filter(|report| shards.contains(&report.shard));
        let outcomes = reports.filter_map(|report| outcome(report).as_ref().filter(|(order, _)| *order == id));
        let outcomes = outcomes.map(|(_, result)| result.as_ref().map_err(Error::clone)).collect::<Result<Vec<_>>>()?;
        Ok((outcomes.len() == shards.len()).then_some(outcomes))
    }

    /// Returns whether the cluster has the checkpoint, or will when the shards have carried out the order.
    fn order_load(&mut self, url: String, name: String, manifest: &Manifest, mode: Mode) -> Attempt<bool> {
        let (info, config) = (manifest.info(&url, &name), self.state.view.config.clone());
        self.options.check_states(&info.states)?;
        let holds_rows =
            self.state.trained || self.state.restored.is_some() || self.reports().any(|report| report.rows > 0);
        match mode {
            Mode::Resume if self.state.trained => return Ok(Some(false)),
            Mode::Resume if self.state.restored.as_ref() == Some(&info) => return Ok(Some(true)),
            Mode::Restore if holds_rows => {
                return Err(Error::Refused(
                    "the cluster holds rows, which only a forced restore replaces (`--force`)".into(),
                ));
            }
            _ => {}
        }
        let Some(partitions) = self.fresh_placement(manifest.partitions as usize) else { return Ok(None) };

        // A table keeps its id where it can, so that handles stay good.
        let mut tables = Vec::new();
        for def in &config.tables {
            let stored = manifest.tables.iter().find(|stored| stored.declared.name == def.declared.name);
            let problem = match stored {
                Some(stored) => stored.declared.conflict(&def.declared).map(|conflict| format!("there {conflict}")),
                None => def.declared.first_values.then(|| "it is not there, and its first values would be lost".into()),
            };
            match problem {
                None => tables.push((def.clone(), stored.map(|stored| stored.id))),
                Some(_) if mode == Mode::Force => {}
                Some(problem) => {
                    let (table, url) = (&def.declared.name, &info.url);
                    return Err(Error::Refused(format!(
                        "table {table:?} does not match {url}: {problem}; restoring chosen tables, or only weights, warm-starts a changed model"
                    )));
                }
            }
        }
        for stored in &manifest.tables {
            if tables.iter().all(|(_, id)| *id != Some(stored.id)) {
                tables.push((self.define(stored.declared.clone()), Some(stored.id)));
            }
        }
        for (def, id) in &mut tables {
            let stored = manifest.tables.iter().filter(|stored| Some(stored.id) == *id);
            stored.for_each(|stored| Arc::make_mut(def).salt = stored.salt);
        }
        let order = RestoreOrder { id: self.epoch(), url, name, step: manifest.step, partitions, tables };
        self.state.view.restore = Some(Arc::new(order));
        Ok(Some(true))
    }

    /// `Ok(None)` while the shards are loading, and otherwise whether they all have.
    fn check_load(&self, order: &RestoreOrder) -> Result<Option<bool>> {
        let loaders: BTreeSet<_> =
            order.partitions.iter().flat_map(|placement| placement.holders()).map(|holder| holder.shard).collect();
        if loaders.iter().any(|&shard| self.state.view.health(shard) != Health::Up) {
            return Ok(Some(false));
        }
        Ok(self.gather(&loaders, order.id, |report| &report.loaded)?.map(|_| true))
    }

    fn finish_load(&mut self, order: &RestoreOrder, manifest: Manifest) {
        reached(Branch::Restored);
        let info = manifest.info(&order.url, &order.name);
        tracing::info!("restored {} at step {}", info.url, info.step);
        // Requests from before this epoch are for the old partitions, and a later term makes the shards drop them.
        let term = self.epoch();
        let view = &mut self.state.view;
        view.partitions = order
            .partitions
            .iter()
            .map(|placement| paramesh_messages::Placement { term, ..placement.clone() })
            .collect();
        (view.born, view.newest_checkpoint) = (order.id, Some(info.url.clone()));
        self.config().tables = order.tables.iter().map(|(def, _)| def.clone()).collect();
        if let Some(Origin::Ticket(_)) = self.checkpoints.origin {
            self.clear_seats(&format!("the cluster was restored from {}", info.url));
        }
        let state = &mut self.state;
        (state.restored, state.trained, state.chain, state.leases) =
            (Some(info), false, None, paramesh_protocol::control::Leases::from_stored(manifest.leases));
        state.filling.clear();
    }

    pub(super) fn follow_checkpoints(&mut self) {
        match &self.checkpoints.order {
            Some(Order::Write { since, manifest, .. }) => {
                if let Some(outcome) = self.check_write(*since, manifest).transpose()
                    && let Some(Order::Write { reply, .. }) = self.withdraw_order()
                {
                    let _ = reply.send(outcome);
                }
            }
            Some(Order::Load { .. }) => {
                if let Some(order) = self.state.view.restore.clone()
                    && let Some(outcome) = self.check_load(&order).transpose()
                    && let Some(Order::Load { manifest, reply }) = self.withdraw_order()
                {
                    if outcome == Ok(true) {
                        self.finish_load(&order, manifest);
                    }
                    let _ = reply.send(outcome.map(|loaded| loaded.then_some(true)));
                }
            }
            None => {}
        }
    }

    /// Comes after the questions are answered, so that timed checkpoints cannot crowd out those that were asked for.
    pub(super) fn start_if_due(&mut self) {
        let Some(schedule) = self.state.schedule.as_ref().filter(|_| self.checkpoints.origin.is_none()) else { return };
        let url = schedule.url.clone();
        if self.checkpoints.resuming && self.has_first_servers() {
            self.operate(Origin::Start, Purpose::Resume { url }, BTreeMap::new());
        } else if !self.state.trained {
            // A checkpoint of a model that has not begun would bury the one that the workers are about to resume from.
            self.checkpoints.last_at = self.now;
        } else if schedule.every.is_some_and(|every| self.now >= self.checkpoints.last_at + every) {
            self.checkpoints.last_at = self.now;
            self.operate(Origin::Timer, Purpose::Save { url, state: None }, BTreeMap::new());
        }
    }
}
