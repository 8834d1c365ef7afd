//! The file `owner.json`, which records the job that a checkpoint belongs to. It is written before any other file, so
//! that the owner of an incomplete checkpoint is known too.

use paramesh_messages::Result;
use serde::{Deserialize, Serialize};

use super::manifest::damaged;
use crate::Storage;

const VERSION: u32 = 1;
const OWNER_FILE: &str = "owner.json";
/// The most that is read of an owner file. A valid one holds only two names, and is far smaller.
const MAX_BYTES: u64 = 16 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    version: u32,
    pub job: String,
    /// If the job's checkpoint URL named a single checkpoint instead of a directory, that checkpoint's name.
    pub follows: Option<NamedCheckpoint>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedCheckpoint {
    pub name: String,
    /// It changes if another checkpoint is given that name. It is `None` if the checkpoint is gone or incomplete.
    pub fingerprint: Option<u32>,
}

impl Owner {
    pub fn new(job: &str, follows: Option<NamedCheckpoint>) -> Owner {
        Owner { version: VERSION, job: job.into(), follows }
    }

    pub async fn write(&self, storage: &dyn Storage, name: &str) -> Result<()> {
        let mut file = storage.create(&format!("{name}/{OWNER_FILE}"));
        file.write(serde_json::to_vec(self).expect("an owner is JSON").into()).await?;
        file.finish().await
    }

    /// Reads the owner of the checkpoint `name`. Returns `None` if it has no owner file.
    pub async fn read(storage: &dyn Storage, url: &str, name: &str) -> Result<Option<Owner>> {
        let path = if name.is_empty() { OWNER_FILE.into() } else { format!("{name}/{OWNER_FILE}") };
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

    /// Whether this owner may resume from and remove a checkpoint whose owner record is `stored`. A checkpoint with no
    /// record belongs to any job. But if this job's URL named a single checkpoint, it owns only those that it saved as
    /// successors of that one.
    pub(super) fn owns(&self, stored: Option<&Owner>) -> bool {
        let follows = stored.and_then(|stored| stored.follows.as_ref());
        stored.is_none_or(|stored| stored.job == self.job)
            && self.follows.as_ref().is_none_or(|own| {
                follows.is_some_and(|other| other == own || other.name == own.name && own.fingerprint.is_none())
            })
    }
}
