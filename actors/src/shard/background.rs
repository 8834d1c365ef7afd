//! A shard's slow work, which it does in slices so that requests go on flowing: pushes that it has acknowledged,
//! operations on whole tables, sweeping expired rows, and giving memory back.

use std::collections::VecDeque;

use actix::Context;
use paramesh_messages::PartitionId;
use paramesh_protocol::probe::{Branch, reached};

use super::ParameterShard;
use super::intake::VACANCIES_WHEN_FULL;
use crate::Envelope;

/// How many pages one tick gives back to the system. Each may cost a system call.
const TRIM_PAGES: usize = 8192;
/// A table is compacted once one of its places in this many is vacant, unless the server is short of memory.
const VACANCIES: usize = 2;
/// About how many rows one tick looks at for expired ones, and how many of them in one table of one partition.
const SWEEP_ROWS: (usize, usize) = (16_384, 1024);
/// Past this many frames of pushes that are acknowledged but not applied, a push is applied first (BOUND).
const PUSH_FRAMES: usize = 16;

#[derive(Default)]
pub struct Background {
    /// Whether partitions or tables were dropped, and not all their memory has been given back.
    pub trimming: bool,
    /// The partition that was swept last.
    swept: usize,
    /// Partitions whose acknowledged push may not be applied yet, each with its size, and the sum of those.
    pushes: VecDeque<(PartitionId, usize)>,
    push_bytes: usize,
    awaits_turn: bool,
}

impl Background {
    pub fn push_sizes(&self) -> impl Iterator<Item = usize> {
        self.pushes.iter().map(|&(_, bytes)| bytes)
    }
}

/// Tells a shard that its sockets have had their turn.
pub struct BackgroundTurn;

impl ParameterShard {
    /// One tick's share of taking memory back.
    pub(super) fn reclaim_memory(&mut self) {
        // Giving pages back splits the huge ones around them, which would slow a move that is under way.
        if self.background.trimming {
            self.background.trimming = self.pace.is_moving() || self.store.arena.trim(TRIM_PAGES);
        }
        let (mut rows, one_in) = (0, if self.is_short_of_memory() { VACANCIES_WHEN_FULL } else { VACANCIES });
        for _ in 0..self.replicas.len() {
            self.background.swept = (self.background.swept + 1) % self.replicas.len();
            if let Some(replica) = &mut self.replicas[self.background.swept] {
                rows += replica.partition.sweep(&mut self.store.arena, SWEEP_ROWS.1);
                let compacted = replica.partition.compact(&mut self.store.arena, one_in);
                self.background.trimming |= compacted > 0;
                // Compacting goes over a row much faster than sweeping does.
                rows += compacted / 16;
            }
            if rows >= SWEEP_ROWS.0 {
                break;
            }
        }
    }

    /// Takes out of the touched partitions those whose push can be acknowledged now and applied later.
    pub(super) fn acknowledge_early(&mut self) {
        let (background, most_bytes) = (&mut self.background, PUSH_FRAMES * self.base.limits.frame_bytes);
        self.touched.retain(|&id| {
            let replica = self.replicas.get_mut(id.index()).and_then(Option::as_mut);
            let replica = replica.filter(|_| background.push_bytes < most_bytes);
            let Some(bytes) = replica.and_then(|replica| replica.acknowledge_early(id, &mut self.out)) else {
                return true;
            };
            reached(Branch::AcknowledgedEarly);
            background.pushes.push_back((id, bytes));
            background.push_bytes += bytes;
            false
        });
    }

    pub(super) fn await_turn(&mut self) {
        let has_work = self.store.is_spent() || !self.background.pushes.is_empty();
        if has_work && !std::mem::replace(&mut self.background.awaits_turn, true) {
            let address = self.base.address.clone();
            tokio::task::spawn_local(async move {
                // The first ends when the sockets have been polled, and the second when their tasks have run.
                tokio::task::yield_now().await;
                tokio::task::yield_now().await;
                address.do_send(Envelope(BackgroundTurn));
            });
        }
    }

    pub(super) fn on_turn(&mut self, _: BackgroundTurn, _: &mut Context<Self>) {
        (self.background.awaits_turn, self.store.spent_bytes) = (false, 0);
        self.touched.extend(std::mem::take(&mut self.out.slow_writes));
        let mut slice_bytes = 0;
        while slice_bytes < self.base.limits.frame_bytes
            && let Some((id, bytes)) = self.background.pushes.pop_front()
        {
            self.background.push_bytes -= bytes;
            if self
                .replicas
                .get(id.index())
                .and_then(Option::as_ref)
                .is_some_and(|replica| !replica.log.entries.is_empty())
            {
                self.touched.push(id);
                slice_bytes += bytes;
            }
        }
        self.flush();
    }
}
