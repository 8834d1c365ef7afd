//! The NodeManager actor: it owns the links to the nodes, and drives [`Membership`], which decides who is in the cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use actix::{Addr, Context};
use paramesh_messages::{Epoch, Message, Reply, Request};
use paramesh_protocol::LinkId;
use paramesh_protocol::control::{Membership, MembershipEffect, NodeEvent, Probe, ProbeAnswer};

use crate::link::OwnedLink;
use crate::scheduler::{FromManager, ToManager};
use crate::supervision::{Base, actor};
use crate::{Caller, Closure, Envelope, Event, Scheduler, SupervisedActor};

pub struct NodeManager {
    base: Base<Self>,
    membership: Membership,
    /// The session of the Scheduler's last [`ToManager::Recover`].
    session: u64,
    links: BTreeMap<LinkId, OwnedLink>,
    /// The links that it has dialed to shards.
    probes: BTreeMap<LinkId, (OwnedLink, Probe)>,
}

#[derive(Clone)]
pub struct ManagerSetup {
    pub scheduler: Addr<Scheduler>,
    pub job: String,
    pub heartbeat_timeout: Duration,
}

actor!(NodeManager {
    Event => on_event,
    ToManager => on_scheduler_message,
});

impl SupervisedActor for NodeManager {
    const NAME: &str = "node manager";
    type Setup = ManagerSetup;

    fn new(base: Base<Self>) -> Self {
        let membership = Membership::new(base.setup.job.clone(), base.setup.heartbeat_timeout, base.limits.tick);
        NodeManager { base, membership, session: 0, links: BTreeMap::new(), probes: BTreeMap::new() }
    }

    fn base(&mut self) -> &mut Base<Self> {
        &mut self.base
    }

    fn begin(&mut self, _: &mut Context<Self>) {
        if self.base.attempt > 1 {
            self.base.setup.scheduler.do_send(Envelope(FromManager::Restarted { attempt: self.base.attempt }));
        }
    }

    fn tick(&mut self, _: Duration, _: &mut Context<Self>) {
        let effects = self.membership.on_tick(self.base.now);
        self.perform(effects);
    }
}

impl NodeManager {
    fn on_scheduler_message(&mut self, message: ToManager, _: &mut Context<Self>) {
        let effects = match message {
            ToManager::Recover { session, cluster, roster } => {
                self.session = session;
                self.membership.recover(self.base.now, cluster, roster)
            }
            ToManager::Dismiss(node) => self.membership.on_dismissed(node),
            ToManager::JobEnded => return self.membership.on_job_ended(),
        };
        self.perform(effects);
    }

    fn on_event(&mut self, event: Event, _: &mut Context<Self>) {
        let (Event::Message(link, _) | Event::Closed(link, _)) = &event;
        let (now, probe) = (self.base.now, self.probes.get(&link.id()).map(|(_, probe)| probe.clone()));
        let effects = match (event, probe) {
            (Event::Message(link, Message::ToScheduler(upcall)), None) => {
                self.links.entry(link.id()).or_insert_with(|| OwnedLink(link.clone()));
                self.membership.on_upcall(now, link.id(), *upcall)
            }
            (Event::Closed(link, _), None) => self.membership.on_closed(now, link.id()),
            (Event::Message(_, Message::FromShard(Reply::Pong { shard, .. })), Some(probe)) => {
                self.membership.on_probed(now, probe, ProbeAnswer::Shard(shard))
            }
            (Event::Closed(_, Closure::Refused), Some(probe)) => {
                self.membership.on_probed(now, probe, ProbeAnswer::Refused)
            }
            (Event::Closed(_, closure), Some(probe)) => {
                self.membership.on_probed(now, probe, ProbeAnswer::Failed(closure.to_string()))
            }
            (Event::Message(link, _), _) => return link.close(),
        };
        self.perform(effects);
    }

    fn perform(&mut self, effects: Vec<MembershipEffect>) {
        for effect in effects {
            match effect {
                MembershipEffect::Send(link, notice) => _ = self.links.get(&link).inspect(|link| link.send(notice)),
                MembershipEffect::Close(link) => drop(self.links.remove(&link)),
                MembershipEffect::StartProbe(probe, shard) => {
                    let link =
                        self.base.world.dial(&shard.address, Caller::Member, self.base.address.clone().recipient());
                    link.send(Message::ToShard { to: shard.id, epoch: Epoch::default(), request: Request::Ping });
                    self.probes.insert(link.id(), (OwnedLink(link), probe));
                }
                MembershipEffect::StopProbe(probe) => self.probes.retain(|_, (_, open)| *open != probe),
                MembershipEffect::Tell(event) => {
                    let attached = if let NodeEvent::Attached(link, _) = &event { self.links.get(link) } else { None };
                    let (session, attached) = (self.session, attached.map(|link| link.0.clone()));
                    self.base.setup.scheduler.do_send(Envelope(FromManager::Event { session, event, attached }));
                }
            }
        }
    }
}
