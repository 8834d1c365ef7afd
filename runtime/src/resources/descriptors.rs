//! Keeps file descriptors free for checkpoints, the scheduler's state and the cluster's own links.
//!
//! The system always gives out the lowest free number. So the number of a socket that was just accepted says how many
//! descriptors are taken, and refusing connections with high numbers keeps those numbers free.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// How many ports this process accepts connections on. Each shard has one, and writes a file of each checkpoint.
static PORTS: AtomicU64 = AtomicU64::new(0);
/// Whether a connection has been refused since descriptors were last seen to be plentiful.
static HAS_REFUSED: AtomicBool = AtomicBool::new(false);

/// How many descriptors are left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Supply {
    Plenty,
    /// The rest are for the cluster's members, and not for a worker that wants to join.
    MembersOnly,
    /// The rest are for files.
    FilesOnly,
}

/// Counts a port for as long as it lives.
pub struct Listening(());

impl Listening {
    pub fn new() -> Listening {
        PORTS.fetch_add(1, Relaxed);
        Listening(())
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        PORTS.fetch_sub(1, Relaxed);
    }
}

fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the soft limit to the hard one. Where the system refuses, the soft limit has to do.
pub fn raise_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Goes on from "has" to make a sentence.
pub fn describe_limit() -> String {
    format!("run out of file descriptors (its limit of open files, ulimit -n, is {})", limit())
}

impl Supply {
    /// What is left when `descriptor` has just been given out.
    pub fn after(descriptor: RawFd) -> Supply {
        let (limit, for_files) = (limit(), 8 + 3 * PORTS.load(Relaxed));
        match limit.saturating_sub(descriptor as u64) {
            left if left <= for_files => Supply::FilesOnly,
            left if left <= for_files + (limit / 16).max(6) => Supply::MembersOnly,
            _ => Supply::Plenty,
        }
    }
}

/// Logs the first of a run of refused connections.
pub fn note_refusal() {
    if !HAS_REFUSED.swap(true, Relaxed) {
        tracing::warn!("refusing connections, because this process has {}", describe_limit());
    }
}

/// What `status` says while this process would refuse a new worker.
pub fn shortage() -> Option<String> {
    if !HAS_REFUSED.load(Relaxed) {
        return None;
    }
    // A worker needs a descriptor for each port, and one that was refused has given back those that it got.
    let needed = PORTS.load(Relaxed) as RawFd;
    let is_short =
        std::fs::File::open("/").map_or(true, |next| Supply::after(next.as_raw_fd() + needed) != Supply::Plenty);
    HAS_REFUSED.store(is_short, Relaxed);
    is_short.then(|| format!("has {}, and refuses new workers", describe_limit()))
}
