//! The record of which project policies the user has accepted.
//!
//! Each path has its own file, named by the path's hash and replaced by a rename, so concurrent
//! writers need no lock and a reader never sees half a record.

use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bulkhead_runtime::Home;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::Error;
use crate::output::shown;

const FOLDER: &str = "trust";
const VERSION: u32 = 1;

/// Whether a policy may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// `--policy` named it.
    Named,
    /// These bytes were accepted at this path.
    Trusted,
    /// Other bytes were.
    Changed,
    /// Nothing was.
    Untrusted,
}

impl Standing {
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Named | Self::Trusted)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Named => "named",
            Self::Trusted => "trusted",
            Self::Changed => "changed",
            Self::Untrusted => "untrusted",
        }
    }
}

/// One accepted policy.
#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// For listings. The record's file name binds it to the exact bytes of the path.
    pub path: String,
    pub sha256: String,
}

pub fn standing(policy: &Path, bytes: &[u8]) -> Result<Standing, Error> {
    let Some(home) = Home::find() else { return Ok(Standing::Untrusted) };
    Ok(match read(&record_path(&home, policy))? {
        Some(record) if record.sha256 == sha256(bytes) => Standing::Trusted,
        Some(_) => Standing::Changed,
        None => Standing::Untrusted,
    })
}

/// Accepts `bytes` as the policy at that path, in place of any earlier ones.
pub fn grant(policy: &Path, bytes: &[u8]) -> Result<(), Error> {
    let home = home()?;
    let path = record_path(&home, policy);
    let record =
        Record { version: VERSION, path: policy.to_string_lossy().into(), sha256: sha256(bytes) };
    let write = || -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(home.create(FOLDER)?)?;
        draft.write_all(format!("{}\n", serde_json::to_string(&record)?).as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
        Ok(())
    };
    write().map_err(|cause| Error::io("record trust in", home.path(), cause))
}

/// Forgets a policy, and says whether it was known.
pub fn revoke(policy: &Path) -> Result<bool, Error> {
    let path = record_path(&home()?, policy);
    match fs::remove_file(&path) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(cause) => Err(Error::io("remove", &path, cause)),
    }
}

/// Every record, by path.
pub fn list() -> Result<Vec<Record>, Error> {
    let folder = home()?.path().join(FOLDER);
    let failed = |cause| Error::io("list", &folder, cause);
    let entries = match fs::read_dir(&folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(failed)?,
    };
    let mut records = Vec::new();
    for entry in entries {
        let path = entry.map_err(failed)?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            records.extend(read(&path)?);
        }
    }
    records.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(records)
}

/// A damaged record grants nothing, and the next `trust` replaces it.
fn read(path: &Path) -> Result<Option<Record>, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(Error::io("read", path, cause)),
    };
    match serde_json::from_slice(&bytes) {
        Ok(Versioned { version: VERSION }) => Ok(serde_json::from_slice(&bytes).ok()),
        Ok(Versioned { version }) if version > VERSION => Err(Error::new(format!(
            "{} was written by a newer Bulkhead; upgrade, or run `bulkhead trust` again",
            shown(path)
        ))),
        _ => Ok(None),
    }
}

fn home() -> Result<Home, Error> {
    Home::find().ok_or_else(|| Error::new("there is nowhere to keep trust; set BULKHEAD_HOME"))
}

fn record_path(home: &Home, policy: &Path) -> PathBuf {
    home.path().join(FOLDER).join(sha256(policy.as_os_str().as_bytes()) + ".json")
}

pub fn sha256(bytes: &[u8]) -> String {
    let nibbles = Sha256::digest(bytes).into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.map(|nibble| char::from(b"0123456789abcdef"[usize::from(nibble)])).collect()
}
