//! Who is in the cluster: admits the nodes that register, follows their heartbeats, and decides when one is lost.
//!
//! It tells a node only that it was refused or heard. All else reaches a node from the Scheduler, once it is saved.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use paramesh_messages::{
    Ask, Endpoint, Error, Heartbeat, Identity, Notice, Registration, Result, Role, ShardId, Stacks, Upcall,
};
use uuid::Uuid;

use super::admission::Applicant;
use super::question::Asker;
use super::roster::{Node, Roster, Standing};
use crate::LinkId;
use crate::probe::{Branch, reached};

/// A node whose link has closed has this many ticks to dial again, before a newcomer may take its place.
const GRACE_TICKS: u32 = 6;

pub struct Membership {
    job: String,
    heartbeat_timeout: Duration,
    tick: Duration,
    /// There is none until the Scheduler has loaded its state, and nobody is admitted before then.
    cluster: Option<Uuid>,
    roster: Roster,
    connections: BTreeMap<LinkId, Connection>,
    /// By node id, for the nodes that are present.
    liveness: BTreeMap<String, Liveness>,
    probes: BTreeSet<Probe>,
    has_job_ended: bool,
    /// What the event that is being handled has called for so far.
    effects: Vec<MembershipEffect>,
}

#[derive(Debug)]
pub enum MembershipEffect {
    Send(LinkId, Notice),
    Close(LinkId),
    /// Dials a shard and pings it. What comes of that goes to [`Membership::on_probed`].
    StartProbe(Probe, Endpoint),
    StopProbe(Probe),
    Tell(NodeEvent),
}

/// What the Scheduler is told about the nodes.
#[derive(Debug)]
pub enum NodeEvent {
    Changed(Node),
    /// This is now the one link of an admitted node.
    Attached(LinkId, Identity),
    Detached(LinkId),
    Heard(String, Heartbeat),
    Asked(Asker, Ask),
    Stacks(LinkId, Box<Stacks>),
}

/// Why a shard is dialed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// To see whether the server that applies on this link can be reached at its shard of this index.
    Applicant(LinkId, usize),
    /// To see whether the process of the server with this id is still there.
    Server(String),
}

pub enum ProbeAnswer {
    Shard(ShardId),
    /// Nothing listens at the address.
    Refused,
    Failed(String),
}

struct Connection {
    heard_at: Duration,
    peer: Peer,
}

enum Peer {
    Applying(Box<Applicant>),
    Admitted(Identity),
}

#[derive(Clone, Copy)]
struct Liveness {
    link: Option<LinkId>,
    heard_at: Duration,
    /// When it last had a link.
    linked_at: Duration,
    /// How many heartbeats have come on that link.
    beats: u64,
}

impl Membership {
    pub fn new(job: String, heartbeat_timeout: Duration, tick: Duration) -> Membership {
        Membership {
            job,
            heartbeat_timeout,
            tick,
            cluster: None,
            roster: Roster::default(),
            connections: BTreeMap::new(),
            liveness: BTreeMap::new(),
            probes: BTreeSet::new(),
            has_job_ended: false,
            effects: Vec::new(),
        }
    }

    /// Starts afresh from the Scheduler's roster. Nodes that an earlier Scheduler actor knew have to dial again.
    pub fn recover(&mut self, now: Duration, cluster: Uuid, roster: Roster) -> Vec<MembershipEffect> {
        let unlinked = Liveness { link: None, heard_at: now, linked_at: now, beats: 0 };
        let present = roster.nodes().filter(|node| node.standing.is_present());
        self.liveness = present.map(|node| (node.id().into(), unlinked)).collect();
        self.roster = roster;
        self.stop_probes(|_| true);
        if self.cluster.replace(cluster).is_some() {
            self.effects.extend(std::mem::take(&mut self.connections).into_keys().map(MembershipEffect::Close));
        }
        self.consider_applicants(now);
        std::mem::take(&mut self.effects)
    }

    /// The Scheduler has taken a node out of the cluster.
    pub fn on_dismissed(&mut self, node: Node) -> Vec<MembershipEffect> {
        if self.roster.get(node.id()).is_some_and(|known| known.member == node.member) {
            self.record(node);
        }
        std::mem::take(&mut self.effects)
    }

