//! A tenant's snapshots. In the store each has a random name, so that tenants' names cannot meet.

use std::sync::Arc;

use bulkhead_plan::check_name;
use rusqlite::{OptionalExtension, Row, params};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Access, Caller, Manager, blocking, lock};
use crate::db::{self, now_ms};
use crate::error::{Kind, Result, quoted};

const SELECT: &str =
    "SELECT name, stored, sandbox, image, created_ms FROM snapshots WHERE tenant = ?1";
const DELETE: &str = "DELETE FROM snapshots WHERE stored = ?1";

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Snapshot {
    pub name: String,
    #[serde(skip)]
    pub stored: String,
    /// The sandbox that it was taken of.
    pub sandbox: String,
    /// That sandbox's image, which a sandbox made from the snapshot gets too.
    pub image: Option<String>,
    pub created_ms: i64,
}

impl Snapshot {
    fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let (name, stored, sandbox, image, created_ms) = row.try_into()?;
        Ok(Self { name, stored, sandbox, image, created_ms })
    }
}

impl Manager {
    /// Those of the caller's own tenant, oldest first.
    pub fn snapshots(&self, caller: &Caller) -> Result<Vec<Snapshot>> {
        let db = self.db.lock();
        let mut query = db.prepare_cached(&format!("{SELECT} ORDER BY created_ms"))?;
        Ok(query.query_map([caller.tenant()], Snapshot::read)?.collect::<Result<_, _>>()?)
    }

    pub fn snapshot(&self, caller: &Caller, name: &str) -> Result<Snapshot> {
        let query = format!("{SELECT} AND name = ?2");
        let found = self.db.lock().query_row(&query, [caller.tenant(), name], Snapshot::read);
        let missing = || Kind::NotFound.because(format!("there is no snapshot {}", quoted(name)));
        found.optional()?.ok_or_else(missing)
    }

    pub async fn remove_snapshot(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        let (this, stored) = (self.clone(), self.snapshot(caller, name)?.stored);
        blocking(move || {
            let store = this.home.store();
            // It is missing if a server was killed while taking it.
            if store.check_snapshot_name(&stored, false).is_err() {
                store.remove_snapshot(&stored).map_err(bulkhead_runtime::Error::from)?;
            }
            Ok(_ = this.db.lock().execute(DELETE, [stored])?)
        })
        .await
    }

    fn claim_snapshot(&self, caller: &Caller, new: &Snapshot) -> Result<()> {
        let (db, most) = (self.db.lock(), caller.token().terms.quotas.snapshots);
        let count = "SELECT count(*) FROM snapshots WHERE tenant = ?1";
        if db.query_row(count, [caller.tenant()], |row| row.get::<_, u32>(0))? >= most {
            return Kind::Quota.fail(format!("this tenant may have {most} snapshots; remove one"));
        }
        let Snapshot { name, stored, sandbox, image, created_ms } = new;
        let values = params![caller.tenant(), name, stored, sandbox, image, created_ms];
        match db.execute("INSERT OR IGNORE INTO snapshots VALUES (?, ?, ?, ?, ?, ?)", values)? {
            0 => Kind::Exists.fail(format!("there is a snapshot {name} already; remove it first")),
            _ => Ok(()),
        }
    }
}

fn check(name: &str) -> Result<()> {
    check_name(name).or_else(|rule| Kind::BadRequest.fail(format!("{} {rule}", quoted(name))))
}

impl Access {
    /// Takes a snapshot for the caller's tenant. Without a name it gets a random one.
    pub async fn snapshot(&self, name: Option<String>) -> Result<Snapshot> {
        let stored = db::new_id()?;
        let name = name.unwrap_or_else(|| stored.clone());
        check(&name)?;
        let (sandbox, image) = (self.id().into(), self.plan.image.clone());
        let (new, caller) =
            (Snapshot { name, stored, sandbox, image, created_ms: now_ms() }, self.caller.clone());
        self.run(move |this| {
            this.manager.claim_snapshot(&caller, &new)?;
            let taken = this.kept.snapshot(&new.stored, false);
            this.renew_watches();
            taken.inspect_err(|_| _ = this.manager.db.lock().execute(DELETE, [&new.stored]))?;
            Ok(new)
        })
        .await
    }

    /// Takes a snapshot, and only then gives it the name, which an older one loses.
    pub async fn replace_snapshot(&self, name: &str) -> Result<Snapshot> {
        check(name)?;
        let new = Snapshot { name: name.into(), ..self.snapshot(None).await? };
        let old = {
            let mut db = self.manager.db.lock();
            let (change, both) = (db.transaction()?, [self.caller.tenant(), name]);
            // Its own random name keeps the old one listed until it has been removed.
            let aside = "UPDATE snapshots SET name = stored WHERE tenant = ?1 AND name = ?2 \
                         RETURNING stored";
            let old: Option<String> = change.query_row(aside, both, |row| row.get(0)).optional()?;
            change
                .execute("UPDATE snapshots SET name = ?1 WHERE stored = ?2", [name, &new.stored])?;
            change.commit().map(|()| old)?
        };
        if let Some(old) = old {
            self.manager.remove_snapshot(&self.caller, &old).await?;
        }
        Ok(new)
    }

    /// Kills its processes, and replaces its files by those of a snapshot.
    pub async fn restore(&self, name: &str) -> Result<()> {
        let stored = self.manager.snapshot(&self.caller, name)?.stored;
        self.run(move |this| {
            let _turn = lock(&this.turn);
            this.kept.restore(&stored)?;
            this.contexts.clear();
            this.renew_watches();
            Ok(())
        })
        .await
    }
}
