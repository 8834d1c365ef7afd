//! A shard's part in a restore: it loads its copies beside those that it holds, and swaps them in only when the view
//! says that every shard has.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::{Addr, AsyncContext, Context, SpawnHandle, WrapFuture};
use futures_util::TryStreamExt;
use paramesh_formats::Storage;
use paramesh_formats::checkpoint::{Block, CheckpointReader};
use paramesh_messages::{DataGeneration, Error, MemoryBound, PartitionId, RestoreOrder, Result, Section, TableId};
use paramesh_protocol::shard::Partition;

use super::ParameterShard;
use crate::Envelope;

pub struct Load {
    order: Arc<RestoreOrder>,
    task: SpawnHandle,
    /// The id that each of the checkpoint's tables has from now on.
    ids: BTreeMap<TableId, TableId>,
    partitions: BTreeMap<PartitionId, Partition>,
    outcome: Option<Result<()>>,
}

pub struct LoadEvent(DataGeneration, LoadProgress);

enum LoadProgress {
    /// How many more rows of a table a partition may get.
    Expect(PartitionId, TableId, usize),
    Blocks(Vec<Block>),
    Done(Result<()>),
}

impl Load {
    pub fn outcome(&self) -> Option<(DataGeneration, Result<()>)> {
        Some((self.order.id, self.outcome.clone()?))
    }
}

async fn read(
    order: &RestoreOrder,
    mine: Vec<PartitionId>,
    storage: Rc<dyn Storage>,
    shard: &Addr<ParameterShard>,
) -> Result<()> {
    let deliver = async |progress| {
        let _ = shard.send(Envelope(LoadEvent(order.id, progress))).await;
        tokio::task::yield_now().await;
    };
    let reader = CheckpointReader::open(storage, &order.url, &order.name).await?;
    let wanted = |partition, _| mine.binary_search(&partition).is_ok();
    for link in reader.links() {
        // The first reads go before the indexes are made, whose pages would keep them waiting.
        let mut batches = link.blocks(wanted);
        let mut next = batches.try_next().await?;
        for ((partition, table), rows) in link.row_counts(wanted) {
            deliver(LoadProgress::Expect(partition, table, rows)).await;
        }
        while let Some(blocks) = next {
            deliver(LoadProgress::Blocks(blocks)).await;
            next = batches.try_next().await?;
        }
    }
    Ok(())
}

impl ParameterShard {
    /// Returns the loaded partitions, if the view is the one that they were loaded for.
    pub(super) fn follow_restore_order(&mut self, context: &mut Context<Self>) -> BTreeMap<PartitionId, Partition> {
        let order = self.view.restore.clone();
        let mut loaded = BTreeMap::new();
        if let Some(load) = self.load.take_if(|load| order.as_ref().is_none_or(|order| order.id != load.order.id)) {
            context.cancel_future(load.task);
            if load.order.id == self.view.data_generation {
                loaded = load.partitions;
            } else {
                load.partitions.into_values().for_each(|partition| partition.release(&mut self.store.arena));
                self.background.trimming = true;
            }
        }
        let Some(order) = order.filter(|_| self.load.is_none()) else { return loaded };
        let placements = PartitionId::all(order.partitions.len()).zip(&order.partitions);
        let mine: Vec<_> =
            placements.filter(|(_, placement)| placement.holder(self.id).is_some()).map(|(id, _)| id).collect();
        if mine.is_empty() {
            return loaded;
        }

        let tables: Vec<_> = order.tables.iter().map(|(def, _)| def.clone()).collect();
        let empty = |&id| (id, Partition::for_checkpoint(id, order.step, tables.clone(), &mut self.store.arena));
        let partitions = mine.iter().map(empty).collect();
        let ids = order.tables.iter().filter_map(|(def, stored)| Some(((*stored)?, def.id))).collect();
        let (address, storage, copy) = (self.base.address.clone(), self.base.world.storage(&order.url), order.clone());
        let task = async move {
            let outcome = async { read(&copy, mine, storage?, &address).await }.await;
            address.do_send(Envelope(LoadEvent(copy.id, LoadProgress::Done(outcome))));
        };
        self.load = Some(Load { order, task: context.spawn(task.into_actor(self)), ids, partitions, outcome: None });
        loaded
    }

    pub(super) fn on_load_event(&mut self, LoadEvent(id, progress): LoadEvent, context: &mut Context<Self>) {
        let Some(load) = self.load.as_mut().filter(|load| load.order.id == id && load.outcome.is_none()) else {
            return;
        };
        let (arena, memory, mut full) = (&mut self.store.arena, &mut self.store.memory, None);
        match progress {
            LoadProgress::Expect(partition, table, rows) => {
                if let (Some(partition), Some(&table)) = (load.partitions.get_mut(&partition), load.ids.get(&table)) {
                    // The index is made at once, and the rows come in batches that the margin has room for.
                    let bytes = partition.bytes_for(table, rows);
                    full = memory.room().check_copy(bytes as u64, false).err();
                    if full.is_none() {
                        partition.reserve(table, rows, arena);
                    }
                }
            }
            LoadProgress::Blocks(blocks) => {
                let bytes = blocks.iter().map(|block| block.blob.len()).sum::<usize>();
                full = memory.room().check_write(bytes as u64).err();
                full = full.or_else(|| (!memory.map(arena, bytes)).then_some(MemoryBound::AddressSpace));

                for block in blocks.into_iter().filter(|_| full.is_none()) {
                    let section = block.section();
                    if let (Some(partition), Some(&table)) =
                        (load.partitions.get_mut(&block.partition), load.ids.get(&section.table))
                    {
                        partition.load_block(block.kind, &Section { table, ..section }, arena);
                    }
                }
            }
            LoadProgress::Done(outcome) => load.outcome = Some(outcome),
        }
        if let Some(bound) = full {
            context.cancel_future(load.task);
            let server = self.view.describe(self.id);
            load.outcome = Some(Err(Error::Refused(format!("the checkpoint does not fit: {server} is at {bound}"))));
        }
        self.out.urgent |= load.outcome.is_some();
        self.note_received(4 * self.base.limits.frame_bytes);
        self.flush();
    }
}
