//! Scanning snapshots for new copies.

use actix::Context;
use paramesh_protocol::shard::{REST, Reader, Replica, Role};

use super::ParameterShard;
use crate::Envelope;

pub struct Rested;

impl ParameterShard {
    /// Goes as far as the links to the new copies have room.
    pub(super) fn fill_copies(&mut self) {
        if self.out.filling.is_empty() || self.is_resting {
            return;
        }
        self.is_resting = self.pace.must_rest(self.started.elapsed());
        if self.is_resting {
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
                self.peers.replicate(&self.view, &mut self.out, limits.frame_bytes);
            }
        }
    }

    pub(super) fn on_rested(&mut self, _: Rested, _: &mut Context<Self>) {
        self.is_resting = false;
        self.flush();
    }
}
