//! Watches a sandbox's stored files from outside: holds it to its disk limit, and takes the bases
//! of a review.
//!
//! An unprivileged user can set no quota, so this measures. The host's free space is cheap to
//! read, and says when the sandbox can have used up what was left of its limit.

use std::fmt::{self, Display};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bulkhead_jail::processes;
use bulkhead_plan::sync::lock;
use bulkhead_plan::text::size;
use bulkhead_store::review::Review;
use bulkhead_store::{Dir, MAX_DEPTH, Meta, Root, measure};
use bulkhead_sys::signal::with_all_blocked;
use rustix::fs::{Mode, OFlags, fstatvfs, openat};
use rustix::process::{Signal, pidfd_send_signal};

/// Between two looks at the free space: while it changes, and while it does not.
const BUSY_TICK: Duration = Duration::from_millis(5);
const QUIET_TICK: Duration = Duration::from_millis(40);
/// Work that free space does not call for rests this many times as long as it took.
const REST: u32 = 50;
/// At the end of a command that wrote, a count that is this cheap is always made.
const CHEAP: Duration = Duration::from_millis(20);
/// How much a sandbox that is over its limit may still grow, as removing files can take space.
const SLACK: u64 = 1 << 20;
/// What is left to the host: this, or a fiftieth of a smaller disk.
const RESERVE: u64 = 256 << 20;
/// A fall of less than this into the reserve is not laid at the sandbox's door.
const NOTICEABLE: u64 = 16 << 20;
/// Removed files at these paths are in memory.
const IN_MEMORY: [&[u8]; 4] = [b"/memfd:", b"/dev/", b"/run/", b"/SYSV"];

/// Why a sandbox was killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overrun {
    Limit(u64),
    TooDeep,
    HostFull,
}

impl Display for Overrun {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Limit(limit) => write!(
                out,
                "no space is left under the disk limit of {}, so the sandbox's processes were \
                 killed; remove files, or raise it with --disk",
                size(*limit)
            ),
            Self::TooDeep => write!(
                out,
                "folders nest over {MAX_DEPTH} deep, too deep to count against the disk limit, so \
                 the sandbox's processes were killed; remove them"
            ),
            Self::HostFull => write!(
                out,
                "the host's disk has nearly no space left, so the sandbox's processes were killed; \
                 make room on the disk of BULKHEAD_HOME"
            ),
        }
    }
}

/// What a steward looks after.
#[derive(Debug)]
pub struct Charge {
    pub counted: Vec<PathBuf>,
    pub limit: Option<u64>,
    pub review: Option<Review>,
}

/// Free bytes and inodes.
type Free = (u64, u64);

/// When a piece of work was last done, what it took, and what was free then.
#[derive(Clone, Copy, Debug)]
struct Done {
    at: Instant,
    took: Duration,
    free: Free,
}

impl Done {
    fn is_due(&self, free: Free) -> bool {
        free != self.free && self.at.elapsed() >= QUIET_TICK.max(self.took * REST)
    }
}

#[derive(Debug)]
struct Books {
    charge: Charge,
    used: u64,
    /// For a sandbox that was over its limit when its command began: what it used then.
    excused: Option<u64>,
    counted: Option<Done>,
    settled: Option<Done>,
}

#[derive(Debug)]
struct Shared {
    disk: File,
    books: Mutex<Books>,
    /// The most that has been free since the sandbox last had no processes.
    most_free: Mutex<u64>,
    /// Its root, and its init.
    jail: OnceLock<(Root, OwnedFd)>,
    overrun: OnceLock<Overrun>,
    resting: AtomicBool,
    over: AtomicBool,
}

/// Dropping it ends its thread.
#[derive(Debug)]
pub struct Steward {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Steward {
    /// `full` says that the sandbox was last found over its limit.
    pub fn new(home: &Path, charge: Charge, full: bool) -> io::Result<Self> {
        let excused = full.then_some(0);
        let books = Books { charge, used: 0, excused, counted: None, settled: None }.into();
        let (most_free, jail, overrun, over) = Default::default();
        let (disk, resting) = (File::open(home)?, AtomicBool::new(true));
        let shared = Shared { disk, books, most_free, jail, overrun, resting, over };
        Ok(Self { shared: shared.into(), thread: None })
    }

