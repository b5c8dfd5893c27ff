//! Looks at host paths that a sandbox may have written to earlier.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, FileType};
use std::io::{self, Read};
use std::os::unix::fs::DirEntryExt;
use std::path::{Component, Path, PathBuf};
use std::{env, path};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// As in the kernel.
const MAX_LINKS: usize = 40;

/// Where a path leads.
pub struct Followed {
    pub real: PathBuf,
    /// The real path of each symbolic link on the way.
    pub links: Vec<PathBuf>,
}

pub fn follow(path: &Path) -> io::Result<Followed> {
    let path = path::absolute(path)?;
    let (flags, direct) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
    if !path.components().any(|part| part == Component::ParentDir) {
        match openat2(CWD, &path, flags, Mode::empty(), direct) {
            Ok(_) => return Ok(Followed { real: path.components().collect(), links: Vec::new() }),
            Err(Errno::NOENT) => return Err(Errno::NOENT.into()),
            Err(_) => {}
        }
    }
    let mut followed = Followed { real: PathBuf::new(), links: Vec::new() };
    followed.descend(&path).map(|()| followed)
}

impl Followed {
    fn descend(&mut self, path: &Path) -> io::Result<()> {
        for part in path.components() {
            match part {
                Component::CurDir => continue,
                Component::ParentDir => _ = self.real.pop(),
                _ => self.real.push(part),
            }
            match fs::read_link(&self.real) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                _ if self.links.len() == MAX_LINKS => return Err(Errno::LOOP.into()),
                target => {
                    self.links.push(self.real.clone());
                    self.real.pop();
                    self.descend(&target?)?;
                }
            }
        }
        Ok(())
    }
}

/// Whether `path` exists outside these real folders, and is reached through no link in them.
pub fn avoids(path: &Path, folders: &[PathBuf]) -> bool {
    let is_inside = |real: &PathBuf| folders.iter().any(|folder| real.starts_with(folder));
    follow(path).is_ok_and(|it| !it.links.iter().chain([&it.real]).any(is_inside))
}

/// The real path of something that exists.
pub fn real(path: impl AsRef<Path>) -> Option<PathBuf> {
    follow(path.as_ref()).ok().map(|followed| followed.real)
}

/// The real path that something has, or would have once it was created.
pub fn real_or_future(path: &Path) -> PathBuf {
    let through = |start: &Path| Some(real(start)?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(through).map_or_else(|| path.into(), |p| p.components().collect())
}

/// The caller's variable `name`, if it holds an absolute path.
pub fn from_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// A regular file of at most `limit` bytes. A FIFO in its place does not block us.
pub fn read(path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
    let length = fs::metadata(&path).ok().filter(|file| file.is_file()).map(|file| file.len());
    let length = length.ok_or(io::ErrorKind::NotFound)?;
    if length > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path.as_ref(), flags, Mode::empty())?);
    let mut bytes = Vec::with_capacity(length as usize + 1);
    file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}

/// A file of the kernel's. It has no size, and each small read would render it anew.
pub fn read_table(path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(16 << 10);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes).map(|_| bytes)
}

/// One name in a folder.
pub struct Entry {
    pub name: OsString,
    pub kind: FileType,
    pub inode: u64,
}

impl Entry {
    pub fn is(&self, name: &str) -> bool {
        self.name == OsStr::new(name)
    }
}

pub fn list(folder: &Path) -> io::Result<Vec<Entry>> {
    let entry = |entry: fs::DirEntry| {
        Some(Entry { kind: entry.file_type().ok()?, inode: entry.ino(), name: entry.file_name() })
    };
    Ok(fs::read_dir(folder)?.flatten().filter_map(entry).collect())
}

/// Lists a tree breadth first, without following links.
pub struct Walk(VecDeque<PathBuf>);

impl Walk {
    pub fn new(root: &Path) -> Self {
        Self([root.to_owned()].into())
    }

    /// The next folder and its entries. Pass those worth entering to [`Walk::enter`].
    pub fn next(&mut self) -> Option<(PathBuf, io::Result<Vec<Entry>>)> {
        let folder = self.0.pop_front()?;
        let entries = list(&folder);
        Some((folder, entries))
    }

    pub fn enter(&mut self, folder: &Path, entry: &Entry) {
        if entry.kind.is_dir() {
            self.0.push_back(folder.join(&entry.name));
        }
    }

    /// Every path in the tree whose entry is `wanted`.
    pub fn find(root: &Path, wanted: impl Fn(&Entry) -> bool) -> Vec<PathBuf> {
        let (mut walk, mut found) = (Self::new(root), Vec::new());
        while let Some((folder, entries)) = walk.next() {
            for entry in entries.unwrap_or_default() {
                found.extend(wanted(&entry).then(|| folder.join(&entry.name)));
                walk.enter(&folder, &entry);
            }
        }
        found
    }
}
