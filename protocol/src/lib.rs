//! The rules of Paramesh, as plain structs that are handed events and the time. There is no actix, no tokio and no I/O
//! here, so a test can call any of them directly. The crate `paramesh-actors` carries out what they decide.
//!
//! - [`control`] decides who is in the cluster, what lives where, and when checkpoints are taken.
//! - [`shard`] replicates and applies the writes to a server's partitions.
//! - [`worker`] turns a worker's calls into requests.
//!
//! This crate is private to Paramesh and changes without notice. Depend on `paramesh` instead.

pub mod control;
mod limits;
pub mod probe;
pub mod shard;
pub mod worker;

pub use limits::Limits;

/// Names a link, which is one connection between two nodes. The actors keep the links themselves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub u64);
