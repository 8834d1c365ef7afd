//! The rows of Paramesh: their memory, index, initializers and optimizers. No actors, no I/O.
//!
//! This crate is private to Paramesh and changes without notice. Depend on `paramesh` instead.

mod arena;
mod index;
mod init;
mod kernels;
mod merge;
mod rows;

pub use arena::{Address, Arena};
pub use init::Initializer;
pub use kernels::{Vectors, copy_row, first_non_finite, prefetch_row};
pub use merge::merge;
pub use rows::{Row, Rows};
