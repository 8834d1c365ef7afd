//! The promises that are checked in every simulation, whatever its scenario, and the trace of its messages.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use paramesh_actors::Envelope;
use paramesh_actors::shard::{CopyDigest, Inspect};
use paramesh_messages::{
    Answer, DataGeneration, Epoch, Message, Notice, PartitionId, Reply, Request, ShardId, Upcall, View,
};
use paramesh_protocol::control::State;
use tokio::sync::oneshot;
use uuid::Uuid;

use crate::Sim;

#[derive(Default)]
pub struct Oracles {
    views: RefCell<BTreeMap<(Uuid, Epoch), Arc<View>>>,
    newest: RefCell<Arc<View>>,
    /// By the partitions' birth, partition and position.
    digests: RefCell<BTreeMap<(Uuid, DataGeneration, PartitionId, u64), CopyDigest>>,
}

impl Sim {
    /// Looks at a message as it is delivered.
    pub(crate) fn observe(&self, from: &str, to: &str, message: &Message) {
        if !is_routine(message) {
            self.note(|| format!("{from} -> {to}: {}", summary(message)));
        }
        let Message::View(view) = message else { return };
        let known = self.0.oracles.views.borrow_mut().insert((view.cluster, view.epoch), view.clone());
        if known.as_ref().is_some_and(|known| !Arc::ptr_eq(known, view) && known != view) {
            self.fail(format!("EPOCH: there are two views with epoch {}", view.epoch));
        }
        if known.is_none() {
            let saved = self.0.disk.state.borrow().as_ref().and_then(|bytes| State::decode(bytes).ok());
            let differs = |saved: &View| saved.epoch < view.epoch || saved.epoch == view.epoch && saved != &**view;
            if saved.is_none_or(|saved| saved.view.cluster == view.cluster && differs(&saved.view)) {
                self.fail(format!("EPOCH: epoch {} was announced before it was saved", view.epoch));
            }
            if view.cluster != self.view().cluster || view.epoch > self.view().epoch {
                self.0.oracles.newest.replace(view.clone());
                self.note_last_copies(view);
            }
        }
    }

    /// If `message` is a change of view, the view that it makes of the one that it names.
    pub(crate) fn whole_view(&self, message: &Message) -> Option<Message> {
        let Message::ViewChange(change) = message else { return None };
        let old = self.0.oracles.views.borrow().get(&(change.rest.cluster, change.from)).cloned();
        let view = old.and_then(|old| change.apply(&old));
        if view.is_none() {
            self.fail(format!("EPOCH: a change was made from epoch {}, which was not announced", change.from));
        }
        view.map(|view| Message::View(Arc::new(view)))
    }

    /// The newest view that was announced.
    pub(crate) fn view(&self) -> Arc<View> {
        self.0.oracles.newest.borrow().clone()
    }

    /// The servers that have a complete copy of the row of `key` in a table, its primary first.
    pub fn copies_of(&self, table: &str, key: u64) -> Vec<String> {
        let view = self.view();
        let partition = view.config.named(table).map(|def| def.declared.partitioner(view.partitions.len())(key));
        let copies = partition.iter().flat_map(|partition| &view.partitions[partition.index()].copies);
        copies.filter_map(|copy| Some(view.shard(copy.shard)?.node.clone())).collect()
    }

    /// The complete copies on the shards that answer.
    pub(crate) async fn inspect(&self) -> Vec<CopyDigest> {
        let mut answers = Vec::new();
        for process in self.running("server-").iter().filter_map(|name| self.process(name)) {
            for shard in process.shards.borrow().iter() {
                let (reply, answer) = oneshot::channel();
                shard.do_send(Envelope(Inspect(reply)));
                answers.push(answer);
            }
        }
        self.sleep_ms(1..2).await;
        answers.into_iter().flat_map(|mut answer| answer.try_recv().unwrap_or_default()).collect()
    }

    /// Compares every copy with all that were ever seen at the same position (SAME).
    pub(crate) async fn compare_copies(&self) {
        for copy in self.inspect().await {
            let key = (self.view().cluster, copy.data_generation, copy.partition, copy.applied);
            let known = self.0.oracles.digests.borrow_mut().entry(key).or_insert(copy.clone()).clone();
            if known.digest != copy.digest {
                let CopyDigest { partition, applied, shard, .. } = copy;
                self.fail(format!(
                    "SAME: shards {} and {shard} differ on partition {partition} at entry {applied}",
                    known.shard
                ));
            }
        }
    }
}

/// Heartbeats and the like, which would bury the rest of a trace.
fn is_routine(message: &Message) -> bool {
    match message {
        Message::ToScheduler(upcall) => match &**upcall {
            Upcall::Heartbeat(heartbeat) => !heartbeat.urgent,
            upcall => matches!(upcall, Upcall::Ask { ask: paramesh_messages::Ask::Status, .. }),
        },
        Message::ToNode(notice) => {
            matches!(&**notice, Notice::Heard | Notice::Answer { result: Ok(Answer::Status(_)), .. })
        }
        _ => {
            matches!(message, Message::ToShard { request: Request::Ping, .. } | Message::FromShard(Reply::Pong { .. }))
        }
    }
}

fn summary(message: &Message) -> String {
    const MOST_CHARS: usize = 600;
    let text = match message {
        Message::View(view) => {
            let name =
                |shard: ShardId| view.shard(shard).map_or("?".into(), |shard| shard.address.replace("server-", ""));
            let placements = view.partitions.iter().map(|placement| {
                let copies: Vec<_> = placement.copies.iter().map(|copy| name(copy.shard)).collect();
                copies.join(",")
                    + &placement.joining.map_or(String::new(), |joining| format!("+{}", name(joining.shard)))
            });
            let seats =
                view.config.seats.iter().map(|seat| seat.member.map_or("-".into(), |member| member.to_string()));
            let (placements, seats) = (placements.collect::<Vec<_>>().join(" "), seats.collect::<Vec<_>>().join(" "));
            let save = view.config.save.as_ref().map_or(String::new(), |order| format!(", saving {}", order.name));
            format!("epoch {}: partitions [{placements}], members [{seats}]{save}", view.epoch)
        }
        Message::ToShard { epoch, request, .. } => format!("at epoch {epoch}, {request:?}"),
        Message::ToScheduler(upcall) => format!("{upcall:?}"),
        Message::ToNode(notice) => format!("{notice:?}"),
        Message::FromShard(reply) => format!("{reply:?}"),
        Message::WantView | Message::ViewChange(_) => format!("{message:?}"),
    };
    text.chars().take(MOST_CHARS).collect()
}
