//! Long-lived sandboxes, which outlast the process that made them.
//!
//! Each has a folder in the store, and while it runs a *keeper*: a detached copy of this program
//! that holds its [`Sandbox`](crate::Sandbox) and takes requests on a socket in that folder. One
//! that has no keeper, as after a reboot, gets a new one from the next command.
//!
//! ```no_run
//! use bulkhead_plan::{Plan, Profile};
//! use bulkhead_runtime::kept::Kept;
//! use bulkhead_runtime::{Command, Options};
//!
//! fn main() -> Result<(), bulkhead_runtime::Error> {
//!     bulkhead_runtime::launch_if_asked();
//!     let mut plan = Plan::new(Profile::Agent);
//!     plan.name = Some("first".into());
//!     let (first, _notes) = Kept::create(&plan, None, &Options::default())?;
//!     first.run(Command::new(["sh", "-c", "echo 42 >~/answer"]))?;
//!     let (second, _notes) = first.fork("second", &[])?;
//!     second.run(Command::new(["cat", "answer"]))?;
//!     Ok(())
//! }
//! ```

pub mod dial;
mod diff;
mod exec;
mod foreground;
mod hold;
mod keeper;
mod output;
mod place;
mod process;
pub(crate) mod protocol;
mod record;
mod review;
pub(crate) mod single;
mod snapshots;
mod traffic;
mod transfer;

use std::path::PathBuf;
use std::time::SystemTime;

use bulkhead_plan::Plan;
use bulkhead_plan::report::Denied;
use bulkhead_store::{Pins, Stacks};

pub use self::diff::Difference;
pub(crate) use self::foreground::Foreground;
pub(crate) use self::keeper::keep_if_asked;
pub use self::output::Output;
use self::place::{Place, Turn};
pub use self::process::{Handle, Process, Streams, resize};
pub(crate) use self::protocol::Peer;
pub use self::protocol::{HeldJob, JobInfo, Stats};
use self::protocol::{Reply, Request};
use self::record::Record;
pub use self::record::State;
pub use self::review::{Applied, OnConflict, Pending};
pub(crate) use self::traffic::Traffic;
pub use self::transfer::Files;
use crate::error::{Error, Result};
use crate::rules::{Change, Rules};
use crate::{Home, Launcher, Options, image};

/// A long-lived sandbox. Any number of processes and threads may use one at once.
#[derive(Clone, Debug)]
pub struct Kept {
    place: Place,
    launcher: Launcher,
}

/// What is known of a sandbox without asking its keeper.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// What it is granted.
    pub plan: Plan,
    /// Whether it runs.
    pub state: State,
    /// When it was made.
    pub created: SystemTime,
    /// When its lifetime ends.
    pub expires: Option<SystemTime>,
}

pub(crate) fn no_home() -> Error {
    Error::Refused("there is no home folder to store files in; set BULKHEAD_HOME".into())
}

impl Kept {
    /// Makes a sandbox and starts it, with the files of the snapshot `from` if one is named. The
    /// plan must have a name, and its timeout is each command's. Returns notes for the user too.
    pub fn create(
        plan: &Plan,
        from: Option<&str>,
        options: &Options,
    ) -> Result<(Self, Vec<String>)> {
        let name = plan.name.as_deref();
        let kept = Self::at(
            name.ok_or_else(|| Error::Refused("a sandbox needs a name; add --name".into()))?,
            options,
        )?;
        let mut record = Record::new(plan)?;
        let image = image::resolve(plan, &kept.place.home, &|_| {})?;
        record.plan.image = image.as_ref().map(|image| image.id().to_string());

        let mut pins = Pins::default();
        let snapshot = from.map(|name| kept.place.store.snapshot(name, &mut pins)).transpose()?;
        let (finished, private) = snapshot.map(|it| (it.stacks, it.private)).unwrap_or_default();
        let notes = kept.begin(&record, finished, private, None)?;
        if from.is_none() {
            kept.fill(&record.plan, options).inspect_err(|_| _ = kept.remove(true))?;
        }
        Ok((kept, notes))
    }

    /// Puts a new sandbox in the store and starts it. One that cannot start is taken out again.
    fn begin(
        &self,
        record: &Record,
        finished: Stacks,
        private: bool,
        variables: Option<protocol::Variables>,
    ) -> Result<Vec<String>> {
        let turn = self
            .place
            .add(record, finished, private)
            .inspect_err(|_| _ = self.place.store.collect())?;
        self.start(&turn, variables).inspect_err(|_| _ = self.place.delete(&turn))
    }

    /// The sandbox of this name. Whether there is one shows when it is used.
    pub fn at(name: &str, options: &Options) -> Result<Self> {
        let home = options.home.clone().or_else(Home::find).ok_or_else(no_home)?;
        Ok(Self { place: Place::new(home, name)?, launcher: options.launcher.clone() })
    }

    /// Every sandbox, in order of their names.
    pub fn all(options: &Options) -> Result<Vec<Self>> {
        let home = options.home.clone().or_else(Home::find).ok_or_else(no_home)?;
        Ok(home.store().sandboxes()?.iter().flat_map(|name| Self::at(name, options)).collect())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.place.name
    }

