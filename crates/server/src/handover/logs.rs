//! Copies each audit log to the bucket once its keeper has ended.

use std::collections::HashSet;
use std::fs::File;
use std::io::ErrorKind;

use serde_json::json;

use super::Handover;
use crate::error::{Error, Result};

impl Handover {
    /// This blocks.
    pub(super) fn store_logs(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let (audit, db) = (self.manager.home.audit(), &self.manager.db);
        let unreadable = |cause| Error::of_host("read the audit logs", cause);
        let mut stored: HashSet<String> = {
            let db = db.lock();
            let mut query = db.prepare_cached("SELECT id FROM stored_logs")?;
            query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?
        };
        let mut logs = audit.list().map_err(unreadable)?;
        logs.retain(|log| !stored.remove(&log.id) && !log.is_running());
        for pruned in stored {
            db.lock().execute("DELETE FROM stored_logs WHERE id = ?1", [pruned])?;
        }
        for log in logs {
            let file = match File::open(&log.path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                file => file.map_err(unreadable)?,
            };
            let key = audit.public_key().map_err(unreadable)?;
            // Its chain starts at its file's name, so that stays.
            store.put_plain(&format!("audit/{0}/{key}/{0}@{1}.jsonl", log.name, log.id), file)?;
            db.lock().execute("INSERT OR IGNORE INTO stored_logs VALUES (?1)", [&log.id])?;
            // Whoever can write to the bucket can put any key there, but not in this log.
            self.manager
                .log
                .write("audit_stored", json!({"sandbox": log.name, "key": key.to_string()}));
        }
        Ok(())
    }
}
