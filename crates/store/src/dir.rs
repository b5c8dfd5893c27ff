//! An open folder whose contents are not trusted. No method follows a link.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path};

use bulkhead_sys::process::with_file_rights_of;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags, Timespec, Timestamps};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// Marks a folder in a layer that hides the one beneath it.
const OPAQUE: &str = "user.overlay.opaque";
const NEW: OFlags = OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL);

/// What an entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// In a layer, the mark of something that was removed from the layers beneath.
    Whiteout,
    /// A socket, a FIFO or a device.
    Special,
}

/// What is known of an entry. Times are nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Meta {
    /// What it is.
    pub kind: Kind,
    /// Its permission bits and sticky bit. Set-id bits are left out, so no copy gets them.
    pub mode: u32,
    /// Its length.
    pub len: u64,
    /// The space that it takes.
    pub allocated: u64,
    /// Its device and inode.
    pub identity: (u64, u64),
    /// Its number of names.
    pub links: u32,
    /// Its user and group.
    pub owner: (u32, u32),
    /// When its contents last changed, as its owner has it.
    pub modified: i64,
    /// When anything about it last changed. No process can set this.
    pub changed: i64,
    /// When it was made, where the filesystem says.
    pub born: Option<i64>,
}

impl Meta {
    fn at(folder: impl AsFd, name: &OsStr, flags: AtFlags) -> rustix::io::Result<Self> {
        let found = fs::statx(folder, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let nanos = |time: fs::StatxTimestamp| {
            time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into())
        };
        let kind = match FileType::from_raw_mode(found.stx_mode.into()) {
            FileType::CharacterDevice if (found.stx_rdev_major, found.stx_rdev_minor) == (0, 0) => {
                Kind::Whiteout
            }
            other => plain_kind(other).unwrap_or(Kind::Special),
        };
        Ok(Self {
            kind,
            mode: u32::from(found.stx_mode) & 0o1777,
            len: found.stx_size,
            allocated: found.stx_blocks.saturating_mul(512),
            identity: (fs::makedev(found.stx_dev_major, found.stx_dev_minor), found.stx_ino),
            links: found.stx_nlink,
            owner: (found.stx_uid, found.stx_gid),
            modified: nanos(found.stx_mtime),
            changed: nanos(found.stx_ctime),
            born: (found.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| nanos(found.stx_btime)),
        })
    }

    /// Of something that is open.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::at(file, "".as_ref(), AtFlags::EMPTY_PATH)?)
    }
}

fn plain_kind(kind: FileType) -> Option<Kind> {
    match kind {
        FileType::RegularFile => Some(Kind::File),
        FileType::Directory => Some(Kind::Folder),
        FileType::Symlink => Some(Kind::Link),
        _ => None,
    }
}

/// Whose rights a folder is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rights {
    /// The caller's.
    Caller,
    /// The caller's, in the store: what a sandbox has closed to its owner is opened while in use.
    Keeper,
    /// For root: those of the user behind a sandbox.
    Stranger(u32),
}

impl Rights {
    pub fn apply<T>(self, act: impl FnOnce() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
        match self {
            Self::Stranger(id) => with_file_rights_of(id, act)?,
            _ => act(),
        }
    }
}

/// An open folder.
#[derive(Debug)]
pub struct Dir {
    fd: OwnedFd,
    rights: Rights,
    /// The mode to put back.
    locked: Option<u32>,
}

impl Dir {
    pub(crate) fn new(fd: OwnedFd, rights: Rights) -> Self {
        Self { fd, rights, locked: None }
    }

