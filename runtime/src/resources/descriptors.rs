//! Keeps file descriptors free for checkpoints, the scheduler's state and the cluster's own links.
//!
//! The kernel always allocates the lowest free descriptor. So the descriptor of a newly accepted socket shows how many
//! are in use, and refusing connections with high descriptors keeps the remaining ones free.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// How many ports this process listens on. Each shard has one port and writes one file of each checkpoint, so this
/// count also determines how many descriptors to reserve for files.
static PORTS: AtomicU64 = AtomicU64::new(0);
/// Whether a connection has been refused since descriptors were last seen to be plentiful.
static HAS_REFUSED: AtomicBool = AtomicBool::new(false);

/// How many descriptors are left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DescriptorHeadroom {
    Plenty,
    /// The remaining descriptors are reserved for the cluster's members. A worker that wants to join is refused.
    MembersOnly,
    /// The remaining descriptors are reserved for files. Every new connection is refused.
    FilesOnly,
}

/// A guard that counts one listening port in `PORTS` until it is dropped.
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

/// How many ports this process accepts nodes on: one for a scheduler, and one for each shard.
pub fn ports() -> usize {
    PORTS.load(Relaxed) as usize
}

/// Raises the soft limit on open files to the hard limit. If the system refuses, the soft limit stays as it is.
pub fn raise_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Describes the shortage, in words that complete a sentence such as "this process has ...".
pub fn describe_limit() -> String {
    format!("run out of file descriptors (its limit of open files, ulimit -n, is {})", limit())
}

impl DescriptorHeadroom {
    /// Estimates the remaining supply, given that the kernel has just allocated `descriptor`.
    pub fn after(descriptor: RawFd) -> DescriptorHeadroom {
        let (limit, for_files) = (limit(), 8 + 3 * PORTS.load(Relaxed));
        match limit.saturating_sub(descriptor as u64) {
            left if left <= for_files => DescriptorHeadroom::FilesOnly,
            left if left <= for_files + (limit / 16).max(6) => DescriptorHeadroom::MembersOnly,
            _ => DescriptorHeadroom::Plenty,
        }
    }
}

/// Records that a connection was refused. Only the first refusal of each shortage is logged.
pub fn note_refusal() {
    if !HAS_REFUSED.swap(true, Relaxed) {
        tracing::warn!("refusing connections, because this process has {}", describe_limit());
    }
}

/// Returns the warning that `status` shows while this process has too few descriptors to accept a new worker.
pub fn shortage() -> Option<String> {
    if !HAS_REFUSED.load(Relaxed) {
        return None;
    }
    // A worker needs one descriptor for each port. A refused worker has closed its connections, so check that there is
    // room for all of them.
    let needed = PORTS.load(Relaxed) as RawFd;
    let is_short = std::fs::File::open("/")
        .map_or(true, |next| DescriptorHeadroom::after(next.as_raw_fd() + needed) != DescriptorHeadroom::Plenty);
    HAS_REFUSED.store(is_short, Relaxed);
    is_short.then(|| format!("has {}, and refuses new workers", describe_limit()))
}
