//! A tenant's snapshots. In the store each has a random name, so that tenants' names cannot meet.
//!
//! A pod of a fleet goes through `handover`, and its own snapshots are only a part.

use std::sync::Arc;

use bulkhead_plan::check_name;
use rusqlite::{OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Access, Caller, Manager, Sandbox, blocking, lock};
use crate::db::{self, now_ms};
use crate::error::{Error, Kind, Result, quoted};
use crate::fleet::Unanswered;

const SELECT: &str = "SELECT name, stored, sandbox, image, created_ms, tenant FROM snapshots";

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub name: String,
    #[serde(skip)]
    pub stored: String,
    /// The pod that has it, in a fleet without a store.
    #[serde(skip)]
    pub pod: Option<String>,
    /// The sandbox that it was taken of.
    pub sandbox: String,
    /// That sandbox's image, which a sandbox made from the snapshot gets too.
    pub image: Option<String>,
    pub created_ms: i64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Snapshots)]
pub struct Listing {
    pub snapshots: Vec<Snapshot>,
    #[serde(skip_serializing_if = "Unanswered::is_empty")]
    pub unanswered: Unanswered,
}

impl Snapshot {
    /// With its tenant.
    fn read(row: &Row<'_>) -> rusqlite::Result<(String, Self)> {
        let (name, stored, sandbox, image, created_ms, tenant) = row.try_into()?;
        Ok((tenant, Self { name, stored, pod: None, sandbox, image, created_ms }))
    }
}

pub fn missing(name: &str) -> Error {
    Kind::NotFound.because(format!("there is no snapshot {}", quoted(name)))
}

pub fn taken(name: &str) -> Error {
    Kind::Exists.because(format!("there is a snapshot {name} already; remove it first"))
}

pub fn check_quota(caller: &Caller, count: usize) -> Result<()> {
    match caller.token().terms.quotas.snapshots {
        most if count < most as usize => Ok(()),
        most => Kind::Quota.fail(format!("this tenant may have {most} snapshots; remove one")),
    }
}

impl Manager {
    /// Those of the caller's own tenant, oldest first.
    pub async fn snapshots(&self, caller: &Caller) -> Result<Listing> {
        if let Some(fleet) = self.handover.get() {
            return fleet.snapshots(caller.tenant()).await;
        }
        Ok(Listing {
            snapshots: self.own_snapshots(caller.tenant())?,
            unanswered: Default::default(),
        })
    }

    pub async fn snapshot(&self, caller: &Caller, name: &str) -> Result<Snapshot> {
        match self.handover.get() {
            Some(fleet) => fleet.snapshot(caller.tenant(), name).await,
            None => self.own_snapshot(caller.tenant(), name),
        }
    }

    /// The same, with its files in this server's store.
    pub(super) async fn fetch_snapshot(&self, caller: &Caller, name: &str) -> Result<Snapshot> {
        let snapshot = self.snapshot(caller, name).await?;
        if let Some(fleet) = self.handover.get() {
            fleet.fetch(caller.tenant(), &snapshot).await?;
        }
        Ok(snapshot)
    }

    pub async fn remove_snapshot(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        match self.handover.get() {
            Some(fleet) => fleet.remove_snapshot(caller.tenant(), name).await,
            None => self.remove_own_snapshot(caller.tenant(), name).await,
        }
    }

    /// This server's, each with its tenant.
    pub fn all_snapshots(&self) -> Result<Vec<(String, Snapshot)>> {
        let db = self.db.lock();
        Ok(db.prepare_cached(SELECT)?.query_map([], Snapshot::read)?.collect::<Result<_, _>>()?)
    }

    pub fn own_snapshots(&self, tenant: &str) -> Result<Vec<Snapshot>> {
        let db = self.db.lock();
        let mut query =
            db.prepare_cached(&format!("{SELECT} WHERE tenant = ?1 ORDER BY created_ms"))?;
        query.query_and_then([tenant], |row| Ok(Snapshot::read(row)?.1))?.collect()
    }

    fn own_snapshot(&self, tenant: &str, name: &str) -> Result<Snapshot> {
        let query = format!("{SELECT} WHERE tenant = ?1 AND name = ?2");
        let found = self.db.lock().query_row(&query, [tenant, name], Snapshot::read);
        found.optional()?.map(|it| it.1).ok_or_else(|| missing(name))
    }

    pub async fn remove_own_snapshot(self: &Arc<Self>, tenant: &str, name: &str) -> Result<()> {
        let (this, stored) = (self.clone(), self.own_snapshot(tenant, name)?.stored);
        blocking(move || this.delete_snapshot(&stored).and_then(|()| this.forget_snapshot(&stored)))
            .await
    }