    pub fn has_limit(&self) -> bool {
        self.shared.books().charge.limit.is_some()
    }

    pub fn attend(&mut self, root: Root, init: OwnedFd) -> io::Result<()> {
        _ = self.shared.jail.set((root, init));
        let shared = self.shared.clone();
        let spawn = || thread::Builder::new().name("steward".into()).spawn(move || shared.watch());
        with_all_blocked(spawn).map(|thread| self.thread = Some(thread))
    }

    /// There is one once the jail stands.
    pub fn root(&self) -> Option<&Root> {
        self.shared.jail.get().map(|(root, _)| root)
    }

    /// Says whether the sandbox can be writing. While it cannot, the thread sleeps.
    pub fn set_active(&self, active: bool) {
        if self.shared.resting.swap(!active, Relaxed) && active {
            *lock(&self.shared.most_free) = self.shared.free().0;
            self.thread.iter().for_each(|it| it.thread().unpark());
        }
    }

    /// Call before a command. If the sandbox is over its limit, returns what to tell the user.
    pub fn admit(&self) -> Option<String> {
        let mut books = self.shared.books();
        if books.excused.is_some() {
            self.shared.count(&mut books);
            books.excused =
                Some(books.used).filter(|used| books.charge.limit.is_some_and(|it| *used > it));
        }
        self.set_active(true);
        let limit = books.excused.and(books.charge.limit)?;
        Some(format!(
            "no space is left under the disk limit of {}: until files are removed, commands cannot write",
            size(limit)
        ))
    }

    /// Call after a command. `wrote` says that it may have written.
    pub fn check(&self, wrote: bool) -> Option<Overrun> {
        let mut books = self.shared.books();
        let thorough = wrote && books.counted.is_none_or(|it| it.took <= CHEAP);
        if thorough || books.counted.is_some() {
            self.shared.judge(&mut books, thorough);
        }
        self.shared.settle(&mut books);
        self.overrun()
    }

    pub fn overrun(&self) -> Option<Overrun> {
        self.shared.overrun.get().copied()
    }

    /// Whether the next start should count before it lets a command write.
    pub fn is_full(&self) -> bool {
        self.overrun().is_some() || self.shared.books().excused.is_some()
    }

    /// The space in use now.
    pub fn used(&self) -> u64 {
        let mut books = self.shared.books();
        self.shared.count(&mut books);
        books.used
    }

    /// The same as of the last count, unless another is due.
    pub fn roughly_used(&self) -> u64 {
        let mut books = self.shared.books();
        if books.counted.is_none_or(|it| it.is_due(self.shared.free())) {
            self.shared.count(&mut books);
        }
        books.used
    }

    /// What may still be written, under the limit and short of the host's reserve.
    pub fn room(&self) -> u64 {
        let limit = self.shared.books().charge.limit.unwrap_or(u64::MAX);
        let disk = fstatvfs(&self.shared.disk).map_or(0, |it| it.f_blocks * it.f_frsize);
        let spare = self.shared.free().0.saturating_sub(RESERVE.min(disk / 50));
        limit.saturating_sub(self.used()).min(spare)
    }

