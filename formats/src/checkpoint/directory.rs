//! The directory at a checkpoint URL: naming new checkpoints, finding the newest, and pruning old ones.
//! Whatever in it is not named like a checkpoint is left alone, and so are the checkpoints of other jobs.

use std::collections::BTreeSet;
use std::rc::Rc;

use paramesh_messages::Result;

use super::manifest::{Manifest, is_checkpoint, manifest_path};
use super::owner::Owner;
use crate::Storage;

pub fn join(url: &str, path: &str) -> String {
    format!("{}/{path}", url.trim_end_matches('/'))
}

/// The number in `checkpoint-00000012-9f3a51c0`. The random part keeps a new attempt clear of an earlier one's files.
pub(super) fn number_of(name: &str) -> Option<u64> {
    let (number, random) = name.strip_prefix("checkpoint-")?.split_once('-')?;
    number.parse().ok().filter(|_| random.len() == 8 && random.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// One checkpoint.
pub struct Location {
    pub storage: Rc<dyn Storage>,
    /// The URL of the directory that holds it.
    pub url: String,
    pub name: String,
    /// The job that saved it, if it was chosen for another job that has no checkpoint of its own there.
    pub other_job: Option<String>,
}

/// The checkpoint that `url` names or, if it names a directory of them, the newest complete one.
///
/// A `job` gets the newest of its own, and another job's only if it has none. If it `is_resuming` from a URL that names
/// one checkpoint, it gets the newest that it has saved to that URL since.
pub async fn locate(
    open: impl Fn(&str) -> Result<Rc<dyn Storage>>,
    url: &str,
    job: Option<&str>,
    is_resuming: bool,
) -> Result<Option<Location>> {
    let mut directory = Directory::open(open, url).await?;
    let mut found = None;
    if directory.named.is_none() || is_resuming {
        directory.list().await?;
        found = directory.newest(job).await?;
    }
    let Directory { storage, url, named, .. } = directory;
    let found = found.or(named.map(|name| (name, None)));
    Ok(found.map(|(name, other_job)| Location { storage, url, name, other_job }))
}

pub struct Directory {
    pub storage: Rc<dyn Storage>,
    pub url: String,
    /// The checkpoint in it that the user's URL named, if it named one. New checkpoints then go beside that one.
    named: Option<String>,
    /// Its checkpoints as of the last listing, complete or not, the oldest first.
    names: Vec<String>,
}

impl Directory {
    /// The directory at `url` or, if `url` names one checkpoint, the directory that holds it and its bases.
    pub async fn open(open: impl Fn(&str) -> Result<Rc<dyn Storage>>, url: &str) -> Result<Directory> {
        let (url, storage) = (url.trim_end_matches('/'), open(url)?);
        let has_such_a_name = url.rsplit_once('/').is_some_and(|(_, name)| number_of(name).is_some());
        if !has_such_a_name && !is_checkpoint(&*storage).await? {
            return Ok(Directory { storage, url: url.into(), named: None, names: Vec::new() });
        }
        let target = storage.link_target().await?;
        let (parent, name) = match target.as_deref().unwrap_or(url).rsplit_once('/') {
            Some(("", name)) => ("/", name),
            // The top of a bucket has no parent, and is a checkpoint with no name.
            Some((parent, name)) if !parent.ends_with('/') => (parent, name),
            _ => (url, ""),
        };
        Ok(Directory { storage: open(parent)?, url: parent.into(), named: Some(name.into()), names: Vec::new() })
    }

    pub async fn list(&mut self) -> Result<()> {
        self.names = self.storage.directories().await?;
        self.names.retain(|name| number_of(name).is_some());
        self.names.sort_by_key(|name| (number_of(name), name.clone()));
        Ok(())
    }

    /// What the checkpoints that `job` saves here are marked with.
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

    /// The newest complete checkpoint for `job`, and the job that saved it if that is another.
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
                        "passing over {}, which is of job {other:?}, for this job's own {name}",
                        join(url, newer)
                    );
                }
                return Ok(Some((name.clone(), None)));
            }
            foreign = foreign.or(self.named.is_none().then(|| (name, stored.map(|stored| stored.job))));
        }
        Ok(foreign.map(|(name, other)| (name.clone(), other)))
    }

    /// Removes those of `job`'s checkpoints that were never completed and, with `keep`, all but that many and their
    /// bases. `newest` is the one that it has just saved. Returns the name of another job that saves here, if it sees one.
    pub async fn prune(&self, job: &str, newest: &str, keep: Option<usize>) -> Result<Option<String>> {
        let (mut kept, mut needed, mut other_job) = (0, BTreeSet::new(), None);
        // The newest go first, so that a checkpoint is never left without its base.
        for (age, name) in self.names.iter().rev().enumerate() {
            let is_complete = self.is_complete(name).await?;
            // Where none is to be removed, only the last few are read, which is enough to notice another job.
            if is_complete && keep.is_none() && age > 1 {
                continue;
            }
            // One whose owner cannot be read may be anybody's.
            let Ok(stored) = Owner::read(&*self.storage, &self.url, name).await else { continue };
            // Another job may have made its directory, and be about to write its name there.
            let may_be_starting = stored.is_none() && !is_complete && number_of(name) >= number_of(newest);
            if may_be_starting || !self.owner(job).owns(stored.as_ref()) {
                other_job = other_job.or(stored.map(|stored| stored.job).filter(|other| other != job));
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
