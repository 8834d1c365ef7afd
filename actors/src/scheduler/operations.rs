//! The scheduler's work on storage. Each operation is a task that runs from top to bottom, and sends the actor an
//! [`Errand`] for each part that the shards have to do.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use actix::Addr;
use paramesh_formats::checkpoint::{Directory, Manifest, join, locate};
use paramesh_messages::{CheckpointInfo, Epoch, Error, Rank, Result};
use paramesh_protocol::control::Chain;
use paramesh_protocol::probe::{Branch, reached};
use tokio::sync::oneshot;

use super::Scheduler;
use crate::{Envelope, World};

/// A checkpoint has at most this many deltas on top of a full one.
const MAX_DELTAS: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Timer,
    /// `--resume` on the scheduler.
    Start,
    Barrier,
    Ticket(u64),
}

pub enum Operation {
    /// Finds out for a pending resume whether there is anything to resume from.
    Look {
        link: paramesh_protocol::LinkId,
        id: u64,
        url: String,
    },
    Save {
        origin: Origin,
        url: String,
        states: BTreeMap<Rank, String>,
        chain: Option<Chain>,
        keep: Option<usize>,
    },
    Restore {
        origin: Origin,
        url: String,
        mode: Mode,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Only into a cluster that has not trained, and having no checkpoint is fine.
    Resume,
    /// Only into a cluster with no rows.
    Restore,
    Force,
}

pub enum Errand {
    Found { link: paramesh_protocol::LinkId, id: u64, found: Result<bool> },
    Write { url: String, name: String, base: Option<Epoch>, at_once: bool, reply: oneshot::Sender<Attempt<Written>> },
    Load { url: String, name: String, manifest: Box<Manifest>, mode: Mode, reply: oneshot::Sender<Attempt<bool>> },
    Saved { origin: Origin, result: Result<(CheckpointInfo, Chain)> },
    Restored { origin: Origin, result: Result<Option<CheckpointInfo>> },
}

/// `Ok(None)` if the cluster changed meanwhile, and it is worth trying again.
pub type Attempt<T> = Result<Option<T>>;

pub struct Written {
    pub order: Epoch,
    /// Without its bases and states.
    pub manifest: Manifest,
    pub delta: bool,
}

pub struct Operator {
    pub world: Rc<dyn World>,
    pub scheduler: Addr<Scheduler>,
    pub timeout: Duration,
}

impl Operator {
    pub async fn run(self, operation: Operation) {
        let errand = match operation {
            Operation::Look { link, id, url } => {
                let found = self.within(&url, locate(|url| self.world.storage(url), &url)).await;
                Errand::Found { link, id, found: found.map(|found| found.is_some()) }
            }
            Operation::Save { origin, url, states, chain, keep } => {
                Errand::Saved { origin, result: self.within(&url, self.save(origin, &url, states, chain, keep)).await }
            }
            Operation::Restore { origin, url, mode } => {
                Errand::Restored { origin, result: self.within(&url, self.restore(&url, mode)).await }
            }
        };
        self.scheduler.do_send(Envelope(errand));
    }

    async fn within<T>(&self, url: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Error::Timeout(format!("waited {:?} for the servers and the storage at {url}", self.timeout));
        tokio::time::timeout(self.timeout, work).await.map_err(late)?
    }

    async fn attempt<T>(&self, errand: impl FnOnce(oneshot::Sender<Attempt<T>>) -> Errand) -> Attempt<T> {
        let (reply, outcome) = oneshot::channel();
        self.scheduler.do_send(Envelope(errand(reply)));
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
        let (name, Written { order, mut manifest, delta }) = loop {
            let (name, base) = (directory.next_name(self.world.random()), chain.as_ref().map(|chain| chain.order));
            match self
                .attempt(|reply| Errand::Write { url: url.into(), name: name.clone(), base, at_once, reply })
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
        if delta {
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

    async fn restore(&self, url: &str, mode: Mode) -> Result<Option<CheckpointInfo>> {
        let location = match locate(|url| self.world.storage(url), url).await? {
            Some(location) => location,
            None if mode == Mode::Resume => return Ok(None),
            None => return Err(Error::Refused(format!("there is no complete checkpoint in {url}"))),
        };
        let (url, name) = (&location.url, &location.name);
        let manifest = Manifest::read(&*location.storage, url, name).await?;
        loop {
            let errand = |reply| Errand::Load {
                url: url.clone(),
                name: name.clone(),
                manifest: Box::new(manifest.clone()),
                mode,
                reply,
            };
            match self.attempt(errand).await? {
                Some(loaded) => return Ok(loaded.then(|| manifest.info(url, name))),
                None => reached(Branch::RestoreRetried),
            }
        }
    }
}
