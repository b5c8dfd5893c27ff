//! Volumes: named folders that any number of sandboxes can be given.

use std::fs::File;
use std::path::PathBuf;

use crate::error::{Error, Result, Step, checked};
use crate::layers::Store;

/// The folder that is mounted, in a volume of this format.
const FILES: &str = "files.1";

/// Keeps a volume from being removed.
#[derive(Debug)]
pub struct VolumeInUse {
    /// The folder with its files.
    pub path: PathBuf,
    _lock: File,
}

impl Store {
    /// The names of the volumes.
    pub fn volumes(&self) -> Result<Vec<String>> {
        self.names("volumes")
    }

    /// The folder with a volume's files, which need not exist.
    pub fn volume_files(&self, name: &str) -> Result<PathBuf> {
        Ok(self.path().join("volumes").join(checked(name)?).join(FILES))
    }

    /// Opens a volume, which is made if there is none.
    pub fn volume(&self, name: &str) -> Result<VolumeInUse> {
        let _shared = self.lock(File::lock_shared)?;
        let path = self.make(self.volume_files(name)?)?;
        let lock = File::open(path.with_file_name("")).and_then(|it| it.lock_shared().map(|()| it));
        Ok(VolumeInUse { _lock: lock.step_on("use", &path)?, path })
    }

    /// Removes a volume with its files, unless it is open.
    pub fn remove_volume(&self, name: &str) -> Result<()> {
        let folder = self.path().join("volumes").join(checked(name)?);
        let exclusive = self.lock(File::lock)?;
        let lock = File::open(&folder).map_err(|_| {
            Error::Refused(format!("there is no volume {name}; `bulkhead volume ls` lists them"))
        })?;
        lock.try_lock()
            .map_err(|_| Error::Refused(format!("a running sandbox uses the volume {name}")))?;
        self.throw_away(&folder)?;
        drop((lock, exclusive));
        self.collect()
    }
}
