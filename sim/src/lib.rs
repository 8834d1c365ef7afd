//! A simulated Paramesh cluster: the real actors, on a seeded network, storage and clock. One seed gives one run, in
//! any process, and a simulated minute takes milliseconds.
//!
//! Worker code is given an ordinary `paramesh::Job`. It must `.await` its calls, and never block on them.
//!
//! ```
//! use paramesh::Sgd;
//! use paramesh_sim::Sim;
//!
//! let weights = Sim::seed(7).servers(3).replicas(2).run(async |sim| {
//!     let job = sim.connect(0).await?;
//!     let table = job.table("weights").dim(1).optimizer(Sgd::new(1.0)).await?;
//!     table.push(&[1, 2, 3], &[0.5; 3]).await?;
//!     sim.crash("server-0");
//!     table.pull(&[1, 2, 3]).await
//! });
//! assert_eq!(weights, Ok(vec![-0.5; 3]));
//! ```

mod bounds;
mod faults;
mod moment;
mod nemesis;
mod network;
mod nodes;
mod oracles;
mod process;
mod random;
mod simulation;
mod storage;

pub use moment::{Moment, Sighting};
pub use network::Traffic;
pub use random::run_seed;
pub use simulation::{Report, Sim, SimBuilder};
pub use storage::StorageFault;

/// Every rare branch that a [`Report`] can count.
pub fn branches() -> impl Iterator<Item = String> {
    use paramesh_protocol::probe::Branch;
    Branch::ALL.iter().filter(|&&branch| branch != Branch::Panicked).map(|branch| format!("{branch:?}"))
}
