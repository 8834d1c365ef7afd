//! A node's question to the scheduler, while it waits for its answer.

use std::time::Duration;

use paramesh_messages::{Ask, Error, Member, Rank, Result, Role};

use crate::LinkId;

/// Where an answer goes: the link that the question came on, and the number that its node gave it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Asker {
    pub link: LinkId,
    pub id: u64,
}

#[derive(Debug, Clone)]
pub struct Question {
    pub asker: Asker,
    /// The node that asks. An observer has neither a rank nor a member number.
    pub from: Option<(Role, Rank, Member)>,
    pub ask: Ask,
    pub asked_at: Duration,
}

impl Question {
    /// The worker that asks, or else the refusal for a question that only a worker may ask.
    pub fn worker(&self) -> Result<(Rank, Member)> {
        match self.from {
            Some((Role::Worker, rank, member)) => Ok((rank, member)),
            _ => Err(Error::Refused("only a worker can do this, and not an observer".into())),
        }
    }

    /// Fails once the question has waited longer than `timeout`, with an error that says for what (LIVE).
    pub fn check_deadline(&self, now: Duration, timeout: Duration, awaited: impl FnOnce() -> String) -> Result<()> {
        match now.saturating_sub(self.asked_at) {
            waited if waited > timeout => Err(Error::Timeout(format!("waited {waited:.1?} for {}", awaited()))),
            _ => Ok(()),
        }
    }
}