    pub fn on_job_ended(&mut self) {
        self.has_job_ended = true;
    }

    pub fn on_tick(&mut self, now: Duration) -> Vec<MembershipEffect> {
        let timeout = self.heartbeat_timeout;
        let is_silent = |liveness: &Liveness| now > liveness.heard_at + timeout;
        let doubtful = self.liveness.iter().filter(|(_, liveness)| is_silent(liveness) || liveness.link.is_none());
        for (id, liveness) in Vec::from_iter(doubtful.map(|(id, liveness)| (id.clone(), *liveness))) {
            self.probe_server(&id);
            if is_silent(&liveness) {
                self.lose(&id, Standing::Silent, &format!("it sent no heartbeat for {timeout:?}"));
            }
        }
        // A node that is still there dials again.
        let stale = self.connections.iter().filter(|(_, connection)| now > connection.heard_at + 2 * timeout);
        Vec::from_iter(stale.map(|(&link, _)| link)).into_iter().for_each(|link| self.close(now, link));
        self.consider_applicants(now);
        std::mem::take(&mut self.effects)
    }

    pub fn on_closed(&mut self, now: Duration, link: LinkId) -> Vec<MembershipEffect> {
        self.close(now, link);
        std::mem::take(&mut self.effects)
    }

    pub fn on_probed(&mut self, now: Duration, probe: Probe, answer: ProbeAnswer) -> Vec<MembershipEffect> {
        match (&probe, answer) {
            // The link stays open, so that its closing tells at once if the server dies.
            (Probe::Server(_), ProbeAnswer::Shard(_)) => return Vec::new(),
            (Probe::Server(id), ProbeAnswer::Refused) => self.lose(id, Standing::Dead, "its port refuses connections"),
            (Probe::Server(_), ProbeAnswer::Failed(_)) => {}
            (&Probe::Applicant(link, index), answer) => {
                let answer = match answer {
                    ProbeAnswer::Shard(shard) => Ok(shard),
                    ProbeAnswer::Refused => Err("connection refused".into()),
                    ProbeAnswer::Failed(cause) => Err(cause),
                };
                if self.applicant(link).is_some_and(|applicant| applicant.on_probed(index, answer)) {
                    self.consider(now, link);
                }
            }
        }
        self.stop_probes(|open| *open == probe);
        std::mem::take(&mut self.effects)
    }

    pub fn on_upcall(&mut self, now: Duration, link: LinkId, upcall: Upcall) -> Vec<MembershipEffect> {
        match (self.connections.get_mut(&link), upcall) {
            (None, Upcall::Register(registration)) => {
                let peer = Peer::Applying(Box::new(Applicant::new(now, registration)));
                self.connections.insert(link, Connection { heard_at: now, peer });
                self.consider(now, link);
            }
            (None, _) => self.effects.push(MembershipEffect::Close(link)),
            (Some(connection), upcall) => {
                connection.heard_at = now;
                if let Upcall::Heartbeat(_) = upcall {
                    self.effects.push(MembershipEffect::Send(link, Notice::Heard));
                }
                match (&mut connection.peer, upcall) {
                    (Peer::Applying(applicant), Upcall::Heartbeat(heartbeat)) => applicant.set_shards(heartbeat.shards),
                    (Peer::Applying(_), _) => {}
                    (Peer::Admitted(identity), upcall) => {
                        let node = self.roster.incarnation(identity).cloned();
                        self.on_admitted_upcall(now, link, node, upcall);
                    }
                }
            }
        }
        std::mem::take(&mut self.effects)
    }

