//! When a worker's call has waited too long, and whom it waited for (LIVE).
//!
//! A call that fails leaves its requests on the servers. Its reads are cancelled, but its writes may still apply. Either
//! way its chunks keep their share of the budget until the servers have answered, so that retries cannot pile up (BOUND).

use std::collections::BTreeSet;
use std::time::Duration;

use actix::Context;
use paramesh_messages::{Error, Health, PartitionRange, list};
use paramesh_protocol::probe::{Branch, reached};
use tokio::sync::oneshot;

use super::{AwaitBudget, WorkerClient};
use crate::{Caller, Closure};

/// A primary that says nothing for this many heartbeat timeouts is not going to be replaced.
const PATIENCE: u32 = 5;

pub struct BudgetWait {
    started: Duration,
    timeout: Duration,
    failure: oneshot::Sender<Error>,
}

impl WorkerClient {
    pub(super) fn on_await_budget(&mut self, AwaitBudget { timeout, failure }: AwaitBudget, _: &mut Context<Self>) {
        self.budget_waits.retain(|wait| !wait.failure.is_closed());
        let timeout = timeout.unwrap_or(self.router.view().settings.step_timeout);
        self.budget_waits.push(BudgetWait { started: self.base.next_tick(), timeout, failure });
    }

    pub(super) fn check_deadlines(&mut self) {
        let waiting = self.sent.iter().filter(|(_, sent)| !sent.is_abandoned);
        let failed = waiting.filter_map(|(&chunk, sent)| {
            Some((chunk, self.failure(self.router.unanswered(chunk).collect(), sent.started, sent.timeout)?))
        });
        Vec::from_iter(failed).into_iter().for_each(|(chunk, error)| self.abandon(chunk, error));
        for wait in std::mem::take(&mut self.budget_waits).into_iter().filter(|wait| !wait.failure.is_closed()) {
            let in_the_way = self.sent.keys().flat_map(|&chunk| self.router.unanswered(chunk));
            match self.failure(in_the_way.collect(), wait.started, wait.timeout) {
                Some(error) => {
                    reached(Branch::BudgetWaitTimedOut);
                    let _ = wait.failure.send(error);
                }
                None => self.budget_waits.push(wait),
            }
        }
        self.flush();
    }

    fn abandon(&mut self, number: u64, error: Error) {
        let Some(sent) = self.sent.get_mut(&number) else { return };
        sent.is_abandoned = true;
        sent.call.fail(match error {
            Error::Timeout(reason) if sent.changes_rows => Error::OutcomeUnknown(reason),
            error => error,
        });
        self.router.on_abandoned(number);
    }

    /// The error for a wait for `partitions`, once there is no point in waiting longer.
    fn failure(&self, partitions: BTreeSet<PartitionRange>, started: Duration, timeout: Duration) -> Option<Error> {
        let view = self.router.view();
        if partitions.iter().any(|&slice| view.is_lost(view.placement(slice))) {
            return Some(view.loss());
        }
        let primary = |&slice: &PartitionRange| view.placement(slice).primary();
        let shards: BTreeSet<_> = partitions.iter().map(primary).collect();
        let peers = || shards.iter().filter_map(|&shard| Some((shard, self.peers.get(shard)?)));
        // A worker that is joining holds up the others, so it does not wait for a server that has turned it away.
        for (shard, peer) in peers().filter(|_| self.peers.caller == Caller::Newcomer) {
            if let Some(Closure::Shortage(reason)) = &peer.closure {
                return Some(Error::Refused(format!("cannot connect to {}: {reason}", view.describe(shard))));
            }
        }
        let (waited, patience) = (self.base.now.saturating_sub(started), PATIENCE * view.settings.heartbeat_timeout);
        if waited > patience.min(timeout)
            && let Some((shard, peer)) = peers().find(|(_, peer)| peer.silent > patience)
        {
            let cause = match (view.health(shard), &peer.closure) {
                (Health::Up, Some(closure)) => {
                    format!("the scheduler hears it, but this worker's link to it failed: {closure}")
                }
                (Health::Up, None) => "the scheduler last saw it alive, but this worker cannot reach it".into(),
                _ => "it has gone silent, and there is no other copy".into(),
            };
            let (server, partitions) = (
                view.describe(shard),
                list(BTreeSet::from_iter(
                    partitions.iter().filter(|slice| primary(slice) == shard).flat_map(|slice| slice.iter()),
                )),
            );
            return Some(Error::Timeout(format!(
                "waited {waited:.1?} for {server}, which holds partitions {partitions}: {cause}"
            )));
        }
        if waited <= timeout {
            return None;
        }
        let ranks: BTreeSet<_> = peers().flat_map(|(_, peer)| &peer.waiting_for).collect();
        Some(Error::Timeout(if ranks.is_empty() {
            format!("waited {waited:.1?} for {}", list(shards.iter().map(|&shard| view.describe(shard))))
        } else {
            format!("waited {waited:.1?} for worker {} to finish its step", list(ranks))
        }))
    }
}
