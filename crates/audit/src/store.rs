//! The folder of logs.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};

use crate::key::Key;
use crate::{Limits, Log, PublicKey, Verifier, log};

const LIMITS_VERSION: u32 = 1;
const PRUNE_EVERY: Duration = Duration::from_hours(1);

/// Logs, the key that seals them, and their limits.
#[derive(Clone, Debug)]
pub struct Store(PathBuf);

/// One log, named `NAME@STARTED-RANDOM.jsonl`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Entry {
    /// Tells it from all others, and sorts by the start.
    pub id: String,
    /// Its sandbox's name.
    pub name: String,
    /// Its file.
    pub path: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct StoredLimits {
    version: u32,
    #[serde(flatten)]
    limits: Limits,
}

impl Entry {
    /// The log at a path, if the file has a log's name.
    pub fn at(path: impl Into<PathBuf>) -> Option<Self> {
        let path = path.into();
        let (name, id) = path.file_name()?.to_str()?.strip_suffix(".jsonl")?.split_once('@')?;
        (!name.starts_with('.')).then(|| Self {
            id: id.into(),
            name: name.into(),
            path: path.clone(),
        })
    }

    /// Whether its sandbox's supervisor is alive.
    pub fn is_running(&self) -> bool {
        is_held(&self.path)
    }
}

fn is_held(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

impl Store {
    /// Its place in Bulkhead's state.
    pub const FOLDER: &str = "audit";

    /// The store in a folder, which need not exist yet.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    fn key(&self) -> io::Result<Key> {
        Key::load(&self.0.join("key.json"))
    }

    fn prepare(&self) -> io::Result<Key> {
        match self.key() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                make_folder(&self.0)?;
                Key::create(&self.0.join("key.json")).and_then(|()| self.key())
            }
            loaded => loaded,
        }
    }

    /// Starts a log for a sandbox. `name` is a plan's, and so safe in a file name.
    pub fn create(&self, name: &str) -> io::Result<Log> {
        if name.contains(['/', '@']) || name.starts_with('.') {
            return Err(io::Error::other("a name cannot hold `/` or `@`, or start with a dot"));
        }
        let random =
            generate::<[u8; 4]>(&SystemRandom::new()).map_err(|_| ErrorKind::Unsupported)?;
        let started = log::now().replace(['-', ':'], "");
        let file_name =
            format!("{name}@{started}-{:08x}.jsonl", u32::from_be_bytes(random.expose()));
        let limit = self.limits()?.each_bytes.unwrap_or(u64::MAX);
        let create = || Log::create(&self.logs(), file_name.clone(), self.prepare()?, limit);
        match create() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                make_folder(&self.logs()).and_then(|()| create())
            }
            made => made,
        }
    }

    /// Every log, oldest first.
    pub fn list(&self) -> io::Result<Vec<Entry>> {
        let mut entries: Vec<_> = self.files()?.into_iter().filter_map(Entry::at).collect();
        entries.sort();
        Ok(entries)
    }

    fn files(&self) -> io::Result<Vec<PathBuf>> {
        match fs::read_dir(self.logs()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.path())).collect(),
        }
    }

    /// Checks logs with this store's key.
    pub fn verifier(&self) -> io::Result<Verifier> {
        self.key().map(Verifier::with_secret)
    }

    /// The key that checks this store's closed logs elsewhere. It is made if there is none.
    pub fn public_key(&self) -> io::Result<PublicKey> {
        self.prepare().map(|key| key.public())
    }

    /// The limits in force.
    pub fn limits(&self) -> io::Result<Limits> {
        let path = self.0.join("limits.json");
        match fs::read(&path).map(|bytes| serde_json::from_slice::<StoredLimits>(&bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Limits::default()),
            Err(error) => Err(error),
            Ok(Ok(StoredLimits { version: LIMITS_VERSION, limits })) => Ok(limits),
            Ok(_) => Err(io::Error::other(format!(
                "{} is damaged or of a newer Bulkhead; remove it to get the default limits",
                path.display()
            ))),
        }
    }

    /// Stores other limits. They apply to new logs, and at the next pruning.
    pub fn set_limits(&self, limits: Limits) -> io::Result<()> {
        make_folder(&self.0)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        draft.write_all(&serde_json::to_vec(&StoredLimits { version: LIMITS_VERSION, limits })?)?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(self.0.join("limits.json")).map(drop)?)
    }

    /// Prunes, unless that was done in the last hour. It costs a start one `stat`.
    pub fn prune_when_due(&self) -> io::Result<usize> {
        let last = fs::metadata(self.0.join("pruned")).and_then(|marker| marker.modified());
        let recent = last.is_ok_and(|last| last.elapsed().is_ok_and(|age| age < PRUNE_EVERY));
        if recent { Ok(0) } else { self.prune() }
    }

    /// Removes the logs that are past the limits, but none that is running. Returns how many.
    pub fn prune(&self) -> io::Result<usize> {
        let limits = self.limits()?;
        File::create(self.0.join("pruned"))?.set_modified(SystemTime::now())?;
        let measure = |path: PathBuf| {
            let found = path.symlink_metadata().ok()?;
            Some((found.modified().ok()?, found.blocks() * 512, path))
        };
        let mut files: Vec<_> = self.files()?.into_iter().filter_map(measure).collect();
        files.sort();
        let (mut bytes, mut removed) = (0, 0);
        for (changed, size, path) in files.iter().rev() {
            bytes += size;
            if limits.expels(*changed, bytes) && !is_held(path) {
                removed += usize::from(fs::remove_file(path).is_ok());
            }
        }
        Ok(removed)
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
