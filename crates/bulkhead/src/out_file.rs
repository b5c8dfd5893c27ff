//! A file that is written when a run has ended.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, open, openat, unlinkat};

use crate::error::Error;

/// It is often in the workspace, where the sandbox can put a link or a
/// forgery in its place, so it is opened before the run and never looked up by its path again.
pub struct OutFile {
    /// What writing it is called in an error.
    verb: &'static str,
    path: PathBuf,
    folder: OwnedFd,
    name: OsString,
    /// A pipe, a terminal or one of our own descriptors.
    stream: Option<File>,
}

impl OutFile {
    pub fn prepare(verb: &'static str, path: &Path) -> Result<Self, Error> {
        Self::open(verb, path).map_err(|cause| Error::io(verb, path, cause))
    }

    fn open(verb: &'static str, path: &Path) -> io::Result<Self> {
        let name = path.file_name().ok_or(io::ErrorKind::IsADirectory)?.to_owned();
        let parent = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let folder =
            open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let is_device = ["/dev/fd", "/proc/self/fd", "/dev"].map(Path::new).contains(&parent);
        let is_special = path.symlink_metadata().is_ok_and(|it| !it.is_file() && !it.is_symlink());
        let stream = (is_device || is_special).then(|| File::options().append(true).open(path));
        let file = Self { verb, path: path.into(), folder, name, stream: stream.transpose()? };
        // A stale result must not outlive a killed run, and a bad path should fail before it.
        if file.stream.is_none() {
            file.create()?;
            unlinkat(&file.folder, &file.name, AtFlags::empty())?;
        }
        Ok(file)
    }

    fn create(&self) -> io::Result<File> {
        _ = unlinkat(&self.folder, &self.name, AtFlags::empty());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(openat(&self.folder, &self.name, flags, Mode::from_raw_mode(0o666))?.into())
    }

    pub fn write(mut self, contents: impl AsRef<[u8]>) -> Result<(), Error> {
        let written = match self.stream.take() {
            Some(mut stream) => stream.write_all(contents.as_ref()),
            None => self.replace(contents.as_ref()),
        };
        written.map_err(|cause| Error::io(self.verb, &self.path, cause))
    }

    fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.create()?;
        file.write_all(bytes)?;
        let (ours, named) = (file.metadata()?, self.path.metadata()?);
        match (ours.dev(), ours.ino()) == (named.dev(), named.ino()) {
            true => Ok(()),
            false => Err(io::Error::other("its folder was replaced during the run")),
        }
    }
}
