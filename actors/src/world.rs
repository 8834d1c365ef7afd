//! All that the actors need from outside. Time is tokio's, which the simulator pauses.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use paramesh_messages::{Result, Stacks};

use crate::{Activity, Inbox, Link};

/// One thread's way to the network, to storage and to chance.
pub trait World {
    fn limits(&self) -> Limits;
    fn random(&self) -> u64;
    /// Returns at once. Messages queue until the link is up, and a failure arrives as [`crate::Event::Closed`].
    fn dial(&self, address: &str, inbox: Inbox) -> Link;
    fn storage(&self, url: &str) -> Result<Rc<dyn Storage>>;

    /// How long an actor that has just had a tick waits for the next. It is no longer than [`Limits::tick`].
    fn until_tick(&self) -> Duration {
        self.limits().tick
    }

    /// Runs a job that only saves time later, on another thread or not at all.
    fn spare(&self, _priority: Priority, _job: SpareJob) {}

    /// Where an actor of this thread should note what it is doing, if anyone may want to know.
    fn watch(&self, _actor: &'static str) -> Option<Activity> {
        None
    }

    /// What all the actors and threads of this node are doing.
    fn stacks(&self) -> LocalBoxFuture<'static, Stacks> {
        Box::pin(std::future::ready(Stacks::default()))
    }
}

pub type SpareJob = Box<dyn FnOnce() + Send>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Usual,
    /// On a core that has nothing else to do, where the system allows it.
    Idle,
}

/// Sizes and periods that the simulator shrinks, to reach the cases at their edges.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// How often each actor checks its deadlines.
    pub tick: Duration,
    /// Calls and snapshots are cut into frames of about this size, which stay in the cache and can be pipelined.
    pub frame_bytes: usize,
    /// What a worker may have unanswered. At the bound, its calls wait.
    pub budget_bytes: usize,
    /// What a primary may have unanswered on its link to a new copy. At the bound, the snapshot waits.
    pub window_bytes: usize,
    /// Old rows that a shard may hold for a checkpoint. At the bound, writes wait.
    pub backlog_bytes: usize,
    /// Removed keys that a partition remembers for the next delta. Past the bound, it is saved in full.
    pub removed_keys: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            tick: Duration::from_millis(64),
            frame_bytes: 256 << 10,
            budget_bytes: 16 << 20,
            window_bytes: 128 << 10,
            backlog_bytes: 32 << 20,
            removed_keys: 1 << 16,
        }
    }
}

pub type Check = Box<dyn FnOnce(&[u8]) -> Result<()> + Send>;

/// A place for checkpoints. Paths are relative to its URL, and every error names the file.
pub trait Storage {
    /// The directories at the top. There are none if the place itself does not exist.
    fn directories(&self) -> LocalBoxFuture<'static, Result<Vec<String>>>;
    /// `None` if there is no such file.
    fn size(&self, path: &str) -> LocalBoxFuture<'static, Result<Option<u64>>>;
    fn read(&self, path: &str, range: Range<u64>) -> LocalBoxFuture<'static, Result<Bytes>>;

    /// The same, unless `check` refuses the bytes. Where there are other threads, one of them starts on both at once.
    fn read_checked(&self, path: &str, range: Range<u64>, check: Check) -> LocalBoxFuture<'static, Result<Bytes>> {
        let read = self.read(path, range);
        Box::pin(async { read.await.and_then(|bytes| check(&bytes).map(|()| bytes)) })
    }

    fn create(&self, path: &str) -> Box<dyn FileWriter>;
    /// Succeeds if there is no such file.
    fn remove_file(&self, path: &str) -> LocalBoxFuture<'static, Result<()>>;
    fn remove_directory(&self, directory: &str) -> LocalBoxFuture<'static, Result<()>>;
}

/// A file that becomes visible, whole and durable, when it is finished, and never if it is dropped.
pub trait FileWriter {
    fn write(&mut self, bytes: Bytes) -> LocalBoxFuture<'_, Result<()>>;
    fn finish(self: Box<Self>) -> LocalBoxFuture<'static, Result<()>>;
}

/// Where the scheduler keeps its state.
pub trait StateStore {
    fn load(&self) -> LocalBoxFuture<'static, Result<Option<Bytes>>>;
    /// Replaces the state, whole and durably. `Error::Evicted` means that another scheduler owns the store now;
    /// any other failure is tried again.
    fn save(&self, state: Bytes) -> LocalBoxFuture<'static, Result<()>>;
}

/// State that outlives a panic, but not the process.
#[derive(Default)]
pub struct MemoryStore(RefCell<Option<Bytes>>);

impl StateStore for MemoryStore {
    fn load(&self) -> LocalBoxFuture<'static, Result<Option<Bytes>>> {
        Box::pin(std::future::ready(Ok(self.0.borrow().clone())))
    }

    fn save(&self, state: Bytes) -> LocalBoxFuture<'static, Result<()>> {
        self.0.replace(Some(state));
        Box::pin(std::future::ready(Ok(())))
    }
}
