//! Which ranks a step waits for, and what losing a worker does to that.

use std::collections::BTreeSet;

use paramesh_messages::{Error, Role, Seat};
use paramesh_protocol::control::{Node, Standing};

use super::OnWorkerLoss;
use super::cluster::Cluster;

impl Cluster {
    /// Follows a change in a worker's standing.
    pub(super) fn seat(&mut self, worker: &Node) {
        let (rank, member) = (worker.rank, Some(worker.member));
        let (policy, workers, formed) = (self.options.on_worker_loss, self.options.workers, self.state.view.formed);
        // The first worker of another job on the same cluster is not to step without the others.
        if self.state.view.config.seats.is_empty()
            && worker.standing == Standing::Alive
            && rank.0 < self.options.workers
        {
            self.config().seats = self.options.vacant_seats();
        }
        let seats = &mut self.config().seats;
        match (seats.binary_search_by_key(&rank, |seat| seat.rank), &worker.standing) {
            (Ok(at), Standing::Alive) => seats[at].member = member,
            (Err(at), Standing::Alive) => seats.insert(at, Seat { rank, member }),
            (Ok(at), _) if seats[at].member != member => {}
            // A rank that the start never asked for must not become one that it waits for.
            (Ok(at), _) if !formed && rank.0 >= workers => _ = seats.remove(at),
            (Ok(at), Standing::Evicted(_)) if policy == OnWorkerLoss::Wait || !formed => seats[at].member = None,
            (Ok(_), Standing::Evicted(reason)) if policy == OnWorkerLoss::Fail => {
                self.end(Err(Error::Failed(format!(
                    "the job has failed, as --on-worker-loss says it should: {reason}"
                ))));
            }
            (Ok(at), _) => _ = seats.remove(at),
            (Err(_), _) => {}
        }
        let seated: BTreeSet<_> = self.state.view.config.seats.iter().filter_map(|seat| seat.member).collect();
        self.state.leases.reclaim(|member| !seated.contains(&member));
    }

    /// Ends all memberships, and awaits the first ranks anew.
    pub(super) fn clear_seats(&mut self, reason: &str) {
        self.config().seats = self.options.vacant_seats();
        for worker in Vec::from_iter(self.state.roster.alive(Role::Worker).cloned()) {
            self.dismiss(&worker, Standing::Evicted(reason.into()));
        }
    }

    pub(super) fn check_seats(&mut self) {
        let view = &self.state.view;
        if !view.formed {
            return;
        }
        let had_workers = self.state.roster.nodes().any(|node| node.identity.role == Role::Worker);
        if self.options.exit_when_done && had_workers && view.config.seats.is_empty() {
            return self.end(Ok(()));
        }
        // A cluster with no workers at all holds nobody up, and goes on serving.
        let awaited = self.options.exit_when_done || view.config.seats.iter().any(|seat| seat.member.is_some());
        let vacant = view.config.seats.iter().filter(|seat| awaited && seat.member.is_none());
        self.vacancies =
            vacant.map(|seat| (seat.rank, self.vacancies.get(&seat.rank).copied().unwrap_or(self.now))).collect();
        let timeout = self.options.formation_timeout;
        let Some((&rank, _)) = self.vacancies.iter().find(|(_, since)| self.now > **since + timeout) else { return };
        if view.config.has_sync_tables() || view.config.seats.iter().all(|seat| seat.member.is_none()) {
            self.end(Err(Error::Timeout(format!(
                "worker {rank} was lost, and no replacement came within {timeout:?}"
            ))));
        } else {
            tracing::warn!("worker {rank} was not replaced within {timeout:?}; going on without it");
            self.config().seats.retain(|seat| seat.rank != rank);
        }
    }
}
