//! The real world: threads, TCP and storage.

mod address;
#[cfg(feature = "etcd")]
mod etcd;
mod file_reader;
mod handshake;
mod spare;
mod stacks;
mod state_dir;
mod storage;
mod tcp;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
pub mod tls;
mod watch;

use std::rc::Rc;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use address::{advertised, bind, resolve, resolve_any};
#[cfg(feature = "etcd")]
pub use etcd::Etcd;
use futures_util::future::LocalBoxFuture;
use paramesh_actors::{Activity, Exit, Inbox, Limits, Link, Priority, SpareJob, Storage, World};
use paramesh_messages::{Identity, Role, Stacks};
use spare::Spare;
pub use state_dir::StateDir;
pub use storage::{absolute_url, open_storage};
pub use tcp::accept;
use uuid::Uuid;

use crate::line::{Host, Task};
use crate::security::Credentials;
use crate::{Error, Result};

struct RealWorld {
    actors: stacks::Actors,
    credentials: Arc<Credentials>,
    spare: Spare,
    idle_spare: Spare,
    /// Just before the thread's runtime was made.
    began: Instant,
}

impl World for RealWorld {
    fn limits(&self) -> Limits {
        Limits::default()
    }

    fn random(&self) -> u64 {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        high ^ low
    }

    fn dial(&self, address: &str, inbox: Inbox) -> Link {
        tcp::dial(address, inbox, self.credentials.clone())
    }

    fn storage(&self, url: &str) -> Result<Rc<dyn Storage>> {
        open_storage(url)
    }

    /// An idle node does little but wake for ticks, so a thread's actors share theirs. They fall where tokio's timer wheel
    /// turns, every 64 ms from its start: a sleep that crosses such a turn wakes the thread twice.
    fn until_tick(&self) -> Duration {
        let tick = self.limits().tick;
        tick - Duration::from_nanos_u128(self.began.elapsed().as_nanos() % tick.as_nanos())
    }

    fn spare(&self, priority: Priority, job: SpareJob) {
        match priority {
            Priority::Usual => self.spare.run(job),
            Priority::Idle => self.idle_spare.run(job),
        }
    }

    fn watch(&self, actor: &'static str) -> Option<Activity> {
        Some(self.actors.add(actor))
    }

    fn stacks(&self) -> LocalBoxFuture<'static, Stacks> {
        Box::pin(self.actors.clone().stacks())
    }
}

/// The threads of one node. Each has an actix system of its own, so it does not matter what thread starts them.
pub struct Threads {
    actors: stacks::Actors,
    credentials: Arc<Credentials>,
    exit: Exit,
    handles: Mutex<Vec<JoinHandle<()>>>,
    /// The process that they run in, unless they are to outlive this.
    owner: Option<u32>,
}

impl Threads {
    /// Dropping them ends the node, and waits until its ports are closed.
    pub fn owned(credentials: Arc<Credentials>) -> Threads {
        let mut threads = Threads::detached(credentials);
        threads.owner = Some(std::process::id());
        threads
    }

    /// They go on until the node exits.
    pub fn detached(credentials: Arc<Credentials>) -> Threads {
        Threads {
            actors: Default::default(),
            credentials,
            exit: Exit::default(),
            handles: Mutex::default(),
            owner: None,
        }
    }

    pub fn kill(&self) {
        if self.owner == Some(std::process::id()) {
            self.exit.finish(Ok(()));
            self.handles
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .drain(..)
                .for_each(|handle| drop(handle.join()));
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.kill();
        if self.owner.is_some_and(|owner| owner != std::process::id()) {
            // In a forked child they name threads that do not exist.
            std::mem::forget(std::mem::take(&mut self.handles));
        }
    }
}

impl Host for Threads {
    fn limits(&self) -> Limits {
        Limits::default()
    }

    fn identity(&mut self, role: Role) -> Identity {
        let incarnation = Uuid::new_v4();
        Identity {
            id: format!("{role}-{:08x}", incarnation.as_fields().0),
            incarnation,
            role,
            host: gethostname::gethostname().to_string_lossy().into(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Identity::default()
        }
    }

    fn exit(&self) -> Exit {
        self.exit.clone()
    }

    fn spawn(&mut self, name: &str, task: Task) -> Result<()> {
        let failed = |error| {
            let error = Error::Failed(format!("cannot start the thread {name}: {error}"));
            self.exit.finish(Err(error.clone()));
            error
        };
        let began = Instant::now();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
        let (exit, world) = (
            self.exit.clone(),
            RealWorld {
                actors: self.actors.clone(),
                credentials: self.credentials.clone(),
                spare: Spare::new(Priority::Usual),
                idle_spare: Spare::new(Priority::Idle),
                began,
            },
        );
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            let system = actix_rt::System::with_tokio_rt(|| runtime);
            // As a task, so that waking it is not mistaken for a reason to poll the sockets.
            let _ = system.block_on(async { exit.race(actix_rt::spawn(task(Rc::new(world)))).await });
            exit.finish(Err(Error::Failed("one of this node's threads has died".into())));
        });
        self.handles.get_mut().unwrap_or_else(PoisonError::into_inner).push(thread.map_err(failed)?);
        Ok(())
    }
}

/// Runs `future` on a runtime that the whole process shares, off every actor's thread. It is for storage and timers.
pub async fn background<T: Send + 'static>(future: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    outcome(spawn_background(future)).await
}

async fn outcome<T>(task: tokio::task::JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(|error| Error::Failed(format!("a background task failed: {error}")))?
}

/// The same, for work that blocks.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    background(async { tokio::task::block_in_place(work) }).await
}

/// Makes a directory and those above it, so that they outlast a crash.
fn create_durably(directory: &std::path::Path) -> std::io::Result<()> {
    let directory = std::path::absolute(directory)?;
    let missing = directory.ancestors().take_while(|path| !path.exists()).count();
    std::fs::create_dir_all(&directory)?;
    directory.ancestors().skip(1).take(missing).try_for_each(|parent| std::fs::File::open(parent)?.sync_all())
}

fn spawn_background<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> tokio::task::JoinHandle<T> {
    runtime().spawn(future)
}

fn runtime() -> &'static tokio::runtime::Runtime {
    type Runtimes = Mutex<Option<(u32, &'static tokio::runtime::Runtime)>>;
    static RUNTIME: LazyLock<Runtimes> = LazyLock::new(Mutex::default);
    let mut runtime = RUNTIME.lock().unwrap_or_else(PoisonError::into_inner);
    // A forked child needs one of its own.
    runtime.take_if(|(pid, _)| *pid != std::process::id());
    let (_, runtime) = runtime.get_or_insert_with(|| {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(2).thread_name("paramesh-io").enable_all().build();
        (std::process::id(), Box::leak(Box::new(runtime.expect("the system has no threads left"))))
    });
    runtime
}

pub fn detach(future: impl Future<Output = ()> + Send + 'static) {
    spawn_background(future);
}

pub async fn sleep(duration: Duration) {
    let _ = spawn_background(async move { tokio::time::sleep(duration).await }).await;
}
