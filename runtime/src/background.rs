//! The runtime that the whole process shares for storage, name lookups and timers, off every actor's thread.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use crate::{Error, Result};

/// Runs `future` on a runtime that the whole process shares, off every actor's thread. It is for storage and timers.
pub async fn background<T: Send + 'static>(future: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    outcome(spawn_background(future)).await
}

pub async fn outcome<T>(task: tokio::task::JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(|error| Error::Failed(format!("a background task failed: {error}")))?
}

/// The same, for work that blocks.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    background(async { tokio::task::block_in_place(work) }).await
}

pub fn spawn_background<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> tokio::task::JoinHandle<T> {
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
