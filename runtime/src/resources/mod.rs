//! Tracks the resources that a process can run out of, such as memory and file descriptors, and reserves enough of them
//! for the work that it cannot refuse (ROOM).

mod descriptors;
mod memory;

use std::io::{self, ErrorKind};

pub use descriptors::{DescriptorHeadroom, Listening, describe_limit, note_refusal, raise_limit, shortage};
pub use memory::{check_headroom, headrooms, watch_memory};
use rustix::io::Errno;

use crate::Error;

pub fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// Whether the error means that descriptors, disk space or memory ran out, which may be temporary.
pub fn is_shortage(error: &io::Error) -> bool {
    lacks_descriptors(error)
        || matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::OutOfMemory)
}

/// The error for a thread or a runtime that cannot be started. It names what has run out.
pub fn cannot_start(what: &str, error: &io::Error) -> Error {
    let cause = match error.kind() {
        _ if lacks_descriptors(error) => format!("this process has {}", describe_limit()),
        ErrorKind::WouldBlock | ErrorKind::OutOfMemory => "this process has run out of threads (ulimit -u, or its container's limit on pids), or of memory for their stacks".into(),
        _ => error.to_string(),
    };
    Error::Failed(format!("cannot start {what}: {cause}"))
}
