//! The actors of Paramesh, and the rules that they carry out. No sockets, files, threads or wall clock: those come
//! through [`World`], which is implemented once for real and once in the simulator.
//!
//! This crate is private to Paramesh and changes without notice. Depend on `paramesh` instead.

mod activity;
pub mod agent;
pub mod checkpoint;
pub mod client;
mod link;
pub mod manager;
mod partition;
mod peers;
pub mod probe;
pub mod scheduler;
pub mod shard;
mod supervision;
mod world;

pub use activity::Activity;
pub use agent::NodeAgent;
pub use client::WorkerClient;
pub use link::{Closure, Event, Inbox, Link, Outbox};
pub use manager::NodeManager;
pub use scheduler::Scheduler;
pub use shard::ParameterShard;
pub use supervision::{Crash, Envelope, Exit, MAX_ATTEMPTS, Mailbox, Part, mailbox, supervise};
pub use world::{Check, FileWriter, Limits, MemoryStore, Priority, SpareJob, StateStore, Storage, World};
