mod leases;
pub mod planner;
mod roster;
mod state;

pub use leases::Leases;
pub use roster::{MAX_NODES, Node, Roster, Standing};
pub use state::*;
