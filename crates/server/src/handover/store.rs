//! The fleet's objects in the bucket. Every call blocks.
//!
//! | Name | Holds |
//! |---|---|
//! | `sandboxes/ID/GENERATION.{passport,files}` | A stored sandbox |
//! | `snapshots/TENANT/names/NAME`, `snapshots/TENANT/files/RANDOM` | A snapshot |
//! | `audit/ID/KEY/FILE` | A closed audit log, which alone is not sealed |

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use bulkhead_fleet::bucket::{Bucket, Seal};
use bulkhead_plan::text::Printable;
use bulkhead_runtime::{Home, SYSTEM_BUNDLES, store};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use crate::error::{Error, Kind, Result};

const VERSION: u64 = 1;
const MAX_RECORD_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct Store {
    bucket: Bucket,
    seal: Seal,
}

/// It is a refusal if the object itself is at fault, so that trying again will not help.
fn failed(verb: &str, name: &str, cause: &io::Error) -> Error {
    let kind =
        if cause.kind() == ErrorKind::InvalidData { Kind::Refused } else { Kind::Unavailable };
    let cause: String = cause.to_string().chars().take(600).collect();
    kind.because(format!("cannot {verb} {name} in the store: {}", Printable(&cause)))
}

impl Store {
    pub fn open(url: &str, secret: &[u8]) -> Result<Self> {
        let own = std::env::var_os("SSL_CERT_FILE").into_iter().map(fs::read);
        let trusted = own.chain(SYSTEM_BUNDLES.iter().map(fs::read)).find_map(Result::ok);
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let bucket = Bucket::open(url, variables, &trusted.unwrap_or_default(), Handle::current());
        let refused = |cause| Kind::Refused.because(format!("cannot use --store: {cause}"));
        Ok(Self { bucket: bucket.map_err(refused)?, seal: Seal::new(secret) })
    }

    /// Writes a record. Says `false` if there is one, unless it may `replace` that.
    pub fn put(&self, name: &str, record: &impl Serialize, replace: bool) -> Result<bool> {
        let put = || {
            let mut sealed = self.seal.writer(name, Vec::new())?;
            sealed
                .write_all(json!({"version": VERSION, "record": record}).to_string().as_bytes())?;
            self.bucket.put(name, sealed.finish()?, replace)
        };
        match put() {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists && !replace => Ok(false),
            put => put.map(|()| true).map_err(|cause| failed("write", name, &cause)),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        match self.bucket.download(name).and_then(|it| open_record(&self.seal, name, it)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            record => record.map(Some).map_err(|cause| failed("read", name, &cause)),
        }
    }

    /// Writes the files of the local snapshot `from`.
    pub fn put_files(&self, name: &str, home: &Home, from: &str) -> Result<()> {
        let put = || {
            let sealed = Witness(self.seal.writer(name, self.bucket.upload(name))?, None);
            sealed.watch(|out| home.store().export(from, out))?.finish()?.finish()
        };
        put().map_err(|cause| failed("write", name, &cause))
    }

    /// Reads files as the local snapshot `to`.
    pub fn get_files(&self, name: &str, home: &Home, to: &str) -> Result<()> {
        let get = || import(self.seal.reader(name, self.bucket.download(name)?)?, home, to);
        get().map_err(|cause| failed("read", name, &cause))
    }

    pub fn put_plain(&self, name: &str, mut file: File) -> Result<()> {
        let mut upload = self.bucket.upload(name);
        let put = io::copy(&mut file, &mut upload).and_then(|_| upload.finish());
        put.map_err(|cause| failed("write", name, &cause))
    }

    /// Reads up to `limit` bytes into a new file.
    pub fn get_plain(&self, name: &str, to: &Path, limit: u64) -> Result<()> {
        let get = || io::copy(&mut self.bucket.download(name)?.take(limit), &mut File::create(to)?);
        get().map(drop).map_err(|cause| failed("read", name, &cause))
    }

    pub fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.bucket.list(folder).map_err(|cause| failed("list", folder, &cause))
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        self.bucket.delete(name).map_err(|cause| failed("remove", name, &cause))
    }
}

/// Reads an archive as the local snapshot `to`.
pub fn import(from: impl Read, home: &Home, to: &str) -> io::Result<()> {
    Witness(from, None)
        .watch(|from| home.store().import(from, to, Default::default(), true))
        .map(drop)
}

/// Tells a failure of a transfer from one of the archive that it carries.
struct Witness<T>(T, Option<io::Error>);

impl<T> Witness<T> {
    fn watch(mut self, work: impl FnOnce(&mut Self) -> Result<(), store::Error>) -> io::Result<T> {
        match work(&mut self) {
            Ok(()) => Ok(self.0),
            Err(cause) => {
                Err(self.1.unwrap_or_else(|| io::Error::new(ErrorKind::InvalidData, cause)))
            }
        }
    }

    fn note<U>(&mut self, act: impl FnOnce(&mut T) -> io::Result<U>) -> io::Result<U> {
        act(&mut self.0).map_err(|cause| self.1.get_or_insert(cause).kind().into())
    }
}

impl<R: Read> Read for Witness<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.note(|it| it.read(buffer))
    }
}

impl<W: Write> Write for Witness<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &self.1 {
            // An archive that is dropped would try to write its end.
            Some(cause) => Err(cause.kind().into()),
            None => self.note(|it| it.write(bytes)),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.note(W::flush)
    }
}

fn open_record<T: DeserializeOwned>(seal: &Seal, name: &str, from: impl Read) -> io::Result<T> {
    let mut text = Vec::new();
    seal.reader(name, from)?.take(MAX_RECORD_BYTES).read_to_end(&mut text)?;
    let mut whole: Value = serde_json::from_slice(&text)?;
    match whole["version"].as_u64() {
        Some(VERSION) => Ok(serde_json::from_value(whole["record"].take())?),
        _ => Err(io::Error::new(
            ErrorKind::InvalidData,
            "it is of a newer Bulkhead; upgrade this one",
        )),
    }
}
