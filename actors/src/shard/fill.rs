//! Scanning snapshots for new copies.

use actix::Context;
use paramesh_protocol::shard::{REST, Replica, ReplicaRole, SnapshotUse};

use super::ParameterShard;
use crate::Envelope;

pub struct ResumeScan;

impl ParameterShard {
    /// Goes as far as the links to the new copies have room.
    pub(super) fn fill_copies(&mut self) {
        if self.out.filling.is_empty() || self.is_scan_paused {
            return;
        }
        self.is_scan_paused = self.pace.must_rest(self.started.elapsed());
        if self.is_scan_paused {
            let address = self.base.address.clone();
            tokio::task::spawn_local(async move {
                tokio::time::sleep(REST).await;
                address.do_send(Envelope(ResumeScan));
            });
            return;
        }
        let limits = self.base.limits;
        for id in std::mem::take(&mut self.out.filling) {
            let Some(Some(Replica { role: ReplicaRole::Primary(primary), log, partition, .. })) =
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
                partition.scan(SnapshotUse::Copy(shard), limits.frame_bytes, &mut self.store);
                primary.stream(log, partition, &mut self.out);
                self.peers.replicate(&self.view, &mut self.out, limits.frame_bytes);
            }
        }
    }

    pub(super) fn on_resume_scan(&mut self, _: ResumeScan, _: &mut Context<Self>) {
        self.is_scan_paused = false;
        self.flush();
    }
}
