//! Small JSON files that carry a version, and are replaced in one step.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bulkhead_plan::text::Printable;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, Step};

const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Head {
    version: u32,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    record: &'a T,
}

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        bytes => parse(&bytes.step_on("read", path)?, &path.to_string_lossy()).map(Some),
    }
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], name: &str) -> Result<T> {
    let name = Printable(name);
    let damaged = |cause: serde_json::Error| {
        Error::Refused(format!("{name} is damaged: {}", Printable(&cause.to_string())))
    };
    match serde_json::from_slice::<Head>(bytes).map_err(damaged)?.version {
        VERSION => serde_json::from_slice(bytes).map_err(damaged),
        other => Err(Error::Refused(format!(
            "{name} has format version {other}, and this Bulkhead reads {VERSION}; upgrade it"
        ))),
    }
}

pub(crate) fn text(record: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { version: VERSION, record })?)
}

/// Writes one that survives a kill. Only one process may write to `path` at a time.
pub fn write(path: &Path, record: &impl Serialize) -> Result<()> {
    replace(path, record, |_| Ok(()))
}

/// Writes one that a power cut cannot leave half written either.
pub fn write_durably(path: &Path, record: &impl Serialize) -> Result<()> {
    replace(path, record, File::sync_data)
}

fn replace(path: &Path, record: &impl Serialize, flush: fn(&File) -> io::Result<()>) -> Result<()> {
    let spare = path.with_extension("new");
    let written = text(record).and_then(|text| {
        let mut options = File::options();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&spare)?;
        file.write_all(&text).and_then(|()| flush(&file)).and_then(|()| fs::rename(&spare, path))
    });
    written.inspect_err(|_| _ = fs::remove_file(&spare)).step_on("write", path)
}
