//! The NodeManager: who is here. It owns the links to the nodes, admits them, and decides when one is lost.
//! Nodes learn nothing from it but refusals: the Scheduler tells them of its decisions once they are saved.

mod admission;

use std::collections::BTreeMap;
use std::time::Duration;

use actix::{Addr, Context};
use admission::Applicant;
use paramesh_messages::{
    Ask, Epoch, Heartbeat, Identity, Message, Notice, Reply, Request, Role, ShardId, Stacks, Upcall,
};
use paramesh_protocol::control::{Node, Roster, Standing};
use paramesh_protocol::probe::{Branch, reached};
use uuid::Uuid;

use crate::link::OwnedLink;
use crate::supervision::{Base, actor};
use crate::{Closure, Envelope, Event, Link, Part, Scheduler};

pub struct NodeManager {
    base: Base<Self>,
    /// `None` until the Scheduler has loaded its state.
    cluster: Option<Recover>,
    /// By link.
    visitors: BTreeMap<paramesh_protocol::LinkId, Visitor>,
    /// By node id, for the nodes that are present.
    pulses: BTreeMap<String, Pulse>,
    /// By link, each with the link of the applicant or the id of the node that it checks on.
    probes: BTreeMap<paramesh_protocol::LinkId, (OwnedLink, Probed)>,
    ended: bool,
}

#[derive(Clone)]
pub struct ManagerSetup {
    pub scheduler: Addr<Scheduler>,
    pub job: String,
    pub heartbeat_timeout: Duration,
}

struct Visitor {
    link: OwnedLink,
    heard_at: Duration,
    stage: Stage,
}

enum Stage {
    Applying(Box<Applicant>),
    Admitted(Identity),
}

struct Pulse {
    link: Option<paramesh_protocol::LinkId>,
    heard_at: Duration,
    /// When it last had a link.
    linked_at: Duration,
    beats: u64,
}

#[derive(PartialEq)]
enum Probed {
    Applicant(paramesh_protocol::LinkId, usize),
    Node(String),
}

/// Starts the NodeManager afresh from the Scheduler's roster.
pub struct Recover {
    /// Marks the news from here on, so that the Scheduler can tell it from news that was on its way.
    pub session: u64,
    pub cluster: Uuid,
    pub roster: Roster,
}

/// The Scheduler has changed a node's standing.
pub struct Dismiss(pub Node);

/// The job has ended, so a node that goes is no cause for alarm.
pub struct Ended;

pub struct News {
    pub session: u64,
    pub item: NewsItem,
}

pub enum NewsItem {
    /// The NodeManager has restarted for this attempt, and needs a [`Recover`].
    Restarted(u32),
    Changed(Node),
    Attached(Link, Identity),
    Detached(Link),
    Heard(String, Heartbeat),
    Asked(Link, u64, Ask),
    Stacks(Link, Box<Stacks>),
}

actor!(NodeManager {
    Event => on_event,
    Recover => on_recover,
    Dismiss => on_dismiss,
    Ended => on_ended,
});

impl Part for NodeManager {
    const NAME: &str = "node manager";
    type Setup = ManagerSetup;

    fn new(base: Base<Self>) -> Self {
        NodeManager {
            base,
            cluster: None,
            visitors: BTreeMap::new(),
            pulses: BTreeMap::new(),
            probes: BTreeMap::new(),
            ended: false,
        }
    }

    fn base(&mut self) -> &mut Base<Self> {
        &mut self.base
    }

    fn begin(&mut self, _: &mut Context<Self>) {
        if self.base.attempt > 1 {
            self.tell(NewsItem::Restarted(self.base.attempt));
        }
    }

    fn tick(&mut self, _: Duration, _: &mut Context<Self>) {
        let (now, timeout) = (self.base.now, self.base.setup.heartbeat_timeout);
        let watched = self.pulses.iter().filter(|(_, pulse)| now > pulse.heard_at + timeout || pulse.link.is_none());
        for (id, silent) in Vec::from_iter(watched.map(|(id, pulse)| (id.clone(), now > pulse.heard_at + timeout))) {
            self.probe_node(&id);
            if silent {
                self.lose(&id, Standing::Silent, &format!("it sent no heartbeat for {timeout:?}"));
            }
        }
        // A node that is still there dials again.
        let stale = self.visitors.values().filter(|visitor| now > visitor.heard_at + 2 * timeout);
        Vec::from_iter(stale.map(|visitor| visitor.link.clone())).iter().for_each(|link| self.detach(link));
        self.consider_applicants();
    }
}

