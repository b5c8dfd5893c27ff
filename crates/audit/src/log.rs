//! Writes one sandbox's log.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use bulkhead_plan::event::Event;
use bulkhead_plan::sync::lock;
use bulkhead_plan::text::ascii_json;
use data_encoding::HEXLOWER;
use serde::Serialize;
use time::UtcDateTime;

use crate::flood::Flood;
use crate::format::{self, HEAD_BYTES, Hash, Head, VERSION};
use crate::key::Key;

/// An open log. Each record is with the kernel before its call returns.
///
/// One that is dropped without [`Log::close`] reads as a crash.
pub struct Log {
    path: PathBuf,
    limit: u64,
    writer: Mutex<Writer>,
}

struct Writer {
    /// Locked for as long as we live, which tells a running log from a crashed one.
    file: File,
    file_name: String,
    key: Key,
    length: u64,
    records: u64,
    hash: Hash,
    closed: bool,
    flood: Flood,
}

#[derive(Serialize)]
struct Record<'a, T> {
    v: u32,
    seq: u64,
    time: String,
    #[serde(flatten)]
    fields: &'a T,
}

impl Log {
    pub(crate) fn create(
        folder: &Path,
        file_name: String,
        key: Key,
        limit: u64,
    ) -> io::Result<Self> {
        // It gets its name once it has a head, so that no crash leaves an empty log.
        let (draft, path) = (folder.join(format!(".{file_name}")), folder.join(&file_name));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        let (hash, flood) = (format::origin(&file_name), Flood::new(Instant::now()));
        let length = HEAD_BYTES as u64;
        let writer =
            Writer { file, file_name, key, length, records: 0, hash, closed: false, flood };
        let made = writer
            .file
            .lock()
            .and_then(|()| writer.write_head())
            .and_then(|()| fs::rename(&draft, &path));
        made.inspect_err(|_| _ = fs::remove_file(&draft))?;
        Ok(Self { path, limit, writer: Mutex::new(writer) })
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Adds one of the gateway's events, unless it is part of a flood of denials. Fails once the
    /// log has reached its size limit.
    pub fn event(&self, event: &Event) -> io::Result<()> {
        let mut writer = self.writer();
        if writer.length >= self.limit {
            let limit = self.limit >> 10;
            return Err(io::Error::new(
                io::ErrorKind::FileTooLarge,
                format!(
                    "it has reached its limit of {limit} KiB; `bulkhead audit limits --each` raises it"
                ),
            ));
        }
        if let Some(summary) = writer.flood.turn(Instant::now()) {
            writer.append(&summary)?;
        }
        if writer.flood.admits(event) { writer.append(event) } else { Ok(()) }
    }

    /// Adds a record of the supervisor's own, which is an object with a `kind`.
    pub fn note(&self, fields: &impl Serialize) -> io::Result<()> {
        self.writer().append(fields)
    }

    /// Adds a last record, signs the head, and returns the log's length.
    pub fn close(&self, last: &impl Serialize) -> io::Result<u64> {
        let mut writer = self.writer();
        if let Some(summary) = writer.flood.end(Instant::now()) {
            writer.append(&summary)?;
        }
        writer.append(last)?;
        writer.closed = true;
        writer.write_head().map(|()| writer.length)
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        lock(&self.writer)
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("Log").field(&self.path).finish()
    }
}

impl Writer {
    fn append(&mut self, fields: &impl Serialize) -> io::Result<()> {
        if self.closed {
            return Err(io::Error::other("it is closed"));
        }
        let record = Record { v: VERSION, seq: self.records + 1, time: now(), fields };
        let mut line = ascii_json(serde_json::to_string(&record)?);
        line.pop();
        let hash = format::chain(&self.hash, line.as_bytes());
        line += &format::tail(&hash, &self.key.mac(&hash));
        let written = self.file.write_all_at(line.as_bytes(), self.length);
        // A full disk may have taken part of the line.
        written.inspect_err(|_| _ = self.file.set_len(self.length))?;
        (self.length, self.records, self.hash) =
            (self.length + line.len() as u64, record.seq, hash);
        self.write_head()
    }

    fn write_head(&self) -> io::Result<()> {
        let (records, closed) = (self.records, self.closed);
        let mut head =
            Head { records, hash: HEXLOWER.encode(&self.hash), closed, seal: String::new() };
        head.seal = self.key.seal(&head.statement(&self.file_name), closed);
        self.file.write_all_at(head.line().as_bytes(), 0)
    }
}

/// The time in UTC, as RFC 3339 has it.
pub fn now() -> String {
    let now = UtcDateTime::now();
    let (hour, minute, second, micros) = now.as_hms_micro();
    format!("{}T{hour:02}:{minute:02}:{second:02}.{micros:06}Z", now.date())
}
