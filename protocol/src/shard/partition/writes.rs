//! How a write reaches a partition's rows: at once, or when its step ends.

use paramesh_messages::{
    Argument, Blob, Change, Declaration, Error, Op, Rank, Reduce, Result, Section, Step, Verb, Write, sections,
};
use paramesh_tables::{Lookups, Rows, Wanted, Writer};

use super::pending_step::PendingStep;
use super::{Partition, ShardStore};

fn is_held(verb: Verb, table: &Declaration) -> bool {
    verb != Verb::Load && table.is_sync()
}

impl Partition {
    /// Returns whether any of a sound write is held until its step ends.
    pub(super) fn check(&self, verb: Verb, blob: &Blob) -> Result<bool> {
        let (mut all, mut held) = (sections(blob), false);
        for section in &mut all {
            let (declared, rows) = self.table(section.table)?;
            held |= is_held(verb, declared);
            if let Verb::Whole(Change::Axpy(_, other)) = verb {
                self.partner(rows, other)?;
            }
            let fits = match verb {
                Verb::Remove | Verb::Whole(_) => section.width == 0,
                Verb::Load if section.width == rows.layout().floats() => true,
                _ => section.width == declared.width(),
            };
            if !fits {
                let (name, expected, actual) = (&declared.name, declared.width(), section.width);
                return Err(Error::Refused(format!("table {name:?} has rows of {expected} values, not {actual}")));
            }
        }
        if all.is_exhausted() { Ok(held) } else { Err(Error::Refused("the write is malformed".into())) }
    }

    /// The size of `write`, if it is a push that nothing can refuse or hold up, as long as it is applied next.
    pub fn can_ack_early(&self, write: &Write) -> Option<usize> {
        let Op::Rows(Verb::Push, blob) = &write.op else { return None };
        let sure = self.records.trained
            && self.snapshots.is_empty()
            && self.records.pending_steps.is_empty()
            && self.records.clocks.expects(write.author, write.sequence)
            && self.check(Verb::Push, blob) == Ok(false);
        sure.then_some(blob.len())
    }

    /// Starts loading the tables that `blob` names, so that their cache misses overlap.
    #[inline]
    fn prefetch(&self, blob: &Blob) {
        sections(blob).filter_map(|section| self.rows(section.table).ok()).for_each(Rows::prefetch);
    }

    /// Adds the keys that `write` will most likely change, where they have to be looked up.
    pub fn collect_lookups<'a>(&'a self, write: &'a Write, lookups: &Lookups, wanted: &mut Vec<Wanted<'a, ()>>) {
        let stamp = self.records.history.generation;
        let mut add = |blob, verb: Option<Verb>| {
            for Section { table, keys, .. } in sections(blob) {
                if let Ok((declared, rows)) = self.table(table)
                    && verb.is_none_or(|verb| !is_held(verb, declared))
                    && !lookups.knows(rows, keys, stamp)
                {
                    wanted.push(Wanted { rows, keys, tag: () });
                }
            }
        };
        match &write.op {
            Op::Rows(verb, blob) => {
                self.prefetch(blob);
                add(blob, Some(*verb));
            }
            // The pushes of several workers are merged first.
            Op::Tick { .. } if self.records.config.seats.len() == 1 => {
                let held = self.records.pending_steps.values().take(1).flat_map(PendingStep::held);
                held.for_each(|held| add(&held.blob, None));
            }
            _ => {}
        }
    }

    /// Returns whether any of it was held.
    pub(super) fn write_or_hold(
        &mut self,
        rank: Rank,
        clock: Step,
        verb: Verb,
        blob: &Blob,
        store: &mut ShardStore,
    ) -> bool {
        self.records.trained |= verb == Verb::Push;
        let (mut all, mut held) = (sections(blob), false);
        while let Some(section) = all.next() {
            let position = self.records.config.position(section.table).expect("the write was checked");
            let rows = &mut self.tables[position];
            if is_held(verb, &self.records.config.tables[position].declared) {
                let pending = self.records.pending_steps.entry(clock).or_default();
                pending.hold(section.table, rank, verb, blob.slice(all.last_range()));
                held = true;
                continue;
            }
            match verb {
                Verb::Push => rows.updates += 1,
                Verb::Load => rows.updates = section.argument.update_count().unwrap_or(rows.updates),
                _ => {}
            }
            self.change(position, verb, section, clock, store);
        }
        held
    }

    pub(super) fn apply_step(&mut self, step: Step, pending: PendingStep, store: &mut ShardStore) {
        let config = self.records.config.clone();
        let (writes, gradients) = pending.finish(|table| {
            let mean = config.position(table).is_some_and(|at| config.tables[at].declared.reduce == Reduce::Mean);
            if mean { self.records.clocks.members_in(step) } else { 1 }
        });
        // A table may have been dropped since.
        for (verb, section) in writes.iter().flat_map(|held| sections(&held.blob).map(|section| (held.verb, section))) {
            if let Some(position) = config.position(section.table) {
                self.change(position, verb, section, step, store);
            }
        }
        for gradient in &gradients {
            let Some(position) = config.position(gradient.table) else { continue };
            self.tables[position].updates += 1;
            for section in gradient.sum.iter().flat_map(sections) {
                self.change(
                    position,
                    Verb::Push,
                    Section { argument: Argument::from_learning_rate(gradient.lr), ..section },
                    step,
                    store,
                );
            }
        }
    }

    /// Gives each snapshot the old rows of `keys` that it still needs.
    #[inline]
    pub(super) fn preserve(&mut self, position: usize, keys: &[u64], store: &mut ShardStore) {
        self.snapshots.iter_mut().for_each(|snapshot| snapshot.preserve(&self.tables[position], keys, store));
    }

    #[inline]
    pub(super) fn writer<'a>(&self, step: Step, store: &'a mut ShardStore) -> Writer<'a> {
        let ShardStore { arena, lookups, .. } = store;
        Writer { arena, lookups, stamp: self.records.history.generation, now: self.now(), step: step.max(self.now()) }
    }

    fn change(&mut self, position: usize, verb: Verb, section: Section<'_>, step: Step, store: &mut ShardStore) {
        let Section { table, keys, values, width, argument } = section;
        if let Verb::Whole(change) = verb {
            return self.change_whole(position, change, keys, store);
        }
        self.preserve(position, keys, store);
        let (limit, writer) = (store.limits.removed_keys, self.writer(step, store));
        let rows = &mut self.tables[position];
        match verb {
            Verb::Push => self.records.skipped_rows += rows.push(writer, keys, values, argument.learning_rate()),
            Verb::Remove => {
                let removed = keys.iter().filter(|&&key| rows.remove(writer.arena, key, writer.now));
                removed.for_each(|&key| self.records.history.note_removed(table, key, limit));
            }
            _ => rows.assign(writer, keys, values, width),
        }
    }
}
