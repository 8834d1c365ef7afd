//! What a shard knows of the shards that hold its backups: what they have yet to confirm, and how much room they have.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use paramesh_messages::{Replicated, Request, Room, ShardId};

use super::effect::ShardEffect;
use super::outgoing::Outgoing;

#[derive(Default)]
pub struct Backups(BTreeMap<ShardId, Backup>);

#[derive(Default)]
pub struct Backup {
    /// The sizes of the frames that it has not answered.
    pub unanswered: VecDeque<usize>,
    /// What it last said that it can take.
    pub room: Room,
}

impl Backups {
    pub fn iter(&self) -> impl Iterator<Item = (ShardId, &Backup)> {
        self.0.iter().map(|(&shard, backup)| (shard, backup))
    }

    pub fn room(&self, shard: ShardId) -> Room {
        self.0.get(&shard).map(|backup| backup.room).unwrap_or_default()
    }

    pub fn unanswered_bytes(&self, shard: ShardId) -> usize {
        self.0.get(&shard).map_or(0, |backup| backup.unanswered.iter().sum())
    }

    pub fn send(&mut self, to: ShardId, items: Vec<Replicated>, bytes: usize, out: &mut Outgoing) {
        self.0.entry(to).or_default().unanswered.push_back(bytes);
        out.effects.push(ShardEffect::Replicate(to, Request::Replicate(items)));
    }

    /// Cuts what `out` has for the backups into frames, and sends those.
    pub fn send_items(&mut self, frame_bytes: usize, out: &mut Outgoing) {
        for (shard, items) in std::mem::take(&mut out.items) {
            let (mut frame, mut bytes, mut items) = (Vec::new(), 0, items.into_iter().peekable());
            while let Some(mut item) = items.next() {
                bytes += item.item.weight();
                frame.push(item);
                if bytes >= 2 * frame_bytes || items.peek().is_none() {
                    self.send(shard, std::mem::take(&mut frame), std::mem::take(&mut bytes), out);
                }
            }
        }
    }

    pub fn on_answer(&mut self, from: ShardId, room: Room) {
        if let Some(backup) = self.0.get_mut(&from) {
            backup.unanswered.pop_front();
            backup.room = room;
        }
    }

    pub fn on_link_lost(&mut self, shard: ShardId) {
        self.0.entry(shard).and_modify(|backup| backup.unanswered.clear());
    }

    pub fn retain(&mut self, wanted: &BTreeSet<ShardId>) {
        self.0.retain(|shard, _| wanted.contains(shard));
    }
}
