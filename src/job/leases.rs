//! Data leases, as a worker takes them.

use paramesh_messages::{Answer, Ask};

use super::Job;
use crate::line::unexpected;
use crate::{Call, Result};

/// Pieces of work that the scheduler shares out. Each is done by some worker at least once: a lost worker's piece is
/// given out again. See [`Job::leases`].
#[derive(Debug)]
pub struct Leases {
    job: Job,
    name: String,
    count: u64,
    held: Option<u64>,
    /// Whether steps have been told not to wait for this worker.
    resting: bool,
}

impl Leases {
    pub(super) fn new(job: Job, name: &str, count: u64) -> Leases {
        Leases { job, name: name.into(), count, held: None, resting: false }
    }

    /// Marks the last piece as done, and returns the next. It gives `None` only when all pieces are done, by whichever
    /// worker. While it waits for that, it holds up no step.
    #[expect(clippy::should_implement_trait, reason = "an iterator could not be awaited")]
    pub fn next(&mut self) -> Call<'_, Option<u64>> {
        Call::new(self.advance())
    }

    async fn advance(&mut self) -> Result<Option<u64>> {
        let session = self.job.session();
        session.check_worker()?;
        session.flush().await?;
        let ask =
            |wait| session.line.ask(Ask::Lease { name: self.name.clone(), count: self.count, done: self.held, wait });
        let mut answer = ask(false).await;
        if answer == Ok(Answer::Busy) {
            self.resting = true;
            session.leave().await?;
            answer = ask(true).await;
        }
        if self.resting {
            session.rejoin().await?;
        }
        // Workers end with different clocks. They go on from the same one, so that none waits for steps that never come.
        if std::mem::take(&mut self.resting) || answer == Ok(Answer::Done) {
            session.align_clock(answer == Ok(Answer::Done)).await?;
        }
        self.held = match answer? {
            Answer::Piece(piece) => Some(piece),
            Answer::Done => None,
            other => return Err(unexpected(&other)),
        };
        Ok(self.held)
    }
}
