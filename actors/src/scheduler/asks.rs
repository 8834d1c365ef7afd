//! The nodes' questions. One that cannot be answered yet is looked at again after every event, until its deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use paramesh_messages::{
    Answer, Ask, Declaration, Error, Identity, MAX_TABLES, Member, Notice, Purpose, Rank, Result, Role, TableDef,
    TableId, list,
};

use super::cluster::{Cluster, Effect};
use super::operations::{Operation, Origin};
use crate::Link;

/// Past this many unanswered questions on one link, more are refused.
const MAX_PENDING: usize = 1024;

pub struct Pending {
    pub link: Link,
    pub id: u64,
    /// `None` for an observer.
    from: Option<(Role, Rank, Member)>,
    pub ask: Ask,
    since: Duration,
    /// For a resume: whether storage has a checkpoint, once that is known.
    pub found: Option<Result<bool>>,
}

impl Pending {
    fn worker(&self) -> Result<(Rank, Member)> {
        match self.from {
            Some((Role::Worker, rank, member)) => Ok((rank, member)),
            _ => Err(Error::Refused("only a worker can do this, and not an observer".into())),
        }
    }

    /// Whether it is one of the calls that made up a barrier.
    fn is_in(&self, party: &BTreeMap<Member, u64>) -> bool {
        matches!((&self.ask, self.from), (Ask::Barrier { number, .. }, Some((.., member))) if party.get(&member) == Some(number))
    }
}

fn done(result: Result<()>) -> Option<Result<Answer>> {
    Some(result.map(|()| Answer::Done))
}

impl Cluster {
    pub fn ask(&mut self, link: Link, id: u64, identity: &Identity, ask: Ask, since: Duration) {
        let at_once = match &ask {
            Ask::Status => Some(Ok(Answer::Status(Box::new(self.status())))),
            _ if self.pending.iter().filter(|pending| pending.link == link).count() >= MAX_PENDING => {
                Some(Err(Error::Refused(format!("this node has {MAX_PENDING} calls waiting at the scheduler"))))
            }
            _ => None,
        };
        if let Some(result) = at_once {
            return self.effects.push(Effect::SayAtOnce(link, Notice::Answer { id, result }));
        }
        let node = self.state.roster.incarnation(identity);
        if let Ask::Barrier { purpose, .. } = &ask {
            // A barrier that its caller gave up on and asks for again counts once.
            self.pending.retain(|pending| pending.link != link || !matches!(pending.ask, Ask::Barrier { .. }));
            if let Purpose::Resume { url } = purpose.clone()
                && !self.state.trained
            {
                self.effects.push(Effect::Operate(Operation::Look { link: link.id(), id, url }));
            }
        }
        let from = node.map(|node| (identity.role, node.rank, node.member));
        self.pending.push(Pending { link, id, from, ask, since, found: None });
    }

    pub fn detach(&mut self, link: &Link) {
        self.pending.retain(|pending| pending.link != *link);
    }

    fn is_seated(&self, rank: Rank, member: Member) -> bool {
        let seats = &self.state.view.config.seats;
        seats.binary_search_by_key(&rank, |seat| seat.rank).is_ok_and(|at| seats[at].member == Some(member))
    }

    pub(super) fn answer_pending(&mut self) {
        self.drop_half_filled();
        self.try_barrier();
        let missing = self.missing_at_barrier();
        for pending in std::mem::take(&mut self.pending) {
            if pending.worker().is_ok_and(|(rank, member)| !self.is_seated(rank, member)) {
                continue;
            }
            match self.answer(&pending, &missing) {
                Some(result) => self.effects.push(Effect::Say(pending.link, Notice::Answer { id: pending.id, result })),
                None => self.pending.push(pending),
            }
        }
    }

