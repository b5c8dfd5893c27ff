//! Snapshots: named lists of finished layers.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, Step, checked};
use crate::layers::{Pins, Stacks, Store};
use crate::record;

/// A sandbox's files at one moment. It holds no grant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Its layers.
    #[serde(flatten)]
    pub stacks: Stacks,
    /// The sandbox that it was taken of.
    pub sandbox: String,
    /// When, in seconds since 1970.
    pub taken: u64,
    /// Whether that sandbox had reached a private host, whose data its files may hold.
    pub private: bool,
}

impl Snapshot {
    /// One that is taken now.
    pub fn new(sandbox: &str, stacks: Stacks, private: bool) -> Self {
        let taken = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { stacks, sandbox: sandbox.into(), taken, private }
    }
}

impl Store {
    pub(crate) fn snapshot_file(&self, name: &str) -> Result<PathBuf> {
        Ok(self.path().join("snapshots").join(format!("{}.json", checked(name)?)))
    }

    /// The names of the snapshots.
    pub fn snapshot_names(&self) -> Result<Vec<String>> {
        let files = self.names("snapshots")?;
        Ok(files.iter().filter_map(|file| file.strip_suffix(".json")).map(String::from).collect())
    }

    /// Reads a snapshot, and pins its layers.
    pub fn snapshot(&self, name: &str, pins: &mut Pins) -> Result<Snapshot> {
        let snapshot: Snapshot =
            record::read(&self.snapshot_file(name)?)?.ok_or_else(|| missing(name))?;
        self.pin(&snapshot.stacks, pins).map(|()| snapshot)
    }

    /// Refuses a name that [`Store::add_snapshot`] would refuse, before any work is done.
    pub fn check_snapshot_name(&self, name: &str, replace: bool) -> Result<()> {
        if self.snapshot_file(name)?.exists() && !replace {
            return Err(Error::Refused(format!(
                "there is a snapshot {name} already; choose another name, or add --force to replace it"
            )));
        }
        Ok(())
    }

    /// Records a snapshot, whose layers must be pinned or a sandbox's.
    pub fn add_snapshot(&self, name: &str, snapshot: &Snapshot, replace: bool) -> Result<()> {
        let _exclusive = self.lock(File::lock)?;
        self.check_snapshot_name(name, replace)?;
        self.make("snapshots")?;
        record::write_durably(&self.snapshot_file(name)?, snapshot)
    }

    /// Removes a snapshot, and the layers that only it used.
    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        let path = self.snapshot_file(name)?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(missing(name)),
            removed => removed.step_on("remove", &path).and_then(|()| self.collect()),
        }
    }
}

fn missing(name: &str) -> Error {
    Error::Refused(format!("there is no snapshot {name}; `bulkhead snapshots ls` lists them"))
}