    /// The state folder that it is in.
    pub fn home(&self) -> &Home {
        &self.place.home
    }

    /// Whether it exists, and has not been removed.
    pub fn exists(&self) -> bool {
        self.place.folder.exists()
    }

    /// Its plan and state.
    pub fn info(&self) -> Result<Info> {
        let record = self.place.record()?;
        let state = match self.place.running() {
            Some(running) => running.state,
            None if record.has_expired() => State::Expired,
            None => State::Stopped,
        };
        Ok(Info { state, created: record.created, expires: record.expires(), plan: record.plan })
    }

    /// What it uses. This neither starts nor wakes it.
    pub fn stats(&self) -> Result<Stats> {
        let state = self.info()?.state;
        if let Some(Ok(Reply::Stats(stats))) =
            self.place.connect().map(|keeper| keeper.ask(&Request::Stats))
        {
            return Ok(stats);
        }
        let mut stacks = self.place.store.stacks(self.name())?;
        let tops = stacks.each().into_iter().filter_map(|stack| stack.first());
        let written = tops.flat_map(|top| self.place.store.written_to(top));
        let disk_bytes = written.filter_map(|it| bulkhead_store::measure(&it, &mut || true)).sum();
        Ok(Stats { state, disk_bytes, ..Stats::default() })
    }

    /// [`Kept::stats`] for a caller who asks often: the disk's figure may be some seconds old.
    /// `None` if it is stopped.
    pub fn glance(&self) -> Option<Stats> {
        match self.place.connect()?.ask(&Request::Glance) {
            Ok(Reply::Stats(stats)) => Some(stats),
            _ => None,
        }
    }

    /// The bytes that may still be written to it. Nothing else holds a writer who uses
    /// [`Kept::files`] to the disk limit.
    pub fn room(&self) -> Result<u64> {
        match self.keeper(&Request::Room)?.1 {
            Reply::Room(bytes) => Ok(bytes),
            _ => Err(protocol::unexpected()),
        }
    }

    /// What the gateway has refused since the last call, or the last command's report.
    pub fn take_denials(&self) -> Result<Vec<Denied>> {
        match self.place.connect().map(|keeper| keeper.ask(&Request::Denials)).transpose()? {
            Some(Reply::Denials(denials)) => Ok(denials),
            _ => Ok(Vec::new()),
        }
    }

    /// Freezes its processes until [`Kept::resume`]. Commands are refused meanwhile.
    pub fn pause(&self) -> Result<()> {
        self.keeper(&Request::Pause).map(drop)
    }

    /// Lets it go on, or starts it if it is stopped.
    pub fn resume(&self) -> Result<()> {
        self.keeper(&Request::Resume).map(drop)
    }

    /// Kills its processes and ends its keeper. Its files stay. Returns the host's files that it
    /// has changed since its start, and that the host may run by itself.
    pub fn stop(&self) -> Result<Vec<PathBuf>> {
        self.end(&self.place.turn()?)
    }

    /// Stops it, and removes its files. Without `force`, changes that wait for review keep it.
    /// Returns what [`Kept::stop`] does.
    pub fn remove(&self, force: bool) -> Result<Vec<PathBuf>> {
        let turn = self.place.turn()?;
        if !force {
            // It stays frozen from the look until its end, so it cannot write in between.
            let held = self.hold(&turn)?;
            self.refuse_unapplied()?;
            held.unmount(true)?;
            let review = held.quit();
            self.end(&turn)?;
            return self.place.delete(&turn).map(|()| review);
        }
        let review = self.end(&turn)?;
        self.place.delete(&turn).map(|()| review)
    }

    /// Removes it, unless its name has gone to a sandbox with another [`Info::created`]. With
    /// changes that wait for review it is only stopped.
    pub fn remove_if_created(&self, created: SystemTime) -> Result<()> {
        let turn = self.place.turn()?;
        if self.place.record()?.created == created {
            self.end(&turn)?;
            self.refuse_unapplied()?;
            self.place.delete(&turn)?;
        }
        Ok(())
    }

    /// The output of its background commands.
    pub fn output(&self) -> Result<Output> {
        self.place.record().map(|_| Output::of(self.place.clone()))
    }

    /// Adds a record to its audit log: an object with a `kind`. It is started if need be.
    pub fn note(&self, record: serde_json::Value) -> Result<()> {
        self.keeper(&Request::Note(record)).map(drop)
    }

    /// Makes `changes` to its host rules in order, up to the first that fails. They last.
    pub fn change_rules(&self, changes: &[Change]) -> Result<Rules> {
        match self.keeper(&Request::Rules(changes.into()))?.1 {
            Reply::Rules(rules) => Ok(rules),
            _ => Err(protocol::unexpected()),
        }
    }

    fn end(&self, turn: &Turn) -> Result<Vec<PathBuf>> {
        let review = self.place.connect().map(|keeper| keeper.quit()).unwrap_or_default();
        self.place.await_end(turn, true).map(|_alive| review)
    }
}