    fn answer(&mut self, pending: &Pending, missing: &[Rank]) -> Option<Result<Answer>> {
        let waited = self.now.saturating_sub(pending.since);
        let overdue = |timeout: Duration, whom: &dyn Fn() -> String| {
            (waited > timeout).then(|| Err(Error::Timeout(format!("waited {waited:.1?} for {}", whom()))))
        };
        let step_timeout = self.options.step_timeout;
        match &pending.ask {
            Ask::Status | Ask::Stacks(_) => unreachable!("it is dealt with on arrival"),
            Ask::Open(name) => {
                let config = &self.state.view.config;
                let Some(def) = config.named(name) else {
                    let known = list(config.tables.iter().map(|def| format!("{:?}", def.declared.name)));
                    let known = if known.is_empty() { "none".into() } else { known };
                    return Some(Err(Error::Refused(format!("there is no table {name:?}; the cluster has {known}"))));
                };
                if self.state.filling.contains_key(&def.id) {
                    return overdue(step_timeout, &|| format!("the first values of {name:?}"));
                }
                Some(Ok(Answer::Table { def: def.clone(), fill: false }))
            }
            Ask::Declare(declared) => {
                let answer = self.declare(declared, pending.worker().map(|(_, member)| member)).transpose();
                answer.or_else(|| {
                    overdue(step_timeout, &|| {
                        format!("another worker to write the first values of {:?}", declared.name)
                    })
                })
            }
            Ask::Filled(table) => {
                self.state.filling.remove(table);
                Some(Ok(Answer::Done))
            }
            Ask::Drop(table) => {
                self.state.filling.remove(table);
                self.config().tables.retain(|def| def.id != *table);
                Some(Ok(Answer::Done))
            }
            Ask::Barrier { .. } if pending.worker().is_err() => pending.worker().err().map(Err),
            Ask::Barrier { .. } if pending.is_in(&self.state.passed) => {
                Some(Ok(Answer::Passed(self.state.last_barrier.clone().unwrap_or(Ok(None)))))
            }
            Ask::Barrier { .. } if pending.is_in(&self.checkpoints.party) => None,
            Ask::Barrier { purpose: Purpose::Resume { .. }, .. } if self.state.trained => Some(Ok(Answer::Done)),
            Ask::Barrier { timeout, .. } => match &pending.found {
                Some(Ok(false)) => Some(Ok(Answer::Done)),
                Some(Err(error)) => Some(Err(error.clone())),
                _ if missing.is_empty() => None,
                _ => overdue(timeout.unwrap_or(step_timeout), &|| {
                    format!("worker {} to reach the barrier", list(missing))
                }),
            },
            &Ask::Lease { ref name, count, done, clock, resting } => {
                let take = |(_, member)| {
                    let set = self.state.leases.set(name, count)?;
                    Ok(if resting { set.wake() } else { set.take(member, done, clock) })
                };
                match pending.worker().and_then(take) {
                    Ok(None) => overdue(step_timeout, &|| {
                        let holders: BTreeSet<_> = self.state.leases.holders(name).collect();
                        let seats = self.state.view.config.seats.iter();
                        let ranks = seats.filter(|seat| seat.member.is_some_and(|member| holders.contains(&member)));
                        format!("worker {} to finish its piece of {name:?}", list(ranks.map(|seat| seat.rank)))
                    }),
                    answer => answer.transpose(),
                }
            }
            Ask::Alone { ticket, purpose } => {
                if let Some((_, result)) = self.state.tickets.iter().find(|(known, _)| known == ticket) {
                    return Some(Ok(Answer::Passed(result.clone())));
                }
                if self.state.view.partitions.is_empty() && self.checkpoints.origin().is_none() {
                    return Some(Err(Error::Refused("the cluster is still waiting for its servers".into())));
                }
                self.operate(Origin::Ticket(*ticket), purpose.clone(), Default::default());
                None
            }
            Ask::CheckpointEvery(schedule) => {
                self.state.schedule = Some(schedule.clone());
                Some(Ok(Answer::Done))
            }
            Ask::ScaleOut { to } => done(self.scale_out(*to)),
            Ask::RollBack => done(self.roll_back()),
            Ask::ScaleIn(ids) => done(self.scale_in(ids)),
            Ask::Drain => {
                pending.from.filter(|(role, ..)| *role == Role::Server).inspect(|&(.., member)| self.drain(member));
                Some(Ok(Answer::Done))
            }
            Ask::Evict(id) => done(self.evict(id)),
            Ask::Stop => {
                self.end(Ok(()));
                Some(Ok(Answer::Done))
            }
        }
    }

    /// `None` while another worker writes the table's first values.
    fn declare(&mut self, declared: &Declaration, member: Result<Member>) -> Result<Option<Answer>> {
        declared.check()?;
        let (kind, name) = (declared.kind(), &declared.name);
        let Some(def) = self.state.view.config.named(name).cloned() else {
            if self.state.view.config.tables.len() >= MAX_TABLES {
                return Err(Error::Refused(format!("the cluster already has {MAX_TABLES} tables")));
            }
            let writer = declared.first_values.then_some(member).transpose()?;
            let def = self.define(declared.clone());
            self.state.filling.extend(writer.map(|member| (def.id, member)));
            self.config().tables.push(def.clone());
            return Ok(Some(Answer::Table { def, fill: writer.is_some() }));
        };
        if let Some(conflict) = def.declared.conflict(declared) {
            return Err(Error::Refused(format!("{kind} {name:?} exists, and {conflict}")));
        }
        let Some(&writer) = self.state.filling.get(&def.id) else {
            return Ok(Some(Answer::Table { def, fill: false }));
        };
        Ok((declared.first_values && member == Ok(writer)).then_some(Answer::Table { def, fill: true }))
    }

