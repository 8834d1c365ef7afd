//! What all handles of one worker share, and how a call's pieces get to its client.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use actix::Addr;
use futures_util::future::{Either, select};
use paramesh_actors::agent::Goodbye;
use paramesh_actors::worker::{AwaitReady, CallState, Chunk, RunTask, SharedView, Work};
use paramesh_actors::{ControlHandle, Envelope, WorkerClient};
use paramesh_messages::wire::MAX_PIECE_BYTES;
use paramesh_messages::{Admission, Answer, Ask, Blob, CheckpointInfo, PartitionId, Purpose, Query, Rank, View};
use paramesh_protocol::Limits;
use tokio::sync::{RwLock, Semaphore, oneshot};

use super::clock::Stepping;
use super::transfer::Plans;
use crate::checkpoint::passed;
use crate::{Error, Pending, Result};

/// Leaves the job when the last of the user's handles is gone.
pub struct Handle(pub Arc<Session>);

impl Drop for Handle {
    fn drop(&mut self) {
        if self.0.control.check().is_err() {
            return;
        }
        if std::thread::panicking() {
            return drop(self.0.abandon());
        }
        let session = self.0.clone();
        self.0.client.do_send(Envelope(RunTask(Box::new(|_| Box::pin(async move { drop(session.finish().await) })))));
    }
}

#[derive(Clone, Copy)]
pub enum Budget {
    Rows,
    /// Operations on whole tables have their own, so that one that waits for a step holds up no other call.
    Operations,
}

pub struct Session {
    pub control: ControlHandle,
    pub client: Addr<WorkerClient>,
    pub view: SharedView,
    pub limits: Limits,
    pub rank: Rank,
    pub observer: bool,
    /// Bytes that may be unanswered (BOUND), for each [`Budget`].
    budgets: [Arc<Semaphore>; 2],
    pub clock: Arc<AtomicU64>,
    /// Calls on synchronous tables share it, and `step` takes it alone.
    pub step_lock: Arc<RwLock<()>>,
    stepping: Mutex<Stepping>,
    pub plans: Plans,
    /// The number of the last barrier call, and its purpose if its caller gave up on it.
    last_barrier: tokio::sync::Mutex<(u64, Option<Purpose>)>,
}

pub async fn await_ready(control: &ControlHandle, client: &Addr<WorkerClient>, formed: bool) -> Result<Admission> {
    let (reply, admission) = oneshot::channel();
    client.do_send(Envelope(AwaitReady { formed, reply }));
    control.guard(admission).await
}

impl Session {
    pub fn new(
        control: ControlHandle,
        client: Addr<WorkerClient>,
        view: SharedView,
        limits: Limits,
        clock: Arc<AtomicU64>,
        admission: Admission,
        observer: bool,
    ) -> Session {
        Session {
            control,
            client,
            view,
            limits,
            rank: admission.rank,
            observer,
            budgets: std::array::from_fn(|_| Arc::new(Semaphore::new(limits.budget_bytes))),
            clock,
            step_lock: Arc::default(),
            stepping: Mutex::default(),
            plans: Plans::default(),
            last_barrier: Default::default(),
        }
    }

    pub fn stepping(&self) -> MutexGuard<'_, Stepping> {
        self.stepping.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn check_worker(&self) -> Result<()> {
        self.control.check()?;
        if self.observer { Err(Error::Refused("an observer can only read".into())) } else { Ok(()) }
    }

    /// Asks the scheduler, and waits until the client has the view that came before the answer.
    pub async fn decide(&self, ask: Ask) -> Result<Answer> {
        let answer = self.control.ask(ask).await?;
        await_ready(&self.control, &self.client, false).await?;
        Ok(answer)
    }

