//! Removes what no name, hold or running sandbox uses.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::Duration;

use bulkhead_store::remove_tree;

use crate::Store;
use crate::disk::names_in;
use crate::error::{Result, Step};
use crate::store::{DOWNLOADS, HOLDS, IMAGES, LAYERS, NAMES, TMP, configuration_in};

/// The start of a download is kept this long, for a later pull to resume.
const RESUMABLE: Duration = Duration::from_secs(7 * 24 * 3600);

impl Store {
    /// Removes all that is unused, unfinished downloads included. Returns false, and does
    /// nothing, while an image is being added: that collects when it ends.
    pub fn prune(&self) -> Result<bool> {
        self.alone(|| self.sweep(Duration::ZERO))
    }

    pub(crate) fn collect(&self) -> Result<bool> {
        self.alone(|| self.sweep(RESUMABLE))
    }

    /// Removes what killed processes left. The layers that they finished stay, for another try.
    pub(crate) fn tidy(&self) -> Result<bool> {
        self.alone(|| self.empty_tmp())
    }

    fn alone(&self, work: impl FnOnce() -> Result<()>) -> Result<bool> {
        if !self.exists()? {
            return Ok(true);
        }
        let lock = self.lock()?;
        let alone = is_free(&lock).step("lock the images")?;
        alone.then(work).transpose().map(|_| alone)
    }

    fn sweep(&self, keep_downloads: Duration) -> Result<()> {
        self.empty_tmp()?;
        let (names, holds) = (self.records(NAMES)?, self.records(HOLDS)?);
        let mut layers = BTreeSet::new();
        for id in names_in(&self.path(IMAGES))? {
            let folder = self.path(IMAGES).join(&id);
            let pin = File::open(&folder).step_on("open", &folder)?;
            let kept = names.iter().chain(&holds).any(|record| id == record.id.hex());
            if kept || !is_free(&pin).step_on("lock", &folder)? {
                layers.extend(configuration_in(&folder)?.rootfs.diff_ids);
            } else {
                self.discard(&folder)?;
            }
        }
        for name in names_in(&self.path(LAYERS))? {
            if !layers.iter().any(|layer| name == layer.hex()) {
                self.discard(&self.path(LAYERS).join(name))?;
            }
        }
        for name in names_in(&self.path(DOWNLOADS))? {
            let path = self.path(DOWNLOADS).join(name);
            let written =
                fs::metadata(&path).and_then(|it| it.modified()).step_on("read", &path)?;
            if written.elapsed().unwrap_or_default() >= keep_downloads {
                fs::remove_file(&path).step_on("remove", &path)?;
            }
        }
        Ok(())
    }

    /// It loses its name first, so that nobody finds half of it.
    fn discard(&self, folder: &Path) -> Result<()> {
        let trash = self.path(TMP).join("trash");
        fs::rename(folder, &trash).and_then(|()| remove_tree(&trash)).step_on("remove", folder)
    }

    fn empty_tmp(&self) -> Result<()> {
        names_in(&self.path(TMP))?.into_iter().try_for_each(|name| {
            let path = self.path(TMP).join(name);
            let removed = if path.is_dir() { remove_tree(&path) } else { fs::remove_file(&path) };
            removed.step_on("remove", &path)
        })
    }
}

/// Takes the exclusive lock, if nobody holds a shared one.
fn is_free(lock: &File) -> std::io::Result<bool> {
    match lock.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
