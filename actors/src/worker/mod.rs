//! The WorkerClient: it routes a worker's calls, numbers its writes, and sends again whatever a failure swallowed.

mod call;
mod clock;
mod deadlines;
mod meter;
mod session;

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use actix::{AsyncContext, Context, WrapFuture};
pub use call::{CallProgress, CallState, Chunk, Work};
use deadlines::BudgetWait;
use futures_util::future::LocalBoxFuture;
pub(crate) use meter::Meter;
use meter::Timing;
use paramesh_messages::{
    Admission, Author, Error, Message, Op, PartitionId, Read, ReadId, Reply, Request, ShardId, View, Write, WriteAck,
};
use paramesh_protocol::probe::{Branch, Queue, reached};
pub use session::{Budget, Session, await_ready, passed};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::peers::Peers;
use crate::supervision::{Base, actor};
use crate::{Caller, Event, Link, SupervisedActor, World};

pub struct WorkerClient {
    base: Base<Self>,
    view: Arc<View>,
    admission: Option<Admission>,
    peers: Peers,
    /// By partition.
    write_queues: Vec<WriteQueue>,
    /// Chunks that are not yet answered, by their number. They are bounded by the worker's budget.
    sent: BTreeMap<u64, SentChunk>,
    next_chunk: u64,
    awaiting: Vec<AwaitReady>,
    budget_waits: Vec<BudgetWait>,
    /// Each with the number of the first chunk that it does not wait for.
    flushes: Vec<(u64, Flush)>,
    meter: Meter,
}

/// The client's newest view, for callers to group their pieces by.
#[derive(Clone, Default)]
pub struct SharedView(Arc<RwLock<Arc<View>>>);

