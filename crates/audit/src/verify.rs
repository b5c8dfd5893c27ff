//! Checks a log against its chain and its head.

use std::fmt;
use std::io;
use std::path::Path;

use data_encoding::HEXLOWER;

use crate::format::{self, Hash, Head, MAC_BYTES};
use crate::key::Key;
use crate::read::is_newer;
use crate::{Entry, PublicKey, Reader};

/// A head that is being rewritten can be read half old and half new.
const ATTEMPTS: usize = 5;

/// What a log's check found. The numbers count its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It is whole, and its head is signed.
    Closed(u64),
    /// It is whole so far, and still being written.
    Running(u64),
    /// It is whole up to where its writer was killed.
    Crashed(u64),
    /// It is not as it was written.
    Tampered(Damage),
}

/// The first thing that is wrong with a log. The numbers name a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Damage {
    /// Its bytes are not those that were written.
    Edited(u64),
    /// It is missing, and a later one follows.
    Removed(u64),
    /// Another record stands in its place.
    Reordered(u64),
    /// It is missing, with all after it.
    Cut(u64),
    /// It stands after the last one that was written.
    Added(u64),
    /// The head is missing or changed, or is not that of this key and file name.
    Head,
    /// The log was never closed, so a public key cannot check it.
    Unsigned,
}

impl Damage {
    /// A word for it, and the record that it is about.
    pub fn parts(self) -> (&'static str, Option<u64>) {
        match self {
            Self::Edited(record) => ("edited", Some(record)),
            Self::Removed(record) => ("removed", Some(record)),
            Self::Reordered(record) => ("reordered", Some(record)),
            Self::Cut(record) => ("cut", Some(record)),
            Self::Added(record) => ("added", Some(record)),
            Self::Head => ("head", None),
            Self::Unsigned => ("unsigned", None),
        }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            (what, Some(record)) => write!(out, "record {record} (line {}) was {what}", record + 1),
            _ if *self == Self::Unsigned => {
                out.write_str("it was never closed, so only its own host's key can check it")
            }
            _ => out.write_str(
                "the head (line 1) was edited or removed, or is of another key or file name",
            ),
        }
    }
}

/// Checks logs with one key.
pub struct Verifier {
    public: PublicKey,
    secret: Option<Key>,
}

impl From<PublicKey> for Verifier {
    /// It can check closed logs only, and cannot say where a recomputed chain starts.
    fn from(public: PublicKey) -> Self {
        Self { public, secret: None }
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Verifier").field(&self.public).finish()
    }
}

impl Verifier {
    pub(crate) fn with_secret(key: Key) -> Self {
        Self { public: key.public(), secret: Some(key) }
    }

    /// Checks one log. An error means that it could not be read.
    pub fn check(&self, log: &Entry) -> io::Result<Verdict> {
        let mut attempts = 0;
        loop {
            // Asked first, since a writer that ends while we read leaves a newer file than our head.
            let running = log.is_running();
            let verdict = self.check_once(&log.path, running)?;
            attempts += 1;
            if !running || verdict != Verdict::Tampered(Damage::Head) || attempts == ATTEMPTS {
                return Ok(verdict);
            }
        }
    }

    fn check_once(&self, path: &Path, running: bool) -> io::Result<Verdict> {
        let tampered = |damage| Ok(Verdict::Tampered(damage));
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut reader = Reader::open(path)?;
        let first = reader.line()?.unwrap_or_default();
        if serde_json::from_slice(&first).is_ok_and(|line| is_newer(&line)) {
            return Err(io::Error::other("it is of a newer Bulkhead"));
        }
        let Some(head) = Head::parse(&first) else { return tampered(Damage::Head) };
        let statement = head.statement(&file_name);
        match &self.secret {
            _ if head.closed && self.public.accepts(&statement, &head.seal) => {}
            Some(key) if !head.closed && key.seal(&statement, false) == head.seal => {}
            None if !head.closed => return tampered(Damage::Unsigned),
            _ => return tampered(Damage::Head),
        }

        let (mut hash, mut records) = (format::origin(&file_name), 0);
        loop {
            if records == head.records && HEXLOWER.encode(&hash) != head.hash {
                return tampered(Damage::Head);
            }
            let Some(line) = reader.line()? else { break };
            let number = records + 1;
            // A kill can fall between a record and its head.
            let most = if head.closed { head.records } else { head.records + 1 };
            if number > most && (head.closed || !running) {
                return tampered(Damage::Added(number));
            }
            let Some(next) = self.follow(&hash, &line) else {
                return diagnose(&line, number, &mut reader).map(Verdict::Tampered);
            };
            (hash, records) = (next, number);
        }
        Ok(match (head.closed, running) {
            _ if records < head.records => Verdict::Tampered(Damage::Cut(records + 1)),
            (true, _) if reader.has_partial_line() => Verdict::Tampered(Damage::Added(records + 1)),
            (true, _) => Verdict::Closed(records),
            (false, true) => Verdict::Running(records),
            (false, false) => Verdict::Crashed(records),
        })
    }

    /// The line's hash, if the line is the one that follows `previous`.
    fn follow(&self, previous: &Hash, line: &[u8]) -> Option<Hash> {
        let (body, tail) = format::split(line)?;
        let hash = format::chain(previous, body);
        let mac = match &self.secret {
            Some(key) => key.mac(&hash),
            None => HEXLOWER
                .decode(
                    tail.last_chunk::<{ 2 * MAC_BYTES + 3 }>()?
                        .first_chunk::<{ 2 * MAC_BYTES }>()?,
                )
                .ok()?,
        };
        (format::tail(&hash, &mac).as_bytes() == tail).then_some(hash)
    }
}

/// Why `line` is not record `expected`.
fn diagnose(line: &[u8], expected: u64, rest: &mut Reader) -> io::Result<Damage> {
    match format::number(line) {
        Some(claimed) if claimed < expected => return Ok(Damage::Reordered(expected)),
        Some(claimed) if claimed > expected => {}
        _ => return Ok(Damage::Edited(expected)),
    }
    while let Some(later) = rest.line()? {
        if format::number(&later) == Some(expected) {
            return Ok(Damage::Reordered(expected));
        }
    }
    Ok(Damage::Removed(expected))
}
