//! A call: pieces for many groups, sent in chunks, with one result.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use paramesh_messages::{Blob, Error, PartitionRange, Result};
use paramesh_protocol::worker::Work;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

/// Some of a call's pieces, on their way from the caller's thread to the client.
pub struct Chunk {
    pub call: Arc<dyn CallProgress>,
    pub work: Work,
    /// How many partitions there were in the view that it was planned by.
    pub partition_count: usize,
    /// Its share of the worker's budget, given back when all of it is answered.
    pub permit: Option<OwnedSemaphorePermit>,
    /// Shorter than the step timeout, if the caller wants that.
    pub timeout: Option<Duration>,
}

/// The client's side of a call.
pub trait CallProgress: Send + Sync {
    fn read(&self, piece: PartitionRange, answer: Result<Blob>);
    fn written(&self, result: Result<()>);
    /// Ends the call at once.
    fn fail(&self, error: Error);
}

type Accept<T> = Box<dyn FnMut(&mut T, PartitionRange, &Blob) -> Result<()> + Send>;

/// Builds a `T` from the answers, on the client's thread, while they are still in its cache.
pub struct CallState<T>(Mutex<Option<Open<T>>>);

struct Open<T> {
    value: T,
    accept: Accept<T>,
    unanswered: usize,
    applied: bool,
    refusal: Option<Error>,
    reply: oneshot::Sender<Result<T>>,
}

impl<T: Send + 'static> CallState<T> {
    pub fn new(
        pieces: usize,
        value: T,
        accept: impl FnMut(&mut T, PartitionRange, &Blob) -> Result<()> + Send + 'static,
    ) -> (Arc<CallState<T>>, oneshot::Receiver<Result<T>>) {
        let (reply, result) = oneshot::channel();
        let open = Open { value, accept: Box::new(accept), unanswered: pieces, applied: false, refusal: None, reply };
        let call = Arc::new(CallState(Mutex::new(Some(open))));
        call.answer(0, |_| Ok(()));
        (call, result)
    }

    /// Whether it has a result, so that its remaining chunks need not be sent.
    pub fn is_over(&self) -> bool {
        self.lock().is_none()
    }

    fn lock(&self) -> MutexGuard<'_, Option<Open<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn answer(&self, pieces: usize, take: impl FnOnce(&mut Open<T>) -> Result<()>) {
        let mut state = self.lock();
        let Some(open) = state.as_mut() else { return };
        let taken = take(open);
        open.unanswered -= pieces;
        let Some(open) = state.take_if(|open| open.unanswered == 0 || taken.is_err()) else { return };
        // Whatever `accept` holds is let go before the caller wakes.
        drop((state, open.accept));
        let _ = open.reply.send(taken.and(match open.refusal {
            None => Ok(open.value),
            Some(Error::Refused(reason)) if open.applied => Err(Error::PartialPush(reason)),
            Some(error) => Err(error),
        }));
    }
}

impl<T: Send + 'static> CallProgress for CallState<T> {
    fn read(&self, piece: PartitionRange, answer: Result<Blob>) {
        self.answer(1, |open| (open.accept)(&mut open.value, piece, &answer?));
    }

    fn written(&self, result: Result<()>) {
        self.answer(1, |open| {
            open.applied |= matches!(result, Ok(()) | Err(Error::PartialPush(_)));
            match result {
                Ok(()) => {}
                Err(Error::Refused(reason) | Error::PartialPush(reason)) => {
                    _ = open.refusal.get_or_insert(Error::Refused(reason))
                }
                Err(error) => return Err(error),
            }
            Ok(())
        });
    }

    fn fail(&self, error: Error) {
        self.answer(0, |_| Err(error));
    }
}
