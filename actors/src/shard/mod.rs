//! The ParameterShard: one server thread's partitions, as primary or backup.

mod background;
mod fill;
mod intake;
mod load;
mod report;
mod save;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use actix::{Addr, Context};
use background::{Background, BackgroundTurn};
use fill::ResumeScan;
use intake::Intake;
use load::{Load, LoadEvent};
use paramesh_messages::{
    Command, Entry, Epoch, Error, Matched, Message, Op, PartitionId, Query, Replicated, ReplicationItem, Reply,
    Request, Room, ShardId, Verb, View, Write,
};
use paramesh_protocol::LinkId;
use paramesh_protocol::probe::{Branch, Bug, planted, reached};
use paramesh_protocol::shard::{Outgoing, Pace, Partition, Primary, Replica, ReplicaRole, ServerMemory, ShardStore};
pub use report::{CopyDigest, Inspect};
use save::{Save, SaveEvent};
use tokio::time::Instant;

use crate::peers::Peers;
use crate::supervision::{Base, actor};
use crate::{Caller, Event, Link, NodeAgent, Priority, SupervisedActor};

/// Partitions whose keys are looked up in one pass, before their entries are applied.
const PARTITIONS_AT_ONCE: usize = 64;

pub struct ParameterShard {
    base: Base<Self>,
    id: ShardId,
    view: Arc<View>,
    /// By partition.
    replicas: Vec<Option<Replica>>,
    store: ShardStore,
    intake: Intake,
    /// The links that it has dialed, to its backups.
    peers: Peers,
    /// The links on which it has been sent requests.
    links: BTreeMap<LinkId, Link>,
    started: Instant,
    out: Outgoing,
    /// Partitions that have something new to act on.
    touched: Vec<PartitionId>,
    /// Requests from senders with a newer view, and all that followed them on their links. It is bounded by what the
    /// senders may have unanswered.
    held: VecDeque<(Link, Epoch, Request)>,
    background: Background,
    pace: Pace,
    /// From scanning for new copies.
    is_scan_paused: bool,
    /// Whether the view has it being given a new copy.
    takes_copies: bool,
    save: Option<Save>,
    load: Option<Load>,
    reported: report::Reported,
}

#[derive(Clone)]
pub struct ShardSetup {
    /// Which of its server's shards it is.
    pub index: usize,
    pub agent: Addr<NodeAgent>,
    pub memory: Arc<ServerMemory>,
}

actor!(ParameterShard {
    Event => on_event,
    Arc<View> => on_view,
    SaveEvent => on_save_event,
    LoadEvent => on_load_event,
    BackgroundTurn => on_turn,
    ResumeScan => on_resume_scan,
    Inspect => on_inspect,
});

impl SupervisedActor for ParameterShard {
    const NAME: &str = "shard";
    type Setup = ShardSetup;

    fn new(base: Base<Self>) -> Self {
        ParameterShard {
            id: ShardId(base.world.random()),
            view: Arc::default(),
            replicas: Vec::new(),
            store: ShardStore::new(base.limits, base.setup.memory.clone()),
            intake: Intake::default(),
            peers: Peers::new(base.world.clone(), Caller::Member, base.address.clone().recipient()),
            out: Outgoing::default(),
            touched: Vec::new(),
            held: VecDeque::new(),
            background: Background::default(),
            pace: Pace::new(Duration::ZERO),
            started: Instant::now(),
            links: BTreeMap::new(),
            is_scan_paused: false,
            takes_copies: false,
            save: None,
            load: None,
            reported: Default::default(),
            base,
        }
    }

    fn base(&mut self) -> &mut Base<Self> {
        &mut self.base
    }

    fn begin(&mut self, _: &mut Context<Self>) {
        self.measure_memory();
        self.report(true);
    }

