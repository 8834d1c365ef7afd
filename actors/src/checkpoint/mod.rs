//! The checkpoint format, which `docs/checkpoint-format.md` specifies, and the directory that holds checkpoints.

mod blocks;
mod directory;
mod manifest;
mod reader;

pub(crate) use blocks::BlockWriter;
pub use blocks::{Block, BlockKind};
pub(crate) use directory::{Directory, join};
pub use directory::{Location, locate};
pub use manifest::{Manifest, StoredTable};
pub use reader::{CheckpointReader, StoredRows};