    pub fn pending<T: Send + 'static>(&self, result: oneshot::Receiver<Result<T>>) -> Pending<T> {
        let control = self.control.clone();
        Pending::new(async move { control.guard(result).await? })
    }

    /// Runs `future`, which waits for `what`, for at most `limit`.
    pub async fn within(
        &self,
        limit: Option<Duration>,
        what: &str,
        future: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let Some(limit) = limit else { return future.await };
        let (mut alarm, rung) = oneshot::channel::<()>();
        let timer = async move { drop(tokio::time::timeout(limit, alarm.closed()).await) };
        self.client.do_send(Envelope(RunTask(Box::new(|_| Box::pin(timer)))));
        match select(pin!(future), rung).await {
            Either::Left((result, _)) => result,
            Either::Right(_) => self.control.check().and(Err(Error::Timeout(format!("waited {limit:?} for {what}")))),
        }
    }

    /// Cuts a call into chunks of about a frame for one primary each, and sends each as soon as it is built and the
    /// budget has room. `pieces` has the bytes that each partition is sent and sends back.
    pub async fn send<T: Send + 'static>(
        &self,
        view: &View,
        budget: Budget,
        call: Arc<CallState<T>>,
        pieces: Vec<(PartitionId, usize)>,
        timeout: Option<Duration>,
        mut build: impl FnMut(&[PartitionId]) -> Work,
    ) -> Result<()> {
        if let Some((partition, bytes)) = pieces.iter().find(|(_, bytes)| *bytes > MAX_PIECE_BYTES) {
            return Err(Error::Invalid(format!(
                "this call has {bytes} bytes for partition {partition}, and the limit is {MAX_PIECE_BYTES}: split it, or use more partitions"
            )));
        }
        if pieces.iter().any(|(partition, _)| view.is_lost(&view.partitions[partition.index()])) {
            return Err(view.loss());
        }
        let chunks = into_frames(view, pieces, self.limits.frame_bytes);
        let count = chunks.len();
        for ((partitions, bytes), number) in chunks.into_iter().zip(1usize..) {
            // The bookkeeping of a piece takes memory too.
            let permits = (bytes + 128 * partitions.len()).min(self.limits.budget_bytes) as u32;
            let permit =
                Some(self.control.guard(self.budgets[budget as usize].clone().acquire_many_owned(permits)).await?);
            if call.is_over() {
                break;
            }
            self.client.do_send(Envelope(Chunk { call: call.clone(), work: build(&partitions), permit, timeout }));
            // The client's thread is often woken on this core, where it would wait until all chunks are built.
            if number < count && number <= 2 {
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    /// Puts one small query to one partition, or to all, and returns the answers in any order.
    pub async fn query(
        &self,
        only: Option<PartitionId>,
        after: u64,
        query: Query,
        timeout: Option<Duration>,
    ) -> Result<Vec<Blob>> {
        self.control.check()?;
        let view = self.view.get();
        let partitions =
            PartitionId::all(view.partitions.len()).filter(|&partition| only.is_none_or(|only| only == partition));
        let pieces: Vec<_> = partitions.map(|partition| (partition, 0)).collect();
        let (call, answers) = CallState::new(pieces.len(), Vec::new(), |answers, _, blob| {
            answers.push(blob.clone());
            Ok(())
        });
        let build =
            |partitions: &[PartitionId]| Work::Read(partitions.iter().map(|&id| (id, after, query.clone())).collect());
        self.send(&view, Budget::Rows, call, pieces, timeout, build).await?;
        self.pending(answers).await
    }

    /// Waits until everything that was sent has been answered.
    pub async fn flush(&self) -> Result<()> {
        for budget in &self.budgets {
            drop(self.control.guard(budget.acquire_many(self.limits.budget_bytes as u32)).await?);
        }
        self.await_ticks(0).await
    }

    pub async fn barrier(&self, purpose: Purpose, timeout: Option<Duration>) -> Result<Option<CheckpointInfo>> {
        self.check_worker()?;
        let (number, unanswered) = &mut *self.last_barrier.lock().await;
        // A restore must work when partitions are lost, and makes what was sent pointless anyway.
        if !matches!(purpose, Purpose::Restore { force: true, .. }) {
            self.flush().await?;
        }
        // The same call again picks up the one that was given up on, which the other workers may have counted.
        *number += u64::from(unanswered.replace(purpose.clone()).as_ref() != Some(&purpose));
        let answer = self.decide(Ask::Barrier { number: *number, purpose, timeout }).await?;
        *unanswered = None;
        if answer == Answer::Done { Ok(None) } else { passed(answer) }
    }

    pub async fn finish(&self) -> Result<()> {
        if let Some(result) = self.control.exit.result() {
            return result;
        }
        self.control.check()?;
        if self.observer {
            self.control.exit.finish(Ok(()));
            return Ok(());
        }
        let left = self.leave().await;
        self.control.agent.do_send(Envelope(Goodbye { finished: left.is_ok() }));
        let exit = self.control.exit.wait().await;
        left.and(exit)
    }

    pub fn abandon(&self) -> Pending<()> {
        let control = self.control.clone();
        if control.is_forked() {
            return Pending::new(async move { control.check() });
        }
        if self.observer {
            control.exit.finish(Ok(()))
        } else {
            control.agent.do_send(Envelope(Goodbye { finished: false }))
        }
        Pending::new(async move {
            match control.exit.wait().await {
                Err(Error::Evicted(_)) => Ok(()),
                result => result,
            }
        })
    }
}

/// Groups a call's pieces by shard into frames, each with its bytes, in the order in which they fill.
fn into_frames(view: &View, pieces: Vec<(PartitionId, usize)>, least_bytes: usize) -> Vec<(Vec<PartitionId>, usize)> {
    /// Enough for both ends to work at once. With more for a shard than fills these, frames grow, and cost fewer wake-ups.
    const FRAMES: usize = 16;
    let primary = |partition: PartitionId| view.partitions[partition.index()].primary();
    let (mut shards, mut frames) = (BTreeMap::<_, (usize, (Vec<_>, usize))>::new(), Vec::new());
    pieces.iter().for_each(|&(partition, bytes)| shards.entry(primary(partition)).or_default().0 += bytes);
    for (partition, bytes) in pieces {
        let (total, frame) = shards.entry(primary(partition)).or_default();
        frame.0.push(partition);
        frame.1 += bytes;
        if frame.1 >= (*total / FRAMES).clamp(least_bytes, 4 * least_bytes) {
            frames.push(std::mem::take(frame));
        }
    }
    frames.extend(shards.into_values().map(|(_, frame)| frame).filter(|(partitions, _)| !partitions.is_empty()));
    frames
}