    fn tick(&mut self, elapsed: Duration, context: &mut Context<Self>) {
        // The scheduler may have died while it was announcing the view that they have.
        let mut asked = BTreeSet::new();
        self.held
            .iter()
            .filter(|(link, ..)| asked.insert(link.id()))
            .for_each(|(link, ..)| link.send(Message::WantView));

        let owing = self.primaries().flat_map(|(_, primary)| primary.owing()).collect();
        let lost = self.peers.tick(&self.view, elapsed, &owing);

        for (id, replica) in PartitionId::all(self.replicas.len()).zip(&mut self.replicas) {
            let Some(Replica { role, log, partition, .. }) = replica else { continue };

            if let ReplicaRole::Primary(primary) = role {
                lost.iter().for_each(|&shard| primary.resend(shard, log, partition));
                primary.announce(log, &mut self.out);
                self.touched.extend((!lost.is_empty()).then_some(id));
            }
        }
        self.recount_memory();
        self.ask_full_backups_for_room();
        self.base.world.audit(&|| self.queue_sizes());
        self.pace.count(self.started.elapsed());
        self.reclaim_memory();
        self.check_save(elapsed, context);
        self.flush();
        self.report_if_due();
    }
}

impl ParameterShard {
    fn primaries(&self) -> impl Iterator<Item = (&Replica, &Primary)> {
        self.replicas.iter().flatten().filter_map(|replica| Some((replica, replica.primary()?)))
    }

    fn on_event(&mut self, event: Event, context: &mut Context<Self>) {
        match event {
            Event::Message(link, Message::ToShard { request: Request::Ping, .. }) => {
                let waiting_for = self.waiting_for(Some(link.id())).into_iter().map(|(rank, _)| rank).collect();
                link.send(Reply::Pong { shard: self.id, waiting_for });
            }
            Event::Message(link, Message::ToShard { to, epoch, request }) if to == self.id => {
                self.links.entry(link.id()).or_insert_with(|| link.clone());
                self.request(link, epoch, request);
            }
            Event::Message(link, Message::FromShard(reply)) => self.reply(&link, reply),
            Event::Message(link, Message::WantView) => link.send(Message::View(self.view.clone())),
            Event::Message(_, Message::View(view)) => {
                if view.supersedes(&self.view) && view.shard(self.id).is_some() {
                    reached(Branch::ViewFromPeer);
                    self.on_view(view, context);
                }
            }
            // The answer tells a node that was given this address for its scheduler what it has reached.
            Event::Message(link, Message::ToScheduler(_)) => {
                link.send(Reply::Pong { shard: self.id, waiting_for: Vec::new() })
            }
            // It is meant for an earlier incarnation.
            Event::Message(link, _) => link.close(),
            Event::Closed(link, closure) => {
                self.peers.closed(&link, closure);
                self.links.remove(&link.id());
                self.intake.forget(link.id());
                self.held.retain(|(from, ..)| *from != link);
                for replica in self.replicas.iter_mut().flatten() {
                    if let ReplicaRole::Primary(primary) = &mut replica.role {
                        primary.forget(link.id());
                    }
                }
            }
        }
        self.flush();
    }

    fn request(&mut self, link: Link, epoch: Epoch, request: Request) {
        if epoch > self.view.epoch || self.held.iter().any(|(from, ..)| *from == link) {
            reached(Branch::HeldForView);
            return self.held.push_back((link, epoch, request));
        }
        match request {
            Request::Ping => {}
            Request::Write(writes) => {
                self.pace.serve(writes.len());
                let refusal = self.admit_frame(link.id(), writes.iter().filter_map(|(_, write)| write.op.blob()));
                let mut room = self.store.memory.room();
                writes
                    .into_iter()
                    .for_each(|(id, write)| self.write(link.id(), epoch, id, write, refusal.as_ref(), &mut room));
            }
            Request::Read(reads) => {
                self.pace.serve(reads.len());
                let refusal = self.admit_frame(link.id(), reads.iter().filter_map(|read| read.query.blob()));
                for mut read in reads {
                    if let Some(refusal) = refusal.as_ref().filter(|_| read.after > 0) {
                        (read.after, read.query) = (0, Query::Refuse(Box::new(refusal.clone())));
                    }
                    match self.replicas.get_mut(read.partition.index()) {
                        Some(Some(Replica { role: ReplicaRole::Primary(primary), log, .. }))
                            if primary.term.epoch() <= epoch =>
                        {
                            self.touched.extend((!log.entries.is_empty()).then_some(read.partition));
                            primary.read(link.id(), read, &mut self.out);
                        }
                        _ => self.out.moved(link.id()),
                    }
                }
            }
            Request::Cancel { chunk, partitions } => {
                for id in partitions {
                    if let Some(Some(Replica { role: ReplicaRole::Primary(primary), .. })) =
                        self.replicas.get_mut(id.index())
                    {
                        primary.cancel(link.id(), chunk, &mut self.out);
                    }
                }
            }
            Request::Replicate(mut items) => {
                self.note_received(items.iter_mut().map(|item| item.item.weight()).sum());
                let copies = items.into_iter().filter_map(|item| self.receive(&link, item)).collect();
                link.send(Reply::Matched { copies, room: self.store.memory.room() });
            }
        }
    }

