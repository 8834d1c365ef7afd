//! Keeps a thread looking for frames while they come close together. Waking a core that has gone idle takes as long as a
//! small call does, and threads that keep waking each other are put on one core.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How long a thread looks for the next frame before it sleeps.
const WATCH: Duration = Duration::from_micros(500);
/// How long it leaves off when its core is wanted for other work. A thread that has given way gets its core back later
/// than one that is woken.
const REST: Duration = Duration::from_millis(100);

thread_local! {
    /// There is one while this thread has a task that watches or rests.
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Watches for the next frame, if a watch would have caught the last, which came after `gap`.
pub fn after_frame(gap: Duration) {
    if gap < WATCH && DEADLINE.replace(Some(Instant::now() + WATCH)).is_none() {
        actix_rt::spawn(watch());
    }
}

async fn watch() {
    while DEADLINE.get() > Some(Instant::now()) {
        // The runtime looks at its sockets, and runs what is ready.
        tokio::task::yield_now().await;
        let gave_way = Instant::now();
        std::thread::yield_now();
        if gave_way.elapsed() > 2 * WATCH {
            tokio::time::sleep(REST).await;
        }
    }
    DEADLINE.set(None);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_frame_starts_a_watch_and_it_ends_by_itself() {
        actix_rt::System::new().block_on(async {
            after_frame(WATCH);
            assert_eq!(DEADLINE.get(), None);
            after_frame(WATCH / 2);
            assert!(DEADLINE.get().is_some());
            let ended = async {
                while DEADLINE.get().is_some() {
                    tokio::time::sleep(WATCH).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(60), ended).await.unwrap();
        });
    }
}
