//! The Scheduler: what lives where. It is the only source of views, and saves each before anyone hears of it (EPOCH).
//! It is off the data path: while it is down, training goes on.
//!
//! Its rules are in [`Cluster`], which compares what is with what should be after every event. This actor loads and
//! saves that struct's state, holds back what it says until then, and runs its work on storage.

mod asks;
mod checkpoints;
mod cluster;

mod operations;
mod placement;

mod scaling;
mod seats;
mod stacks;

mod status;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::{ActorFutureExt, Addr, AsyncContext, Context, WrapFuture};
use bytes::Bytes;
use cluster::{Cluster, Effect};
use operations::{Errand, Operator};
use paramesh_messages::{Admission, Ask, Epoch, Error, Identity, Message, Notice, Result, Role, View, ViewChange};
use paramesh_protocol::control::{OnWorkerLoss, Options, State};
use paramesh_protocol::probe::{Branch, Bug, planted, reached};

use crate::manager::{Dismiss, Ended, News, NewsItem, Recover};
use crate::supervision::{Base, actor};
use crate::{Envelope, Link, NodeManager, Part, StateStore};

/// Every node hears of every view, so a large cluster gathers its changes: for one tick for each this many nodes.
const NODES_PER_TICK: usize = 128;

pub struct Scheduler {
    base: Base<Self>,
    /// `None` until the state is loaded.
    cluster: Option<Cluster>,
    session: u64,
    /// By link.
    listeners: BTreeMap<paramesh_protocol::LinkId, Listener>,
    saved: Option<(Arc<View>, State)>,
    /// From the view before the saved one, and when that was saved.
    change: Option<(Arc<ViewChange>, Duration)>,
    saving: Option<Saving>,
    /// What waits for the next save.
    unsaved: Vec<(Link, Notice)>,
    ended_at: Option<Duration>,
    inquiries: Vec<stacks::Inquiry>,
}

#[derive(Clone)]
pub struct SchedulerSetup {
    pub options: Options,
    pub store: Rc<dyn StateStore>,
    pub manager: Addr<NodeManager>,
}

struct Listener {
    link: Link,
    identity: Identity,
    /// The last view that it was sent, once it is welcomed.
    epoch: Option<Epoch>,
}

struct Saving {
    state: State,
    notices: Vec<(Link, Notice)>,
    /// Whether it is to be tried again at the next tick.
    failed: bool,
    failing_since: Option<Duration>,
}

actor!(Scheduler {
    News => on_news,
    Errand => on_errand,
});

impl Part for Scheduler {
    const NAME: &str = "scheduler";
    type Setup = SchedulerSetup;

    fn new(base: Base<Self>) -> Self {
        let listeners = BTreeMap::new();
        Scheduler {
            base,
            cluster: None,
            session: 0,
            listeners,
            saved: None,
            change: None,
            saving: None,
            unsaved: Vec::new(),
            ended_at: None,
            inquiries: Vec::new(),
        }
    }

    fn base(&mut self) -> &mut Base<Self> {
        &mut self.base
    }

    fn begin(&mut self, context: &mut Context<Self>) {
        let load = self.base.setup.store.load().into_actor(self);
        context.spawn(load.map(|loaded, scheduler, context| match scheduler.open(loaded) {
            Ok(()) => scheduler.settle(context),
            Err(error) => scheduler.base.exit.finish(Err(error)),
        }));
    }

    fn tick(&mut self, _: Duration, context: &mut Context<Self>) {
        if self.saving.as_mut().is_some_and(|saving| std::mem::take(&mut saving.failed)) {
            self.save(context);
        }
        self.settle(context);
        self.check_inquiries();
        // Nodes that are between links get a moment to hear of the end.
        if let Some((at, (view, state))) = self.ended_at.zip(self.saved.as_ref()) {
            let untold = |node: &paramesh_protocol::control::Node| {
                self.cluster.as_ref().is_some_and(|cluster| !cluster.is_registered(node))
            };
            let waiting = !self.listeners.is_empty() || state.roster.alive(Role::Server).any(untold);
            if !waiting || self.base.now > at + view.settings.heartbeat_timeout {
                self.base.exit.finish(view.ended.clone().unwrap_or(Ok(())));
            }
        }
    }
}

impl Scheduler {
    fn open(&mut self, loaded: Result<Option<Bytes>>) -> Result<()> {
        let state = loaded?.map(|bytes| State::decode(&bytes)).transpose()?;
        let (options, world) = (self.base.setup.options.clone(), &self.base.world);
        self.cluster = Some(Cluster::open(options, state, [world.random(), world.random()], self.base.attempt)?);
        self.recover();
        Ok(())
    }

    fn recover(&mut self) {
        let Some(cluster) = &mut self.cluster else { return };
        self.session = self.base.world.random();
        std::mem::take(&mut self.listeners).into_values().for_each(|listener| cluster.detach(&listener.link));
        let (cluster, roster) = (cluster.state.view.cluster, cluster.state.roster.clone());
        self.base.setup.manager.do_send(Envelope(Recover { session: self.session, cluster, roster }));
    }

