//! Watches folders in sandboxes, from outside.
//!
//! A user gets only 128 inotify instances, so the whole server shares one. A folder is opened
//! through its sandbox's root and with that sandbox's rights, and is then watched by descriptor.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use bulkhead_runtime::store::{Kind as Stored, Root};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::sync::mpsc;

use super::{Access, Sandbox, lock};
use crate::error::{Error, Kind, Result};

/// The most watches of one sandbox.
const MAX_WATCHES: usize = 64;
/// The most folders that those cover together.
const MAX_FOLDERS: usize = 4096;
/// The most events that wait for one watch's reader.
const MAX_WAITING: usize = 10_000;

const WANTED: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::EXCL_UNLINK);

/// What happened to an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// It was made, or moved here.
    Create,
    /// Its contents changed.
    Write,
    /// It was removed.
    Remove,
    /// It was moved away.
    Rename,
    /// Its mode, times or attributes changed.
    Chmod,
}

impl Happening {
    fn of(flags: ReadFlags) -> Option<Self> {
        let all = [
            (ReadFlags::CREATE | ReadFlags::MOVED_TO, Self::Create),
            (ReadFlags::MODIFY, Self::Write),
            (ReadFlags::DELETE | ReadFlags::DELETE_SELF, Self::Remove),
            (ReadFlags::MOVED_FROM | ReadFlags::MOVE_SELF, Self::Rename),
            (ReadFlags::ATTRIB, Self::Chmod),
        ];
        all.into_iter().find(|(bits, _)| flags.intersects(*bits)).map(|(_, what)| what)
    }
}

/// One change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The entry's path from the watched folder. It is empty for that folder itself.
    pub path: PathBuf,
    /// What happened to it.
    pub what: Happening,
}

/// Why a watch did not begin, or has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum Ended {
    #[error("a sandbox may have {MAX_WATCHES} watches; stop one")]
    TooManyWatches,
    #[error("a sandbox's watches may cover {MAX_FOLDERS} folders; watch a smaller tree")]
    TooManyFolders,
    #[error("the host has no inotify watch left; raise fs.inotify.max_user_watches")]
    HostIsFull,
    /// [`MAX_WAITING`], or the kernel's queue.
    #[error("events were lost, since they came faster than they were read; watch again")]
    Overflow,
    #[error("the watch has ended, since its folder or its sandbox's processes are gone")]
    Gone,
}

impl From<Ended> for Error {
    fn from(why: Ended) -> Self {
        if why == Ended::Gone { Kind::NotFound } else { Kind::Quota }.because(why.to_string())
    }
}

/// All the server's watches. The instance and its thread come with the first.
#[derive(Debug, Default)]
pub struct Watches(Arc<Mutex<Table>>);

#[derive(Debug, Default)]
struct Table {
    inotify: Option<Arc<OwnedFd>>,
    next: u64,
    watches: HashMap<u64, Entry>,
    /// The kernel has one descriptor for a folder, however many watches cover it.
    users: HashMap<i32, HashSet<u64>>,
}

#[derive(Debug)]
struct Entry {
    sandbox: String,
    root: Arc<Root>,
    top: PathBuf,
    recursive: bool,
    /// Each folder's path from `top`.
    folders: HashMap<i32, PathBuf>,
    events: mpsc::Sender<Change>,
    ended: Arc<OnceLock<Ended>>,
}

/// One watch. It ends when this is dropped.
pub struct Watch {
    id: u64,
    table: Arc<Mutex<Table>>,
    events: mpsc::Receiver<Change>,
    ended: Arc<OnceLock<Ended>>,
}

impl Access {
    /// Begins to watch a folder, and all beneath it if `recursive`.
    pub async fn watch(&self, path: &str, recursive: bool) -> Result<Watch> {
        let sandbox = self.sandbox.clone();
        let begin = self.on_path("watch", path, move |files, top| {
            files.root.folder(top)?;
            Ok(sandbox.manager.watches.begin(sandbox.id(), files.root, top, recursive))
        });
        begin.await?
    }
}

impl Sandbox {
    /// Call once its folders may have been mounted anew. This blocks.
    pub(super) fn renew_watches(&self) {
        if lock(&self.manager.watches.0).of(self.id()).next().is_some() {
            let root = self.kept.files("renew watches").ok().map(|files| files.root);
            self.manager.watches.follow(self.id(), root);
        }
    }