    /// Logs a worker's write. `refusal` stands in for any write of rows, and `room` is what this shard has left.
    fn write(
        &mut self,
        link: LinkId,
        epoch: Epoch,
        id: PartitionId,
        mut write: Write,
        refusal: Option<&Error>,
        room: &mut Room,
    ) {
        let Some(Some(Replica { role: ReplicaRole::Primary(primary), log, .. })) = self.replicas.get_mut(id.index())
        else {
            return self.out.moved(link);
        };
        // A sender that does not know of this term will send all its writes again, in order, once it does.
        let term = primary.term;
        if term.epoch() > epoch {
            return self.out.moved(link);
        }
        if log.redirect(&write, link) {
            reached(Branch::WriteRedirected);
            return self.touched.push(id);
        }
        let reserved = match (&write.op, refusal) {
            (Op::Rows(..), Some(refusal)) => Err(refusal.clone()),
            (Op::Rows(Verb::Push | Verb::Assign | Verb::Load | Verb::Whole(_), blob), None) => {
                self.reserve(id, blob, room)
            }
            _ => Ok(0),
        };
        let growth_bytes = reserved.unwrap_or_else(|error| {
            write.op = Op::Refuse(Box::new(error));
            0
        });
        if let Some(replica) = &mut self.replicas[id.index()] {
            replica.log.entries.push_back((Entry { term, command: Command::Write(write), growth_bytes }, Some(link)));
        }
        self.touched.push(id);
    }

    /// Takes an item from a primary, unless the view says that it is not the primary any more.
    fn receive(
        &mut self,
        link: &Link,
        Replicated { partition: id, term, replica_id, item }: Replicated,
    ) -> Option<Matched> {
        let placement = self.view.partitions.get(id.index())?;
        let mine = placement.holder(self.id).is_some_and(|holder| holder.replica_id == replica_id);
        if !mine || placement.term != term && !planted(Bug::NoFencing) {
            reached(Branch::StaleTermFenced);
            self.out.moved(link.id());
            return None;
        }
        if Replica::is_superseded(self.replicas[id.index()].as_ref(), &item) {
            self.discard(id);
            self.replicas[id.index()] = Some(Replica::new(replica_id, Partition::new(id)));
        }
        let replica = self.replicas[id.index()].as_mut()?;
        let (was_complete, is_snapshot) = (replica.is_complete(), matches!(item, ReplicationItem::Snapshot { .. }));
        let is_last_copy = is_snapshot && self.view.is_leaving(&self.view.partitions[id.index()]);
        let number = replica.receive(id, item, is_last_copy, &mut self.store, &mut self.out);
        // The scheduler counts a copy at its full size until it hears that the copy's bytes are among those reported.
        self.out.urgent |= !was_complete && replica.is_complete();
        self.touched.push(id);
        Some(Matched { partition: id, term, replica_id, number: number?, complete: replica.is_complete() })
    }

    fn reply(&mut self, link: &Link, mut reply: Reply) {
        let Some((from, peer)) = self.peers.heard(link, &mut reply) else { return };
        match reply {
            Reply::Matched { copies, room } => {
                peer.unanswered.pop_front();
                peer.room = room;
                for matched in copies {
                    if let Some(Some(Replica { role: ReplicaRole::Primary(primary), .. })) =
                        self.replicas.get_mut(matched.partition.index())
                    {
                        primary.matched(from, matched, &mut self.out);
                        self.touched.push(matched.partition);
                    }
                }
            }
            Reply::Moved(epoch) if epoch > self.view.epoch => link.send(Message::WantView),
            _ => {}
        }
    }

