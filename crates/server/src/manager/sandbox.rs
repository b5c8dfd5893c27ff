//! One sandbox of a server's: its record, its time, and its end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bulkhead_plan::Plan;
use bulkhead_plan::host::HostRule;
use bulkhead_runtime::kept::Kept;
use rusqlite::params;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::contexts::{ContextRecord, Contexts};
use super::processes::Processes;
use super::tools::Tools;
use super::travel::{Gifts, Travel};
use super::usage::{Meter, Reading};
use super::{Connection, Manager, blocking, lock};
use crate::db::{after, now_ms};
use crate::error::{Kind, Result};

/// Threads that may wait for one sandbox, so that one which stands still cannot take them all.
const WORKERS: usize = 8;

/// What becomes of a sandbox when its time is up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    #[default]
    Remove,
    Pause,
}

/// How a sandbox is while it is paused.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rest {
    /// Whether a pause at its timeout ends its processes.
    pub stops: bool,
    /// It is removed once it has been paused for this long.
    pub retention: Option<Duration>,
    /// When the present pause began.
    pub since_ms: Option<i64>,
}

impl Rest {
    pub fn end_ms(&self) -> Option<i64> {
        Some(self.since_ms?.saturating_add(self.retention?.as_millis() as i64))
    }
}

/// What the database has of a sandbox. Its plan is in the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub created_ms: i64,
    pub timeout: Option<Duration>,
    /// A paused sandbox does not expire.
    pub expires_ms: Option<i64>,
    pub on_timeout: OnTimeout,
    pub paused: bool,
    pub rest: Rest,
    /// Whether a call resumes it, in place of being refused.
    pub auto_resume: bool,
    /// Whether its ports answer anyone who knows their names.
    pub public: bool,
    /// The image, as the client named it.
    pub image: Option<String>,
    pub metadata: BTreeMap<String, String>,
    /// What an adapter keeps, under its own name.
    pub extra: BTreeMap<String, Value>,
    /// The tokens that have been given a pass to it.
    pub holders: BTreeSet<i64>,
    pub travel: Travel,
    pub(super) gifts: Gifts,
    /// Deny rules that only an operator may remove.
    pub(super) imposed: Vec<HostRule>,
    pub(super) contexts: Vec<ContextRecord>,
    pub(super) reading: Reading,
}