    pub(super) fn end_watches(&self) {
        self.manager.watches.follow(self.id(), None);
    }
}

impl Watches {
    fn begin(&self, sandbox: &str, root: Root, top: &Path, recursive: bool) -> Result<Watch> {
        let mut table = lock(&self.0);
        if table.of(sandbox).filter(|(_, entry)| !entry.events.is_closed()).count() >= MAX_WATCHES {
            return Err(Ended::TooManyWatches.into());
        }
        if table.inotify.is_none() {
            table.inotify =
                Some(self.listen().map_err(|cause| Error::of_host("use inotify", cause))?);
        }
        // What is queued for a folder that is watched already is older than this watch.
        table.read();
        table.next += 1;
        let (id, ended) = (table.next, Arc::<OnceLock<_>>::default());
        let (sender, events) = mpsc::channel(MAX_WAITING);
        let entry = Entry {
            sandbox: sandbox.into(),
            root: root.into(),
            top: top.into(),
            recursive,
            folders: HashMap::new(),
            events: sender,
            ended: ended.clone(),
        };
        table.watches.insert(id, entry);
        table.cover(id, PathBuf::new(), false).inspect_err(|why| table.end(id, *why))?;
        Ok(Watch { id, table: self.0.clone(), events, ended })
    }

    fn listen(&self) -> io::Result<Arc<OwnedFd>> {
        let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?);
        let (fd, table) = (inotify.clone(), self.0.clone());
        std::thread::Builder::new().name("watches".into()).spawn(move || {
            loop {
                _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], None);
                lock(&table).read();
            }
        })?;
        Ok(inotify)
    }

    /// Moves a sandbox's watches to its new root, or ends them if it has none.
    fn follow(&self, sandbox: &str, root: Option<Root>) {
        let (mut table, root) = (lock(&self.0), root.map(Arc::new));
        table.read();
        for id in table.of(sandbox).map(|(id, _)| *id).collect::<Vec<_>>() {
            table.uncover(id, Path::new(""));
            let moved = match (table.watches.get_mut(&id), &root) {
                (Some(entry), Some(root)) if root.folder(&entry.top).is_ok() => {
                    entry.root = root.clone();
                    table.cover(id, PathBuf::new(), false)
                }
                _ => Err(Ended::Gone),
            };
            _ = moved.inspect_err(|why| table.end(id, *why));
        }
    }
}

impl Table {
    fn of(&self, sandbox: &str) -> impl Iterator<Item = (&u64, &Entry)> {
        self.watches.iter().filter(move |(_, entry)| entry.sandbox == sandbox)
    }

    /// Watches a folder, and with it its tree if the watch is recursive. A folder that `is_new`
    /// may have been filled before we came, so what is in it is reported as made.
    fn cover(&mut self, id: u64, from: PathBuf, is_new: bool) -> Result<(), Ended> {
        let sandbox = &self.watches.get(&id).ok_or(Ended::Gone)?.sandbox;
        let covered: usize = self.of(sandbox).map(|(_, entry)| entry.folders.len()).sum();
        let mut room = MAX_FOLDERS.saturating_sub(covered);
        let (inotify, entry) =
            self.inotify.as_ref().zip(self.watches.get_mut(&id)).ok_or(Ended::Gone)?;
        let mut left = vec![from];
        while let Some(path) = left.pop() {
            room = room.checked_sub(1).ok_or(Ended::TooManyFolders)?;
            // One that is gone, or is closed to the sandbox, has nothing to report.
            let Ok(folder) = entry.root.folder(&entry.top.join(&path)) else { continue };
            let by_descriptor = format!("/proc/self/fd/{}", folder.as_fd().as_raw_fd());
            let descriptor = match inotify::add_watch(inotify, by_descriptor, WANTED) {
                Ok(descriptor) => descriptor,
                Err(Errno::NOSPC | Errno::NOMEM) => return Err(Ended::HostIsFull),
                Err(_) => continue,
            };
            self.users.entry(descriptor).or_default().insert(id);
            if entry.folders.insert(descriptor, path.clone()).is_some() || !entry.recursive {
                continue;
            }
            for (name, kind) in folder.list().unwrap_or_default() {
                if is_new {
                    entry.tell(path.join(&name), Happening::Create)?;
                }
                left.extend((kind == Stored::Folder).then(|| path.join(name)));
            }
        }
        Ok(())
    }

