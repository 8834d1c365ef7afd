//! The manifest, which describes a checkpoint. It is written last, so a checkpoint is complete once it has one.

use std::collections::{BTreeMap, BTreeSet};

use paramesh_messages::{
    CheckpointInfo, Declaration, Error, FileEntry, MAX_PARTITIONS, Member, Rank, Result, Step, TableId,
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::directory::{join, number_of};
use crate::Storage;

const FORMAT: &str = "paramesh-checkpoint";
const VERSION: u32 = 1;
/// Stored steps and update counts must be below this, so that incrementing them after a load cannot overflow.
pub(super) const COUNT_LIMIT: u64 = 1 << 62;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub step: Step,
    pub partitions: u32,
    /// The checkpoints that this one is a delta on, oldest first.
    pub bases: Vec<String>,
    pub tables: Vec<StoredTable>,
    pub files: Vec<FileEntry>,
    pub states: BTreeMap<Rank, String>,
    pub leases: Vec<StoredLeaseSet>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredTable {
    /// The id that the checkpoint's blocks use for this table.
    pub id: TableId,
    /// The hash salt of the index that the rows were saved from. They are stored in that index's order, so they load
    /// fastest into an index with the same salt.
    pub salt: u64,
    pub declared: Declaration,
}

/// The progress of one set of data leases. The pieces below `next` are done, except those in `returned`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StoredLeaseSet {
    pub name: String,
    pub count: u64,
    pub next: u64,
    pub returned: Vec<u64>,
    /// Always empty, as is `resting`. Version 1 of the format has both fields.
    pub held: Vec<(Member, u64)>,
    #[serde(default)]
    pub resting: Vec<Member>,
    /// The highest worker clock at which a piece was completed.
    #[serde(default)]
    pub clock: Step,
}

/// The outer JSON object of `manifest.json`. The checksum covers the exact text of `checkpoint` in the file.
#[derive(Serialize, Deserialize)]
struct ManifestEnvelope<'a> {
    format: &'a str,
    version: u32,
    crc32: u32,
    #[serde(borrow)]
    checkpoint: &'a RawValue,
}

/// If the directory of `storage` is itself a complete checkpoint, whatever it is called, returns a number that tells it from
/// other checkpoints. Another program's `manifest.json` does not make it one.
pub(super) async fn fingerprint(storage: &dyn Storage) -> Result<Option<u32>> {
    let Some(size @ 1..) = storage.size("manifest.json").await? else { return Ok(None) };
    // The start has the checksum of the rest.
    let start = storage.read("manifest.json", 0..size.min(256)).await?;
    Ok(String::from_utf8_lossy(&start).contains(FORMAT).then(|| crc32fast::hash(&start)))
}

pub fn manifest_path(name: &str) -> String {
    format!("{name}/manifest.json")
}

pub fn damaged(url: &str, path: &str, problem: impl std::fmt::Display) -> Error {
    Error::Refused(format!("cannot load {}: {problem}", join(url, path)))
}

impl Manifest {
    pub async fn write(&self, storage: &dyn Storage, name: &str) -> Result<()> {
        let text = serde_json::to_string_pretty(self).and_then(RawValue::from_string).expect("a manifest is JSON");
        let sealed = ManifestEnvelope {
            format: FORMAT,
            version: VERSION,
            crc32: crc32fast::hash(text.get().as_bytes()),
            checkpoint: &text,
        };
        let mut file = storage.create(&manifest_path(name));
        file.write(serde_json::to_vec(&sealed).expect("a manifest is JSON").into()).await?;
        file.finish().await
    }

    pub async fn read(storage: &dyn Storage, url: &str, name: &str) -> Result<Manifest> {
        let path = manifest_path(name);
        let size = storage.size(&path).await?.ok_or_else(|| damaged(url, &path, "it is missing"))?;
        let bytes = if size == 0 { Default::default() } else { storage.read(&path, 0..size).await? };
        Manifest::parse(&bytes).map_err(|problem| damaged(url, &path, problem))
    }

    fn parse(bytes: &[u8]) -> Result<Manifest, String> {
        let malformed = |error: serde_json::Error| format!("it is malformed or cut short ({error})");
        let sealed: ManifestEnvelope<'_> = serde_json::from_slice(bytes).map_err(malformed)?;
        if (sealed.format, sealed.version) != (FORMAT, VERSION) {
            return Err(format!(
                "it is {} version {}, and this release reads version {VERSION}",
                sealed.format, sealed.version
            ));
        }
        if crc32fast::hash(sealed.checkpoint.get().as_bytes()) != sealed.crc32 {
            return Err("its checksum does not match".into());
        }
        let manifest: Manifest = serde_json::from_str(sealed.checkpoint.get()).map_err(malformed)?;
        manifest.tables.iter().try_for_each(|table| table.declared.check()).map_err(|error| error.to_string())?;
        let sound = (1..=MAX_PARTITIONS).contains(&(manifest.partitions as usize))
            && manifest.step < COUNT_LIMIT
            && BTreeSet::from_iter(manifest.tables.iter().map(|table| table.id)).len() == manifest.tables.len()
            && manifest.bases.iter().all(|base| number_of(base).is_some())
            && manifest.files.iter().all(|file| !file.name.contains('/') && file.index_offset < file.bytes);
        if sound { Ok(manifest) } else { Err("its step, partitions, tables, bases or files are out of range".into()) }
    }

    /// The size of this checkpoint's own files, excluding those of its bases.
    pub fn bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| file.bytes.saturating_add(sum))
    }

    pub fn info(&self, url: &str, name: &str) -> CheckpointInfo {
        let bytes = self.bytes();
        CheckpointInfo { url: join(url, name), step: self.step, bytes, states: self.states.clone(), other_job: None }
    }
}
