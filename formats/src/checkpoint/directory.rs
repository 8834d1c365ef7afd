//! The directory at a checkpoint URL: naming new checkpoints, finding the newest, and pruning old ones. Entries that
//! are not named like a checkpoint are left alone, and so are the checkpoints of other jobs.

use std::collections::BTreeSet;
use std::rc::Rc;

use paramesh_messages::Result;

use super::manifest::{Manifest, fingerprint, manifest_path};
use super::owner::{NamedCheckpoint, Owner};
use crate::Storage;

pub fn join(url: &str, path: &str) -> String {
    format!("{}/{path}", url.trim_end_matches('/'))
}

/// Parses the sequence number from a name such as `checkpoint-00000012-9f3a51c0`. The random suffix keeps a new attempt
/// from colliding with the files of an earlier one.
pub(super) fn number_of(name: &str) -> Option<u64> {
    let (number, random) = name.strip_prefix("checkpoint-")?.split_once('-')?;
    number.parse().ok().filter(|_| random.len() == 8 && random.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Where one checkpoint is stored.
pub struct Location {
    pub storage: Rc<dyn Storage>,
    /// The URL of the directory that holds it.
    pub url: String,
    pub name: String,
    /// The job that saved it, if that is not the requesting job. This happens when the requesting job has no checkpoint
    /// of its own in the directory.
    pub other_job: Option<String>,
}

/// Finds the checkpoint that `url` names. If `url` is a directory of checkpoints, it finds the newest complete one.
///
/// If `job` is given, that job's checkpoints are preferred, and another job's is chosen only if it has none. If
/// `is_resuming` and `url` names one checkpoint, the newest that the job has since saved to that URL is chosen instead,
/// if there is one.
pub async fn locate(
    open: impl Fn(&str) -> Result<Rc<dyn Storage>>,
    url: &str,
    job: Option<&str>,
    is_resuming: bool,
) -> Result<Option<Location>> {
    let mut directory = Directory::open(open, url).await?;
    let mut found = None;
    if directory.named.is_none() || is_resuming {
        match directory.list().await {
            // Someone who may read one checkpoint need not be allowed to list its neighbours, and can have saved none there.
            Err(error) if directory.named.is_some() => tracing::warn!("not looking for later checkpoints: {error}"),
            listed => listed?,
        }
        found = directory.newest(job).await?;
    }
    let Directory { storage, url, named, .. } = directory;
    let found = found.or(named.map(|named| (named.name, None)));
    Ok(found.map(|(name, other_job)| Location { storage, url, name, other_job }))
}

pub struct Directory {
    pub storage: Rc<dyn Storage>,
    pub url: String,
    /// If the user's URL named a single checkpoint, its name. New checkpoints are then saved next to it.
    named: Option<NamedCheckpoint>,
    /// The names of its checkpoints at the last listing, oldest first, including incomplete ones.
    names: Vec<String>,
    /// Its other directories, which may be checkpoints that a user has renamed.
    other_names: Vec<String>,
}

impl Directory {
    /// Opens the directory at `url`. If `url` names one checkpoint, it opens the parent directory, which also holds
    /// that checkpoint's bases.
    pub async fn open(open: impl Fn(&str) -> Result<Rc<dyn Storage>>, url: &str) -> Result<Directory> {
        let (url, storage) = (url.trim_end_matches('/'), open(url)?);
        let has_such_a_name = url.rsplit_once('/').is_some_and(|(_, name)| number_of(name).is_some());
        let fingerprint = fingerprint(&*storage).await?;
        // A copy that was interrupted may have no manifest. It must fail to load, and not pass for an empty directory.
        if !has_such_a_name && fingerprint.is_none() && !matches!(Owner::read(&*storage, url, "").await, Ok(Some(_))) {
            return Ok(Directory { storage, url: url.into(), named: None, names: Vec::new(), other_names: Vec::new() });
        }
        let target = storage.link_target("").await?;
        let (parent, name) = match target.as_deref().unwrap_or(url).rsplit_once('/') {
            Some(("", name)) => ("/", name),
            // The root of a bucket has no parent, so a checkpoint there gets an empty name.
            Some((parent, name)) if !parent.ends_with('/') => (parent, name),
            _ => (url, ""),
        };
        Ok(Directory {
            storage: open(parent)?,
            url: parent.into(),
            named: Some(NamedCheckpoint { name: name.into(), fingerprint }),
            names: Vec::new(),
            other_names: Vec::new(),
        })
    }

    pub async fn list(&mut self) -> Result<()> {
        (self.names, self.other_names) =
            self.storage.directories().await?.into_iter().partition(|name| number_of(name).is_some());
        self.names.sort_by_key(|name| (number_of(name), name.clone()));
        Ok(())
    }

    /// The owner record to write into the checkpoints that `job` saves here.
    pub fn owner(&self, job: &str) -> Owner {
        Owner::new(job, self.named.clone())
    }

    pub fn next_name(&self, random: u64) -> String {
        let last = self.names.last().and_then(|name| number_of(name)).unwrap_or(0);
        format!("checkpoint-{:08}-{:08x}", last.saturating_add(1), random as u32)
    }

    async fn is_complete(&self, name: &str) -> Result<bool> {
        Ok(self.storage.size(&manifest_path(name)).await?.is_some())
    }

    /// Returns the name of the newest complete checkpoint for `job` and, if another job saved it, that job's name.
    async fn newest(&self, job: Option<&str>) -> Result<Option<(String, Option<String>)>> {
        let (url, mut foreign) = (&self.url, None::<(&String, Option<String>)>);
        for name in self.names.iter().rev() {
            if !self.is_complete(name).await? {
                continue;
            }
            let Some(job) = job else { return Ok(Some((name.clone(), None))) };
            let stored = Owner::read(&*self.storage, url, name).await?;
            if self.owner(job).owns(stored.as_ref()) {
                if let Some((newer, Some(other))) = &foreign {
                    tracing::warn!(
                        "passing over {}, which belongs to job {other:?}, for this job's own {name}",
                        join(url, newer)
                    );
                }
                return Ok(Some((name.clone(), None)));
            }
            foreign = foreign.or(self.named.is_none().then(|| (name, stored.map(|stored| stored.job))));
        }
        Ok(foreign.map(|(name, other)| (name.clone(), other)))
    }

    /// Removes `job`'s incomplete checkpoints. If `keep` is given, it also removes the complete ones, except the newest
    /// `keep` and their bases. `newest` is the checkpoint that the job has just saved, or is about to. Returns the name of another job
    /// that saves here, if it finds one.
    pub async fn prune(&self, job: &str, newest: &str, keep: Option<usize>) -> Result<Option<String>> {
        let (mut kept, mut needed, mut other_job) = (0, BTreeSet::new(), None);
        // A checkpoint that a user has renamed is theirs to remove, and needs its bases until then.
        for name in self.other_names.iter().filter(|_| keep.is_some()) {
            needed.extend(
                Manifest::read(&*self.storage, &self.url, name).await.into_iter().flat_map(|manifest| manifest.bases),
            );
        }
        // Go from newest to oldest, so that a delta is always removed before its base.
        for (age, name) in self.names.iter().rev().enumerate() {
            let Ok(is_complete) = self.is_complete(name).await else { continue };
            // If all complete checkpoints are kept, read only the newest two, which is enough to notice another job.
            if is_complete && keep.is_none() && age > 1 {
                continue;
            }
            // A checkpoint whose owner cannot be read may belong to another job, so leave it.
            let Ok(stored) = Owner::read(&*self.storage, &self.url, name).await else { continue };
            // Another job may have just created this directory, and not yet written its owner file.
            let may_be_starting = stored.is_none() && !is_complete && number_of(name) >= number_of(newest);
            if may_be_starting || !self.owner(job).owns(stored.as_ref()) {
                other_job = other_job.or(stored.map(|stored| stored.job).filter(|other| other != job));
                continue;
            }
            // Removing files through a link would destroy a checkpoint that is kept elsewhere.
            if self.storage.link_target(name).await?.is_some() {
                continue;
            }
            if is_complete {
                let Some(keep) = keep else { continue };
                if kept < keep {
                    kept += 1;
                    needed.extend(Manifest::read(&*self.storage, &self.url, name).await?.bases);
                    continue;
                }
                if needed.contains(name) {
                    continue;
                }
                self.storage.remove_file(&manifest_path(name)).await?;
            }
            self.storage.remove_directory(name).await?;
        }
        Ok(other_job)
    }
}
