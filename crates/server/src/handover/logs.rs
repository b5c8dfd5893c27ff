//! Copies each audit log to the bucket once its keeper has ended, and fetches those that a sandbox
//! wrote on other pods.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_audit::{Damage, Entry, PublicKey, Verdict, Verifier};
use futures_util::{TryStreamExt, stream};
use serde_json::json;

use super::{Handover, TRANSFERS};
use crate::error::{Error, Kind, Result, quoted};
use crate::manager::blocking;

/// Has a folder for each sandbox, with its logs from other pods.
const FETCHED: &str = "server/fetched-logs";
const MAX_BYTES: u64 = 1 << 30;

fn unreadable(cause: io::Error) -> Error {
    Error::of_host("read the audit logs", cause)
}

impl Handover {
    /// Returns how long it took to find them.
    pub(super) async fn store_logs(self: &Arc<Self>) -> Result<Duration> {
        if self.store.is_none() {
            return Ok(Duration::ZERO);
        }
        let (_only_one, this, start) = (self.lock(FETCHED).await, self.clone(), Instant::now());
        let (logs, search) = (blocking(move || this.unstored_logs()).await?, start.elapsed());
        let store = |log| {
            let this = self.clone();
            blocking(move || this.store_log(&log))
        };
        stream::iter(logs.into_iter().map(Ok)).try_for_each_concurrent(TRANSFERS, store).await?;
        Ok(search)
    }

    fn unstored_logs(&self) -> Result<Vec<Entry>> {
        let mut stored: HashSet<String> = {
            let db = self.manager.db.lock();
            let mut query = db.prepare_cached("SELECT id FROM stored_logs")?;
            query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?
        };
        let mut logs = self.manager.home.audit().list().map_err(unreadable)?;
        logs.retain(|log| !stored.remove(&log.id) && !log.is_running());
        for pruned in stored {
            self.manager.db.lock().execute("DELETE FROM stored_logs WHERE id = ?1", [pruned])?;
        }
        Ok(logs)
    }

    fn store_log(&self, log: &Entry) -> Result<()> {
        let file = match File::open(&log.path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            file => file.map_err(unreadable)?,
        };
        let key = self.manager.home.audit().public_key().map_err(unreadable)?.to_string();
        // Its chain starts at its file's name, so that stays.
        self.store()?
            .put_plain(&format!("audit/{0}/{key}/{0}@{1}.jsonl", log.name, log.id), file)?;
        self.manager
            .db
            .lock()
            .execute("INSERT OR IGNORE INTO stored_logs VALUES (?1)", [&log.id])?;
        // Whoever can write to the bucket can put any key there, but not in this line.
        self.manager.log.write("audit_stored", json!({"sandbox": log.name, "key": key}));
        Ok(())
    }

    /// The stored logs of the sandbox `id` that are not among its `local` ones.
    pub async fn other_logs(self: &Arc<Self>, id: &str, local: Vec<Entry>) -> Result<Vec<Entry>> {
        if self.store.is_none() {
            return Ok(Vec::new());
        }
        let id = id.to_owned();
        self.with(&self.calls, &format!("{FETCHED}/{id}"), move |this, folder| {
            let (store, home) = (this.store()?, &this.manager.home);
            let drafts = home.create(&format!("{folder}/drafts")).map_err(unreadable)?;
            let mut logs = Vec::new();
            for name in store.list(&format!("audit/{id}"))? {
                let Some((key, file)) = name.split_once('/').filter(|it| !it.1.contains('/'))
                else {
                    continue;
                };
                let is_wanted =
                    |log: &Entry| log.name == id && local.iter().all(|it| it.id != log.id);
                let Some(draft) = Entry::at(drafts.join(file)).filter(is_wanted) else { continue };
                let path = drafts.with_file_name(file);
                if !path.exists() {
                    store.get_plain(&format!("audit/{id}/{name}"), &draft.path, MAX_BYTES)?;
                    check(&draft, key)?;
                    fs::rename(&draft.path, &path).map_err(unreadable)?;
                }
                logs.extend(Entry::at(path));
            }
            Ok(logs)
        })
        .await
    }

    /// For a sandbox that is here no more.
    pub fn drop_other_logs(&self, id: &str) {
        _ = fs::remove_dir_all(self.manager.home.path().join(FETCHED).join(id));
    }
}

/// The log of a keeper that was killed has no signature to check.
fn check(log: &Entry, key: &str) -> Result<()> {
    let refuse = |why: &dyn std::fmt::Display| {
        Kind::Refused.because(format!("the stored log {} is damaged: {why}", quoted(&log.id)))
    };
    let key: PublicKey = key.parse().map_err(|why| refuse(&why))?;
    match Verifier::from(key).check(log).map_err(unreadable)? {
        Verdict::Tampered(damage) if damage != Damage::Unsigned => Err(refuse(&damage)),
        _ => Ok(()),
    }
}
