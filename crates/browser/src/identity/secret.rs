//! The local secret behind every identity.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use bulkhead_runtime::Home;
use data_encoding::HEXLOWER;
use serde_json::{Value, json};

use crate::error::{Error, Result, Step, shown};
use crate::socket::random_hex;

const VERSION: u64 = 1;
const BYTES: usize = 32;

pub fn load(home: &Home) -> Result<Vec<u8>> {
    let path = home.create("browser").step("make the browser's folder")?.join("identity.json");
    let text = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            create(&path).and_then(|()| fs::read(&path))
        }
        text => text,
    };
    let text = text.step("read the identities' secret")?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let stored: Value = serde_json::from_slice(text).unwrap_or_default();
    let secret = stored["secret"].as_str().and_then(|it| HEXLOWER.decode(it.as_bytes()).ok());
    let problem = match (stored["version"].as_u64(), secret) {
        (Some(VERSION), Some(secret)) if secret.len() == BYTES => return Ok(secret),
        (Some(version), _) if version > VERSION => "of a newer Bulkhead",
        _ => "damaged",
    };
    Err(Error::Refused(format!(
        "{} is {problem}; restore it, or move it away to give every agent a new identity",
        shown(path)
    )))
}

/// Of several that try at once, one wins.
fn create(path: &Path) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    writeln!(draft, "{}", json!({"version": VERSION, "secret": random_hex::<BYTES>()?}))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
        _ => Ok(()),
    }
}