impl NodeManager {
    fn tell(&self, item: NewsItem) {
        let session = self.cluster.as_ref().map_or(0, |cluster| cluster.session);
        self.base.setup.scheduler.do_send(Envelope(News { session, item }));
    }

    fn node(&self, id: &str) -> Option<&Node> {
        self.cluster.as_ref()?.roster.get(id)
    }

    fn on_recover(&mut self, recover: Recover, _: &mut Context<Self>) {
        let now = self.base.now;
        let pulse = |node: &Node| (node.id().into(), Pulse { link: None, heard_at: now, linked_at: now, beats: 0 });
        self.pulses = recover.roster.nodes().filter(|node| node.standing.is_present()).map(pulse).collect();
        self.probes.clear();
        if self.cluster.replace(recover).is_some() {
            self.visitors.clear();
        }
        self.consider_applicants();
    }

    fn on_dismiss(&mut self, Dismiss(node): Dismiss, _: &mut Context<Self>) {
        if self.node(node.id()).is_some_and(|known| known.member == node.member) {
            self.record(node);
        }
    }

    fn on_ended(&mut self, _: Ended, _: &mut Context<Self>) {
        self.ended = true;
    }

    fn record(&mut self, node: Node) -> bool {
        if !node.standing.is_present() {
            self.pulses.remove(node.id());
            self.probes.retain(|_, (_, probed)| !matches!(probed, Probed::Node(id) if id == node.id()));
        }
        self.cluster.as_mut().is_some_and(|cluster| cluster.roster.put(node))
    }

    fn change(&mut self, node: Node) {
        if self.node(node.id()) != Some(&node) && self.record(node.clone()) {
            self.tell(NewsItem::Changed(node));
        }
    }

    /// A lost server takes `standing`, and may return. A lost worker never does, because steps go on without it.
    fn lose(&mut self, id: &str, standing: Standing, reason: &str) {
        let Some(node) = self.node(id).filter(|node| node.standing.is_present() && node.standing != standing) else {
            return;
        };
        if !self.ended {
            tracing::warn!("{} is lost: {reason}", node.describe());
        }
        let standing = match node.identity.role {
            Role::Server => standing,
            _ => Standing::Evicted(format!("{} was declared lost, because {reason}", node.describe())),
        };
        self.change(Node { standing, ..node.clone() });
    }

    fn probe(&mut self, address: &str, shard: ShardId, probed: Probed) {
        if self.probes.values().all(|(_, known)| *known != probed) {
            let link = self.base.world.dial(address, self.base.address.clone().recipient());
            link.send(Message::ToShard { to: shard, epoch: Epoch::default(), request: Request::Ping });
            self.probes.insert(link.id(), (OwnedLink(link), probed));
        }
    }

    /// Dials a server that has no link, because a refusal tells of its death long before the heartbeat timeout does.
    fn probe_node(&mut self, id: &str) {
        let unlinked = self.pulses.get(id).is_some_and(|pulse| pulse.link.is_none());
        if let Some(shard) = self.node(id).filter(|_| unlinked).and_then(|node| node.shards.first()).cloned() {
            self.probe(&shard.address, shard.id, Probed::Node(id.into()));
        }
    }

    fn on_event(&mut self, event: Event, _: &mut Context<Self>) {
        match event {
            Event::Message(link, Message::ToScheduler(upcall)) => self.on_upcall(link, *upcall),
            Event::Message(link, Message::FromShard(Reply::Pong { shard, .. })) => {
                if let Some((_, Probed::Applicant(applicant, index))) = self.probes.get(&link.id()) {
                    self.on_probed(*applicant, *index, Ok(shard));
                    self.probes.remove(&link.id());
                }
            }
            Event::Message(link, _) => link.close(),
            Event::Closed(link, closure) => match self.probes.remove(&link.id()) {
                Some((_, Probed::Applicant(applicant, index))) => self.on_probed(applicant, index, Err(closure)),
                Some((_, Probed::Node(id))) if closure == Closure::Refused => {
                    self.lose(&id, Standing::Dead, "its port refuses connections");
                }
                Some(_) => {}
                None => self.detach(&link),
            },
        }
    }