    fn discard(&mut self, id: PartitionId) {
        if let Some(mut replica) = self.replicas[id.index()].take() {
            replica.demote(&mut self.out);
            replica.release(usize::MAX, &mut self.store);
            replica.partition.release(&mut self.store.arena);
            self.store.memory.publish(&self.store.arena);
            self.background.trimming = true;
        }
    }

    fn on_view(&mut self, view: Arc<View>, context: &mut Context<Self>) {
        if !view.supersedes(&self.view) {
            return;
        }
        let old = std::mem::replace(&mut self.view, view.clone());
        self.background.trimming |= old.config.tables.iter().any(|def| view.config.position(def.id).is_none());
        if view.data_generation != old.data_generation {
            PartitionId::all(self.replicas.len()).for_each(|id| self.discard(id));
            self.replicas.resize_with(view.partitions.len(), || None);
        }
        let mut loaded = self.follow_restore_order(context);
        for (id, placement) in view.placements() {
            let holder = placement.holder(self.id);
            if self.replicas[id.index()].as_ref().map(|replica| replica.replica_id)
                != holder.map(|holder| holder.replica_id)
            {
                self.discard(id);
                if let Some(holder) = holder
                    && holder.replica_id.epoch() == view.data_generation.epoch()
                    && placement.copies.contains(&holder)
                {
                    let partition = loaded.remove(&id).unwrap_or_else(|| Partition::new(id));
                    self.replicas[id.index()] = Some(Replica::new(holder.replica_id, partition));
                }
            }
            let Some(replica) = &mut self.replicas[id.index()] else { continue };
            if replica.primary().is_none_or(|primary| primary.term != placement.term) {
                replica.demote(&mut self.out);
                if placement.primary() == self.id {
                    replica.is_declined = false;
                    replica.role = ReplicaRole::Primary(Primary::new(id, placement, &replica.log));
                }
            }
            if let ReplicaRole::Primary(primary) = &mut replica.role {
                primary.follow(&view, &mut replica.log, &mut replica.partition);
                self.touched.push(id);
            }
        }
        loaded.into_values().for_each(|partition| partition.release(&mut self.store.arena));
        self.peers.retain(&self.primaries().flat_map(|(_, primary)| primary.followers()).collect());
        let joining = || view.partitions.iter().filter_map(|placement| placement.joining);
        self.pace.follow(self.started.elapsed(), self.primaries().count(), joining().next().is_some());
        self.takes_copies = joining().any(|holder| holder.shard == self.id);
        self.follow_save_order(context);
        self.measure_memory();
        std::mem::take(&mut self.held)
            .into_iter()
            .for_each(|(link, epoch, request)| self.request(link, epoch, request));
        self.flush();
    }

    /// Acts on all that has arrived, and sends what comes of it.
    fn flush(&mut self) {
        self.touched.dedup();
        self.acknowledge_early();
        for ids in self.touched.chunks(PARTITIONS_AT_ONCE) {
            let mut wanted = Vec::new();
            let replicas = ids.iter().filter_map(|id| self.replicas.get(id.index())?.as_ref());
            replicas.for_each(|replica| replica.collect_lookups(&self.store.lookups, &mut wanted));
            if !wanted.is_empty() {
                self.store.lookups.find(&self.store.arena, &wanted);
            }
            for &id in ids {
                if let Some(Some(replica)) = self.replicas.get_mut(id.index()) {
                    replica.pump(id, &mut self.store, &mut self.out);
                    self.out.urgent |= self.reported.is_outdated_by(&replica.partition);
                }
            }
        }
        self.touched.clear();
        self.peers.replicate(&self.view, &mut self.out, self.base.limits.frame_bytes);
        let mut reply = |link, reply| _ = self.links.get(&link).inspect(|link| link.send(reply));
        self.out.send_replies(&self.view, &self.replicas, &mut self.store, &mut reply);
        self.fill_copies();
        self.feed_save();
        self.store.memory.publish(&self.store.arena);
        if let Some(job) =
            self.store.arena.next_pages(self.takes_copies, self.store.memory.unreserved_room().system_bytes as usize)
        {
            // Workers wait for the pages of their writes and restores, but not for those of a new copy.
            let priority = if self.takes_copies { Priority::Idle } else { Priority::Usual };
            self.base.world.spare(priority, Box::new(job));
        }
        self.await_turn();
        if std::mem::take(&mut self.out.urgent) {
            self.report(true);
        }
    }
}
