//! The actors of Paramesh. They drive the state machines of `paramesh-protocol`: each hands its machines the messages
//! that arrive, and carries out what they decide.
//!
//! The actors use no sockets, files, threads or wall clock of their own. Those come through [`World`], which is
//! implemented once in `paramesh-runtime` and once in the simulator.
//!
//! This crate is private to Paramesh and changes without notice. Depend on `paramesh` instead.

mod activity;
pub mod agent;
mod control_handle;
mod link;
pub mod manager;

mod peers;

pub mod scheduler;
pub mod shard;
mod supervision;
pub mod worker;
mod world;

pub use activity::Activity;
pub use agent::NodeAgent;
pub use control_handle::{ControlHandle, unexpected};
pub use link::{Closure, Event, Inbox, Link, Outbox};
pub use manager::NodeManager;
pub use scheduler::Scheduler;
pub use shard::ParameterShard;
pub use supervision::{Crash, Envelope, Exit, MAX_ATTEMPTS, Mailbox, SupervisedActor, mailbox, supervise};
pub use worker::WorkerClient;
pub use world::{Caller, MemoryStore, Priority, SpareJob, StateStore, World};