    fn detach(&mut self, link: &Link) {
        let Some(Visitor { stage: Stage::Admitted(identity), .. }) = self.visitors.remove(&link.id()) else { return };
        self.tell(NewsItem::Detached(link.clone()));
        if let Some(pulse) = self.pulses.get_mut(&identity.id).filter(|pulse| pulse.link == Some(link.id())) {
            (pulse.link, pulse.linked_at) = (None, self.base.now);
            self.probe_node(&identity.id);
        }
    }

    /// Makes `link` the one link of an admitted node.
    fn attach(&mut self, link: &Link, identity: Identity) {
        let now = self.base.now;
        let node = self.cluster.as_ref().and_then(|cluster| cluster.roster.incarnation(&identity));
        if node.is_some_and(|node| node.standing.is_present()) {
            let pulse = Pulse { link: Some(link.id()), heard_at: now, linked_at: now, beats: 0 };
            let old = self.pulses.insert(identity.id.clone(), pulse).and_then(|pulse| self.visitors.get(&pulse.link?));
            if let Some(old) = old.map(|visitor| visitor.link.clone()).filter(|old| old != link) {
                self.detach(&old);
            }
            self.probes.retain(|_, (_, probed)| !matches!(probed, Probed::Node(id) if *id == identity.id));
        }
        self.visitors.entry(link.id()).and_modify(|visitor| visitor.stage = Stage::Admitted(identity.clone()));
        self.tell(NewsItem::Attached(link.clone(), identity));
    }

    fn on_upcall(&mut self, link: Link, upcall: Upcall) {
        let Some(visitor) = self.visitors.get_mut(&link.id()) else {
            let Upcall::Register(registration) = upcall else { return link.close() };
            let stage = Stage::Applying(Box::new(Applicant::new(registration, self.base.now)));
            self.visitors.insert(link.id(), Visitor { link: OwnedLink(link.clone()), heard_at: self.base.now, stage });
            return self.consider(&link);
        };
        visitor.heard_at = self.base.now;
        if let Upcall::Heartbeat(_) = upcall {
            link.send(Notice::Heard);
        }
        match (&mut visitor.stage, upcall) {
            (Stage::Applying(applicant), Upcall::Heartbeat(heartbeat)) => {
                applicant.registration.shards = heartbeat.shards
            }
            (Stage::Applying(_), _) => {}
            (Stage::Admitted(_), Upcall::Ask { id, ask }) => self.tell(NewsItem::Asked(link, id, ask)),
            (Stage::Admitted(_), Upcall::Stacks(stacks)) => self.tell(NewsItem::Stacks(link, stacks)),
            // It has seen a new generation, which the heartbeat that follows says too.
            (Stage::Admitted(_), Upcall::Register(_)) => {}
            (Stage::Admitted(identity), upcall) => {
                let Some(node) =
                    self.cluster.as_ref().and_then(|cluster| cluster.roster.incarnation(identity)).cloned()
                else {
                    return;
                };
                match upcall {
                    Upcall::Heartbeat(heartbeat) => self.on_heartbeat(node, heartbeat),
                    Upcall::Goodbye { finished: true } => self.change(Node { standing: Standing::Finished, ..node }),
                    _ => self.lose(node.id(), Standing::Dead, "it left without finishing"),
                }
            }
        }
    }

    fn on_heartbeat(&mut self, node: Node, heartbeat: Heartbeat) {
        let Some(pulse) = self.pulses.get_mut(node.id()) else { return };
        (pulse.heard_at, pulse.beats) = (self.base.now, pulse.beats + 1);
        let id = node.id().to_owned();
        self.revive(node, heartbeat.shards.clone());
        self.tell(NewsItem::Heard(id, heartbeat));
    }

    fn revive(&mut self, node: Node, shards: Vec<paramesh_messages::Endpoint>) {
        if matches!(node.standing, Standing::Silent | Standing::Dead) {
            reached(Branch::ServerReturned);
            tracing::info!("{} is back", node.describe());
        }
        self.change(Node { standing: Standing::Alive, shards, ..node });
    }
}