    fn on_news(&mut self, News { session, item }: News, context: &mut Context<Self>) {
        let Some(cluster) = &mut self.cluster else { return };
        match item {
            NewsItem::Restarted(attempt) => {
                cluster.attempt = cluster.attempt.max(attempt);
                self.recover();
            }
            _ if session != self.session => return,
            NewsItem::Changed(node) => cluster.change(node),
            NewsItem::Attached(link, identity) => {
                self.listeners.insert(link.id(), Listener { link: link.clone(), identity, epoch: None });
                return self.inform(link.id());
            }
            NewsItem::Detached(link) => {
                self.listeners.remove(&link.id());
                return cluster.detach(&link);
            }
            NewsItem::Heard(id, heartbeat) => {
                if !cluster.hear(id, heartbeat) {
                    return;
                }
            }
            NewsItem::Asked(link, id, Ask::Stacks(node)) => return self.ask_for_stacks(link, id, node, context),
            NewsItem::Stacks(link, stacks) => return self.on_stacks(&link, &stacks),
            NewsItem::Asked(link, id, ask) => {
                let Some(listener) = self.listeners.get(&link.id()) else { return };
                cluster.ask(link, id, &listener.identity, ask, self.base.next_tick());
            }
        }
        self.settle(context);
    }

    fn on_errand(&mut self, errand: Errand, context: &mut Context<Self>) {
        if let Some(cluster) = &mut self.cluster {
            cluster.on_errand(errand);
            self.settle(context);
        }
    }

    fn settle(&mut self, context: &mut Context<Self>) {
        let Some(cluster) = &mut self.cluster else { return };
        for effect in cluster.reconcile(self.base.now) {
            match effect {
                Effect::Say(link, notice) => self.unsaved.push((link, notice)),
                Effect::SayAtOnce(link, notice) => link.send(notice),
                Effect::Dismiss(node) => self.base.setup.manager.do_send(Envelope(Dismiss(node))),
                Effect::Operate(operation) => {
                    let (world, scheduler) = (self.base.world.clone(), self.base.address.clone());
                    let operator = Operator { world, scheduler, timeout: self.base.setup.options.step_timeout };
                    context.spawn(actix::fut::wrap_future(operator.run(operation)));
                }
            }
        }
        let gathering = self.base.limits.tick * (self.listeners.len() / NODES_PER_TICK) as u32;
        if self.saving.is_some() || self.change.as_ref().is_some_and(|(_, at)| self.base.now < *at + gathering) {
            return;
        }
        if cluster.propose(self.saved.as_ref().map(|(_, state)| state)) {
            let (state, notices) = (cluster.state.clone(), std::mem::take(&mut self.unsaved));
            if planted(Bug::AnnounceBeforeSave) {
                self.listeners
                    .values()
                    .for_each(|listener| listener.link.send(Message::View(Arc::new(state.view.clone()))));
            }
            self.saving = Some(Saving { state, notices, failed: false, failing_since: None });
            self.save(context);
        } else {
            self.unsaved.drain(..).for_each(|(link, notice)| link.send(notice));
        }
    }

    fn save(&mut self, context: &mut Context<Self>) {
        let Some(saving) = &self.saving else { return };
        let save = self.base.setup.store.save(saving.state.encode()).into_actor(self);
        context.spawn(save.map(|result, scheduler, context| scheduler.on_saved(result, context)));
    }

    fn on_saved(&mut self, result: Result<()>, context: &mut Context<Self>) {
        match (result, self.saving.take()) {
            (Ok(()), Some(Saving { state, notices, .. })) => {
                if state.view.ended.is_some() {
                    self.ended_at.get_or_insert(self.base.now);
                    self.base.setup.manager.do_send(Envelope(Ended));
                    // The view makes each node exit, so whoever asked for the end hears first.
                    notices.iter().for_each(|(link, notice)| link.send(notice.clone()));
                }
                if let Some((old, _)) = self.saved.as_ref().filter(|(old, _)| old.epoch != state.view.epoch) {
                    self.change = Some((Arc::new(ViewChange::between(old, &state.view)), self.base.now));
                }
                self.saved = Some((Arc::new(state.view.clone()), state));
                Vec::from_iter(self.listeners.keys().copied()).into_iter().for_each(|link| self.inform(link));
                notices.into_iter().for_each(|(link, notice)| link.send(notice));
                self.settle(context);
            }
            (Err(error @ Error::Evicted(_)), saving) => {
                self.saving = saving;
                self.base.exit.finish(Err(error));
            }
            (Err(error), Some(saving)) => {
                reached(Branch::StateSaveFailed);
                if saving.failing_since.is_none() {
                    tracing::error!("cannot save the scheduler's state, so nothing can change until it can: {error}");
                }
                let since = saving.failing_since.unwrap_or(self.base.now);
                if self.base.now > since + self.base.setup.options.formation_timeout {
                    self.base.exit.finish(Err(error));
                }
                self.saving = Some(Saving { failed: true, failing_since: Some(since), ..saving });
            }
            (_, None) => {}
        }
    }

    /// Tells a node whatever the saved state says that it has not heard.
    fn inform(&mut self, link: paramesh_protocol::LinkId) {
        let (Some((view, state)), Some(listener)) = (&self.saved, self.listeners.get_mut(&link)) else { return };
        let mut admission = Admission::default();
        if listener.identity.role != Role::Observer && view.ended.is_none() {
            let Some(node) = state.roster.incarnation(&listener.identity) else { return };
            if let Some(dismissal) = node.standing.dismissal() {
                return listener.link.send(Notice::Dismissed(dismissal));
            }
            admission = Admission { rank: node.rank, member: node.member };
        }
        let told = listener.epoch.replace(view.epoch);
        match &self.change {
            _ if told == Some(view.epoch) => {}
            Some((change, _)) if told == Some(change.from) => listener.link.send(Message::ViewChange(change.clone())),
            _ => listener.link.send(Message::View(view.clone())),
        }
        if told.is_none() {
            listener.link.send(Notice::Welcome(admission));
        }
    }
}
