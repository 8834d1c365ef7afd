//! The rules of a shard, which is one thread of a server.
//!
//! A shard holds copies of some partitions. Each copy is a [`Replica`]: a [`Partition`] with the rows, and a log of the
//! writes that have yet to be applied to it. One copy of each partition is its [`Primary`], which numbers the writes,
//! sends them to the other copies and answers the workers. What the copies have to send is gathered in [`Outgoing`].

mod memory;
mod outgoing;
mod pace;
mod partition;
mod primary;
mod replica;

pub use memory::{Headroom, Reserved, ServerMemory, ShardMemory};
pub use outgoing::Outgoing;
pub use pace::{Pace, REST};
pub use partition::{Partition, ShardStore, SnapshotUse};
pub use primary::Primary;
pub use replica::{Replica, ReplicaRole};
