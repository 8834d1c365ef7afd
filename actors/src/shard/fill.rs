//! Scanning snapshots for new copies, at a pace that leaves training most of its speed.

use std::time::Duration;

use actix::Context;
use tokio::time::Instant;

use super::ParameterShard;
use super::replica::{Replica, Role};
use crate::Envelope;
use crate::partition::Reader;

/// A shard that has served workers rests from scanning after each stint, since the new copy shares their processors and
/// links too. One that has not goes on.
const STINT: Duration = Duration::from_millis(10);
const REST: Duration = Duration::from_millis(11);

#[derive(Default)]
pub struct Pace {
    /// Whether a worker has asked for anything since the stint began.
    pub has_served: bool,
    stint_began: Option<Instant>,
    is_resting: bool,
}

pub struct Rested;

impl ParameterShard {
    /// Goes as far as the links to the new copies have room.
    pub(super) fn fill_copies(&mut self) {
        if self.out.filling.is_empty() || self.pace.is_resting {
            return;
        }
        if self.pace.stint_began.get_or_insert_with(Instant::now).elapsed() >= STINT {
            self.pace = Pace { is_resting: self.pace.has_served, ..Pace::default() };
        }
        if self.pace.is_resting {
            let address = self.base.address.clone();
            tokio::task::spawn_local(async move {
                tokio::time::sleep(REST).await;
                address.do_send(Envelope(Rested));
            });
            return;
        }
        let limits = self.base.limits;
        for id in std::mem::take(&mut self.out.filling) {
            let Some(Some(Replica { role: Role::Primary(primary), log, partition, .. })) =
                self.replicas.get_mut(id.index())
            else {
                continue;
            };
            while let Some(shard) = primary.filling() {
                let peer = self.peers.get(shard);
                if peer.is_some_and(|peer| {
                    peer.is_broken() || peer.unanswered.iter().sum::<usize>() >= limits.window_bytes
                }) {
                    self.out.filling.insert(id);
                    break;
                }
                partition.scan(Reader::Copy(shard), limits.frame_bytes, &mut self.store);
                primary.stream(log, partition, &mut self.out);
                self.out.send_items(&self.view, &mut self.peers, limits.frame_bytes);
            }
        }
    }

    pub(super) fn on_rested(&mut self, _: Rested, _: &mut Context<Self>) {
        self.pace.is_resting = false;
        self.flush();
    }
}