    /// Whether the store has it.
    pub fn has_snapshot(&self, stored: &str) -> bool {
        check_name(stored).is_ok() && self.home.store().check_snapshot_name(stored, false).is_err()
    }

    /// Takes it out of the store. It is missing if a server was killed while taking it.
    pub fn delete_snapshot(&self, stored: &str) -> Result<()> {
        if self.has_snapshot(stored) {
            self.home.store().remove_snapshot(stored).map_err(bulkhead_runtime::Error::from)?;
        }
        Ok(())
    }

    pub fn forget_snapshot(&self, stored: &str) -> Result<()> {
        Ok(_ = self.db.lock().execute("DELETE FROM snapshots WHERE stored = ?1", [stored])?)
    }

    fn claim_snapshot(&self, caller: &Caller, new: &Snapshot) -> Result<()> {
        let (db, count) = (self.db.lock(), "SELECT count(*) FROM snapshots WHERE tenant = ?1");
        check_quota(
            caller,
            db.query_row(count, [caller.tenant()], |row| row.get::<_, u32>(0))? as usize,
        )?;
        let Snapshot { name, stored, sandbox, image, created_ms, .. } = new;
        let values = params![caller.tenant(), name, stored, sandbox, image, created_ms];
        match db.execute("INSERT OR IGNORE INTO snapshots VALUES (?, ?, ?, ?, ?, ?)", values)? {
            0 => Err(taken(name)),
            _ => Ok(()),
        }
    }
}

impl Sandbox {
    /// Records its files in the store. This blocks.
    pub fn capture(&self, stored: &str) -> Result<()> {
        let taken = self.kept.snapshot(stored, false);
        self.renew_watches();
        taken.map_err(|error| if self.gone.is_cancelled() { self.why_gone() } else { error.into() })
    }
}

impl Access {
    /// Takes a snapshot for the caller's tenant. Without a name it gets a random one. If it may
    /// `replace` an older one, that loses the name only once the new one is whole.
    pub async fn snapshot(&self, name: Option<String>, replace: bool) -> Result<Snapshot> {
        let (stored, replace) = (db::new_id()?, replace && name.is_some());
        let name = name.unwrap_or_else(|| stored.clone());
        check_name(&name)
            .or_else(|rule| Kind::BadRequest.fail(format!("{} {rule}", quoted(&name))))?;
        let (sandbox, image) = (self.id().into(), self.plan.image.clone());
        let new = Snapshot { name, stored, pod: None, sandbox, image, created_ms: now_ms() };
        match self.manager.handover.get() {
            Some(fleet) => fleet.take_snapshot(self, new, replace).await,
            None => self.snapshot_here(new, replace).await,
        }
    }

    /// Takes one that is this server's own.
    pub async fn snapshot_here(&self, new: Snapshot, replace: bool) -> Result<Snapshot> {
        let name = if replace { &new.stored } else { &new.name }.clone();
        let (first, caller) = (Snapshot { name, ..new.clone() }, self.caller.clone());
        self.run(move |this| {
            this.manager.claim_snapshot(&caller, &first)?;
            this.capture(&first.stored)
                .inspect_err(|_| _ = this.manager.forget_snapshot(&first.stored))
        })
        .await?;
        if replace && let Some(old) = self.pass_name_to(&new)? {
            self.manager.remove_own_snapshot(self.caller.tenant(), &old).await?;
        }
        Ok(new)
    }

    /// Returns the random name that keeps the old one listed until it has been removed.
    fn pass_name_to(&self, new: &Snapshot) -> Result<Option<String>> {
        let mut db = self.manager.db.lock();
        let (change, both) = (db.transaction()?, [self.caller.tenant(), &new.name]);
        let aside = "UPDATE snapshots SET name = stored WHERE tenant = ?1 AND name = ?2 \
                     RETURNING stored";
        let old = change.query_row(aside, both, |row| row.get(0)).optional()?;
        change.execute(
            "UPDATE snapshots SET name = ?1 WHERE stored = ?2",
            [&new.name, &new.stored],
        )?;
        Ok(change.commit().map(|()| old)?)
    }

    /// Kills its processes, and replaces its files by those of a snapshot.
    pub async fn restore(&self, name: &str) -> Result<()> {
        let stored = self.manager.fetch_snapshot(&self.caller, name).await?.stored;
        self.run(move |this| {
            let turn = lock(&this.turn);
            this.reclaim(&turn)?;
            this.write(|record| record.travel.files_change())?;
            this.kept.restore(&stored)?;
            this.contexts.clear();
            this.renew_watches();
            Ok(())
        })
        .await
    }
}