    /// There is no `node` for an observer, or for a process whose id another has taken.
    fn on_admitted_upcall(&mut self, now: Duration, link: LinkId, node: Option<Node>, upcall: Upcall) {
        match (upcall, node) {
            (Upcall::Ask { id, ask }, _) => self.tell(NodeEvent::Asked(Asker { link, id }, ask)),
            (Upcall::Stacks(stacks), _) => self.tell(NodeEvent::Stacks(link, stacks)),
            // A node registers again in each new generation, which the heartbeat that follows says too.
            (Upcall::Register(_), _) | (_, None) => {}
            (Upcall::Heartbeat(heartbeat), Some(node)) => {
                let Some(liveness) = self.liveness.get_mut(node.id()) else { return };
                (liveness.heard_at, liveness.beats) = (now, liveness.beats + 1);
                let id = node.id().to_owned();
                self.revive(node, heartbeat.shards.clone());
                self.tell(NodeEvent::Heard(id, heartbeat));
            }
            (Upcall::Goodbye { finished: true }, Some(node)) => {
                self.change(Node { standing: Standing::Finished, ..node })
            }
            (Upcall::Goodbye { finished: false }, Some(node)) => {
                self.lose(node.id(), Standing::Dead, "it left without finishing")
            }
        }
    }

    fn tell(&mut self, event: NodeEvent) {
        self.effects.push(MembershipEffect::Tell(event));
    }

    /// Returns whether the roster took the change. It takes none that would undo a dismissal.
    fn record(&mut self, node: Node) -> bool {
        if !node.standing.is_present() {
            self.liveness.remove(node.id());
            self.stop_probes(|probe| matches!(probe, Probe::Server(id) if id == node.id()));
        }
        self.roster.put(node)
    }

    fn change(&mut self, node: Node) {
        if self.roster.get(node.id()) != Some(&node) && self.record(node.clone()) {
            self.tell(NodeEvent::Changed(node));
        }
    }

    fn revive(&mut self, node: Node, shards: Vec<Endpoint>) {
        if matches!(node.standing, Standing::Silent | Standing::Dead) {
            reached(Branch::ServerReturned);
            tracing::info!("{} is back", node.describe());
        }
        self.change(Node { standing: Standing::Alive, shards, ..node });
    }

    /// A lost server takes `standing`, and may return. A lost worker never does, because steps go on without it.
    fn lose(&mut self, id: &str, standing: Standing, reason: &str) {
        let Some(node) = self.roster.get(id).filter(|node| node.standing.is_present() && node.standing != standing)
        else {
            return;
        };
        if !self.has_job_ended {
            tracing::warn!("{} is lost: {reason}", node.describe());
        }
        let standing = match node.identity.role {
            Role::Server => standing,
            _ => Standing::Evicted(format!("{} was declared lost, because {reason}", node.describe())),
        };
        self.change(Node { standing, ..node.clone() });
    }

    fn start_probe(&mut self, probe: Probe, shard: Endpoint) {
        if self.probes.insert(probe.clone()) {
            self.effects.push(MembershipEffect::StartProbe(probe, shard));
        }
    }

    fn stop_probes(&mut self, is_over: impl Fn(&Probe) -> bool) {
        self.effects.extend(self.probes.extract_if(.., is_over).map(MembershipEffect::StopProbe));
    }

    /// Dials a server that has no link, because a refusal tells of its death long before the heartbeat timeout does.
    fn probe_server(&mut self, id: &str) {
        let is_unlinked = self.liveness.get(id).is_some_and(|liveness| liveness.link.is_none());
        if let Some(shard) = self.roster.get(id).filter(|_| is_unlinked).and_then(|node| node.shards.first()) {
            self.start_probe(Probe::Server(id.into()), shard.clone());
        }
    }

    fn close(&mut self, now: Duration, link: LinkId) {
        let Some(connection) = self.connections.remove(&link) else { return };
        self.effects.push(MembershipEffect::Close(link));
        let Peer::Admitted(identity) = connection.peer else {
            return self.stop_probes(|probe| matches!(probe, Probe::Applicant(applicant, _) if *applicant == link));
        };
        self.tell(NodeEvent::Detached(link));
        if let Some(liveness) = self.liveness.get_mut(&identity.id).filter(|liveness| liveness.link == Some(link)) {
            (liveness.link, liveness.linked_at) = (None, now);
            self.probe_server(&identity.id);
        }
    }

