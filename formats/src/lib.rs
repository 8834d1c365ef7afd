//! The checkpoint files of Paramesh, and how they are read and written. This crate builds on `paramesh-messages` and
//! `paramesh-tables`. It needs no running cluster, and all its I/O goes through the [`Storage`] trait.
//!
//! Start with `docs/checkpoint-format.md`, then [`checkpoint::Manifest`] and [`checkpoint::CheckpointReader`].
//!
//! This crate is private to Paramesh and changes without notice. Depend on `paramesh` instead.

pub mod checkpoint;
mod storage;

pub use storage::{Check, FileStat, FileWriter, Storage};