impl SharedView {
    pub fn get(&self) -> Arc<View> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// The writes to one partition that are not yet answered, in order.
#[derive(Default)]
struct WriteQueue {
    /// The sequence number of the first.
    settled: u64,
    /// `None` once answered. Each has the number of its flight.
    writes: VecDeque<Option<(Op, u64)>>,
}

struct SentChunk {
    call: Arc<dyn CallProgress>,
    /// Its share of the budget, which it keeps for as long as any server may hold a piece of it (BOUND).
    permit: Option<OwnedSemaphorePermit>,
    /// Whether its call has failed. It then only waits for the servers to let go of it.
    is_abandoned: bool,
    /// Each with whether it is still unanswered.
    partitions: Vec<(PartitionId, bool)>,
    /// The same pieces, if they are reads.
    reads: Vec<Read>,
    unanswered: usize,
    changes_rows: bool,
    started: Duration,
    timeout: Duration,
    timing: Option<Timing>,
}

/// Answered when the node is admitted and the partitions are placed and, if `formed`, every node has come.
pub struct AwaitReady {
    pub formed: bool,
    pub reply: oneshot::Sender<Admission>,
}

/// A call is waiting for room in the budget. It is told if that takes too long, and drops `failure` once it has room.
pub struct AwaitBudget {
    pub timeout: Option<Duration>,
    pub failure: oneshot::Sender<Error>,
}

/// Answered when the chunks of all earlier calls are answered, or have been given up on.
pub struct Flush(pub oneshot::Sender<()>);

/// The worker has reached all the servers, and dials them as a member from now on.
pub struct Joined;

/// Runs a task on the client's thread, where storage can be reached.
pub struct RunTask(pub Box<dyn FnOnce(Rc<dyn World>) -> LocalBoxFuture<'static, ()> + Send>);

actor!(WorkerClient {
    Event => on_event,
    Arc<View> => on_view,
    Admission => on_admission,
    AwaitReady => on_await_ready,
    Chunk => on_chunk,
    AwaitBudget => on_await_budget,
    Flush => on_flush,
    Joined => on_joined,
    RunTask => on_run,
    Meter => on_meter,
});

impl SupervisedActor for WorkerClient {
    const NAME: &str = "worker's client";
    type Setup = SharedView;

    fn new(base: Base<Self>) -> Self {
        if base.attempt > 1 {
            // Its sequence numbers are gone, so it cannot go on as the same member.
            base.exit.finish(Err(Error::Failed(
                "this worker's client panicked; a new worker can take over its rank".into(),
            )));
        }
        WorkerClient {
            view: Arc::default(),
            admission: None,
            peers: Peers::new(base.world.clone(), Caller::Newcomer, base.address.clone().recipient()),
            write_queues: Vec::new(),
            sent: BTreeMap::new(),
            next_chunk: 0,
            awaiting: Vec::new(),
            budget_waits: Vec::new(),
            flushes: Vec::new(),
            meter: Meter::default(),
            base,
        }
    }

    fn base(&mut self) -> &mut Base<Self> {
        &mut self.base
    }

    fn tick(&mut self, elapsed: Duration, _: &mut Context<Self>) {
        let written = self.view.partitions.iter().zip(&self.write_queues).filter(|(_, queue)| !queue.writes.is_empty());
        let read = self.sent.values().flat_map(SentChunk::open).map(|id| &self.view.partitions[id.index()]);
        let owing = written.map(|(placement, _)| placement).chain(read).map(|placement| placement.primary()).collect();
        let lost = self.peers.tick(&self.view, elapsed, &owing);
        if !lost.is_empty() {
            let view = self.view.clone();
            self.resend(|id| lost.contains(&view.partitions[id.index()].primary()));
        }
        self.check_deadlines();
        self.base.world.audit(&|| vec![(Queue::SentChunks, self.sent.len())]);
    }
}

impl SentChunk {
    fn open(&self) -> impl Iterator<Item = PartitionId> {
        self.partitions.iter().filter(|(_, open)| *open).map(|(id, _)| *id)
    }
}

/// Pieces on their way out, grouped by the primary that gets them.
struct Frames<T>(BTreeMap<ShardId, Vec<(Vec<T>, usize)>>);

impl<T> Frames<T> {
    fn new() -> Self {
        Frames(BTreeMap::new())
    }

    fn add(&mut self, shard: ShardId, piece: T, bytes: usize, frame_bytes: usize) {
        let frames = self.0.entry(shard).or_default();
        match frames.last_mut().filter(|(_, total)| *total < 2 * frame_bytes) {
            Some((pieces, total)) => {
                pieces.push(piece);
                *total += bytes;
            }
            None => frames.push((vec![piece], bytes)),
        }
    }

    fn send(self, view: &View, peers: &mut Peers, request: fn(Vec<T>) -> Request) {
        for (shard, frames) in self.0 {
            frames.into_iter().for_each(|(pieces, _)| _ = peers.send(view, shard, request(pieces)));
        }
    }
}

impl WorkerClient {
    fn add_write(&self, frames: &mut Frames<(PartitionId, Write)>, id: PartitionId, offset: usize) {
        let (queue, admission) = (&self.write_queues[id.index()], self.admission.unwrap_or_default());
        let Some((op, _)) = &queue.writes[offset] else { return };
        let author = Author { rank: admission.rank, member: admission.member };
        let write = Write { author, sequence: queue.settled + offset as u64, settled: queue.settled, op: op.clone() };
        let bytes = 64 + op.blob().map_or(0, |blob| blob.len());
        frames.add(self.view.partitions[id.index()].primary(), (id, write), bytes, self.base.limits.frame_bytes);
    }

    fn add_read(&self, frames: &mut Frames<Read>, read: &Read) {
        let bytes = 64 + read.query.blob().map_or(0, |blob| blob.len());
        frames.add(
            self.view.partitions[read.partition.index()].primary(),
            read.clone(),
            bytes,
            self.base.limits.frame_bytes,
        );
    }

    fn on_chunk(&mut self, Chunk { call, work, permit, timeout }: Chunk, _: &mut Context<Self>) {
        let (partitions, changes_rows): (Vec<_>, _) = match &work {
            Work::Write(ops) => (ops.iter().map(|op| (op.0, true)).collect(), matches!(ops[0].1, Op::Rows(..))),
            Work::Read(reads) => (reads.iter().map(|read| (read.0, true)).collect(), false),
        };
        if partitions.iter().any(|(id, _)| id.index() >= self.write_queues.len()) {
            return call.fail(restored());
        }
        let (number, unanswered, started) = (self.next_chunk, partitions.len(), self.base.next_tick());
        self.next_chunk += 1;
        let timeout = timeout.unwrap_or(self.view.settings.step_timeout);
        let mut sent = SentChunk {
            call,
            permit,
            is_abandoned: false,
            partitions,
            reads: Vec::new(),
            unanswered,
            changes_rows,
            started,
            timeout,
            timing: Timing::start(&work),
        };
        match work {
            Work::Write(ops) => {
                let mut frames = Frames::new();
                for (id, op) in ops {
                    self.write_queues[id.index()].writes.push_back(Some((op, number)));
                    self.add_write(&mut frames, id, self.write_queues[id.index()].writes.len() - 1);
                }
                frames.send(&self.view, &mut self.peers, Request::Write);
            }
            Work::Read(reads) => {
                let read = |((partition, after, query), piece)| Read {
                    id: ReadId { chunk: number, piece },
                    partition,
                    after,
                    query,
                };
                sent.reads = reads.into_iter().zip(0..).map(read).collect();
                let mut frames = Frames::new();
                sent.reads.iter().for_each(|read| self.add_read(&mut frames, read));
                frames.send(&self.view, &mut self.peers, Request::Read);
            }
        }
        self.sent.insert(number, sent);
    }

    /// Sends again all that the `chosen` partitions have not answered.
    fn resend(&mut self, chosen: impl Fn(PartitionId) -> bool) {
        // A shard that has lost the link, or the partition, has dropped the reads that were cancelled too.
        for sent in self.sent.values_mut().filter(|sent| sent.is_abandoned && !sent.reads.is_empty()) {
            for (_, open) in sent.partitions.iter_mut().filter(|(id, open)| *open && chosen(*id)) {
                *open = false;
                sent.unanswered -= 1;
            }
        }
        self.sent.retain(|_, sent| sent.unanswered > 0);
        let (mut writes, mut reads) = (Frames::new(), Frames::new());
        for id in PartitionId::all(self.write_queues.len()).filter(|&id| chosen(id)) {
            (0..self.write_queues[id.index()].writes.len()).for_each(|offset| self.add_write(&mut writes, id, offset));
        }
        for (read, &(id, open)) in self.sent.values().flat_map(|sent| sent.reads.iter().zip(&sent.partitions)) {
            if open && chosen(id) {
                self.add_read(&mut reads, read);
            }
        }
        writes.send(&self.view, &mut self.peers, Request::Write);
        reads.send(&self.view, &mut self.peers, Request::Read);
    }

    fn on_event(&mut self, event: Event, context: &mut Context<Self>) {
        match event {
            Event::Message(link, Message::FromShard(reply)) => self.on_reply(&link, reply),
            Event::Message(link, Message::WantView) => link.send(Message::View(self.view.clone())),
            Event::Message(_, Message::View(view)) => {
                if view.supersedes(&self.view) {
                    reached(Branch::ViewFromPeer);
                    self.on_view(view, context);
                }
            }
            Event::Message(link, _) => link.close(),
            Event::Closed(link, closure) => self.peers.closed(&link, closure),
        }
    }

    fn on_reply(&mut self, link: &Link, mut reply: Reply) {
        if self.peers.heard(link, &mut reply).is_none() {
            return;
        }
        match reply {
            Reply::Written(written) => written.into_iter().for_each(|written| _ = self.on_written(written)),
            Reply::Read(answers) => {
                for (ReadId { chunk, piece }, answer) in answers {
                    self.settle(chunk, |_| Some(piece as usize), |call, partition| call.read(partition, answer));
                }
            }
            Reply::Moved(epoch) if epoch > self.view.epoch => link.send(Message::WantView),
            _ => {}
        }
        self.answer_flushes();
    }

    fn on_written(&mut self, WriteAck { partition, sequence, refusal }: WriteAck) -> Option<()> {
        let queue = self.write_queues.get_mut(partition.index())?;
        let (_, sent) = queue.writes.get_mut(sequence.checked_sub(queue.settled)? as usize)?.take()?;
        while queue.writes.front().is_some_and(Option::is_none) {
            queue.writes.pop_front();
            queue.settled += 1;
        }
        let piece = |sent: &SentChunk| sent.partitions.binary_search_by_key(&partition, |(id, _)| *id).ok();
        self.settle(sent, piece, |call, _| call.written(refusal.map(|refusal| *refusal)))
    }

    /// Answers one piece of a flight, unless it has been.
    fn settle(
        &mut self,
        number: u64,
        piece: impl FnOnce(&SentChunk) -> Option<usize>,
        answer: impl FnOnce(&dyn CallProgress, PartitionId),
    ) -> Option<()> {
        let sent = self.sent.get_mut(&number)?;
        let piece = piece(sent)?;
        let (partition, open) = sent.partitions.get_mut(piece).filter(|(_, open)| *open)?;
        *open = false;
        sent.unanswered -= 1;
        if let Some(timing) = sent.timing.take_if(|_| sent.unanswered == 0 && !sent.is_abandoned) {
            self.meter.record(timing);
        }
        answer(&*sent.call, *partition);
        if sent.unanswered == 0 {
            self.sent.remove(&number);
        }
        Some(())
    }

    fn on_view(&mut self, view: Arc<View>, _: &mut Context<Self>) {
        if !view.supersedes(&self.view) {
            return;
        }
        let old = std::mem::replace(&mut self.view, view.clone());
        *self.base.setup.0.write().unwrap_or_else(PoisonError::into_inner) = view.clone();
        if view.data_generation == old.data_generation {
            self.resend(|id| view.partitions[id.index()].term != old.partitions[id.index()].term);
            self.peers.retain(&view.partitions.iter().map(|placement| placement.primary()).collect());
            self.check_deadlines();
        } else {
            // Sequence numbers start again, so late answers on the old links must not be heard.
            self.peers.retain(&Default::default());
            std::mem::take(&mut self.sent).into_values().for_each(|sent| sent.call.fail(restored()));
            self.write_queues = view.partitions.iter().map(|_| WriteQueue::default()).collect();
        }
        self.answer_awaiting();
    }

    fn on_admission(&mut self, admission: Admission, _: &mut Context<Self>) {
        self.admission.get_or_insert(admission);
        self.answer_awaiting();
    }

    fn on_await_ready(&mut self, awaiting: AwaitReady, _: &mut Context<Self>) {
        self.awaiting.push(awaiting);
        self.answer_awaiting();
    }

    fn answer_awaiting(&mut self) {
        if let Some(admission) = self.admission.filter(|_| !self.view.partitions.is_empty()) {
            let ready = self.awaiting.extract_if(.., |awaiting| self.view.formed || !awaiting.formed);
            ready.for_each(|awaiting| _ = awaiting.reply.send(admission));
        }
    }

    fn on_flush(&mut self, flush: Flush, _: &mut Context<Self>) {
        self.flushes.push((self.next_chunk, flush));
        self.answer_flushes();
    }

    fn answer_flushes(&mut self) {
        if self.flushes.is_empty() {
            return;
        }
        let is_awaited = |(_, sent): &(&u64, &SentChunk)| sent.permit.is_some() && !sent.is_abandoned;
        let first_awaited = self.sent.iter().find(is_awaited).map_or(u64::MAX, |(&number, _)| number);
        let over = self.flushes.extract_if(.., |(end, Flush(reply))| *end <= first_awaited || reply.is_closed());
        over.for_each(|(_, Flush(reply))| _ = reply.send(()));
    }

    fn on_joined(&mut self, _: Joined, _: &mut Context<Self>) {
        self.peers.caller = Caller::Member;
    }

    fn on_meter(&mut self, meter: Meter, _: &mut Context<Self>) {
        self.meter = meter;
    }

    fn on_run(&mut self, RunTask(task): RunTask, context: &mut Context<Self>) {
        context.spawn(task(self.base.world.clone()).into_actor(self));
    }
}

fn restored() -> Error {
    Error::Evicted("the cluster was restored from a checkpoint during this call".into())
}