    /// Makes `link` the one link of an admitted node.
    fn attach(&mut self, now: Duration, link: LinkId, identity: Identity) {
        if self.roster.incarnation(&identity).is_some_and(|node| node.standing.is_present()) {
            let liveness = Liveness { link: Some(link), heard_at: now, linked_at: now, beats: 0 };
            let old = self.liveness.insert(identity.id.clone(), liveness).and_then(|liveness| liveness.link);
            old.filter(|&old| old != link).into_iter().for_each(|old| self.close(now, old));
            self.stop_probes(|probe| matches!(probe, Probe::Server(id) if *id == identity.id));
        }
        self.connections.entry(link).and_modify(|connection| connection.peer = Peer::Admitted(identity.clone()));
        self.tell(NodeEvent::Attached(link, identity));
    }

    fn applicant(&mut self, link: LinkId) -> Option<&mut Applicant> {
        match &mut self.connections.get_mut(&link)?.peer {
            Peer::Applying(applicant) => Some(applicant),
            Peer::Admitted(_) => None,
        }
    }

    fn consider_applicants(&mut self, now: Duration) {
        let applying = self.connections.iter().filter(|(_, connection)| matches!(connection.peer, Peer::Applying(_)));
        Vec::from_iter(applying.map(|(&link, _)| link)).into_iter().for_each(|link| self.consider(now, link));
    }

    fn consider(&mut self, now: Duration, link: LinkId) {
        let Some(registration) = self.applicant(link).map(|applicant| applicant.registration().clone()) else { return };
        match self.admit(now, link, &registration) {
            Ok(true) => self.attach(now, link, registration.identity),
            Ok(false) => {}
            Err(error) => {
                let Identity { role, id, host, .. } = &registration.identity;
                tracing::warn!("refused {role} {id:?} from {host}: {error}");
                self.effects.push(MembershipEffect::Send(link, Notice::Dismissed(Err(error))));
                self.close(now, link);
            }
        }
    }

    /// Returns whether the node is admitted. If it is not, it has to wait.
    fn admit(&mut self, now: Duration, link: LinkId, registration: &Registration) -> Result<bool> {
        let Some(cluster) = self.cluster else { return Ok(false) };
        let (identity, job, timeout) = (&registration.identity, &self.job, self.heartbeat_timeout);
        if let Some(other) = registration.job.as_ref().filter(|&other| other != job) {
            return Err(Error::Refused(format!("this node is of job {other:?}, but the scheduler runs job {job:?}")));
        }
        if let Some(other) = registration.cluster.filter(|&other| other != cluster) {
            return Err(Error::Evicted(format!(
                "this node is of cluster {other}, but the scheduler has started cluster {cluster}; it needs --state to survive a restart"
            )));
        }
        if identity.role == Role::Observer {
            return Ok(true);
        }
        if let Some(node) = self.roster.incarnation(identity) {
            if node.standing.dismissal().is_none() {
                self.revive(node.clone(), registration.shards.clone());
            }
            return Ok(true);
        }
        if registration.cluster.is_some() {
            return Err(Error::Evicted(format!("another process has taken over the node id {:?}", identity.id)));
        }
        let unreached = self.applicant(link).map_or(Ok(Vec::new()), |applicant| applicant.unreached(now, timeout))?;
        if !unreached.is_empty() {
            unreached.into_iter().for_each(|(index, shard)| self.start_probe(Probe::Applicant(link, index), shard));
            return Ok(false);
        }
        if self.has_rivals(now, link, registration)? {
            return Ok(false);
        }
        let node = self.roster.admit(registration)?;
        tracing::info!("{} joined from {}", node.describe(), identity.host);
        self.change(node);
        Ok(true)
    }

