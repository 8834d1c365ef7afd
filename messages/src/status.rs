//! What `status` shows. These types are public, and their JSON is `paramesh status --json`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Role;

/// A picture of the cluster that is at most a second old.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    pub job: String,
    pub state: ClusterState,
    pub placement_epoch: u64,
    /// The membership generation.
    pub generation: u64,
    /// The slowest worker's clock.
    pub step: u64,
    /// Who holds up what, a sentence each.
    pub waiting: Vec<String>,
    pub partitions: u32,
    pub replicas: u32,
    /// Partitions that are not yet where they belong.
    pub moving: u32,
    /// Partitions with fewer working copies than `replicas`.
    pub under_replicated: u32,
    /// Partitions with no working copy.
    pub lost: u32,
    /// The servers that a scale-out in progress waits for, those present included.
    pub wanted_servers: Option<u32>,
    /// Bytes that the present servers have sent to new copies.
    pub moved_bytes: u64,
    /// Row updates that were left out because their result would not have been finite.
    pub skipped_rows: u64,
    /// The newest checkpoint that the cluster wrote or loaded.
    pub checkpoint: Option<String>,
    /// Why the last attempt at a checkpoint failed, until one succeeds.
    pub checkpoint_error: Option<String>,
    /// How often the scheduler's most troubled actor has been started, from 1.
    pub scheduler_attempt: u32,
    pub tables: Vec<TableStatus>,
    pub nodes: Vec<NodeStatus>,
}

impl Status {
    /// How many servers are alive and not on their way out.
    pub fn staying_servers(&self) -> usize {
        self.nodes.iter().filter(|node| node.role == Role::Server && node.standing == "alive").count()
    }

    /// Whether the cluster is ready, nothing is moving, and every partition has all its copies.
    pub fn is_settled(&self) -> bool {
        self.state == ClusterState::Ready && self.moving == 0 && self.under_replicated == 0 && self.lost == 0
    }
}

/// What the cluster as a whole is doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ClusterState {
    #[default]
    Starting,
    Ready,
    ScaleOut,
    ScaleIn,
    ScaleOutRollback,
    /// A node was lost, and its copies or its rank have not been replaced yet.
    NodeTimeout,
    SchedulerRecovery,
    Exit,
}

impl fmt::Display for ClusterState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TableStatus {
    pub name: String,
    /// `table` or `tensor`.
    pub kind: String,
    /// A table's `[dim]`, or a tensor's shape.
    pub shape: Vec<usize>,
    /// `async`, `sync`, or the staleness bound.
    pub consistency: String,
    /// Stored rows, or a tensor's stored blocks.
    pub rows: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    pub id: String,
    pub role: Role,
    pub rank: u32,
    pub alive: bool,
    /// `alive`, `draining`, `silent`, `dead`, `evicted` or `finished`.
    pub standing: String,
    /// How often its most troubled actor has been started, from 1.
    pub attempt: u32,
    /// A server's first shard, or a worker's host.
    pub address: String,
    pub pid: u32,
    pub version: String,
    /// A worker's clock.
    pub step: Option<u64>,
    pub shards: u32,
    /// The partitions that it is primary of.
    pub partitions: u32,
    /// The partitions that it has a complete copy of.
    pub copies: u32,
    /// Rows in all its copies.
    pub rows: u64,
    pub bytes: u64,
}
