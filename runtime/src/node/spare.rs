//! A helper thread for an actor. It runs optional jobs that only speed up later work, such as preparing memory pages.

use std::cell::RefCell;
use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};
use std::time::Duration;

use paramesh_actors::{Priority, SpareJob};

/// The most jobs that may be queued. Further ones are dropped (BOUND).
const QUEUED_JOBS: usize = 64;
/// The thread exits after being idle for this long. A killed process keeps its sockets open until its last thread has
/// freed its memory, and an idle-priority thread would do that very slowly on a busy machine.
const LINGER: Duration = Duration::from_millis(200);

/// A helper thread that is started on demand. It runs one job at a time, because parallel jobs could take every core
/// from the actors.
pub struct Spare {
    priority: Priority,
    queue: RefCell<SyncSender<SpareJob>>,
}

impl Spare {
    pub fn new(priority: Priority) -> Spare {
        Spare { priority, queue: RefCell::new(sync_channel(0).0) }
    }

    pub fn run(&self, job: SpareJob) {
        let Err(TrySendError::Disconnected(job)) = self.queue.borrow().try_send(job) else { return };
        let (priority, (queue, jobs)) = (self.priority, sync_channel::<SpareJob>(QUEUED_JOBS));
        self.queue.replace(queue);
        let _ = std::thread::Builder::new().name("paramesh-spare".into()).spawn(move || {
            if priority == Priority::Idle {
                paramesh_tables::provide_when_idle();
            }
            job();
            while let Ok(job) = jobs.recv_timeout(LINGER) {
                job();
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{RecvTimeoutError, Sender, channel};

    use super::*;

    #[test]
    fn the_thread_ends_when_jobs_stop_and_the_next_job_starts_another() {
        thread_local!(static UNTIL_THE_END: RefCell<Option<Sender<()>>> = const { RefCell::new(None) });
        let spare = Spare::new(Priority::Idle);
        for _ in 0..2 {
            let (sender, news) = channel();
            spare.run(Box::new(move || {
                sender.send(()).unwrap();
                UNTIL_THE_END.set(Some(sender));
            }));
            let next = || news.recv_timeout(Duration::from_secs(60));
            assert_eq!([next(), next()], [Ok(()), Err(RecvTimeoutError::Disconnected)]);
        }
    }
}