    /// A folder at a path that holds no link.
    pub fn open(real: &Path) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = fs::openat2(fs::CWD, real, flags, Mode::empty(), fs::ResolveFlags::NO_SYMLINKS)?;
        Ok(Self::new(fd, Rights::Caller))
    }

    /// A folder in the store, at a path that no sandbox can change.
    pub(crate) fn stored(path: &Path) -> io::Result<Self> {
        let parent = path.parent().ok_or(Errno::INVAL)?;
        let parent = fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Self::new(parent, Rights::Keeper).folder(path.file_name().ok_or(Errno::INVAL)?)
    }

    fn open_at(&self, name: &OsStr, flags: OFlags, mode: u32) -> rustix::io::Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        self.rights.apply(|| fs::openat(&self.fd, name, flags, Mode::from_raw_mode(mode)))
    }

    /// Opens an entry for reading. Returns the mode to put back, if `needed` had to be added.
    fn unlock(
        &self,
        name: &OsStr,
        flags: OFlags,
        needed: u32,
    ) -> io::Result<(OwnedFd, Option<u32>)> {
        let opened = self.open_at(name, flags, 0);
        let is_enough = |fd: &OwnedFd| {
            needed == 0o400 || fs::fstat(fd).is_ok_and(|it| it.st_mode & needed == needed)
        };
        match opened {
            Ok(fd) if self.rights != Rights::Keeper || is_enough(&fd) => return Ok((fd, None)),
            Ok(_) => {}
            Err(Errno::ACCESS) if self.rights == Rights::Keeper => {}
            Err(errno) => return Err(errno.into()),
        }
        let handle = self.open_at(name, OFlags::PATH | flags & OFlags::DIRECTORY, 0)?;
        let found = Meta::of(&handle)?;
        if !matches!(found.kind, Kind::File | Kind::Folder) {
            return Err(Errno::ACCESS.into());
        }
        fs::chmod(by_descriptor(&handle), Mode::from_raw_mode(found.mode | needed))?;
        let fd = fs::open(by_descriptor(&handle), flags | OFlags::CLOEXEC, Mode::empty())?;
        Ok((fd, Some(found.mode)))
    }

    /// A folder in this one.
    pub fn folder(&self, name: impl AsRef<OsStr>) -> io::Result<Self> {
        let (fd, locked) = self.unlock(name.as_ref(), OFlags::DIRECTORY, 0o500)?;
        Ok(Self { fd, rights: self.rights, locked })
    }

    /// A folder further down. An empty path gives this one.
    pub fn descend(&self, path: &Path) -> io::Result<Self> {
        let here = Self::new(self.fd.try_clone()?, self.rights);
        path.components().try_fold(here, |folder, part| match part {
            Component::Normal(name) => folder.folder(name),
            _ => Err(io::Error::other("the path leads out of its folder")),
        })
    }

    /// The folder that holds `path`, and the name in it.
    pub fn holder<'a>(&self, path: &'a Path) -> io::Result<(Self, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.descend(parent)?, name))
    }

    /// Its entries, in order of their names.
    pub fn list(&self) -> io::Result<Vec<(OsString, Kind)>> {
        let mut entries = Vec::new();
        for entry in self.rights.apply(|| fs::Dir::read_from(&self.fd))? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match plain_kind(entry.file_type()) {
                _ if name == "." || name == ".." => None,
                None => self.meta(name)?.map(|found| found.kind),
                kind => kind,
            };
            entries.extend(kind.map(|kind| (name.to_owned(), kind)));
        }
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Ok(entries)
    }

    /// What an entry is, if there is one.
    pub fn meta(&self, name: impl AsRef<OsStr>) -> io::Result<Option<Meta>> {
        match self.rights.apply(|| Meta::at(&self.fd, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW)) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    /// Opens a regular file for reading. A FIFO that was swapped in does not block us.
    pub fn read(&self, name: impl AsRef<OsStr>) -> io::Result<(File, Meta)> {
        let (fd, locked) = self.unlock(name.as_ref(), OFlags::NONBLOCK | OFlags::NOCTTY, 0o400)?;
        locked.map(|mode| fs::fchmod(&fd, Mode::from_raw_mode(mode))).transpose()?;
        let found = Meta::of(&fd)?;
        match found.kind {
            Kind::File => Ok((fd.into(), found)),
            _ => Err(io::Error::other("it is not a regular file")),
        }
    }

    /// What a link leads to.
    pub fn target(&self, name: impl AsRef<OsStr>) -> io::Result<OsString> {
        let target = self.rights.apply(|| fs::readlinkat(&self.fd, name.as_ref(), Vec::new()))?;
        Ok(OsString::from_vec(target.into_bytes()))
    }

    /// Makes a file that did not exist. The umask applies.
    pub fn create(&self, name: impl AsRef<OsStr>, mode: u32) -> io::Result<File> {
        Ok(self.open_at(name.as_ref(), NEW, mode & 0o777)?.into())
    }

    /// Opens a folder, which is made if there is none. The umask applies.
    pub fn make_folder(&self, name: impl AsRef<OsStr>, mode: u32) -> io::Result<Self> {
        let mode = Mode::from_raw_mode(mode | 0o700);
        match self.rights.apply(|| fs::mkdirat(&self.fd, name.as_ref(), mode)) {
            Ok(()) | Err(Errno::EXIST) => self.folder(name),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Puts a file in place of any but a folder. It gets its name only once `fill` has succeeded.
    pub fn put(
        &self,
        name: &OsStr,
        mode: u32,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.replace(name, |spare| {
            match self.open_at(".".as_ref(), OFlags::TMPFILE | OFlags::WRONLY, mode & 0o777) {
                Ok(fd) => {
                    let mut file = File::from(fd);
                    fill(&mut file)?;
                    let (path, follow) = (by_descriptor(&file), AtFlags::SYMLINK_FOLLOW);
                    Ok(self.rights.apply(|| fs::linkat(fs::CWD, path, &self.fd, spare, follow))?)
                }
                Err(Errno::OPNOTSUPP) => fill(&mut self.create(spare, mode)?),
                Err(errno) => Err(errno.into()),
            }
        })
    }

    /// Puts a link in place of anything but a folder.
    pub fn put_link(&self, name: &OsStr, target: &OsStr) -> io::Result<()> {
        self.replace(name, |spare| {
            Ok(self.rights.apply(|| fs::symlinkat(target, &self.fd, spare))?)
        })
    }

    /// Gives the entry `from` of `folder` a further name, in place of anything but a folder.
    pub fn put_same(&self, name: &OsStr, folder: &Self, from: &OsStr) -> io::Result<()> {
        let link = |name: &OsStr| {
            self.rights.apply(|| fs::linkat(&folder.fd, from, &self.fd, name, AtFlags::empty()))
        };
        match link(name) {
            Err(Errno::EXIST) => self.replace(name, |spare| Ok(link(spare)?)),
            linked => Ok(linked?),
        }
    }

    /// The spare name depends only on `name`, so a second try removes what a killed one left.
    fn replace(&self, name: &OsStr, make: impl FnOnce(&OsStr) -> io::Result<()>) -> io::Result<()> {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        let spare = OsString::from(format!(".bulkhead-{hash:016x}"));
        _ = self.remove(&spare);
        let rename = || Ok(self.rights.apply(|| fs::renameat(&self.fd, &spare, &self.fd, name))?);
        make(&spare).and_then(|()| rename()).inspect_err(|_| _ = self.remove(&spare))
    }

    /// Gives the entry `name` the name `to` in `folder`, as `rename(2)` does.
    pub fn rename(&self, name: &OsStr, folder: &Self, to: &OsStr) -> io::Result<()> {
        Ok(self.rights.apply(|| fs::renameat(&self.fd, name, &folder.fd, to))?)
    }

    /// Removes anything but a folder.
    pub fn remove(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(self.rights.apply(|| fs::unlinkat(&self.fd, name.as_ref(), AtFlags::empty()))?)
    }

    /// Removes an empty folder.
    pub fn remove_folder(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(self.rights.apply(|| fs::unlinkat(&self.fd, name.as_ref(), AtFlags::REMOVEDIR))?)
    }

    pub(crate) fn put_whiteout(&self, name: &OsStr) -> io::Result<()> {
        Ok(fs::mknodat(&self.fd, name, FileType::CharacterDevice, Mode::empty(), 0)?)
    }

    pub(crate) fn is_opaque(&self) -> bool {
        let mut value = [0; 1];
        fs::fgetxattr(&self.fd, OPAQUE, &mut value) == Ok(1) && value == *b"y"
    }

    pub(crate) fn set_opaque(&self) -> io::Result<()> {
        Ok(fs::fsetxattr(&self.fd, OPAQUE, b"y", fs::XattrFlags::empty())?)
    }

    /// The folder itself, with the mode that it has when it is not in use.
    pub fn own_meta(&self) -> io::Result<Meta> {
        Meta::of(&self.fd).map(|found| Meta { mode: self.locked.unwrap_or(found.mode), ..found })
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        _ = self.locked.map(|mode| fs::fchmod(&self.fd, Mode::from_raw_mode(mode)));
    }
}

fn by_descriptor(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Sets the time of the last change to the contents.
pub(crate) fn set_modified(file: impl AsFd, nanos: i64) -> io::Result<()> {
    const BILLION: i64 = 1_000_000_000;
    let time = Timespec { tv_sec: nanos.div_euclid(BILLION), tv_nsec: nanos.rem_euclid(BILLION) };
    Ok(fs::futimens(file, &Timestamps { last_access: time, last_modification: time })?)
}

/// Sets that and the mode.
pub(crate) fn set_mode_and_time(file: impl AsFd, mode: u32, modified: i64) -> io::Result<()> {
    set_modified(&file, modified)?;
    Ok(fs::fchmod(file, Mode::from_raw_mode(mode & 0o1777))?)
}

/// Copies a file as long as it was when it was opened. Holes stay holes, so a copy takes no more
/// space than its source.
pub(crate) fn copy_contents((from, meta): &(File, Meta), to: &mut File) -> io::Result<()> {
    if meta.allocated >= meta.len {
        return io::copy(&mut from.take(meta.len), to).map(drop);
    }
    let mut at = 0;
    while at < meta.len {
        let start = match fs::seek(from, fs::SeekFrom::Data(at)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        at = fs::seek(from, fs::SeekFrom::Hole(start))?.min(meta.len).max(start + 1);
        (&*from).seek(SeekFrom::Start(start))?;
        to.seek(SeekFrom::Start(start))?;
        io::copy(&mut from.take(at - start), to)?;
    }
    to.set_len(meta.len)
}