    /// Takes the last bases.
    pub fn finish(self) {
        self.shared.over.store(true, Relaxed);
        self.shared.settle(&mut self.shared.books());
    }
}

impl Drop for Steward {
    fn drop(&mut self) {
        self.shared.over.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

impl Shared {
    fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
    }

    fn watch(&self) {
        let (mut last, mut tick) = (self.free(), QUIET_TICK);
        while !self.over.load(Relaxed) {
            if self.resting.load(Relaxed) || self.overrun.get().is_some() {
                thread::park();
                continue;
            }
            thread::park_timeout(tick);
            let (mut books, free) = (self.books(), self.free());
            if self.resting.load(Relaxed) || !self.may_go_on() {
                continue;
            }
            self.judge(&mut books, false);
            if books.settled.is_none_or(|it| it.is_due(free)) {
                self.settle(&mut books);
            }
            (last, tick) = (free, if free.0 + SLACK < last.0 { BUSY_TICK } else { QUIET_TICK });
        }
    }

    fn free(&self) -> Free {
        fstatvfs(&self.disk)
            .map_or((0, 0), |it| (it.f_bavail.saturating_mul(it.f_frsize), it.f_ffree))
    }

    /// Kills a sandbox during whose work the host has come close to a full disk. This needs no
    /// count, so it also stops space that a count cannot see.
    fn may_go_on(&self) -> bool {
        if let Ok(disk) = fstatvfs(&self.disk)
            && !self.resting.load(Relaxed)
        {
            let (free, mut most) =
                (disk.f_bavail.saturating_mul(disk.f_frsize), lock(&self.most_free));
            *most = free.max(*most);
            let reserve = RESERVE.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 50);
            if free < reserve && *most - free > NOTICEABLE {
                self.kill(Overrun::HostFull);
            }
        }
        !self.over.load(Relaxed) && self.overrun.get().is_none()
    }

    fn judge(&self, books: &mut Books, thorough: bool) {
        let Some(limit) = books.charge.limit.filter(|_| self.overrun.get().is_none()) else {
            return;
        };
        let ceiling = books.excused.map_or(limit, |used| used.saturating_add(SLACK));
        let (free, left) = (self.free(), ceiling.saturating_sub(books.used));
        let is_due = |last: Done| last.is_due(free) || last.free.0.saturating_sub(free.0) > left;
        if thorough || books.counted.is_none_or(is_due) {
            self.count(books);
            match books.used {
                u64::MAX if ceiling < u64::MAX => self.kill(Overrun::TooDeep),
                used if used > ceiling => self.kill(Overrun::Limit(limit)),
                _ => {}
            }
        }
    }

    fn count(&self, books: &mut Books) {
        let (began, free) = (Instant::now(), self.free());
        let each =
            books.charge.counted.iter().map(|folder| measure(folder, &mut || self.may_go_on()));
        let removed = self.jail.get().and_then(|(root, _)| removed_but_open(root).ok());
        books.used =
            each.sum::<Option<u64>>().map_or(u64::MAX, |named| named + removed.unwrap_or(0));
        books.counted = Some(Done { at: Instant::now(), took: began.elapsed(), free });
    }

    /// A base that cannot be taken now is tried again by `diff`, which says why.
    fn settle(&self, books: &mut Books) {
        let (began, free) = (Instant::now(), self.free());
        _ = books.charge.review.as_mut().map(Review::settle);
        books.settled = Some(Done { at: Instant::now(), took: began.elapsed(), free });
    }

    fn kill(&self, why: Overrun) {
        _ = self.overrun.set(why);
        _ = self.jail.get().map(|(_, init)| pidfd_send_signal(init, Signal::KILL));
    }
}

/// The space in files that have no name left, as far as their holders' descriptors show.
fn removed_but_open(root: &Root) -> io::Result<u64> {
    let proc = root.processes()?;
    let mut seen = std::collections::BTreeMap::new();
    for pid in processes::numbers(&proc) {
        let open = |proc: &Dir| proc.descend(Path::new(&format!("{}/fd", pid.as_raw_pid())));
        let Ok(fds) = open(&proc) else { continue };
        for (number, _) in fds.list().unwrap_or_default() {
            let is_on_disk = |path: &[u8]| {
                path.ends_with(b" (deleted)") && !IN_MEMORY.iter().any(|it| path.starts_with(it))
            };
            if fds.target(&number).is_ok_and(|path| is_on_disk(path.as_bytes()))
                && let Ok(file) =
                    openat(&fds, &number, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            {
                seen.extend(Meta::of(file).map(|found| (found.identity, found.allocated)));
            }
        }
    }
    Ok(seen.values().sum())
}
