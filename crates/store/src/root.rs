//! A running sandbox's files, as it sees them.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs, openat2};
use rustix::io::Errno;

use crate::dir::{Dir, Rights};

const TRIES: usize = 1000;

/// A sandbox's root folder. Paths and links resolve as they do inside, and never lead out. Files
/// are used with the sandbox's own rights, so its masks and read-only mounts hold.
#[derive(Debug)]
pub struct Root {
    fd: OwnedFd,
    rights: Rights,
    /// Where a relative path starts, and where one that starts with `~` does.
    folder: PathBuf,
    home: PathBuf,
}

impl Root {
    /// `stranger` is the sandbox's user on the host, if that is not the caller.
    pub fn new(fd: OwnedFd, stranger: Option<u32>, folder: PathBuf, home: PathBuf) -> Self {
        Self { fd, rights: stranger.map_or(Rights::Caller, Rights::Stranger), folder, home }
    }

    /// The absolute form of a path inside.
    pub fn absolute(&self, path: &Path) -> PathBuf {
        match path.as_os_str().as_bytes() {
            b"~" => self.home.clone(),
            // The end of a path matters to a copy, so it is kept as it was written.
            [b'~', b'/', rest @ ..] => self.home.join(OsStr::from_bytes(rest)),
            _ => self.folder.join(path),
        }
    }

    /// Opens a file. One that `flags` create gets `mode`, less any set-id bit and the umask.
    pub fn open(&self, path: &Path, flags: OFlags, mode: u32) -> io::Result<File> {
        let path = self.absolute(path);
        let mode = if flags.contains(OFlags::CREATE) {
            Mode::from_raw_mode(mode & 0o777)
        } else {
            Mode::empty()
        };
        let careful = if flags.contains(OFlags::PATH) {
            OFlags::empty()
        } else {
            OFlags::NONBLOCK | OFlags::NOCTTY
        };
        let (flags, resolve) = (
            flags | careful | OFlags::CLOEXEC,
            ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
        );
        // A `..` that meets a rename or a mount anywhere on the machine must be tried again.
        let tries = (0..TRIES)
            .map(|_| self.rights.apply(|| openat2(&self.fd, &path, flags, mode, resolve)));
        let mut answers = tries.filter(|opened| !matches!(opened, Err(Errno::AGAIN)));
        let fd = answers.next().unwrap_or(Err(Errno::AGAIN))?;
        refuse_proc(&fd).map(|()| fd.into())
    }

    /// Its `/proc`, with our own rights, to watch it by.
    pub fn processes(&self) -> io::Result<Dir> {
        Dir::new(self.fd.try_clone()?, Rights::Caller).folder("proc")
    }

    /// Opens a folder.
    pub fn folder(&self, path: &Path) -> io::Result<Dir> {
        self.open(path, OFlags::DIRECTORY, 0).map(|fd| Dir::new(fd.into(), self.rights))
    }

    /// Opens a folder, which is made with its parents if need be.
    pub fn make_folders(&self, path: &Path) -> io::Result<Dir> {
        let path = self.absolute(path);
        crate::tree::check_depth(&path)?;
        match (self.folder(&path), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
                self.make_folders(parent)?.make_folder(name, 0o755)
            }
            (opened, _) => opened,
        }
    }

    /// Removes a file, a link, or a folder with all that is in it.
    pub fn remove_all(&self, path: &Path) -> io::Result<()> {
        let path = self.absolute(path);
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        remove_from(&self.folder(parent)?, name, &path)
    }
}

fn remove_from(parent: &Dir, name: &OsStr, path: &Path) -> io::Result<()> {
    match parent.remove(name) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
            crate::tree::check_depth(path)?;
            let folder = parent.folder(name)?;
            for (entry, _) in folder.list()? {
                remove_from(&folder, &entry, &path.join(&entry))?;
            }
            parent.remove_folder(name)
        }
        removed => removed,
    }
}

/// Its files would answer to our rights over the sandbox's processes, which are not theirs.
pub(crate) fn refuse_proc(file: impl AsFd) -> io::Result<()> {
    match fstatfs(file)?.f_type {
        PROC_SUPER_MAGIC => Err(io::Error::other("it is in /proc, which only commands can use")),
        _ => Ok(()),
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
