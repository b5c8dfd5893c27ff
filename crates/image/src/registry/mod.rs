//! Pulls from a registry.

mod credentials;
mod login;
mod session;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

use bulkhead_gateway::Client;
use bulkhead_plan::sync::lock;
use http::StatusCode;

use self::session::{Failure, Session};
use crate::compression::BUFFER_BYTES;
use crate::digest::Hashing;
use crate::disk::is_at;
use crate::error::{Error, Result, Step, refused};
use crate::intake::Intake;
use crate::limits::Budget;
use crate::oci::{self, Configuration, Descriptor, Document};
use crate::reference::Version;
use crate::store::DOWNLOADS;
use crate::{Digest, Image, Limits, Reference, Store};

/// Layers that are fetched and unpacked at once.
const WORKERS: usize = 3;

/// How registries are reached.
pub struct Remote<'a> {
    /// What sends the requests.
    pub client: &'a Client,
    /// Looks up the caller's `HOME`, `DOCKER_CONFIG` and `PATH`, which lead to credentials.
    pub variable: &'a (dyn Fn(&str) -> Option<OsString> + Sync),
    /// Hears how the pull is going, from several threads.
    pub progress: &'a (dyn Fn(Progress<'_>) + Sync),
}

/// A step in a pull. Layers go by their compressed digests.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// The registry is about to be asked.
    Pulling(&'a Reference),
    /// So many layers, of so many bytes together, are not stored yet.
    Missing(usize, u64),
    /// So many bytes of a layer are here.
    Received(&'a Digest, u64),
    /// A layer of so many bytes is stored.
    Stored(&'a Digest, u64),
    /// A request failed for this reason, which is safe to print, and will be repeated.
    Retrying(&'a str),
}

impl Store {
    /// Stores what `name` now stands for in its registry.
    pub fn pull(&self, name: &Reference, remote: &Remote<'_>, limits: Limits) -> Result<Image> {
        (remote.progress)(Progress::Pulling(name));
        let pull = || {
            let intake = Intake::begin(self, limits)?;
            let session = Session::new(name, remote);
            let top = match &name.version {
                Version::Tag(tag) => session.document(&format!("manifests/{tag}"))?,
                Version::Digest(digest) => session.verified("manifests", digest)?,
            };
            let (config, layers) = oci::parse::<Document>("manifest", &top)?
                .descend(|manifest| session.verified("manifests", &manifest.digest))?;
            let config = session.verified("blobs", &config.digest)?;
            let plain = Configuration::check(&config, layers.len())?.rootfs.diff_ids;
            let mut missing: BTreeMap<_, _> = plain.iter().zip(&layers).collect();
            missing.retain(|plain, _| !intake.has_layer(plain));
            fetch_all(&session, &intake, missing.into_iter().collect())?;
            intake.finish(&config, name, Some(Digest::of(&top)))
        };
        pull().map_err(|error| error.within(format_args!("cannot pull {name}")))
    }
}

fn fetch_all(
    session: &Session<'_>,
    intake: &Intake,
    mut missing: Vec<(&Digest, &Descriptor)>,
) -> Result<()> {
    let downloads = Budget::new(intake.budget.limits);
    missing.iter().try_for_each(|(_, blob)| downloads.spend_bytes(blob.size))?;
    session.report(Progress::Missing(missing.len(), missing.iter().map(|it| it.1.size).sum()));
    // The largest is taken first, so that it does not end alone.
    missing.sort_by_key(|(_, blob)| blob.size);
    let workers = missing.len().min(WORKERS);
    let (queue, failure, failed) = (Mutex::new(missing), Mutex::new(None), AtomicBool::new(false));
    let next = || lock(&queue).pop();
    let work = || {
        while let Some((plain, blob)) = next().filter(|_| !failed.load(Ordering::Relaxed)) {
            if let Err(error) = (Fetch { session, intake, blob, failed: &failed }).layer(plain) {
                let error = error.within(format_args!("layer {}", blob.digest.short()));
                lock(&failure).get_or_insert(error);
                failed.store(true, Ordering::Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        // If no more threads are to be had, this one does it all.
        (1..workers).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
    failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
}

struct Fetch<'a> {
    session: &'a Session<'a>,
    intake: &'a Intake,
    blob: &'a Descriptor,
    /// Whether another layer has failed, and there is no point in going on.
    failed: &'a AtomicBool,
}

impl Fetch<'_> {
    fn layer(&self, plain: &Digest) -> Result<()> {
        let path = self.intake.store.path_of(DOWNLOADS, &self.blob.digest);
        let file = claim(&path).step_on("write", &path)?;
        // Another pull may have stored it while we waited for the file.
        let stored = match self.intake.has_layer(plain) {
            true => Ok(()),
            false => match self.download(&file) {
                Ok(()) => self.intake.add_layer(&file, Some(plain)).map(drop),
                Err(full @ Error::Full(_)) => Err(full),
                // What has arrived stays, for the next pull.
                Err(error) => return Err(error),
            },
        };
        _ = fs::remove_file(&path);
        stored
            .inspect(|()| self.session.report(Progress::Stored(&self.blob.digest, self.blob.size)))
    }

    /// Completes `file` and verifies it, before any of it is parsed.
    fn download(&self, mut file: &File) -> Result<()> {
        let length = || file.metadata().map_or(0, |found| found.len());
        loop {
            let was_resumed = length() > 0;
            self.session.persist(length, || self.append(file, length()))?;
            let digest = file.rewind().and_then(|()| Hashing::new(file).finish());
            let verdict = self.blob.digest.expect(&digest.step("read the download")?);
            if verdict.is_ok() {
                return file.rewind().step("read the download");
            }
            // The part that an earlier pull left may be what is damaged.
            file.set_len(0).step("discard the download")?;
            if !was_resumed {
                return verdict;
            }
        }
    }

    fn append(&self, mut file: &File, mut have: u64) -> Result<(), Failure> {
        let Descriptor { digest, size, .. } = self.blob;
        if have >= *size {
            return Ok(());
        }
        let mut response = self.session.get(&format!("blobs/{digest}"), have)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            file.set_len(0).step("restart the download")?;
            have = 0;
        }
        let mut body = response.body_mut().take(size - have);
        let mut buffer = vec![0; BUFFER_BYTES];
        while have < *size {
            if self.failed.load(Ordering::Relaxed) {
                return Err(refused!("another layer has failed").into());
            }
            let count = body.read(&mut buffer).map_err(|cause| self.session.broke(&cause))?;
            if count == 0 {
                return Err(self.session.broke(&std::io::ErrorKind::UnexpectedEof.into()));
            }
            file.write_all(&buffer[..count]).step("download a layer")?;
            have += count as u64;
            self.session.report(Progress::Received(digest, have));
        }
        Ok(())
    }
}

/// Opens a download for this pull alone, and waits for any other that has it.
fn claim(path: &Path) -> std::io::Result<File> {
    loop {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        file.lock()?;
        if is_at(&file, path)? {
            return Ok(file);
        }
    }
}