    /// Drops the tables whose creator was lost before it had written their first values. The next to declare one creates it.
    fn drop_half_filled(&mut self) {
        let seats = &self.state.view.config.seats;
        let orphans =
            self.state.filling.extract_if(.., |_, writer| seats.iter().all(|seat| seat.member != Some(*writer)));
        for (table, _) in Vec::from_iter(orphans) {
            self.config().tables.retain(|def| def.id != table);
        }
    }

    pub(super) fn define(&mut self, declared: Declaration) -> Arc<TableDef> {
        self.state.last_table = TableId(self.state.last_table.0 + 1);
        Arc::new(TableDef { id: self.state.last_table, salt: self.random(), declared })
    }

    /// The workers at the next barrier, with what each wants of it.
    fn at_barrier(&self) -> impl Iterator<Item = (Rank, &Purpose)> {
        self.pending.iter().filter_map(|pending| {
            let Ask::Barrier { purpose, .. } = &pending.ask else { return None };
            let (rank, member) = pending.worker().ok()?;
            let ready =
                !matches!(purpose, Purpose::Resume { .. }) || pending.found == Some(Ok(true)) && !self.state.trained;
            (!pending.is_in(&self.state.passed) && ready && self.is_seated(rank, member)).then_some((rank, purpose))
        })
    }

    /// The ranks that the next barrier waits for, if anyone is at it.
    pub(super) fn missing_at_barrier(&self) -> Vec<Rank> {
        let arrived: BTreeSet<_> = self.at_barrier().map(|(rank, _)| rank).collect();
        let ranks = self.state.view.config.seats.iter().map(|seat| seat.rank);
        ranks.filter(|rank| !arrived.is_empty() && !arrived.contains(rank)).collect()
    }

    fn try_barrier(&mut self) {
        let Some((_, first)) = self.at_barrier().next().filter(|_| self.missing_at_barrier().is_empty()) else {
            return;
        };
        let needs_storage = !matches!(first, Purpose::Meet(_));
        if self.checkpoints.origin().is_some_and(|origin| needs_storage || origin == Origin::Barrier) {
            return;
        }
        let (first, mut calls) =
            (first.clone(), Vec::from_iter(self.at_barrier().map(|(rank, purpose)| (rank, purpose.clone()))));
        let party = self.pending.iter().filter_map(|pending| match (&pending.ask, pending.from) {
            (Ask::Barrier { number, .. }, Some((Role::Worker, _, member))) => Some((member, *number)),
            _ => None,
        });
        self.checkpoints.party = party.collect();
        match states(&mut calls).and_then(|states| self.options.check_states(&states).map(|()| states)) {
            Ok(states) => self.operate(Origin::Barrier, first, states),
            Err(error) => self.conclude(Origin::Barrier, Err(error)),
        }
    }
}

/// What the workers at a barrier want saved, if they agree on what it is for and none has brought an error.
fn states(calls: &mut [(Rank, Purpose)]) -> Result<BTreeMap<Rank, String>> {
    let describe = |purpose: &Purpose| match purpose {
        Purpose::Meet(_) => "barrier()".to_owned(),
        Purpose::Save { url, .. } => format!("save({url:?})"),
        Purpose::Resume { url } => format!("resume({url:?})"),
        Purpose::Restore { url, force } => format!("restore({url:?}, force={force})"),
    };
    let (first_rank, expected, mut states) = (calls[0].0, describe(&calls[0].1), BTreeMap::new());
    for (rank, purpose) in calls {
        match (describe(purpose), purpose) {
            (call, _) if call != expected => {
                return Err(Error::Refused(format!(
                    "worker {first_rank} called {expected}, but worker {rank} called {call}"
                )));
            }
            (_, Purpose::Meet(Some(error))) => return Err(error.clone()),
            (_, Purpose::Save { state, .. }) => states.extend(state.take().map(|state| (*rank, state))),
            _ => {}
        }
    }
    Ok(states)
}