impl Record {
    /// Whether it differs from `other` in what a client can set while it is paused.
    fn differs(&self, other: &Self) -> bool {
        (self.timeout, self.rest.retention, &self.holders, &self.extra)
            != (other.timeout, other.rest.retention, &other.holders, &other.extra)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum To {
    Run,
    Pause,
    /// Stand still, to go on in another pod.
    Move,
}

#[derive(Debug)]
pub struct Sandbox {
    /// Rises in the order of making.
    pub number: i64,
    pub tenant: String,
    /// What it was granted. Its host rules may have changed since.
    pub plan: Plan,
    pub kept: Kept,
    pub manager: Arc<Manager>,
    /// Cancelled when its removal begins.
    pub gone: CancellationToken,
    /// Held for writing while a drain hands it over.
    pub leaving: tokio::sync::RwLock<()>,
    /// Whether another pod has it now.
    pub(super) has_left: AtomicBool,
    record: Mutex<Record>,
    workers: Arc<Semaphore>,
    /// Held while its state changes.
    pub(super) turn: Mutex<()>,
    pub(super) processes: Processes,
    pub(super) contexts: Contexts,
    pub(super) tools: Tools,
    pub(super) meter: Meter,
    /// Bytes that uploads may write before the disk is counted again.
    pub(super) room: tokio::sync::Mutex<u64>,
}

impl Sandbox {
    pub(super) fn new(
        manager: &Arc<Manager>,
        number: i64,
        tenant: String,
        kept: Kept,
        plan: Plan,
        record: Record,
    ) -> Arc<Self> {
        let (gone, turn, processes, contexts, tools, meter, room, leaving, has_left) =
            Default::default();
        let (manager, record) = (manager.clone(), record.into());
        Arc::new(Self {
            number,
            tenant,
            plan,
            kept,
            manager,
            gone,
            leaving,
            has_left,
            record,
            workers: Semaphore::new(WORKERS).into(),
            turn,
            processes,
            contexts,
            tools,
            meter,
            room,
        })
    }

    pub fn id(&self) -> &str {
        self.kept.name()
    }

    pub fn read<T>(&self, look: impl FnOnce(&Record) -> T) -> T {
        look(&lock(&self.record))
    }

    /// Changes its record, unless the change cannot be stored.
    pub fn write<T>(&self, change: impl FnOnce(&mut Record) -> T) -> Result<T> {
        let mut record = lock(&self.record);
        if self.has_left.load(Relaxed) {
            return Err(self.why_gone());
        }
        let mut changed = record.clone();
        let (outcome, db) = (change(&mut changed), self.manager.db.lock());
        changed.travel.changes += u64::from(changed.differs(&record));
        let mut update = db.prepare_cached("UPDATE sandboxes SET record = ?2 WHERE number = ?1")?;
        let text = serde_json::to_string(&changed)?;
        // If a power cut undid an offer, it could run here and in another pod.
        let must_last = changed.travel.offered && !record.travel.offered;
        let sync =
            |mode| must_last.then(|| db.pragma_update(None, "synchronous", mode)).transpose();
        let updated = sync("FULL").and_then(|_| update.execute(params![self.number, text]));
        sync("NORMAL").and(updated)?;
        *record = changed;
        Ok(outcome)
    }

    /// Does blocking work on it. A failure of one that has gone is reported as that.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (this, worker) = (self.clone(), self.workers.clone().acquire_owned().await);
        blocking(move || {
            let _worker = worker;
            work(&this).map_err(|error| {
                // The operator can remove it from the command line, and its lifetime can end.
                if !this.kept.exists() && this.is_listed() {
                    _ = this.remove_now();
                }
                if this.gone.is_cancelled() || this.is_leaving() { this.why_gone() } else { error }
            })
        })
        .await
    }

    /// Refuses one that is paused, unless it resumes by itself.
    pub async fn awake(self: &Arc<Self>) -> Result<()> {
        self.meter.touch();
        match self.read(|record| (record.paused, record.travel.goes_on, record.auto_resume)) {
            (false, ..) => Ok(()),
            (true, true, _) => self.run(|this| this.go_on()).await,
            (true, _, true) => self.run(|this| this.resume_now(None)).await,
            _ => Kind::Paused.fail("the sandbox is paused; resume it first"),
        }
    }

    /// Makes it expire after `timeout` from now.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.write(|record| {
            record.timeout = Some(timeout);
            record.expires_ms =
                Some(after(timeout)).filter(|_| !record.paused || record.travel.goes_on);
        })
    }

    /// Pauses it for a client. In a fleet with a store, it is stored too.
    pub async fn pause(self: &Arc<Self>, stops: bool) -> Result<()> {
        self.run(move |this| this.rest(stops)).await?;
        if let Some(handover) = self.manager.handover.get() {
            handover.keep(self).await;
        }
        Ok(())
    }

    pub(super) fn resume_now(&self, timeout: Option<Duration>) -> Result<()> {
        self.switch(&lock(&self.turn), To::Run, timeout)
    }

    /// Pauses one that runs, so that it can be moved. Its time goes on.
    pub fn suspend(&self) -> Result<()> {
        let turn = lock(&self.turn);
        if self.read(|it| it.paused) { Ok(()) } else { self.switch(&turn, To::Move, None) }
    }

    /// Resumes one that was only suspended.
    pub fn go_on(&self) -> Result<()> {
        let turn = lock(&self.turn);
        if self.read(|it| it.travel.goes_on) { self.switch(&turn, To::Run, None) } else { Ok(()) }
    }

    fn switch(&self, turn: &MutexGuard<'_, ()>, to: To, timeout: Option<Duration>) -> Result<()> {
        if to == To::Run {
            self.reclaim(turn)?;
        }
        self.measure();
        // A server that is killed in between leaves it marked as paused, which a resume mends.
        if to == To::Run {
            self.write(|record| record.travel.files_change())?;
            self.kept.resume()?;
        }
        let before = self.write(|record| {
            let before = (record.paused, record.expires_ms, record.rest, record.travel.goes_on);
            record.rest.since_ms = (to == To::Pause).then(now_ms);
            record.timeout = timeout.or(record.timeout);
            record.expires_ms = match to {
                To::Run if timeout.is_some() || !record.travel.goes_on => record.timeout.map(after),
                To::Run | To::Move => record.expires_ms,
                To::Pause => None,
            };
            (record.paused, record.travel.goes_on) = (to != To::Run, to == To::Move);
            record.travel.changes += 1;
            before
        })?;
        if to != To::Run
            && let Err(error) = self.kept.pause()
        {
            self.write(|it| (it.paused, it.expires_ms, it.rest, it.travel.goes_on) = before)?;
            return Err(error.into());
        }
        self.announce(if to == To::Run { "resumed" } else { "paused" });
        Ok(())
    }

    /// Pauses it. If it `stops`, its processes end, and a resume starts it with only its files.
    pub fn rest(&self, stops: bool) -> Result<()> {
        let turn = lock(&self.turn);
        if self.is_leaving() || self.has_left.load(Relaxed) {
            return Err(self.why_gone());
        }
        // A stored copy that is to go on by itself must not be taken any more.
        if self.read(|it| it.travel.goes_on) {
            self.reclaim(&turn)?;
        }
        self.switch(&turn, To::Pause, None)?;
        if stops {
            self.kept.stop()?;
            self.processes.clear();
            self.contexts.clear();
            self.end_watches();
        }
        Ok(())
    }

    pub async fn remove(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        blocking(move || this.remove_now()).await
    }

    pub(super) fn remove_now(&self) -> Result<()> {
        if !self.read(|it| it.travel.offered) && !self.is_leaving() {
            self.gone.cancel();
        }
        let turn = lock(&self.turn);
        self.reclaim(&turn)?;
        self.gone.cancel();
        // From here on it expires, so the next sweep finishes what a failure or a kill leaves.
        _ = self
            .write(|record| (record.expires_ms, record.on_timeout) = (Some(0), OnTimeout::Remove));
        self.measure();
        self.erase()
    }

    /// Removes its files and its record.
    pub(super) fn erase(&self) -> Result<()> {
        if let Err(error) = self.kept.remove(true)
            && self.kept.exists()
        {
            return Err(error.into());
        }
        self.end_watches();
        self.processes.clear();
        self.contexts.clear();
        self.manager.handover.get().inspect(|it| it.drop_other_logs(self.id()));
        if self.manager.table().remove(self) {
            self.announce(if self.has_left.load(Relaxed) { "departed" } else { "removed" });
        }
        let db = self.manager.db.lock();
        db.prepare_cached("DELETE FROM sandboxes WHERE number = ?1")?.execute([self.number])?;
        Ok(())
    }

    /// Whether its id still means this one. A sandbox that comes back to a pod is a new one there.
    pub fn is_listed(&self) -> bool {
        self.manager.find(self.id()).is_some_and(|it| std::ptr::eq(&*it, self))
    }

    /// A connection to a port on its loopback, for a caller who has been let in.
    pub async fn dial(self: &Arc<Self>, port: u16) -> Result<Connection> {
        match self.run(move |this| Ok(this.kept.connect(port)?)).await? {
            Some(relay) => Connection::new(relay),
            None => Kind::BadGateway.fail(format!("nothing listens on port {port} of the sandbox")),
        }
    }

    /// What it counts for against a memory quota.
    pub(super) fn memory(&self) -> u64 {
        self.plan.limits.memory.unwrap_or(u64::MAX)
    }

    pub fn announce(&self, event: &str) {
        self.manager.log.write(event, json!({"sandbox": self.id(), "tenant": self.tenant}));
    }
}
