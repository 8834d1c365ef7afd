//! The TaskExecutor: a bounded pool for blocking work.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::background::spawn_background;
use crate::{Call, Error, Pending, Result};

/// Runs blocking work on at most a fixed number of threads, in the order submitted, behind a bounded queue.
///
/// ```
/// # use paramesh_runtime as paramesh;
/// let executor = paramesh::TaskExecutor::new(2);
/// let sum = executor.submit(|| 1 + 1).wait()?;
/// executor.stop().wait()?;
/// assert_eq!(sum.wait()?, 2);
/// # Ok::<(), paramesh::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct TaskExecutor {
    threads: Arc<Semaphore>,
    /// A permit for each task that may be running or queued.
    places: Arc<Semaphore>,
    capacity: u32,
    submit_timeout: Duration,
}

impl TaskExecutor {
    /// Creates an executor with room for 10,240 queued tasks, and a submit timeout of 30 seconds.
    pub fn new(threads: u32) -> TaskExecutor {
        TaskExecutor::with_queue(threads, 10_240, Duration::from_secs(30))
    }

    /// When `queue_limit` tasks are waiting for a thread, a submission waits for up to `submit_timeout`.
    pub fn with_queue(threads: u32, queue_limit: u32, submit_timeout: Duration) -> TaskExecutor {
        let (threads, capacity) = (threads.max(1), threads.max(1).saturating_add(queue_limit));
        let [threads, places] = [threads, capacity].map(|permits| Arc::new(Semaphore::new(permits as usize)));
        TaskExecutor { threads, places, capacity, submit_timeout }
    }

    /// Queues `task`. It runs to its end even if the result is dropped.
    pub fn submit<T: Send + 'static>(&self, task: impl FnOnce() -> T + Send + 'static) -> Call<'static, Pending<T>> {
        let TaskExecutor { threads, places, capacity, submit_timeout } = self.clone();
        let queued = async move {
            let full = |_| Error::Timeout(format!("waited {submit_timeout:?} for one of {capacity} tasks to end"));
            let place = tokio::time::timeout(submit_timeout, places.acquire_owned()).await.map_err(full)?;
            let place = place.map_err(|_| Error::Refused("the executor has stopped".into()))?;
            let (reply, result) = tokio::sync::oneshot::channel();
            let mut turn = Box::pin(threads.acquire_owned());
            // Poll once here to join the semaphore's queue, so that tasks run in the order of submission.
            let thread = futures_util::future::poll_immediate(&mut turn).await;
            tokio::spawn(async move {
                let _held = (place, if let Some(thread) = thread { thread } else { turn.await });
                let _ = reply.send(tokio::task::spawn_blocking(task).await);
            });
            Ok(Pending::new(async {
                result.await.ok().and_then(Result::ok).ok_or(Error::Failed("the task panicked".into()))
            }))
        };
        Call::new(async { spawn_background(queued).await })
    }

    /// Waits for the tasks that were submitted, and refuses any more.
    pub fn stop(&self) -> Call<'_, ()> {
        Call::new(async {
            let _all = self.places.acquire_many(self.capacity).await;
            self.places.close();
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_full_queue_times_out_and_stopping_drains_it_in_order() {
        let executor = TaskExecutor::with_queue(1, 2, Duration::from_millis(20));
        let ((open, gate), (log, order)) = (mpsc::channel::<()>(), mpsc::channel());
        let _blocker = executor.submit(move || gate.recv()).wait().unwrap();
        for (number, log) in [(1, log.clone()), (2, log)] {
            drop(executor.submit(move || log.send(number)).wait().unwrap());
        }
        assert!(matches!(executor.submit(|| ()).wait(), Err(Error::Timeout(_))));

        drop(open);
        executor.stop().wait().unwrap();
        assert_eq!(Vec::from_iter(order.try_iter()), [1, 2]);
        assert!(matches!(executor.submit(|| ()).wait(), Err(Error::Refused(_))));
    }
}
