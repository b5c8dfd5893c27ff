//! A sandbox's folder in the store, and its two locks.
//!
//! The *turn* is held for the length of anything that starts, ends or reshapes the sandbox. The
//! *life* is held by the process that has its layers mounted.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bulkhead_store::{Pins, Stacks, Store, record};
use rustix::process::{Pid, Signal, kill_process};

use super::protocol::Peer;
use super::record::{Record, Running, State};
use crate::Home;
use crate::error::{Error, Result, Step};
use crate::rules::Rules;

const RECORD: &str = "sandbox.json";
const RUNNING: &str = "running.json";
/// Its host rules, once they have been changed.
const RULES: &str = "rules.json";
/// Is there once it has reached a private host.
const PRIVATE: &str = "private";
const LIFE: &str = "life";
const SOCKET: &str = "socket";
/// How long a keeper that takes no more requests may need to end.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Place {
    pub home: Home,
    pub store: Store,
    pub name: String,
    pub folder: PathBuf,
}

/// Proof that it is this process's turn.
#[derive(Debug)]
pub struct Turn(#[expect(dead_code, reason = "it is held for its lock")] File);

impl Place {
    pub fn new(home: Home, name: &str) -> Result<Self> {
        let store = home.store();
        Ok(Self { folder: store.sandbox(name)?, home, store, name: name.into() })
    }

    fn missing(&self) -> Error {
        Error::Refused(format!("there is no sandbox {}; `bulkhead ls` lists them", self.name))
    }

    fn taken(&self) -> Error {
        let name = &self.name;
        Error::Refused(format!(
            "there is a sandbox {name} already; choose another name, or `bulkhead rm {name}`"
        ))
    }

    pub fn refuse_taken(&self) -> Result<()> {
        if self.folder.exists() { Err(self.taken()) } else { Ok(()) }
    }

    /// Makes the folder, with new layers on top of `finished`.
    pub fn add(&self, record: &Record, mut finished: Stacks, private: bool) -> Result<Turn> {
        self.refuse_taken()?;
        let mut pins = Pins::default();
        self.put_tops(record, &mut finished, &mut pins)?;
        let added = self.store.add_sandbox(&self.name, &finished, |folder| {
            record::write(&folder.join(RECORD), record)?;
            let marks = [LIFE].into_iter().chain(private.then_some(PRIVATE));
            marks
                .into_iter()
                .try_for_each(|mark| record::write(&folder.join(mark), &serde_json::Map::new()))
        });
        added?.map(Turn).ok_or_else(|| self.taken())
    }

    /// Turns finished layers into the stacks of a sandbox with `record`.
    pub fn put_tops(&self, record: &Record, stacks: &mut Stacks, pins: &mut Pins) -> Result<()> {
        if record.reviewed().is_none() && !stacks.project.is_empty() {
            return Err(Error::Refused(
                "the snapshot holds changes to a workspace, so it needs a sandbox with --workspace-mode review".into(),
            ));
        }
        for stack in stacks.each().into_iter().take(1 + usize::from(record.reviewed().is_some())) {
            *stack = self.store.on_top_of(std::mem::take(stack), pins)?;
        }
        Ok(())
    }

    /// Removes the folder, and the layers that only it used. Its processes must be gone.
    pub fn delete(&self, _: &Turn) -> Result<()> {
        self.home.images().release(&self.name)?;
        Ok(self.store.remove_sandbox(&self.name)?)
    }

    pub fn turn(&self) -> Result<Turn> {
        self.lock(File::lock)
    }

    /// Keeps the sandbox as it is, without keeping out others who only want that.
    pub fn shared_turn(&self) -> Result<Turn> {
        self.lock(File::lock_shared)
    }

    fn lock(&self, take: fn(&File) -> io::Result<()>) -> Result<Turn> {
        loop {
            let lock = match File::open(&self.folder) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Err(self.missing()),
                lock => lock.step_on("open", &self.folder)?,
            };
            let locked =
                take(&lock).and_then(|()| lock.metadata()).step_on("lock", &self.folder)?;
            // It may have been removed, and another made, while we waited.
            if self.folder.metadata().is_ok_and(|named| named.ino() == locked.ino()) {
                return Ok(Turn(lock));
            }
        }
    }

    pub fn record(&self) -> Result<Record> {
        let mut record: Record =
            record::read(&self.folder.join(RECORD))?.ok_or_else(|| self.missing())?;
        if let Some(Rules { allow, deny }) = record::read(&self.folder.join(RULES))? {
            (record.plan.network.allow, record.plan.network.deny) = (allow, deny);
        }
        Ok(record)
    }

    pub fn save_rules(&self, rules: &Rules) -> Result<()> {
        Ok(record::write_durably(&self.folder.join(RULES), rules)?)
    }

    pub fn is_private(&self) -> bool {
        !matches!(fs::exists(self.folder.join(PRIVATE)), Ok(false))
    }

    pub fn mark_private(&self) -> io::Result<()> {
        File::create(self.folder.join(PRIVATE)).map(drop)
    }

    /// `None` if no process has the sandbox.
    pub fn running(&self) -> Option<Running> {
        let life = File::open(self.folder.join(LIFE)).ok()?;
        life.try_lock_shared().err()?;
        Some(self.last_said().unwrap_or(Running { state: State::Running, ..Running::default() }))
    }

    fn last_said(&self) -> Option<Running> {
        record::read(&self.folder.join(RUNNING)).ok()?
    }

    pub fn say(&self, running: &Running) -> Result<()> {
        Ok(record::write(&self.folder.join(RUNNING), running)?)
    }

    /// Call last, before the life is given up.
    pub fn say_nothing(&self) {
        _ = fs::remove_file(self.folder.join(RUNNING));
    }

    /// Waits for a keeper that is ending, clears up after one that was killed, and returns the
    /// life. With `insist`, a keeper that does not end is killed.
    pub fn await_end(&self, _: &Turn, insist: bool) -> Result<File> {
        let life = File::open(self.folder.join(LIFE)).step_on("open", &self.folder)?;
        let start = Instant::now();
        while life.try_lock().is_err() {
            let (name, said) = (&self.name, self.running());
            match said.filter(|it| it.state == State::Foreground || start.elapsed() > PATIENCE) {
                None => {}
                Some(Running { state: State::Foreground, .. }) => {
                    return Err(Error::Refused(format!(
                        "a `bulkhead run` has {name}; wait for its end"
                    )));
                }
                Some(Running { pid, .. }) if insist && start.elapsed() < PATIENCE * 2 => {
                    _ = Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::KILL));
                }
                Some(_) => {
                    return Err(Error::Refused(format!(
                        "{name} does not answer; `bulkhead stop {name}` ends it"
                    )));
                }
            }
            sleep(
                Duration::from_micros(200).max(start.elapsed() / 8).min(Duration::from_millis(100)),
            );
        }
        if let Some(killed) = self.last_said() {
            killed.remains.clear();
            self.say_nothing();
        }
        Ok(life)
    }

    /// The folder's own path may be too long for a socket's.
    fn with_socket<T>(&self, act: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(&self.folder)?;
        act(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
    }

    pub fn listen(&self, _: &Turn) -> Result<UnixListener> {
        _ = fs::remove_file(self.folder.join(SOCKET));
        self.with_socket(UnixListener::bind).step_on("make a socket in", &self.folder)
    }

    /// `None` if no keeper listens.
    pub fn connect(&self) -> Option<Peer> {
        self.with_socket(UnixStream::connect).ok().map(Peer::new)
    }
}
