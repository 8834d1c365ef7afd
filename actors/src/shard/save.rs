//! A shard's part in a checkpoint: it writes the partitions that it is primary of to one file.
//!
//! The task that writes the file asks for blocks as storage takes them, so scanning goes at storage's pace and
//! requests are served in between.

use std::time::Duration;

use actix::{Addr, AsyncContext, Context, SpawnHandle, WrapFuture};
use paramesh_formats::checkpoint::{Block, BlockWriter};
use paramesh_messages::{Error, FileEntry, PartitionId, Result, SaveId, SavedFile, Step};
use paramesh_protocol::shard::SnapshotUse;
use tokio::sync::oneshot;

use super::ParameterShard;
use crate::Envelope;

pub struct Save {
    id: SaveId,
    task: SpawnHandle,
    /// The partitions that are not yet written to their end.
    left: Vec<PartitionId>,
    /// The step and kind of each partition that is.
    cuts: Vec<(Step, bool)>,
    /// Whether any partition has been cut.
    begun: bool,
    /// The task, when it waits for blocks. `None` tells it that there are no more.
    awaiting_blocks: Option<oneshot::Sender<Option<Vec<Block>>>>,
    /// How long writes have been waiting for storage.
    stalled: Duration,
    outcome: Option<Result<SavedFile>>,
}

pub enum SaveEvent {
    More(SaveId, oneshot::Sender<Option<Vec<Block>>>),
    Done(SaveId, Result<FileEntry>),
}

impl Save {
    pub fn begun(&self) -> Option<SaveId> {
        self.begun.then_some(self.id)
    }

    pub fn outcome(&self) -> Option<(SaveId, Result<SavedFile>)> {
        Some((self.id, self.outcome.clone()?))
    }
}

async fn write_file(id: SaveId, shard: &Addr<ParameterShard>, writer: Result<BlockWriter>) -> Result<FileEntry> {
    let mut writer = writer?;
    loop {
        let (reply, blocks) = oneshot::channel();
        shard.do_send(Envelope(SaveEvent::More(id, reply)));
        let Some(blocks) = blocks.await.map_err(|_| Error::Failed("the checkpoint was called off".into()))? else {
            return writer.finish().await;
        };
        for block in blocks {
            writer.write(block).await?;
        }
        tokio::task::yield_now().await;
    }
}

impl ParameterShard {
    pub(super) fn follow_save_order(&mut self, context: &mut Context<Self>) {
        let order = self.view.config.save.clone();
        if self.save.as_ref().map(|save| save.id) == order.as_ref().map(|order| order.id) {
            return;
        }
        self.stop_saving(context);
        self.save = None;
        let Some(order) = order else { return };
        let mine = self.view.placements().filter(|(_, placement)| placement.primary() == self.id);
        let left: Vec<_> = mine.map(|(id, _)| id).collect();
        if left.is_empty() {
            return;
        }
        for replica in self.replicas.iter_mut().flatten().filter(|replica| replica.primary().is_some()) {
            replica.partition.saving = Some(order.id);
        }
        let (id, address, file) = (order.id, self.base.address.clone(), format!("shard-{}.blocks", self.id));
        let writer = self.base.world.storage(&order.url).map(|storage| BlockWriter::new(&*storage, &order.name, file));
        let task =
            async move { address.do_send(Envelope(SaveEvent::Done(id, write_file(id, &address, writer).await))) };
        let (task, stalled) = (context.spawn(task.into_actor(self)), Duration::ZERO);
        self.save = Some(Save {
            id,
            task,
            left,
            cuts: Vec::new(),
            begun: false,
            awaiting_blocks: None,
            stalled,
            outcome: None,
        });
    }

