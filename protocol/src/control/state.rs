//! What the scheduler is told at its start, and what it saves.
//!
//! The state is JSON with a version. A field may be added, with a default, but never renamed.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use paramesh_messages::{CheckpointInfo, Epoch, Error, Member, Rank, Result, Schedule, Seat, TableId, View};
use serde::{Deserialize, Serialize};

use super::{Leases, Roster};

const FORMAT: &str = "paramesh-scheduler";
const VERSION: u32 = 1;

#[derive(Debug, Clone)]
pub struct Options {
    pub job: String,
    pub servers: u32,
    pub workers: u32,
    pub replicas: u32,
    pub partitions: u32,
    pub heartbeat_timeout: Duration,
    pub formation_timeout: Duration,
    pub step_timeout: Duration,
    pub on_worker_loss: OnWorkerLoss,
    pub exit_when_done: bool,
    pub schedule: Option<Schedule>,
    /// Whether a new cluster starts from the newest checkpoint of the schedule.
    pub resume: bool,
    /// The most that all workers' states may take in one checkpoint. After a load they are part of the saved state.
    pub max_states_bytes: usize,
}

impl Options {
    /// The states come back in one frame.
    pub const MAX_STATES_BYTES: usize = 16 << 20;

    pub fn check_states(&self, states: &BTreeMap<Rank, String>) -> Result<()> {
        let (bytes, limit) = (states.values().map(String::len).sum::<usize>(), self.max_states_bytes);
        if bytes > limit {
            return Err(Error::Refused(format!(
                "the workers' states have {bytes} bytes in all, and this scheduler's limit is {limit}"
            )));
        }
        Ok(())
    }

    pub fn vacant_seats(&self) -> Vec<Seat> {
        (0..self.workers).map(|rank| Seat { rank: Rank(rank), member: None }).collect()
    }
}

/// What becomes of a job that loses a worker.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnWorkerLoss {
    /// Steps wait for a replacement of its rank, up to the formation timeout.
    #[default]
    Wait,
    /// Steps go on without it.
    Continue,
    /// The job ends.
    Fail,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub job: String,
    pub view: View,
    pub roster: Roster,
    pub last_table: TableId,
    /// Tables that await their first values, each with the worker that is writing them.
    pub filling: BTreeMap<TableId, Member>,
    /// The workers of the last barrier, each with the number of its call, and what came of it.
    pub passed: BTreeMap<Member, u64>,
    pub last_barrier: Option<Result<Option<CheckpointInfo>>>,
    /// What came of the last few saves and restores that one caller asked for.
    pub tickets: VecDeque<(u64, Result<Option<CheckpointInfo>>)>,
    pub leases: Leases,
    pub scaling: Option<Scaling>,
    /// Servers that are handing over, each with whether it is going to stop regardless.
    pub draining: BTreeMap<Member, bool>,
    pub schedule: Option<Schedule>,
    /// The last checkpoint written since the partitions were born.
    pub chain: Option<Chain>,
    /// The checkpoint that the partitions were born from, until training changes them.
    pub restored: Option<CheckpointInfo>,
    pub trained: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scaling {
    /// Servers numbered above `after` are the new ones. `to` is `None` once they have all come.
    Out {
        to: Option<u32>,
        after: Member,
    },
    In,
    RollBack,
}

/// A checkpoint and its bases, which the next can be a delta on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Chain {
    pub url: String,
    /// Oldest first.
    pub names: Vec<String>,
    /// The save order of the last.
    pub order: Epoch,
}

#[derive(Serialize, Deserialize)]
struct Stored<S> {
    format: String,
    version: u32,
    state: S,
}

impl State {
    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(&Stored { format: FORMAT.into(), version: VERSION, state: self })
            .expect("the state is JSON")
            .into()
    }

    pub fn decode(bytes: &[u8]) -> Result<State> {
        let damaged = |error| Error::Failed(format!("the scheduler's saved state is damaged: {error}"));
        let Stored { format, version, state } =
            serde_json::from_slice::<Stored<&serde_json::value::RawValue>>(bytes).map_err(damaged)?;
        if (format.as_str(), version) != (FORMAT, VERSION) {
            return Err(Error::Failed(format!(
                "the saved state is {format} version {version}, and this release reads version {VERSION}"
            )));
        }
        serde_json::from_str(state.get()).map_err(damaged)
    }
}
