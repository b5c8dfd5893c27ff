//! Volumes: named folders that any number of sandboxes can be given.

use std::fs::File;
use std::path::{Path, PathBuf};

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

    /// Opens a volume, which is made if there is none.
    pub fn volume(&self, name: &str) -> Result<VolumeInUse> {
        let folder = Path::new("volumes").join(checked(name)?);
        let _shared = self.lock(File::lock_shared)?;
        let path = self.make(folder.join(FILES))?;
        let lock = File::open(self.path().join(folder)).and_then(|it| it.lock_shared().map(|()| it));
        Ok(VolumeInUse { _lock: lock.step_on("use", &path)?, path })
    }

    /// Removes a volume with its files, unless it is open.
    pub fn remove_volume(&self, name: &str) -> Result<()> {
        let folder = self.path().join("volumes").join(checked(name)?);
        let exclusive = self.lock(File::lock)?;
        let lock = File::open(&folder).map_err(|_| {
            Error::Refused(format!("there is no volume {name}; `bulkhead volume ls` lists them"))
        })?;
        lock.try_lock().map_err(|_| Error::Refused(format!("a running sandbox uses the volume {name}")))?;
        self.throw_away(&folder)?;
        drop((lock, exclusive));
        self.collect()
    }
}