    /// Whether a node that may be alive has the place that the newcomer wants. One whose link has been closed for a
    /// while is taken to be the newcomer's earlier process, and is lost.
    fn has_rivals(&mut self, now: Duration, link: LinkId, registration: &Registration) -> Result<bool> {
        let mut rivals: Vec<Node> = self.roster.rivals(registration).cloned().collect();
        if registration.identity.role == Role::Worker && registration.claimed_rank.is_none() {
            // It should take over the rank of a worker that has just died, and not be given a new one.
            let is_unlinked =
                |node: &&Node| self.liveness.get(node.id()).is_some_and(|liveness| liveness.link.is_none());
            rivals.extend(self.roster.alive(Role::Worker).filter(is_unlinked).cloned());
        }
        let mut has_rivals = false;
        for rival in rivals {
            match self.liveness.get(rival.id()).copied() {
                None => {}
                Some(Liveness { link: None, linked_at, .. }) if now >= linked_at + GRACE_TICKS * self.tick => {
                    self.lose(rival.id(), Standing::Dead, "its link closed, and another process has taken its place");
                }
                Some(Liveness { link: None, .. }) => has_rivals = true,
                Some(Liveness { beats, .. }) => {
                    self.applicant(link).map_or(Ok(()), |applicant| applicant.check_rival(&rival, beats))?;
                    has_rivals = true;
                }
            }
        }
        Ok(has_rivals)
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Fixture, SECOND, registration};
    use super::*;

    /// The node `id` of a formed cluster is connected on link 1.
    fn connected(id: &str) -> (Membership, Node) {
        let (cluster, mut membership) = (Fixture::formed(1, 1), Membership::new("job".into(), 3 * SECOND, SECOND / 10));
        let node = cluster.node(id);
        let mut roster = Roster::default();
        roster.put(node.clone());
        membership.recover(Duration::ZERO, Uuid::nil(), roster);
        membership.on_upcall(Duration::ZERO, LinkId(1), Upcall::Register(registration(&node)));
        (membership, node)
    }

    fn standings(effects: Vec<MembershipEffect>) -> Vec<Standing> {
        let changed = |effect| match effect {
            MembershipEffect::Tell(NodeEvent::Changed(node)) => Some(node.standing),
            _ => None,
        };
        effects.into_iter().filter_map(changed).collect()
    }

    fn beat(membership: &mut Membership, now: Duration) -> Vec<MembershipEffect> {
        membership.on_upcall(now, LinkId(1), Upcall::Heartbeat(Heartbeat::default()))
    }

    fn restart(node: &Node) -> Upcall {
        let identity = Identity { incarnation: Uuid::max(), ..node.identity.clone() };
        Upcall::Register(Registration { identity, ..registration(node) })
    }

    #[test]
    fn a_silent_server_may_return_and_a_silent_worker_may_not() {
        for (id, returns) in [("server-0", vec![Standing::Alive]), ("worker-0", vec![])] {
            let (mut membership, _) = connected(id);
            assert_eq!(standings(membership.on_tick(3 * SECOND)), []);
            assert!(matches!(standings(membership.on_tick(4 * SECOND))[..], [Standing::Silent | Standing::Evicted(_)]));
            assert_eq!(standings(beat(&mut membership, 5 * SECOND)), returns);
        }
    }

    #[test]
    fn a_server_whose_link_closes_is_dead_as_soon_as_its_port_refuses() {
        let (mut membership, _) = connected("server-0");
        let Some(MembershipEffect::StartProbe(probe, _)) = membership.on_closed(SECOND, LinkId(1)).pop() else {
            panic!("no probe")
        };
        assert_eq!(standings(membership.on_probed(SECOND, probe, ProbeAnswer::Refused)), [Standing::Dead]);
    }

    #[test]
    fn a_newcomer_is_refused_the_id_of_a_live_node() {
        let (mut membership, node) = connected("worker-0");
        assert!(membership.on_upcall(SECOND, LinkId(2), restart(&node)).is_empty());
        (0..3).for_each(|_| drop(beat(&mut membership, SECOND)));
        assert!(matches!(
            membership.on_tick(SECOND)[0],
            MembershipEffect::Send(LinkId(2), Notice::Dismissed(Err(Error::Refused(_))))
        ));
    }

    #[test]
    fn a_newcomer_takes_the_id_of_a_node_that_does_not_dial_again() {
        let (mut membership, node) = connected("worker-0");
        membership.on_closed(SECOND, LinkId(1));
        assert!(membership.on_upcall(SECOND, LinkId(2), restart(&node)).is_empty());
        assert!(matches!(standings(membership.on_tick(2 * SECOND))[..], [Standing::Evicted(_), Standing::Alive]));
    }
}
