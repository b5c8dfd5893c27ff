//! What outlives a pod: paused sandboxes, snapshots, closed audit logs and usage.
//!
//! The bucket has the bytes, and a sandbox's claim says which pod may run it. Nothing here is on the
//! way of a sandbox that has never been paused.

mod adopt;
mod drain;
mod logs;
mod offer;
mod peers;
mod snapshots;
mod store;
mod tend;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bulkhead_fleet::{Claim, Claims};
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedMutexGuard, Semaphore};

pub use self::adopt::holder;
pub use self::drain::drain;
pub use self::peers::routes;
use self::store::Store;
use crate::error::{Error, Kind, Result};
use crate::fleet::Fleet;
use crate::manager::{Manager, blocking, lock};

/// Sandboxes that are stored or adopted at once. Each holds a thread, and up to 8 MiB.
const TRANSFERS: usize = 8;
/// Threads that calls on snapshots may take.
const CALLS: usize = 32;
/// For the first list of claims, and for each look at the sandboxes that this pod had offered.
const PATIENCE: Duration = Duration::from_secs(10);

/// A server that is in no fleet never has these, so they are not part of the database's version.
const SCHEMA: &str = "
CREATE TABLE IF NOT EXISTS snapshot_copies (
    stored TEXT PRIMARY KEY, tenant TEXT NOT NULL, name TEXT NOT NULL, own INTEGER NOT NULL,
    used_ms INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS stored_logs (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS parcels_out (id TEXT PRIMARY KEY, parcel TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS parcels_in (id TEXT PRIMARY KEY, taken INTEGER NOT NULL);
";

pub struct Handover {
    manager: Arc<Manager>,
    fleet: Arc<Fleet>,
    claims: Arc<Claims>,
    store: Option<Store>,
    runtime: Handle,
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    transfers: Arc<Semaphore>,
    calls: Arc<Semaphore>,
}

impl std::fmt::Debug for Handover {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Handover")
    }
}

/// Refuses a store that could never be used. Nothing is sent to it.
pub fn check_store(url: &str) -> Result<()> {
    Store::open(url, &[]).map(drop)
}

/// Call once, before the pod is ready.
pub async fn start(manager: &Arc<Manager>) -> Result<()> {
    let Some(fleet) = manager.fleet.clone() else { return Ok(()) };
    let secret = fleet.key()?.derive("bucket");
    let store = fleet.store.as_ref().map(|url| Store::open(url, &secret));
    manager.db.lock().execute_batch(SCHEMA)?;
    let new = Handover {
        manager: manager.clone(),
        claims: Claims::new(fleet.cluster.clone()).into(),
        store: store.transpose()?,
        fleet,
        runtime: Handle::current(),
        locks: Mutex::default(),
        transfers: Semaphore::new(TRANSFERS).into(),
        calls: Semaphore::new(CALLS).into(),
    };
    let this = manager.handover.get_or_init(|| new.into());
    let (claims, listed) = (this.claims.clone(), Arc::new(Notify::new()));
    let tell = listed.clone();
    tokio::spawn(async move { claims.follow(|| tell.notify_one()).await });
    // What other pods have taken meanwhile should not be listed here too.
    let look = async {
        listed.notified().await;
        this.discard_taken().await;
    };
    _ = tokio::time::timeout(PATIENCE, look).await;
    tokio::spawn(this.clone().tend());
    tokio::spawn(this.clone().tidy());
    Ok(())
}

/// Waits while the sandbox `id` is on its way from here or to here.
pub async fn settled(manager: &Manager, id: &str) {
    let Some(sandbox) = manager.find(id) else { return };
    drop(sandbox.leaving.read().await);
    if sandbox.read(|it| it.travel.goes_on) && !sandbox.gone.is_cancelled() {
        _ = sandbox.run(|it| it.go_on()).await;
    }
}

impl Handover {
    fn of(manager: &Manager) -> Result<&Arc<Self>> {
        let early = || Kind::Unavailable.because("this pod has not joined its fleet yet");
        manager.handover.get().ok_or_else(early)
    }

    fn store(&self) -> Result<&Store> {
        let none = || Kind::Refused.because("this pod has no --store");
        self.store.as_ref().ok_or_else(none)
    }

    /// Lets one piece of work at a time have a sandbox or a snapshot.
    async fn lock(&self, id: &str) -> OwnedMutexGuard<()> {
        let mutex = {
            let mut locks = lock(&self.locks);
            if locks.len() == locks.capacity() {
                locks.retain(|_, it| it.strong_count() > 0);
            }
            let mutex = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id.into(), Arc::downgrade(&mutex));
            mutex
        };
        mutex.lock_owned().await
    }

    /// Does `work` where it may block, once it has the lock on `id` and one of `places`.
    async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        places: &Arc<Semaphore>,
        id: &str,
        work: impl FnOnce(&Self, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let held = (self.lock(id).await, places.clone().acquire_owned().await);
        let (this, id) = (self.clone(), id.to_owned());
        blocking(move || {
            let _held = held;
            work(&this, &id)
        })
        .await
    }

    /// Makes a call to the API server, for a thread that may block.
    fn ask<T: Send + 'static, F>(
        &self,
        id: &str,
        call: impl FnOnce(Arc<Claims>, String) -> F,
    ) -> Result<T>
    where
        F: Future<Output = bulkhead_fleet::Result<T>> + Send + 'static,
    {
        let answer =
            bulkhead_fleet::bucket::wait(&self.runtime, call(self.claims.clone(), id.into()));
        Ok(answer.map_err(|cause| Error::of_host("reach the API server", cause))??)
    }

    fn read_claim(&self, id: &str) -> Result<Option<Claim>> {
        self.ask(id, |claims, id| async move { claims.read(&id).await })
    }

    fn write_claim(&self, id: &str, claim: Claim) -> Result<Option<Claim>> {
        self.ask(id, |claims, id| async move { claims.write(&id, claim).await })
    }

    fn complain(&self, event: &str, id: Option<&str>, error: &Error) {
        self.manager.log.write(event, json!({"sandbox": id, "error": error.message}));
    }
}

/// A snapshot that holds a sandbox's files on their way. No tenant's has such a name.
fn spare(id: &str) -> String {
    format!("{SPARE}{id}")
}

const SPARE: &str = "handover-";

fn object(id: &str, generation: u64, part: &str) -> String {
    format!("sandboxes/{id}/{generation}.{part}")
}