    /// Ends the task and the snapshots, and lets the writes that waited for them go on.
    fn stop_saving(&mut self, context: &mut Context<Self>) {
        let Some(save) = &mut self.save else { return };
        context.cancel_future(save.task);
        (save.awaiting_blocks, self.out.backlog_bytes) = (None, 0);
        for partition in self.replicas.iter_mut().flatten().map(|replica| &mut replica.partition) {
            partition.end_snapshot(SnapshotUse::Checkpoint);
            (partition.saving, partition.saved_at) = (None, None);
        }
        self.touched.extend(std::mem::take(&mut self.out.stalled));
    }

    fn end_save(&mut self, outcome: Result<FileEntry>, context: &mut Context<Self>) {
        self.stop_saving(context);
        let Some(save) = self.save.as_mut().filter(|save| save.outcome.is_none()) else { return };
        let steps = save.cuts.iter().fold((Step::MAX, 0), |(low, high), &(step, _)| (low.min(step), high.max(step)));
        let delta = save.cuts.iter().any(|&(_, delta)| delta);
        save.outcome = Some(outcome.map(|file| SavedFile { file, steps, delta }));
        self.out.urgent = true;
    }

    pub(super) fn on_save_event(&mut self, message: SaveEvent, context: &mut Context<Self>) {
        match (message, &mut self.save) {
            (SaveEvent::More(id, reply), Some(save)) if save.id == id && save.outcome.is_none() => {
                save.awaiting_blocks = Some(reply)
            }
            (SaveEvent::Done(id, outcome), Some(save)) if save.id == id => self.end_save(outcome, context),
            _ => {}
        }
        self.flush();
        // Taking blocks may have made room for writes that were waiting.
        self.flush();
    }

    /// Training matters more than a checkpoint, so storage may hold it up for only so long.
    pub(super) fn check_save(&mut self, elapsed: Duration, context: &mut Context<Self>) {
        let Some(save) = &mut self.save else { return };
        save.stalled = if self.out.stalled.is_empty() { Duration::ZERO } else { save.stalled + elapsed };
        let (stalled, limit) = (save.stalled, 3 * self.view.settings.heartbeat_timeout);
        if stalled > limit {
            self.end_save(
                Err(Error::Timeout(format!("storage took nothing for {limit:?}, while writes waited"))),
                context,
            );
        }
    }

    /// Hands the task the old rows that writes have copied out or, if those are few, the next slice of the scan.
    pub(super) fn feed_save(&mut self) {
        let Some(save) = self.save.as_mut().filter(|save| save.awaiting_blocks.is_some()) else { return };
        let (mut blocks, done) = (Vec::new(), save.left.is_empty());
        let slice_bytes = 4 * self.base.limits.frame_bytes;
        let (mut scan, mut progress) = (self.out.backlog_bytes < slice_bytes, done);
        save.left.retain(|&id| {
            // A partition that has moved away never ends, and the scheduler starts the checkpoint again.
            let Some(Some(replica)) = self.replicas.get_mut(id.index()) else { return true };
            let partition = &mut replica.partition;
            if partition.snapshot(SnapshotUse::Checkpoint).is_some() && std::mem::take(&mut scan) {
                partition.scan(SnapshotUse::Checkpoint, slice_bytes, &mut self.store);
            }
            let Some(snapshot) = partition.snapshot(SnapshotUse::Checkpoint) else { return true };
            progress = true;
            blocks.extend(snapshot.take_ready().into_iter().map(|(kind, blob)| Block { partition: id, kind, blob }));
            if !snapshot.is_scanned() {
                return true;
            }
            partition.end_snapshot(SnapshotUse::Checkpoint);
            save.cuts.extend(partition.saved_at);
            false
        });
        self.out.backlog_bytes = 0;
        self.touched.extend(std::mem::take(&mut self.out.stalled));
        if let Some(reply) = save.awaiting_blocks.take_if(|_| progress) {
            self.out.urgent |= !std::mem::replace(&mut save.begun, true);
            save.stalled = Duration::ZERO;
            let _ = reply.send((!done).then_some(blocks));
        }
    }
}
