//! The rows of Paramesh: their memory, index, initializers and optimizers. No actors, no I/O.
//!
//! This crate is private to Paramesh and changes without notice. Depend on `paramesh` instead.

mod arena;
mod counter;
mod exact;
mod free_runs;
mod index;
mod init;
mod kernels;
mod lookups;
mod merge;
mod rows;

pub use arena::Arena;
pub use counter::Counter;
pub use exact::{Accumulator, ExactSum};
pub use index::Slot;
pub use init::Initializer;
pub use kernels::{Vectors, copy_row, first_non_finite, prefetch_row, provide_when_idle, share_one_heap, unrolled};
pub use lookups::{Lookups, Wanted};
pub use merge::merge;
pub use rows::{Rows, Writer, nearest, widen};