    /// Stops watching a folder and its tree.
    fn uncover(&mut self, id: u64, from: &Path) {
        let Some(entry) = self.watches.get_mut(&id) else { return };
        for (descriptor, _) in entry.folders.extract_if(|_, path| path.starts_with(from)) {
            let users = self.users.entry(descriptor).or_default();
            users.remove(&id);
            if let Some(inotify) = self.inotify.as_ref().filter(|_| users.is_empty()) {
                self.users.remove(&descriptor);
                _ = inotify::remove_watch(inotify, descriptor);
            }
        }
    }

    fn end(&mut self, id: u64, why: Ended) {
        self.uncover(id, Path::new(""));
        if let Some(entry) = self.watches.get(&id) {
            _ = entry.ended.set(why);
        }
        self.watches.remove(&id);
    }

    /// Hands out what the kernel has queued, or a bounded part of a flood.
    fn read(&mut self) {
        let Some(inotify) = self.inotify.clone() else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut count = 0;
        while count < MAX_WAITING || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            count += 1;
            let (descriptor, flags) = (event.wd(), event.events());
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                let all: Vec<_> = self.watches.keys().copied().collect();
                all.into_iter().for_each(|id| self.end(id, Ended::Overflow));
            }
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            for id in self.users.get(&descriptor).cloned().unwrap_or_default() {
                _ = self.pass_on(id, descriptor, flags, name).inspect_err(|why| self.end(id, *why));
            }
        }
    }

    fn pass_on(
        &mut self,
        id: u64,
        descriptor: i32,
        flags: ReadFlags,
        name: Option<&OsStr>,
    ) -> Result<(), Ended> {
        let Some(entry) = self.watches.get_mut(&id) else { return Ok(()) };
        let Some(mut path) = entry.folders.get(&descriptor).cloned() else { return Ok(()) };
        if flags.contains(ReadFlags::IGNORED) {
            entry.folders.remove(&descriptor);
            self.users.remove(&descriptor);
            return Ok(());
        }
        // What happens to an inner folder itself is told by its parent.
        let is_ours = name.is_some() || path.as_os_str().is_empty();
        let Some(what) = Happening::of(flags).filter(|_| is_ours) else { return Ok(()) };
        path.extend(name);
        entry.tell(path.clone(), what)?;
        if entry.recursive && name.is_some() && flags.contains(ReadFlags::ISDIR) {
            match what {
                Happening::Create => self.cover(id, path, flags.contains(ReadFlags::CREATE))?,
                Happening::Rename | Happening::Remove => self.uncover(id, &path),
                Happening::Write | Happening::Chmod => {}
            }
        }
        Ok(())
    }
}

impl Entry {
    fn tell(&self, path: PathBuf, what: Happening) -> Result<(), Ended> {
        self.events.try_send(Change { path, what }).map_err(|_| Ended::Overflow)
    }
}

impl Watch {
    /// Waits for the next changes.
    pub async fn next(&mut self) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        match self.events.recv_many(&mut changes, 256).await {
            0 => Err(self.why().into()),
            _ => Ok(changes),
        }
    }

    /// Every change up to this moment that has not been taken. This blocks.
    pub fn take(&mut self) -> Result<Vec<Change>> {
        let mut table = lock(&self.table);
        table.read();
        let changes: Vec<_> = std::iter::from_fn(|| self.events.try_recv().ok()).collect();
        if changes.is_empty() && self.has_ended() { Err(self.why().into()) } else { Ok(changes) }
    }

    pub fn has_ended(&self) -> bool {
        self.ended.get().is_some()
    }

    /// Its sandbox's root, and its folder, unless it has ended.
    pub fn place(&self) -> Option<(Arc<Root>, PathBuf)> {
        lock(&self.table).watches.get(&self.id).map(|entry| (entry.root.clone(), entry.top.clone()))
    }

    fn why(&self) -> Ended {
        self.ended.get().copied().unwrap_or(Ended::Gone)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // The table may be held for as long as a large tree takes to list.
        let (table, id) = (self.table.clone(), self.id);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || lock(&table).end(id, Ended::Gone));
        }
    }
}
