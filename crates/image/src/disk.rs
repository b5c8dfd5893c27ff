//! Small steps on the store's own files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_store::remove_tree;
use rustix::fs::syncfs;

use crate::error::{Result, Step};

/// A folder for unfinished work, which is removed when this is dropped.
#[derive(Debug)]
pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub fn new(parent: &Path) -> Result<Self> {
        let made = tempfile::Builder::new().prefix("work-").tempdir_in(parent);
        Ok(Self(made.step_on("create a folder in", parent)?.keep()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Gives it a lasting name, once all that it holds is on the disk. Names are digests, so if
    /// the name is taken, it is by the same content.
    pub fn publish(self, target: &Path) -> Result<()> {
        File::open(&self.0).and_then(|own| Ok(syncfs(own)?)).step_on("write", target)?;
        match fs::rename(&self.0, target) {
            Err(_) if target.is_dir() => Ok(()),
            moved => moved.and_then(|()| sync_parent(target)).step_on("create", target),
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What is left is collected later.
        _ = remove_tree(&self.0);
    }
}

pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// `None` where there is no such file.
pub(crate) fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The names in a folder, in order. One that does not exist has none.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<OsString>> {
    let list = || {
        let entries = if_present(fs::read_dir(folder))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()
    };
    let mut names = list().step_on("list", folder)?;
    names.sort();
    Ok(names)
}

/// Whether `file` is still what `path` names. It may have been removed while we waited to lock it.
pub(crate) fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let own = file.metadata()?.ino();
    Ok(if_present(fs::metadata(path))?.is_some_and(|named| named.ino() == own))
}
