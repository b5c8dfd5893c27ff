//! The output of a sandbox's background commands, in two files of bounded size.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::place::Place;

const CURRENT: &str = "output";
const EARLIER: &str = "output.earlier";
/// A file that has grown past this replaces the earlier one.
const MAX_BYTES: u64 = 4 << 20;

/// The keeper's end.
#[derive(Debug)]
pub(super) struct Writer {
    folder: PathBuf,
    file: Option<File>,
}

impl Writer {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let path = self.folder.join(CURRENT);
        let open = || File::options().append(true).create(true).mode(0o600).open(&path);
        let mut file = self.file.take().map_or_else(open, Ok)?;
        file.write_all(bytes)?;
        match file.metadata()?.len() {
            ..MAX_BYTES => self.file = Some(file),
            _ => fs::rename(path, self.folder.join(EARLIER))?,
        }
        Ok(())
    }
}

/// Reads the last 4 to 8 MiB that a sandbox's background commands wrote, as they wrote it. After
/// its end has been read, further reads give what has come since.
#[derive(Debug)]
pub struct Output {
    place: Place,
    file: Option<File>,
}

impl Output {
    pub(super) fn of(place: Place) -> Self {
        Self { file: File::open(place.folder.join(EARLIER)).ok(), place }
    }

    /// Whether more may come.
    pub fn is_live(&self) -> bool {
        self.place.running().is_some()
    }
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The next file is looked for first, so that the end of this one is its real end.
        let next = match File::open(self.place.folder.join(CURRENT)) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            next => Some(next?),
        };
        let count = self.file.as_mut().map_or(Ok(0), |file| file.read(buffer))?;
        let inode = |file: &Option<File>| {
            file.as_ref().and_then(|it| it.metadata().ok()).map(|it| it.ino())
        };
        match next {
            Some(_) if count == 0 && inode(&next) != inode(&self.file) => {
                self.file = next;
                self.read(buffer)
            }
            _ => Ok(count),
        }
    }
}
