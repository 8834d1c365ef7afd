//! The directory at a checkpoint URL: naming new checkpoints, finding the newest, and pruning old ones.
//! Whatever in it is not named like a checkpoint is left alone.

use std::collections::BTreeSet;
use std::rc::Rc;

use paramesh_messages::Result;

use super::manifest::{Manifest, manifest_path};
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
    /// Of the directory.
    pub url: String,
    pub name: String,
}

/// The checkpoint that `url` names or, if it names a directory of them, the newest complete one.
pub async fn locate(open: impl Fn(&str) -> Result<Rc<dyn Storage>>, url: &str) -> Result<Option<Location>> {
    if let Some((url, name)) = url.trim_end_matches('/').rsplit_once('/').filter(|(_, name)| number_of(name).is_some())
    {
        return Ok(Some(Location { storage: open(url)?, url: url.into(), name: name.into() }));
    }
    let Directory { storage, url, names } = Directory::list(open(url)?, url).await?;
    for name in names.into_iter().rev() {
        if storage.size(&manifest_path(&name)).await?.is_some() {
            return Ok(Some(Location { storage, url, name }));
        }
    }
    Ok(None)
}

pub struct Directory {
    pub storage: Rc<dyn Storage>,
    url: String,
    /// Complete or not, oldest first.
    names: Vec<String>,
}

impl Directory {
    pub async fn list(storage: Rc<dyn Storage>, url: &str) -> Result<Directory> {
        let mut names = storage.directories().await?;
        names.retain(|name| number_of(name).is_some());
        names.sort_by_key(|name| (number_of(name), name.clone()));
        Ok(Directory { storage, url: url.into(), names })
    }

    pub fn next_name(&self, random: u64) -> String {
        let last = self.names.last().and_then(|name| number_of(name)).unwrap_or(0);
        format!("checkpoint-{:08}-{:08x}", last + 1, random as u32)
    }

    /// Whether checkpoint `name` has its manifest, and all its files at their sizes.
    pub async fn is_whole(&self, name: &str) -> bool {
        let Ok(manifest) = Manifest::read(&*self.storage, &self.url, name).await else { return false };
        for file in &manifest.files {
            if self.storage.size(&format!("{name}/{}", file.name)).await != Ok(Some(file.bytes)) {
                return false;
            }
        }
        true
    }

    /// Removes the checkpoints that were never completed and, with `keep`, all but that many and their bases.
    pub async fn prune(&self, keep: Option<usize>) -> Result<()> {
        let (mut kept, mut needed) = (0, BTreeSet::new());
        // Newest first, so that a checkpoint is never left without its base.
        for name in self.names.iter().rev() {
            if self.storage.size(&manifest_path(name)).await?.is_some() {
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
        Ok(())
    }
}
