//! Letting a node in: it must be of this job and cluster, be reachable where it says, and not be another's double.

use std::collections::BTreeMap;
use std::time::Duration;

use paramesh_messages::{Error, Notice, Registration, Result, Role, ShardId};

use super::{Node, NodeManager, Probed, Stage, Standing};
use crate::{Closure, Link};

/// A node whose link has closed has this many ticks to dial again, before a newcomer may take its place.
const GRACE_TICKS: u32 = 6;

pub struct Applicant {
    pub registration: Registration,
    since: Duration,
    /// Who answered at each of its shards' addresses.
    answers: BTreeMap<usize, Result<ShardId, Closure>>,
    /// How many heartbeats each rival had sent when it was first seen.
    rival_beats: BTreeMap<String, u64>,
}

impl Applicant {
    pub fn new(registration: Registration, since: Duration) -> Applicant {
        Applicant { registration, since, answers: BTreeMap::new(), rival_beats: BTreeMap::new() }
    }
}

impl NodeManager {
    fn applicant(&mut self, link: paramesh_protocol::LinkId) -> Option<&mut Applicant> {
        match &mut self.visitors.get_mut(&link)?.stage {
            Stage::Applying(applicant) => Some(applicant),
            Stage::Admitted(_) => None,
        }
    }

    pub(super) fn on_probed(
        &mut self,
        link: paramesh_protocol::LinkId,
        index: usize,
        answer: Result<ShardId, Closure>,
    ) {
        let Some(applicant) = self.applicant(link) else { return };
        let found = applicant.registration.shards.get(index).is_some_and(|shard| answer == Ok(shard.id));
        applicant.answers.insert(index, answer);
        if found {
            self.consider(&self.visitors[&link].link.clone());
        }
    }

    pub(super) fn consider_applicants(&mut self) {
        let applying = self.visitors.values().filter(|visitor| matches!(visitor.stage, Stage::Applying(_)));
        Vec::from_iter(applying.map(|visitor| visitor.link.clone())).iter().for_each(|link| self.consider(link));
        let visitors = &self.visitors;
        self.probes
            .retain(|_, (_, probed)| !matches!(probed, Probed::Applicant(link, _) if !visitors.contains_key(link)));
    }

    pub(super) fn consider(&mut self, link: &Link) {
        let Some(registration) = self.applicant(link.id()).map(|applicant| applicant.registration.clone()) else {
            return;
        };
        match self.judge(link.id(), &registration) {
            Ok(true) => self.attach(link, registration.identity),
            Ok(false) => {}
            Err(error) => {
                tracing::warn!(
                    "refused {} {:?} from {}: {error}",
                    registration.identity.role,
                    registration.identity.id,
                    link.peer()
                );
                link.send(Notice::Dismissed(Err(error)));
                self.visitors.remove(&link.id());
            }
        }
    }

    /// Returns whether the node is admitted, or else has to wait.
    fn judge(&mut self, link: paramesh_protocol::LinkId, registration: &Registration) -> Result<bool> {
        let Some(cluster) = &self.cluster else { return Ok(false) };
        let (identity, job) = (&registration.identity, &self.base.setup.job);
        if let Some(other) = registration.job.as_ref().filter(|&other| other != job) {
            return Err(Error::Refused(format!("this node is of job {other:?}, but the scheduler runs job {job:?}")));
        }
        if let Some(other) = registration.cluster.filter(|&other| other != cluster.cluster) {
            return Err(Error::Evicted(format!(
                "this node is of cluster {other}, but the scheduler has started cluster {}; it needs --state to survive a restart",
                cluster.cluster
            )));
        }
        if identity.role == Role::Observer {
            return Ok(true);
        }
        if let Some(node) = cluster.roster.incarnation(identity) {
            if node.standing.dismissal().is_none() {
                self.revive(node.clone(), registration.shards.clone());
            }
            return Ok(true);
        }
        if registration.cluster.is_some() {
            return Err(Error::Evicted(format!("another process has taken over the node id {:?}", identity.id)));
        }
        if !self.is_reachable(link, registration)? || !self.is_alone(link, registration)? {
            return Ok(false);
        }
        let Some(cluster) = &self.cluster else { return Ok(false) };
        let node = cluster.roster.admit(registration)?;
        tracing::info!("{} joined from {}", node.describe(), identity.host);
        self.change(node);
        Ok(true)
    }

    fn is_reachable(&mut self, link: paramesh_protocol::LinkId, registration: &Registration) -> Result<bool> {
        let (now, timeout) = (self.base.now, self.base.setup.heartbeat_timeout);
        let mut reachable = true;
        for (index, shard) in registration.shards.iter().enumerate() {
            let Some(applicant) = self.applicant(link) else { return Ok(false) };
            let cause = match applicant.answers.get(&index) {
                Some(Ok(id)) if *id == shard.id => continue,
                Some(Ok(_)) => "another server answers there".into(),
                Some(Err(closure)) => closure.to_string(),
                None => "nothing answers".into(),
            };
            if now > applicant.since + timeout {
                let address = &shard.address;
                return Err(Error::Refused(format!(
                    "the scheduler cannot reach this server at {address}: {cause}; see --advertise"
                )));
            }
            reachable = false;
            self.probe(&shard.address, shard.id, Probed::Applicant(link, index));
        }
        Ok(reachable)
    }

    /// A rival that goes on sending heartbeats keeps its place. One whose link has closed is the newcomer's earlier self.
    fn is_alone(&mut self, link: paramesh_protocol::LinkId, registration: &Registration) -> Result<bool> {
        let Some(cluster) = &self.cluster else { return Ok(false) };
        let mut rivals: Vec<Node> = cluster.roster.rivals(registration).cloned().collect();
        if registration.identity.role == Role::Worker && registration.claimed_rank.is_none() {
            // It should take over the rank of a worker that has just died, and not be given a new one.
            let unlinked = |node: &&Node| self.pulses.get(node.id()).is_some_and(|pulse| pulse.link.is_none());
            rivals.extend(cluster.roster.alive(Role::Worker).filter(unlinked).cloned());
        }
        let (now, grace) = (self.base.now, GRACE_TICKS * self.base.limits.tick);
        let mut alone = true;
        for rival in rivals {
            let Some(&super::Pulse { link: rival_link, linked_at, beats, .. }) = self.pulses.get(rival.id()) else {
                continue;
            };
            if rival_link.is_none() && now >= linked_at + grace {
                self.lose(rival.id(), Standing::Dead, "its link closed, and another process has taken its place");
                continue;
            }
            let Some(applicant) = self.applicant(link) else { return Ok(false) };
            let first_beats = applicant.rival_beats.entry(rival.id().into()).or_insert(beats);
            *first_beats = beats.min(*first_beats);
            if rival_link.is_some() && beats >= *first_beats + 3 {
                let what = if rival.id() == registration.identity.id { "node id" } else { "rank" };
                let (name, host, pid) = (rival.describe(), &rival.identity.host, rival.identity.pid);
                return Err(Error::Refused(format!(
                    "this {what} belongs to {name}, which is alive on {host} with pid {pid}"
                )));
            }
            alone = false;
        }
        Ok(alone)
    }
}
