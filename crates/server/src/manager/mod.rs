//! The tenants' sandboxes. Every adapter goes through here, so ceilings, quotas and access lists
//! hold on every route.
//!
//! A key gives a [`Caller`], and a caller gets an [`Access`] to each sandbox of its tenant. What a
//! sandbox is and runs lives in its keeper and in the database, so a server can be replaced.

mod access;
mod audit;
mod caller;
mod contexts;
mod create;
mod fd;
mod files;
mod ledger;
mod processes;
mod quotas;
mod sandbox;
pub mod snapshots;
mod state;
mod sweep;
mod tools;
mod travel;
mod usage;
pub mod watch;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

pub use bulkhead_plan::sync::lock;
use bulkhead_runtime::Home;
use ring::hmac;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use self::access::{Access, Pass};
pub use self::caller::Caller;
pub use self::contexts::{CodeEvent, ContextInfo, NewCell};
pub use self::create::{HOME, NewSandbox};
pub use self::fd::Connection;
pub use self::files::{Entry, EntryKind};
pub use self::ledger::Parcel;
pub use self::processes::{Event, Exited, NewProcess, Process, Size};
pub use self::sandbox::{OnTimeout, Record, Sandbox};
pub use self::snapshots::{Listing, Snapshot};
use self::state::Stake;
pub use self::travel::Passport;
pub use self::usage::{Grouping, Sample, Usage, UsageRow};
use crate::Settings;
use crate::db::Db;
use crate::error::{Error, Kind, Result};
use crate::fleet::Fleet;
use crate::handover::Handover;
use crate::log::Log;

#[derive(Debug)]
pub struct Manager {
    pub settings: Settings,
    pub home: Home,
    pub log: Log,
    pub readiness: crate::ready::Readiness,
    pub fleet: Option<Arc<Fleet>>,
    /// There once the pod has joined its fleet.
    pub handover: OnceLock<Arc<Handover>>,
    /// Cancelled when the server begins to stop.
    pub stopping: CancellationToken,
    pub db: Db,
    /// Signs the passes to single sandboxes.
    key: hmac::Key,
    table: Mutex<Table>,
    callers: Mutex<HashMap<i64, Caller>>,
    /// Turns to start a sandbox, and places in the queue for those.
    starts: (Semaphore, Semaphore),
    turns: quotas::Turns,
    stake: Stake,
    watches: watch::Watches,
}

#[derive(Debug, Default)]
struct Table {
    by_id: HashMap<String, Arc<Sandbox>>,
    tenants: BTreeMap<String, Tenant>,
    /// With those that are still being made.
    count: usize,
}

#[derive(Debug, Default)]
struct Tenant {
    /// In the order of their making.
    sandboxes: BTreeMap<i64, Arc<Sandbox>>,
    count: u32,
    memory: u128,
    cpu_seconds: f64,
}

/// Which sandboxes to list.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub paused: Option<bool>,
    pub metadata: Vec<(String, String)>,
    /// Only those made before the one with this [`Sandbox::number`].
    pub before: Option<i64>,
}

impl Manager {
    /// The newest sandboxes that `caller` reaches, and whether there are more.
    pub fn list(
        &self,
        caller: &Caller,
        filter: &Filter,
        limit: usize,
    ) -> (Vec<Arc<Sandbox>>, bool) {
        let fits = |sandbox: &&Arc<Sandbox>| {
            sandbox.read(|record| {
                filter.paused.is_none_or(|paused| record.paused == paused)
                    && filter.metadata.iter().all(|(key, it)| record.metadata.get(key) == Some(it))
            })
        };
        let table = self.table();
        let reached = table.tenants.iter().filter(|(name, _)| caller.reaches(name));
        let newest = reached.flat_map(|(_, tenant)| {
            let older = tenant.sandboxes.range(..filter.before.unwrap_or(i64::MAX));
            older.rev().map(|(_, it)| it).filter(fits).take(limit.saturating_add(1))
        });
        let mut found: Vec<_> = newest.cloned().collect();
        found.sort_by_key(|it| -it.number);
        let more = found.len() > limit;
        found.truncate(limit);
        (found, more)
    }

    /// Every tenant's sandboxes, in no order.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.table().by_id.values().cloned().collect()
    }

    /// A sandbox, whoever asks. Only an [`Access`] lets anything be done in it.
    pub fn find(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.table().by_id.get(id).cloned()
    }

    pub fn fleet(&self) -> Result<&Arc<Fleet>> {
        self.fleet.as_ref().ok_or_else(|| Kind::NotFound.because("this server is in no fleet"))
    }

    /// The number for a new row, unless the database is to choose it.
    fn next_number(&self) -> Option<i64> {
        self.fleet.as_ref().map(|it| it.next_number())
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }
}

/// Runs `work` where it may block. It runs to its end, also if the client leaves.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let failed = |cause| Kind::Internal.fail(format!("a call failed: {cause}"));
    tokio::task::spawn_blocking(work).await.unwrap_or_else(failed)
}

fn no_sandbox() -> Error {
    Kind::NoSandbox.because("there is no such sandbox; it may have timed out or been removed")
}
