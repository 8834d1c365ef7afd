//! Which job a checkpoint belongs to. The file that says so is written before any other, so that it is known of an
//! unfinished checkpoint too.

use paramesh_messages::Result;
use serde::{Deserialize, Serialize};

use super::manifest::damaged;
use crate::Storage;

const VERSION: u32 = 1;
const OWNER_FILE: &str = "owner.json";
/// A job's name and a directory's name take far less.
const MAX_BYTES: u64 = 16 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    version: u32,
    pub job: String,
    /// The checkpoint that the job was given as its URL, if it was given one rather than a directory.
    pub follows: Option<String>,
}

impl Owner {
    pub fn new(job: &str, follows: Option<String>) -> Owner {
        Owner { version: VERSION, job: job.into(), follows }
    }

    pub async fn write(&self, storage: &dyn Storage, name: &str) -> Result<()> {
        let mut file = storage.create(&format!("{name}/{OWNER_FILE}"));
        file.write(serde_json::to_vec(self).expect("an owner is JSON").into()).await?;
        file.finish().await
    }

    /// `None` if checkpoint `name` has no such file.
    pub async fn read(storage: &dyn Storage, url: &str, name: &str) -> Result<Option<Owner>> {
        let path = format!("{name}/{OWNER_FILE}");
        let Some(size) = storage.size(&path).await? else { return Ok(None) };
        let bytes = if size == 0 { Default::default() } else { storage.read(&path, 0..size.min(MAX_BYTES)).await? };
        match serde_json::from_slice::<Owner>(&bytes) {
            Ok(owner) if owner.version == VERSION => Ok(Some(owner)),
            Ok(Owner { version, .. }) => {
                Err(damaged(url, &path, format!("it has version {version}, and this release reads version {VERSION}")))
            }
            Err(error) => Err(damaged(url, &path, format!("it is malformed or cut short ({error})"))),
        }
    }

    /// Whether a checkpoint with the owner `stored` is this one's to resume from and to remove. One that names no job is
    /// any job's. A job that was given one checkpoint as its URL has only those that it has saved after that one.
    pub(super) fn owns(&self, stored: Option<&Owner>) -> bool {
        let follows = stored.and_then(|stored| stored.follows.as_ref());
        stored.is_none_or(|stored| stored.job == self.job)
            && self.follows.as_ref().is_none_or(|own| Some(own) == follows)
    }
}
