//! Reads a log's lines, also while it is being written.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde_json::Value;

use crate::format::{MAX_LINE_BYTES, VERSION};

/// A log's records, one at a time. It checks no hash: that is [`Verifier`](crate::Verifier)'s job.
#[derive(Debug)]
pub struct Reader {
    file: BufReader<File>,
    /// The start of a line whose end has not been written yet.
    partial: Vec<u8>,
    lines: u64,
}

impl Reader {
    /// Opens a log.
    pub fn open(path: &Path) -> io::Result<Self> {
        // A copied log may be anything, and a FIFO would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(Self { file: BufReader::new(File::open(path)?), partial: Vec::new(), lines: 0 })
    }

    /// Opens a log to go on from an earlier reader's [`position`](Self::position).
    pub fn resume(path: &Path, position: u64) -> io::Result<Self> {
        let mut reader = Self::open(path)?;
        reader.file.seek(SeekFrom::Start(position)).map(|_| reader)
    }

    /// Where the next record starts.
    pub fn position(&mut self) -> io::Result<u64> {
        Ok(self.file.stream_position()? - self.partial.len() as u64)
    }

    /// The next whole line with its end, or as much of an overlong one as is read at once.
    pub(crate) fn line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let room = MAX_LINE_BYTES - self.partial.len() as u64;
        (&mut self.file).take(room).read_until(b'\n', &mut self.partial)?;
        let whole = self.partial.ends_with(b"\n") || self.partial.len() as u64 == MAX_LINE_BYTES;
        self.lines += u64::from(whole);
        Ok(whole.then(|| std::mem::take(&mut self.partial)))
    }

    pub(crate) fn has_partial_line(&self) -> bool {
        !self.partial.is_empty()
    }

    /// The next record, as its line and as a value. After `None` a running log may still grow.
    pub fn record(&mut self) -> io::Result<Option<(String, Value)>> {
        while let Some(line) = self.line()? {
            let refuse = |what: &str| io::Error::other(format!("line {} {what}", self.lines));
            let value = serde_json::from_slice::<Value>(&line).ok().filter(Value::is_object);
            match value {
                None => return Err(refuse("is no record; see `bulkhead audit verify`")),
                Some(value) if is_newer(&value) => return Err(refuse("needs a newer Bulkhead")),
                Some(value) if value["kind"] == "head" => {}
                Some(value) => {
                    return Ok(Some((String::from_utf8_lossy(&line).trim().into(), value)));
                }
            }
        }
        Ok(None)
    }
}

pub fn is_newer(line: &Value) -> bool {
    line["v"].as_u64().is_some_and(|version| version > VERSION.into())
}
