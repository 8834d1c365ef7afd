//! The scheduler's work on storage. Each save or restore is one task that runs from top to bottom, and asks the
//! Scheduler actor for the part that the shards have to do.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use actix::Recipient;
use paramesh_formats::checkpoint::{Directory, Manifest, join, locate};
use paramesh_messages::{CheckpointInfo, Error, Rank, Result};
use paramesh_protocol::control::{Attempt, Chain, CheckpointEvent, Operation, Origin, RestoreMode, WrittenCheckpoint};
use paramesh_protocol::probe::{Branch, reached};
use tokio::sync::oneshot;

use crate::{Envelope, World};

/// A checkpoint has at most this many deltas on top of a full one.
const MAX_DELTAS: usize = 7;

pub struct CheckpointTask {
    pub world: Rc<dyn World>,
    pub scheduler: Recipient<Envelope<TaskMessage>>,
    pub timeout: Duration,
}

pub struct TaskMessage {
    pub event: CheckpointEvent,
    pub reply: Option<TaskReply>,
}

/// Where the task waits to hear what the shards made of an order.
pub enum TaskReply {
    Write(oneshot::Sender<Attempt<WrittenCheckpoint>>),
    Load(oneshot::Sender<Attempt<bool>>),
}

impl CheckpointTask {
    pub async fn run(self, operation: Operation) {
        let event = match operation {
            Operation::Look { asker, url } => {
                let found = self.within(&url, locate(|url| self.world.storage(url), &url)).await;
                CheckpointEvent::Found { asker, found: found.map(|found| found.is_some()) }
            }
            Operation::Save { origin, url, states, chain, keep } => {
                CheckpointEvent::Saved(self.within(&url, self.save(origin, &url, states, chain, keep)).await)
            }
            Operation::Restore { url, mode } => {
                CheckpointEvent::Restored(self.within(&url, self.restore(&url, mode)).await)
            }
        };
        self.scheduler.do_send(Envelope(TaskMessage { event, reply: None }));
    }

    async fn within<T>(&self, url: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Error::Timeout(format!("waited {:?} for the servers and the storage at {url}", self.timeout));
        tokio::time::timeout(self.timeout, work).await.map_err(late)?
    }

    /// Has the shards carry out an order. If it is worth another try, this waits a tick before it returns.
    async fn attempt<T>(
        &self,
        event: CheckpointEvent,
        wrap: fn(oneshot::Sender<Attempt<T>>) -> TaskReply,
    ) -> Attempt<T> {
        let (reply, outcome) = oneshot::channel();
        self.scheduler.do_send(Envelope(TaskMessage { event, reply: Some(wrap(reply)) }));
        let outcome = outcome.await.map_err(|_| Error::Failed("the job has ended".into()))??;
        if outcome.is_none() {
            tokio::time::sleep(self.world.limits().tick).await;
        }
        Ok(outcome)
    }

    async fn save(
        &self,
        origin: Origin,
        url: &str,
        states: BTreeMap<Rank, String>,
        chain: Option<Chain>,
        keep: Option<usize>,
    ) -> Result<(CheckpointInfo, Chain)> {
        let storage = self.world.storage(url)?;
        let directory = Directory::list(storage.clone(), url).await?;
        let mut chain = chain.filter(|chain| chain.url == url && chain.names.len() <= MAX_DELTAS);
        for name in chain.clone().iter().flat_map(|chain| &chain.names) {
            if !directory.is_whole(name).await {
                chain = None;
            }
        }
        // Workers at a barrier stand still. Others may or may not be stepping, so both kinds of cut are tried in turn.
        let mut at_once = origin == Origin::Barrier;
        let (name, WrittenCheckpoint { order, mut manifest, is_delta }) = loop {
            let (name, base) = (directory.next_name(self.world.random()), chain.as_ref().map(|chain| chain.order));
            match self
                .attempt(
                    CheckpointEvent::Write { url: url.into(), name: name.clone(), base, at_once },
                    TaskReply::Write,
                )
                .await
            {
                Ok(Some(written)) => break (name, written),
                Ok(None) => reached(Branch::CheckpointRetried),
                Err(error) => {
                    // What was written may be what has filled the storage.
                    let _ = storage.remove_directory(&name).await;
                    return Err(error);
                }
            }
            at_once = !at_once || origin == Origin::Barrier;
        };

        for file in &manifest.files {
            let path = format!("{name}/{}", file.name);
            if storage.size(&path).await? != Some(file.bytes) {
                return Err(Error::Failed(format!(
                    "a server wrote {}, but the scheduler does not see it: all of them must share the checkpoint directory",
                    join(url, &path)
                )));
            }
        }
        if is_delta {
            reached(Branch::CheckpointDelta);
            manifest.bases = chain.map(|chain| chain.names).unwrap_or_default();
        }
        manifest.states = states;
        manifest.write(&*storage, &name).await?;
        if let Err(error) = async { Directory::list(storage, url).await?.prune(keep).await }.await {
            tracing::warn!("could not remove old checkpoints: {error}");
        }
        let names = manifest.bases.iter().cloned().chain([name.clone()]).collect();
        Ok((manifest.info(url, &name), Chain { url: url.into(), names, order }))
    }

    async fn restore(&self, url: &str, mode: RestoreMode) -> Result<Option<CheckpointInfo>> {
        let location = match locate(|url| self.world.storage(url), url).await? {
            Some(location) => location,
            None if mode == RestoreMode::Resume => return Ok(None),
            None => return Err(Error::Refused(format!("there is no complete checkpoint in {url}"))),
        };
        let (url, name) = (&location.url, &location.name);
        let manifest = Manifest::read(&*location.storage, url, name).await?;
        loop {
            let event = CheckpointEvent::Load {
                url: url.clone(),
                name: name.clone(),
                manifest: Box::new(manifest.clone()),
                mode,
            };
            match self.attempt(event, TaskReply::Load).await? {
                Some(loaded) => return Ok(loaded.then(|| manifest.info(url, name))),
                None => reached(Branch::RestoreRetried),
            }
        }
    }
}
