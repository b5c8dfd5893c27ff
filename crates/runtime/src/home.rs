//! Where Bulkhead keeps its own state.

use std::env;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use bulkhead_audit::Store;

/// The folder that holds Bulkhead's state. No sandbox can reach it.
#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    /// `$BULKHEAD_HOME`, else `bulkhead` in the XDG state folder. `None` when the caller has
    /// neither those variables nor a home.
    pub fn find() -> Option<Self> {
        match env::var_os("BULKHEAD_HOME").filter(|value| !value.is_empty()) {
            Some(own) => path::absolute(own).ok().map(Self),
            None => Self::standard(),
        }
    }

    /// Another folder, at an absolute path.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The folder that is used when `$BULKHEAD_HOME` is not set.
    pub fn standard() -> Option<Self> {
        let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|p| p.is_absolute());
        let state =
            absolute("XDG_STATE_HOME").or_else(|| Some(absolute("HOME")?.join(".local/state")));
        state.map(|state| Self(state.join("bulkhead")))
    }

    /// The folder, which may not exist yet.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The audit logs.
    pub fn audit(&self) -> Store {
        Store::at(self.0.join(Store::FOLDER))
    }

    /// Long-lived sandboxes, snapshots and volumes.
    pub fn store(&self) -> bulkhead_store::Store {
        bulkhead_store::Store::at(self.0.join(bulkhead_store::Store::FOLDER))
    }

    /// The container images.
    pub fn images(&self) -> bulkhead_image::Store {
        bulkhead_image::Store::at(self.0.join(bulkhead_image::Store::FOLDER))
    }

    /// Creates `folder` beneath it, private to the caller.
    pub fn create(&self, folder: &str) -> io::Result<PathBuf> {
        let path = self.0.join(folder);
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        Ok(path)
    }
}
