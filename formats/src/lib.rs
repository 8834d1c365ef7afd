//! The files that Paramesh stores, and how they are read and written. Nothing here needs a cluster, and all I/O goes
//! through the [`Storage`] trait.
//!
//! This crate is private to Paramesh and changes without notice. Depend on `paramesh` instead.

pub mod checkpoint;
mod storage;

pub use storage::{Check, FileStat, FileWriter, Storage};
