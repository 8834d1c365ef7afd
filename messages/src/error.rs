//! The one error type, which crosses the wire and reaches the user unchanged.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The variant says what became of the call, and the text says where to look.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// An argument has the wrong shape or range. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The call was turned down, and changed nothing.
    #[error("{0}")]
    Refused(String),
    /// Some partitions applied the write, once, and the others refused it.
    #[error("the push was applied only in part: {0}")]
    PartialPush(String),
    /// Each partition applied the write once or not at all, and there is no telling which.
    #[error("the outcome is unknown: {0}")]
    OutcomeUnknown(String),
    /// Every copy of some partitions is gone.
    #[error("{0}")]
    DataLost(String),
    /// A wait reached its deadline.
    #[error("timed out: {0}")]
    Timeout(String),
    /// This node is no longer part of the cluster. The outcome of its unanswered writes is unknown.
    #[error("evicted: {0}")]
    Evicted(String),
    /// The job has ended, or something outside it (a port, a file, storage) failed.
    #[error("{0}")]
    Failed(String),
}

pub fn dropped_table() -> Error {
    Error::Refused("the table has been dropped".into())
}

pub fn short_answer() -> Error {
    Error::Failed("a server's answer is too short".into())
}

/// Joins items for a message, cutting a long list short.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
