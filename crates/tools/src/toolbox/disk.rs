//! The sandbox's files, for the tools that read and write them from outside. Every path is one of
//! the sandbox's, and is used with its rights.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bulkhead_runtime::kept::{Files, Kept};
use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::io::Errno;

use super::Toolbox;
use crate::error::{Result, Step, refused};

/// The most that one call edits or transfers.
pub const MAX_FILE_BYTES: usize = 16 << 20;
const MAX_PATH_BYTES: usize = 4095;

/// One path in the sandbox.
pub struct Place<'a> {
    kept: &'a Kept,
    pub files: Files,
    pub path: PathBuf,
}

impl<'a> Place<'a> {
    /// A relative path starts where commands do.
    pub fn new(toolbox: &'a Toolbox, verb: &str, path: &str) -> Result<Self> {
        if path.is_empty() || path.len() > MAX_PATH_BYTES || path.contains('\0') {
            return refused("`path` is a path in the sandbox, of 1 to 4095 bytes and with no NUL");
        }
        let files = toolbox.kept.files(&format!("{verb} {path}"))?;
        let mut plain: PathBuf = files.root.absolute(Path::new(path)).components().collect();
        // A last slash says that it is a folder.
        plain.extend(path.ends_with('/').then_some(""));
        Ok(Self { kept: &toolbox.kept, path: plain, files })
    }

    /// A regular file, and its length.
    pub fn open(&self, verb: &str, flags: OFlags) -> Result<(File, u64)> {
        let open = || {
            if flags.contains(OFlags::CREATE) {
                self.path.parent().map(|up| self.files.root.make_folders(up)).transpose()?;
            }
            let file = self.files.root.open(&self.path, flags, 0o644)?;
            match file.metadata()? {
                found if found.is_file() => Ok((file, found.len())),
                found if found.is_dir() => Err(ErrorKind::IsADirectory.into()),
                _ => Err(io::Error::other("it is not a regular file")),
            }
        };
        open().step_on(verb, &self.path)
    }

    /// Makes `bytes` all that `file` has from `at` on. It writes in place, so modes and links stay,
    /// and takes the space first, so a full disk leaves the file as it was.
    pub fn write(&self, file: &File, at: u64, bytes: &[u8]) -> Result<()> {
        let length = bytes.len() as u64;
        let growth = (at + length).saturating_sub(file.metadata().map_or(0, |it| it.len()));
        if growth > 0 && growth > self.kept.room()? {
            return refused("no space is left under the sandbox's disk limit; remove files");
        }
        let write = || {
            if let Err(errno @ (Errno::NOSPC | Errno::DQUOT)) =
                fallocate(file, FallocateFlags::KEEP_SIZE, at, length)
            {
                return Err(errno.into());
            }
            file.write_all_at(bytes, at).and_then(|()| file.set_len(at + length))
        };
        write().step_on("write", &self.path)
    }
}
